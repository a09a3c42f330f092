"""Find the functions that the loader or Python calls before the binary can check the CPU."""

import itertools
import re

import numpy as np

from crashsite.audit.program import Program
from crashsite.binaries.image import Image, find, gather

_METHOD, _MODULE_METHODS, _MODULE_SLOTS, _TYPE_METHODS = 32, 64, 72, 232
_CALLING_CONVENTIONS = (1, 3, 4, 8, 0x80, 0x82, 0x282)
_BINDING_FLAGS = 0x70
_MODULE_INIT = re.compile(r"PyInitU?_|PyModExportU?_")
Tables = dict[int, dict[int, str]]


def at_load(program: Program) -> dict[int, str]:
    """The functions that run when the binary is loaded or imported, each with what it is."""
    image = program.image
    entries = dict.fromkeys(program.starting(image.initialisers), "a static initialiser")
    if image.is_pe:
        entries |= dict.fromkeys(program.starting(_constructors(program)), "a static initialiser")
    if image.is_pe or not image.is_library:
        start = program.starting([image.entry])
        main = [at for at, name in image.names.items() if name == "main"]
        if not image.is_pe:
            main += program.takes.from_any(start)
        entries |= dict.fromkeys(start | program.starting(main), "the start-up code")
    return entries | dict.fromkeys(_module_inits(program), "the module's import")


def _constructors(program: Program) -> list[int]:
    """Find the constructors in a Windows runtime's own lists, which no header points to."""
    image = program.image
    in_code = image.inside(image.targets, "executable")
    slots, targets = image.slots[in_code], image.targets[in_code]
    found: list[int] = []
    start_up = program.start_up()
    # MSVC: _initterm(first, last), between which lie only functions and zeros.
    for function in start_up:
        for first, last in itertools.pairwise(program.takes.at(function)):
            low, high = slots.searchsorted((first, last))
            if low < high and slots[low] > first and not any(image.file.read(last, 8)):
                words = gather(image.file, np.arange(first, min(last, first + (1 << 22)), 8), "<i8")
                if np.count_nonzero(words) == high - low:
                    found += targets[low:high].tolist()
    # MinGW: -1, the functions, 0.
    for head in program.takes.from_any(start_up):
        if image.file.read(head, 8) == b"\xff" * 8:
            while constructor := image.pointer(head := head + 8):
                found.append(constructor)
    return found


def python_tables(program: Program) -> Tables:
    """By the address of each module, type or method definition, the functions that it offers."""
    image = program.image
    if not _module_inits(program):
        return {}
    functions = find(program.starts, image.targets)
    rows = image.slots - 8
    flags = gather(image.file, rows + 16, "<i8") & ~_BINDING_FLAGS
    likely = (functions >= 0) & np.isin(flags, _CALLING_CONVENTIONS)
    likely &= find(image.slots, rows) >= 0
    methods = {
        row: (function, name)
        for row, function in zip(rows[likely].tolist(), functions[likely].tolist(), strict=True)
        if (name := image.file.string(image.pointer(row) or 0)).isidentifier()
    }
    tables: Tables = {}
    for first in methods:
        if first - _METHOD not in methods:
            run = itertools.takewhile(methods.__contains__, itertools.count(first, _METHOD))
            tables[first] = dict(methods[row] for row in run)
    holders = np.isin(image.targets, list(tables))
    for slot, table in np.stack((image.slots[holders], image.targets[holders]), 1).tolist():
        if _is_named(image, slot - _TYPE_METHODS + 24):
            tables[slot - _TYPE_METHODS] = tables[table]
    taken = program.takes.from_any(program.calls.closure(_module_inits(program)))
    for module in taken - set(tables):
        if image.file.read(module + 8, 32) == bytes(32) and _is_named(image, module + 40):
            offered = dict(tables.get(image.pointer(module + _MODULE_METHODS) or 0, {}))
            slot = image.pointer(module + _MODULE_SLOTS) or 0
            while slot and (kind := int.from_bytes(image.file.read(slot, 4), "little")):
                if kind in (1, 2):  # Py_mod_create and Py_mod_exec
                    offered |= dict.fromkeys(program.starting([image.pointer(slot + 8) or -1]), "")
                slot += 16
            if offered:
                tables[module] = offered
    return tables


def _module_inits(program: Program) -> set[int]:
    return program.starting(at for at, n in program.image.exports.items() if _MODULE_INIT.match(n))


def _is_named(image: Image, slot: int) -> bool:
    at = image.pointer(slot)
    return at is not None and image.file.string(at).replace(".", "_").isidentifier()
