"""The source keeps the shape that docs/architecture.md describes."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import grimp

SOURCE = Path(__file__).resolve().parents[1] / "src/crashsite"


def test_no_import_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("crashsite", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_two_classes_share_a_name():
    files = defaultdict(set)
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].add(str(path.relative_to(SOURCE)))
    assert {name: places for name, places in files.items() if len(places) > 1} == {}


def test_the_agent_keeps_others_private_names_in_one_module():
    private = re.compile(r"(?m)^\s*(?:from|import) _pytest|\b(?!self\.|os\._exit)\w+\._[a-z]\w+")
    found = {
        path.name: private.findall(path.read_text())
        for path in (SOURCE / "agent").rglob("*.py")
        if path.name != "compat.py"
    }
    assert {name: uses for name, uses in found.items() if uses} == {}
