"""What is kept of each text, so that a copy of it can be told from another job's log."""

import hashlib
import re
from typing import Literal

from isal.isal_zlib import crc32
from msgspec import Struct

from crashsite.logs import Log

Form = Literal["log", "junit", "findings", "summary", "draft"]
"""`findings` is the JSON of `run`. `summary` is the output of `explain`, or the text that `run`
ends with. `draft` is what `report` and the other commands write about known crashes."""

_START, _END = 1 << 16, 1 << 13
"""A draft fits in the first of these."""
_UNIQUE = re.compile(
    rb"\d\d:\d\d:\d\d|0x[0-9a-fA-F]{8}|(?i:pid)\W{1,3}\d|: line \d+: +\d+ |==\d+=="
)
"""A time of day, an address or a process id: what a second execution would print differently."""
_TITLE = re.compile(rb"(?m)^#{1,3} ")
_SEARCH_WORD = re.compile(rb"\bcrashsite[0-9a-f]{10}\b")
_OWN_JSON = re.compile(rb'\s*\{\s*"schema"')
_OWN_TEXT = re.compile(rb"\s*(?:## )?crashsite: ")
_OWN_GROUPS = re.compile(rb"(?:[^\n]*\n){0,3}(?:f-)?[0-9a-f]{10}  +[\d,]+ crash")
"""The text of `groups` or `show`, which begins with a group's id."""
_SOURCE = re.compile(rb'"log": ?"[^"]*?([^"\\/:]+)"')


class Fingerprint(Struct, omit_defaults=True):
    digest: str
    unique: bool = False
    """Whether it is so particular to one execution that an equal text must be a copy."""
    form: Form = "log"
    sources: list[str] = []
    """Of the JSON of `explain`: the names of the files that it was made from."""


class Fingerprinter:
    """Takes a text in chunks. Its line ends and byte-order mark make no difference."""

    def __init__(self) -> None:
        self._start = self._end = b""
        self._size = self._checksum = 0

    def update(self, chunk: bytes) -> None:
        chunk = chunk if self._size else chunk.removeprefix(b"\xef\xbb\xbf")
        chunk = chunk.replace(b"\r", b"") if b"\r" in chunk else chunk
        self._start += chunk[: _START - len(self._start)]
        self._end = (self._end + chunk[-_END:])[-_END:]
        self._size += len(chunk)
        self._checksum = crc32(chunk, self._checksum)

    def result(self, log: Log) -> Fingerprint:
        ends = self._start[:_END] + self._end
        digest = hashlib.sha256(b"%d %d " % (self._size, self._checksum) + ends).hexdigest()[:24]
        detailed = any(each.python_stack or each.native_stack or each.pid for each in log.evidence)
        found = Fingerprint(digest, detailed or bool(_UNIQUE.search(ends)), self._form(log))
        if found.form == "summary":
            names = _SOURCE.findall(self._start + self._end)
            found.sources = sorted({name.decode(errors="replace") for name in names})
        return found

    def _form(self, log: Log) -> Form:
        text, head = self._start, self._start[:1024]
        if b"<testsuite" in head:
            return "junit"
        if b"<title>crashsite</title>" in head:
            return "draft"
        if _OWN_JSON.match(head):
            if not re.search(rb'"crashes": ?\[', head):
                return "draft"
            of_explain = re.search(rb'"command": ?null,\s*"exit_status"', text + self._end)
            return "summary" if of_explain else "findings"
        if _OWN_GROUPS.match(head):
            return "draft"
        # The log of a job that printed a draft begins otherwise, and shows its tests.
        if _TITLE.search(head) and (word := _SEARCH_WORD.search(text)):
            is_job = b"test session starts" in text[: word.start()].partition(b"```")[0]
            return "log" if is_job else "draft"
        return "summary" if log.evidence and _OWN_TEXT.match(head) else "log"
