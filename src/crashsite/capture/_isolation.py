"""Run native readers in a fork: they parse a damaged process, and may die or hang of it."""

import os
import pickle
import signal
import warnings
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_PATIENCE = 30


def isolated(job: Callable[[], T]) -> Callable[[], T | None]:
    """Start `job`. The returned function waits for its result, which is None if it failed."""
    results, sender = os.pipe()
    with warnings.catch_warnings(action="ignore"):
        pid = os.fork()
    if pid == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_PATIENCE)
            with open(sender, "wb") as pipe:
                pickle.dump(job(), pipe)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(sender)

    def result() -> T | None:
        with open(results, "rb") as pipe:
            data = pipe.read()
        return pickle.loads(data) if os.waitpid(pid, 0)[1] == 0 else None

    return result
