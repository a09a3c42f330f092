"""Search the call graph for paths that pass no CPU check."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from crashsite.audit.cpu_checks import CpuChecks, features_in_name
from crashsite.audit.entry_points import python_tables
from crashsite.audit.function import FunctionBody
from crashsite.audit.graph import Graph
from crashsite.audit.program import Program
from crashsite.audit.report import Rule
from crashsite.binaries import demangle

# Bytes of code that are decoded in full, which takes about two seconds and 60 MB a megabyte.
_BUDGET = 12 << 20
_BUDGET_AFTER_A_FINDING = 400 << 10
_BUDGET_TO_NARROW = 300 << 10
_LARGEST_FUNCTION = 2 << 20


class Unguarded(NamedTuple):
    """A function that a rule reports, with the instructions that no check guards."""

    function: int
    rule: Rule
    reason: str
    rows: list[int]
    root: str = ""


class CallSearch:
    """Walks the calls of one binary, and decodes functions as far as its budget allows."""

    def __init__(self, program: Program, checks: CpuChecks) -> None:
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
            self._edges = Graph.of(*np.hstack((np.array(program.calls), np.array(offers).T)))
            callers = self._edges.reversed()
        self.leading = callers.closure(program.needs_more)
        """The functions from which calls lead to an instruction that the CPU lacks."""
        self.cut_short = False
        self._bodies: dict[int, FunctionBody] = {}
        self._decoded, self._budget = 0, _BUDGET

    def body(self, function: int) -> FunctionBody:
        if function not in self._bodies:
            self._decoded += self.program.size(function)
            self._bodies[function] = FunctionBody(self.program, self.checks, self.tables, function)
        return self._bodies[function]

    def found_one(self) -> None:
        """Lower the budget, because one finding already decides the exit status."""
        self._budget = min(self._budget, self._decoded + _BUDGET_AFTER_A_FINDING)

    def can_decode(self, function: int) -> bool:
        size = self.program.size(function)
        if function in self._bodies or (self._decoded < self._budget and size < _LARGEST_FUNCTION):
            return True
        self.cut_short = True
        return False

    def label(self, function: int) -> str:
        return demangle(self.program.name(function)) or f"{self.program.span(function)[0]:#x}"

    def declares_more(self, function: int) -> bool:
        """Whether its name asks for something that the CPU lacks."""
        return not features_in_name(self.program.name(function)) <= self.program.features

    def exposed(self, roots: list[int], within: set[int] | None = None) -> Iterator[list[int]]:
        """A path from a root to each function that needs too much, with no test along it."""
        program = self.program
        allowed = self.leading if within is None else within
        # Decoding is slow, so the likeliest guards go first, and narrow the search.
        near = program.needs_more | program.callers.from_any(program.needs_more)
        for likely in (self.checks.aware, near):
            limit = min(self._budget, self._decoded + _BUDGET_TO_NARROW)

            def decode(function: int, likely: set[int] = likely, limit: int = limit) -> bool:
                cheap = self._decoded + program.size(function) < limit
                return function in self._bodies or (function in likely and cheap)

            callers = dict(self.walk(roots, allowed, decode))
            needing = (f for f in callers if f in program.needs_more)
            ends = [f for f in needing if not decode(f) or self.body(f).open_rows]
            inside = np.isin(self._edges.sources, list(callers))
            backward = Graph.of(self._edges.targets[inside], self._edges.sources[inside])
            allowed = backward.closure(ends)
        callers = {}
        for function, caller in self.walk(roots, allowed):
            callers[function] = caller
            decoded = function in program.needs_more and self.can_decode(function)
            if decoded and self.body(function).open_rows:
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
                is_open = self.body(function).open_calls if self.can_decode(function) else ()
                callees = [f for f in callees if f in is_open]
            seen.update(callees)
            queue += ((callee, function) for callee in callees)
