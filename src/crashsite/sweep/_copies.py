"""Count each job once, however many files tell of it.

Every text is first stored as a job, with a `Text` record beside it. After each sweep the jobs that
repeat another are removed. Their records stay and name the job that was kept, so that they can be
read again if that job is ever replaced. Logs that came from a service are always kept.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct

from crashsite.store import Store
from crashsite.sweep._fingerprint import Fingerprint

_PREFIX = "text:"
_ADDED = re.compile(
    r"(?i)(?:\.(?:gz|bz2|xz|zstd?|lz4|lzma|zip|tar|t[gbx]z2?|tzst|bak|orig)|~)+$"
    r"|[ _.-]+(?:copy|backup)(?: ?\(?\d+\)?)?(?=\.|$)"
)
"""What packing or copying adds to a name."""
_FULLEST_FIRST = ("findings", "log", "junit", "summary")
_LOG_FIRST = ("log", "junit", "findings", "summary")


class Text(Struct, kw_only=True, omit_defaults=True):
    key: str
    """Of its job."""
    fingerprint: Fingerprint
    file: str | None = None
    """The key of the file or archive that holds it; None for a service's log."""
    modified: int = 0
    tests: list[str] = []
    """For each crash, the test's function or else the group."""
    groups: list[list[str]] = []
    """For each crash, the ids that its group may have."""
    run: str | None = None
    """The same for all that one `crashsite run` wrote about its crashes."""
    original: tuple[str, str] | None = None
    """The key and digest of the text that is counted in its place."""


Pairs = Iterator[tuple[Text, Text]]
"""Each is a text that repeats another, and that other."""


def was_counted(store: Store, key: str) -> bool:
    """Whether this job has a record, and was not removed as a copy."""
    data = store.stamps([_PREFIX + key]).get(_PREFIX + key)
    return bool(data and not msgspec.json.decode(data, type=Text).original)


def remember(store: Store, text: Text) -> None:
    store.finish(_PREFIX + text.key, msgspec.json.encode(text).decode())


def remove_copies(store: Store) -> list[str]:
    """Remove each job that repeats another, and return their keys."""
    removed: list[str] = []
    if not store.stamps_below(f"{_PREFIX}file:"):
        return removed
    with store.transaction():
        texts = _texts(store)
        stored = store.stamps([text.key for text in texts])
        texts = [text for text in texts if text.key in stored and not text.original]
        texts.sort(key=_precedence)
        for find in (_equal_texts, _other_forms):
            for copy, original in find(texts):
                copy.original = original.key, original.fingerprint.digest
                remember(store, copy)
                store.forget(copy.key)
                removed.append(copy.key)
            texts = [text for text in texts if not text.original]
        for report in _known_reports(store, texts):
            store.forget(report.key)
            removed.append(report.key)
    return removed


def reopen_orphans(store: Store) -> bool:
    """Have each copy read again whose original has changed or gone. Returns whether any is."""
    with store.transaction():
        texts = {text.key: text for text in _texts(store)}
        copies = [(text, *text.original) for text in texts.values() if text.original]
        stored = store.stamps([key for _, key, _ in copies])
        orphans = [
            copy
            for copy, key, digest in copies
            if texts[key].fingerprint.digest != digest or not (key in stored or texts[key].original)
        ]
        for orphan in orphans:
            orphan.original = None
            remember(store, orphan)
            store.finish(f"{orphan.file}/done", "")
    return bool(orphans)


def _texts(store: Store) -> list[Text]:
    return [msgspec.json.decode(data, type=Text) for data in store.stamps_below(_PREFIX)]


def _precedence(text: Text) -> tuple[object, ...]:
    """A service's job is kept first, then a file that is still there, then the older."""
    gone = text.file is not None and not os.path.lexists(text.file.removeprefix("file:"))
    return text.file is not None, gone, text.modified, len(text.key), text.key


def _place(text: Text) -> tuple[str, str]:
    """Its folder and name, as they were before any packing or copying."""
    parts = [_ADDED.sub("", part) for part in re.split(r"[\\/:]+", text.key) if part != "."]
    *folders, name = parts
    # logs.zip often holds a folder named logs.
    once = (part for part, above in zip(folders, ["", *folders], strict=False) if part != above)
    return "/".join(once), name


def _equal_texts(texts: Iterable[Text]) -> Pairs:
    """Short logs of two jobs can be equal, so those are copies only if their names say so too.

    That is where they have the same name in one folder, or in folders that share a unique text.
    """
    first: dict[tuple[str, ...], Text] = {}
    source: dict[str, str] = {}
    for text in sorted(texts, key=lambda text: not text.fingerprint.unique):
        folder, name = _place(text)
        where = () if text.fingerprint.unique else (source.get(folder, folder), name)
        original = first.setdefault((text.fingerprint.digest, *where), text)
        if original is not text and text.file:
            if original.file and text.fingerprint.unique:
                source.setdefault(folder, _place(original)[0])
            yield text, original


def _other_forms(texts: Iterable[Text]) -> Pairs:
    """A job's log, JUnit file and crashes.json, where a name or process ids tie them together."""
    tied: dict[tuple[str, ...], list[Text]] = defaultdict(list)
    beside: dict[tuple[str, ...], list[Text]] = defaultdict(list)
    for text in texts:
        folder, name = _place(text)
        if text.run:
            tied[text.run,].append(text)
        if text.file and text.fingerprint.form != "draft":
            tied[folder, os.path.splitext(name)[0], *text.tests].append(text)
        # The terminal's text is often saved beside a log under a name of its own.
        plain = text.fingerprint.form in ("log", "summary") and not text.fingerprint.sources
        if plain and text.file and text.tests:
            beside[folder, *text.tests].append(text)
    for together in (*tied.values(), *beside.values()):
        forms: dict[str, list[Text]] = defaultdict(list)
        for text in together:
            forms[text.fingerprint.form].append(text)
        # Without a crash, only a log says which tests ran.
        order = _FULLEST_FIRST if together[0].tests else _LOG_FIRST
        kept: list[Text] = []
        # Each job has at most one text of each form.
        for form in order:
            for number, text in enumerate(forms[form]):
                if number == len(kept):
                    kept.append(text)
                elif text.original:
                    continue
                elif text.file:
                    yield text, kept[number]
                elif kept[number].file and not kept[number].original:
                    yield kept[number], text
                    kept[number] = text


def _known_reports(store: Store, texts: list[Text]) -> Iterator[Text]:
    """Each saved draft or JSON of `explain` whose crashes another job has too."""
    reports = {t.key: t for t in texts if t.fingerprint.form == "draft" or t.fingerprint.sources}
    for report in reversed(reports.values()):
        sources = tuple(report.fingerprint.sources)
        others = (
            [each.job.key for each in store.occurrences(*ids) if each.job.key != report.key]
            for ids in report.groups
        )
        if all(any(not sources or key.endswith(sources) for key in keys) for keys in others):
            yield report
