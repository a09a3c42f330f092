"""Files, pipes and archives as streams of UTF-8."""

import codecs
import importlib
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO

from crashsite.errors import UserError

Source = bytes | str | os.PathLike[str] | IO[bytes]
"""A log's content, its path, or an open binary stream."""

CHUNK = 1 << 20
MAX_LINE = 256 << 20
MAX_EXPANSION = 500
"""Bytes out for each byte of an archive. Logs reach about 50, and deflate cannot pass 1,032."""
FREE_EXPANSION = 64 << 20
MAX_NESTING = 3
MAX_DOCUMENT = 64 << 20
"""Of what has to be held whole: a JSON file, an environment, a zip file that cannot seek."""

_PACKERS = {b"\x1f\x8b": "isal.igzip", b"BZh91AY": "bz2", b"\xfd7zXZ\0": "lzma"}
_CONTROLS = re.compile(rb"[\x00-\x06\x0e-\x1a\x1c-\x1f]+")


class _Peeked(io.RawIOBase):
    """A stream with the bytes that were taken from it put back."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest, self.count = io.BytesIO(head), rest, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)


class Unpacker:
    """Opens one source. `notes` tells of what had to be left out."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._packed: _Peeked | int | None = None
        self._unpacked = 0

    def texts(self, source: Source, name: str) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Each text in `source` as its name and chunks, to be used up before the next is taken."""
        with _named_errors(name):
            if isinstance(source, str | os.PathLike):
                with open(source, "rb") as file:
                    yield from self._open(file, name, 0)
            else:
                stream = io.BytesIO(source) if isinstance(source, bytes) else source
                yield from self._open(stream, name, 0)

    def _open(
        self, file: IO[bytes], name: str, depth: int
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        if depth > MAX_NESTING:
            raise UserError(f"{name}: archives are nested more than {MAX_NESTING} deep")
        head = self._read(file, 8192, name)
        whole = _Peeked(head, file)
        if packer := next((p for magic, p in _PACKERS.items() if head.startswith(magic)), None):
            self._packed = self._packed or whole
            with importlib.import_module(packer).open(io.BufferedReader(whole), "rb") as inner:
                yield from self._open(inner, name, depth + 1)
        elif head.startswith((b"PK\3\4", b"PK\5\6")):
            import zipfile

            if depth or not file.seekable():
                file = io.BytesIO(joined(chain([head], self._chunks(file, name)), name))
            self._packed = self._packed or file.seek(0, os.SEEK_END)
            with zipfile.ZipFile(file) as archive:
                for entry in (entry for entry in archive.infolist() if entry.file_size):
                    with archive.open(entry) as inner:
                        yield from self._open(inner, _inner(name, entry.filename), depth + 1)
        elif head[257:262] == b"ustar" and b"\0" in head[:257]:
            import tarfile

            with tarfile.open(fileobj=io.BufferedReader(whole), mode="r|") as tar:
                for member in tar:
                    if member.isfile() and (content := tar.extractfile(member)):
                        yield from self._open(content, _inner(name, member.name), depth + 1)
        else:
            yield from self._text(head, file, name, depth)

    def _text(
        self, head: bytes, file: IO[bytes], name: str, depth: int
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        chunks: Iterator[bytes] = chain([head], self._chunks(file, name))
        if not (encoding := json.detect_encoding(head)).startswith("utf-8"):
            chunks = map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))
            head = head.decode(encoding, "replace").encode()
        stray = len(_CONTROLS.findall(head))
        if stray <= max(2, len(head) // 64) and (not stray or head.strip(b"\0")):
            yield name, _short_lined(chunks, name)
        elif depth and isinstance(self._packed, int):
            self.notes.append(f"{name} is not text, and was left out.")
        else:
            raise UserError(f"{name}: this is a binary file, not text")

    def _read(self, file: IO[bytes], size: int, name: str) -> bytes:
        if self._packed is None:
            return file.read(size)
        # Small steps, so that what comes before the cut in a broken download is not lost.
        parts = []
        try:
            while size > 0 and (part := getattr(file, "read1", file.read)(size)):
                parts.append(part)
                size -= len(part)
        except EOFError:
            if (note := f"{name} is cut short, so its end was not read.") not in self.notes:
                self.notes.append(note)
        return b"".join(parts)

    def _chunks(self, file: IO[bytes], name: str) -> Iterator[bytes]:
        while True:
            with _named_errors(name):
                chunk = self._read(file, CHUNK, name)
            if not chunk:
                return
            self._unpacked += len(chunk)
            if self._packed is not None and self._unpacked > FREE_EXPANSION:
                packed = self._packed if isinstance(self._packed, int) else self._packed.count
                if self._unpacked > MAX_EXPANSION * packed:
                    raise UserError(f"{name}: it expands more than {MAX_EXPANSION}-fold")
            yield chunk


@contextmanager
def _named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each archive module has exceptions of its own.
        why = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise UserError(f"{name}: {why}") from None


def _short_lined(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    unbroken = 0
    for chunk in chunks:
        unbroken = 0 if b"\n" in chunk or b"\r" in chunk else unbroken + len(chunk)
        if unbroken > MAX_LINE:
            raise UserError(f"{name}: a line is longer than {MAX_LINE >> 20} MB")
        yield chunk


def _inner(archive: str, member: str) -> str:
    """A member's name comes from the archive, and may be shown in an error."""
    return f"{archive}:" + re.sub(r"[^\w ./()+,=@-]", "?", member)


def joined(chunks: Iterator[bytes], name: str) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MAX_DOCUMENT:
            raise UserError(f"{name}: more than {MAX_DOCUMENT >> 20} MB would have to be held")
    return bytes(data)
