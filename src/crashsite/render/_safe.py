"""Keep users' text from acting as escape codes or CI commands."""

import json
import re
import shlex

import msgspec

from crashsite.redact import MASK

_ACTIVE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    r"|(?<=#)#(?=\w*\[)"  # Azure, TeamCity and GitHub take `##name[` anywhere in a line
    r"|(?<!\S):(?=:[\w-]+(?:::| +\S))"  # GitHub takes `::name::` after white space
    r"|(?<=section_start):|(?<=section_end):"
)
_ACTIVE_IN_JSON = re.compile(r"[^\x00-\x7e]+")
_LINK = re.compile(r"(?i)https?://[^\s/<>@]+(?:/[^\s<>]*)?")
LINKED_ROWS = ("last good", "first bad", "window", "symptom")
"""The rows of a trend whose addresses come from the CI service, and not from a log."""


def is_link(text: str) -> bool:
    """Whether it is a web address, with no credentials and nothing masked."""
    return bool(_LINK.fullmatch(text))


def requoted(command: str) -> str:
    """For a command that was redacted after it was quoted: the bare mask would redirect."""
    try:
        return shlex.join(shlex.split(command)) if MASK in command else command
    except ValueError:
        return shlex.quote(command)


def printable(text: str) -> str:
    """`text` as one line that only shows."""
    return _ACTIVE.sub(_escape, text.replace("\n", " ").replace("\t", " "))


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"


def to_json(value: object) -> str:
    """One line of ASCII, which decodes to `value` exactly."""
    text = msgspec.json.encode(value).decode()
    if not text.isascii() or "\x7f" in text:
        text = _ACTIVE_IN_JSON.sub(lambda match: json.dumps(match[0])[1:-1], text)
    return text.replace("##", "#\\u0023")
