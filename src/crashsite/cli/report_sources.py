"""Read what `report` writes from: a log or a run, the store, and saved reports."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from crashsite.cli.inputs import run_file, run_files, source
from crashsite.diagnose import Knowledge, labelled
from crashsite.diagnose.same_bug import Candidate
from crashsite.errors import UserError
from crashsite.model import Findings, Overview, Subject
from crashsite.redact import Redactor
from crashsite.render import by_harm, ranked
from crashsite.store import Store, open_store


def read(path: str, knowledge: Knowledge) -> list[Findings]:
    """A log, a saved draft, - for standard input, or a folder with the findings of some runs."""
    if os.path.isdir(path) and not os.path.exists(last := run_file(path)):
        raise UserError(f"there is no {last}. For a folder of logs, first: crashsite sweep FOLDER")
    runs = [_run(file) or _log(file, knowledge) for file in run_files(path)]
    for run in runs:
        run.crashes = [labelled(crash, knowledge) for crash in run.crashes]
    return runs


def together(runs: list[Findings], group: str | None = None) -> Findings:
    """The crashes of all runs, with the command and notes of the first run that has `group`."""
    chosen = max(runs, key=lambda run: any(group in (None, c.group) for c in run.crashes))
    crashes = list(chosen.crashes)
    for run in runs:
        if run is not chosen:
            crashes += (
                replace(c, environment=c.environment or run.environment) for c in run.crashes
            )
    return replace(chosen, crashes=crashes)


def _run(path: str) -> Findings | None:
    """As `run` wrote it, however large, and with its command."""
    if path.endswith(".json"):
        with suppress(ValueError, OSError, RecursionError):
            found = msgspec.json.decode(Path(path).read_bytes(), type=Findings)
            return found if found.schema == 1 and found.crashes else None
    return None


def _log(path: str, knowledge: Knowledge) -> Findings:
    from crashsite.logs import read_log

    log = read_log(*source(path), knowledge)
    redactor = Redactor()
    crashes, notes = log.crashes(knowledge, redactor), redactor.record(log.notes)
    found = Findings(crashes=crashes, notes=notes, environment=log.environment)
    if log.unread:
        found.unread = [log.name]
    return found


def subjects(store: Store, overview: Overview) -> list[Subject]:
    """Each group, the most harmful first."""
    families = {family.id: [family] for family in overview.families}
    # Each is looked up in an overview of its own, so that none is searched for among all.
    return ranked(
        store.subject(
            group.id,
            Overview(
                coverage=overview.coverage,
                groups=[group],
                families=families.get(group.family or "", []),
            ),
        )
        for group in overview.groups
    )


def stored(subject: Subject) -> Candidate:
    return Candidate(f"crashsite show {subject.id}", subject.crash, subject.environment)


def saved(
    path: str, but: str | None, knowledge: Knowledge, notes: list[str]
) -> Iterator[Candidate]:
    """Each distinct crash in a file, a store, or the files of a folder other than `but`."""
    if not os.path.isdir(path):
        yield from _saved(path, knowledge, notes)
        return
    for file in sorted(filter(Path.is_file, Path(path).rglob("*"))):
        hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if not hidden and not is_same_file(str(file), but):
            try:
                yield from _saved(str(file), knowledge, notes)
            except UserError as error:
                notes.append(f"Not compared: {error}")


def _saved(path: str, knowledge: Knowledge, notes: list[str]) -> list[Candidate]:
    if _is_database(path):
        with open_store(path, knowledge) as store:
            return [*map(stored, subjects(store, store.overview()))]
    found = together(read(path, knowledge))
    why = "was not read to its end" if found.unread else "shows no crash"
    notes += [f"Not compared: {path} {why}."] * (not found.crashes)
    firsts = (group[0] for group in by_harm(found.crashes))
    return [Candidate(path, crash, crash.environment or found.environment) for crash in firsts]


def is_same_file(a: str, b: str | None) -> bool:
    with suppress(OSError):
        return b is not None and os.path.samefile(a, b)
    return False


def _is_database(path: str) -> bool:
    if os.path.isfile(path):  # A pipe can be read only once.
        with suppress(OSError), open(path, "rb") as file:
            return file.read(15) == b"SQLite format 3"
    return False
