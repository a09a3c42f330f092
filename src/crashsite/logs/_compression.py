"""Decompress gzip, bzip2, xz and zstd as streams."""

import importlib
import re
import sys
from collections.abc import Generator, Iterator
from typing import Any

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_ANY_WINDOW: dict[str, object] = {"options": {100: 31}}
"""For `zstd --long`: 100 is window_log_max."""
_FORMATS: dict[bytes, tuple[str, str, dict[str, object]]] = {
    rb"\x1f\x8b": ("isal.igzip_lib", "IgzipDecompressor", {"flag": 1}),  # 1 is DECOMP_GZIP.
    rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)": ("bz2", "BZ2Decompressor", {}),
    rb"\xfd7zXZ\x00|\x5d\x00\x00": ("lzma", "LZMADecompressor", {}),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": (_ZSTD, "ZstdDecompressor", _ANY_WINDOW),
}
"""By the bytes that a stream begins with."""
_LONGEST_MAGIC = 10
_STEP = 1 << 18
"""Bytes that are decompressed at once. Damage to a file loses at most this much before it."""


def decompressor(head: bytes) -> Any:
    """A new decompressor for the stream that begins with `head`, or None if it is no such."""
    for magic, (module, name, options) in _FORMATS.items():
        if re.match(magic, head):
            return getattr(importlib.import_module(module), name)(**options)
    return None


def decompressed(chunks: Iterator[bytes]) -> Generator[bytes, None, bytes]:
    """The content of each compressed stream in turn. Raises EOFError if one is cut short.

    It returns the first bytes of whatever follows the last stream; `chunks` has the rest.
    """
    data = b""
    while True:
        while len(data := data.lstrip(b"\0")) < _LONGEST_MAGIC and (more := next(chunks, b"")):
            data += more
        if not (stream := decompressor(data)):
            return data
        while not stream.eof:
            ended = stream.needs_input and not data and not (data := next(chunks, b""))
            part, data = stream.decompress(data, _STEP), b""
            if part:
                yield part
            elif ended and not stream.eof:
                raise EOFError
        data = stream.unused_data or b""
