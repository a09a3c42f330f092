"""Describe an interpreter and its machine, without running anything."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from crashsite.environment.packages import installed, list_folder, read_start
from crashsite.model import Environment

_VARIABLES = (
    r"PYTHON(?:MALLOC|HASHSEED|DEVMODE|OPTIMIZE|FAULTHANDLER|_GIL|_JIT)"
    r"|(?:OMP|MKL|OPENBLAS|NUMBA|BLIS)_NUM_THREADS|(?:MKL|NUMBA)_THREADING_LAYER"
    r"|OPENBLAS_CORETYPE|ATEN_CPU_CAPABILITY|NPY_(?:EN|DIS)ABLE_CPU_FEATURES|KMP_DUPLICATE_LIB_OK"
    r"|(?:CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_(?:LAUNCH_BLOCKING|MODULE_LOADING)"
    r"|PYTORCH_(?:CUDA_)?ALLOC_CONF|ONEAPI_DEVICE_SELECTOR|ZE_AFFINITY_MASK"
    r"|LD_PRELOAD|LD_LIBRARY_PATH|GLIBC_TUNABLES|MALLOC_(?:CHECK_|PERTURB_|ARENA_MAX)"
    r"|QT_QPA_PLATFORM|MPLBACKEND|CI"
)
_GPU_VENDORS = {"0x1002": "AMD", "0x8086": "Intel"}


def record(interpreter: Mapping[str, Any], environ: Mapping[str, str]) -> Environment:
    """`interpreter` is what `crashsite.agent.interpreter.describe` returned in the target."""
    packages, native = installed(interpreter.get("path", ()))
    return Environment(
        python=interpreter.get("version"),
        free_threaded=interpreter.get("free_threaded"),
        executable=interpreter.get("executable"),
        packages=packages,
        native_packages=native,
        variables=recorded_variables(environ),
        **_machine(),
    )


def recorded_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Those that are known to change native behaviour."""
    return {
        name: environ[name] for name in sorted(filter(re.compile(_VARIABLES).fullmatch, environ))
    }


def _machine() -> dict[str, Any]:
    # Reading a log needs this module, but not these.
    if sys.platform == "win32":
        from crashsite.environment.windows import machine

        return machine()
    import platform

    cpu = _fields("/proc/cpuinfo")
    nvidia = re.search(r"\d+\.\d+[\d.]*", read_start("/proc/driver/nvidia/version"))
    driver = nvidia[0] if nvidia else read_start("/sys/module/amdgpu/version").strip()
    return {
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "libc": " ".join(platform.libc_ver()).strip() or None,
        "cpu": cpu.get("model name"),
        "cpu_features": sorted(cpu.get("flags", cpu.get("Features", "")).split()),
        "gpus": _gpus(),
        "gpu_driver": driver or None,
    }


def _gpus() -> list[str]:
    nvidia = "/proc/driver/nvidia/gpus"
    gpus = [
        _fields(f"{nvidia}/{bus}/information").get("Model", "NVIDIA") for bus in list_folder(nvidia)
    ]
    for node in list_folder("/sys/class/drm"):
        device = f"/sys/class/drm/{node}/device"
        if node.startswith("render") and (
            vendor := _GPU_VENDORS.get(read_start(f"{device}/vendor").strip())
        ):
            name = (
                read_start(f"{device}/product_name").strip()
                or read_start(f"{device}/device").strip()
            )
            gpus.append(f"{vendor} {name}")
    return gpus


def _fields(path: str) -> dict[str, str]:
    """The `name: value` lines of a file's first paragraph."""
    lines = read_start(path).partition("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)}
