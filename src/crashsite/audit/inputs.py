"""List the binaries in a wheel or a folder, and unpack them one at a time."""

import contextlib
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from crashsite.errors import UserError

MOST_ENTRIES = 200_000
LARGEST_FILE = 2 << 30
LARGEST_TOTAL = 16 << 30
MOST_COMPRESSED = 200
"""Real wheels shrink about fivefold. This applies to those that unpack to over `_SMALL` bytes."""
_SMALL = 64 << 20
_HEAD = 64
_NOT_READ = {
    (b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe", b"\xca\xfe\xba\xbe\0\0\0"): "a macOS binary",
    (b"!<arch>\n",): "a static library",
    (b"\0asm",): "WebAssembly",
}
_BINARY_SUFFIXES = (".so", ".pyd", ".dll", ".exe")
_ARCHIVE_SUFFIXES = (".whl", ".zip", ".egg", ".conda")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


class InputFile(NamedTuple):
    name: str
    path: str | None
    """Valid until the next member is asked for. None if it is not to be read."""
    why_not: str = ""


def members(path: Path) -> Iterator[InputFile]:
    try:
        if path.is_dir():
            yield from _in_folder(path)
        elif path.exists() and not path.is_file():
            raise UserError(f"{path} is not a regular file.")
        elif path.suffix in (".whl", ".zip") or _head(path).startswith(b"PK"):
            yield from _in_wheel(path, "")
        elif member := _classify(path.name, _head(path), path):
            yield member
        else:
            raise UserError(f"{path} is not a wheel, a folder, or an ELF or PE file.")
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD)


def _classify(name: str, head: bytes, path: Path) -> InputFile | None:
    # The offset of a PE's header is small, so text that starts with "MZ" has no zeros there.
    is_pe = head.startswith(b"MZ") and (head.endswith(b"\0\0") or name.endswith(_BINARY_SUFFIXES))
    if is_pe or head.startswith(b"\x7fELF"):
        return InputFile(name, str(path))
    for magics, kind in _NOT_READ.items():
        if head.startswith(magics):
            return InputFile(name, None, kind)
    if name.endswith(_BINARY_SUFFIXES) and name != path.name:
        return InputFile(name, None, "named like a binary, but neither ELF nor PE")
    if name.endswith(_ARCHIVE_SUFFIXES):
        return InputFile(name, None, "an archive inside the input")
    return None


def _in_folder(folder: Path) -> Iterator[InputFile]:
    def refuse(error: OSError) -> None:
        raise error

    paths: list[Path] = []
    seen = set()
    for root, folders, names in os.walk(folder, onerror=refuse):
        paths += (Path(root, name) for name in names)
        for link in sorted(Path(root, name) for name in folders):
            if not link.resolve().is_relative_to(folder.resolve()):
                name = link.relative_to(folder).as_posix()
                yield InputFile(name, None, "a link to another folder")
    for path in sorted(paths, key=lambda path: (path.is_symlink(), path)):
        if not path.is_file() or (real := path.resolve()) in seen:
            continue
        seen.add(real)
        name = path.relative_to(folder).as_posix()
        if path.suffix == ".whl":
            yield from _in_wheel(path, f"{name}/")
        elif member := _classify(name, _head(path), path):
            yield member


def _in_wheel(path: Path, prefix: str, shown: str | None = None) -> Iterator[InputFile]:
    with (
        path.open("rb") as file,
        tempfile.TemporaryDirectory(prefix="crashsite-", ignore_cleanup_errors=True) as scratch,
    ):
        try:
            yield from _unpacked(file, path, prefix, Path(scratch))
        except _ZIP_ERRORS as error:
            raise UserError(f"Cannot unpack {shown or path}: {error}.") from None


def _unpacked(file: IO[bytes], path: Path, prefix: str, scratch: Path) -> Iterator[InputFile]:
    archive = zipfile.ZipFile(file)
    entries = archive.infolist()
    _check_limits(path, entries)
    for number, entry in enumerate(entries):
        if not entry.file_size:
            continue
        # The archive's own names never reach the file system.
        copy = scratch / str(number)
        with archive.open(entry) as source:
            name, head = prefix + entry.filename, source.read(_HEAD)
            # CI services hand out wheels in a zip file.
            is_wheel = not prefix and path.suffix != ".whl" and name.endswith(".whl")
            member = InputFile(name, str(copy)) if is_wheel else _classify(name, head, copy)
            if not member:
                continue
            if member.path:
                with copy.open("wb") as target:
                    target.write(head)
                    shutil.copyfileobj(source, target, 1 << 20)
        if is_wheel:
            yield from _in_wheel(copy, f"{name}/", f"{name!r} in {path}")
        else:
            yield member
        with contextlib.suppress(OSError):  # Windows refuses while the file is still mapped.
            copy.unlink()


def _check_limits(path: Path, entries: list[zipfile.ZipInfo]) -> None:
    if len(entries) > MOST_ENTRIES:
        raise UserError(f"{path} has {len(entries):,} entries; the limit is {MOST_ENTRIES:,}.")
    total = sum(entry.file_size for entry in entries)
    too_large = f"{path} unpacks to {total:,} bytes; the limit is"
    if total > LARGEST_TOTAL:
        raise UserError(f"{too_large} {LARGEST_TOTAL >> 30} GB.")
    for entry in entries:
        if entry.file_size > LARGEST_FILE:
            problem = f"unpacks to {entry.file_size:,} bytes; the limit is {LARGEST_FILE >> 30} GB"
        elif entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            problem = "is compressed with something other than deflate"
        else:
            continue
        raise UserError(f"{entry.filename!r} in {path} {problem}.")
    if total > max(_SMALL, MOST_COMPRESSED * path.stat().st_size):
        raise UserError(f"{too_large} {MOST_COMPRESSED} times its size.")
