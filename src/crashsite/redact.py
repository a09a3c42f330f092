"""Keep secrets out of what we write."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

MASK = "<redacted>"
T = TypeVar("T")

_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASS(?:W|PHRASE|$|_)|_PWD|CREDENTIAL|KEY(?:$|_)|AUTH(?!OR_|ORS?$)|COOKIE"
    r"|PRIVATE|WEBHOOK|SIGNATURE|(?:^|_)(?:DSN|PAT|JWT)$|CONNECTION_STRING",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 6
# A long, unbroken mix of letters and digits is a key, whatever its variable is called.
_KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{20,}")
_SECRET_TEXT = re.compile(
    r"(?<=://)[^\s/@:]{0,200}:[^\s/@]{1,200}(?=@)"
    r"|\b(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|pypi-|hf_|sk-)[\w-]{20,}"
    r"|\b(?:AKIA|ASIA)[0-9A-Z]{16}\b"
    r"|(?<=Bearer )[\w.~+/=-]{16,}"
    r"|(?:(?<=token=)|(?<=password=)|(?<=secret=)|(?<=api-key=)|(?<=api_key=))[^\s&\]'\")]+"
)


class Redactor:
    """Masks the values of secret-looking variables, and text that has the form of a token."""

    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        secrets = {
            value
            for name, value in environ.items()
            if _KEY_LIKE.fullmatch(value)
            or (len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name))
        }
        # A message may hold just one line of a key that has several.
        secrets |= {line for value in secrets for line in value.splitlines() if len(line) >= 20}
        self._secrets = sorted(secrets, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return _SECRET_TEXT.sub(MASK, text)

    def record(self, record: T) -> T:
        """A copy of one of our records, redacted."""
        return msgspec.convert(self.tree(msgspec.to_builtins(record)), type(record))

    def tree(self, value: Any) -> Any:
        """Redact each string in nested lists and dicts."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {key: self.tree(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.tree(item) for item in value]
        return value
