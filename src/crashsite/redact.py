"""Keep secrets out of what we write, and home folders out of what is shared."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import quote

from msgspec import Struct, structs

from crashsite.model import NativeFrame, PythonFrame

MASK = "<redacted>"
T = TypeVar("T")

_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASS(?:W|PHRASE|$|_)|_PWD|CREDENTIAL|KEY(?:$|_)|AUTH(?!OR_|ORS?$)|COOKIE"
    r"|PRIVATE|WEBHOOK|SIGNATURE|(?:^|_)(?:DSN|PAT|JWT)$|CONNECTION_STRING",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 6
_NO_WORD = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).{8}|.{20}", re.DOTALL)
# A long, unbroken mix of letters and digits is a key, unless its variable says what else it is.
_KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{20,}")
_PUBLIC_NAME = re.compile(
    r"(?:SHA|COMMIT|REVISION|SOURCEVERSION|_REF|REF_NAME|REF_SLUG|BRANCH|_JOB|JOB_NAME|WORKFLOW"
    r"|PROJECT_NAME|REPOSITORY_OWNER)$"
)
_NAMES = r"(?:token|passw(?:or)?d|secret|(?:api|access|account|private|secret)[-_]?key)"
_NAME_CUES = ("token", "passw", "secret", "key")
_SECRET_OPTION = re.compile(rf"--[\w-]*{_NAMES}")
_PREFIXES = (
    *("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "glcbt-", "gldt-", "glrt-"),
    *("xoxa-", "xoxb-", "xoxp-", "xoxr-", "xoxs-", "pypi-", "npm_", "hf_", "sk-", "sk_live_"),
    "dckr_pat_",
)

_Rule = tuple[tuple[str, ...], str, str]
"""Lower-case cues, of which a match needs one; a pattern; and what replaces it."""
_WORDS = r"[a-z]{1,15}(?:_[a-z]{1,15}){1,20}\b"
"""After a token's prefix, these show that it is only a name."""
_SECRETS: tuple[_Rule, ...] = (
    (("private key",), r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:[\w\s+/=:,\\-])*", MASK),
    (("@",), r"(?<=://)(?:[^\s/:]{0,200}:(?!\d+/)\S{1,300}|[\w%-]{16,300})(?=@)", MASK),
    (_PREFIXES, rf"(?<![A-Za-z\d])(?:{'|'.join(_PREFIXES)})(?!{_WORDS})[\w-]{{20,}}", MASK),
    (("akia", "asia", "aiza"), r"\b(?:A[KS]IA[0-9A-Z]{16}\b|AIza[\w-]{35})", MASK),
    (("eyj",), r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*", MASK),
    (
        ("bearer ", "authorization"),
        r"(?i)(bearer |authorization: \w+ )[\w.~+/=-]{12,}",
        rf"\1{MASK}",
    ),
    (("sig",), r"(?i)([?&](?:sig|(?:x-\w{1,8}-)?signature)=)[\w%+/=-]+", rf"\1{MASK}"),
    (("hooks.slack",), r"(?<=hooks\.slack\.com/services/)[\w/]+", MASK),
    (_NAME_CUES, rf"(?i)({_NAMES}=)[^\s&\]'\")]+", rf"\1{MASK}"),
    (_NAME_CUES, rf"(?i)({_NAMES}(?:['\"]: ?| ?= ?)(['\"])).{{4,200}}?(?=\2)", rf"\1{MASK}"),
    (_NAME_CUES, rf"(?i)({_NAMES}: )(?=[\w.~+/=-]{{0,40}}\d)[\w.~+/=-]{{12,}}", rf"\1{MASK}"),
    (_NAME_CUES, rf"(--[a-z-]{{0,30}}{_NAMES} )[^\s'\"-][^\s'\"]*", rf"\1{MASK}"),
)
_PATH_START = r"(?:(?<![\w.~])|(?<=-[ILB])|(?<=\\[nrt]))"
_PATH_END = r"(?![\w-]|\.\w)"
_USER = r"[\w.~@$-]{1,64}"
_HOMES: tuple[_Rule, ...] = (
    (
        ("users", "documents and settings"),
        rf"(?i)(?:{_PATH_START}[a-z]:|{_PATH_START}(?:/mnt|/cygdrive)?/[a-z])[\\/]{{1,4}}"
        rf"(?:Users|Documents and Settings)[\\/]{{1,4}}{_USER}(?:(?:[ ']{_USER}){{1,3}}(?=[\\/]))?",
        "~",
    ),
    (
        ("/home", "/users/", "/root"),
        rf"{_PATH_START}(?:(?:/(?:var|usr|export|nfs|data\d*|(?:mnt|net)(?:/\w+)?))?"
        rf"/(?:home\d?|Users)/{_USER}|/root{_PATH_END})",
        "~",
    ),
    (("pytest-of-",), rf"(?<=pytest-of-){_USER}", "user"),
)
_VOCABULARY = frozenset(("kind", "stated_kind", "phase", "role", "strength", "group", "id"))
"""Fields whose values are ours, even where someone's password is `timeout`."""


class Redactor:
    """Masks the values of secret-looking variables, and text that has the form of a token.

    With `homes`, for what is written to be shared, each home folder becomes `~`. `others` are the
    variables of the tests, whose made-up secrets are often words, such as `testing`.
    """

    def __init__(
        self,
        environ: Mapping[str, str] = os.environ,
        *,
        homes: bool = False,
        others: Iterable[tuple[str, str]] = (),
    ) -> None:
        unusual = [(name, value) for name, value in others if _NO_WORD.match(value)]
        secrets = {
            value
            for name, value in (*environ.items(), *unusual)
            if (_KEY_LIKE.fullmatch(value) and not _PUBLIC_NAME.search(name))
            or (len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name))
        }
        # A message may hold just one line of a key that has several.
        secrets |= {line for value in secrets for line in value.splitlines() if len(line) >= 12}
        secrets |= {form for value in secrets for form in _spellings(value)}
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._rules = (*_SECRETS, *_own_homes(environ), *_HOMES) if homes else _SECRETS
        cues = {cue for cues, _, _ in self._rules for cue in cues}
        self._any_cue = re.compile("|".join(map(re.escape, sorted(cues)))).search
        self.text = lru_cache(1 << 12)(self._text)
        self._frame = lru_cache(1 << 12)(self._struct)

    def _text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        if self._any_cue(lower := text.lower()):
            for cues, pattern, replacement in self._rules:
                if any(cue in lower for cue in cues):
                    text = re.sub(pattern, replacement, text)
        return text

    def record(self, record: T) -> T:
        """A redacted copy of one of our records, or of lists and dicts of them."""
        copy: T = self.tree(record)
        return copy

    def tree(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, NativeFrame | PythonFrame):
            return self._frame(value)
        if isinstance(value, Struct):
            return self._struct(value)
        if isinstance(value, dict):
            return {self.tree(key): self.tree(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.tree(item) for item in value]
        return value

    def _struct(self, value: Struct) -> Struct:
        fields = zip(value.__struct_fields__, structs.astuple(value), strict=True)
        changes = {name: self.tree(x) for name, x in fields if x and name not in _VOCABULARY}
        return structs.replace(value, **changes)

    def command(self, words: list[str]) -> list[str]:
        """Redact before quoting: to a shell, the bare mask is a redirection."""
        return [
            MASK if _SECRET_OPTION.fullmatch(before) and word[:1] != "-" else self.text(word)
            for before, word in zip(["", *words], words, strict=False)
        ]


def _spellings(secret: str) -> set[str]:
    """As a test's id, a `repr` of text or bytes, JSON and a URL have it."""
    data = secret.encode(errors="surrogateescape")
    escaped = secret.encode("unicode_escape").decode()
    quoted = (repr(secret)[1:-1], repr(data)[2:-1], json.dumps(secret)[1:-1])
    return {escaped, *quoted, quote(data, safe="")}


def _own_homes(environ: Mapping[str, str]) -> list[_Rule]:
    """This user's may be anywhere."""
    rules: list[_Rule] = []
    for home in filter(None, map(environ.get, ("HOME", "USERPROFILE"))):
        parts = re.split(r"[\\/]+", home.rstrip("\\/"))
        if len(parts) > 1:
            path = r"[\\/]{1,4}".join(map(re.escape, parts))
            rules.append(((parts[-1].lower(),), f"{_PATH_START}{path}{_PATH_END}", "~"))
    return rules
