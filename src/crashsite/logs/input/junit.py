"""Turn JUnit XML into the failure reports that pytest would have printed."""

import re
from collections.abc import Iterable, Iterator
from xml.parsers import expat

from crashsite.logs.input.unpack import InputError
from crashsite.logs.result import Log, Unread

_SECTIONS = {
    "failure": "",
    "error": "",
    "system-out": "--- Captured stdout ---\n",
    "system-err": "--- Captured stderr ---\n",
}


def as_text(name: str, chunks: Iterable[bytes], gap: Log) -> Iterator[bytes]:
    parts: list[str] = []
    message, test, empty = "", "", True

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal message, test, empty
        if tag == "testcase":
            test = _node_id(attributes)
        elif tag in _SECTIONS:
            message, empty = attributes.get("message", ""), True
            phase = re.match(r"failed on (setup|teardown)", message)
            if test:
                parts.append(f"\n___ {f'ERROR at {phase[1]} of ' if phase else ''}{test} ___\n")
                test = ""
            parts.append(f"\n{_SECTIONS[tag]}")
            parser.CharacterDataHandler = text

    def text(data: str) -> None:
        nonlocal empty
        empty = empty and data.isspace()
        parts.append(data)

    def end(tag: str) -> None:
        if tag in _SECTIONS:
            parts.append(f"\n{message}\n" if empty else "\n")
            parser.CharacterDataHandler = None
        elif tag == "testcase" and not test:
            parts.append("=== short test summary info ===\n")

    def refuse(*_: object) -> None:
        raise InputError(name, "JUnit XML that declares entities is not read")

    parser = expat.ParserCreate("utf-8")
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.EntityDeclHandler = refuse
    try:
        for chunk in chunks:
            parser.Parse(chunk)
            yield "".join(parts).encode()
            parts.clear()
        parser.Parse(b"", True)
    except expat.ExpatError as error:
        gap.unread = Unread.CUT_SHORT
        gap.notes.append(f"The XML was read only as far as it is well formed ({error}).")
    yield "".join(parts).encode()


def _node_id(attributes: dict[str, str]) -> str:
    """Rebuild `tests/test_a.py::TestB::test_c`, whose class is written `tests.test_a.TestB`."""
    path = attributes.get("classname", "").split(".")
    classes: list[str] = []
    while len(path) > 1 and path[-1][:1].isupper():
        classes.insert(0, path.pop())
    file = "/".join(path) + ".py" if path[0] else ""
    return " ".join("::".join(filter(None, (file, *classes, attributes.get("name")))).split())
