"""Records in, text out."""

from crashsite.render.environments import comparison, environment_summary
from crashsite.render.history import PARTLY_READ, by_harm, coverage_line, no_crash, ranked
from crashsite.render.record import ci_line
from crashsite.render.terminal import describe, headline, overview, subject, summary
from crashsite.render.text import echo, printable, show, to_json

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
