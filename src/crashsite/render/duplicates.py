"""Whether two crashes are one bug, and the evidence on both sides."""

import re
from collections.abc import Iterable
from typing import NamedTuple, get_args

from crashsite.analysis.likeness import same
from crashsite.diagnose import Knowledge, blame, gist, is_interpreter, module_name, name_of, steady
from crashsite.model import Crash, Environment, Likeness, Side, Verdict

_NEAR = 3
"""How many frames out from the blamed one still count as the same code."""
_LINKS = {
    "native frame": "both die in the same native function",
    "Python frame": "both die under the same Python function",
    "test": "both die in the same test",
}


class _Profile(NamedTuple):
    """A crash, as it is compared."""

    crash: Crash
    facts: dict[str, str | None]
    near: list[str]


class Other(NamedTuple):
    source: str
    crash: Crash
    environment: Environment | None


def compared(
    crash: Crash, environment: Environment | None, others: Iterable[Other], knowledge: Knowledge
) -> list[Likeness]:
    """The closest first."""
    this = _profile(crash, environment, knowledge)
    found = [
        _compare(this, _profile(other.crash, other.environment, knowledge), other.source)
        for other in others
    ]
    return sorted(
        found,
        key=lambda each: (
            get_args(Verdict).index(each.verdict),
            -sum(side.this == side.other for side in each.evidence),
        ),
    )


def _profile(crash: Crash, environment: Environment | None, knowledge: Knowledge) -> _Profile:
    blamed, place = blame(crash.native_stack, knowledge), environment or Environment()
    frame = blamed.culprit or blamed.innermost
    ours = frame and not is_interpreter(frame, knowledge)
    instruction = crash.instruction if crash.kind == "illegal-instruction" else None
    needs = instruction.requires if instruction else []
    families = sorted({"AVX-512" if name.startswith("avx512") else name for name in needs})
    has = "yes" if set(needs) <= set(place.cpu_features) else "no"
    facts = {
        "kind": crash.kind,
        "native frame": (crash.native_key or "").partition(": ")[2],
        "library": module_name(frame) if frame and ours else None,
        "Python frame": (crash.python_key or "").partition(": ")[2],
        "test": re.split(r"[\\/]", (crash.test or "").partition("[")[0])[-1],
        "message": gist(crash.message),
        "instruction": instruction.text if instruction else None,
        "it needs": ", ".join(families),
        "the CPU has that": has if needs and place.cpu_features else None,
        "CPU": place.cpu,
        "GPU": ", ".join(sorted(set(place.gpus))),
        "Python": place.python and place.python + "t" * bool(place.free_threaded),
        "system": place.platform,
    }
    near = [
        name for frame in blamed.callers[:_NEAR] if crash.native_key and (name := name_of(frame))
    ]
    return _Profile(crash, {name: value or None for name, value in facts.items()}, near)


def _compare(this: _Profile, other: _Profile, source: str) -> Likeness:
    verdict, reason = _verdict(this, other)
    sides = (Side(name, value, other.facts[name]) for name, value in this.facts.items())
    return Likeness(
        source=source,
        group=other.crash.group,
        signature=other.crash.signature,
        known_issue=other.crash.known_issue,
        verdict=verdict,
        reason=reason,
        evidence=[side for side in sides if side.this or side.other],
    )


def _verdict(this: _Profile, other: _Profile) -> tuple[Verdict, str]:
    a, b = this.crash, other.crash
    shared = {name for name, value in this.facts.items() if value and value == other.facts[name]}
    differing = {name for name, value in this.facts.items() if value and other.facts[name]} - shared
    link = next((reason for name, reason in _LINKS.items() if name in shared), None)
    if not link and "message" in shared and a.signature == b.signature:
        link = "both say the same as they die"
    at_odds = differing & {"library", "it needs"}
    # A search takes faults of several kinds for one damaged heap. A verdict calls those related.
    if link and a.kind == b.kind and same(a, b) and ("native frame" in shared or not at_odds):
        unseen = "; no native frame is there to confirm it" * (not a.native_key or not b.native_key)
        return "same", f"the kind is the same, and {link}{unseen}"

    if a.kind == b.kind == "illegal-instruction" and not at_odds:
        where = " in the same library" * ("library" in shared)
        if "it needs" in shared:
            return (
                "related",
                f"both run {this.facts['it needs']} code{where}: one build may cause both",
            )
        if where:
            return "related", f"both meet an illegal instruction{where}"
    links = [link] if link else []
    if not links and any(
        x.near[:1] and x.near[0] in y.near for x, y in ((this, other), (other, this))
    ):
        links.append("one dies in a function that the other was called from")
    said = steady(this.facts["message"] or "")
    # A damaged heap says the same few things whatever damaged it.
    if said and a.kind == b.kind != "heap-corruption":
        links += ["their last words are the same"] * (said == steady(other.facts["message"] or ""))
    if a.signature == b.signature:
        links.append("they die in the same way, which is all that is known of them")
    apart = next((name for name in ("kind", "library", *_LINKS) if name in differing), None)
    if links:
        return "related", links[0] + (f", but the {apart} differs" if apart else "")
    if "weak" in (a.strength, b.strength) or not apart:
        return "different", "nothing links them, but too little is known to rule out one cause"
    return "different", f"the {apart} differs, and nothing else links them"
