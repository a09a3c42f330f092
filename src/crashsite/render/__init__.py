"""Records in, text out."""

from crashsite.render._console import echo, show
from crashsite.render._environment import comparison, environment_summary
from crashsite.render._groups import overview, subject
from crashsite.render._rank import by_harm, ranked
from crashsite.render._record import ci_line
from crashsite.render._safe import printable, to_json
from crashsite.render._terminal import describe, headline, summary
from crashsite.render._trend import PARTLY_READ, coverage_line, no_crash

__all__ = [
    "PARTLY_READ",
    "by_harm",
    "ci_line",
    "comparison",
    "coverage_line",
    "describe",
    "echo",
    "environment_summary",
    "headline",
    "no_crash",
    "overview",
    "printable",
    "ranked",
    "show",
    "subject",
    "summary",
    "to_json",
]
