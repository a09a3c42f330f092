"""Tell GitHub Actions of a run's crashes."""

import os
import re
from collections.abc import Iterator, Sequence

from crashsite.diagnose import Knowledge, is_python_noise
from crashsite.model import Crash, Findings, TestId
from crashsite.redact import Redactor
from crashsite.render.history import by_harm
from crashsite.render.markdown import job_summary
from crashsite.render.terminal import headline
from crashsite.render.text import printable

_KEPT = 10
"""A step keeps this many annotations of each level."""
_LONGEST_LINE, _LONGEST_MESSAGE, _LONGEST_TITLE = 1200, 4000, 250
_SUMMARY_LIMIT, _OUR_SHARE = 1 << 20, 1 << 18
"""A step's summary is dropped whole if it passes the limit, and other programs write to it too."""
_INSTALLED = re.compile(r"(?i)(?:^|/)(?:(?:site|dist)-packages|lib/python3[\d.]+t?)/")
_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def annotations(crashes: Sequence[Crash], workspace: str, knowledge: Knowledge) -> Iterator[str]:
    """Workflow commands, one for each line at which a group crashed. Each group gets one first."""
    redactor, spots = Redactor(homes=True), []
    for group in by_harm(crashes):
        places: dict[tuple[str, int | None] | None, list[Crash]] = {}
        for crash in group:
            places.setdefault(next(_places(crash, workspace, knowledge), None), []).append(crash)
        spots += [(turn, place, same) for turn, (place, same) in enumerate(places.items())]
    spots.sort(key=lambda spot: spot[0])
    for level in ("error", "warning"):
        own = [spot for spot in spots if (spot[2][0].role == "child") == (level == "warning")]
        for at, (_, place, same) in enumerate(own[:_KEPT], 1):
            crash = redactor.record(same[0])
            lines = [crash.cause]
            lines += [f"Known issue: {crash.known_issue}"] * bool(crash.known_issue)
            lines += [f"It happened {len(same):,} times here."] * (len(same) > 1)
            if at == _KEPT < len(own):
                lines.append(f"The job's summary has the crashes at {len(own) - at:,} more places.")
            message = "\n".join(printable(line[:_LONGEST_LINE]) for line in lines + crash.advice)
            title = f"{'Known ' * bool(crash.known_issue)}{headline(crash)}"[:_LONGEST_TITLE]
            file, line = place or (None, None)
            properties = {"file": file and printable(file), "line": line, "title": title}
            named = ",".join(
                f"{k}={str(v).translate(_IN_PROPERTY)}" for k, v in properties.items() if v
            )
            yield f"::{level} {named}::{message[:_LONGEST_MESSAGE].translate(_IN_MESSAGE)}"


def _places(crash: Crash, workspace: str, knowledge: Knowledge) -> Iterator[tuple[str, int | None]]:
    """Files and lines of the repository, the nearest to the crash first."""
    culprit = crash.culprit
    frames = [(culprit.file, culprit.line)] if culprit and culprit.file else []
    frames += [(f.file, f.line) for f in crash.python_stack if not is_python_noise(f, knowledge)]
    frames += [(f.file, f.line) for f in crash.native_stack if f.file]
    frames.append((TestId(crash.test).file, None))
    root = os.path.join(os.path.realpath(workspace), "")
    for file, line in frames:
        if os.path.isfile(file) and (path := os.path.realpath(file)).startswith(root):
            relative = path.removeprefix(root).replace(os.sep, "/")
            if not _INSTALLED.search(relative):
                yield relative, line


def add_summary(path: str, findings: Findings, knowledge: Knowledge) -> None:
    with open(path, "ab") as file:
        room = min(_OUR_SHARE, _SUMMARY_LIMIT - file.tell() - 4)
        if text := job_summary(findings, room, knowledge):
            file.write(f"\n\n{text}\n\n".encode())
