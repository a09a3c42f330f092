"""The Event Viewer's application errors, and WinDbg's stops and stacks."""

import re
from itertools import islice

from msgspec.structs import replace

from crashsite.logs._frames import frame, interrupted, read_stack
from crashsite.logs._lines import Line, Window
from crashsite.logs._quoted import is_quoted
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._signals import is_windows_fault
from crashsite.logs.formats.disassembly import instruction
from crashsite.model import Evidence, NativeFrame

_STOP = (
    r"\(\w+\.\w+\): .* - code ([0-9a-f]{8}) \((.*chance.*)\)|ExceptionCode: ([0-9a-f]{8})\b"
    r"|(?:Unhandled exception|Exception thrown) at 0x\w+ \((.+?)\) in .*: 0x([0-9A-F]{8}):"
)
_SITE = r"(\w[\w.-]*)(?:!(.+?))?(?:\+(0x[0-9a-f]+))?(?: \[(.+) @ (\d{1,9})\])?:?$"
_ADDRESS = r"(?:[0-9a-f]{8}(?:`?[0-9a-f]{8})?|\(Inline(?: Function)?\)|-{8}`-{8})"


def read(window: Window, line: Line) -> Sighting | None:
    if module := re.search(r"Faulting module name: ([^,]+),", line.text):
        return None if is_quoted(window, line, "") else _event(window, line, module[1])
    stop = re.match(_STOP, line.text)
    if not stop or is_quoted(window, line, ""):
        return None
    code = int(stop[1] or stop[3] or stop[5], 16)
    if not is_windows_fault(code) or code == 0x80000003:  # The debugger's own first stop.
        return None
    evidence = Evidence(exit_code=code, native_stack=[frame(stop[4], None)] if stop[4] else [])
    end = line.end
    for later in islice(window.after(end), 300):
        if _frame(later.text):
            frames, end = read_stack(window.after(later.start), _frame, end)
            evidence.native_stack = interrupted(frames)
            break
        if re.match(r"\(\w+\.\w+\): ", later.text):
            if stop[2] == "first chance":
                return None
            break
        if executing := re.match(rf"{_ADDRESS} [0-9a-f]+ +([a-z].*)", later.text):
            evidence.instruction = instruction(executing[1])
        elif re.match(r"\w+[!+]\S+:$", later.text) and (site := _site(later.text)):
            evidence.native_stack = [site]
    if code == 0xE06D7363 and stop[2] == "first chance":
        return None
    # The module list, or an event of the same crash, has the file names in full.
    around = window.raw(line.start - 32768, end + 32768).decode(errors="replace")
    files = {_stem(name): name for name in re.findall(r"(?<![\w.-])[\w.-]+\.(?:dll|pyd)\b", around)}
    evidence.native_stack = [
        replace(
            found, module=files.get(_stem(found.module), found.module) if found.module else None
        )
        for found in evidence.native_stack
    ]
    return Sighting(Teller.OBSERVER, evidence, line.start, end)


def _stem(file: str) -> str:
    return re.sub(r"\W", "_", file.rpartition(".")[0]).lower()


def _event(window: Window, line: Line, module: str) -> Sighting:
    text = " ".join(later.text for later in islice(window.after(line.start), 4))
    code = re.search(r"Exception code: (0x[0-9a-fA-F]{1,8})\b", text)
    offset = re.search(r"Fault offset: (0x[0-9a-fA-F]{1,16})\b", text)
    evidence = Evidence(exit_code=int(code[1], 16) if code else None)
    if module != "unknown":
        evidence.native_stack = [frame(module, None, int(offset[1], 16) if offset else None)]
    return Sighting(Teller.OBSERVER, evidence, line.start, line.end)


def _frame(text: str) -> NativeFrame | None:
    match = re.match(rf"(?:[0-9a-f]{{2,4}} +)?{_ADDRESS} +(?:{_ADDRESS} +|: )+(.+)", text)
    return (_site(match[1]) or frame(None, None)) if match else None


def _site(text: str) -> NativeFrame | None:
    if not (site := re.match(_SITE, text)) or site[1].startswith("0x"):
        return None
    # WinDbg drops the extension, and writes the dots and dashes of a module's name as underscores.
    module = re.sub(r"_(cp3\d+t?)_(win\w+?)(?:_[0-9a-f]{8,})?$", r".\1-\2.pyd", site[1])
    if "." not in module:
        module += ".exe" if module in ("python", "pythonw") else ".dll"
    offset = int(site[3], 16) if site[3] else None
    return frame(module, site[2], offset, exported=not site[4], file=site[4], line=site[5])
