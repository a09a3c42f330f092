"""A job counts once however many files tell of it, and two jobs that crashed alike count twice."""

import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ci_logs import ABORT, SEGFAULT, ask, call, coverage, crashes, log
from ci_server import Job, archive
from test_sweep_folders import write

SHORT = b"test_a.py .\n=== 1 passed in 0.01s ===\n"
KILLED = b"Segmentation fault (core dumped)\n"


def counted(*arguments):
    found = ask("sweep", *arguments)
    return coverage(found)[0], crashes(found)


def test_a_copy_in_any_form_is_the_same_job(here):
    text = log(SEGFAULT)
    windows = text.decode("utf-8-sig").replace("\n", "\r\n").encode("utf-16")
    run = archive([Job("test", text)])
    write(here, {"a.log": text, "b.txt": text, "old/c.gz": gzip.compress(text), "d": windows})
    write(here, {"run.zip": run, "again/run.zip": run, "alike.log": log(SEGFAULT)})
    found = ask("sweep", "logs")
    assert (coverage(found), crashes(found), found["sweep"]["crashes"]) == ((2, {}), 2, 2)
    again = ask("sweep", "logs")
    assert (again["groups"], again["sweep"]["read"]) == (found["groups"], 0)


@pytest.mark.parametrize("how", ["folder", "zip", "gztar"])
@pytest.mark.parametrize("together", [True, False])
def test_a_copied_folder_has_the_same_jobs(here, how, together):
    write(here, {"a.log": log(SEGFAULT), "b.log": log(), "c": SHORT, "d": SHORT, "e.log": b""})
    first = ask("sweep", "logs")
    if how == "folder":
        copy = shutil.copytree("logs", "elsewhere", copy_function=shutil.copy)
    else:
        copy = shutil.make_archive("elsewhere", how, "logs")
    found = ask("sweep", "." if together else copy)
    assert coverage(found) == coverage(first) == (4, {"empty log": 1})
    assert found["groups"][0]["rate"] == first["groups"][0]["rate"]
    assert crashes(found) == 1


def test_equal_logs_with_nothing_unique_are_copies_only_by_their_names(here):
    write(here, {"1/job.log": KILLED, "2/job.log": KILLED, "2/other.log": KILLED})
    write(here, {"1/job.log.gz": gzip.compress(KILLED), "1/job copy.log": KILLED})
    shutil.make_archive("logs/2", "zip", "logs", "2")
    assert counted("logs") == (3, 3)


def test_a_copy_counts_once_its_original_is_overwritten(here):
    text = log(SEGFAULT)
    write(here, {"job.log": text, "job.log.1": text})
    assert counted("logs") == (1, 1)
    write(here, {"job.log": log()})
    assert counted("logs") == (2, 1)
    assert ask("sweep", "logs")["sweep"]["read"] == 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_downloaded_log_is_the_services_job(here, ci, order):
    text = log(SEGFAULT)
    ci.add([Job("a", text), Job("b", text)])
    write(here, {"a.log": text})
    assert [counted(source) for source in ["logs", "github:o/r"][::order]][1] == (2, 2)


def test_what_was_saved_about_a_log_is_no_second_crash(here):
    write(here, {"a.log": log(SEGFAULT), "b.log": log()})
    first = ask("sweep", "logs")
    call("report", "--html=logs/page.html")
    saved = {
        "issue.md": call("report"),
        "edited.md": f"Seen again today.\n\n{call('report', 'logs/a.log')}\nThanks.\n",
        "issue.json": call("report", "--json"),
        "explained.json": call("explain", "logs/a.log", "--json"),
        "explained.txt": call("explain", "logs/a.log"),
        "groups.txt": call("groups"),
        "shown.txt": call("show", first["groups"][0]["id"]),
        "shown.json": call("show", first["groups"][0]["id"], "--json"),
    }
    write(here, {name: text.encode() for name, text in saved.items()})
    for store in ([], ["--store=new.db"]):
        found = ask("sweep", "logs", *store)
        assert (found["groups"], found["coverage"]) == (first["groups"], first["coverage"])


def test_a_draft_counts_until_its_log_is_swept(here):
    Path("a.log").write_bytes(log(SEGFAULT))
    draft = call("report", "a.log").encode()
    write(here, {"1.md": draft, "2.md": draft + b"\nMe too.\n"})
    assert counted("logs") == (0, 1)
    assert counted("a.log") == (1, 1)


def test_a_job_that_prints_its_draft_is_still_a_job(here):
    write(here, {"a.log": log(SEGFAULT)})
    plain = b"# job 2\n=== test session starts ===\n" + call("report", "logs/a.log").encode()
    write(here, {"b.log": plain})
    assert counted("logs") == (2, 2)


def test_the_json_of_another_log_is_another_job(here):
    Path("other.log").write_bytes(log(ABORT))
    write(here, {"a.log": log(ABORT), "b.json": call("explain", "other.log", "--json").encode()})
    assert counted("logs") == (2, 2)


def test_the_log_junit_file_and_findings_of_a_run_are_one_job(here):
    Path("test_a.py").write_text("import ctypes\ndef test_null():\n    ctypes.string_at(0)\n")
    variables = os.environ | {"CI": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for job in ("one", "two"):
        run = [sys.executable, "-m", "crashsite", "run", "--no-store", f"--out=logs/out-{job}"]
        tests = [sys.executable, "-m", "pytest", f"--junitxml=logs/{job}.xml"]
        done = subprocess.run([*run, "--", *tests], capture_output=True, env=variables)
        write(here, {f"{job}.log": done.stdout + done.stderr})
    assert counted("logs") == (2, 2)
