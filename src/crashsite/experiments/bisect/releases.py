"""Install each version of a package in a folder of its own, and compare two of them."""

import hashlib
import json
import mmap
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from crashsite.analysis.boundary import chain
from crashsite.errors import UserError
from crashsite.experiments.bisect.candidates import BisectRange, Candidates, python_of
from crashsite.experiments.bisect.git import remove
from crashsite.experiments.bisect.index import Pip
from crashsite.experiments.trials.runner import Plan, Trial
from crashsite.experiments.trials.tools import BuildError
from crashsite.model import Difference, Environment

_NATIVE = r"\.(?:so(?:\.[\w.]+)?|dll|pyd|dylib)$"
_COMPILERS = {
    b"GCC: (": (rb"GCC: \([^)\0]*\) (\d[\d.]*)", "GCC"),
    b"clang version ": (rb"clang version (\d[\d.]*)", "Clang"),
    b"rustc version ": (rb"rustc version (\d[\d.]*)", "rustc"),
    b"_cython_": (rb"_cython_(\d+_\d+_\d+)", "Cython"),
}
_VERSION_FILES = r"_*(?:version|build_?info|config|git_?\w+|about|init)\w*\.py"
_COMMIT = (
    r"""(?i)(?:git|commit|revision|sha)[\w-]*["']?\s*(?::\s*\w+\s*)?[=:]\s*"""
    r"""["']g?([0-9a-f]{7,64})["']"""
)

Facts = dict[tuple[str, str], str]


class Releases(Candidates):
    """The versions of a package between two."""

    def __init__(self, span: BisectRange, package: str, command: list[str]) -> None:
        try:
            self._name = str(canonicalize_name(package.strip(), validate=True))
        except InvalidName:
            raise UserError(f"{package!r} is not a package's name") from None
        for folder in span.folders:
            if ":" not in folder[2:] and not os.path.exists(folder):
                raise UserError(f"--find-links: there is no {folder}")
        self._command, self._python = command, python_of(command)
        self._pip = Pip(self._python, span.indexes, span.folders)
        listed = self._pip.versions(self._name)
        first, last = (self._find(text, listed) for text in (span.good, span.bad))
        if first >= last:
            raise UserError(f"--good {first} must be older than --bad {last}")
        early = first.is_prerelease or last.is_prerelease
        # Of a version's builds, such as +cpu and +cu128, the ends' own kind.
        builds = sorted(listed, key=lambda v: (v.local == last.local, v.local == first.local))
        chosen = {v.public: v for v in builds if not _is_other_variant(v, first, last)}
        ends = first.public, last.public
        between = [v for v in chosen.values() if first < v < last and v.public not in ends]
        between = [v for v in between if early or not v.is_prerelease]
        self.names = [str(version) for version in (first, *sorted(between), last)]
        self.parents, self.notes = chain(len(self.names)), []
        self._installed: set[int] = set()

    def _find(self, text: str, listed: list[Version]) -> Version:
        try:
            wanted = Version(text)
        except InvalidVersion:
            raise UserError(f"{text!r} is not a version") from None
        fitting = [v for v in listed if v == wanted] or [
            v for v in listed if Version(v.public) == wanted
        ]
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise UserError(f"say which {text} is meant: {', '.join(map(str, fitting))}")
        older, newer = [v for v in listed if v < wanted], [v for v in listed if v > wanted]
        nearest = ", ".join(map(str, older[-2:] + newer[:2]))
        dropped = ". Indexes drop old nightlies, so try a release" * wanted.is_devrelease
        raise UserError(
            f"no index has {self._name} {text} for Python {self._python.python}; "
            f"the nearest are {nearest}{dropped}"
        )

    def ready(self) -> list[int]:
        return list(self._installed)

    def prepare(self, node: int, folder: Path) -> Trial:
        place = folder / self.names[node]
        if not (place / "complete").exists():
            remove(place)
            self._install(self.names[node], place)
            (place / "complete").touch()
        self._installed.add(node)
        sites = [place / "site-packages", place / "needs"]
        path = [str(site / "bin") for site in sites] + [os.environ.get("PATH", "")]
        plan = Plan(sites=list(map(str, sites)), environ={"PATH": os.pathsep.join(path)})
        return Trial(self._command, plan=plan)

    def _install(self, version: str, place: Path) -> None:
        pin, report = f"{self._name}==={version}", place / "report.json"
        self._pip.install([pin], place / "site-packages", searched=True)
        if all(map(self._is_met, requirements(place / "site-packages"))):
            return
        self._pip.resolve(pin, report)
        changes = [each["metadata"] for each in json.loads(report.read_bytes())["install"]]
        others = [x for x in changes if canonicalize_name(x["name"]) != self._name]
        if pins := [f"{x['name']}==={x['version']}" for x in others]:
            self._pip.install(pins, place / "needs", searched=False)

    def _is_met(self, text: str) -> bool:
        """False where in doubt, which only costs a call of pip."""
        full = self._python.python or ""
        facts = {"python_full_version": full, "python_version": ".".join(full.split(".")[:2])}
        try:
            wanted = Requirement(text)
            if wanted.marker and not wanted.marker.evaluate({**facts, "extra": ""}):
                return True
            have = self._python.packages.get(canonicalize_name(wanted.name))
            return bool(have and not wanted.extras and wanted.specifier.contains(have, True))
        except (InvalidRequirement, ValueError):
            return False

    def differences(self, good: int, bad: int, folder: Path) -> list[Difference]:
        try:
            for node in (good, bad):
                self.prepare(node, folder)
        except BuildError:
            return []
        return _compare_wheels(folder / self.names[good], folder / self.names[bad], self._python)


def _is_other_variant(version: Version, *ends: Version) -> bool:
    """A label that holds a commit or a date is new each time; `cpu` or `cu128` names a variant."""
    label = version.local or ""
    named = label.isalnum() or label.startswith("rocm")
    return named and len(label) < 8 and label not in [end.local for end in ends]


def requirements(site: Path) -> list[str]:
    return [text for each in distributions(path=[str(site)]) for text in each.requires or ()]


def _compare_wheels(good: Path, bad: Path, python: Environment) -> list[Difference]:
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
