"""Tell the user of files that a plugin deleted or cut short after a crash, and keep copies."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator

_WHAT = {
    "undeleted": "{actor} deleted {files} without knowing the whole run; crashsite put {it} back.",
    "restored": (
        "{actor} replaced {files} by less without knowing the whole run; crashsite put {it} "
        "back. What it wrote instead is in {folder}."
    ),
    "replaced": "{actor} wrote over {files} after the crash. What was there before is in {folder}.",
}


def keep_files(losses: Iterable[tuple[str, str, str, str | None]], out: str) -> Iterator[str]:
    """Move the versions that are not in place to the output folder, and yield the notes.

    Each loss is the plugin, the file, what was done about it, and that other version.
    """
    folder, grouped = "", dict[tuple[str, str], list[str]]()
    for actor, path, what, other in losses:
        grouped.setdefault((actor, what), []).append(_shown(path))
        if other:
            folder = folder or tempfile.mkdtemp(prefix="files-", dir=out)
            inside = os.path.splitdrive(_shown(path))[1].lstrip("/\\")
            os.makedirs(os.path.dirname(os.path.join(folder, inside)), exist_ok=True)
            shutil.copy2(other, os.path.join(folder, inside), follow_symlinks=False)
    for (actor, what), (first, *more) in grouped.items():
        files = f"{first} and {len(more)} more" if more else first
        fields = {"files": files, "it": "them" if more else "it", "folder": _shown(folder)}
        text = _WHAT[what].format(actor=actor, **fields)
        yield text.replace("the fixture", "The fixture", 1) if actor.startswith("the ") else text


def _shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
