from __future__ import annotations

import os
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from aiocache._sizes import parse_size
from aiocache.fetchers import urls

Headers = Mapping[str, str]
Auth = Callable[[str, bool], Headers | Awaitable[Headers | None] | None]

_RETRIES, _OUTAGE_TIMEOUT = 6, 600.0
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_OURS = {"range", "if-range", "if-none-match", "if-modified-since", "content-length"}


@dataclass(frozen=True, kw_only=True)
class HttpOptions:
    """How objects are fetched.

    Attributes:
        concurrency: Requests in flight, per process. By default 640 to one host and 1,024 in all,
            enough for 3,000 objects a second at 200 ms; fewer if a host throttles, if descriptors
            are short, or as a share of the machine's 1,024 connections to a host.
        per_host: Requests in flight to one host, summed over all processes of the cache.
        rate: Requests per second to one host, summed over all processes of the cache.
        retries: Further attempts after a temporary failure. By default 6, which take about ten
            seconds. A download that gets further starts the count again.
        outage_timeout: Seconds for which a host that has answered this job is waited for, once it
            is down or only throttles. By default 600, or 0 if `retries` is given.
        stall_timeout: Seconds to wait for a connection and its headers, or for more of a body.
            There is no limit on the whole transfer.
        min_rate: Bytes per second, over `stall_timeout`, below which a body counts as stalled.
        max_bytes: The largest object, after decoding. By default there is no limit on a declared
            length, and 16 GiB on a body that declares none.
        headers: For each origin, such as "https://data.example.com", the headers to send to it and
            nowhere else.
        auth: `auth(url, refresh)` gives headers for a request; `refresh` is True after the last
            ones were refused. It may block, or be async. Other origins never see its headers.
        verify: True checks certificates against the system's authorities and those named by
            SSL_CERT_FILE, REQUESTS_CA_BUNDLE, CURL_CA_BUNDLE or AWS_CA_BUNDLE. A path names a
            private authority.
    """

    concurrency: int | None = None
    per_host: int | None = None
    rate: float | None = None
    retries: int | None = None
    outage_timeout: float | None = None
    stall_timeout: float = 30.0
    min_rate: float = 256
    max_bytes: int | str | None = None
    headers: Mapping[str, Headers] | None = field(default=None, repr=False)
    auth: Auth | None = field(default=None, repr=False)
    verify: bool | str | os.PathLike[str] = True

    def __post_init__(self) -> None:
        for name, least in (("concurrency", 1), ("per_host", 1), ("retries", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= least):
                raise ValueError(f"{name}={value!r} must be a whole number of at least {least}.")
        if self.rate is not None and not self.rate > 0:
            raise ValueError(f"rate={self.rate!r} must be above 0 requests per second.")
        if self.outage_timeout is not None and not self.outage_timeout >= 0:
            raise ValueError(f"outage_timeout={self.outage_timeout!r} must be 0 or more seconds.")
        if not self.stall_timeout > 0 or not self.min_rate >= 0:
            raise ValueError("stall_timeout must be above 0, and min_rate at least 0.")
        if self.max_bytes is not None:
            object.__setattr__(self, "max_bytes", parse_size(self.max_bytes, "max_bytes"))
        if self.headers is not None:
            object.__setattr__(self, "headers", _by_origin(self.headers))
        if self.auth is not None and not callable(self.auth):
            raise TypeError("auth must be a function of (url, refresh) that returns headers.")
        if not isinstance(self.verify, bool):
            if not os.path.exists(self.verify):
                raise ValueError(
                    f"verify={self.verify!r} does not exist. Name a CA file or folder."
                )
            object.__setattr__(self, "verify", os.path.abspath(self.verify))

    @property
    def most_retries(self) -> int:
        return _RETRIES if self.retries is None else self.retries

    @property
    def outage_wait(self) -> float:
        if self.outage_timeout is not None:
            return self.outage_timeout
        return _OUTAGE_TIMEOUT if self.retries is None else 0.0


def check_headers(headers: Headers) -> dict[str, str]:
    """Messages never show a value, which may be a secret."""
    if not isinstance(headers, Mapping):
        raise ValueError(f"Headers must be a dict, not {type(headers).__name__}.")
    for name, value in headers.items():
        if not isinstance(name, str) or not _TOKEN.fullmatch(name):
            raise ValueError("A header's name holds characters that HTTP does not allow.")
        if not isinstance(value, str) or _CONTROL.search(value):
            raise ValueError(f"The value of header {name} must be text with no line break in it.")
        if name.lower() in _OURS:
            raise ValueError(f"The header {name} is set by aiocache and cannot be given.")
    return {name.title(): value for name, value in headers.items()}


def _by_origin(headers: Mapping[str, Headers]) -> dict[str, dict[str, str]]:
    result: dict[str, dict[str, str]] = {}
    for origin, sent in headers.items():
        if not isinstance(sent, Mapping) or not re.fullmatch(r"(?i)https?://[^/?#@]+/?", origin):
            raise ValueError(
                "headers maps each origin to the headers sent to it, for example"
                ' {"https://data.example.com": {"Authorization": "Bearer ..."}}.'
            )
        result.setdefault(urls.origin(origin), {}).update(check_headers(sent))
    return result
