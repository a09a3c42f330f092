import pytest
from ci_logs import SEGFAULT, ask, coverage, crashes, log
from ci_server import DAY, START, Job

PROJECT = "gitlab:o/r"


@pytest.mark.parametrize("lists_children", [True, False])
def test_retries_and_child_pipelines_are_read(ci, lists_children):
    ci.lists_children = lists_children
    manual = Job("deploy", b"", more={"status": "manual", "started_at": None})
    run = ci.add([Job("test: [3.12]", log(SEGFAULT)), Job("test: [3.12]", log()), manual])
    ci.add([Job("child", log(SEGFAULT))], sha=run.sha, parent=run.id)
    found = ask("sweep", PROJECT)
    assert (coverage(found), crashes(found)) == ((3, {}), 2)
    ci.calls.clear()
    ask("sweep", PROJECT)
    assert len(ci.calls) == 2


def test_empty_erased_and_overlong_logs_are_missing(ci):
    limit = b"\x1b[33;1mJob's log exceeded limit of 4194304 bytes.\nJob execution will continue\n"
    erased = Job("b", b"", more={"erased_at": "2026-10-01T00:00:00Z"})
    ci.add([Job("a", b""), erased, Job("c", log() + limit), Job("d", log(SEGFAULT) + limit)])
    ci.fail("/trace", 429, {"Retry-After": "0"})
    found = ask("sweep", PROJECT)
    assert coverage(found) == (0, {"empty log": 1, "expired": 1, "cut short": 2})
    assert crashes(found) == 1


def test_dates_are_checked_here_too(ci):
    old = ci.add([Job("a", log())], START - DAY)
    ci.extend(old, [Job("a", log(), started=START + 5)])
    for day in (-2, 0, 1):
        ci.add([Job("a", log())], START + day * DAY)
    assert coverage(ask("sweep", PROJECT, "--since=2026-09-29", "--until=2026-09-29")) == (2, {})


def test_a_line_that_the_runner_split_is_joined(ci):
    parts = [
        ("01E ", "Fatal Python err"),
        ("01O ", "other output"),
        ("01E+", "or: Segmentation fault"),
        ("01E ", "Current thread 0x00007f00 (most recent call first):"),
        ("01E ", '  File "/w/lib.py", line 9 in pa'),
        ("01E+", "rse"),
    ]
    text = "".join(f"2026-09-29T12:00:00.123456Z {head}{line}\n" for head, line in parts)
    ci.add([Job("a", text.encode())])
    assert ask("sweep", PROJECT)["groups"][0]["signature"] == "segfault: lib.py:parse"


def test_a_moved_log_gets_no_token(ci):
    job = ci.add([Job("a", log(SEGFAULT))]).jobs[0]
    ci.fail("/trace", 302, {"Location": f"{ci.blobs}/blob/job/{job.id}"})
    assert crashes(ask("sweep", PROJECT)) == 1
    assert len(ci.downloads) == 1


@pytest.mark.parametrize("lists_children", [True, False])
@pytest.mark.parametrize("shared_commit", [True, False])
def test_a_workflow_has_the_child_pipelines_that_it_started(ci, lists_children, shared_commit):
    ci.lists_children = lists_children
    nightly = ci.add([Job("a", log())], more={"name": "Nightly"})
    other = ci.add([Job("b", log())], sha=nightly.sha * shared_commit, more={"name": "Docs"})
    child = ci.add([Job("child", log(SEGFAULT))], sha=nightly.sha, parent=nightly.id)
    ci.add([Job("grandchild", log(SEGFAULT))], sha=child.sha, parent=child.id, more={"name": "GPU"})
    ci.add([Job("unwanted", log(SEGFAULT))], sha=other.sha, parent=other.id)
    found = ask("sweep", PROJECT, "--workflow=night*")
    assert (coverage(found), crashes(found)) == ((3, {}), 2)
    assert crashes(ask("sweep", PROJECT)) == 3


def test_children_that_cannot_be_traced_to_a_workflow_are_missing(ci):
    nightly = ci.add([Job("a", log())], more={"name": "Nightly"})
    ci.add([], sha=nightly.sha, more={"name": "Docs"})
    ci.add([Job("child", log(SEGFAULT))], sha=nightly.sha, parent=nightly.id)
    ci.fail("/bridges", 403)
    assert ask("sweep", PROJECT, "--workflow=Nightly")["coverage"]["missing"] == 1
    found = ask("sweep", PROJECT, "--workflow=Nightly")
    assert (coverage(found), crashes(found)) == ((2, {}), 1)
