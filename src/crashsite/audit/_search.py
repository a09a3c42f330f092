"""Paths of calls along which no CPU check stands."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from crashsite.audit._body import Body
from crashsite.audit._checks import Checks
from crashsite.audit._entries import python_tables
from crashsite.audit._links import Links
from crashsite.audit._names import promised
from crashsite.audit._program import Program
from crashsite.binaries import demangle

# Bytes of code that are decoded in full, which takes about two seconds and 60 MB a megabyte.
_BUDGET = 12 << 20
_BUDGET_AFTER_A_LEAK = 400 << 10
_BUDGET_TO_NARROW = 300 << 10
_LARGEST_FUNCTION = 2 << 20


class Leak(NamedTuple):
    function: int
    rule: str
    reason: str
    rows: list[int]
    root: str = ""


class Search:
    def __init__(self, program: Program, checks: Checks) -> None:
        self.program, self.checks = program, checks
        self.tables = python_tables(program)
        offers = [
            (user, function)
            for user in program.takes.into_any(self.tables)
            for table in program.takes.at(user)
            for function in self.tables.get(table, ())
        ]
        self._edges, callers = program.calls, program.callers
        if offers:
            self._edges = Links.of(*np.hstack((np.array(program.calls), np.array(offers).T)))
            callers = self._edges.reversed()
        self.leading = callers.closure(program.needy)
        """The functions from which calls lead to an instruction that the CPU lacks."""
        self.cut_short = False
        self._bodies: dict[int, Body] = {}
        self._spent, self._budget = 0, _BUDGET

    def body(self, function: int) -> Body:
        if function not in self._bodies:
            self._spent += self.program.size(function)
            self._bodies[function] = Body(self.program, self.checks, self.tables, function)
        return self._bodies[function]

    def found_one(self) -> None:
        """The verdict is settled, so the rest of the list is worth less time."""
        self._budget = min(self._budget, self._spent + _BUDGET_AFTER_A_LEAK)

    def affordable(self, function: int) -> bool:
        size = self.program.size(function)
        if function in self._bodies or (self._spent < self._budget and size < _LARGEST_FUNCTION):
            return True
        self.cut_short = True
        return False

    def label(self, function: int) -> str:
        return demangle(self.program.name(function)) or f"{self.program.span(function)[0]:#x}"

    def declares_more(self, function: int) -> bool:
        """Whether its name asks for something that the CPU lacks."""
        return not promised(self.program.name(function)) <= self.program.features

    def exposed(self, roots: list[int], within: set[int] | None = None) -> Iterator[list[int]]:
        """A path from a root to each function that needs too much, with no test along it."""
        program = self.program
        allowed = self.leading if within is None else within
        # Decoding is slow, so the likeliest guards go first, and narrow the search.
        for likely in (self.checks.aware, program.needy | program.callers.from_any(program.needy)):
            limit = min(self._budget, self._spent + _BUDGET_TO_NARROW)

            def decode(function: int, likely: set[int] = likely, limit: int = limit) -> bool:
                cheap = self._spent + program.size(function) < limit
                return function in self._bodies or (function in likely and cheap)

            callers = dict(self.walk(roots, allowed, decode))
            ends = [
                f
                for f in callers
                if f in program.needy and (not decode(f) or self.body(f).open_rows)
            ]
            inside = np.isin(self._edges.sources, list(callers))
            allowed = Links.of(self._edges.targets[inside], self._edges.sources[inside]).closure(
                ends
            )
        callers = {}
        for function, caller in self.walk(roots, allowed):
            callers[function] = caller
            if (
                function in program.needy
                and self.affordable(function)
                and self.body(function).open_rows
            ):
                path = [function]
                while callers[path[-1]] != path[-1]:
                    path.append(callers[path[-1]])
                yield path[::-1]

    def walk(
        self,
        roots: Iterable[int],
        allowed: Container[int],
        decode: Callable[[int], bool] | None = None,
    ) -> Iterator[tuple[int, int]]:
        """Each function that the roots reach past no test, nearest first, and its caller.

        The calls of a function that `decode` declines are all taken to be open.
        """
        queue = deque((root, root) for root in roots if root in allowed)
        seen = {root for root, _ in queue}
        while queue:
            function, caller = queue.popleft()
            yield function, caller
            callees = [f for f in self._edges.at(function) if f in allowed and f not in seen]
            if callees and (decode is None or decode(function)):
                is_open = self.body(function).open_calls if self.affordable(function) else ()
                callees = [f for f in callees if f in is_open]
            seen.update(callees)
            queue += ((callee, function) for callee in callees)
