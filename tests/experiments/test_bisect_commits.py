import subprocess
from pathlib import Path

from live import eventually, is_gone

CRASH, CLEAN = "import os; os.abort()", "import os; os.getpid()"
CHECK = "import faults, lib\nif lib.N >= {}: faults.write_null()"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files}


def test_a_merged_branch_with_an_editable_install_and_unsaved_work(project):
    def version(number, body="pass"):
        return {"src/lib.py": f"import faults\nN = {number}\ndef work():\n    {body}"}

    good = project.commit({".gitignore": "*.so", **version(0, "raise TypeError('no fp64')")})
    project.git("checkout", "-q", "-b", "side")
    before = project.commit(version(1, "faults.give_up()"))
    culprit = project.commit(version(2, "faults.write_null()"))
    project.git("checkout", "-q", "main")
    project.commit({"notes.txt": "more"})
    project.git("merge", "-q", "--no-edit", "side")
    project.write("test_new.py", "import lib\ndef test_work(): lib.work()")
    project.write("src/lib.py", "def work(): pass  # unsaved")
    project.env["PYTHONPATH"] = str(project.folder / "src")
    untouched = contents(project.folder)

    words = "--good", good[:8], "--bad", "HEAD", "--rate", "1"
    found = project.ask("bisect", *words, "--", *project.tests)
    assert (found["first_bad"], found["last_good"]) == (culprit, before)
    assert found["confidence"] >= 0.95 and found["runs"] <= 5
    assert found["good_error"] == "test_new.py::test_work: TypeError: no fp64"
    assert contents(project.folder) == untouched
    assert not list((project.cache / "crashsite").iterdir())


def test_failed_builds_and_status_125_leave_a_range(project):
    scripts = [CLEAN, CLEAN, "raise SystemExit(125)", "broken", CRASH, CRASH]
    commits = [project.commit({"job.in": f"{text}  # {n}"}) for n, text in enumerate(scripts)]
    build = "! grep broken job.in && cp job.in job.py"
    words = "--good", commits[0], "--bad", "main", "--rate", "1", "--build", build
    found = project.ask("bisect", *words, "--", project.python, "job.py")
    assert (found["first_bad"], found["last_good"]) == (None, commits[1])
    assert found["candidates"] == commits[2:5]
    assert [each["candidate"] for each in found["skipped"]] == commits[2:4]
    assert "the build failed with status 1" in found["skipped"][1]["reason"]


def test_a_dependency_with_a_submodule(project):
    inner = [project.commit({"core.py": f"N = {n}"}, "core") for n in range(4)]
    project.commit({"lib.py": "from vendor.core import N"}, "dependency")
    project.git("submodule", "-q", "add", "../core", "vendor", folder="dependency")
    commits = []
    for pinned in inner:
        project.git("checkout", "-q", pinned, folder="dependency/vendor")
        project.git("commit", "-qam", "Move the submodule", folder="dependency")
        commits.append(project.git("rev-parse", "HEAD", folder="dependency"))
    project.write("job.py", CHECK.format(2))
    untouched = contents(project.folder / "dependency")
    words = "--repo", "dependency", "--good", commits[0], "--bad", "HEAD", "--rate", "1"
    done = project.call("bisect", *words, "--", project.python, "job.py")
    assert done.stdout.startswith(f"First bad: {commits[2]}  Move the submodule")
    assert contents(project.folder / "dependency") == untouched


def test_a_killed_search_leaves_nothing_running_and_resumes(project, tmp_path):
    commits = [project.commit({"n": str(n)}) for n in range(4)]
    log, stuck = tmp_path / "log", tmp_path / "stuck"
    line = f"""
        cat n >> {log}
        if [ $(wc -l < {log}) = 3 ]; then echo $$ > {stuck}; sleep 60; fi
        [ $(cat n) -lt 2 ] || kill -SEGV $$
    """
    words = "--good", commits[0], "--bad", "main", "--rate", "1", "--", "sh", "-c", line
    assert project.ask("bisect", "--runs", "1", *words)["first_bad"] is None
    search = project.start([*project.crashsite, "bisect", *words], None, stdout=subprocess.DEVNULL)
    pid = project.wait_for(stuck)
    assert "already running" in project.refusal("bisect", *words)
    search.kill()
    project.finish(search)
    eventually(lambda: is_gone(pid), 20)
    found = project.ask("bisect", *words)
    assert (found["first_bad"], found["runs"]) == (commits[2], 4)
    assert log.read_text().split()[:2] == ["3", "0"] and len(log.read_text().split()) == 5


def test_wrong_ends(project):
    def refusal(good, bad, line="true"):
        words = "--good", good, "--bad", bad, "--rate", "1", "--", "sh", "-c", line
        return project.refusal("bisect", *words)

    first, second = (project.commit({"n": text}) for text in "12")
    assert "no revision 'v9'" in refusal("v9", second)
    assert "swapped" in refusal(second, first)
    assert "did not crash in 3 runs" in refusal(first, second)
    assert f"the good end {first[:10]} crashes too" in refusal(first, second, "kill -SEGV $$")


def test_uv_run_leaves_the_active_environment_alone(project, tmp_path):
    uv, environment = Path(project.python).with_name("uv"), tmp_path / "active"
    subprocess.run([uv, "venv", "-q", "--python", project.python, environment], check=True)
    project.env |= {"VIRTUAL_ENV": str(environment), "UV_OFFLINE": "1"}
    settings = "[project]\nname = 'lib'\nversion = '1'\ndependencies = ['not-to-be-had']"
    scripts = [CLEAN, f"{CLEAN} # 1", CRASH]
    commits = [project.commit({"pyproject.toml": settings, "job.py": text}) for text in scripts]
    words = "--good", commits[0], "--bad", "main", "--rate", "1"
    found = project.ask("bisect", *words, "--", uv, "run", "--active", "python", "job.py")
    assert found["first_bad"] == commits[2]


def test_a_commit_at_which_the_polluter_fails_is_not_good(project):
    def version(spoil, other="pass"):
        return {"lib.py": f"def spoil(): {spoil}\ndef other(): {other}"}

    project.write(
        "test_new.py",
        """
        import faults, lib, os
        def test_other(): lib.other()
        def test_spoil(): lib.spoil()
        def test_victim():
            if os.path.exists("cache"): faults.write_null()
        """,
    )
    write = "open('cache', 'w').close()"
    versions = [
        version("pass", "1 / 0"),
        version("None", "1 / 0"),
        version("1 / 0"),
        version(write),
    ]
    commits = [project.commit(files) for files in versions]
    words = "--good", commits[0], "--bad", "main", "--rate", "1"
    found = project.ask("bisect", *words, "--", *project.tests)
    assert (found["first_bad"], found["candidates"]) == (None, commits[2:])
    (skipped,) = found["skipped"]
    assert "needs test_new.py::test_spoil" in skipped["reason"]


def test_a_commit_whose_command_cannot_start_is_skipped(project):
    def commit(text):
        project.write("job", text).chmod(0o755)
        return project.commit({"job": text})

    good, unusable, bad = map(commit, ["#!/bin/sh", "#!/no/such/shell", "#!/bin/sh\nkill -ABRT $$"])
    found = project.ask("bisect", "--good", good, "--bad", bad, "--rate", "1", "--", "./job")
    assert found["candidates"] == [unusable, bad]
    assert "cannot run" in found["skipped"][0]["reason"]
