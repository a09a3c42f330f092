"""Make the project of docs/walkthrough.md: a git history, the log of a red job, and a fix.

Usage: python examples/walkthrough.py FOLDER
"""

import os
import subprocess
import sys
from pathlib import Path

LIBRARY = """\
import functools

import numpy as np

VERSION = {version}


def save(path, samples):
    np.save(path, samples)


@functools.cache
def load(path):
    return np.load(path{options})
"""
FIXTURE = """\
import numpy as np
import pytest

import recordings


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("takes") / "take.npy"
    recordings.save(path, np.ones(100_000))
    recordings.load(path)
    return path
"""
TESTS = """\
import numpy as np
import pytest

import recordings


@pytest.mark.parametrize("at", range(20))
def test_sample(path, at):
    assert recordings.load(path)[at] == 1


def test_retake(path):
    recordings.save(path, np.ones(10))


@pytest.mark.parametrize("size", range(20))
def test_size(tmp_path, size):
    recordings.save(tmp_path / "a.npy", np.ones(size))
    assert recordings.load(tmp_path / "a.npy").size == size


def test_loudness(path):
    assert recordings.load(path).mean() == 1


def test_version():
    assert recordings.VERSION >= 0
"""
SAFE_SAVE = '    np.save(new := path.with_suffix(".new.npy"), samples)\n    new.replace(path)'
CULPRIT, COMMITS = 19, 30


def git(*words):
    """With fixed names and dates, so that the commits have the ids that the walk-through shows."""
    facts = {"NAME": "Example", "EMAIL": "example@example.org", "DATE": "2026-01-01T00:00:00Z"}
    environ = {f"GIT_{who}_{k}": v for who in ("AUTHOR", "COMMITTER") for k, v in facts.items()}
    environ["GIT_CONFIG_GLOBAL"] = os.devnull
    return subprocess.check_output(["git", *words], env=os.environ | environ)


def make(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    git("init", "-q", "-b", "main")
    Path("conftest.py").write_text(FIXTURE)
    Path("test_recordings.py").write_text(TESTS)
    Path("pytest.ini").write_text("[pytest]\n")
    Path(".gitignore").write_text("__pycache__/\njob.log\nfix.patch\nissue.md\n")
    library = Path("recordings.py")
    for number in range(COMMITS + 1):
        options = ', mmap_mode="r"' * (number >= CULPRIT)
        library.write_text(LIBRARY.format(version=number, options=options))
        subject = "Map recordings into memory" if number == CULPRIT else f"Version {number}"
        git("add", ".")
        git("commit", "-q", "-m", subject)
    git("tag", "v1.0", f"HEAD~{COMMITS}")
    library.write_text(library.read_text().replace("    np.save(path, samples)", SAFE_SAVE))
    Path("fix.patch").write_bytes(git("diff"))
    git("checkout", "-q", ".")
    with open("job.log", "wb") as log:
        subprocess.run([sys.executable, "-m", "pytest", "-v"], stdout=log, stderr=log)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
