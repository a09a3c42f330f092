"""Read the Python stack of each thread from CPython's structures.

pystack does that for Linux. For Windows we follow a table of offsets, because no library reads
a stopped free-threaded process there. That reader needs only a snapshot, so it runs anywhere.
"""

import re
import struct
import sys
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from crashsite.model import PythonFrame
from crashsite.stacks.snapshot import Memory, Snapshot
from crashsite.stacks.win32 import find_export

if sys.platform == "linux":
    from pystack.engine import get_process_threads

_DLL = re.compile(r"(?i)python3(\d+t?)\.dll")
_MAX_FRAMES = 200
_AGENT = "<_crashsite"
_C_STACK = 3
"""Frames with this owner or a higher one are the interpreter's own."""


class _Offsets(NamedTuple):
    """Where a version keeps its fields on Windows x86-64, as `offsetof` gives it."""

    runtime: tuple[int, int, int] | None
    """The first interpreter, the next, and its first thread. Since 3.13 the runtime states them."""
    thread_id: int
    frame: tuple[int, ...]
    """The pointers that lead from a thread to its frame."""
    back: int
    code: int
    instruction: int
    owner: int | None
    first_line: int
    file: int
    """The name follows it."""
    lines: int
    bytecode: int | None
    header: int = 16
    strings: tuple[int, int] = (40, 56)
    """Where the characters of an ASCII string begin, and those of any other."""
    kind: tuple[int, int] = (32, 2)
    copies: tuple[int, int] | None = None
    """A frame's index among the per-thread copies of its bytecode, and the code's list of them."""


_WIDE = (48, 72)
_OFFSETS = {
    "9": _Offsets((32, 0, 8), 176, (24,), 24, 32, 104, None, 40, 104, 120, None, strings=_WIDE),
    "10": _Offsets((32, 0, 8), 176, (24,), 24, 32, 96, None, 40, 104, 120, None, strings=_WIDE),
    "11": _Offsets((40, 0, 16), 152, (56, 8), 48, 32, 56, 69, 72, 112, 136, 184, strings=_WIDE),
    "12": _Offsets((40, 0, 72), 136, (56, 0), 8, 0, 56, 70, 68, 112, 136, 192),
    "13": _Offsets(None, 152, (72,), 8, 0, 56, 70, 68, 112, 136, 200),
    "13t": _Offsets(None, 152, (72,), 8, 0, 56, 70, 84, 128, 152, 216, 32, (56, 72), (48, 2)),
    "14": _Offsets(None, 152, (72,), 8, 0, 56, 74, 68, 112, 136, 208),
    "14t": _Offsets(
        None, 152, (72,), 8, 0, 56, 78, 84, 128, 152, 232, 32, (56, 72), (52, 0), (72, 224)
    ),
}


def python_stacks(snapshot: Snapshot) -> dict[int, list[PythonFrame]]:
    """The frames by thread id, innermost first. This may raise anything on a damaged process."""
    stacks: dict[int, list[PythonFrame]] = {}
    read = _read_with_pystack if snapshot.system == "linux" else _read_with_offsets
    for tid, frames in read(snapshot):
        # A thread has a state in each interpreter that it has entered.
        own = [frame for frame in frames[:_MAX_FRAMES] if not frame.file.startswith(_AGENT)]
        stacks[tid] = stacks.get(tid) or own
    return stacks


def _read_with_pystack(snapshot: Snapshot) -> Iterator[tuple[int, list[PythonFrame]]]:
    for thread in get_process_threads(snapshot.pid, stop_process=False):
        codes = [frame.code for frame in thread.frames][::-1]
        yield (
            thread.tid,
            [PythonFrame(c.filename, c.location.lineno or None, c.scope) for c in codes],
        )


def _read_with_offsets(snapshot: Snapshot) -> Iterator[tuple[int, list[PythonFrame]]]:
    for module in snapshot.modules:
        version = _DLL.fullmatch(module.name)
        runtime = version and find_export(snapshot.memory, module, "_PyRuntime")
        if version and runtime and version[1] in _OFFSETS:
            yield from _FrameReader(snapshot.memory, version[1]).stacks(runtime)


class _FrameReader:
    def __init__(self, memory: Memory, version: str) -> None:
        self._read, self._at = memory.read, memory.integer
        self._version, self._layout = version, _OFFSETS[version]
        self._texts: dict[int, str] = {}

    def _chain(self, item: int, link: int) -> Iterator[int]:
        """Follow a linked list, which a crash may have made circular."""
        seen = {0}
        while item not in seen:
            seen.add(item)
            yield item
            item = self._at(item + link)

    def stacks(self, runtime: int) -> Iterator[tuple[int, list[PythonFrame]]]:
        layout = self._layout
        head, link, threads = layout.runtime or (self._at(runtime + x) for x in (40, 64, 72))
        for interpreter in self._chain(self._at(runtime + head), link):
            for thread in self._chain(self._at(interpreter + threads), 8):
                frame = thread
                for offset in layout.frame:
                    frame = self._at(frame + offset)
                frames = map(self._frame, islice(self._chain(frame, layout.back), _MAX_FRAMES))
                yield self._at(thread + layout.thread_id, 4), list(filter(None, frames))

    def _frame(self, frame: int) -> PythonFrame | None:
        layout = self._layout
        if layout.owner and self._at(frame + layout.owner, 1) >= _C_STACK:
            return None
        code = self._at(frame + layout.code) & ~7
        file, name = (self._text(self._at(code + layout.file + step)) for step in (0, 8))
        if not file or not name:
            return None
        if layout.bytecode is None:
            index = self._at(frame + layout.instruction, 4, signed=True)
            offset = index * (1 if self._version == "9" else 2)
        else:
            start = code + layout.bytecode
            if layout.copies:
                index = self._at(frame + layout.copies[0], 4)
                start = self._at(self._at(code + layout.copies[1]) + 8 + 8 * index)
            offset = self._at(frame + layout.instruction) - start
        table = self._at(code + layout.lines)
        size = min(self._at(table + layout.header), 1 << 22)
        lines, first = self._read(table + layout.header + 16, size), code + layout.first_line
        return PythonFrame(file, self._line(lines, self._at(first, 4), max(offset, 0)), name)

    def _line(self, table: bytes, line: int, offset: int) -> int | None:
        if self._layout.bytecode:
            # The format is that of the Python which runs this.
            code = compile("0", "", "eval").replace(co_linetable=table, co_firstlineno=line)
            return next((n for start, end, n in code.co_lines() if start <= offset < end), None)
        end = 0
        for length, step in struct.iter_unpack("Bb", table):
            end += length
            if self._version == "10" and step != -128:
                line += step
            if end > offset:
                break
            if self._version == "9":
                line += step
        return line

    def _text(self, address: int) -> str:
        if address not in self._texts:
            layout = self._layout
            state = self._at(address + layout.kind[0], 1) >> layout.kind[1]
            width, length = state & 7, self._at(address + layout.header)
            codec = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}.get(width)
            start = address + layout.strings[not state & 16]
            valid = codec and length < 4096
            data = self._read(start, width * length) if valid else b""
            self._texts[address] = data.decode(codec or "ascii", "replace")
        return self._texts[address]
