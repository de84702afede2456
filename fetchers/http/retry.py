"""Which failures may pass, and how long to wait for them. No I/O."""

from __future__ import annotations

import errno
import random
import re
import socket
import ssl

from aiocache.fetchers.http.connection import ProxyFailed
from aiocache.fetchers.http.versions import timestamp

#: Seconds that a server may ask a request to wait, unless `outage_timeout` is longer.
LONGEST_WAIT = 300.0
THROTTLING = (429, 503)
#: What a gateway or a CDN answers when the server behind it is down.
UNAVAILABLE = (502, 503, 504, 521, 522, 523)

_jitter = random.SystemRandom()


def status_may_pass(status: int) -> bool:
    return status in (408, 425, 429) or (500 <= status < 600 and status not in (501, 505))


def error_may_pass(error: BaseException) -> bool:
    if isinstance(error, ProxyFailed):
        return error.status is None or status_may_pass(error.status)
    if isinstance(error, ssl.SSLError):
        return isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError)
    return not isinstance(error, socket.gaierror) or error.errno == socket.EAI_AGAIN


def is_unreachable(error: BaseException | None) -> bool:
    """Whether it speaks of the host, where a reset or a bad reply may be of one link."""
    if isinstance(error, ProxyFailed):
        return True
    if not isinstance(error, OSError) or out_of_descriptors(error):
        return False
    if isinstance(error, ConnectionError):
        return isinstance(error, ConnectionRefusedError)
    return not (isinstance(error, ssl.SSLError) and error_may_pass(error))


def out_of_descriptors(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)


def backoff(failures: int) -> float:
    """Seconds to wait after the n-th failure in a row: doubling from a quarter, jittered."""
    return min(10.0, 0.25 * 2.0 ** min(failures - 1, 8)) * _jitter.uniform(0.4, 1.0)


def retry_after(value: str | None, date: str | None, now: float) -> float | None:
    """Seconds that a Retry-After header asks for. A date is read against the server's own clock."""
    if not value:
        return None
    if value.strip().replace(".", "", 1).isdecimal():
        return min(float(value), 1e9)
    then, server_now = timestamp(value), timestamp(date)
    return None if then is None else max(0.0, then - (now if server_now is None else server_now))


def quota_reset(value: str | None) -> float | None:
    """Seconds until a quota that is used up returns, by a RateLimit header."""
    found = re.search(r";\s*r=0\s*;\s*t=(\d{1,9})", value or "")
    return float(found[1]) if found else None


def advice(status: int) -> str:
    if status in (404, 410):
        return "There is no such object. Check the URL"
    if status in (401, 403):
        return (
            "Access was refused. Check the credentials (HttpOptions headers= or auth=), or"
            " whether the URL's signature has expired"
        )
    if status == 407:
        return "The proxy refused access. Check the user and password in HTTP_PROXY"
    if status in THROTTLING:
        return "The server is throttling. Set HttpOptions per_host= or rate=, or raise retries="
    if status_may_pass(status):
        return "The server kept failing. Try later, or raise HttpOptions(retries=...)"
    return "The server did not send the object. Check the URL"
