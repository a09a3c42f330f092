"""Choose the most specific kind that the evidence supports."""

import re
from itertools import takewhile

from crashsite.diagnose._frames import is_allocator, is_system, name_of
from crashsite.diagnose._schema import Knowledge
from crashsite.model import Evidence, Kind


def classify(evidence: Evidence, knowledge: Knowledge) -> Kind:
    if evidence.stated_kind:
        return evidence.stated_kind
    kind: Kind
    if evidence.signal:
        kind = knowledge.signals.get(evidence.signal, "killed")
    elif evidence.message and evidence.exit_code is None:
        kind = "abort"  # A log can end with the last words, which runtimes follow with abort().
    else:
        kind = knowledge.exit_codes.get(evidence.exit_code or 0, "abnormal-exit")
    if kind == "segfault" and "Sanitizer: stack-overflow" in (evidence.message or ""):
        return "stack-overflow"
    if kind == "segfault" and evidence.signal_code not in ("SI_USER", "SI_TKILL"):
        # The allocator follows its own pointers, so it faults only on those that were damaged.
        # In `free` or `realloc` itself, the pointer may as well be one that it was given.
        inner = takewhile(lambda frame: is_system(frame, knowledge), evidence.native_stack)
        names = [name_of(frame) or "" for frame in inner]
        if any(is_allocator(name, knowledge) for name in names) and not any(
            re.match(pattern, names[0]) for pattern in knowledge.freeing_functions
        ):
            return "heap-corruption"
    if kind not in ("abort", "abnormal-exit"):
        return kind

    # An abort is only the means: the last words, or who called it, tell why.
    for pattern, specific in knowledge.messages:
        if re.search(pattern, evidence.message or "", re.MULTILINE):
            return specific
    names = [*filter(None, map(name_of, evidence.native_stack))]
    for pattern, specific in knowledge.abort_functions:
        if any(re.search(pattern, name) for name in names):
            return specific
    return kind
