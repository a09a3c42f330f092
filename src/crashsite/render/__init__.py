"""Records in, text out."""

from crashsite.render._terminal import describe, headline, summary

__all__ = ["describe", "headline", "summary"]
