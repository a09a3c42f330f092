"""Choose how to read each text in a source."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain

import msgspec

from crashsite.diagnose import BUILT_IN, Knowledge
from crashsite.environment import merge, read
from crashsite.errors import UserError
from crashsite.logs._continued import STAMPED, rejoined
from crashsite.logs._json_logs import is_json, json_text
from crashsite.logs._lines import unwrapped
from crashsite.logs._log import NOT_TEXT, Log
from crashsite.logs._source import CHUNK, NotText, Source, Unpacker, joined
from crashsite.logs._text import read_text
from crashsite.model import CUT_SHORT, RECORD_MARK, Environment, Findings

_FINDINGS = (
    rb"\s*(?:(?:```|//|#).*\s*){0,5}"
    rb'(\{)\s*"(?:schema|crashes|notes|command|exit_status|environment)"'
)
"""The start of our own JSON, perhaps pasted in a fence or below a comment."""


def read_log(source: Source, name: str | None = None, knowledge: Knowledge = BUILT_IN) -> Log:
    """All that a log shows; of an archive, all that its files show.

    Raises UserError for what cannot be read. Safe to call from several threads.
    """
    whole = Log(name=_name(source, name))
    for log in read_logs(source, name, knowledge):
        whole.evidence += log.evidence
        whole.unread = whole.unread or log.unread
        whole.environment = merge(whole.environment, log.environment)
        whole.notes += (n if log.name == whole.name else f"{log.name}: {n}" for n in log.notes)
    return whole


def read_logs(
    source: Source,
    name: str | None = None,
    knowledge: Knowledge = BUILT_IN,
    tap: Callable[[Iterator[bytes]], Iterator[bytes]] = iter,
) -> Iterator[Log]:
    """As `read_log`, but each file of an archive on its own. Each text passes through `tap`."""
    unpacker, name = Unpacker(), _name(source, name)
    gaps, texts = unpacker.gaps, 0
    for inner, chunks in unpacker.texts(source, name):
        log = None
        with unpacker.member(inner) if inner != name else nullcontext():
            log = _read(inner, tap(chunks), knowledge)
        if log:
            texts += 1
            for evidence in log.evidence:
                evidence.log = inner
            for gap in [gap for gap in gaps if gap.name == inner]:
                gaps.remove(gap)
                _add_gap(log, gap)
            yield log
    yield from gaps
    if not texts:
        first = f" {gaps[0].name}: {gaps[0].notes[0]}" if gaps else ""
        raise NotText(f"{name}: the archive holds no text that can be read.{first}")


def _add_gap(log: Log, gap: Log) -> None:
    log.unread = log.unread or gap.unread
    log.notes += gap.notes


def read_environment(source: Source, name: str | None = None) -> Environment:
    """The environment in a record, a log or a listing. Raises UserError if there is none."""
    unpacker, name, found = Unpacker(), _name(source, name), None
    for inner, chunks in unpacker.texts(source, name):
        data = b""
        while len(data) <= CHUNK * 3 and (chunk := next(chunks, b"")):
            data += chunk
        # Listings without a heading cannot be told from a run's other output, so in a log, or in
        # what is too long to be anything else, only those with one count.
        if len(data) > CHUNK * 3 or b"test session starts" in data or RECORD_MARK.encode() in data:
            found = merge(found, _read(inner, chain([data], chunks), BUILT_IN).environment)
        else:
            listed = _listed(data) or _listed(b"".join(json_text(iter([data]), inner)))
            found = merge(found, listed)
    # What is missing from a part of a listing would be shown as a difference.
    if gap := next((gap for gap in unpacker.gaps if gap.unread != NOT_TEXT), None):
        raise UserError(f"{gap.name}: it cannot be read to its end ({gap.unread})")
    if found is None:
        raise UserError(
            f"{name}: found no environment in it; give the output of crashsite env or run, "
            "collect_env, pip freeze or conda list, /proc/cpuinfo or a CMakeCache.txt"
        )
    return found


def _listed(data: bytes) -> Environment | None:
    return read([unwrapped(line)[0] for line in data.splitlines()])


def _name(source: Source, name: str | None) -> str:
    return name or (os.fspath(source) if isinstance(source, str | os.PathLike) else "log")


def _read(name: str, chunks: Iterator[bytes], knowledge: Knowledge) -> Log:
    first = next(chunks, b"").removeprefix(b"\xef\xbb\xbf")
    if not first:
        return Log(name=name, notes=["The log is empty."])
    chunks, head = chain([first], chunks), first[:1024]
    if re.match(rb"\s*(?:<\?xml[^>]*>\s*)?(?:<!.*?>\s*)?<testsuites?\b", head, re.DOTALL):
        from crashsite.logs._junit import as_text

        gap = Log(name=name)
        xml = chain([next(chunks).lstrip()], chunks)
        log = read_text(name, as_text(name, xml, gap), knowledge)
        _add_gap(log, gap)
        return log
    if findings := re.match(_FINDINGS, head):
        data = joined(chunks, name)
        if b'"crashes"' in data and b'"schema"' in data:
            return _findings(name, data[findings.start(1) :].rstrip().removesuffix(b"```"))
        chunks = json_text(iter([data]), name)
    elif head.startswith(b"{") and b'"bug_type"' in head:
        from crashsite.logs.formats.macos import from_ips

        if evidence := from_ips(data := joined(chunks, name)):
            return Log(name=name, evidence=[evidence])
        chunks = iter([data])
    elif STAMPED.match(head):
        chunks = rejoined(chunks)
    elif is_json(first):
        chunks = json_text(chunks, name)
    return read_text(name, chunks, knowledge)


def _findings(name: str, data: bytes) -> Log:
    try:
        findings = msgspec.json.decode(data, type=Findings)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name}: this is not a whole crashes.json: {error}") from None
    if findings.schema != 1:
        raise UserError(f"{name}: schema {findings.schema} needs a newer crashsite")
    return Log(
        name=name,
        evidence=[*findings.crashes],
        environment=findings.environment,
        notes=findings.notes,
        unread=CUT_SHORT if findings.unread else None,
    )
