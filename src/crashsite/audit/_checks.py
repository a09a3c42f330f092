"""Where a binary asks what the CPU can do, and where it keeps the answer."""

import re

import numpy as np

from crashsite.audit._program import Program

# Imports that may tell of the CPU.
_ASKS = re.compile(
    r"(?i)cpu|simd|avx|(?<![a-z])(isa|sse\d)|processorfeature|xstatefeatures|getauxval|hwcap"
    r"|_rtld_global_ro|hardware(support|features)|(supported|chosen)target|hardware_config"
)
_ONLY_COUNTS = re.compile(r"^_*(sched|pthread)_|cpu_?(count|time)|num_?cpu|(?<![_a-z])_?Py")
_FAST_FAIL = b"\xb9\x17\0\0\0"
_RECORD = 64
_GETTER = 160


class Checks:
    def __init__(self, program: Program) -> None:
        image = program.image
        self.imports = {
            slot
            for slot, name in image.imports.items()
            if _ASKS.search(name) and not _ONLY_COUNTS.search(name)
        }

        code, size = program.code, program.size

        # Microsoft's runtime has checks of its own in every module, which choose no user code.
        importers = program.uses.into_any(self.imports)
        stubs = {f for f in importers if program.is_stub(f)}
        importers = (importers - stubs) | program.callers.from_any(stubs)
        probes = program.cpuid | {f for f in importers if _FAST_FAIL not in code(f)}
        start_up = program.start_up()
        runtime = [f for f in sorted(program.cpuid & start_up) if b"ntel" in code(f)][-1:]
        self.own = bool(probes.difference(runtime))
        """Whether the binary's own code ever asks."""

        # A probe, or the caller that it answers, stores the answer.
        writers = probes | program.callers.from_any(probes.difference(runtime))
        kept = program.stores.from_any(writers)
        kept |= program.takes.from_any(f for f in writers if size(f) <= _GETTER)
        for record in program.takes.from_any(probes):
            kept.update(range(record, record + _RECORD))
        addresses = np.array(sorted(kept), np.int64)
        self.variables = set(addresses[image.inside(addresses, "writable")].tolist())
        readers = program.uses.into_any(self.variables) | probes | stubs
        self.getters = probes | stubs | {f for f in readers if size(f) <= _GETTER}
        """Functions whose result may tell of the CPU."""
        for _ in range(2):
            self.getters |= {f for f in program.callers.from_any(self.getters) if size(f) <= 48}
        self.aware = readers | program.callers.from_any(self.getters)
        """Functions that visibly learn something of the CPU."""

        chosen = program.calls.from_any(self.aware) | program.starting(
            program.takes.from_any(self.aware)
        )
        slots = program.uses.from_any(self.aware | set(filter(program.is_stub, chosen)))
        self.chosen_imports = {image.imports[s] for s in slots & image.imports.keys() if self.own}
