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
)
from crashsite.model._environment import Environment
from crashsite.model._findings import Findings

__all__ = [
    "Crash",
    "Environment",
    "Evidence",
    "Findings",
    "Instruction",
    "Kind",
    "NativeFrame",
    "Phase",
    "PythonFrame",
    "Role",
    "Strength",
]
