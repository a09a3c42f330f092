"""Where parallel work runs: on threads here, or on a Dask cluster."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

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
    try:
        from distributed import Client
    except ImportError:
        raise UserError("--scheduler needs Dask: pip install 'crashsite[dask]'") from None
    try:
        client = Client(scheduler, timeout=_PATIENCE, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"no Dask scheduler answers at {scheduler}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_PATIENCE)
        except TimeoutError:
            raise UserError(f"the Dask scheduler at {scheduler} has no workers") from None
        # Equal calls are separate pieces of work: a repeated run must really be repeated.
        yield client.get_executor(pure=False)
