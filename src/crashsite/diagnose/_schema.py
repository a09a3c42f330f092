"""The shape of what we know. Patterns are regular expressions."""

import hashlib
from typing import get_args

from msgspec import Struct

from crashsite.model import Kind, Phase


def group_id(signature: str) -> str:
    return hashlib.sha256(signature.encode(errors="replace")).hexdigest()[:10]


def as_id(name: str) -> str:
    """What a user typed to name a group, as an id or the start of one. It may be a signature."""
    name = name.strip()
    return (
        group_id(name)
        if name.partition(": ")[0] in get_args(Kind) and ": " in name
        else name.lower()
    )


class KnownCause(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    """Applies when every condition that it sets holds."""

    cause: str
    advice: tuple[str, ...] = ()
    certain: bool = True
    """If not, the conditions only suggest the cause, and it is offered as a thing to check."""

    kinds: tuple[Kind, ...] = ()
    phases: tuple[Phase, ...] = ()
    free_threaded: bool | None = None
    message: str | None = None
    output: str | None = None
    """The message, or a line printed shortly before it."""
    native_function: str | None = None
    native_module: str | None = None
    python_frame: str | None = None
    """Any frame, as `file:function` with forward slashes."""
    fault_file: str | None = None
    variable: str | None = None
    """Any recorded environment variable, as `NAME=value`."""
    package: str | None = None
    """Any installed package, as `name==version`."""
    gpu: str | None = None


PATTERN_FIELDS = (
    "message",
    "output",
    "native_function",
    "native_module",
    "python_frame",
    "fault_file",
    "variable",
    "package",
    "gpu",
)


class Knowledge(Struct, kw_only=True, frozen=True):
    system_modules: tuple[str, ...]
    """The OS, the C and C++ runtimes and crash handlers: never blamed."""
    system_functions: tuple[str, ...]
    """The same, where it is linked statically into another module."""
    system_sources: tuple[str, ...]
    """The same, as the source file or function of a frame that names no module."""
    interpreter_modules: tuple[str, ...]
    """CPython and the glue through which it calls native code."""
    interpreter_sources: tuple[str, ...]
    """The same, as the source file or function of a frame that names no module."""
    helper_functions: tuple[str, ...]
    """Functions that only carry out a death, or an allocation, for their caller."""
    allocator_functions: tuple[str, ...]
    """Functions of a memory allocator. A fault in one of them points to a damaged heap."""
    allocating_functions: tuple[str, ...]
    """Those of them that hand out a new block, and so were given no pointer that could be bad."""
    freeing_functions: tuple[str, ...]
    """Those of them that use their caller's pointer at once, and so fault if that is bad."""
    exit_functions: tuple[str, ...]
    """Functions that run only while the interpreter or the process exits."""
    python_noise: tuple[str, ...]
    """Files of the test runner and the import system."""
    signals: dict[str, Kind]
    exit_codes: dict[int, Kind]
    exit_code_names: dict[int, str]
    messages: tuple[tuple[str, Kind], ...]
    """The first that matches the dying message decides the kind."""
    abort_functions: tuple[tuple[str, Kind], ...]
    """The first that matches a frame of an abort decides the kind."""
    causes: tuple[KnownCause, ...]
    issues: dict[str, str] = {}
    """The link of each crash that the project knows, by its signature or its group's id."""

    def issue(self, *keys: str | None) -> str | None:
        """The link for the first of these signatures and ids that the project lists."""
        # An id also finds the signature that it was made from, which may be masked or outdated.
        listed = {group_id(key): link for key, link in self.issues.items()} | self.issues
        return next((listed[key] for key in keys if key and key in listed), None)
