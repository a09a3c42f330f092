"""Restore the text that a process printed, where a service has cut it into records.

Docker, journald, log services and notebooks keep that text in JSON strings, with one record on each
line or as one indented document. GitLab's runner splits long lines, and puts a time on each part.
"""

import re
from collections.abc import Iterator

import msgspec

from crashsite.logs.input.unpack import MAX_DOCUMENT, InputError
from crashsite.logs.scan import MARKERS

_START = rb'\s*(?:\[\s*)?\{\s*"|\s*\[\s*"|"[^\n]*\\n'
_RECORD = rb'\n\{[^\n]*"(?:log|MESSAGE|message|textPayload)": ?"'
_MESSAGE_KEYS = {"log", "message", "@message", "msg", "textpayload", "line", "output", "text"}
_LINE = rb'(?m)^[ \t]*(?:(?:[{"]|\[[{"])[^\n]*|[\[\]}],?$)\n?'
_DOCKER_PART = 16000
STAMPED = re.compile(rb"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{6}Z [0-9a-f]{2}[OE][+ ]")
_STREAM, _FLAG, _TEXT = slice(28, 31), slice(31, 32), slice(32, None)
_HELD = 20
"""Lines at a chunk's end that wait for the next, which may continue them."""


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
            raise InputError(name, f"a line of JSON is longer than {MAX_DOCUMENT >> 20} MB")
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


def rejoined(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Join GitLab's split lines. A line flagged `+` continues the last line of its stream."""
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        if b"O+" in data or b"E+" in data:
            whole, newline, partial = data.rpartition(b"\n")
            data = _joined(whole) + newline + partial
        done = data.rsplit(b"\n", _HELD)[0] if len(data) < 1 << 22 else data
        rest = data[len(done) :]
        yield done
    yield _joined(rest)


def _joined(data: bytes) -> bytes:
    lines: list[list[bytes]] = []
    last: dict[bytes, list[bytes]] = {}
    for line in data.split(b"\n"):
        if line[_FLAG] == b"+" and line[_STREAM] in last and STAMPED.match(line):
            last[line[_STREAM]].append(line[_TEXT])
        else:
            lines.append([line])
            last[line[_STREAM]] = lines[-1]
    return b"\n".join(map(b"".join, lines))
