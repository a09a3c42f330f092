"""lldb's stops and backtraces."""

import re
from itertools import islice

from crashsite.logs._frames import MOST_FRAMES, OVERFLOWN, frame, interrupted
from crashsite.logs._lines import Line, Window
from crashsite.logs._quoted import is_quoted
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._signals import from_signal, signal_named
from crashsite.logs.formats.disassembly import instruction
from crashsite.logs.formats.macos import EXCEPTIONS
from crashsite.model import NativeFrame

_STOP = r"(?:[*-] )?thread #(\d+)[,:] .*stop reason = (?:signal )?(SIG[A-Z]+|EXC_\w+|.*)"
_FRAME = r"(?:[*-] )?frame #(\d{1,9}): (?:0x[0-9a-f]+ ?)?(?:([^`]+)`)?(.*)"


def read(window: Window, line: Line) -> Sighting | None:
    stop = re.match(_STOP, line.text)
    signal = stop and (EXCEPTIONS.get(stop[2]) or signal_named(stop[2]))
    if not stop or not signal or is_quoted(window, line, ""):
        return None
    evidence = from_signal(signal)
    if address := re.search(r"address[=:] ?(0x[0-9a-f]{1,16})\b", line.text):
        evidence.fault_address = int(address[1], 16)
    sighting = Sighting(Teller.OBSERVER, evidence, line.start, line.end)
    stacks: list[list[NativeFrame]] = [[]]
    mine, stray = True, 0
    for later in islice(window.after(line.end), 200_000):
        stray += 1
        if numbered := re.match(_FRAME, later.text):
            if mine and numbered[1] == "0":
                stacks.append([])
            if mine and len(stacks[-1]) < MOST_FRAMES:
                stacks[-1].append(_frame(numbered[2], numbered[3]))
            sighting.end, stray = later.end, 0
            if mine and int(numbered[1]) > OVERFLOWN and signal in ("SIGSEGV", "SIGBUS"):
                evidence.stated_kind = "stack-overflow"
        elif thread := re.match(r"(?:[*-] )?thread #(\d+)", later.text):
            mine = thread[1] == stop[1]
        elif executing := re.match(r"-> +0x[0-9a-f]+(?: <\+\d+>)?: +(.+)", later.text):
            evidence.instruction = evidence.instruction or instruction(executing[1])
        elif re.match(r"Process \d+ (?:exited with status = 0 |resuming)", later.text):
            sighting.outlived = sighting.outlived or _went_on(window, later, stop[2])
            evidence.fatal = not sighting.outlived
            break
        elif stray > 60 or re.search(r"Process \d+ (?:launched|exited)|Fatal Python", later.text):
            break
    evidence.native_stack = interrupted(max(stacks, key=len))
    return sighting


def _went_on(window: Window, resumed: Line, reason: str) -> bool:
    for line in islice(window.after(resumed.start), 200):
        if stop := re.match(_STOP, line.text):
            return stop[2] != reason
        if status := re.search(r"exited with status = (\d+)|Fatal Python", line.text):
            return status[1] == "0"
    return False


def _frame(module: str | None, text: str) -> NativeFrame:
    text = re.sub(r" \[(?:opt|artificial|inlined)\]$", "", text)
    file = number = offset = None
    if source := re.search(r" at (\S+?):(\d{1,9})(?::\d+)?(?: \[\w+\])*$", text):
        file, number, text = source[1], source[2], text[: source.start()]
    if inside := re.search(r" \+ (\d{1,12})$", text):
        offset, text = int(inside[1]), text[: inside.start()]
    symbol = re.split(r" \[inlined\] |\(\w+=", text)[0]
    unnamed = "___lldb_unnamed" in symbol or not symbol
    return frame(module, symbol, None if unnamed else offset, file=file, line=number)
