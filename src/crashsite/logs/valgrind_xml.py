"""Read the culprit from the files that `valgrind --xml=yes` writes."""

import re
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree

from crashsite.logs.misuse import harm, valgrind_error
from crashsite.logs.native_stacks import frame
from crashsite.model import Culprit, NativeFrame


def valgrind_culprit(logs: Iterable[str]) -> Culprit | None:
    """The first bad write or free in these texts, or else the first bad read."""
    for error in sorted(_errors(logs), key=lambda error: harm(error.findtext("what", ""))):
        stacks = [[*map(_frame, stack)] for stack in error.findall("stack")]
        what, where = error.findtext("what", ""), error.findtext("auxwhat", "")
        if culprit := valgrind_error(what, where, stacks):
            return culprit
    return None


def _errors(logs: Iterable[str]) -> Iterator[ElementTree.Element]:
    # A process that dies leaves its XML unfinished.
    for text in (x for log in logs for x in re.findall(r"(?s)<error>.*?</error>", log)):
        try:
            yield ElementTree.fromstring(text)
        except ElementTree.ParseError:
            continue


def _frame(element: ElementTree.Element) -> NativeFrame:
    module, function, folder, file, line = map(
        element.findtext, ("obj", "fn", "dir", "file", "line")
    )
    return frame(module, function, file=f"{folder}/{file}" if folder else file, line=line)
