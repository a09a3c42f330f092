import gzip
import shutil
import subprocess
import sys

import pytest
from ci_logs import SEGFAULT, ask, call, coverage, crashes, log
from ci_server import Job, archive


def write(here, files):
    for name, data in files.items():
        (path := here / "logs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


@pytest.mark.parametrize("form", [None, "zip", "gztar"])
def test_each_text_is_a_job(here, form):
    windows = log(SEGFAULT).decode().replace("\n", "\r\n")[1:].encode("utf-16")
    packed = gzip.compress(log(SEGFAULT))
    write(here, {"a.log": log(), "b/a.log": log(), "c.gz": packed, "d.txt": windows, "e.log": b""})
    source = shutil.make_archive("all", form, "logs") if form else "logs"
    for read in (4, 0):
        found = ask("sweep", source)
        assert (coverage(found), found["sweep"]["read"]) == ((4, {"empty log": 1}), read)
        assert [group["count"] for group in found["groups"]] == [2]


def test_what_cannot_be_read_is_missing(here):
    long = gzip.compress(log(tests=[f"test_a.py::test_{n}" for n in range(3000)]))
    write(here, {"a.log": b"\x7fELF\0\1" * 99, "b.zip": b"PK\3\4oops", "c.gz": long[:-900]})
    write(here, {"shot.png": bytes(range(256)), "d.xml": b"<testsuite><testcase na"})
    (here / "logs/gone.log").symlink_to("nowhere")
    (here / "logs/loop").symlink_to(".")
    assert coverage(ask("sweep", "logs")) == (0, {"not text": 1, "unreadable": 2, "cut short": 2})


@pytest.mark.parametrize("unpacked", [False, True])
def test_a_runs_download_counts_each_job_once(here, unpacked):
    (here / "run.zip").write_bytes(archive([Job("a (1)", log(SEGFAULT)), Job("b", log())]))
    shutil.unpack_archive("run.zip", "run")
    found = ask("sweep", "run" if unpacked else "run.zip")
    assert (coverage(found), crashes(found)) == ((2, {}), 1)


def test_a_changed_file_replaces_its_job_and_the_store_is_no_log(here):
    write(here, {"a.log": log()})
    ask("sweep", "logs", "--store=logs/history")
    write(here, {"a.log": log(SEGFAULT)})
    found = ask("sweep", ".", "--store=logs/history")
    assert (coverage(found), crashes(found)) == ((1, {}), 1)


def test_a_log_is_dated_by_its_first_time(here):
    write(here, {f"{day}.log": log(SEGFAULT, time=f"2026-10-0{day}T10:00:00") for day in (1, 2, 3)})
    (group,) = ask("sweep", "logs", "--since=2026-10-02", "--until=2026-10-02")["groups"]
    assert (group["count"], group["first_seen"]) == (1, "2026-10-02T10:00:00Z")
    assert crashes(ask("sweep", "logs")) == 3


def test_file_names_give_settings_but_not_outcomes(here):
    write(here, {f"crash_{n}.log": log(SEGFAULT) for n in range(20)})
    write(here, {f"fine_{n}.log": log() for n in range(20)})
    assert ask("sweep", "logs")["groups"][0]["factors"] == []
    shutil.rmtree("logs")
    for n in range(20):
        write(here, {f"{n}_win-py3.13-failed.log": log(SEGFAULT), f"{n}_linux-py3.13.log": log()})
    factor, job = ask("sweep", "logs", "--store=other.db")["groups"][0]["factors"]
    assert job["value"] == "win-py3.13"
    assert (factor["name"], factor["value"], factor["jobs"]) == ("os", "windows", 20)


def test_a_real_run_is_new_then_known_and_its_output_counts_once(here):
    (here / "test_a.py").write_text("import ctypes\ndef test_null():\n    ctypes.string_at(0)\n")
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:hypothesispytest",
        "--junitxml=j/a.xml",
    ]

    def run(*options, command=tests):
        words = [sys.executable, "-m", "crashsite", "run", *options, "--", *command]
        return subprocess.run(words, capture_output=True, text=True).stderr

    run("--no-store", command=[sys.executable, "-c", "import os; os.abort()"])
    run(command=[sys.executable, "-c", "pass"])
    assert not (here / ".crashsite/store.db").exists()
    assert "is new" in run()
    assert "is not new: seen once" in run("--out=out")
    found = ask("groups")
    assert (coverage(found), crashes(found), found["groups"][0]["rate"]) == ((0, {}), 2, None)
    found = ask("sweep", "out")
    assert (coverage(found), crashes(found)) == ((1, {}), 2)
    assert [group["count"] for group in ask("sweep", "j")["groups"]] == [3]

    (here / ".crashsite/store.db").write_bytes(b"damaged" * 99)
    said = run(command=[sys.executable, "-c", "import os; os.abort()"])
    assert "crashsite: abort" in said
    assert "not added to the store" in said


def test_wrong_sources(here):
    (here / "empty").mkdir()
    assert "holds no logs" in call("sweep", "empty", status=2)
    assert "is not a folder" in call("sweep", "absent", status=2)
    assert "no branch" in call("sweep", "empty", "--branch=main", status=2)


def test_a_moved_folder_has_the_same_jobs(here):
    write(here, {"a.log": log(SEGFAULT), "run.zip": archive([Job("b", log(SEGFAULT))])})
    ask("sweep", "logs")
    for old, new in (("logs", "kept"), ("kept", "logs")):
        (here / old).rename(new)
        found = ask("sweep", new)
        assert (coverage(found), crashes(found)) == ((2, {}), 2)
