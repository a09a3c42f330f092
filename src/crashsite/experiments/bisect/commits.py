"""The commits between two revisions, each made ready in one build tree."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from crashsite.agent.trial import relocated
from crashsite.errors import UserError
from crashsite.experiments.bisect.candidates import BuildError, Candidates
from crashsite.experiments.bisect.git import (
    REPOSITORY_VARIABLES,
    GitError,
    check_out,
    git,
    git_folder,
    is_build_folder,
    remove,
    untracked,
)
from crashsite.experiments.bisect.overlay import Overlay
from crashsite.experiments.trials.leftovers import FolderListing
from crashsite.experiments.trials.runner import Plan, Trial
from crashsite.experiments.trials.tools import error_line, run_tool

_INSTALLS = r"(?:pip[\d.]*|setup\.py|maturin|uv|poetry|flit)\b.* (?:install|develop|sync)\b"


class Commits(Candidates):
    def __init__(
        self, good: str, bad: str, repo: str | None, build: str | None, command: list[str]
    ) -> None:
        self._build, self._command, self.notes = build, command, []
        try:
            self._root = Path(git(Path(repo or "."), "rev-parse", "--show-toplevel")).resolve()
        except GitError as error:
            hint = "" if repo else ". For releases, add --package NAME"
            raise UserError(f"{repo or 'this folder'} is no git checkout ({error}){hint}") from None
        self._source = git_folder(self._root)
        self._inside = Path.cwd().is_relative_to(self._root)
        self._list(self._resolve(good), self._resolve(bad), f"{good}..{bad}")
        self._current: tuple[int, Trial] | None = None
        self._built: FolderListing | None = None
        """The tree as it was before the current commit's runs."""
        self._resumed = True
        """Until the first checkout, a tree can only be that of an earlier search."""
        self._overlay: Overlay | None = None
        self._extras = untracked(self._root, ignored_too=not build)
        self.scripts = [str(self._root / path) for path in self._extras]
        if not build and any(re.search(r"\.(?:so|pyd|dll|dylib)$", str(x)) for x in self._extras):
            self.doubt = " Or give --build: without it, each commit runs your compiled files."
        if self._inside and git(self._root, "status", "--porcelain", "--untracked-files=no"):
            self.notes.append("Uncommitted changes to tracked files were left out of the search.")

    def _resolve(self, revision: str) -> str:
        words = "rev-parse", "-q", "--verify", "--end-of-options", f"{revision.strip()}^{{commit}}"
        if commit := git(self._root, *words, check=False):
            return commit
        shallow = ", a shallow clone; try git fetch --unshallow"
        where = f"{self._root.name}{shallow * (self._source / 'shallow').exists()}"
        raise UserError(f"there is no revision {revision!r} in {where}")

    def _list(self, good: str, bad: str, span: str) -> None:
        base = git(self._root, "merge-base", good, bad, check=False)
        if good == bad:
            raise UserError("--good and --bad are the same commit")
        if base == bad:
            raise UserError(f"{span} is empty: --bad is older than --good. Are they swapped?")
        if not base:
            raise UserError(f"{span}: the two revisions share no history")
        if base != good:
            self.notes.append(
                f"--good is on another branch, so their merge base {base[:10]} is the good end."
            )
        words = "rev-list", "--topo-order", "--reverse", "--parents", bad, f"^{good}", "--"
        rows = [line.split() for line in git(self._root, *words).splitlines()]
        self.names = [base, *(row[0] for row in rows)]
        nodes = {name: node for node, name in enumerate(self.names)}
        self.parents = [[], *([nodes.get(name, 0) for name in row[1:]] or [0] for row in rows)]
        self._real_parents = {node + 1: row[1:] for node, row in enumerate(rows)}

    def source(self, path: str) -> str:
        tree = rf".*[\\/]\w{{16}}[\\/]tree[\\/]{re.escape(self._root.name)}(?=[\\/])"
        return re.sub(tree, lambda _: str(self._root), path)

    def label(self, node: int) -> str:
        return self.names[node][:10]

    def title(self, node: int) -> str:
        return git(self._root, "show", "-s", "--format=%s", self.names[node], "--")

    def before(self, node: int) -> str:
        return (self._real_parents[node] or self.names)[0]

    def ready(self) -> list[int]:
        return [self._current[0]] if self._current else []

    def prepare(self, node: int, folder: Path) -> Trial:
        if self._current and self._current[0] == node:
            return self._current[1]
        self._current, tree = None, folder / "tree" / self._root.name
        try:
            self._remove_leftovers(tree)
            check_out(tree, self._source, self.names[node], self._root)
        except GitError as error:
            raise BuildError(f"the checkout failed: {error}") from None
        for path in self._extras:
            if not os.path.lexists(tree / path):
                with suppress(OSError):
                    (tree / path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(self._root / path, tree / path, follow_symlinks=False)
        here = tree / Path.cwd().relative_to(self._root) if self._inside else Path.cwd()
        plan = Plan(checkout=(str(self._root), str(tree)))
        plan.environ = {
            name: moved
            for name, value in os.environ.items()
            if name.endswith("PATH") and name != "PYTHONPATH"
            if (moved := self._moved_list(value, tree)) != value
        }
        plan.environ |= {"CRASHSITE_TREE": str(tree)}
        command = self._command
        if "UV_PROJECT_ENVIRONMENT" in os.environ or "--active" in " ".join(command):
            # `uv run` would install the build tree into the user's own environment.
            plan.environ["UV_NO_SYNC"] = "1"
        if self._build or re.search(_INSTALLS, " ".join(command)):
            self._overlay = self._overlay or Overlay(folder / "environment", command)
            self._overlay.apply(plan)
            if re.search(_INSTALLS, " ".join(command)):
                plan.environ |= self._overlay.installing
                command = list(map(self._overlay.guarded, command))
        if self._build:
            self._run_build(self._moved(self._build, tree), here if self._inside else tree, plan)
        if not self._inside and not (self._overlay and self._overlay.is_used()):
            plan.paths = [str(path) for path in (tree / "src", tree) if path.is_dir()]
        command = [self._word(word, tree, here) for word in command]
        self._current, self._built = (
            (node, Trial(command, str(here), plan)),
            FolderListing(str(tree)),
        )
        return self._current[1]

    def _remove_leftovers(self, tree: Path) -> None:
        """What one commit's runs wrote must not make another crash. The tree is our own copy."""
        built, self._built = self._built, None
        if built:
            for path in sorted(built.added() | built.changed(), reverse=True):
                with suppress(OSError):
                    is_folder = os.path.isdir(path) and not os.path.islink(path)
                    (os.rmdir if is_folder else os.unlink)(path)
        elif self._resumed:
            remove(tree)
        self._resumed = False

    def _run_build(self, line: str, folder: Path, plan: Plan) -> None:
        environ = {
            k: v for k, v in os.environ.items() if k not in REPOSITORY_VARIABLES
        } | plan.environ
        assert self._overlay
        try:
            done = run_tool(self._overlay.guarded(line), folder, environ | self._overlay.installing)
        except (OSError, subprocess.SubprocessError) as error:
            raise BuildError(f"the build could not start: {error}") from None
        if done.returncode:
            said = error_line(done)
            if done.returncode == 127:
                said += " (it runs in a copy of the checkout; name your environment by a full path)"
            raise BuildError(f"the build failed with status {done.returncode}: {said}".strip(": "))

    def _moved_list(self, value: str, tree: Path) -> str:
        return os.pathsep.join(self._place(path, tree) for path in value.split(os.pathsep))

    def _place(self, path: str, tree: Path) -> str:
        moved = relocated(path, str(self._root), str(tree))
        # What git ignores and no build makes, such as a data folder, exists only where it is.
        lacking = moved != path and not self._build and not os.path.exists(moved.partition("::")[0])
        ignored = lacking and git(self._root, "check-ignore", "--", path, check=False)
        return path if ignored and not is_build_folder(Path(path)) else moved

    def _moved(self, text: str, tree: Path) -> str:
        """Paths into the user's checkout lead into the tree, also within a shell line."""
        pattern = rf"(?<![\w./\\-]){re.escape(str(self._root))}(?![\w.-])[^\s'\";:&|)]*"
        return re.sub(pattern, lambda match: self._place(match[0], tree), text)

    def _word(self, word: str, tree: Path, here: Path) -> str:
        """A relative path to what the tree lacks, such as `.venv/bin/python`, keeps its meaning."""
        path, *rest = word.partition("::")
        if path and not os.path.isabs(path) and os.path.exists(path):
            whole = os.path.abspath(path)
            place = self._place(whole, tree)
            if place != whole and self._inside:
                return word
            if place != whole or not (here / path).exists():
                return place + "".join(rest)
        return self._moved(word, tree)
