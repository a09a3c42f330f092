"""Supervise a command, and answer for each death: why, and what happens next?"""

from crashsite.runner._options import Options
from crashsite.runner._supervisor import supervise

__all__ = ["Options", "supervise"]
