"""Journal a test's warnings and properties as they come, since pytest reports them only later."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import pytest

from .. import compat
from .builtin_state import load_warning, pack_warning
from .journal import Journal

WARNING, PROPERTY = "warning", "property"
"""Each of these records has the test's id next."""
_MOST_WARNINGS = 100


class _Properties(list[Any]):
    journal: Journal
    nodeid: str

    def append(self, entry: Any) -> None:
        super().append(entry)
        self.journal.add(PROPERTY, self.nodeid, entry)


def follow(item: pytest.Item, journal: Journal) -> None:
    """Call this as a test is set up, when pytest has begun to catch its warnings."""
    room = iter(range(_MOST_WARNINGS))

    def note(warning: Any) -> None:
        if next(room, None) is not None:
            with suppress(Exception):
                journal.add(WARNING, str(item.nodeid), *pack_warning(warning))

    compat.on_caught_warning(note)
    if "record_property" in getattr(item, "fixturenames", ()):
        item.user_properties = properties = _Properties(item.user_properties)
        properties.journal, properties.nodeid = journal, str(item.nodeid)


def complete(config: pytest.Config, journal: Journal, closing: list[pytest.TestReport]) -> None:
    """Report what the test that died had warned of, and add its properties to its last reports."""
    nodeid = closing[0].nodeid
    for (kind, *fields), _ in journal.read(0):
        if kind == WARNING and fields[0] == nodeid:
            report_warning(config, *fields)
        elif kind == PROPERTY and fields[0] == nodeid:
            for report in closing:
                report.user_properties += [fields[1]] * (fields[1] not in report.user_properties)


def report_warning(config: pytest.Config, nodeid: str, *packed: Any) -> None:
    fields = {"when": "runtest", "nodeid": nodeid, "location": None}
    config.hook.pytest_warning_recorded.call_historic(
        kwargs={"warning_message": load_warning(*packed), **fields}
    )
