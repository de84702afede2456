"""From URLs and users' keys to the 16-byte keys of the tiers.

A key is 15 bytes of SHA-256, so that no list of URLs can be made to collide, and one byte for its
namespace. These rules are part of the stored format.
"""

from __future__ import annotations

import os
import re
import time
from hashlib import sha256
from typing import NamedTuple

from aiocache._core.settings import Settings
from aiocache.errors import FetchError
from aiocache.fetchers import urls
from aiocache.fetchers.urls import HTTP, LONGEST
from aiocache.stores.tiers import ANY_TIME

Url = str | os.PathLike[str]

_DIGEST = re.compile(r"[0-9a-fA-F]{64}")


class Target(NamedTuple):
    url: str
    #: Empty for a local file that is read in place.
    key: bytes
    #: A cached copy will do if its source confirmed it at or after this time.
    since: float = ANY_TIME
    sha256: str | None = None


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._plain = settings.key is None
        self._max_age = None if settings.offline else settings.revalidate_after

    def since(self) -> float:
        return ANY_TIME if self._max_age is None else time.time() - self._max_age

    def of_url(self, url: Url) -> bytes:
        plain = self._plain and type(url) is str and url.startswith(HTTP) and len(url) <= LONGEST
        if plain and "?" not in url and "#" not in url:  # type: ignore[operator]
            return sha256(url.encode("utf-8", "surrogatepass")).digest()[:15] + b"\0"  # type: ignore[union-attr]
        return self._of_any(as_text(url))

    def _of_any(self, url: str) -> bytes:
        settings, kind = self._settings, urls.scheme(url)
        problem = None
        if not url or len(url) > LONGEST:
            problem = f"A URL must have 1 to {LONGEST} characters. Check the list that it came from"
        elif kind == "pipe" and not settings.allow_pipe:
            problem = "A pipe: URL runs a shell command. If you trust it, pass allow_pipe=True"
        elif kind not in ("http", "https", "file", "pipe"):
            problem = f"{kind}:// is not supported. Use http(s)://, file://, a path, or pipe:"
        if problem:
            raise FetchError(problem, url=urls.redact(url), attempts=0)
        if kind == "file" and not settings.cache_local:
            return b""
        name = urls.identity(url) if settings.key is None else settings.key(url)
        return sha256(_encode(name, "The key function's result")).digest()[:15] + b"\0"

    def target(self, url: Url, digest: str | None = None) -> Target:
        if digest is not None:
            if not isinstance(digest, str) or not _DIGEST.fullmatch(digest):
                raise ValueError(f"sha256={digest!r} is not 64 hexadecimal digits.")
            digest = digest.lower()
        return Target(as_text(url), self.of_url(url), self.since(), digest)


def as_text(url: Url) -> str:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str):
        raise TypeError(f"A URL must be a str or a path, not {type(url).__name__}.")
    return str(text)


def of_value(key: str | bytes) -> bytes:
    return sha256(b"\0value\0" + _encode(key, "A key")).digest()[:15] + b"\1"


def derive(key: bytes, detail: bytes) -> bytes:
    """A key for something about the object `key`, which shares its version."""
    return sha256(b"\0part\0" + key + detail).digest()[:13] + key[13:]


def _encode(name: str | bytes, what: str) -> bytes:
    if isinstance(name, str):
        return name.encode("utf-8", "surrogatepass")
    if isinstance(name, bytes):
        return name
    raise TypeError(f"{what} must be str or bytes, not {type(name).__name__}.")
