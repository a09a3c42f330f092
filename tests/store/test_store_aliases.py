"""A kill for lack of memory has a group of its own, and the id that it had still finds it."""

import sqlite3
from contextlib import closing
from pathlib import Path

from ci_logs import ask
from msgspec import structs

from crashsite.diagnose import diagnose, group_id
from crashsite.model import Evidence, Job, Reading
from crashsite.store import default_path, open_store

KILLED = diagnose(Evidence(signal="SIGKILL", test="t.py::t"))
STARVED = diagnose(Evidence(signal="SIGKILL", test="t.py::t", out_of_memory=True))


def store_by_older_rules(*out_of_memory):
    crashes = [structs.replace(KILLED, out_of_memory=each) for each in out_of_memory]
    with open_store(create=True) as store:
        store.add([Reading(job=Job(key="a", name="a"), crashes=crashes)])
        store.save_experiment(KILLED.group, "note", {"a": 1})
    with closing(sqlite3.connect(default_path())) as db, db:
        db.execute("UPDATE crashes SET rules = 'older'")


def test_logs_give_two_groups():
    Path("a.log").write_text("Out of memory: Killed process 77 (python) total-vm:9kB\n")
    Path("b.log").write_text("run.sh: line 3:    77 Killed                  python -m pytest\n")
    starved, killed = ask("explain", "a.log", "b.log")["crashes"]
    assert (starved["signature"], killed["signature"]) == (
        "killed: out of memory",
        "killed: SIGKILL",
    )
    assert starved["aliases"] == [killed["group"]] == [group_id("killed: SIGKILL")]


def test_the_old_id_and_signature_find_the_new_group():
    store_by_older_rules(True)
    with open_store() as store:
        subject = store.subject(KILLED.group)
    assert (subject.id, subject.experiments) == (STARVED.group, {"note": {"a": 1}})
    for key in (KILLED.group, KILLED.signature):
        table = f"[[tool.crashsite.known]]\nsignature = '{key}'\nissue = 'https://x.test/1'\n"
        Path("pyproject.toml").write_text(table)
        assert [group["known_issue"] for group in ask("groups")["groups"]] == ["https://x.test/1"]


def test_a_mixed_group_is_split_and_the_plain_kill_keeps_the_id():
    store_by_older_rules(True, False)
    with open_store() as store:
        assert {group.id for group in store.overview().groups} == {KILLED.group, STARVED.group}
        subject = store.subject(KILLED.group)
    assert (subject.id, subject.experiments) == (KILLED.group, {"note": {"a": 1}})
