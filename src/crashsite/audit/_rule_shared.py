"""A dispatcher's choice for an older CPU calls a function that was built for a newer one.

Each object file that uses an inline function has its own copy, and the linker keeps any one. But
the choices for a newer CPU also share functions, rightly, and often need nothing new themselves.
So a choice counts only with evidence that it is meant for the older CPU.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator

from crashsite.audit._search import Leak, Search
from crashsite.audit._tests import rip_target

_DEPTH = 6
_TRIED = 4
_MOST_BELOW = 200
_LONGEST_TABLE = 8


def shared(search: Search) -> Iterator[Leak]:
    program, checks = search.program, search.checks
    below = functools.cache(functools.partial(_below, search))
    for dispatcher in sorted(checks.aware - program.needy) if checks.own else ():
        pointed = _pointed(search, dispatcher)
        choices = (pointed | set(program.calls.at(dispatcher))) & search.leading
        if len(choices) < 2 or search.declares_more(dispatcher):
            continue
        choices = set(map(program.behind_stub, choices)) - checks.aware
        if choices <= program.needy:
            continue
        users = defaultdict(list)
        for choice in sorted(choices):
            for function in (below(choice) & program.needy) - {choice}:
                users[function].append(choice)
        certain = None
        # What a pointer holds until the dispatcher overwrites it is the fallback.
        defaults = program.starting(
            filter(None, map(program.image.pointer, program.stores.at(dispatcher)))
        )
        for function, sharing in users.items():
            older = [f for f in sharing if f not in program.needy and not search.declares_more(f)]
            if len(sharing) < 2 or not older or search.declares_more(function):
                continue
            if not all(map(search.affordable, (dispatcher, *sharing))):
                return
            if certain is None:
                certain = _on_every_side(search, dispatcher, pointed, below)
            for choice, rival in itertools.product(older[:_TRIED], sharing[-_TRIED:]):
                if choice != rival and (
                    function in certain
                    or (choice in defaults and rival not in defaults)
                    or _built_for_less(search, choice, rival, function)
                ):
                    if function in dict(
                        search.walk([choice], below(choice) - program.needy | {function})
                    ):
                        yield from _leak(search, dispatcher, choice, rival, function)
                    break


def _leak(
    search: Search, dispatcher: int, choice: int, rival: int, function: int
) -> Iterator[Leak]:
    if search.affordable(function) and (rows := search.body(function).open_rows):
        reason = (
            f"{search.label(dispatcher)} chooses {search.label(choice)} for older CPUs, but that "
            f"calls this function just as {search.label(rival)} does: the linker may have kept "
            "the newer CPU's copy of an inline function."
        )
        yield Leak(function, "shared", reason, rows)


def _pointed(search: Search, dispatcher: int) -> set[int]:
    """The functions whose address it takes, overwrites, or finds in a short table."""
    program = search.program
    addresses = program.takes.at(dispatcher)
    for table in {*addresses, *program.stores.at(dispatcher)}:
        for slot in range(table, table + 8 * _LONGEST_TABLE, 8):
            if not (target := program.image.pointer(slot)):
                break
            addresses.append(target)
    return program.starting(addresses) if addresses else set()


def _below(search: Search, function: int) -> set[int]:
    """Itself and what it soon calls on the way to a needy function, short of any dispatcher."""
    program, aware = search.program, search.checks.aware
    found = level = ({function} & search.leading) - aware
    for _ in range(_DEPTH):
        if level and len(found) < _MOST_BELOW:
            level = (program.calls.from_any(level) & search.leading) - aware - found
            found = found | level
    return found


def _built_for_less(search: Search, choice: int, rival: int, function: int) -> bool:
    program = search.program
    if program.name(choice) and search.declares_more(rival):
        return True
    if rival in map(program.behind_stub, program.calls.at(choice)):
        return False
    if not (search.affordable(function) and search.body(function).uses("mm", vex=True)):
        return False
    older, newer = search.body(choice), search.body(rival)
    if rival in program.wide and function in program.wide and older.uses("ymm", vex=True):
        return True
    # A compiler that may use AVX never emits the older SSE encodings.
    return (
        older.uses("xmm", vex=False)
        and newer.uses("mm", vex=True)
        and not newer.uses("xmm", vex=False)
    )


def _on_every_side(
    search: Search, dispatcher: int, pointed: set[int], below: Callable[[int], set[int]]
) -> set[int]:
    """The functions that are reached whatever the dispatcher finds."""
    program, body = search.program, search.body(dispatcher)
    marks = {index: set().union(*map(below, callees)) for index, callees in body.callees.items()}
    common = set.intersection(*map(below, pointed)) if len(pointed) > 1 else set()
    for index in body.live if common else ():
        address = rip_target(body.rows[index])
        if address and program.starting([address, program.image.pointer(address) or -1]) & pointed:
            marks[index] = common
    # What is called before the first test, or after the last, is not the dispatcher's choice.
    for index in body.unavoidable({index: [index] for index in body.callees}, body.visible_tests):
        del marks[index]
    return body.unavoidable(marks, body.tests)
