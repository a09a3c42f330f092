"""Describe an interpreter and its machine, without running anything."""

import os
import platform
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from crashsite.model import Environment

_VARIABLES = re.compile(
    r"PYTHON(?:MALLOC|HASHSEED|DEVMODE|OPTIMIZE|FAULTHANDLER|_GIL|_JIT)"
    r"|(?:OMP|MKL|OPENBLAS|NUMBA|BLIS)_NUM_THREADS|(?:MKL|NUMBA)_THREADING_LAYER"
    r"|OPENBLAS_CORETYPE|ATEN_CPU_CAPABILITY|NPY_(?:EN|DIS)ABLE_CPU_FEATURES|KMP_DUPLICATE_LIB_OK"
    r"|(?:CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_(?:LAUNCH_BLOCKING|MODULE_LOADING)"
    r"|PYTORCH_(?:CUDA_)?ALLOC_CONF|ONEAPI_DEVICE_SELECTOR|ZE_AFFINITY_MASK"
    r"|LD_PRELOAD|LD_LIBRARY_PATH|GLIBC_TUNABLES|MALLOC_(?:CHECK_|PERTURB_|ARENA_MAX)"
    r"|QT_QPA_PLATFORM|MPLBACKEND|CI"
)
_DISTRIBUTION = re.compile(r"([^-]+)-([^-]+)(?:-py.*)?\.(?:dist|egg)-info")
_GPU_VENDORS = {"0x1002": "AMD", "0x8086": "Intel"}


def record(interpreter: Mapping[str, Any], environ: Mapping[str, str]) -> Environment:
    """`interpreter` is what `crashsite.agent.interpreter.describe` returned in the target."""
    cpu = _fields("/proc/cpuinfo")
    driver = re.search(r"\d+\.\d+[\d.]*", _read("/proc/driver/nvidia/version"))
    return Environment(
        python=interpreter.get("version"),
        free_threaded=interpreter.get("free_threaded"),
        executable=interpreter.get("executable"),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        libc=" ".join(platform.libc_ver()).strip() or None,
        packages=_packages(interpreter.get("path", ())),
        cpu=cpu.get("model name"),
        cpu_features=sorted(cpu.get("flags", cpu.get("Features", "")).split()),
        gpus=_gpus(),
        gpu_driver=driver[0] if driver else _read("/sys/module/amdgpu/version").strip() or None,
        variables={name: environ[name] for name in sorted(environ) if _VARIABLES.fullmatch(name)},
    )


def _packages(path: Iterable[str]) -> dict[str, str]:
    packages: dict[str, str] = {}
    for folder in path:
        for entry in _list(folder):
            if match := _DISTRIBUTION.fullmatch(entry):
                packages.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return dict(sorted(packages.items()))


def _gpus() -> list[str]:
    nvidia = "/proc/driver/nvidia/gpus"
    gpus = [_fields(f"{nvidia}/{bus}/information").get("Model", "NVIDIA") for bus in _list(nvidia)]
    for node in _list("/sys/class/drm"):
        device = f"/sys/class/drm/{node}/device"
        if node.startswith("render") and (
            vendor := _GPU_VENDORS.get(_read(f"{device}/vendor").strip())
        ):
            name = _read(f"{device}/product_name").strip() or _read(f"{device}/device").strip()
            gpus.append(f"{vendor} {name}")
    return gpus


def _fields(path: str) -> dict[str, str]:
    """The `name: value` lines of a file's first paragraph."""
    lines = _read(path).partition("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)}


def _read(path: str) -> str:
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read(16384)
    return ""


def _list(folder: str) -> list[str]:
    with suppress(OSError):
        return sorted(os.listdir(folder))
    return []
