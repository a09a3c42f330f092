"""Records in, text out."""

from crashsite.render._record import ci_line
from crashsite.render._safe import printable, to_json
from crashsite.render._terminal import describe, headline, summary

__all__ = ["ci_line", "describe", "headline", "printable", "summary", "to_json"]
