"""What an audit found, and what it did not check."""

from msgspec import Struct


class Finding(Struct, kw_only=True):
    file: str
    function: str | None
    start: int
    end: int
    address: int
    """Of `instruction`; like `start` and `end`, relative to the image base."""
    instruction: str
    requires: list[str]
    """What `instruction` needs."""
    missing: list[str]
    """What the CPU lacks, of all that the function's unguarded instructions need."""
    rule: str
    reason: str
    fingerprint: str
    """Stays the same when the function only moves."""


class Unchecked(Struct):
    file: str | None
    reason: str


class Report(Struct, kw_only=True):
    schema: int = 1
    cpu: str
    files: int
    """How many binaries were read."""
    findings: list[Finding]
    in_baseline: int | None = None
    """How many findings are left out because the baseline has them too."""
    not_checked: list[Unchecked]
