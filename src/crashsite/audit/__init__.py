"""Find instructions that a CPU lacks and that no CPU check guards, without running anything."""

from crashsite.audit._audit import audit
from crashsite.audit._report import Finding, Report, Unchecked
from crashsite.audit._text import describe

__all__ = ["Finding", "Report", "Unchecked", "audit", "describe"]
