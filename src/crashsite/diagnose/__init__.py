"""Evidence in, diagnosis out. Pure: the same evidence always gives the same record."""

import hashlib

from crashsite.diagnose._cause import explain
from crashsite.diagnose._frames import TERMINATE, Blame, blame, is_python_noise, is_system, owner
from crashsite.diagnose._kind import classify
from crashsite.diagnose._knowledge import BUILT_IN
from crashsite.diagnose._messages import GPU_ERRORS, HEAP_ERRORS, STICKY_GPU_ERRORS
from crashsite.diagnose._parameters import deciding_parameter
from crashsite.diagnose._schema import PATTERN_FIELDS, Knowledge, KnownCause
from crashsite.diagnose._signature import sign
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
    "blame",
    "classify",
    "deciding_parameter",
    "diagnose",
    "is_python_noise",
    "is_system",
    "owner",
]


def diagnose(
    evidence: Evidence, environment: Environment | None = None, knowledge: Knowledge = BUILT_IN
) -> Crash:
    kind = classify(evidence, knowledge)
    blamed = blame(evidence.native_stack, knowledge)
    cause, advice = explain(evidence, kind, blamed, environment or Environment(), knowledge)
    keys = sign(evidence, kind, blamed, knowledge)
    return Crash(
        **{name: getattr(evidence, name) for name in Evidence.__struct_fields__},
        kind=kind,
        native_module=blamed.innermost.module if blamed.innermost else None,
        cause=cause,
        advice=advice,
        signature=keys.signature,
        strength=keys.strength,
        group=hashlib.sha256(keys.signature.encode(errors="replace")).hexdigest()[:10],
        native_key=keys.native,
        python_key=keys.python,
    )
