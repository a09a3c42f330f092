"""Watch the whole process tree on Linux, with ptrace."""

from crashsite.capture.linux.snapshots import snapshot_process
from crashsite.capture.linux.tracer import Tracer
