"""The output folder."""

import os

from crashsite.errors import UserError
from crashsite.home import home

_NOTHING_YET = b'{"schema":1,"crashes":[],"exit_status":null}'


def prepare_output(out: str | None) -> str:
    """Fail before the run and not after it, and leave no earlier run's crashes to be misread."""
    try:
        folder = os.path.abspath(out or os.path.join(home(), "run"))
        os.makedirs(folder, exist_ok=True)
        write_findings(folder, _NOTHING_YET)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(
            f"cannot write to {out or '.crashsite'}: {reason}. Choose another folder with --out."
        ) from None
    return folder


def write_findings(folder: str, data: bytes) -> None:
    os.makedirs(folder, exist_ok=True)  # A test may have cleaned the tree.
    partial = os.path.join(folder, f"crashes.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data + b"\n")
        os.replace(partial, os.path.join(folder, "crashes.json"))
    finally:
        if os.path.exists(partial):
            os.unlink(partial)
