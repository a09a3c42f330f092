import json
import subprocess

import pytest
from live import Project


class Searched(Project):
    def __init__(self, folder, cache):
        folder.mkdir()
        super().__init__(folder)
        self.cache = cache
        theirs = ("PIP_", "UV_", "GIT_")
        self.env = {k: v for k, v in self.env.items() if not k.startswith(theirs)}
        self.env |= {"XDG_CACHE_HOME": str(cache), "XDG_CONFIG_HOME": str(cache)}
        self.env |= {"PIP_CONFIG_FILE": "/dev/null", "PIP_NO_INDEX": "1"}
        self.tests = [self.python, "-m", "pytest", "-q", "-p", "no:cacheprovider"]

    def call(self, *words):
        return self.run([*self.crashsite, *words], options=None)

    def ask(self, name, *words, status=0):
        done = self.call(name, "--json", *words)
        assert done.status == status
        return json.loads(done.stdout)

    def refusal(self, *words):
        done = self.call(*words)
        assert done.status == 2 and done.stderr.count("\n") == 1
        return done.stderr

    def git(self, *words, folder="."):
        settings = ["user.name=Test", "user.email=test@example.org", "protocol.file.allow=always"]
        command = ["git", *(word for each in settings for word in ("-c", each)), *words]
        return subprocess.check_output(
            command, cwd=self.folder / folder, env=self.env, text=True
        ).strip()

    def commit(self, files, folder="."):
        if not (self.folder / folder / ".git").exists():
            self.git("init", "-q", "-b", "main", folder)
        for name, text in files.items():
            self.write(f"{folder}/{name}", text)
        self.git("add", "--", *files, folder=folder)
        self.git("commit", "-q", "--allow-empty", "-m", f"Change {', '.join(files)}", folder=folder)
        return self.git("rev-parse", "HEAD", folder=folder)


@pytest.fixture
def project(tmp_path):
    return Searched(tmp_path / "project", tmp_path / "cache")
