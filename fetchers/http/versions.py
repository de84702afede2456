"""What a reply's headers say of its object's version. No I/O.

A date names a version only if it is at least a second older than the reply (RFC 9110, 8.8.2.2), as
the object could otherwise change again under the same date. An HTML page's date never does: it may
be a sign-in page that is newer than the object, and would then earn a 304 for ever.
"""

from __future__ import annotations

import email.utils
import re
import time
from collections.abc import Mapping

from aiocache.fetchers.base import Version

_LONGEST_VALIDATOR = 1024
#: Seconds by which our clock may be ahead of a server that does not show its own.
_SKEW = 60.0
_forbids_reuse = re.compile(r"(?:^|,)\s*no-(?:store|cache)\s*(?:,|$)", re.IGNORECASE).search


def named(headers: Mapping[str, str]) -> Version:
    """As it is sent. That can show a change even where it could not show that there was none."""
    etag, modified = headers.get("ETag", ""), headers.get("Last-Modified", "")
    usable = len(etag) + len(modified) <= _LONGEST_VALIDATOR and (etag + modified).isprintable()
    return Version(etag, modified) if usable else Version()


def to_keep(headers: Mapping[str, str], ranges: bool) -> Version:
    """With only what a later request may rely on."""
    etag, modified = named(headers)[:2]
    is_page = headers.get("Content-Type", "").lstrip().lower().startswith("text/html")
    if etag:
        return Version(etag, "" if is_page else modified, ranges)
    if modified and not is_page and _is_strong(modified, headers.get("Date", "")):
        return Version("", modified, ranges)
    is_passing = is_page or modified or _forbids_reuse(headers.get("Cache-Control", ""))
    return Version(ranges=ranges, is_passing=bool(is_passing))


def confirms(headers: Mapping[str, str], held: Version) -> bool:
    """Whether a 304 is about the version that is held. Some servers give one for any older date."""
    said = named(headers)
    if said.etag and held.etag:
        return bare(said.etag) == bare(held.etag)
    if said.modified and held.modified and said.modified != held.modified:
        return (then := timestamp(said.modified)) is not None and then == timestamp(held.modified)
    return bool(held.etag or said.modified)


def bare(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


def _is_strong(modified: str, date: str) -> bool:
    then, now = timestamp(modified), timestamp(date)
    return then is not None and then + 1 <= (time.time() - _SKEW if now is None else now)


def timestamp(date: str | None) -> float | None:
    try:
        parsed = email.utils.parsedate_tz(date)
        return None if parsed is None else email.utils.mktime_tz(parsed)
    except (ValueError, OverflowError):
        return None
