"""What differs between two installed wheels: dependencies, libraries, compiler and source."""

import hashlib
import mmap
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from crashsite.model import Difference, Environment

_NATIVE = r"\.(?:so(?:\.[\w.]+)?|dll|pyd|dylib)$"
_COMPILERS = {
    b"GCC: (": (rb"GCC: \([^)\0]*\) (\d[\d.]*)", "GCC"),
    b"clang version ": (rb"clang version (\d[\d.]*)", "Clang"),
    b"rustc version ": (rb"rustc version (\d[\d.]*)", "rustc"),
    b"_cython_": (rb"_cython_(\d+_\d+_\d+)", "Cython"),
}
_VERSION_FILES = r"_*(?:version|build_?info|config|git_?\w+|about|init)\w*\.py"
_COMMIT = r"""(?i)(?:git|commit|revision|sha)[\w-]*["']?\s*(?::\s*\w+\s*)?[=:]\s*["']g?([0-9a-f]{7,64})["']"""  # noqa: E501

Facts = dict[tuple[str, str], str]


def requirements(site: Path) -> list[str]:
    return [text for each in distributions(path=[str(site)]) for text in each.requires or ()]


def differences(good: Path, bad: Path, python: Environment) -> list[Difference]:
    """Each folder has the wheel in `site-packages`, and in `needs` what had to change with it."""
    a, b = _facts(good / "site-packages"), _facts(bad / "site-packages")
    changed = [
        {str(canonicalize_name(x.name)): x.version for x in distributions(path=[f"{side}/needs"])}
        for side in (good, bad)
    ]
    for facts, own in zip((a, b), changed, strict=True):
        for name in {*changed[0], *changed[1]}:
            if version := own.get(name, python.packages.get(name)):
                facts["installed with it", name] = version
    keys = sorted(key for key in {*a, *b} if a.get(key) != b.get(key))
    return [Difference(*key, a.get(key), b.get(key)) for key in keys]


def _facts(site: Path) -> Facts:
    found: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for text in requirements(site):
        if (name := re.match(r"[\w.-]+", text)) and not re.search(r"\bextra *==", text):
            found["dependency", canonicalize_name(name[0])].add(text)
    for each in distributions(path=[str(site)]):
        for key, value in re.findall(r"(?m)^(Tag|Generator): (.*)", each.read_text("WHEEL") or ""):
            found["wheel", key.lower()].add(value.strip())
        if commit := re.search(r"\+.*?(?:git|g)?([0-9a-f]{7,})", each.version):
            found["source", "commit"].add(commit[1])
    for path in sorted(path for path in site.rglob("*") if path.is_file()):
        if re.search(_NATIVE, path.name):
            # A repair tool puts a hash into the name of each library that it bundles.
            stem = re.sub(
                r"-[0-9a-f]{8,}|(?:\.\d+)*\.(?:cp|abi3|so|dll|pyd|dylib).*", "", path.name
            )
            extension = re.search(r"\.(?:cp\w*-|abi3|pyd)", path.name)
            if extension:
                found["extension module", stem].add(path.name)
            else:
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
                found["bundled library", stem].add(f"{path.name} (sha256 {digest})")
            for tool, version in _built_with(path):
                found["compiler", tool].add(version)
        elif re.fullmatch(_VERSION_FILES, path.name) and len(path.relative_to(site).parts) <= 2:
            text = path.read_text(encoding="utf-8", errors="replace")
            found["source", "commit"].update(re.findall(_COMMIT, text))
    return {key: ", ".join(sorted(values)) for key, values in found.items() if values}


def _built_with(path: Path) -> Iterator[tuple[str, str]]:
    with (
        suppress(OSError, ValueError, IndexError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if data[:2] == b"MZ":
            linker = int.from_bytes(data[0x3C:0x40], "little") + 26
            tool = "MSVC linker" if b"Rich" in data[:linker] else "linker"
            yield tool, f"{data[linker]}.{data[linker + 1]}"
        for mark, (pattern, tool) in _COMPILERS.items():
            at = -1
            while (at := data.find(mark, at + 1)) >= 0:
                if match := re.match(pattern, data[at : at + 200]):
                    yield tool, match[1].decode().replace("_", ".")
