"""Fetch the logs of many jobs, and record what each shows."""

from crashsite.sweep._filters import Filters, parse_time
from crashsite.sweep._recorder import Tally
from crashsite.sweep._sweep import open_source, sweep

__all__ = ["Filters", "Tally", "open_source", "parse_time", "sweep"]
