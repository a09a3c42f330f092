"""The type and text of a C++ exception, from the records that MSVC and GCC raise."""

import re
import struct

from crashsite.binaries import demangle
from crashsite.capture.windows._api import GCC_EXCEPTION, MSVC_EXCEPTION, Record
from crashsite.capture.windows._debuggee import Debuggee

_RECORDS = re.compile(
    rb"(?s)csm\xe0.{20}\x04\0\0\0.{4}[\x20-\x22]\x05\x93\x19|CCG\x20.{20}[\x01\x04]\0\0\0"
)
_STACK = 1 << 16
_BASES = 16


def in_flight(process: Debuggee, sp: int) -> Record | None:
    """`terminate` is called while the exception's record is still on the stack."""
    stack = process.read(sp, _STACK)
    found = _RECORDS.search(stack)
    return Record.parse(stack + bytes(152), found.start()) if found else None


def describe(process: Debuggee, record: Record) -> str | None:
    """In the words of GCC's own handler, so that each platform's crashes read alike."""
    if record.code == MSVC_EXCEPTION and len(record.parameters) == 4:
        name, text = _msvc(process, *record.parameters[1:])
    elif record.code == GCC_EXCEPTION and record.parameters:
        name, text = _gcc(process, record.parameters[0])
    else:
        return None
    what = f"\n  what():  {text}" if text else ""
    return f"terminate called after throwing an instance of '{name}'{what}" if name else None


def _msvc(process: Debuggee, thrown: int, info: int, base: int) -> tuple[str, str]:
    """ThrowInfo lists each type that can catch it, with that base's place in the object."""
    listed = base + process.integer(info + 12, 4)
    types = {}
    for index in range(min(process.integer(listed, 4), _BASES)):
        catchable = base + process.integer(listed + 4 + 4 * index, 4)
        name = process.string(base + process.integer(catchable + 4, 4) + 16)
        types[name] = thrown + process.integer(catchable + 8, 4)
    name, text = next(iter(types), ""), ""
    if start := types.get(".?AVexception@std@@"):
        text = process.string(process.integer(start + 8)) or _msvc_string(process, start + 24)
    if name.startswith((".?AV", ".?AU")):
        return demangle(f"?x@{name[4:]}QEAAXXZ").removesuffix("::x"), text
    return name.removeprefix("."), text


def _msvc_string(process: Debuggee, address: int) -> str:
    """A class with its own `what`, such as c10::Error, tends to begin with its message."""
    pointer, _, length, capacity = struct.unpack("4Q", process.read(address, 32).ljust(32, b"\0"))
    text = process.string(address if capacity == 15 else pointer)
    return text if length <= capacity and len(text.encode()) == min(length, 2048) else ""


def _gcc(process: Debuggee, header: int) -> tuple[str, str]:
    """The type stands before the unwinder's header, and the object after it."""
    info = process.integer(header - 80)
    names: list[str] = []
    while len(names) < _BASES and (name := process.string(process.integer(info + 8))):
        names.append(name.removeprefix("*"))
        info = process.integer(info + 16)
    has_text = {"St13runtime_error", "St11logic_error"} & set(names)
    text = process.string(process.integer(header + 72)) if has_text else ""
    return demangle(f"_ZTI{names[0]}").removeprefix("typeinfo for ") if names else "", text
