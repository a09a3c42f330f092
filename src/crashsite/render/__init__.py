"""Records in, text out."""

from crashsite.render._console import show
from crashsite.render._environment import comparison, environment_summary
from crashsite.render._record import ci_line
from crashsite.render._safe import printable, to_json
from crashsite.render._terminal import describe, headline, summary

__all__ = [
    "ci_line",
    "comparison",
    "describe",
    "environment_summary",
    "headline",
    "printable",
    "show",
    "summary",
    "to_json",
]
