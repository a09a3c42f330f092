"""Keep coverage.py's data through a crash: save it between tests, on a time budget."""

from __future__ import annotations

import os
import shutil
import sys
from contextlib import suppress
from glob import escape, glob
from time import perf_counter
from typing import Any

from . import link
from .position import Marker

_ALLOWANCE = 0.3
"""Seconds that saving may take in any run..."""
_SHARE = 0.03
"""...and the share of the run's time that it may take beyond that."""


def _measuring() -> Any:
    coverage = getattr(sys.modules.get("coverage"), "Coverage", None)
    return coverage.current() if hasattr(coverage, "current") else None  # type: ignore[union-attr]


class SavedCoverage:
    def __init__(self, session: int, marker: Marker) -> None:
        self._prefix = link.session_file(session, "coverage-")
        self._path = f"{self._prefix}{os.getpid()}.data"
        self._marker = marker
        self._clock = [perf_counter]  # Out of the reach of tools that freeze time.
        self._start = perf_counter()
        self._spent = 0.0
        self._unsaved = 0

    def save(self, *, force: bool = False) -> None:
        coverage = _measuring()
        if coverage is None:
            return
        self._unsaved += 1
        now = self._clock[0]()
        if force or self._spent < _ALLOWANCE + _SHARE * (now - self._start):
            with suppress(Exception):
                # `get_data` would also walk the source tree, and warn while nothing is measured.
                if coverage._collector.flush_data():
                    shutil.copyfile(coverage._data.data_filename(), self._path + ".new")
                    os.replace(self._path + ".new", self._path)
                self._unsaved = 0
            self._spent += self._clock[0]() - now
        self._marker.count_unsaved(self._unsaved)

    def merge(self) -> None:
        """Add what the session's other processes saved to the data of this one."""
        coverage = _measuring()
        if coverage is None:
            return
        for path in set(glob(escape(self._prefix) + "*.data")) - {self._path}:
            try:
                saved = sys.modules["coverage"].CoverageData(path)
                saved.read()
                coverage._data.update(saved)
            except Exception as error:
                link.ask("note", text=f"Coverage from before a crash was lost: {error}")
