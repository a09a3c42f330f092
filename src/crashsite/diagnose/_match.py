"""Find the known cause that the evidence shows."""

import re
from collections.abc import Callable, Iterable

from crashsite.diagnose._frames import name_of
from crashsite.diagnose._schema import PATTERN_FIELDS, Knowledge, KnownCause
from crashsite.model import Environment, Evidence, Kind

_TEXTS: dict[str, Callable[[Evidence, Environment], Iterable[str | None]]] = {
    "message": lambda e, _: [e.message],
    "output": lambda e, _: [e.message, e.output],
    "native_function": lambda e, _: map(name_of, e.native_stack),
    "native_module": lambda e, _: (frame.module for frame in e.native_stack),
    "python_frame": lambda e, _: (
        f"{frame.file}:{frame.function}".replace("\\", "/") for frame in e.python_stack
    ),
    "fault_file": lambda e, _: [e.fault_file],
    "variable": lambda _, env: map("=".join, env.variables.items()),
    "package": lambda _, env: map("==".join, env.packages.items()),
    "gpu": lambda _, env: env.gpus,
}


def known_cause(
    evidence: Evidence, kind: Kind, environment: Environment, knowledge: Knowledge
) -> KnownCause | None:
    for rule in knowledge.causes:
        if (
            (not rule.kinds or kind in rule.kinds)
            and (not rule.phases or evidence.phase in rule.phases)
            and rule.free_threaded in (None, environment.free_threaded)
            and all(
                any(text and re.search(pattern, text) for text in _TEXTS[f](evidence, environment))
                for f in PATTERN_FIELDS
                if (pattern := getattr(rule, f)) is not None
            )
        ):
            return rule
    return None


def telling_line(rule: KnownCause, evidence: Evidence) -> str | None:
    """The line of earlier output on which the rule rests, if it rests on one."""
    if rule.output is None or re.search(rule.output, evidence.message or ""):
        return None
    lines = (evidence.output or "").splitlines()
    return next((line for line in lines if re.search(rule.output, line)), None)
