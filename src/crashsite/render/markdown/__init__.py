"""Markdown for GitHub and GitLab. All of it is redacted, and users' text stays text."""

from crashsite.render.markdown._draft import LIMIT, draft, verdicts
from crashsite.render.markdown._summary import job_summary

__all__ = ["LIMIT", "draft", "job_summary", "verdicts"]
