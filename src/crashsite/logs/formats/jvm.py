"""The report of a Java virtual machine, which takes any fault in its process and then aborts."""

import re
from itertools import islice, takewhile

from crashsite.logs._frames import frame
from crashsite.logs._lines import Line, Window
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._signals import from_signal, from_status, signal_named

_HEADER = r"# +(?:(SIG[A-Z]+) \(0x\w+\)|EXCEPTION_\w+ \((0x[0-9a-f]{8})\)) at pc=0x"
_FRAME = r"# [CV] +\[(\S+?)\+(0x[0-9a-f]+)\](?: +(.+)\+(0x[0-9a-f]+))?"


def read(window: Window, line: Line) -> Sighting | None:
    if not (header := re.match(_HEADER, line.text)):
        return None
    evidence = from_signal(signal_named(header[1])) if header[1] else from_status(header[2])
    end = line.end
    for later in takewhile(lambda x: x.text.startswith("#"), islice(window.after(end), 40)):
        end = later.end
        if found := re.match(_FRAME, later.text):
            offset = int(found[4] or found[2], 16)
            evidence.native_stack = [frame(found[1], found[3], offset, exported=True)]
    return Sighting(Teller.HANDLER, evidence, line.start, end, then_aborts=True)
