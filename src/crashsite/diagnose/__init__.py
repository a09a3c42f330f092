"""Evidence in, diagnosis out. Pure: the same evidence always gives the same record."""

from msgspec import structs

from crashsite.diagnose._cause import advice_for, explain
from crashsite.diagnose._frames import (
    TERMINATE,
    Blame,
    blame,
    is_helper,
    is_interpreter,
    is_python_noise,
    is_system,
    meanwhile,
    name_of,
    owner,
)
from crashsite.diagnose._kind import classify
from crashsite.diagnose._knowledge import BUILT_IN
from crashsite.diagnose._messages import GPU_ERRORS, HEAP_ERRORS, STICKY_GPU_ERRORS, gist
from crashsite.diagnose._parameters import deciding_parameter
from crashsite.diagnose._schema import PATTERN_FIELDS, Knowledge, KnownCause
from crashsite.diagnose._signature import group_id, module_name, sign, steady
from crashsite.model import Crash, Environment, Evidence

__all__ = [
    "BUILT_IN",
    "GPU_ERRORS",
    "HEAP_ERRORS",
    "PATTERN_FIELDS",
    "STICKY_GPU_ERRORS",
    "TERMINATE",
    "Blame",
    "Knowledge",
    "KnownCause",
    "advice_for",
    "blame",
    "classify",
    "deciding_parameter",
    "diagnose",
    "gist",
    "group_id",
    "is_helper",
    "is_interpreter",
    "is_python_noise",
    "is_system",
    "labelled",
    "meanwhile",
    "module_name",
    "name_of",
    "owner",
    "steady",
]


def diagnose(
    evidence: Evidence, environment: Environment | None = None, knowledge: Knowledge = BUILT_IN
) -> Crash:
    kind = classify(evidence, knowledge)
    blamed = blame(evidence.native_stack, knowledge)
    cause, advice = explain(evidence, kind, blamed, environment or Environment(), knowledge)
    keys = sign(evidence, kind, blamed, knowledge)
    crash = Crash(
        **{name: getattr(evidence, name) for name in Evidence.__struct_fields__},
        kind=kind,
        native_module=blamed.innermost.module if blamed.innermost else None,
        cause=cause,
        advice=advice,
        signature=keys.signature,
        strength=keys.strength,
        group=group_id(keys.signature),
        native_key=keys.native,
        python_key=keys.python,
    )
    return labelled(crash, knowledge)


def labelled(crash: Crash, knowledge: Knowledge) -> Crash:
    """With the link under which the project lists it, by either of its keys."""
    issue = knowledge.issue(crash.signature, crash.group, crash.python_key)
    return structs.replace(crash, known_issue=issue) if issue else crash
