"""Evidence in, diagnosis out. Pure: the same evidence always gives the same record."""

from crashsite.diagnose.cause import advice_for, runnable
from crashsite.diagnose.diagnosis import Masking, classify, diagnose, diagnose_again, labelled
from crashsite.diagnose.frames import (
    TERMINATE,
    Blame,
    blame,
    is_exiting,
    is_helper,
    is_interpreter,
    is_python_noise,
    is_system,
    meanwhile,
    name_of,
    owner,
)
from crashsite.diagnose.knowledge import BUILT_IN, Knowledge, as_id, group_id
from crashsite.diagnose.known_causes import PATTERN_FIELDS, KnownCause
from crashsite.diagnose.messages import GPU_ERRORS, HEAP_ERRORS, STICKY_GPU_ERRORS, gist
from crashsite.diagnose.parameters import deciding_parameter
from crashsite.diagnose.signature import module_name, without_varying_parts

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
    "Masking",
    "advice_for",
    "as_id",
    "blame",
    "classify",
    "deciding_parameter",
    "diagnose",
    "diagnose_again",
    "gist",
    "group_id",
    "is_exiting",
    "is_helper",
    "is_interpreter",
    "is_python_noise",
    "is_system",
    "labelled",
    "meanwhile",
    "module_name",
    "name_of",
    "owner",
    "runnable",
    "without_varying_parts",
]
