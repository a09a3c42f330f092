"""From a source's name to a filled store."""

import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from crashsite.diagnose import Knowledge
from crashsite.errors import UserError
from crashsite.executors import executor
from crashsite.store import Store
from crashsite.sweep._filters import Filters
from crashsite.sweep._recorder import Recorder, Tally
from crashsite.sweep._survey import Settings

if TYPE_CHECKING:
    from crashsite.sweep._service import Service

_SERVICES = ("github", "gitlab")
"""Each is a module here, with a function `connect`."""
_DOWNLOADERS, _READERS = 32, 2


def open_source(name: str, filters: Filters, api_url: str | None = None) -> "Service | str":
    """A service, or the path of a folder or file. Nothing is fetched yet."""
    if filters.since and filters.until and filters.since > filters.until:
        raise UserError("--since is later than --until")
    kind, colon, project = name.partition(":")
    if colon and kind in _SERVICES:
        module = importlib.import_module(f"crashsite.sweep._{kind}")
        service: Service = module.connect(project.strip("/"), api_url)
        return service
    if not os.path.exists(name):
        raise UserError(
            f"{name} is not a folder, an archive, github:OWNER/REPO or gitlab:GROUP/PROJECT"
        )
    if filters.branch or filters.workflows:
        raise UserError("files have no branch or workflow; choose among them with --job")
    return name


def sweep(
    source: "Service | str",
    filters: Filters,
    store: Store,
    knowledge: Knowledge,
    scheduler: str | None = None,
    progress: Callable[[Tally], None] = lambda tally: None,
) -> Tally:
    """Add to `store` each wanted job that it lacks."""
    patterns = {name: pattern for name, (pattern, _) in store.dependencies().items()}
    token = None if isinstance(source, str) else source.api.token
    recorder = Recorder(store, Settings(knowledge, patterns), token, progress)
    with executor(_READERS if isinstance(source, str) else _DOWNLOADERS, scheduler) as pool:
        if isinstance(source, str):
            from crashsite.sweep._folder import FolderSweep

            FolderSweep(source, filters, recorder).sweep(pool)
        else:
            from crashsite.sweep._runs import RunSweep

            RunSweep(source, filters, recorder).sweep(pool)
    recorder.remove_copies()
    return recorder.tally
