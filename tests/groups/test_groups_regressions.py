import pytest
from ci_logs import ABORT, ACCESS_VIOLATION, HEAP_CORRUPTION, SEGFAULT, TESTS, ask, call, log
from ci_server import DAY, START, Job


def history(ci, deaths, **more):
    return [ci.add([Job("test", log(death)), Job("lint", b"fine")], **more) for death in deaths]


def window(trend):
    return trend["last_good"]["commit"], trend["first_bad"]["commit"]


def test_the_window_comes_from_the_branchs_own_runs(ci):
    good = history(ci, [None] * 8)
    history(ci, [SEGFAULT, None], event="pull_request")
    ci.add([Job("test", 410)])
    ci.add([Job("test", log(tests=TESTS[:1]))])
    bad = history(ci, [SEGFAULT] * 4)
    ci.extend(good[2], [Job("test", log(), 2, START + 9 * DAY)])
    history(ci, [None], sha=good[3].sha)
    (group,) = ask("sweep", "github:o/r")["groups"]
    assert window(group) == (good[-1].sha, bad[0].sha)
    assert group["regression"]["compare_url"].endswith(f"o/r/compare/{good[-1].sha}...{bad[0].sha}")
    assert f"bisect --good {good[-1].sha} --bad {bad[0].sha}" in call("show", group["id"])


def test_a_changed_symptom_and_a_dependencys_window(ci, here):
    (here / "pyproject.toml").write_text(
        "[tool.crashsite.dependencies.pytorch]\n"
        "pattern = 'pytorch: ([0-9a-f]+)'\nurl = 'https://git.example/pytorch'"
    )
    deaths = [None] * 8 + [SEGFAULT] * 3 + [ABORT] * 4
    for number, death in enumerate(deaths):
        frame = "free" if death == ABORT else "use"
        text = log(death, TESTS[death == ABORT], before=f"pytorch: f{number}", frame=frame)
        ci.add([Job("test", text)], sha="same", event="schedule")
    found = ask("sweep", "github:o/r")
    (family,) = found["families"]
    assert "took over" in family["reasons"][0]
    assert family["regression"]["dependencies"] == [
        {
            "name": "pytorch",
            "good": "f7",
            "bad": "f8",
            "url": "https://git.example/pytorch/compare/f7...f8",
        }
    ]
    for trend in (family, found["groups"][0]):
        symptoms = trend["regression"]["symptoms"]
        told = [(each["kind"], each["first"]["dependencies"]["pytorch"]) for each in symptoms]
        assert told == [("segfault", "f8"), ("abort", "f11")]
    assert [group["last_good"]["dependencies"] for group in found["groups"]] == [
        {"pytorch": "f7"}
    ] * 2
    assert "bisect --repo pytorch --good f7 --bad f8" in call("show", family["id"])


def test_a_crash_that_every_job_has_hides_no_regression(ci):
    usual = log(ABORT, "test_old.py::test_dies", ["test_old.py::test_dies"])
    runs = [ci.add([Job("test", usual + log(death))]) for death in [None] * 8 + [SEGFAULT] * 4]
    old, new = ask("sweep", "github:o/r")["groups"]
    assert (old["first_bad"], window(new)) == (None, (runs[7].sha, runs[8].sha))


def test_a_job_that_was_added_later_is_no_regression(ci):
    history(ci, [None] * 20)
    for _ in range(5):
        ci.add([Job("test", log()), Job("test (3.15)", log(SEGFAULT))])
    assert ask("sweep", "github:o/r")["groups"][0]["first_bad"] is None


def test_for_a_rare_crash_the_last_good_commit_allows_for_luck(ci):
    runs = history(ci, [None] * 30 + [SEGFAULT, None] * 6)
    (group,) = ask("sweep", "github:o/r")["groups"]
    assert window(group) == (runs[25].sha, runs[30].sha)
    assert group["regression"]["latest_clean"]["commit"] == runs[29].sha


def test_a_weak_signature_stays_with_its_test(ci):
    for test in TESTS[:2] * 2:
        text = f"=== test session starts ===\n{test} \nSegmentation fault (core dumped)\n"
        ci.add([Job("test", text.encode())])
    found = ask("sweep", "github:o/r")
    assert [(group["strength"], group["count"]) for group in found["groups"]] == [("weak", 2)] * 2
    assert found["families"] == []


def test_only_jobs_that_ran_the_test_are_compared(ci):
    skipped = log().replace(b"test_read PASSED", b"test_read SKIPPED (no)")
    quiet, dots = b"...  [100%]\n3 passed in 1s\n", b"tests/test_%s.py .. [100%%]\n"
    junit = b'<testsuite><testcase classname="tests.test_io" name="test_read" /></testsuite>'
    ran = [log(SEGFAULT), log(), quiet, dots % b"io", junit]
    other_file = log(tests=["tests/test_disk.py::test_read"])
    others = [skipped, dots % b"net", other_file, junit.replace(b" />", b"><skipped/></testcase>")]
    ci.add([Job(f"test ({n})", text) for n, text in enumerate(ran + others)] + [Job("lint", quiet)])
    assert ask("sweep", "github:o/r")["groups"][0]["rate"]["jobs"] == len(ran)


def test_heap_corruption_is_related_to_faults_in_its_own_environment_only(ci):
    jobs = [
        Job("test (win, 3.14t)", log(HEAP_CORRUPTION, TESTS[0])),
        Job("test (win, 3.14t, gpu)", log(ACCESS_VIOLATION, TESTS[1])),
        Job("test (win, 3.10)", log(ACCESS_VIOLATION, TESTS[2])),
    ]
    ci.add(jobs)
    (family,) = ask("sweep", "github:o/r")["families"]
    assert list(family["tests"]) == list(TESTS[:2])
    assert "os windows, python 3.14t" in family["reasons"][0]


def test_a_crash_that_has_stopped_is_said_to_have(ci):
    history(ci, [None] * 15 + [SEGFAULT] * 6 + [None] * 14)
    assert "6 of 6 jobs on main crashed; the 14 after the last one did not" in call(
        "sweep", "github:o/r"
    )


@pytest.mark.parametrize("earlier", [[None, None, SEGFAULT], [None] * 9 + [SEGFAULT] * 5])
def test_earlier_crashes_hide_no_new_regression(ci, earlier):
    runs = history(ci, earlier + [None] * 25 + [SEGFAULT] * 6)
    (group,) = ask("sweep", "github:o/r")["groups"]
    assert window(group) == (runs[-7].sha, runs[-6].sha)
