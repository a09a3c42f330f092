"""Python tracebacks, and the failures that hide one."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from crashsite.logs._lines import Line, Window
from crashsite.model import Evidence, PythonFrame

FRAME = re.compile(r'File "(.*)", line (\d{1,9}), in (\S.*)')
EXCEPTION = re.compile(r"((?:[A-Za-z_][\w<>]*\.)*[A-Z_]\w*|\w+(?:\.\w+)+)(?:: .*|:|)$")
_HEADER = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above", "The above exception was the direct")
_UNHANDLED = re.compile(r"Exception in thread |Process [^:]+(?::\d+)*:$")
_TOP_FRAMES = (
    r"(?:threading\.py:_bootstrap_inner|multiprocessing[\\/]process\.py:_bootstrap"
    r"|multiprocessing[\\/]queues\.py:_feed|multiprocessing[\\/](?:spawn|forkserver)\.py:\w+"
    r"|multiprocessing[\\/]resource_sharer\.py:_serve|<frozen runpy>:_run_module_as_main"
    r"|:<module>)$"
)
"""A traceback that reaches one of these ended its thread or process, or lost its message."""
_BLAND = (
    r"(?:[\w.]+\.)?(?:Empty|Full|EOFError|BrokenPipeError|Connection\w*Error|ConnectError"
    r"|\w*Time[dD]?[oO]ut\w*|timeout|Broken(?:Process|Thread)Pool|BrokenBarrierError|URLError"
    r"|RemoteDisconnected|RemoteProtocolError|ServerDisconnectedError|ClientConnectorError"
    r"|MaxRetryError|IncompleteRead\w*|CalledProcessError|ProcessExitedException)\b"
    r"|.*(?:exited unexpectedly|[Cc]onnection refused|[Tt]imed out|Timeout [>(]|failed to start"
    r"|(?:did not|didn't|never) (?:start|come up|become ready|respond)|initialization failed"
    r"|(?:process|server|worker)\b.{0,30}\b(?:died|exited|terminated))"
)
"""Failures that say only that the other side went silent."""
_WAITED = re.compile(r"\b(?:exitcode|returncode|is_alive|is_set|wait)\b")


class Traceback(NamedTuple):
    frames: list[PythonFrame]
    """Innermost first."""
    exception: str
    unhandled: bool
    """Whether it is seen to have ended a thread or a process."""
    announced: bool
    """Whether `threading` or `multiprocessing` says so itself."""


def tracebacks(lines: Iterable[Line]) -> Iterator[Traceback]:
    """Each traceback in `lines`; of a chain, the last."""
    frames: list[PythonFrame] | None = None
    held: Traceback | None = None
    announced, previous, depth = False, "", 0
    for line in lines:
        text = line.text
        if text.endswith(_HEADER):
            if not previous.startswith(_CHAINED):
                if held:
                    yield held
                announced = bool(_UNHANDLED.search(previous))
            frames, held, depth = [], None, line.indent
        elif frames is not None:
            if frame := FRAME.fullmatch(text):
                frames.append(PythonFrame(frame[1], int(frame[2]), frame[3]))
            elif frames and line.indent <= depth and is_exception(text):
                top = bool(re.search(_TOP_FRAMES, f"{frames[0].file}:{frames[0].function}"))
                held, frames = Traceback(frames[::-1], text, announced or top, announced), None
        previous = text
    if held:
        yield held


def is_exception(text: str) -> bool:
    return bool(EXCEPTION.match(text))


def is_bland(exception: str) -> bool:
    return bool(re.match(_BLAND, exception))


def hidden_by(failure: str, printed: Iterable[Traceback]) -> Evidence | None:
    bland = is_bland(failure)
    if not bland and not re.match(r"AssertionError|assert |Failed\b|KeyError|IndexError", failure):
        return None
    for found in printed:
        # A failed check can follow from a dead thread, but a script's traceback may be the very
        # thing that the test provoked.
        in_helper = found.announced or found.frames[-1].function == "_feed"
        explains = found.unhandled and (bland or in_helper or _WAITED.search(failure))
        if explains and not found.exception.startswith(("KeyboardInterrupt", "SystemExit")):
            if found.exception == failure or (bland and is_bland(found.exception)):
                continue
            return Evidence(
                fatal=False,
                stated_kind="exception",
                message=found.exception,
                python_stack=found.frames,
            )
    return None


def hidden_exception(failure: str, output: str) -> Evidence | None:
    """The exception of another thread or process that a test's failure hides.

    `failure` is the test's own exception, as "Type: text"; `output` is its standard error.
    """
    return hidden_by(failure, tracebacks(Window.of(output).after(0)))
