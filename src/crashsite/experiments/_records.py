"""What the searches read from the store, and leave in it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from crashsite.config import load_knowledge
from crashsite.errors import UserError
from crashsite.experiments._bench import Options
from crashsite.experiments._target import Target
from crashsite.model import Subject
from crashsite.redact import Redactor
from crashsite.store import Store, default_path, open_store


@contextmanager
def existing_store(options: Options) -> Iterator[Store | None]:
    if options.store or os.path.exists(default_path()):
        with open_store(options.store, load_knowledge()) as store:
            yield store
    else:
        yield None


def choose_target(options: Options) -> tuple[Target, Subject | None]:
    what = (options.match or "group").strip().lower()
    if what in ("group", "family", "crash", "failure"):
        return Target(what), None
    if not re.fullmatch(r"(?:f-)?[0-9a-f]+", what):
        raise UserError(f"--match takes an id, `family`, `crash` or `failure`, not {what!r}")
    with existing_store(options) as store:
        if store:
            try:
                subject = store.subject(what)
            except UserError:
                if len(what) != 10:
                    raise
            else:
                ids = [group.id for group in subject.groups]
                others = [store.subject(each).crash for each in ids[1:5]]
                target = Target("group", ids, [subject.crash, *others], rebuilt=True)
                target.expect(subject)
                return target, subject
    if len(what) != 10 or what.startswith("f-"):
        raise UserError(f"there is no store here that could hold {what!r}; name one with --store")
    return Target(ids=[what]), None  # As `explain` or `run --no-store` printed it.


def recall_needs(options: Options, target: Target) -> None:
    """For a crash that a search has just met, what an earlier `repro` found."""
    with suppress(UserError), existing_store(options) as store:
        if store:
            target.learn_needs(store.subject(target.examples[0].group))


def save(options: Options, group: str | None, kind: str, result: object) -> None:
    """For `show`, `report` and `verify`. The result is no less true if it cannot be kept."""
    with suppress(UserError), existing_store(options) as store:
        if store and group:
            store.save_experiment(group, kind, Redactor().record(result))
