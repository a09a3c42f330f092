"""Decide how an object of each class is carried, and name the forms that values take."""

from __future__ import annotations

import collections
import enum
import itertools
import types
import weakref
from functools import partial

import pytest

from ... import compat
from ..third_party import Plugin, is_framework, is_stdlib

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))

# An atom is recorded as itself, and any other value as a tuple that begins with one of these:
REFERENCE = 0  # (key): an object that is watched, or that each process has from its start
BUILT = 1  # (callable, arguments)
IMPORTED = 2  # (module, qualified name)
ATTRIBUTE = 3  # (owner, name)
PICKLED = 4  # (bytes)
REPORT = 5  # (marshalled fields)
TUPLE = 6  # (items)
NODE = 7  # (node id, class name)
MISSING = 8  # (what it was): a value that cannot be carried

# Each change is a tuple of one of these, its plugin's name, its object's key, and then:
CREATED = 0  # the class, and the arguments that make an empty one
REPLACED = 1  # an index, and the items from there on
UPDATED = 2  # pairs of a key and a value, and the keys that were removed


class Kind(enum.Enum):
    MUTABLE = enum.auto()
    """Its contents are watched."""
    VALUE = enum.auto()
    """It does not change, and pickle can copy it."""
    CONSTANT = enum.auto()
    """It holds no results, as a function or a logger. It can be referred to, but not copied."""
    OPAQUE = enum.auto()
    """It may hold results or a resource, and we cannot look inside."""


CONTAINERS = (
    *(list, dict, set, collections.deque, collections.defaultdict, collections.OrderedDict),
    *(collections.Counter, weakref.WeakKeyDictionary, types.CellType, types.SimpleNamespace),
    itertools.count,
)
_VALUE_BASES = (enum.Enum, BaseException, range, slice, pytest.Mark, *ATOMS)
_VALUE_MODULES = {
    *("datetime", "decimal", "fractions", "uuid", "re", "pathlib", "zoneinfo", "ipaddress"),
    *("time", "argparse"),
}
_CONSTANT_MODULES = {
    *("typing", "typing_extensions", "types", "abc", "_abc", "__future__", "logging", "_thread"),
    *("functools", "operator", "collections", "dataclasses", "os", "importlib", "string", "json"),
    *(
        "_contextvars",
        "_frozen_importlib",
        "_frozen_importlib_external",
        "_struct",
        "packaging",
        "attr",
        "struct",
    ),
}
_CONSTANT_BASES = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(property, staticmethod, classmethod, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.MappingProxyType, partial),
    *(types.CodeType, type(...), type(NotImplemented)),
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def kind_of(cls: type, plugin: Plugin) -> Kind:
    module = str(cls.__module__)
    top = module.partition(".")[0]
    if cls in CONTAINERS:
        return Kind.MUTABLE
    if cls is object or issubclass(cls, _CONSTANT_BASES):
        return Kind.CONSTANT
    if is_value(cls):
        return Kind.VALUE
    if is_framework(module) or top in _CONSTANT_MODULES:
        return Kind.CONSTANT
    is_record = hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__attrs_attrs__")
    if (plugin.defines(module) or is_record) and _is_plain(cls):
        return Kind.MUTABLE
    return Kind.OPAQUE


def is_value(cls: type) -> bool:
    homes = [str(base.__module__).partition(".")[0] for base in cls.__mro__]
    is_numpy_scalar = homes[0] == "numpy" and any(x.__name__ == "generic" for x in cls.__mro__)
    is_listed = issubclass(cls, _VALUE_BASES) or not _VALUE_MODULES.isdisjoint(homes)
    return is_listed or is_numpy_scalar or compat.is_report_part(cls)


def _is_plain(cls: type) -> bool:
    """Whether an instance is no more than its attributes or items, and releases nothing."""
    return not hasattr(cls, "__del__") and all(
        base is object
        or base in CONTAINERS
        or base.__module__ in ("abc", "typing", "collections.abc", "collections")
        or (not is_stdlib(str(base.__module__)) and _is_python_class(base))
        for base in cls.__mro__
    )


def _is_python_class(cls: type) -> bool:
    is_native = type(vars(cls).get("__new__")) is types.BuiltinFunctionType
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not is_native
