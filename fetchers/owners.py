"""Whose credentials a URL is fetched with, where those may decide what the URL stands for.

A web server may answer by the token, and each tenant of an S3 server such as Ceph has buckets of
its own. The public clouds and the Hub have one name space for all, so their objects have no owner.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Mapping

from aiocache.fetchers import urls
from aiocache.fetchers.buckets.s3 import S3
from aiocache.fetchers.options import HttpOptions
from aiocache.fetchers.registry import Schemes

#: For an origin that the `auth` hook has yet to be asked about. No copy has this owner.
UNKNOWN = "?"

_signer = re.compile(r"[?&](?:x-amz-credential|awsaccesskeyid)=(.*?)(?:/|%2f|&|$)", re.I).search
_is_amazons = re.compile(r"\.amazonaws\.(com|com\.cn|eu)(:\d+)?$").search


class Owners:
    def __init__(self, options: HttpOptions, schemes: Schemes) -> None:
        self._options = options
        s3 = schemes.services["s3"]
        self._of_s3 = digest({"": s3.tenant}) if isinstance(s3, S3) and s3.tenant else ""
        self._by_origin: dict[str, str] = {}
        #: Origins that the hook has given credentials for. It may give none for some of their URLs.
        self._hooked: set[str] = set()

    def of(self, url: str) -> str:
        """A digest, or "" for none."""
        if not urls.is_http(url):
            return self._of_s3 if url[:5].lower() == "s3://" else ""
        if "?" in url and (signed := _signer(url)):
            return "" if _is_amazons(urls.split(url)[0]) else digest({"": signed[1]})
        if self._options.auth is not None or self._options.headers:
            with contextlib.suppress(ValueError):  # Opening it will say what is wrong.
                return self._of_origin(urls.origin(url))
        return ""

    def of_copy(self, url: str) -> str:
        """For what has just been fetched. If the owner is not known, it is nobody's."""
        return "-" if (owner := self.of(url)) == UNKNOWN else owner

    def awaits_hook(self, url: str) -> bool:
        with contextlib.suppress(ValueError):
            return urls.is_http(url) and urls.origin(url) not in self._hooked
        return False

    def _of_origin(self, origin: str) -> str:
        if origin not in self._by_origin:
            if self._options.auth is not None:
                return UNKNOWN
            self.learn(origin, "")
        return self._by_origin[origin]

    def learn(self, origin: str, of_hook: str) -> None:
        """`of_hook` is the digest of the headers that the hook gives for this origin."""
        if origin in self._hooked:
            return
        self._hooked.update([origin] if of_hook else [])
        headers = dict((self._options.headers or {}).get(origin, ()))
        self._by_origin[origin] = digest(headers | {"": of_hook}) if headers else of_hook

    def forget(self) -> None:
        self._by_origin, self._hooked = {}, set()


def digest(credentials: Mapping[str, str]) -> str:
    text = ascii(sorted(credentials.items()))
    return hashlib.sha256(text.encode()).hexdigest()[:16] if credentials else ""
