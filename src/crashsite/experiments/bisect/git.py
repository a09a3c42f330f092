"""Make a build tree that shares a repository's objects, and never writes to that repository."""

import os
import re
import shutil
import stat
import subprocess
from collections.abc import Callable
from pathlib import Path

from crashsite.errors import UserError
from crashsite.experiments.trials.runner import last_line

_SETTINGS = ["-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false", "-c", "gc.auto=0"]


class GitError(Exception):
    """A git command failed. The text is git's own."""


def environ() -> dict[str, str]:
    """Our variables, without those that lead git to the user's repository in a hook or alias."""
    leading = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"
    return {name: value for name, value in os.environ.items() if name not in leading}


def run(folder: Path, *words: str, check: bool = True) -> str:
    try:
        done = subprocess.run(
            ["git", "-C", folder, *_SETTINGS, *words],
            env=environ() | {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
        )
    except FileNotFoundError:
        raise UserError("bisecting commits needs git, which is not on PATH") from None
    if done.returncode and check:
        fatal = [line for line in done.stderr.splitlines() if line.startswith("fatal: ")]
        raise GitError((fatal[0] if fatal else last_line(done.stderr)).removeprefix("fatal: "))
    return done.stdout.removesuffix("\n")


def listed(folder: Path, *words: str) -> list[str]:
    return run(folder, words[0], "-z", *words[1:], check=False).split("\0")[:-1]


def git_folder(checkout: Path) -> Path:
    return checkout / run(checkout, "rev-parse", "--git-common-dir")


def check_out(tree: Path, source: Path, commit: str, checkout: Path | None) -> None:
    """`source` is the git folder that has the objects, and `checkout` its working tree."""
    own = tree / ".git"
    if not (own / "objects/info/alternates").exists():
        _init_with_shared_objects(tree, source)
    for lock in own.glob("*.lock"):  # Left by a kill.
        lock.unlink()
    before = run(tree, "rev-parse", "-q", "--verify", "HEAD", check=False)
    links = _submodules(tree, commit)
    if before:
        for path in _submodules(tree, before).keys() - links.keys():
            remove(tree / path)
        # Python trusts bytecode whose source has the same size and the same second.
        for path in listed(tree, "diff", "--name-only", "--no-renames", before, commit, "--"):
            if path.endswith(".py"):
                remove((tree / path).parent / "__pycache__")
    run(tree, "checkout", "-q", "--force", "--detach", "--no-recurse-submodules", commit, "--")
    for path, (name, pinned) in links.items():
        inner = checkout / path if checkout and (checkout / path / ".git").exists() else None
        objects = git_folder(inner) if inner else source / "modules" / name
        update = ["submodule", "update", "-q", "--init", "--force", "--recursive", "--", path]
        if not objects.is_dir():
            run(tree, *update, check=False)  # The user does without it, so the command may too.
            continue
        try:
            check_out(tree / path, objects, pinned, inner)
        except GitError:
            run(tree, *update)  # It fetches the commit that the user's copy lacks.


def _init_with_shared_objects(tree: Path, source: Path) -> None:
    """A clone would lose commits that no branch has, and a worktree is noted in the source."""

    def ask(*words: str) -> str:
        return run(source, "--git-dir=.", "--work-tree=.", *words, check=False)

    remove(tree / ".git")
    tree.mkdir(parents=True, exist_ok=True)
    run(tree, "init", "-q", f"--object-format={ask('rev-parse', '--show-object-format')}")
    own = tree / ".git"
    # Relative submodules, partial clones, LFS and line ends depend on these.
    wanted = r"^(remote\.|submodule\..*\.url|filter\.|core\.(autocrlf|eol|longpaths)$)"
    for entry in ask("config", "-z", "--local", "--get-regexp", wanted).split("\0")[:-1]:
        run(tree, "config", "--add", "--", *entry.partition("\n")[::2])
    if (source / "lfs").is_dir():
        run(tree, "config", "lfs.storage", str(source / "lfs"))
    if (source / "shallow").exists():
        shutil.copyfile(source / "shallow", own / "shallow")
    # Builds take their version from the nearest tag.
    if tags := ask("for-each-ref", "--format=%(objectname) %(refname)", "refs/tags"):
        (own / "packed-refs").write_bytes(os.fsencode(f"{tags}\n"))
    (own / "objects/info/alternates").write_bytes(os.fsencode(source.resolve() / "objects"))


def _submodules(tree: Path, commit: str) -> dict[str, tuple[str, str]]:
    """The name and commit of each, by its path."""
    blob = f"--blob={commit}:.gitmodules"
    entries = [x.partition("\n") for x in listed(tree, "config", blob, "--get-regexp", r"\.path$")]
    names = {path: key[len("submodule.") : -len(".path")] for key, _, path in entries}
    rows = listed(tree, "ls-tree", commit, "--", *names) if names else []
    found = {path: row.split() for row, _, path in (row.partition("\t") for row in rows)}
    return {
        path: (names[path], row[2])
        for path, row in found.items()
        if row[1] == "commit" and path in names and ".." not in Path(names[path]).parts
    }


def remove(folder: Path) -> None:
    def force(action: Callable[[str], object], path: str, error: object) -> None:
        if action in (os.unlink, os.rmdir) and os.name == "nt":  # Git's objects are read-only.
            try:
                os.chmod(path, stat.S_IWRITE)
                action(path)
            except OSError:
                return

    shutil.rmtree(folder, onerror=force)


_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")
_BUILDS = ("CMakeCache.txt", "build.ninja", "Makefile")
_CACHES = r"/$|\.pyc$|(?:^|/)(?:\.crashsite|\.tox|\.nox|\.\w+_cache|__pycache__|node_modules)/"
_MOST_FILES, _MOST_BYTES = 2000, 100 << 20


def untracked(root: Path, *, ignored_too: bool) -> list[str]:
    """The files that `git bisect` would leave in place: a new test, data, an earlier build."""
    others = "ls-files", "--others", "--exclude-standard"
    paths = listed(root, *others)
    for path in listed(root, *others, "--ignored", "--directory") if ignored_too else ():
        is_folder = path.endswith("/") and not re.search(_CACHES, f"{path}x")
        paths += _if_small(root, root / path) if is_folder else [path]
    marks = [re.match(r"(.*/)(?:pyvenv\.cfg$|conda-meta/)", path) for path in paths]
    environments = tuple({mark[1] for mark in marks if mark})
    return [x for x in paths if not (re.search(_CACHES, x) or x.startswith(environments))]


def is_build_folder(folder: Path) -> bool:
    """It holds the checkout's own paths, so that building in it, or in a copy, writes there."""
    return any(os.path.exists(folder / name) for name in _BUILDS)


def _if_small(root: Path, folder: Path) -> list[str]:
    found, size = [], 0
    for parent, folders, files in os.walk(folder):
        if is_build_folder(Path(parent)) or any(x in files + folders for x in _ENVIRONMENTS):
            return []
        for path in (Path(parent, name) for name in files):
            found.append(path.relative_to(root).as_posix())
            size += path.lstat().st_size
            if len(found) > _MOST_FILES or size > _MOST_BYTES:
                return []
    return found
