"""Find what differs between two environments. What may cause a crash comes first."""

import re
from collections.abc import Iterator

from crashsite.environment.packages import is_well_known_native
from crashsite.model import Comparison, Difference, Environment

_INSTRUCTIONS = (
    r"(?:sse|ssse|avx|amx|fma|bmi|f16c|pni|popcnt|abm|movbe|adx|v?aes|v?pclmul|sha|gfni|rdrand"
    r"|rdseed|cx16|xsave$|asimd|sve|sme|atomics|i8mm|bf16|fphp|crc32|lrcpc|neon|vfp)"
)
"""CPU features that compiled code uses. The rest concern the kernel."""
_CODE_GENERATION = (
    r"(?i)compiler|flags|build_type|toolset|generator$|arch|\b(?:CC|CONFIG_ARGS)$|debug build"
    r"|used to|(?:GCC|Clang|runtime|cuDNN) version|capability|^USE_"
    r"|BLAS|MKL|OPENMP|AVX|SSE|NEON|SANITIZ"
)
_SYSTEMS = {"linux": "linux|ubuntu|debian|centos", "win32": "windows", "darwin": "darwin|macos"}
_AREAS = ("native package", "cpu", "gpu", "build", "python", "variable", "package", "other")


def compare(a: Environment, b: Environment) -> Comparison:
    """Only what both sides record is compared; the notes name the rest."""
    fields = [name for name in Environment.__struct_fields__ if "_packages" not in name]
    sides = [{name for name in fields if getattr(e, name) not in (None, [], {})} for e in (a, b)]
    shared = sides[0] & sides[1]
    if "executable" in shared and "cpu_features" in shared:
        # Both are records of ours, where an empty list is a fact.
        shared |= {"packages", "gpus", "gpu_driver", "variables"}
    found = [d for name in fields if name in shared for d in _differences(name, a, b)]
    notes = [
        f"Only {label} records: {', '.join(n.replace('_', ' ') for n in fields if n in only)}."
        for label, side in zip("AB", sides, strict=True)
        if (only := side - shared - {"executable", "free_threaded"})
    ]
    if not shared:
        notes.insert(0, "The two have nothing in common to compare.")
    ordered = sorted(found, key=lambda d: (_AREAS.index(d.area), None in (d.a, d.b)))
    return Comparison(differences=ordered, notes=notes)


def _differences(field: str, a: Environment, b: Environment) -> Iterator[Difference]:
    left, right = getattr(a, field), getattr(b, field)
    if field == "cpu_features":
        for name in sorted(set(left) ^ set(right)):
            area = "cpu" if re.match(_INSTRUCTIONS, name) else "other"
            yield Difference(
                area, name, *("yes" if name in side else "no" for side in (left, right))
            )
    elif isinstance(left, dict):
        native = {*a.native_packages, *b.native_packages}
        # Listings of different kinds name different things.
        alike = field != "build" or not left.keys().isdisjoint(right)
        for name in sorted({*left, *right} if alike else ()):
            pair = left.get(name), right.get(name)
            if pair[0] != pair[1] and (None not in pair or _absence_counts(field, name, a, b)):
                yield Difference(_area(field, name, native), name, *pair)
    elif _text(field, left) != _text(field, right) and not _same_system(field, left, right):
        area = next((x for x in ("cpu", "gpu") if field.startswith(x)), "python")
        area = "other" if field == "executable" else area
        yield Difference(area, field.replace("_", " "), _text(field, left), _text(field, right))


def _absence_counts(field: str, name: str, a: Environment, b: Environment) -> bool:
    """Whether the side that lacks `name` would have listed it."""
    if field != "packages":
        return not _is_conda_build(name)
    has, lacks = (a, b) if name in a.packages else (b, a)
    if lacks.some_packages:
        return has.some_packages
    # conda also lists system libraries, which Python does not see.
    library = not re.search(r"py", has.build.get(f"{name} build", "py"))
    return not library or any(map(_is_conda_build, lacks.build))


def _is_conda_build(name: str) -> bool:
    return name.endswith(" build") and name.count(" ") == 1


def _area(field: str, name: str, native: set[str]) -> str:
    package = name.removesuffix(" build")
    if field == "packages" or _is_conda_build(name):
        return "native package" if package in native or is_well_known_native(package) else "package"
    if field == "variables":
        return "variable"
    return "build" if re.search(_CODE_GENERATION, name) else "other"


def _text(field: str, value: object) -> str | None:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(value) or None
    return None if value is None else str(value).replace("glibc-", "glibc ")


def _same_system(field: str, left: object, right: object) -> bool:
    """pytest's header names only the system."""
    return field == "platform" and any(
        short in _SYSTEMS and re.search(_SYSTEMS[str(short)], str(long), re.IGNORECASE)
        for short, long in ((left, right), (right, left))
    )
