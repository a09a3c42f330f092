"""Choose the frames to show, and format each as a line."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby

from crashsite.diagnose import Knowledge, blame, is_helper, is_interpreter, is_system
from crashsite.model import NativeFrame, PythonFrame
from crashsite.redact import Redactor

FRAMES = 5


def relevant_frames(stack: Sequence[NativeFrame], knowledge: Knowledge) -> list[NativeFrame]:
    """From the innermost frame that is not the system's to the last of the culprit's library."""
    frames = [frame for frame in stack if not is_system(frame, knowledge)]
    blamed = blame(stack, knowledge)
    culprit = blamed.culprit
    if culprit is None:
        return frames[:3] if len(set(frames[:FRAMES])) > 1 else frames
    at = frames.index(culprit)
    callers = [frame for frame in frames[at : at + FRAMES] if not is_interpreter(frame, knowledge)]
    if blamed.destructor and blamed.destructor not in callers:
        callers[FRAMES - 1 :] = [blamed.destructor]
    inner = frames[frames.index(blamed.innermost or culprit) : at]
    return inner[:1] + [f for f in inner[1 : FRAMES - 2] if not is_helper(f, knowledge)] + callers


def native_line(frame: NativeFrame) -> str:
    module = frame.module or ("generated code" if frame.generated else "unknown code")
    if frame.function is None:
        return module if frame.offset is None else f"{module}+{frame.offset:#x}"
    name = frame.function if len(frame.function) <= 120 else frame.function[:117] + "..."
    file = re.split(r"[\\/]", frame.file or "")[-1]
    source = f"  {file}:{frame.line}" if file and frame.line else ""
    return f"{name}{'' if frame.trusted else ' (nearest export)'}  {module}{source}"


def python_line(frame: PythonFrame) -> str:
    file = re.sub(r".*[\\/](?:(?:site|dist)-packages|lib/python3[\d.]+t?)[\\/]", "", frame.file)
    with suppress(OSError):
        for folder in _spellings(os.getcwd()):
            file = file.removeprefix(folder)
    return f"{frame.function}  {file}:{frame.line or '?'}"


@cache
def _spellings(folder: str) -> set[str]:
    """As it is, and as it stands in a record that is safe to share."""
    folder = os.path.join(folder, "")
    return {folder, Redactor(homes=True).text(folder)}


def without_repeats(lines: Iterable[str]) -> list[str]:
    runs = ((line, len(list(run))) for line, run in groupby(lines))
    return [line if count == 1 else f"{line}  (repeats)" for line, count in runs]
