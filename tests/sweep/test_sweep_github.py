import os
import time

import pytest
from ci_logs import SEGFAULT, ask, call, coverage, crashes, log
from ci_server import CUT, DAY, START, TOKEN, Job, archive

REPO = "github:o/r"


def logs_asked(ci):
    return [path for path in ci.calls if path.endswith("/logs")]


def test_green_jobs_and_earlier_attempts_are_read_and_carried_over_jobs_count_once(ci):
    first = [Job("a", log(SEGFAULT), more={"conclusion": "failure"}), Job("b", log(SEGFAULT))]
    run = ci.add([*first, Job("c", 404, more={"conclusion": "skipped"})])
    ci.extend(run, [Job("a", log(), attempt=2), Job("b", log(SEGFAULT), 2, first[1].started)])
    found = ask("sweep", REPO)
    assert (coverage(found), crashes(found)) == ((3, {}), 2)


def test_a_missing_log_has_a_reason_and_is_no_pass(ci):
    going = Job("d", 404, more={"status": "in_progress", "conclusion": None, "started_at": None})
    refused = [Job("b", 410), Job("c", 404), Job("e", 500), Job("f", 403), Job("g", b"")]
    ci.add(
        [Job("a", log(SEGFAULT)), going, *refused, Job("h", os.urandom(500) + bytes(range(7)) * 9)]
    )
    found = ask("sweep", REPO)
    reasons = [
        "expired",
        "no log",
        "server error",
        "no access",
        "empty log",
        "not finished",
        "not text",
    ]
    assert coverage(found) == (1, dict.fromkeys(reasons, 1))
    assert found["groups"][0]["rate"]["jobs"] == 1
    assert sum(f"/{refused[0].id}/" in path for path in ci.calls) == 1

    for job in (going, *refused):
        job.log, job.more = log(), {}
    assert coverage(ask("sweep", REPO)) == (6, {"expired": 1, "not text": 1})


def test_a_second_sweep_fetches_only_what_is_new(ci):
    run = ci.add([Job("a", log(SEGFAULT)), Job("b", log())])
    before = ask("sweep", REPO)
    ci.calls.clear()
    assert ask("sweep", REPO)["groups"] == before["groups"]
    assert len(ci.calls) == 1
    ci.extend(run, [again := Job("a", log(), attempt=2)])
    assert coverage(ask("sweep", REPO)) == (3, {})
    assert logs_asked(ci) == [f"/repos/o/r/actions/jobs/{again.id}/logs"]


def test_a_window_past_the_cap_is_split(ci):
    for minute in range(1150):
        wanted = minute % 50 == 0
        ci.add([Job("a", log(SEGFAULT))], START + minute * 60, more={} if wanted else {"name": "x"})
    found = ask("sweep", REPO, "--since=2026-09-29", "--until=2026-09-29", "--workflow=CI")
    assert (coverage(found), crashes(found)) == ((23, {}), 23)
    assert sum("/runs?" in path for path in ci.calls) < 20


def test_runs_that_no_window_reaches_are_reported(ci):
    for _ in range(1003):
        ci.add([], START, more={"name": "x"})
    ci.add([Job("a", log())], START + 1)
    found = ask("sweep", REPO, "--since=2026-09-29T00:00:00", "--until=2026-09-29", "--workflow=CI")
    assert coverage(found) == (1, {"runs not listed: the service left out 3": 1})


def test_a_late_rerun_of_an_older_run_is_in_the_window(ci):
    old = ci.add([Job("a", log(SEGFAULT))], START - 9 * DAY)
    ci.extend(old, [Job("a", log(SEGFAULT), 2, START + 50)])
    ci.add([Job("a", log(SEGFAULT))], START - 8 * DAY)
    assert crashes(ask("sweep", REPO, "--since=2026-09-29")) == 1
    assert crashes(ask("sweep", REPO)) == 3


@pytest.mark.parametrize(
    ("option", "jobs"),
    [
        ("--branch=fix", 1),
        ("--workflow=docs.yml", 1),
        ("--workflow=ci", 3),
        ("--job=WIN", 2),
        ("--job=test*[x]", 1),
        ("--until=2026-09-29", 3),
        ("--since=2026-09-30T02:00+02:00", 1),
    ],
)
def test_a_filter_narrows_one_sweep_only(ci, option, jobs):
    ci.add([Job("test (win)", log()), Job("test [x]", log())], START + DAY - 1)
    ci.add([Job("test (win)", log())], branch="fix")
    ci.add([Job("html", log())], START + DAY, more={"name": "Docs", "path": "w/docs.yml"})
    assert coverage(ask("sweep", REPO, option)) == (jobs, {})
    assert coverage(ask("sweep", REPO)) == (4, {})
    assert len(logs_asked(ci)) == 4


@pytest.mark.parametrize(
    "fault",
    [
        (r"/runs\?", 502),
        (r"/jobs\?.*per_page=100", 500, {}, b"Server Error", 99),
        ("/logs", 503, {}, b"", 4),
        ("/logs", 429, {"retry-after": "0"}, b"", 7),
        ("/blob/", 403),
        ("/blob/", 503),
        ("/blob/", CUT, {}, log(SEGFAULT) * 3),
        (r"/runs\?", CUT),
        (r"o/r/actions/runs\?", 301, {"Location": "/repositories/7/actions/runs"}),
    ],
)
def test_a_passing_failure_changes_nothing(ci, fault):
    ci.add([Job("a", log(SEGFAULT))])
    ci.fail(*fault)
    found = ask("sweep", REPO)
    assert (coverage(found), crashes(found)) == ((1, {}), 1)


@pytest.mark.parametrize("limit", ["primary", "secondary"])
def test_a_rate_limit_is_waited_out(ci, limit):
    ci.add([Job("a", log())])
    opens, times = int(time.time()) + 1, []
    spent = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(opens)}
    ci.fail(r"/jobs\?", 403, spent if limit == "primary" else {"retry-after": "1"})
    ci.before = lambda path: times.append(time.time())
    assert coverage(ask("sweep", REPO)) == (1, {})
    assert len(times) == 4
    assert times[2] >= opens


def test_a_limit_without_a_time_is_waited_for_longer_and_longer(ci, monkeypatch):
    pauses = []
    monkeypatch.setattr(
        "crashsite.sweep.services.http.RateLimiter.pause", lambda _, s, narrow: pauses.append(s)
    )
    ci.fail("/runs", 403, {}, b'{"message": "You have exceeded a secondary rate limit"}', 9)
    assert "rate limit" in call("sweep", REPO, status=2)
    assert pauses == [60, 120, 240, 480]


def test_a_run_whose_jobs_cannot_be_listed_is_missing_until_they_can(ci):
    ci.add([Job("a", log()), Job("b", log())])
    ci.fail(r"/jobs\?", 500, times=10)
    assert coverage(ask("sweep", REPO)) == (0, {"a run's jobs not listed: server error": 1})
    assert coverage(ask("sweep", REPO)) == (2, {})


def test_a_log_that_is_gone_after_the_redirect(ci):
    ci.add([Job("a", log())])
    ci.fail("/blob/", 404, {}, b"<Error><Code>BlobNotFound</Code></Error>")
    assert coverage(ask("sweep", REPO)) == (0, {"no log": 1})


def test_a_next_page_on_another_host_is_not_asked_for(ci):
    ci.fail("/runs", 200, {"Link": f'<{ci.blobs}/next>; rel="next"'}, b'{"workflow_runs": []}')
    assert "another host" in call("sweep", REPO, status=2)
    assert not ci.downloads


def test_no_secret_reaches_the_store_or_the_output(ci, here):
    before = (
        f"Successfully installed a-1.0\nterminate called after throwing an instance of '{TOKEN}'"
    )
    ci.add([Job(f"a {TOKEN}", log(SEGFAULT, frame=TOKEN, before=before))])
    said = call("sweep", REPO, "--dependency=x=of '(.*)'")
    for group in ask("groups")["groups"]:
        said += call("show", group["id"], "--json")
    assert "<redacted>" in said
    for text in (said.encode(), *(file.read_bytes() for file in here.glob(".crashsite/*"))):
        assert TOKEN.encode() not in text
        assert b"SIGNED" not in text


def test_enterprise_keeps_its_path_and_takes_the_token_from_gh(ci, here, monkeypatch):
    ci.add([Job("a", log())])
    (here / "gh").write_text(f'#!/bin/sh\n[ "$4" = {ci.url[7:]} ] && echo {TOKEN}\n')
    (here / "gh").chmod(0o755)
    monkeypatch.setenv("PATH", str(here))
    monkeypatch.delenv("GITHUB_TOKEN")
    assert coverage(ask("sweep", REPO, "--api-url", f"{ci.url}/api/v3/")) == (1, {})
    assert all(path.startswith("/api/v3/") for path in ci.calls)
    (here / "gh").unlink()
    assert "needs a token" in call("sweep", REPO, status=2)


def test_refusals_name_their_cause(ci, monkeypatch):
    assert "no runs of o/private" in call("sweep", "github:o/private", status=2)
    assert "OWNER/REPO" in call("sweep", "github:o", status=2)
    assert "not a date" in call("sweep", REPO, "--since=01/02/2026", status=2)
    assert "later than" in call("sweep", REPO, "--since=1d", "--until=2d", status=2)
    assert "regular expression" in call("sweep", REPO, "--dependency=a=(", status=2)
    ci.fail("/runs", 200, {}, b"<html>Sign in</html>")
    assert "not the API's" in call("sweep", REPO, status=2)
    monkeypatch.setenv("GH_TOKEN", "wrong")
    assert "refused the token (401). Set GH_TOKEN" in call("sweep", REPO, status=2)


def test_a_secret_in_a_jobs_name_is_not_stored(ci, here):
    ci.add([Job(f"test ghp_{'a1' * 18}", log(SEGFAULT))])
    (group,) = ask("sweep", REPO)["groups"]
    assert ask("show", group["id"])["occurrences"][0]["job"]["name"] == "test <redacted>"
    assert not any(b"ghp_" in path.read_bytes() for path in here.glob(".crashsite/store.db*"))


@pytest.mark.parametrize("archives", [True, False])
def test_a_large_sweep_takes_archives_and_asks_for_what_they_lack(ci, archives):
    ci.archives = archives
    for _ in range(2):
        names = [f"Test / py: {n}" for n in range(101)] + ["x" * 95 + end for end in "ab"]
        run = ci.add([Job(n, log(SEGFAULT if n[-2:] in (" 7", "xb") else None)) for n in names])
        run.archive = archive(run.jobs[1:])
    found = ask("sweep", REPO)
    assert coverage(found) == (206, {})
    shown = ask("show", found["groups"][0]["id"])
    assert [each["job"]["name"][-2:] for each in shown["occurrences"]] == [" 7", "xb"] * 2
    assert found["sweep"]["api_calls"] == len(ci.calls) == 1 + 2 * (3 + (3 if archives else 103))
    assert ci.most_in_flight <= 16
