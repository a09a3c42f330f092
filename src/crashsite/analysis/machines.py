"""Whether this machine could show a crash that was recorded on another."""

import re
from collections.abc import Iterator

from crashsite.model import Crash, Difference, Environment, Subject

_SYSTEMS = {
    "Windows": r"(?<![a-z])win(?:dows|32|64)?(?![a-z])|\.(?:dll|pyd|exe)\b|\b[a-z]:\\",
    "macOS": r"darwin|macos|(?<![a-z])osx|\.dylib\b",
    "Linux": r"linux|ubuntu|debian|centos|\.so\.\d",
}
_ARCHITECTURES = {"x86-64": r"x86[-_]64|amd64|\bx64\b", "Arm": r"aarch64|arm64"}
_VECTORS = r"avx\w*|amx\w*|sse4\w*|ssse3|fma\d?|bmi\d|f16c|sve\w*|popcnt"
_GPU_WORDS = r"cuda|gpu|xpu|rocm|\bhip|sycl|dpctl|dpex|dpnp|opencl|level.zero|nvidia|triton|cupy"


def obstacles(subject: Subject, here: Environment) -> list[Difference]:
    """The differences in what decides the crash: `a` is where it was seen, and `b` is here."""
    there, crash = subject.environment or Environment(), subject.crash
    factors = {factor.name: factor.value for factor in subject.trend.factors}
    frames = [f"{frame.module} {frame.function}" for frame in crash.native_stack]
    frames += [frame.file for frame in crash.python_stack]
    # A local run is named for its command, which says nothing of its machine.
    records = [each.job for each in subject.occurrences if each.job.event != "local run"]
    jobs = [" ".join([job.name, *job.labels]) for job in records]
    found = []
    for name, table in (("system", _SYSTEMS), ("architecture", _ARCHITECTURES)):
        seen = _named(table, there.platform or "") or _named(table, " ".join(frames))
        seen = seen if len(seen) == 1 else set()
        seen = seen.union(*(_named(table, job) for job in set(jobs)))
        own = _named(table, here.platform or "")
        if seen and own and not seen & own:
            found.append(Difference("os", name, " or ".join(sorted(seen)), min(own)))
    found += _cpu(crash, there, here, "cpu" in factors)
    evidence = " ".join([*frames, crash.test or "", crash.message or ""])
    on_gpu = crash.kind == "gpu-fault" or "gpu" in factors or re.search(_GPU_WORDS, evidence, re.I)
    # Without native frames, nothing shows that a machine's GPU had no part in it.
    if on_gpu or (there.gpus and not crash.native_stack and crash.fatal):
        gpus = there.gpus or ([factors["gpu"]] if "gpu" in factors else [])
        same = any(
            _model(a) in _model(b) or _model(b) in _model(a) for a in gpus for b in here.gpus
        )
        if not same and (gpus or (crash.kind == "gpu-fault" and _gpu_was_real(there, here))):
            ours = ", ".join(here.gpus) or "none"
            found.append(Difference("gpu", "GPU", ", ".join(gpus) or "some GPU", ours))
    if there.free_threaded and here.free_threaded is False and "free-threaded" in str(factors):
        found.append(Difference("python", "free-threaded", "yes", "no"))
    return found


def _gpu_was_real(there: Environment, here: Environment) -> bool:
    """Our own record lists each GPU; a log may just not name it."""
    return not here.gpus and not (there.executable and there.cpu_features)


def _named(table: dict[str, str], text: str) -> set[str]:
    return {name for name, pattern in table.items() if re.search(pattern, text, re.I)}


def _model(gpu: str) -> str:
    return re.sub(r"\(r\)|\(tm\)|nvidia|geforce|tesla|graphics|\W", "", gpu.lower())


def _cpu(crash: Crash, there: Environment, here: Environment, factor: bool) -> Iterator[Difference]:
    theirs, ours = set(there.cpu_features), set(here.cpu_features)
    vectors = {name for name in theirs ^ ours if theirs and ours and re.fullmatch(_VECTORS, name)}
    needed = set(crash.instruction.requires if crash.instruction else ())
    if crash.kind == "illegal-instruction":
        # It shows only where the instruction is missing.
        if needed and needed <= ours and not needed <= theirs:
            vectors = needed - theirs
        elif needed or (crash.instruction and crash.instruction.text.startswith("ud")):
            return
        elif not theirs and not (there.cpu and there.cpu == here.cpu):
            yield Difference("cpu", "CPU", there.cpu or "unknown", here.cpu)
            return
        else:
            vectors &= ours
    elif not factor:
        # Code for one instruction set is chosen only where the CPU has it.
        names = " ".join(frame.function or "" for frame in crash.native_stack[:8]).lower()
        used = needed | {x for x in vectors if re.sub(r"(?<=avx512).*", "", x) in names}
        vectors &= used & theirs
    for name in sorted(vectors):
        yield Difference("cpu", name, *(("no", "yes") if name in ours else ("yes", "no")))
