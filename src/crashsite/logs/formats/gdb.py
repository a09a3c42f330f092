"""gdb's stops and backtraces, and those of systemd-coredump, which look alike."""

import re
from itertools import islice

from crashsite.logs._frames import MOST_FRAMES, OVERFLOWN, frame, interrupted
from crashsite.logs._lines import Line, Window
from crashsite.logs._quoted import is_quoted
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._signals import from_signal, signal_named
from crashsite.logs._traceback import FRAME
from crashsite.logs.formats.disassembly import instruction
from crashsite.model import Evidence, NativeFrame, PythonFrame

_STOP = (
    r"(?:Program|Thread (?P<thread>[\d.]+)(?: \".*\")?) (?:received|terminated with) signal "
    r"(?P<signal>SIG\w+), |Process \d+ \(.*\) of user \d+ dumped core\."
)
_PAGER = r"-+Type <\w+> (?:for more|to continue).*?(?:paging|quit)-+[cq]?"
_OVER = r"Starting program: |Fatal Python error|test session starts|exit code|\(gdb\) q"
_NUMBERED = r"#(\d{1,9}) +(?:0x[0-9a-f]+ +(?:in )?)?(.*)"


def read(window: Window, line: Line) -> Sighting | None:
    stop = re.search(_STOP, line.text)
    if not stop and not re.match(r"#0 +(?:0x[0-9a-f]+ in )?\S.* \(", line.text):
        return None
    if is_quoted(window, line, lead := line.text[: stop.start()] if stop else ""):
        return None
    if stop and stop["signal"] and not signal_named(stop["signal"]):
        return None
    evidence = from_signal(signal_named(stop["signal"] or "") if stop else None)
    evidence.fatal = evidence.fatal or "dumped core" in line.text
    sighting = Sighting(Teller.OBSERVER, evidence, line.start, line.end, lead)
    stacks = _session(window, line.end if stop else line.start, sighting, stop and stop["thread"])
    # The stop itself shows frame 0, which tells the crashing thread from the others.
    first = stacks[0][1][:1] if stacks and stop else []
    own = [frames for mine, frames in stacks if mine and frames[:1] == first]
    own = own or [frames for mine, frames in stacks if mine] or [f for _, f in stacks[-1:]]
    evidence.native_stack = interrupted(max(own, key=len, default=[]))
    # A frame whose own variables lie beyond the stack, below many like it.
    beyond = window.find("Cannot access memory at address 0x7f", line.end, line.end + 512)
    callers = evidence.native_stack[1:9]
    if beyond and evidence.signal == "SIGSEGV" and len(callers) == 8 and len(set(callers)) == 1:
        evidence.stated_kind = "stack-overflow"
    if not stop and any(f.function in ("abort", "__GI_abort") for f in evidence.native_stack):
        evidence.signal, evidence.fatal = "SIGABRT", True
    return sighting


def _session(
    window: Window, start: int, sighting: Sighting, thread: str | None
) -> list[tuple[bool, list[NativeFrame]]]:
    """Each stack after a stop, and whether it can be the stopped thread's."""
    stacks: list[tuple[bool, list[str]]] = []
    evidence, listed, stray, last = sighting.evidence, None, 0, ""
    for line in islice(window.after(start), 200_000):
        text = re.sub(_PAGER, "", line.text).strip() if "Type <" in line.text else line.text
        stray += 1
        if numbered := re.match(_NUMBERED, text):
            if numbered[1] == "0" or not stacks:
                stacks.append((listed in (None, thread or "1"), []))
            if len(stacks[-1][1]) < MOST_FRAMES:
                stacks[-1][1].append(numbered[2])
            sighting.end, stray, last = line.end, 0, numbered[2]
            if int(numbered[1]) > OVERFLOWN and evidence.signal == "SIGSEGV":
                evidence.stated_kind = "stack-overflow"
        elif not stacks and re.match(
            r"(?:0x[0-9a-f]+ in )?[^\s\[(][^=]* \(.*\) (?:from|at) ", text
        ):
            stacks.append((True, [re.sub(r"^0x[0-9a-f]+ in ", "", text)]))
        elif stacks and stray <= 2 and text and _wraps(last, text):
            stacks[-1][1][-1] = last = f"{last} {text}"[-4096:] if len(last) < 3000 else last
            sighting.end, stray = line.end, 0
        elif header := re.match(r"Thread ([\d.]+) \(.*:$|\[Current thread is (\d+) ", text):
            listed, thread = header[1], header[2] or thread
        elif text.startswith("Stack trace of thread") and stacks:
            listed = "other"
        elif (python := FRAME.match(text)) and len(evidence.python_stack) < MOST_FRAMES:
            if listed in (None, thread or "1") and stacks:  # py-bt, innermost first
                evidence.python_stack.append(PythonFrame(python[1], int(python[2]), python[3]))
                stray = 0
        elif executing := re.match(r"=> ?0x[0-9a-f]+(?: <.*>)?:\s+(.+)", text):
            evidence.instruction = instruction(executing[1])
        elif re.search(r"exited normally\]", text) or _is_new_signal(text, evidence):
            evidence.fatal, sighting.outlived = False, True
            break
        elif stray > 80 or re.search(_OVER, text) or re.search(_STOP, text):
            break
    return [(mine, [_frame(text) for text in texts]) for mine, texts in stacks]


def _is_new_signal(text: str, evidence: Evidence) -> bool:
    """The JVM and OpenSSL raise signals on purpose, and the user continues past them."""
    stop = re.search(_STOP, text)
    return bool(stop and "received" in text and evidence.signal not in (None, stop["signal"]))


def _wraps(last: str, text: str) -> bool:
    closed = re.search(r"\) (?:from \S.*|at \S+:\d+)$", last)
    unfinished = last.count("(") > last.count(")") or "(" not in last
    return (
        bool(last)
        and not closed
        and (text.startswith(("from ", "at ")) or (unfinished and not last.startswith("<signal")))
    )


def _frame(text: str) -> NativeFrame:
    dumped = re.fullmatch(
        r"(\S+) \(([^\s=]+\.[^\s=]+|[^\s=]+(?= \+))(?: \+ (0x[0-9a-f]+))?\)", text
    )
    if dumped and dumped[1] == "n/a":
        return frame(dumped[2], None, int(dumped[3], 16) if dumped[3] else None)
    if dumped:
        return frame(dumped[2], dumped[1])
    where = re.search(r"\) +(?:from (.+)|at (\S+):(\d{1,9}))$", text)
    module, file, number = where.groups() if where else (None, None, None)
    arguments = re.search(r" \((?:\)|[\w$]+(?:@entry)?=|\.\.\.\)|$)", text)
    return frame(module, text[: arguments.start() if arguments else None], file=file, line=number)
