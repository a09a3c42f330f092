"""What a session knows besides its reports, and a successor would lose."""

from __future__ import annotations

import atexit
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest
from _pytest.junitxml import xml_key

from . import journal


class SideState:
    def __init__(self, config: pytest.Config, record: journal.Journal) -> None:
        self._config = config
        self._journal = record
        self._xml = config.stash.get(xml_key, None)
        self._temp = getattr(config, "_tmp_path_factory", None)
        self._basetemp: Path | None = None
        self._properties = 0
        self.item: pytest.Item | None = None
        if self._temp is not None:
            self._note_basetemp_when_made(self._temp)

    def _note_basetemp_when_made(self, factory: Any) -> None:
        make = factory.getbasetemp

        def getbasetemp() -> Path:
            path: Path = make()
            if path != self._basetemp:
                self._basetemp = path
                self._journal.add(journal.STATE, "basetemp", str(path))
            return path

        factory.getbasetemp = getbasetemp

    def save(self) -> None:
        if self._xml and len(self._xml.global_properties) != self._properties:
            self._properties = len(self._xml.global_properties)
            self._journal.add(journal.STATE, "properties", self._xml.global_properties)

    def save_for(self, report: pytest.TestReport) -> None:
        if self._xml and self._journal.writing:
            self.save()
            if "record_xml_attribute" in getattr(self.item, "fixturenames", ()):
                attributes = self._xml.node_reporter(report).attrs
                self._journal.add(journal.STATE, "attributes", (report.nodeid, attributes))


def restore(config: pytest.Config, name: str, value: Any) -> None:
    xml = config.stash.get(xml_key, None)
    if name == "basetemp":
        _adopt_basetemp(config, Path(value))
    elif name == "properties" and xml:
        xml.global_properties[:] = value
        # A session fixture runs again in each process, and would repeat its properties.
        xml.add_global_property = _once(xml, value)  # type: ignore[method-assign]
    elif name == "attributes" and xml:
        xml.node_reporter(value[0]).attrs.update(value[1])


def _once(xml: Any, known: list[tuple[str, str]]) -> Any:
    def add_global_property(name: str, value: object) -> None:
        if (name, str(value)) not in known:
            type(xml).add_global_property(xml, name, value)

    return add_global_property


def _adopt_basetemp(config: Any, path: Path) -> None:
    """Making it again would wipe the files of the earlier tests, or leave their folder locked."""
    factory = config._tmp_path_factory
    if factory._basetemp != path and path.is_dir():
        factory._basetemp = path
        if factory._given_basetemp is None:
            atexit.register((path / ".lock").unlink, missing_ok=True)


def backdate(config: pytest.Config, seconds: float) -> None:
    """Make the reporters' clocks start when the session did."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    for reporter in (terminal, config.stash.get(xml_key, None)):
        for name in ("_sessionstarttime", "suite_start_time"):  # Before pytest 8.4.
            if hasattr(reporter, name):
                setattr(reporter, name, getattr(reporter, name) - seconds)
        for name in ("_session_start", "suite_start"):
            instant = getattr(reporter, name, None)
            for clock in ("time", "perf_count") if instant else ():
                object.__setattr__(instant, clock, getattr(instant, clock) - seconds)


def pack_warning(warning: warnings.WarningMessage) -> tuple[Any, ...]:
    category = warning.category
    text = str(warning.message)
    return text, category.__module__, category.__name__, warning.filename, warning.lineno


def load_warning(
    text: str, module: str, name: str, filename: str, lineno: int
) -> warnings.WarningMessage:
    category = getattr(sys.modules.get(module), name, None) or type(name, (Warning,), {})
    message: Warning | str = text
    with suppress(Exception):
        if str(rebuilt := category(text)) == text:
            message = rebuilt
    return warnings.WarningMessage(message, category, filename, lineno)
