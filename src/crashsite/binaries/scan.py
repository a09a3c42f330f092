"""Decode hundreds of megabytes of x86-64 code in a second or two.

The code is cut into thousands of lanes, and NumPy steps the decoding automaton through all of them
at once. A lane starts a little early, since x86 decoding falls into step within a few
instructions, and it is put in step at each known function start.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crashsite.binaries.x86_decoder import (
    CALL,
    CPUID,
    JUMP,
    RIP,
    SHORT_JUMP,
    START,
    TABLE,
    WIDE,
    Event,
    Step,
)

__all__ = ["CALL", "CPUID", "JUMP", "RIP", "SHORT_JUMP", "TABLE", "WIDE", "Scanner", "scanner"]

_RUN_UP = 72
_LANE = 520
_BLOCK = 4000 * _LANE


class Scanner:
    """Finds calls, jumps, data references, and the instructions that a CPU lacks."""

    def __init__(self, features: frozenset[str]) -> None:
        states: dict[Step, int] = {(START, None): 0}
        pending = list(states)
        rows: dict[Any, list[int]] = {}
        for phase, _ in pending:
            if phase in rows:
                continue
            rows[phase] = row = []
            for step in map(functools.partial(phase[0], *phase[1:]), range(256)):
                if step not in states:
                    states[step] = len(states)
                    pending.append(step)
                row.append(states[step])

        def lacking(event: Event) -> Event:
            if isinstance(event, tuple) and features.issuperset(set(event) - {WIDE}):
                return None
            return event

        events = [lacking(event) for _, event in states]
        self.events = list(dict.fromkeys(events))
        """What each number that `scan` yields means."""
        # States with an event come last, so that one comparison finds them.
        order = np.argsort([event is not None for event in events], kind="stable")
        table = np.array([rows[phase] for phase, _ in states])
        self._table = (np.argsort(order)[table[order]] * 256).astype(np.int32).ravel()
        self._first_event = events.count(None) * 256
        self._event = np.array([self.events.index(event) for event in events], np.uint8)[order]

    def scan(
        self, code: NDArray[np.uint8], starts: NDArray[np.int64]
    ) -> Iterator[tuple[NDArray[np.int64], NDArray[np.uint8]]]:
        """Block by block, the offsets of the bytes that reveal an event, and those events.

        `starts` holds, in order, offsets at which an instruction is known to start.
        """
        for begin in range(0, len(code), _BLOCK):
            size = min(_BLOCK, len(code) - begin)
            lane = _LANE if size > 200_000 else 120
            lanes = -(-size // lane)
            block = np.full(_RUN_UP + lanes * lane, 0x90, np.uint8)
            lead = min(begin, _RUN_UP)
            block[_RUN_UP - lead : _RUN_UP + size] = code[begin - lead : begin + size]
            windows = np.lib.stride_tricks.sliding_window_view(block, _RUN_UP + lane)[::lane]
            low, high = np.searchsorted(starts, (begin, begin + size))
            states = self._run(np.ascontiguousarray(windows.T), starts[low:high] - begin, lane)
            found = np.flatnonzero(np.ascontiguousarray((states >= self._first_event).T))
            which = found // lane
            at = (found - which * lane) * lanes + which
            yield found + begin, self._event.take(states.take(at) >> 8)

    def _run(
        self, columns: NDArray[np.uint8], starts: NDArray[np.int64], lane: int
    ) -> NDArray[Any]:
        lanes = columns.shape[1]
        early = starts[(starts % lane >= lane - _RUN_UP) & (starts // lane + 1 < lanes)]
        steps = np.concatenate((starts % lane, early % lane - lane)) + _RUN_UP
        order = np.argsort(steps)
        restarted = np.concatenate((starts // lane, early // lane + 1))[order]
        bounds = np.searchsorted(steps[order], np.arange(len(columns) + 1)).tolist()
        states = np.empty(columns.shape, np.int32)
        state, index = np.zeros(lanes, np.int32), np.empty(lanes, np.int32)
        for step, column in enumerate(columns):
            np.add(state, column, out=index)
            if bounds[step] < bounds[step + 1]:
                index[restarted[bounds[step] : bounds[step + 1]]] &= 255
            state = self._table.take(index, out=states[step], mode="wrap")
        return states[_RUN_UP:]


scanner = functools.cache(Scanner)
