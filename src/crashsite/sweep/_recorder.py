"""Redact, diagnose and store what the readers found."""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import lru_cache

import msgspec
from msgspec import Struct

from crashsite.model import Crash, Environment, Reading
from crashsite.redact import Redactor
from crashsite.store import Store, run_key
from crashsite.sweep._survey import Findings, Settings
from crashsite.sweep._traits import traits

NOT_YET = "not read yet"


class Tally(Struct):
    """Of one sweep."""

    runs: int = 0
    runs_done: int = 0
    jobs: int = 0
    """That were not in the store yet, or not complete."""
    read: int = 0
    crashes: int = 0
    api_calls: int = 0


class Recorder:
    def __init__(
        self, store: Store, settings: Settings, token: str | None, progress: Callable[[Tally], None]
    ) -> None:
        self.store, self.settings, self.tally, self._progress = store, settings, Tally(), progress
        self._redactor = Redactor({**os.environ, "SWEEP_TOKEN": token or ""})
        # Without this environment's values: in CI, the commit's id would pass for a key.
        self._job_redactor = Redactor({"TOKEN": token or ""})
        self._environment = lru_cache(64)(self._redacted_environment)
        self.stamp = hashlib.sha256(msgspec.json.encode(settings.patterns)).hexdigest()[:6]
        """A new pattern can be tried only by reading the logs again."""

    def _redacted_environment(self, data: bytes) -> Environment:
        return self._redactor.record(msgspec.json.decode(data, type=Environment))

    def add(self, stamped: Iterable[tuple[Findings, str | None]], *, files: bool = False) -> None:
        self.store.add([self._reading(found, stamp, files) for found, stamp in stamped])
        self.show()

    def show(self) -> None:
        self._progress(self.tally)

    def _reading(self, found: Findings, stamp: str | None, is_file: bool) -> Reading:
        job, log = found.job, found.log
        job = msgspec.structs.replace(self._job_redactor.record(job), key=job.key)
        reading = Reading(job=job, missing=found.missing, stamp=stamp, tests=found.tests)
        if log is None:
            return reading
        if log.environment:
            log.environment = self._environment(msgspec.json.encode(log.environment))
        reading.crashes = log.crashes(self.settings.knowledge, self._redactor)
        reading.environment = log.environment
        if log.evidence and isinstance(log.evidence[0], Crash):
            if is_file and log.name.endswith(".json"):
                reading.replaces = run_key(reading.crashes)
            else:
                reading.abridged = True
        reading.traits, reading.purpose = traits(job, log.environment, is_file=is_file)
        self.tally.read += not found.missing
        self.tally.crashes += len(reading.crashes)
        return reading
