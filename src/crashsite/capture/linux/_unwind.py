"""Native stacks through libdw, from registers that we give it."""

import os
import re
from collections.abc import Iterator
from ctypes import POINTER, byref, c_bool, c_int, c_uint64, c_void_p
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from crashsite.binaries import demangle
from crashsite.capture.linux import _generated, _libdw, _proc
from crashsite.capture.linux._libdw import dw
from crashsite.capture.linux._ptrace import CPU, Registers
from crashsite.model import NativeFrame

Symbols = dict[tuple[str, int, int], list[NativeFrame]]
"""By a file's path and age, and an offset in it: the frames there, inlined ones first."""

_FRAMES = 256
_VARIABLES = 1 << 16
_LIBC = re.compile(r"libc(?:-[\d.]+)?\.so")
_COMPILERS = re.compile(r"(?i).*(?:llvm|jit)")


class _Module(NamedTuple):
    start: int
    end: int
    path: str
    handle: int

    @property
    def name(self) -> str:
        return os.path.basename(self.path.removesuffix(" (deleted)"))


class Unwinder:
    def __init__(
        self, tid: int, memory: _proc.Memory, mapped: list[_proc.Region], known: Symbols
    ) -> None:
        self._tid, self._memory, self._mapped, self._known = tid, memory, mapped, known
        self.learned: Symbols = {}
        self.files: dict[str, None] = {}
        """Those of the frames so far, in their order."""
        self._registers: Registers = []
        self._find = _libdw.FindDebugInfo(_find_debug_info)
        self._finders = _libdw.table(4, dw.dwfl_linux_proc_find_elf, self._find)
        self._dwfl = dw.dwfl_begin(self._finders)
        self._modules = []
        for start, end, path in _libraries(mapped):
            name = os.fsencode(f"[vdso: {tid}]" if path == "[vdso]" else path)
            handle = dw.dwfl_report_module(self._dwfl, name, start, end)
            self._modules.append(_Module(start, end, path, handle))
        dw.dwfl_report_end(self._dwfl, None, None)
        self._functions = (
            _libdw.NextThread(lambda *_: 0),
            _libdw.GetThread(lambda *_: True),
            _libdw.ReadMemory(self._read),
            _libdw.SetRegisters(self._set_registers),
        )
        self._callbacks = _libdw.table(6, *self._functions)
        dw.dwfl_attach_state(self._dwfl, None, tid, self._callbacks, None)

    def _read(self, dwfl: int, address: int, result: Any, _: int) -> bool:
        word = self._memory.word(address)
        result[0] = word or 0
        return word is not None

    def _set_registers(self, thread: int, _: int) -> bool:
        values = (c_uint64 * len(CPU.dwarf))(*(self._registers[index] for index in CPU.dwarf))
        dw.dwfl_thread_state_register_pc(thread, self._registers[CPU.pc])
        return bool(dw.dwfl_thread_state_registers(thread, 0, len(values), values))

    def _is_code(self, address: int) -> bool:
        region = _proc.region_at(self._mapped, address)
        return region is not None and "x" in region.permissions

    def stack(self, registers: Registers) -> list[NativeFrame]:
        frames = []
        self._registers = registers = list(registers)
        if not self._is_code(registers[CPU.pc]):
            # A call through a bad pointer: nothing ran there, so the caller is one step back.
            frames.append(NativeFrame(None))
            if CPU.link is None:
                back = self._memory.word(registers[CPU.sp]) or 0
                registers[CPU.sp] += 8
            else:
                back = registers[CPU.link]
            registers[CPU.pc] = max(back - 1, 0)
        addresses: list[tuple[int, int]] = []

        def on_frame(frame: int, _: int) -> int:
            pc, exact = c_uint64(), c_bool()
            if not dw.dwfl_frame_pc(frame, byref(pc), byref(exact)):
                return 1
            # A return address may lie past the end of a function whose last call never returns.
            addresses.append((pc.value, pc.value - (not exact.value)))
            return len(addresses) >= _FRAMES

        dw.dwfl_getthread_frames(self._dwfl, self._tid, _libdw.OnFrame(on_frame), None)
        for pc, inside in addresses:
            module = next((m for m in self._modules if m.start <= inside < m.end), None)
            if not self._is_code(inside):
                break
            if module:
                self.files[module.path] = None
                frames += self._frames_at(module, pc, inside)
            else:
                frames.append(self._generated_frame(pc, inside))
        return frames

    def _generated_frame(self, pc: int, inside: int) -> NativeFrame:
        for descriptor in self._descriptors:
            if found := _generated.function_at(self._memory, descriptor, inside):
                return NativeFrame(None, found[0], pc - found[1], True, generated=True)
        return NativeFrame(None, generated=True)

    @cached_property
    def _descriptors(self) -> list[int]:
        return list(self._addresses(_COMPILERS, _generated.DESCRIPTOR))

    def _addresses(self, modules: re.Pattern[str], wanted: bytes) -> Iterator[int]:
        """Of a symbol, in each of these modules."""
        symbol, address = _libdw.Symbol(), c_uint64()
        for handle in (module.handle for module in self._modules if modules.match(module.name)):
            for index in reversed(range(dw.dwfl_module_getsymtab(handle))):
                name = dw.dwfl_module_getsym_info(
                    handle, index, symbol, byref(address), None, None, None
                )
                if name and name.startswith(wanted):
                    yield address.value
                    break

    def _frames_at(self, module: _Module, pc: int, inside: int) -> list[NativeFrame]:
        age = os.stat(module.path).st_mtime_ns if os.path.exists(module.path) else 0
        key = module.path, age, inside - module.start
        if key not in self._known:
            self._known[key] = self.learned[key] = list(_look_up(module, pc, inside))
        return self._known[key]

    def abort_message(self) -> str | None:
        """glibc keeps what it said before an abort, wherever standard error went."""
        for address in self._addresses(_LIBC, b"__abort_msg"):
            record = self._memory.word(address)
            text = self._memory.string(record + 4, 4096) if record else b""
            return text.decode(errors="replace").strip() or None
        return None

    def variables(self) -> dict[str, str] | None:
        """The environment as it is now. /proc shows only the one that the process began with."""
        program = re.compile(re.escape(self._modules[0].name) if self._modules else "")
        # A program that uses the C library's `environ` has a copy, and the library's stays null.
        symbols = chain(*(self._addresses(x, b"__environ") for x in (_LIBC, program)))
        table = next(filter(None, map(self._memory.word, symbols)), None)
        if table is None:
            return None
        pointers = map(self._memory.word, range(table, table + 8 * _VARIABLES, 8))
        found: dict[str, str] = {}
        for pointer in pointers:
            if not pointer:
                break
            name, is_set, value = os.fsdecode(self._memory.string(pointer)).partition("=")
            if not is_set:
                return None  # The crash has damaged the table.
            found.setdefault(name, value)
        return found


def _find_debug_info(module: int, data: int, path: bytes, *rest: Any) -> int:
    """Not the C library's: its frames are never shown, and unpacking that file takes 40 ms."""
    if _LIBC.match(os.path.basename(os.fsdecode(path))):
        return -1
    return int(dw.dwfl_standard_find_debuginfo(module, data, path, *rest))


def _libraries(mapped: list[_proc.Region]) -> Iterator[tuple[int, int, str]]:
    """Each run of mappings of one file that holds code."""
    runs: list[list[_proc.Region]] = []
    for region in mapped:
        if region.path.startswith(("/", "[vdso]")):
            if not runs or runs[-1][0].path != region.path:
                runs.append([])
            runs[-1].append(region)
    for run in runs:
        if any("x" in region.permissions for region in run):
            yield run[0].start, run[-1].end, run[0].path


def _look_up(module: _Module, pc: int, inside: int) -> Iterator[NativeFrame]:
    offset, symbol, number = c_uint64(), _libdw.Symbol(), c_int()
    name = dw.dwfl_module_addrinfo(module.handle, inside, byref(offset), symbol, None, None, None)
    source = dw.dwfl_module_getsrc(module.handle, inside)
    file = source and dw.dwfl_lineinfo(source, None, byref(number), None, None, None)
    place = _text(file), number.value or None
    for function, caller in _inlined(module.handle, inside) if source else ():
        yield NativeFrame(module.name, function, None, True, *place, inlined=True)
        place = caller
    if name and offset.value < symbol[2]:
        function = demangle(name.decode(errors="replace"))
        yield NativeFrame(module.name, function, offset.value + pc - inside, True, *place)
    else:
        yield NativeFrame(module.name, None, pc - module.start, False, *place)


def _inlined(module: int, address: int) -> Iterator[tuple[str, tuple[str | None, int | None]]]:
    """Each function that is inlined here, innermost first, with the place that called it."""
    bias, scopes, files = c_uint64(), POINTER(_libdw.Opaque)(), c_void_p()
    unit = dw.dwfl_module_addrdie(module, address, byref(bias))
    if not unit or dw.dwarf_getscopes(unit, address - bias.value, byref(scopes)) <= 0:
        return
    dw.dwarf_getsrcfiles(unit, byref(files), None)
    for index in range(dw.dwarf_getscopes_die(scopes[0], byref(scopes))):
        scope = scopes[index]
        if dw.dwarf_tag(scope) == _libdw.TAG_SUBPROGRAM:
            return
        if dw.dwarf_tag(scope) == _libdw.TAG_INLINED:
            name = _string(scope, _libdw.AT_LINKAGE_NAME) or _string(scope, _libdw.AT_NAME)
            file = files and dw.dwarf_filesrc(
                files, _number(scope, _libdw.AT_CALL_FILE), None, None
            )
            yield demangle(name or "?"), (_text(file), _number(scope, _libdw.AT_CALL_LINE) or None)


def _string(scope: Any, name: int) -> str | None:
    attribute = _libdw.Opaque()
    return _text(dw.dwarf_formstring(dw.dwarf_attr_integrate(scope, name, attribute)))


def _number(scope: Any, name: int) -> int:
    attribute, value = _libdw.Opaque(), c_uint64()
    dw.dwarf_formudata(dw.dwarf_attr_integrate(scope, name, attribute), byref(value))
    return value.value


def _text(data: Any) -> str | None:
    return data.decode(errors="replace") if data else None
