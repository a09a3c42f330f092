"""Open the SQLite file of a store, bring it to the current version, and report damage."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from crashsite.errors import UserError
from crashsite.home import FOLDER, home

VERSION = 1
_APPLICATION = int.from_bytes(b"CRSH")
_SMALL = 8 << 20
"""A store up to this size is checked for damage whenever it is opened."""
_SCHEMA = f"""
CREATE TABLE words (id INTEGER PRIMARY KEY, name TEXT, value TEXT, UNIQUE (name, value));
CREATE TABLE setups (id INTEGER PRIMARY KEY, digest BLOB UNIQUE, data BLOB);
CREATE TABLE suites (id INTEGER PRIMARY KEY, digest BLOB UNIQUE, data BLOB);
CREATE TABLE environments (id INTEGER PRIMARY KEY, digest BLOB UNIQUE, data BLOB);
CREATE TABLE tests (id INTEGER PRIMARY KEY, function TEXT, file TEXT, UNIQUE (function, file));
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, setup INT, suite INT, runner INT, name INT, purpose INT, line INT,
    revision INT, created INT, started INT, counted INT, missing TEXT, stamp TEXT,
    key TEXT UNIQUE
);
CREATE INDEX jobs_missing ON jobs (missing) WHERE missing IS NOT NULL;
CREATE TABLE details (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, data BLOB);
CREATE TABLE crashes (
    id INTEGER PRIMARY KEY, job INT REFERENCES jobs ON DELETE CASCADE, grp TEXT, kind TEXT,
    signature TEXT, strength TEXT, python_key TEXT, test TEXT, frames INT, rules TEXT,
    environment INT
);
CREATE INDEX crashes_job ON crashes (job);
CREATE INDEX crashes_group ON crashes (grp);
CREATE TABLE evidence (crash INTEGER PRIMARY KEY REFERENCES crashes ON DELETE CASCADE, data BLOB);
CREATE TABLE finished (key TEXT PRIMARY KEY, stamp TEXT) WITHOUT ROWID;
CREATE TABLE dependencies (name TEXT PRIMARY KEY, pattern TEXT, url TEXT);
CREATE TABLE experiments (id INTEGER PRIMARY KEY, grp TEXT, kind TEXT, time INT, data BLOB);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {VERSION}
"""


def default_path() -> str:
    return os.path.join(FOLDER, "store.db")


@contextmanager
def connect(path: str, *, create: bool, wait: float, check: bool) -> Iterator[sqlite3.Connection]:
    if os.path.isdir(path):
        raise UserError(f"{path} is a folder, not a store")
    if not create and not (os.path.exists(path) and os.path.getsize(path)):
        raise UserError(
            f"there is no store at {path}. Fill one with: crashsite sweep github:OWNER/REPO"
        )
    try:
        if create and path == default_path():
            home()
        elif create:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        address = Path(path).absolute().as_uri()
        # A write-ahead log needs a file beside the store, even to read.
        if not os.access(os.path.dirname(path) or ".", os.W_OK) and not create:
            address += "?mode=ro" if os.path.exists(f"{path}-wal") else "?immutable=1"
        db = sqlite3.connect(address, timeout=wait, isolation_level=None, uri=True)
    except (OSError, sqlite3.Error) as error:
        raise UserError(f"cannot open the store {path}: {error}") from None
    try:
        with closing(db):
            _prepare(db, path, check)
            yield db
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
            raise _damaged(path, str(error)) from None
        raise UserError(f"{path}: {error}. What was recorded before is kept.") from None


def _damaged(path: str, why: str) -> UserError:
    return UserError(
        f"the store {path} is damaged ({why}), and was left as it is. "
        "Move it away, or choose another with --store."
    )


def _prepare(db: sqlite3.Connection, path: str, check: bool) -> None:
    state = (
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    )
    if db.execute(state).fetchone() == (0, 0, 0):
        # Of several that make the store at once, SQLite lets one switch, and the rest not wait.
        with suppress(sqlite3.OperationalError):
            db.execute("PRAGMA journal_mode = WAL")
        with transaction(db):
            if db.execute(state).fetchone() == (0, 0, 0):
                for statement in _SCHEMA.split(";"):
                    db.execute(statement)
    application, version, _ = db.execute(state).fetchone()
    if application != _APPLICATION:
        raise UserError(f"{path} is a database, but not a crashsite store")
    if version != VERSION:
        raise UserError(
            f"the store {path} has version {version}, and this crashsite reads version {VERSION}. "
            "Use a newer crashsite, or choose another store with --store."
        )
    if check or os.path.getsize(path) <= _SMALL:
        (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise _damaged(path, verdict.splitlines()[-1])
    db.execute("PRAGMA foreign_keys = ON")
    db.execute("PRAGMA synchronous = NORMAL")


@contextmanager
def transaction(db: sqlite3.Connection, mode: str = "IMMEDIATE") -> Iterator[None]:
    if db.in_transaction:
        yield
        return
    db.execute(f"BEGIN {mode}")
    with db:
        yield
