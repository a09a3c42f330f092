"""Ask Windows about its machine. `platform` would ask WMI, which can take seconds."""

import ctypes
import sys
from contextlib import suppress
from typing import Any

_FEATURES = {
    6: "sse", 10: "sse2", 13: "pni", 14: "cx16", 36: "ssse3", 37: "sse4_1", 38: "sse4_2",
    39: "avx", 40: "avx2", 41: "avx512f", 60: "bmi2",
}  # fmt: skip
_CPU = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
_DISPLAYS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"


def machine() -> dict[str, Any]:
    """Fields of `Environment`."""
    if sys.platform != "win32":
        return {}
    import winreg

    def value(path: str, name: str) -> str | None:
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            return str(winreg.QueryValueEx(key, name)[0]).strip()
        return None

    displays = [rf"{_DISPLAYS}\{index:04}" for index in range(16)]
    gpus = [(value(key, "DriverDesc"), value(key, "DriverVersion")) for key in displays]
    gpus = [gpu for gpu in gpus if gpu[0] and not gpu[0].startswith("Microsoft")]
    present = ctypes.WinDLL("kernel32").IsProcessorFeaturePresent
    version = sys.getwindowsversion()
    name = "11" if version.build >= 22000 and version.product_type == 1 else version.major
    processor = "ARM64" if "ARM64" in sys.version else "AMD64"
    return {
        "platform": f"Windows {name} (build {version.build}) {processor}",
        "cpu": value(_CPU, "ProcessorNameString"),
        "cpu_features": sorted(flag for number, flag in _FEATURES.items() if present(number)),
        "gpus": [name for name, _ in gpus],
        "gpu_driver": ", ".join(dict.fromkeys(driver for _, driver in gpus if driver)) or None,
    }
