"""Write `store_v1.sql` and `store_v1.json` with the code of release 0.1.0.

The first is a dump of a store that the release filled, and the second is what the release read from
it. Run this from a clone with its history: `.venv/bin/python tests/store/make_store_v1.py`.
"""

import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "support"))

from ci_logs import SEGFAULT, log  # noqa: E402
from ci_server import TOKEN, Job, Service  # noqa: E402
from live import ROOT, Project  # noqa: E402

RELEASE = "b1e8906"
KILLED = b"Out of memory: Killed process 77 (python) total-vm:9kB\n"


def fill(project, ci):
    """Returns the release's own answers about the store."""

    def crashsite(*words):
        return project.run([*project.crashsite, *words], options=None).stdout

    def commit(text):
        project.write("app.py", text)
        git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
        for words in (["init", "-q"], ["add", "app.py"], ["commit", "-qm", "Change app.py"]):
            subprocess.run([*git, *words], cwd=project.folder, check=True)

    for number, death in enumerate([None] * 8 + [SEGFAULT] * 4):
        ci.add([Job("test", log(death, before=f"pytorch: f{number}"))])
    ci.add([Job("test", 410), Job("train", KILLED)])
    table = "[tool.crashsite.dependencies.pytorch]\npattern = 'pytorch: ([0-9a-f]+)'\n"
    project.write("pyproject.toml", table + "url = 'https://git.example/pytorch'")
    crashsite("sweep", "github:o/r")

    command = ["--", sys.executable, "app.py"]
    commit("import faults")
    commit("import faults\nfaults.write_null()")
    project.env["PYTHONPATH"] += os.pathsep + str(project.folder)
    bisect = ["bisect", "--good=HEAD~", "--bad=HEAD"]
    for words in (["run"], ["run"], ["repro", "--runs=2"], bisect, ["verify"]):
        crashsite(*words, *command)

    overview = json.loads(crashsite("groups", "--json"))
    for group in overview["groups"]:
        shown = json.loads(crashsite("show", group["id"], "--json"))
        group["occurrences"], group["experiments"] = shown["occurrences"], [*shown["experiments"]]
    return overview


def dump(path, scrub):
    """As SQL, in which each blob that holds JSON is written as text, so that it can be read."""

    def readable(match):
        data = bytes.fromhex(match[1])
        if data.startswith(b'{"'):
            return "CAST('" + data.decode().replace("'", "''") + "' AS BLOB)"
        return match[0]

    db = sqlite3.connect(path)
    lines = [scrub(re.sub(r"X'([0-9A-F]+)'", readable, line)) for line in db.iterdump()]
    for name in ("application_id", "user_version"):
        lines.append(f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};")
    return "\n".join(lines) + "\n"


def main(folder):
    source = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=source, cwd=folder, check=True)
    project, ci = Project(folder / "project"), Service()
    project.env = {
        "PATH": os.defpath,
        "HOME": str(folder),
        "PYTHONPATH": str(folder / "src"),
        "GITHUB_API_URL": ci.url,
        "GITHUB_TOKEN": TOKEN,
    }
    where = project.run([sys.executable, "-c", "import crashsite; print(crashsite)"], options=None)
    assert str(folder) in where.stdout
    overview = fill(project, ci)
    ci.close()

    def scrub(text):
        places = {ci.url: "https://ci.example", folder: "/w", sys.prefix: "/venv", ROOT: "/w"}
        places |= {sys.base_prefix: "/python", ci.url.removeprefix("http://"): "ci.example"}
        for place, neutral in places.items():
            text = text.replace(str(place), neutral)
        return text

    (HERE / "store_v1.sql").write_text(dump(project.folder / ".crashsite/store.db", scrub))
    (HERE / "store_v1.json").write_text(scrub(json.dumps(overview)) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
