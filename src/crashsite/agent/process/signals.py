"""The signals that are meant for pytest, and reach its keeper."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator

RELAYED = {
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
    if hasattr(signal, name)
}
_SI_KERNEL = 0x80


class Held:
    """Keeps them from acting, until they are taken."""

    def __init__(self) -> None:
        self._caught: list[int] = []
        if sys.platform == "win32":
            for number in RELAYED:
                signal.signal(number, lambda number, _: self._caught.append(number))
        else:
            self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)

    def take(self) -> Iterator[tuple[int, bool]]:
        """Each that has come, and whether it is known to be a terminal's, which all get."""
        if sys.platform == "win32":
            while self._caught:
                yield self._caught.pop(0), True
            return
        for number in signal.sigpending() & RELAYED:
            if sys.platform == "linux":
                yield int(number), signal.sigwaitinfo([number]).si_code == _SI_KERNEL
            else:
                yield int(signal.sigwait([number])), False

    def release(self) -> None:
        """In a fork."""
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


def unblock() -> None:
    """In a spawned successor, which inherits its keeper's mask."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED)
