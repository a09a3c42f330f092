"""Tell the frames that matter from the noise."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from crashsite.diagnose._knowledge import Knowledge
from crashsite.model import NativeFrame, PythonFrame

_EVAL_LOOP = re.compile(r"_?PyEval_EvalFrame|_TAIL_CALL_")
_RECURSION = 8
"""A frame that stands this often in a stack belongs to the recursion."""


class Blame(NamedTuple):
    innermost: NativeFrame | None
    """The innermost frame that is not the system's."""
    culprit: NativeFrame | None
    """From there outward, the first frame that is neither CPython's nor a helper.

    The search ends at the bytecode loop: what lies beyond it called Python, not this code.
    """
    cycle: list[NativeFrame]
    """The frames that repeat, one of each."""


@cache
def _any_of(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    return [re.compile(pattern) for pattern in patterns]


def _starts(patterns: tuple[str, ...], text: str | None) -> bool:
    return text is not None and any(pattern.match(text) for pattern in _any_of(patterns))


def _holds(patterns: tuple[str, ...], text: str | None) -> bool:
    return text is not None and any(pattern.search(text) for pattern in _any_of(patterns))


def name_of(frame: NativeFrame) -> str | None:
    return frame.function if frame.trusted else None


def is_system(frame: NativeFrame, knowledge: Knowledge) -> bool:
    return _starts(knowledge.system_modules, frame.module) or _starts(
        knowledge.system_functions, name_of(frame)
    )


def is_interpreter(frame: NativeFrame, knowledge: Knowledge) -> bool:
    return _starts(knowledge.interpreter_modules, frame.module)


def is_helper(frame: NativeFrame, knowledge: Knowledge) -> bool:
    return _holds(knowledge.helper_functions, name_of(frame))


def is_eval_loop(frame: NativeFrame) -> bool:
    return bool(_EVAL_LOOP.match(name_of(frame) or ""))


def is_python_noise(frame: PythonFrame, knowledge: Knowledge) -> bool:
    return _holds(knowledge.python_noise, frame.file)


def owner(stack: Sequence[PythonFrame], knowledge: Knowledge) -> PythonFrame | None:
    """The innermost Python frame that is not the test runner's or the import system's."""
    return next((frame for frame in stack if not is_python_noise(frame, knowledge)), None)


def blame(stack: Sequence[NativeFrame], knowledge: Knowledge) -> Blame:
    # Inlined frames show only with debug information, which must not change the blame.
    frames = [
        frame
        for frame in stack
        if (frame.module or frame.function) and not frame.inlined
        if not is_system(frame, knowledge)
    ]
    culprit = None
    for frame in frames:
        if is_eval_loop(frame):
            break
        if not is_interpreter(frame, knowledge) and not is_helper(frame, knowledge):
            culprit = frame
            break
    cycle = [frame for frame, count in Counter(frames).items() if count >= _RECURSION]
    return Blame(frames[0] if frames else None, culprit, cycle)
