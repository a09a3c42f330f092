"""The commands that show an illegal instruction without the machine that met it."""

import re
import shlex

from crashsite.diagnose._frames import Blame
from crashsite.model import Environment, Evidence

_NEWEST_WITHOUT = (
    ("pni|ssse3|cx16|lahf_lm", "x86-64"),
    ("sse4_[12]|popcnt", "core2duo"),
    ("avx|aes|pclmulqdq|xsave", "nehalem"),
    ("avx2|fma|f16c|bmi[12]|abm|movbe|rdrand", "sandybridge"),
)
"""A model that lacks these features. Haswell lacks each of the others."""
_PACKAGE = r".*[\\/](?:site|dist)-packages[\\/](?!_?pytest\b|pluggy|xdist|execnet)\w+"


def is_trap(evidence: Evidence) -> bool:
    """Whether the instruction is one that every CPU refuses."""
    return bool(evidence.instruction and evidence.instruction.text.startswith(("ud", "brk")))


def older_cpu_checks(evidence: Evidence, blamed: Blame, environment: Environment) -> list[str]:
    instruction = evidence.instruction
    if re.search(r"(?i)arm64|aarch64", environment.platform or ""):
        return []
    model = _model(instruction.requires if instruction else [], environment)
    module = blamed.innermost.module if blamed.innermost else None
    files = [frame.file for frame in evidence.python_stack]
    packages = (re.match(_PACKAGE, file) for file in files)
    path = evidence.fault_file or module or next((found[0] for found in packages if found), "WHEEL")
    on_windows = (
        (evidence.exit_code or 0) > 255
        or (environment.platform or "").lower().startswith("win")
        or any(re.search(r"(?i)\.(?:dll|pyd)$|^[a-z]:\\", name) for name in [path, *files])
    )
    # No quoting keeps these as text in each of Windows' shells.
    if re.search(r"^-|\{rerun}" + r'|["$`%!\u201c-\u201e]|\\$' * on_windows, path):
        path = "WHEEL"
    quoted = f'"{path}"' if on_windows and re.search(r"[^\w.:\\/-]", path) else path
    quoted = quoted if on_windows else shlex.quote(path)
    checks = [f"Find all such code: crashsite audit {quoted} --cpu {model}"]
    if not on_windows:
        checks.append(f"Meet it on any machine: crashsite run --cpu {model} -- {{rerun}}")
    return checks


def _model(requires: list[str], environment: Environment) -> str:
    name, _, how = (environment.cpu or "").partition(", ")
    if how == "emulated" and " " not in name:
        return name
    known = environment.cpu_features
    missing = [feature for feature in requires if feature not in known]
    if not missing and "sse2" in known:
        missing = [
            feature for feature in ("ssse3", "sse4_2", "avx", "avx2") if feature not in known
        ]
    models = (m for names, m in _NEWEST_WITHOUT if any(re.fullmatch(names, x) for x in missing))
    return next(models, "haswell")
