"""Turn logs that are kept as JSON back into the text that the process printed.

Docker, journald, log services and notebooks all keep that text in JSON strings, with one record
on each line or as one indented document. A line that is not JSON stays as it is.
"""

import re
from collections.abc import Iterator

import msgspec

from crashsite.errors import UserError
from crashsite.logs._scan import MARKERS
from crashsite.logs._source import MAX_DOCUMENT

_START = rb'\s*(?:\[\s*)?\{\s*"|\s*\[\s*"|"[^\n]*\\n'
_RECORD = rb'\n\{[^\n]*"(?:log|MESSAGE|message|textPayload)": ?"'
_MESSAGE_KEYS = {"log", "message", "@message", "msg", "textpayload", "line", "output", "text"}
_LINE = rb'(?m)^[ \t]*(?:(?:[{"]|\[[{"])[^\n]*|[\[\]}],?$)\n?'
_DOCKER_PART = 16000


def is_json(start: bytes) -> bool:
    """Whether the text is JSON, perhaps below a line that was cut or a fence."""
    return bool(re.match(_START, start[:8192]) or re.search(_RECORD, start[:8192]))


def json_text(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    held = bytearray()
    for chunk in chunks:
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = chunk.rfind(b"\n") + 1
        if end:
            yield re.sub(_LINE, _decoded, bytes(held) + chunk[:end])
            held.clear()
        held += chunk[end:]
        if len(held) > MAX_DOCUMENT:
            raise UserError(f"{name}: a line of JSON is longer than {MAX_DOCUMENT >> 20} MB")
    yield re.sub(_LINE, _decoded, bytes(held))


def _decoded(match: re.Match[bytes]) -> bytes:
    line = match[0].decode(errors="replace").strip().removesuffix(",")
    if line in ("{", "}", "[", "]"):
        return b""
    is_pair = re.match(r'"[^"]*"\s*:', line)
    try:
        value = msgspec.json.decode(f"{{{line}}}" if is_pair else line)
        if isinstance(value, dict) and "stream" in value and isinstance(value.get("log"), str):
            # Docker splits a long line into records, of which only the last ends with a newline.
            text: bytes = value["log"].encode()
            return text if len(text) >= _DOCKER_PART else text.removesuffix(b"\n") + b"\n"
        messages = "".join(_messages(value, is_message=False)).encode()
        # The other fields of an indented record would stand between the lines of output.
        is_noise = is_pair and not any(marker in line for marker in MARKERS)
        return messages if messages or is_noise else match[0]
    except (ValueError, RecursionError):
        return match[0]


def _messages(value: object, *, is_message: bool) -> Iterator[str]:
    """The strings that are output: those under a known key, and any that holds a newline."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _messages(inner, is_message=key.lower() in _MESSAGE_KEYS)
    elif isinstance(value, list):
        if is_message and value and all(isinstance(each, int) for each in value):
            # So journald writes a line that holds a colour code.
            yield bytes(value).decode(errors="replace") + "\n"
        for inner in value:
            yield from _messages(inner, is_message=is_message)
    elif isinstance(value, str) and (is_message or "\n" in value):
        yield value.removesuffix("\n") + "\n"
