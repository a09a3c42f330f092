"""Find the few lines of a log that may report a crash, in bounded memory."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from math import ceil

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from crashsite.environment import LOG_MARKERS
from crashsite.logs.formats import FOLLOWED_BY, FORMATS
from crashsite.logs.lines import Window

MARKERS = sorted({*(marker for each in FORMATS.values() for marker in each), *LOG_MARKERS})
_BEHIND = 1 << 19
_AHEAD = 1 << 20
"""How much of the log a reader is sure to see on each side of a marker."""
_IN_FLIGHT = 3 << 20
_OVERLAP = 64
"""Enough for a marker and what has to follow it."""
_SLICE = 1 << 18
_GROUP = 32
"""The search is fastest for up to this many markers, and four times slower for one more."""


@cache
def _searchers() -> list[tuple[BytesAhoCorasick, list[str]]]:
    size = ceil(len(MARKERS) / ceil(len(MARKERS) / _GROUP))
    groups = (MARKERS[at : at + size] for at in range(0, len(MARKERS), size))
    # Only the leftmost kinds of match use SIMD.
    leftmost = MatchKind.LeftmostLongest
    return [(BytesAhoCorasick(map(str.encode, group), leftmost), group) for group in groups]


@cache
def _follows(marker: str) -> Callable[[bytes, int], object]:
    return re.compile(FOLLOWED_BY.get(marker, "").encode()).match


def _search(data: bytes, base: int) -> list[int]:
    found = []
    for at in range(0, len(data), _SLICE):
        part = memoryview(data)[at : at + _SLICE + _OVERLAP]
        for searcher, markers in _searchers():
            for index, start, end in searcher.find_matches_as_indexes(part):
                if _follows(markers[index])(data, at + end):
                    found.append(base + at + start)
    return sorted(found)


class Scan:
    """Yields the offsets of markers, each while `window` holds what is around it.

    An offset may come twice. Afterwards `window` holds the log's end.
    """

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = chunks
        self._held: deque[bytes] = deque()
        self._start = self.end = 0
        self.window = Window(b"")

    def __iter__(self) -> Iterator[int]:
        pending: deque[tuple[int, Callable[[], list[int]]]] = deque()
        with ExitStack() as stack:
            pool, tail = None, b""
            for chunk in self._chunks:
                start, self.end = self.end, self.end + len(chunk)
                self._held.append(chunk)
                seam = partial(_search, tail + chunk[:_OVERLAP], start - len(tail))
                tail = (tail + chunk[-_OVERLAP:])[-_OVERLAP:]
                search: Callable[[], list[int]] = partial(_search, chunk, start)
                if start > _AHEAD:  # The search releases the GIL, so reading goes on meanwhile.
                    from concurrent.futures import ThreadPoolExecutor

                    pool = pool or stack.enter_context(ThreadPoolExecutor(2))
                    search = pool.submit(search).result
                pending += (start, seam), (self.end, search)
                while pending[0][0] < self.end - _AHEAD - _IN_FLIGHT:
                    done, search = pending.popleft()
                    if found := search():
                        self._show(found[0] - _BEHIND, found[-1] + _AHEAD)
                        yield from found
                    while self._start + len(self._held[0]) < done - _BEHIND:
                        self._start += len(self._held.popleft())
            self._show(self._start, self.end)
            for _, search in pending:
                yield from search()

    def _show(self, start: int, end: int) -> None:
        """Copy this range into the window. Most of a log has no marker, and is never copied."""
        window, parts, at = self.window, [], self._start
        start, end = max(start, at), min(end, self.end)
        if window.base <= start and end <= window.base + len(window.data):
            return
        for chunk in self._held:
            parts.append(memoryview(chunk)[max(0, start - at) : max(0, end - at)])
            at += len(chunk)
        window.data, window.base = b"".join(parts), start
