"""The versions of a package between two, each installed in a folder of its own."""

import json
import os
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from crashsite.analysis.boundary import chain
from crashsite.errors import UserError
from crashsite.experiments.bisect.candidates import BuildError, Candidates
from crashsite.experiments.bisect.git import remove
from crashsite.experiments.bisect.index import Pip
from crashsite.experiments.bisect.overlay import python_of
from crashsite.experiments.bisect.wheels import differences, requirements
from crashsite.experiments.trials.runner import Plan, Trial
from crashsite.model import Difference


class Releases(Candidates):
    def __init__(
        self,
        good: str,
        bad: str,
        package: str,
        indexes: list[str],
        folders: list[str],
        command: list[str],
    ) -> None:
        try:
            self._name = str(canonicalize_name(package.strip(), validate=True))
        except InvalidName:
            raise UserError(f"{package!r} is not a package's name") from None
        for folder in folders:
            if ":" not in folder[2:] and not os.path.exists(folder):
                raise UserError(f"--find-links: there is no {folder}")
        self._command, self._python = command, python_of(command)
        self._pip = Pip(self._python, indexes, folders)
        listed = self._pip.versions(self._name)
        first, last = (self._find(text, listed) for text in (good, bad))
        if first >= last:
            raise UserError(f"--good {first} must be older than --bad {last}")
        early = first.is_prerelease or last.is_prerelease
        # Of a version's builds, such as +cpu and +cu128, the ends' own kind.
        builds = sorted(listed, key=lambda v: (v.local == last.local, v.local == first.local))
        chosen = {v.public: v for v in builds if not _is_other_variant(v, first, last)}
        between = [
            v for v in chosen.values() if first < v < last and (early or not v.is_prerelease)
        ]
        between = [v for v in between if v.public not in (first.public, last.public)]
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
        return differences(folder / self.names[good], folder / self.names[bad], self._python)


def _is_other_variant(version: Version, *ends: Version) -> bool:
    """A label that holds a commit or a date is new each time; `cpu` or `cu128` names a variant."""
    label = version.local or ""
    named = label.isalnum() or label.startswith("rocm")
    return named and len(label) < 8 and label not in [end.local for end in ends]
