"""Join the lines that GitLab's runner has split."""

import re
from collections.abc import Iterator

STAMPED = re.compile(rb"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{6}Z [0-9a-f]{2}[OE][+ ]")
_STREAM, _FLAG, _TEXT = slice(28, 31), slice(31, 32), slice(32, None)
_HELD = 20
"""Lines at a chunk's end that wait for the next, which may continue them."""


def rejoined(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """A line flagged `+` goes on where the last line of its stream ended."""
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        if b"O+" in data or b"E+" in data:
            whole, newline, partial = data.rpartition(b"\n")
            data = _joined(whole) + newline + partial
        done = data.rsplit(b"\n", _HELD)[0] if len(data) < 1 << 22 else data
        rest = data[len(done) :]
        yield done
    yield _joined(rest)


def _joined(data: bytes) -> bytes:
    lines: list[list[bytes]] = []
    last: dict[bytes, list[bytes]] = {}
    for line in data.split(b"\n"):
        if line[_FLAG] == b"+" and line[_STREAM] in last and STAMPED.match(line):
            last[line[_STREAM]].append(line[_TEXT])
        else:
            lines.append([line])
            last[line[_STREAM]] = lines[-1]
    return b"\n".join(map(b"".join, lines))
