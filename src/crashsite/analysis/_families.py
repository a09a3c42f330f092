"""Groups that may be one bug, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from crashsite.analysis.history import History, Hit
from crashsite.diagnose.same_bug import MEMORY_KINDS, family_keys
from crashsite.model import TestId

Link = tuple[list[str], str]
"""Groups, and the reason that they are related."""

_TELLING = ("os", "python", "gpu", "cuda", "matrix", "driver")


def links(history: History, groups: dict[str, list[Hit]]) -> Iterator[Link]:
    shared: defaultdict[str, list[str]] = defaultdict(list)
    for group, hits in groups.items():
        first = hits[0]
        # Only what is typical of a group counts: by its odd cases, it would touch all others.
        place = _typical(hit.python_key for hit in hits)
        test = _typical(TestId(hit.test).function for hit in hits)
        native = first.signature if first.strength == "strong" else None
        for reason in family_keys(first.kind, native, place, test):
            shared[reason].append(group)
    yield from ((members, reason) for reason, members in shared.items() if len(members) > 1)
    yield from _heap_damage(history, groups)


def _typical(values: Iterable[str | None]) -> str | None:
    counts = Counter(values)
    value, times = counts.most_common(1)[0]
    return value if times * 2 > counts.total() else None


def _heap_damage(history: History, groups: dict[str, list[Hit]]) -> Iterator[Link]:
    """A damaged heap fails anywhere, and sometimes as a bad access."""
    if not any(hits[0].kind == "heap-corruption" for hits in groups.values()):
        return
    systems: defaultdict[frozenset[str], dict[str, set[tuple[str, str]]]] = defaultdict(dict)
    for group, hits in groups.items():
        if hits[0].kind in MEMORY_KINDS:
            jobs = {int(history.setup[hit.job]): hit.job for hit in hits}.values()
            each = [history.traits(job) for job in jobs]
            system = frozenset(value for traits in each for name, value in traits if name == "os")
            systems[system][group] = set.intersection(*each)
    for common in systems.values():
        heaps = [group for group in common if groups[group][0].kind == "heap-corruption"]
        names = {history.name[hit.job] for group in heaps for hit in groups[group]} - {0}
        settings = {t for group in heaps for t in common[group] if t[0] in _TELLING[1:]}
        members = []
        for group, traits in common.items():
            in_those_jobs = [history.name[hit.job] in names for hit in groups[group]]
            # A fault with a native frame to blame has a likelier cause, so it takes more.
            if groups[group][0].strength == "strong":
                members += [group] * all(in_those_jobs)
            elif any(in_those_jobs) or traits & settings:
                members.append(group)
        if len(members) > 1:
            traits = set.intersection(*(common[group] for group in members))
            telling = [f"{n} {v}" for name in _TELLING for n, v in sorted(traits) if n == name]
            where = ", ".join(telling) or "the same jobs or settings"
            yield members, f"heap corruption and memory faults in one environment ({where})"


def joined(found: Iterable[Link]) -> list[tuple[set[str], list[str]]]:
    """The connected groups, with the reasons that connect them."""
    family: dict[str, tuple[set[str], list[str]]] = {}
    for members, reason in found:
        parts = [family.setdefault(group, ({group}, [])) for group in members]
        whole = max(parts, key=lambda part: len(part[0]))
        if others := {id(part): part for part in parts if part is not whole}:
            for groups, reasons in others.values():
                whole[0].update(groups)
                whole[1].extend(reasons)
                family.update(dict.fromkeys(groups, whole))
            whole[1].append(reason)
    return list({id(whole): whole for whole in family.values()}.values())
