"""GET from a CI service: retried, within its limits, and with the token kept to its API."""

import io
import random
import re
import ssl
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cache, lru_cache
from itertools import count
from typing import IO, TypeVar

import httpx
import msgspec

from crashsite.errors import UserError
from crashsite.sweep._gate import Gate

T = TypeVar("T")
NO_LOG, EXPIRED = "no log", "expired"
TRIES = 5
LARGEST = 4 << 30
_BACKOFF = 0.25
_REDIRECTS = 5
_PAUSES = 30
_BLIND_PAUSES = 4
"""How often to wait where the service does not say for how long: 1, 2, 4 and 8 minutes."""
_REASONS = {401: "no access", 403: "no access", 404: NO_LOG, 410: EXPIRED}


class _Thread(threading.local):
    client: httpx.Client | None = None
    calls = 0


_thread = _Thread()
_tls = cache(httpx.create_ssl_context)


def calls_made() -> int:
    """The API calls of this thread, since it last asked."""
    calls, _thread.calls = _thread.calls, 0
    return calls


class Unread(Exception):
    """One thing could not be fetched. `reason` holds no address: a download's is a secret."""

    def __init__(self, reason: str, status: int = 0, *, passing: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.status, self.passing = reason, status, passing


class _Limited(Exception):
    pass


@dataclass(frozen=True)
class Api:
    base: str
    token: str | None = field(repr=False)
    advice: str
    """How to give a token."""
    headers: tuple[tuple[str, str], ...] = ()
    per_minute: int | None = None
    sweep: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def gate(self) -> Gate:
        return _gate(self.sweep, self.per_minute)

    def owns(self, url: httpx.URL) -> bool:
        base = _parsed(self.base)
        return (url.scheme, url.host, url.port) == (base.scheme, base.host, base.port) and (
            url.path.startswith(base.path.rstrip("/") + "/")
        )

    def pages(self, path: str, form: type[T], size: int, **query: str) -> Iterator[T]:
        url: httpx.URL | None = httpx.URL(self.base + path, params=query | {"per_page": size})
        seen = set()
        while url and url not in seen:
            seen.add(url)
            response = self.fetch(url, body := io.BytesIO())
            try:
                yield msgspec.json.decode(body.getvalue(), type=form)
            except (msgspec.DecodeError, ValueError):
                raise Unread("an answer that is not the API's") from None
            if link := response.links.get("next"):
                if not self.owns(url := response.url.join(link["url"])):
                    raise Unread("a next page on another host")
            elif page := response.headers.get("x-next-page"):
                url = url.copy_set_param("page", page)

    def fetch(self, url: httpx.URL | str, into: IO[bytes], tries: int = TRIES) -> httpx.Response:
        """Raises Unread, or UserError where no other call could succeed either."""
        failures, pauses, blind = 0, 0, count()
        while True:
            try:
                return self._follow(httpx.URL(url), into, blind)
            except _Limited:
                if (pauses := pauses + 1) > _PAUSES:
                    raise UserError(f"{self.base} keeps refusing for its rate limit") from None
                continue
            except httpx.InvalidURL:
                raise Unread("a bad redirect") from None
            except httpx.HTTPError as error:
                problem = Unread(f"network error ({type(error).__name__})", passing=True)
                if isinstance(error.__context__ and error.__context__.__context__, ssl.SSLError):
                    problem = Unread("network error (TLS; see SSL_CERT_FILE)", passing=True)
            except Unread as error:
                problem = error
            if (failures := failures + 1) >= tries or not problem.passing:
                raise problem
            self.gate.sleep(_BACKOFF * 2 ** (failures - 1) * random.uniform(1, 1.5))

    def _follow(self, url: httpx.URL, into: IO[bytes], blind: Iterator[int]) -> httpx.Response:
        # One client for each thread: a shared pool spends more time on its lock than on requests.
        client = _thread.client = _thread.client or httpx.Client(verify=_tls(), timeout=60)
        for _ in range(_REDIRECTS):
            own, headers = self.owns(url), {"User-Agent": "crashsite"}
            if own:
                headers.update(self.headers)
                if self.token:
                    headers["Authorization"] = f"Bearer {self.token}"
            with (
                self.gate.call() if own else nullcontext(),
                client.stream("GET", url, headers=headers) as response,
            ):
                _thread.calls += own
                if response.status_code == 200:
                    _save(response, into)
                else:
                    response.read()
                if own:
                    self._heed_limits(response, blind)
            if response.status_code == 200:
                return response
            if not response.has_redirect_location:
                raise self._failure(response, own)
            url = url.join(response.headers["location"])
        raise Unread("a bad redirect")

    def _heed_limits(self, response: httpx.Response, blind: Iterator[int]) -> None:
        headers, status = response.headers, response.status_code
        remaining = headers.get("x-ratelimit-remaining", "")
        if remaining.isdecimal():
            self.gate.remaining = int(remaining)
        refused = status in (403, 429)
        if refused and (wait := _retry_after(headers)) is not None:
            self.gate.pause(max(wait, _BACKOFF), narrow=remaining != "0")
        elif remaining == "0" and (reset := headers.get("x-ratelimit-reset", "")).isdecimal():
            self.gate.pause(max(int(reset) - _server_time(headers), 0) + _BACKOFF)
        elif status == 429 or (refused and re.search(r"(?i)rate limit|abuse", response.text)):
            if (before := next(blind)) >= _BLIND_PAUSES:
                raise UserError(f"{self.base} keeps refusing for its rate limit")
            self.gate.pause(60 * 2**before, narrow=True)
        else:
            return
        if refused:
            raise _Limited

    def _failure(self, response: httpx.Response, own: bool) -> Exception:
        status = response.status_code
        if own and (status == 401 or (status == 403 and not self.token)):
            problem = "refused the token" if self.token else "needs a token"
            return UserError(f"{self.base} {problem} ({status}). {self.advice}")
        if status >= 500 or status in (408, 429):
            self.gate.sleep(min(60, _retry_after(response.headers) or 0))
            return Unread("server error", status, passing=True)
        if not own and status in (400, 401, 403):  # The link has run out; the API has a new one.
            return Unread("download refused", status, passing=True)
        return Unread(_REASONS.get(status, f"HTTP {status}"), status)


@lru_cache(8)
def _gate(sweep: str, per_minute: int | None) -> Gate:
    return Gate(per_minute)


_parsed = lru_cache(8)(httpx.URL)


def _save(response: httpx.Response, into: IO[bytes]) -> None:
    try:
        into.seek(0)
        into.truncate()
        for data in response.iter_bytes():
            into.write(data)
            if into.tell() > LARGEST:
                raise Unread(f"larger than {LARGEST >> 30} GB")
        into.seek(0)
    except OSError as error:
        raise UserError(f"cannot hold a log in the temporary folder: {error.strerror}") from None


def _server_time(headers: httpx.Headers) -> float:
    """This machine's clock may be wrong."""
    with suppress(ValueError):
        return parsedate_to_datetime(headers.get("date", "")).timestamp()
    return time.time()


def _retry_after(headers: httpx.Headers) -> float | None:
    text = headers.get("retry-after", "")
    if re.fullmatch(r"\d{1,6}(?:\.\d+)?", text):
        return float(text)
    with suppress(ValueError):
        return parsedate_to_datetime(text).timestamp() - _server_time(headers)
    return None
