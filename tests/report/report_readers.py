"""Read our output as GitHub, Jenkins and a browser do."""

import re
import shutil
from contextlib import contextmanager
from urllib.parse import unquote

from markdown_it import MarkdownIt

_MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def tokens(text):
    for block in _MARKDOWN.parse(text):
        yield from block.children or [block]


def texts(markdown, *types):
    return [token.content for token in tokens(markdown) if token.type in types]


def links(markdown):
    return [token.attrs["href"] for token in tokens(markdown) if token.type == "link_open"]


def commands(log):
    """The level, properties and message of each workflow command."""
    found = []
    for line in re.split(r"\r\n|\r|\n", log):
        assert "##[" not in line
        if re.match(r"\s*::[\w-]+( .*)?::", line):
            head, _, message = line.lstrip()[2:].partition("::")
            level, _, properties = head.partition(" ")
            pairs = (pair.split("=", 1) for pair in properties.split(","))
            found.append((level, {name: unquote(x) for name, x in pairs}, unquote(message)))
    return found


# What the xUnit plugin's junit-10 schema allows: children, required and optional attributes.
_OUTPUT = {"system-out", "system-err"}
_OUTCOMES = {"skipped", "error", "failure"}
_JENKINS = {
    "testsuites": ({"testsuite"}, "", "name time tests failures errors"),
    "testsuite": (
        {"testsuite", "properties", "testcase", *_OUTPUT},
        "name tests failures errors",
        "group time skipped timestamp hostname id package file log url version",
    ),
    "properties": ({"property"}, "", ""),
    "property": (set(), "name value", ""),
    "testcase": (_OUTCOMES | _OUTPUT, "name", "time classname group"),
    **dict.fromkeys(_OUTCOMES, (frozenset(), "", "type message")),
    **dict.fromkeys(_OUTPUT, (frozenset(), "", "")),
}


def check_junit(root):
    assert root.tag in ("testsuites", "testsuite")
    for element in root.iter():
        children, required, optional = _JENKINS[element.tag]
        assert {child.tag for child in element} <= children
        assert {*required.split()} <= {*element.attrib} <= {*required.split(), *optional.split()}
        if children:
            assert not "".join([element.text or "", *(x.tail or "" for x in element)]).strip()
        if element.tag.startswith("testsuite"):
            assert re.fullmatch(r"[\d,]*(\.\d{0,3})?", element.get("time", ""))


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium is missing: run scripts/setup"
    off = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--no-first-run", *(f"--disable-{name}" for name in off)]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=flags)
        yield browser
        browser.close()
