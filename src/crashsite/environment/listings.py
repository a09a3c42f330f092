"""Read an environment from listings such as `pip freeze`, `lscpu` and `collect_env`."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

import msgspec

from crashsite.environment.packages import normal_name
from crashsite.model import Environment

_NAME = r"[A-Za-z0-9_][\w.-]*"
_VERSION = r"\d[\w.!+*-]*"
_UNKNOWN = re.compile(r"N/A|None|No CUDA|Could not collect|.*NOTFOUND|$")
_TORCH_BUILD = (
    r"(Is debug build|(?:CUDA|ROCM|XPU) used to build PyTorch|CPU capability usage"
    r"|(?:GCC|Clang|CMake|CUDA runtime|cuDNN|HIP runtime|MIOpen runtime) version): (.*)"
)
_NATIVE_BUILD = r"(?!py(?:h|pi|_|3?none|\d+_\d+$))\w*h[0-9a-f]{7}\w*|(?:cpu|cuda|mkl|py\d)[\w.]*"

Setter = Callable[[Environment, re.Match[str]], object]


def _set(field: str) -> Setter:
    def setter(found: Environment, match: re.Match[str]) -> None:
        if not _UNKNOWN.match(match[1]) and getattr(found, field) is None:
            setattr(found, field, " ".join(match[1].split()))

    return setter


def _package(found: Environment, match: re.Match[str]) -> None:
    found.packages[normal_name(match[1])] = match[2]


def _conda(found: Environment, match: re.Match[str]) -> None:
    name, version, build = normal_name(match[1]), match[2], match[3]
    if name == "python":
        found.python, found.free_threaded = version, build.endswith("t") and "_cp3" in build
        return
    found.packages.setdefault(name, version)
    if build != "pypi_0":
        found.build[f"{name} build"] = build
        if re.fullmatch(_NATIVE_BUILD, build) and name not in found.native_packages:
            found.native_packages.append(name)


def _installed(found: Environment, match: re.Match[str]) -> None:
    for name, version in re.findall(rf"({_NAME}?)-(\d[\w.!+]*)(?: |$)", match[1]):
        found.packages[normal_name(name)] = version


def _pytest(found: Environment, match: re.Match[str]) -> None:
    found.platform, found.python, found.executable = match[1], match[2], match[4]
    found.packages["pytest"] = match[3]
    if re.search(r"3\.\d+t\b|freethreaded", match[4] or ""):
        found.free_threaded = True


def _python(found: Environment, match: re.Match[str]) -> None:
    found.python, found.free_threaded = match[1], "free-threading" in match[2]
    if compiler := re.search(r"\[(.+?)\]", match[2]):
        found.build["Python compiler"] = compiler[1]


def _features(found: Environment, match: re.Match[str]) -> None:
    names = set(match[1].split())
    if names & {"fpu", "sse2", "fp", "asimd", "half"}:
        found.cpu_features = found.cpu_features or sorted(names)


def _intel_gpu(found: Environment, match: re.Match[str]) -> None:
    found.gpus.append(match[1] + (" (no fp64)" if "has_fp64=0" in match.string else ""))


def _build(found: Environment, match: re.Match[str]) -> None:
    if not _UNKNOWN.match(match[2]):
        found.build[match[1]] = match[2].removeprefix("version ")


def _cmake(found: Environment, match: re.Match[str]) -> None:
    if match[2] not in ("INTERNAL", "STATIC") or re.match(r"(?:C|CXX)_HAS_|HAVE_", match[1]):
        found.build[match[1]] = " ".join(match[3].split())


_LINES: tuple[tuple[str, Setter], ...] = (
    (r"platform (\w+) -- Python (\S+), pytest-([^\s,]+)(?:.* -- (.+))?", _pytest),
    (r"Successfully installed (.+)", _installed),
    (r"Python version: (\d\S*)(.*)", _python),
    (r"(?:OS|Python platform): (.+)", _set("platform")),
    (r"Libc version: (.+)", _set("libc")),
    (r"(?:[Mm]odel name\s*:|Name[:=](?=.*(?:Intel|AMD|Snapdragon)))\s*(.+)", _set("cpu")),
    (r"(Apple M\d.*)", _set("cpu")),
    (r"(?:[Ff]lags|Features)\s*:\s*(.+)", _features),
    (r"(?:Nvidia driver version:|.*NVIDIA-SMI .*Driver Version:) (\d[\d.]*)", _set("gpu_driver")),
    (r"\* (?:intel-opencl-icd:\s+)?(\d+\.\d+\.\d+\.\d+\S*)", _set("gpu_driver")),
    (
        r"(?:GPU models and configuration: (?:GPU \d+: )?(?!No |Could)|GPU \d+: )"
        r"(.+?)(?: \(UUID.*)?$",
        lambda found, match: found.gpus.append(match[1]),
    ),
    (
        r"\| +\d+ +((?:NVIDIA|Tesla|GeForce|Quadro) .*?) +(?:On|Off|TCC|WDDM|MCDM) +\|",
        lambda found, match: found.gpus.append(match[1]),
    ),
    (r".*_XpuDeviceProperties\(name='([^']+)'", _intel_gpu),
    (r"PyTorch version: (\d\S*)", lambda found, match: found.packages.update(torch=match[1])),
    (_TORCH_BUILD, _build),
    (r"([\w.+-]+):(BOOL|STRING|FILEPATH|PATH|INTERNAL|STATIC|UNINITIALIZED)=(.*)", _cmake),
    (rf"(?:\[pip3?\] |\+ )?({_NAME})(?:\[.*?\])? ?===? ?({_VERSION})(?:$|[ ;])", _package),
    (rf"(?:\[pip3?\] )?({_NAME}) @ (\w[\w+]*://\S+)", _package),
    (rf"(?:- )?({_NAME})=({_VERSION})=([\w.]+)$", _conda),
    (rf"(?:\[conda\] )?({_NAME})\s+({_VERSION})\s+([a-z0-9]\w*|py\d\.[\w.]+)(?:\s+\S+)?$", _conda),
    (rf"({_NAME})\s+(\d+(?:\.\w+)+[\w.!+]*|\d{{4,}})(?:\s+(?:/|[A-Z]:\\).*)?$", _package),
)
_SELECTIONS = ("PyTorch version", "[pip", "platform ", "Successfully inst", "Installed ")
_EDITABLE = r"-e (\S+?)#egg=([\w.-]+)"

_LOG_LISTINGS = {
    "-- Python ": (r"platform \w+ -- Python ", 0, ""),
    "ully installed": (r"Successfully installed ", 0, ""),
    "PyTorch version": (r"PyTorch version: ", 400, ""),
    "odel name": (r"[Mm]odel name\s*:", 25, ""),
    "NVIDIA-SMI": (r"\| NVIDIA-SMI ", 60, r"[|+]"),
    " packages in ": (r"Installed \d+ packages in |# packages in env", 2000, r"#|\+ |- |\S+ +\d"),
    "Package  ": (r"Package +Version", 2000, r"-|\S+ +\d"),
}
"""By marker: a listing's first line, how many can follow, and what they begin with."""
LOG_MARKERS = tuple(_LOG_LISTINGS)


def parse(lines: Iterable[str]) -> Environment:
    """What the lines say. Any mix of listings will do, and other text between them."""
    found = Environment()
    for line in lines:
        found.some_packages = found.some_packages or line.startswith(_SELECTIONS)
        for pattern, setter in _LINES:
            if match := re.match(pattern, line[:20000]):
                setter(found, match)
                break
        else:
            if editable := re.match(_EDITABLE, line):
                found.packages[normal_name(editable[2])] = editable[1]
    return found


def listing(first: str, rest: Iterator[str]) -> Environment | None:
    """The listing that begins with this line of a log, if one does."""
    for marker, (start, most, follows) in _LOG_LISTINGS.items():
        if marker in first and re.match(start, first):
            lines = [first]
            for line in islice(rest, most):
                if not re.match(follows, line):
                    break
                if follows or re.match(r"[\[*]|[^:]{1,40}:", line):
                    lines.append(line)
            return parse(lines)
    return None


def read(lines: list[str]) -> Environment | None:
    """The environment in a JSON record of ours, or in listings."""
    text = "\n".join(lines)
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(
            text[text.find("{") : text.rfind("}") + 1], type=_Holder
        ).environment
    found = parse(lines)
    return None if found == Environment() else found


class _Holder(msgspec.Struct):
    environment: Environment | None


def merge(earlier: Environment | None, later: Environment | None) -> Environment | None:
    """Both together; where they differ, the later."""
    if earlier is None or later is None:
        return earlier or later
    merged = msgspec.structs.asdict(earlier)
    for name, value in msgspec.structs.asdict(later).items():
        if name == "some_packages":
            merged[name] = all(e.some_packages or not e.packages for e in (earlier, later))
        elif isinstance(value, dict):
            merged[name] = merged[name] | value
        elif value not in (None, []):
            merged[name] = value
    return Environment(**merged)
