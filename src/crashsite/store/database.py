"""Open the SQLite file of a store, bring it to the current version, and report damage."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from crashsite.errors import UserError
from crashsite.home import FOLDER, home
from crashsite.store.migrations import MIGRATIONS

_APPLICATION = int.from_bytes(b"CRSH")
_SMALL = 8 << 20
"""A store up to this size is checked for damage whenever it is opened."""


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
            version = _check(db, path, check)
            with closing(_migrated(db, version, create)) as current:
                current.execute("PRAGMA foreign_keys = ON")
                current.execute("PRAGMA synchronous = NORMAL")
                yield current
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


def _check(db: sqlite3.Connection, path: str, thorough: bool) -> int:
    """The store's version, which is 0 for an empty file. Refuses what must not be written to."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != _APPLICATION and (application or version or tables):
        raise UserError(f"{path} is a database, but not a crashsite store")
    if version > len(MIGRATIONS):
        raise UserError(
            f"the store {path} has version {version}, and this crashsite reads version "
            f"{len(MIGRATIONS)}. Use a newer crashsite, or choose another store with --store."
        )
    if version and (thorough or os.path.getsize(path) <= _SMALL):
        (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise _damaged(path, verdict.splitlines()[-1])
    return int(version)


def _migrated(db: sqlite3.Connection, version: int, must_write: bool) -> sqlite3.Connection:
    """Apply the missing steps, all or none. A read-only store is migrated in a temporary copy."""
    if version == len(MIGRATIONS):
        return db
    if not version:
        # Of several that make the store at once, SQLite lets one switch, and the rest not wait.
        with suppress(sqlite3.OperationalError):
            db.execute("PRAGMA journal_mode = WAL")
    try:
        with transaction(db):
            # Another process may have migrated it while this one waited for the lock.
            (done,) = db.execute("PRAGMA user_version").fetchone()
            db.execute(f"PRAGMA application_id = {_APPLICATION}")
            for number, step in enumerate(MIGRATIONS[done:], done + 1):
                for statement in step.split(";\n"):
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {number}")
    except sqlite3.OperationalError as error:
        if must_write or not error.sqlite_errorname.startswith("SQLITE_READONLY"):
            raise
        db.backup(copy := sqlite3.connect("", isolation_level=None))
        _migrated(copy, version, True).execute("PRAGMA query_only = ON")
        return copy
    return db


@contextmanager
def transaction(db: sqlite3.Connection, mode: str = "IMMEDIATE") -> Iterator[None]:
    if db.in_transaction:
        yield
        return
    db.execute(f"BEGIN {mode}")
    with db:
        yield
