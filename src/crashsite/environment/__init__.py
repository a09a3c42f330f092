"""Record, read and compare the environments in which programs run."""

from crashsite.environment._compare import compare
from crashsite.environment._listings import LOG_MARKERS, listing, merge, read
from crashsite.environment._packages import distributions
from crashsite.environment._record import record, recorded_variables

__all__ = [
    "LOG_MARKERS",
    "compare",
    "distributions",
    "listing",
    "merge",
    "read",
    "record",
    "recorded_variables",
]
