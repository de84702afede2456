"""`gs://bucket/key`: Google Cloud Storage, by its JSON API."""

from __future__ import annotations

import datetime
import json
import re
import time
from collections.abc import Mapping
from typing import Any, ClassVar

from aiocache.fetchers.buckets import base
from aiocache.fetchers.buckets.base import Address, Fault, Found, Page, is_true, setting
from aiocache.fetchers.options import check_headers

_GOOGLE = "https://storage.googleapis.com"
_FIELDS = "kind,items(name,etag),prefixes,nextPageToken"
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class Gcs(base.Service):
    name, extra = "Cloud Storage", "gcs"
    login = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
    permission = "storage.objects.get, and storage.objects.list to list"
    faults: ClassVar[Mapping[str, Fault]] = {
        "rateLimitExceeded": Fault.THROTTLED,
        "userRateLimitExceeded": Fault.THROTTLED,
        "NoSuchBucket": Fault.NO_BUCKET,
        "UserProjectMissing": Fault.UNPAID,
    }

    def _configure(self) -> None:
        given = setting("STORAGE_EMULATOR_HOST") or _GOOGLE
        given = given if "://" in given else f"http://{given}"
        self.endpoint = base.endpoint_from(given, "STORAGE_EMULATOR_HOST")
        self._payer = setting("GS_USER_PROJECT")

    def locate(self, bucket: str, key: str) -> Address:
        path = f"download/storage/v1/b/{bucket}/o/{base.quoted(key, '')}"
        payer = f"&{base.query({'userProject': self._payer})}" if self._payer else ""
        return Address(f"{self.endpoint}/{path}?alt=media{payer}")

    def locate_page(self, bucket: str, prefix: str, deep: bool, token: str) -> Address:
        asked = {"prefix": prefix, "delimiter": "" if deep else "/", "pageToken": token}
        asked |= {"fields": _FIELDS, "userProject": self._payer}
        return Address(f"{self.endpoint}/storage/v1/b/{bucket}/o?{base.query(asked)}")

    def read_page(self, body: bytes, headers: Mapping[str, str]) -> Page:
        page = json.loads(body)
        items = page.get("items") or ()
        keys, etags = [item["name"] for item in items], [item.get("etag", "") for item in items]
        return Page(keys, page.get("prefixes") or [], page.get("nextPageToken") or "", etags)

    def find_credentials(self, afresh: bool) -> Found:
        emulated = self.endpoint != _GOOGLE and not setting("GOOGLE_APPLICATION_CREDENTIALS")
        if emulated or is_true(setting("GS_NO_SIGN_REQUEST")):
            return Found(None)
        if (source := self._kept(afresh) or self._keep(self._default())) is None:
            return Found(None)
        transport = self._library("google.auth.transport.requests").Request()
        with transport.session:
            source.refresh(transport)
        headers: dict[str, str] = {}
        source.apply(headers)
        if source.expiry is None:
            return Found(check_headers(headers))
        expiry = source.expiry.replace(tzinfo=datetime.UTC).timestamp()
        return Found(check_headers(headers), expiry - time.time())

    def _default(self) -> Any:
        auth = self._library("google.auth")
        try:
            return auth.default(_SCOPES)[0]
        except self._library("google.auth.exceptions").DefaultCredentialsError:
            if setting("GOOGLE_APPLICATION_CREDENTIALS"):
                raise
            return None

    def error_code(self, headers: Mapping[str, str], body: str) -> str:
        if "specified bucket does not exist" in body:
            return "NoSuchBucket"
        if "no user project provided" in body:
            return "UserProjectMissing"
        found = re.search(r'"reason":\s*"([A-Za-z]{1,64})"', body)
        return found[1] if found else ""
