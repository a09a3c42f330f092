"""Find the variables that only remember that something was done to the process.

    if table not in created:
        database.execute(...)
        created.add(table)

A successor that was given `created` would never make the table. The plugin's source is read for
this only after a crash.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import ModuleType

_MUTATORS = {"add", "append", "extend", "insert", "setdefault", "update"}
_NO_EFFECT = {
    *("print", "skip", "fail", "xfail", "exit", "warn", "debug", "info", "warning", "error"),
    *("write", "write_line", "write_sep", *_MUTATORS - {"insert", "update"}),
}


def memos(modules: Iterable[ModuleType]) -> set[str]:
    """The names of such variables and attributes in some modules."""
    found: set[str] = set()
    for module in modules:
        with (
            suppress(OSError, SyntaxError, TypeError, ValueError),
            open(module.__file__ or "", "rb") as file,
        ):
            for node in ast.walk(ast.parse(file.read())):
                if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                    found.update(_memos_of(node))
    return found


def _memos_of(function: ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    changed = {name for node in ast.walk(function) if (name := _changed_by(node))}
    for branch in (node for node in ast.walk(function) if isinstance(node, ast.If)):
        guarded = [*branch.body, *branch.orelse]
        if isinstance(branch.body[-1], ast.Return):
            guarded += [each for each in function.body if each.lineno > branch.lineno]
        for name in changed & _names(branch.test):
            if any(name not in _names(each) and _has_effect(each) for each in guarded):
                yield name


def _names(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return names | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def _last_name(node: ast.AST) -> str | None:
    """`b` for `b`, `a.b` and `a.b[c]`."""
    if isinstance(node, ast.Subscript):
        return _last_name(node.value)
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", None)


def _changed_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
        return _last_name(node.value)
    return _last_name(node) if isinstance(getattr(node, "ctx", None), ast.Store) else None


def _has_effect(statement: ast.stmt) -> bool:
    """Whether it calls something for its effect, or changes another module, as `sys.path`."""
    for node in ast.walk(statement):
        called = (
            node.value.func
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
            else None
        )
        if called and _last_name(called) not in _NO_EFFECT:
            return True
        target = called or (node if isinstance(getattr(node, "ctx", None), ast.Store) else None)
        if target and not isinstance(target, ast.Name) and _names(target) & {"os", "sys"}:
            return True
    return False
