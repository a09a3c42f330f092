"""A store that release 0.1.0 wrote opens whole, and each later step of the tables is safe."""

import json
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from ci_logs import ask, call

from crashsite.errors import UserError
from crashsite.store import open_store
from crashsite.store.migrations import MIGRATIONS

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "store_v1.json").read_text())
STEP = "CREATE TABLE seen (job TEXT);\nINSERT INTO seen SELECT key FROM jobs;\n"


def query(statement):
    with closing(sqlite3.connect("old.db")) as db:
        return db.execute(statement).fetchall()


@pytest.fixture(autouse=True)
def old(here):
    with closing(sqlite3.connect("old.db")) as db:
        db.executescript((HERE / "store_v1.sql").read_text())
    return here / "old.db"


@pytest.fixture
def add_step(monkeypatch):
    def add(*steps):
        monkeypatch.setattr("crashsite.store.database.MIGRATIONS", [*MIGRATIONS, *steps])

    return add


def holds(new, old):
    """Whether `new` has all that `old` has. It may have more keys."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_everything_in_a_released_store_is_found():
    evidence = {
        group: json.loads(data)
        for group, data in query("SELECT grp, data FROM crashes JOIN evidence ON crash = id")
    }
    results = {kind: json.loads(data) for kind, data in query("SELECT kind, data FROM experiments")}
    finished = dict(query("SELECT key, stamp FROM finished"))
    assert len(evidence) == 3 and results.keys() == {"repro", "bisect", "verify"} and finished

    overview = ask("groups", "--store=old.db")
    assert holds(overview["coverage"], RELEASED["coverage"])
    assert len(overview["groups"]) == len(RELEASED["groups"])
    for was in RELEASED["groups"]:
        shown = ask("show", was["id"], "--store=old.db")
        assert ask("show", was["signature"], "--store=old.db") == shown
        (group,) = shown["groups"]
        for key in ("count", "tests", "first_seen", "last_seen", "rate", "last_good", "first_bad"):
            assert holds(group[key], was[key]), key
        if was["regression"]:
            assert holds(group["regression"]["dependencies"], was["regression"]["dependencies"])
        jobs = [[each["job"] for each in side["occurrences"]] for side in (shown, was)]
        assert holds(*jobs)
        assert shown["experiments"] == {kind: results[kind] for kind in was["experiments"]}
        for key in ("native_stack", "python_stack", "test", "signal", "fault_address"):
            assert holds(shown["crash"][key], evidence[was["id"]][key]), key
        assert was["id"] in call("report", was["id"], "--store=old.db")
    with open_store("old.db") as store:
        pattern, url = store.dependencies()["pytorch"]
        assert (pattern, url) == ("pytorch: ([0-9a-f]+)", "https://git.example/pytorch")
        assert store.stamps([*finished]) == finished


@pytest.mark.parametrize("key", ["id", "signature"])
def test_released_ids_and_signatures_label_their_groups(key):
    entry = "[[tool.crashsite.known]]\nsignature = '{}'\nissue = 'https://x.test/{}'\n"
    table = "".join(entry.format(was[key], was["count"]) for was in RELEASED["groups"])
    Path("pyproject.toml").write_text(table)
    for group in ask("groups", "--store=old.db")["groups"]:
        assert group["known_issue"] == f"https://x.test/{group['count']}"


def test_each_step_runs_once_and_in_order_among_several_openers(add_step):
    def coverage(_):
        with open_store("old.db") as store:
            return store.coverage().jobs

    add_step(STEP, "ALTER TABLE seen RENAME TO later;\n")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(coverage, range(4))) == {RELEASED["coverage"]["jobs"]}
    assert query("SELECT count(*) FROM later") == query("SELECT count(*) FROM jobs")
    assert query("PRAGMA user_version") == [(len(MIGRATIONS) + 2,)]


def test_a_failing_step_changes_nothing(add_step, old):
    before = old.read_bytes()
    add_step(STEP, "INSERT INTO jobs SELECT * FROM jobs;\n")
    with pytest.raises(UserError, match="recorded before is kept"), open_store("old.db"):
        pass
    assert old.read_bytes() == before


def test_a_read_only_store_is_read_through_a_migrated_copy(add_step, old, monkeypatch):
    before = old.read_bytes()
    add_step(STEP)
    monkeypatch.setattr(os, "access", lambda *_: False)  # File modes do not stop root.
    with open_store("old.db") as store:
        assert {g.id for g in store.overview().groups} == {g["id"] for g in RELEASED["groups"]}
    assert old.read_bytes() == before
