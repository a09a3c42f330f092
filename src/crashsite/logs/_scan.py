"""Find the few lines of a log that matter, in bounded memory."""

from collections.abc import Iterable, Iterator
from functools import cache

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from crashsite.environment import LOG_MARKERS
from crashsite.logs._lines import Window
from crashsite.logs.formats import FORMATS

MARKERS = tuple(dict.fromkeys([*(m for each in FORMATS.values() for m in each), *LOG_MARKERS]))
BEHIND = 1 << 19
AHEAD = 1 << 20
"""How much of the log a reader is sure to see on each side of a marker."""
_STEP = 1 << 18
_OVERLAP = max(map(len, MARKERS)) - 1


@cache
def _searcher() -> BytesAhoCorasick:
    # Only the leftmost kinds of match use SIMD.
    return BytesAhoCorasick([marker.encode() for marker in MARKERS], MatchKind.LeftmostFirst)


class Scan:
    """Yields each marker's offset while `window` holds what is around it, and at last the end."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = chunks
        self._buffer = bytearray()
        self.window = Window(self._buffer)

    @property
    def end(self) -> int:
        return self.window.base + len(self._buffer)

    def __iter__(self) -> Iterator[int]:
        done = 0
        for chunk in self._chunks:
            self._buffer += chunk
            if self.end - done > AHEAD + _STEP:
                yield from self._search(done, done := self.end - AHEAD)
                if (spent := done - BEHIND - self.window.base) > 0:
                    del self._buffer[:spent]
                    self.window.base += spent
        yield from self._search(done, self.end)

    def _search(self, start: int, end: int) -> Iterator[int]:
        for at in range(start, end, _STEP):
            size, first = min(_STEP, end - at), at - self.window.base
            with memoryview(self._buffer) as view, view[first : first + size + _OVERLAP] as part:
                hits = _searcher().find_matches_as_indexes(part)
            yield from (at + offset for _, offset, _ in hits if offset < size)
