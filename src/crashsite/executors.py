"""Where parallel work runs: on threads here, or on a Dask cluster."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from crashsite.errors import UserError

_PATIENCE = 10
"""Seconds for a scheduler to answer, and for it to have a worker."""


@contextmanager
def executor(workers: int = 1, scheduler: str | None = None) -> Iterator[Executor]:
    """`workers` threads, or the Dask cluster whose scheduler is at `scheduler`.

    Submit module-level functions with picklable arguments. A cluster runs a task again when its
    worker dies, so a task should return its result and leave the recording to the caller.
    Leaving the block cancels what has not started, and does not wait for the rest.
    """
    if scheduler is None:
        pool = ThreadPoolExecutor(workers)
        try:
            yield pool
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return
    with _connected(scheduler) as client:
        from distributed import KilledWorker

        try:
            client.wait_for_workers(1, timeout=_PATIENCE)
        except TimeoutError:
            raise UserError(f"the Dask scheduler at {scheduler} has no workers") from None
        if not all(client.run(find_spec, "crashsite").values()):
            raise UserError(f"crashsite is not installed on every worker of {scheduler}")
        try:
            # Equal calls are separate pieces of work: a repeated run must really be repeated.
            yield client.get_executor(pure=False)
        except (CancelledError, KilledWorker) as error:
            why = type(error).__name__
            raise UserError(f"the Dask cluster at {scheduler} gave up a task ({why})") from None


def _connected(scheduler: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise UserError("--scheduler needs Dask: install `distributed` beside crashsite") from None
    client: Future[Any] = Future()

    def connect() -> None:
        try:
            client.set_result(Client(scheduler, timeout=_PATIENCE, set_as_default=False))
        except Exception as error:
            client.set_exception(error)

    # Dask's own limit does not cover a port that accepts and stays silent, as its dashboard does.
    threading.Thread(target=connect, daemon=True).start()
    try:
        return client.result(_PATIENCE * 1.2)
    except Exception as error:
        why = str(error).partition("\n")[0] or "timed out"
        raise UserError(f"no Dask scheduler answers at {scheduler}: {why}") from None
