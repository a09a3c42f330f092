"""Hardware watchpoints: the four debug registers that x86-64 has for each thread."""

from crashsite.capture.linux import ptrace

SLOTS = 4
_PEEKUSER, _POKEUSER, _DEBUG_REGISTERS = 3, 6, 848
_STATUS, _CONTROL = 6, 7
_ON_WRITE = 1
_LENGTHS = {1: 0, 2: 1, 4: 3, 8: 2}


class Watchpoints:
    """Those of one thread, which must be stopped for each call. A new thread or fork has none.

    A write to a watched address gives the thread SIGTRAP, after the instruction that wrote.
    """

    def __init__(self, tid: int) -> None:
        self._tid, self._control = tid, 0

    def _poke(self, register: int, value: int) -> bool:
        place = _DEBUG_REGISTERS + 8 * register
        return bool(ptrace.libc.ptrace(_POKEUSER, self._tid, place, value) == 0)

    def watch(self, slot: int, address: int, length: int = 1) -> bool:
        """The address must be a multiple of the length. Returns False if the system refuses."""
        others = self._control & ~(0xF << 16 + 4 * slot)
        control = others | 1 << 2 * slot | (_ON_WRITE | _LENGTHS[length] << 2) << 16 + 4 * slot
        if not self._poke(slot, address) or (
            control != self._control and not self._poke(_CONTROL, control)
        ):
            return False
        self._control = control
        return True

    def clear(self, slot: int) -> None:
        self._control &= ~(3 << 2 * slot | 0xF << 16 + 4 * slot)
        self._poke(_CONTROL, self._control)

    def hits(self) -> list[int]:
        """At a SIGTRAP: the slots that caused it."""
        status = ptrace.libc.ptrace(_PEEKUSER, self._tid, _DEBUG_REGISTERS + 8 * _STATUS, None)
        self._poke(_STATUS, 0)
        return [slot for slot in range(SLOTS) if status >= 0 and status >> slot & 1]
