"""`--cpu`: find a QEMU that can be trusted to be that CPU."""

import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

from crashsite.binaries import parse_cpu
from crashsite.errors import UserError

_INSTALL = (
    "Install 9.1 or newer: `apt install qemu-user`, on Debian 12 with `-t bookworm-backports`."
)
_OLDEST, _OLDEST_FOR_AVX2 = (8, 0), (9, 1)
_FORCED_KERNELS = (
    "OPENBLAS_CORETYPE", "ATEN_CPU_CAPABILITY", "NPY_ENABLE_CPU_FEATURES", "NUMBA_CPU_NAME",
    "NUMBA_CPU_FEATURES", "MKL_DEBUG_CPU_TYPE", "BLIS_ARCH_TYPE",
)  # fmt: skip


class Emulation(NamedTuple):
    command: list[str]
    cpu: str
    features: list[str]


def emulate(model: str) -> Emulation:
    """Also clears our environment of what would override the guest's CPU detection."""
    cpu = parse_cpu(model)
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        raise UserError(
            "--cpu needs x86-64 Linux. Here, check the binaries with `crashsite audit`."
        )
    if cpu.qemu is None:
        raise UserError(f"QEMU cannot be {cpu.name}: it has no AVX-512. Try --cpu haswell.")
    qemu = shutil.which("qemu-x86_64") or shutil.which("qemu-x86_64-static")
    if qemu is None:
        raise UserError(f"--cpu needs QEMU, and qemu-x86_64 is not on PATH. {_INSTALL}")
    try:
        said = subprocess.run([qemu, "--version"], capture_output=True, text=True).stdout
    except OSError as error:
        raise UserError(f"cannot run {qemu}: {error.strerror}. {_INSTALL}") from None
    version = re.search(r"version (\d+)\.(\d+)", said)
    if version is None:
        raise UserError(f"{qemu} does not say which QEMU it is. {_INSTALL}")
    if tuple(map(int, version.groups())) < (
        _OLDEST_FOR_AVX2 if "avx2" in cpu.features else _OLDEST
    ):
        raise UserError(f"QEMU {version[1]}.{version[2]} computes wrong results. {_INSTALL}")
    for name in _FORCED_KERNELS:
        os.environ.pop(name, None)
    # Intel's OpenMP aborts when the emulated topology differs from the kernel's.
    os.environ.setdefault("KMP_AFFINITY", "disabled")
    command = [os.path.abspath(qemu), "-cpu", f"{cpu.qemu},check=off"]
    return Emulation(command, f"{cpu.name}, emulated", sorted({"sse", "sse2", *cpu.features}))
