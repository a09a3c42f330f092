"""Supervise a command, and answer for each death: why, and what happens next?"""

from crashsite.runner.options import Options
from crashsite.runner.supervisor import supervise
