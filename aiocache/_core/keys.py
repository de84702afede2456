"""From URLs and users' keys to the 16-byte keys of the tiers.

A key is 15 bytes of SHA-256, so that no list of URLs can be made to collide, and one byte for its
namespace. What is hashed for an object in a bucket is `\\0bucket\\0ENDPOINT\\0URL`, so it depends
on neither region nor credentials. For a member of a zip it is `\\0member\\0`, the archive's key and
the member's name. These rules are part of the stored format.
"""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from hashlib import sha256

from aiocache._core.freshness import Freshness
from aiocache._core.settings import Settings
from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused, refusal_of
from aiocache.fetchers.urls import HTTP, LONGEST, Url, as_text
from aiocache.stores.since import ANY_TIME, Since, Summary

#: Archives within archives.
_DEEPEST = 4
_LONGEST_NAME = 2000
_SPELLED_ONE_WAY = *HTTP, "s3://", "gs://", "az://", "hf://"
_needs_care = re.compile(r"[^!$-<>A-~]|eyJ").search
_DIGEST = re.compile(r"[0-9a-fA-F]{64}")


@dataclass(slots=True)
class Target:
    """An object that is wanted. Its URL is hashed once, and what a look-up finds is kept here."""

    url: str
    #: Empty for a local file that is read in place.
    key: bytes
    #: Which cached copies will do.
    since: Since = ANY_TIME
    sha256: str | None = None
    is_list: bool = False
    #: If the tiers had no trace of it, or only the `old` copy, which will not do: the claims'
    #: ticket from just before that look.
    ticket: int | None = None
    old: Summary | None = None
    #: Whether its reader keeps what it makes of a range, which so need not take shared memory.
    is_read_once: bool = False


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._plain = settings.key is None
        self.freshness = Freshness(settings)
        self.since = self.freshness.since
        #: For the schemes whose URLs have one spelling, what goes before a URL in its name.
        self._before = {
            start: settings.schemes.name(start).removesuffix(start)
            for start in ("s3://", "gs://", "az://")
            if not settings.schemes.services[start[:2]].problem
        }

    def of_url(self, url: Url) -> bytes:
        if self._plain and type(url) is str and len(url) <= LONGEST:
            if url.startswith(HTTP):
                if "?" not in url and "#" not in url and url.isascii():
                    return sha256(url.encode()).digest()[:15] + b"\0"
            elif before := self._before.get(url[:5]):
                return sha256((before + url).encode("utf-8", "surrogatepass")).digest()[:15] + b"\0"
        text = as_text(url)
        try:
            return self._of_any(text)
        except Refused as refusal:
            raise refusal_of(text, refusal) from None

    def _of_any(self, url: str) -> bytes:
        settings, kind = self._settings, urls.scheme(url)
        if not url or len(url) > LONGEST:
            raise Refused(
                f"A URL must have 1 to {LONGEST} characters. Check the list that it came from"
            )
        if kind == "pipe" and not settings.allow_pipe:
            raise Refused("A pipe: URL runs a shell command. If you trust it, pass allow_pipe=True")
        if kind == "zip" and urls.is_member(url):
            return self._of_member(url)
        settings.schemes.check(kind)
        return b"" if kind == "file" and not settings.cache_local else self._hash(url)

    def _of_member(self, url: str) -> bytes:
        name, archive = urls.split_member(url)
        if urls.is_member(archive) and url.count("::", 0, -len(urls.outermost(url))) > _DEEPEST:
            raise Refused(f"Archives may be nested {_DEEPEST} deep. Unpack the outer ones")
        spelled = _encode(urls.member_name(name), "A name")
        return sha256(b"\0member\0" + self.of_archive(archive) + spelled).digest()[:15] + b"\0"

    def of_archive(self, url: str) -> bytes:
        """A local one has a key too, since its members are cached."""
        return self.of_url(url) or self._hash(url)

    def _hash(self, url: str) -> bytes:
        settings = self._settings
        name = self.name(url) if settings.key is None else self._with_endpoint(settings.key(url))
        return sha256(_encode(name, "The key function's result")).digest()[:15] + b"\0"

    def name(self, url: str) -> str:
        """What is hashed, unless the user has a key function."""
        in_bucket = urls.scheme(url) in urls.BUCKETS
        return self._settings.schemes.name(url) if in_bucket else urls.identity(url)

    def _with_endpoint(self, name: str | bytes) -> str | bytes:
        """A key function that leaves bucket URLs alone must not make two servers' objects one."""
        in_bucket = isinstance(name, str) and urls.scheme(name) in urls.BUCKETS
        return self.name(str(name)) if in_bucket else name

    def label(self, url: str) -> bytes:
        """What starts the meta of all that is stored of an object: its URL with no query and no
        secret, and a NUL. A member's name comes after its archive's."""
        if url.startswith(_SPELLED_ONE_WAY) and len(url) < _LONGEST_NAME and not _needs_care(url):
            return url.encode() + b"\0"
        if urls.is_member(url):
            member, archive = urls.split_member(url)
            name = self.label(archive)[:-1] + b"::" + _encode(urls.member_name(member), "A name")
        else:
            url = urls.identity(url)
            if urls.scheme(url) in urls.AZURE:
                with contextlib.suppress(Refused):
                    url = self._settings.schemes.services["az"].canonical(url)
            is_path = urls.scheme(url) == "file"
            name = _encode(url if is_path else urls.redact(urls.named_part(url)), "A name")
        return name[:_LONGEST_NAME].replace(b"\0", b"") + b"\0"

    def target(self, url: Url, digest: str | None = None, *, is_list: bool = False) -> Target:
        if digest is not None:
            if not isinstance(digest, str) or not _DIGEST.fullmatch(digest):
                raise ValueError(f"sha256={digest!r} is not 64 hexadecimal digits.")
            digest = digest.lower()
        key, since = self.of_url(url), ANY_TIME if digest else self.since(url, is_list)
        return Target(as_text(url), key, since, digest, is_list)


def of_value(key: str | bytes) -> bytes:
    return sha256(b"\0value\0" + _encode(key, "A key")).digest()[:15] + b"\1"


def of_listing(name: str) -> bytes:
    return sha256(b"\0listing\0" + _encode(name, "A pattern")).digest()[:15] + b"\1"


def of_decoded(name: bytes) -> bytes:
    return sha256(b"\0decoded\0" + name).digest()[:15] + b"\1"


def of_note(name: str) -> bytes:
    return sha256(b"\0note\0" + _encode(name, "A note")).digest()[:15] + b"\1"


def derive(key: bytes, detail: bytes) -> bytes:
    """A key for something about the object `key`, which shares its version."""
    return sha256(b"\0part\0" + key + detail).digest()[:13] + key[13:]


def outline(key: bytes) -> bytes:
    """The key of the object's size and version, which are kept when it is read by ranges."""
    return derive(key, b"")


def _encode(name: str | bytes, what: str) -> bytes:
    if isinstance(name, str):
        return name.encode("utf-8", "surrogatepass")
    if isinstance(name, bytes):
        return name
    raise TypeError(f"{what} must be str or bytes, not {type(name).__name__}.")
