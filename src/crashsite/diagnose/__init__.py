"""Evidence in, diagnosis out. Pure: the same evidence always gives the same record."""

from crashsite.diagnose._cause import advice_for, runnable
from crashsite.diagnose._diagnosis import Masking, diagnose, diagnose_again, labelled
from crashsite.diagnose._frames import (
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
from crashsite.diagnose._kind import classify
from crashsite.diagnose._knowledge import BUILT_IN
from crashsite.diagnose._messages import GPU_ERRORS, HEAP_ERRORS, STICKY_GPU_ERRORS, gist
from crashsite.diagnose._parameters import deciding_parameter
from crashsite.diagnose._schema import PATTERN_FIELDS, Knowledge, KnownCause, as_id, group_id
from crashsite.diagnose._signature import module_name, steady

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
    "steady",
]
