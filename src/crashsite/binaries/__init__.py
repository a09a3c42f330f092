"""ELF and PE files, their symbols and instructions, and the CPUs that can run them."""

from crashsite.binaries._demangle import demangle
from crashsite.binaries._instruction import instruction_at

__all__ = ["demangle", "instruction_at"]
