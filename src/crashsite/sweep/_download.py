"""The tasks that talk to a service. They may run on another machine, and record nothing."""

import io
import struct
import threading
import zipfile
from collections import Counter
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import IO

from crashsite.errors import UserError
from crashsite.logs import UNREADABLE
from crashsite.model import Job
from crashsite.sweep._http import Unread, calls_made
from crashsite.sweep._service import Listed, Run, Service
from crashsite.sweep._survey import AT_ONCE, EMPTY, Findings, Settings, survey

_IN_MEMORY = 2 << 20
_ARCHIVES = threading.Semaphore(6)
"""Each brings many logs, so these keep the readers busy. More only take turns at the GIL."""
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(7)
_ZIP_ERRORS = (zipfile.BadZipFile, struct.error, RuntimeError, ValueError, OSError)


def list_jobs(service: Service, run: Run) -> tuple[list[Listed] | str, int]:
    """The jobs, or why they could not be listed; and the API calls that it took."""
    try:
        return service.jobs(run), calls_made()
    except Unread as error:
        return ("not found" if error.status == 404 else error.reason), calls_made()


def read_job(service: Service, listed: Listed, settings: Settings) -> tuple[list[Findings], int]:
    with SpooledTemporaryFile(_IN_MEMORY) as file:
        try:
            service.api.fetch(service.log_url(listed.id), file)
            with AT_ONCE:
                found = _read(file, listed.job, settings)
        except Unread as error:
            found = Findings(listed.job, error.reason)
    return [found], calls_made()


def read_archive(
    service: Service, url: str, jobs: list[Listed], settings: Settings
) -> tuple[list[Findings], int]:
    """Those of `jobs` that the archive surely has. It is only a short cut, so it may have none."""
    found = []
    with _ARCHIVES, suppress(Unread, *_ZIP_ERRORS), SpooledTemporaryFile(_IN_MEMORY) as file:
        service.api.fetch(url, file, tries=2)
        with AT_ONCE, zipfile.ZipFile(file) as archive:
            named = [(service.member(entry.filename), entry) for entry in archive.infolist()]
            entries, copies = dict(named), Counter(member for member, _ in named)
            for listed in jobs:
                if copies[listed.member] == 1:
                    with _member(archive, file, entries[listed.member]) as member:
                        found.append(_read(member, listed.job, settings))
    return [each for each in found if not each.missing], calls_made()


def _member(archive: zipfile.ZipFile, file: IO[bytes], entry: zipfile.ZipInfo) -> IO[bytes]:
    """Framed as gzip, a member is inflated by isal, which is 2.5 times as fast as zipfile."""
    if entry.compress_type != zipfile.ZIP_DEFLATED or entry.compress_size > _IN_MEMORY:
        return archive.open(entry)
    file.seek(entry.header_offset)
    file.seek(sum(struct.unpack("<26xHH", file.read(30))), io.SEEK_CUR)
    check = struct.pack("<II", entry.CRC, entry.file_size & 0xFFFFFFFF)
    return io.BytesIO(_GZIP_HEADER + file.read(entry.compress_size) + check)


def _read(file: IO[bytes], job: Job, settings: Settings) -> Findings:
    try:
        first, *others = [*survey(file, job, settings)] or [Findings(job, EMPTY)]
    except UserError:
        return Findings(job, UNREADABLE)
    for other in others:  # The log came packed.
        first.missing = first.missing or other.missing
        if first.log and other.log:
            first.log.evidence += other.log.evidence
    return first
