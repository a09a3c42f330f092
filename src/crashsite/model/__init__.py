"""The records that flow through crashsite."""

from crashsite.model._crash import (
    Crash,
    Evidence,
    Instruction,
    Kind,
    NativeFrame,
    Phase,
    PythonFrame,
    Role,
    Strength,
    ThreadStack,
)
from crashsite.model._environment import Comparison, Difference, Environment
from crashsite.model._findings import RECORD_MARK, Findings, Record

__all__ = [
    "RECORD_MARK",
    "Comparison",
    "Crash",
    "Difference",
    "Environment",
    "Evidence",
    "Findings",
    "Instruction",
    "Kind",
    "NativeFrame",
    "Phase",
    "PythonFrame",
    "Record",
    "Role",
    "Strength",
    "ThreadStack",
]
