"""The one door through which all of a process's API calls pass."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

IN_FLIGHT = 16
_WORTH_TELLING = 5


class Stopped(Exception):
    """The sweep is over."""


class Gate:
    def __init__(self, per_minute: int | None) -> None:
        self._changed = threading.Condition()
        self._limit, self._inside = IN_FLIGHT, 0
        self._closed_until = 0.0
        self._recent: deque[float] = deque(maxlen=per_minute or 0)
        self._stopped = threading.Event()
        self.remaining: int | None = None
        """What the service last said is left of the quota."""

    @contextmanager
    def call(self) -> Iterator[None]:
        with self._changed:
            while True:
                if self._stopped.is_set():
                    raise Stopped
                opens = self._closed_until
                if self._recent and len(self._recent) == self._recent.maxlen:
                    opens = max(opens, self._recent[0] + 60)
                wait = opens - time.monotonic()
                if wait <= 0 and self._inside < self._limit:
                    break
                self._changed.wait(wait if wait > 0 else 1)
            self._inside += 1
            self._recent.append(time.monotonic())
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify()

    def pause(self, seconds: float, *, narrow: bool = False) -> None:
        """Let no call through for a while; with `narrow`, only half as many at once after it."""
        with self._changed:
            now = time.monotonic()
            if now >= self._closed_until:
                self._limit = max(1, self._limit // 2) if narrow else self._limit
                if seconds >= _WORTH_TELLING:
                    print(
                        f"\ncrashsite: waiting out the rate limit for {seconds:.0f} s."
                        " Ctrl-C keeps what has been read.",
                        file=sys.stderr,
                    )
            self._closed_until = max(self._closed_until, now + seconds)

    def sleep(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise Stopped

    def stop(self) -> None:
        self._stopped.set()
        with self._changed:
            self._changed.notify_all()
