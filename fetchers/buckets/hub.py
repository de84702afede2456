"""`hf://datasets/owner/name@revision/path`: files of a repository on the Hugging Face Hub.

Here a bucket is a repository at a revision, spelled `datasets/owner/name@revision`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import unquote

from aiocache.fetchers.base import Refused
from aiocache.fetchers.buckets import base
from aiocache.fetchers.buckets.base import Address, Fault, Found, Page, is_true, setting
from aiocache.fetchers.options import check_headers

_URL = re.compile(
    r"hf://(?:(datasets|models|spaces)/|(?!(?:datasets?|models?|spaces?|buckets|kernels)/))"
    r"(\w[\w.-]*/\w[\w.-]*)(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/*]+))?(?:/(.*))?",
    re.ASCII | re.DOTALL,
)
_NEXT = re.compile(r'<[^>?]*\?([^>]*)>\s*;\s*rel="?next')


def is_repository(url: str) -> bool:
    found = _URL.fullmatch(f"hf{url[2:]}")
    return found is not None and not found[4]


class Hub(base.Service):
    name, extra, unit = "Hugging Face", "hf", "repository"
    redirects = True
    login = "Check the repository's name, and run `hf auth login` or set HF_TOKEN"
    permission = "a token that may read this repository, or gated ones if it is gated"
    faults: ClassVar[Mapping[str, Fault]] = {
        "EgressLimitReached": Fault.ALLOWANCE,
        "GatedRepo": Fault.GATED,
        "RepoNotFound": Fault.NO_BUCKET,
        "RevisionNotFound": Fault.NO_REVISION,
    }

    def _configure(self) -> None:
        given = setting("HF_ENDPOINT") or "https://huggingface.co"
        self.endpoint = base.endpoint_from(given, "HF_ENDPOINT")

    def canonical(self, url: str) -> str:
        return "hf://{}/{}".format(*self.split(url))

    def split(self, url: str) -> tuple[str, str]:
        if not (found := _URL.fullmatch(f"hf{url[2:]}")):
            raise Refused(
                "The URL names no repository. Write hf://datasets/OWNER/NAME@REVISION/PATH, or"
                " models or spaces for datasets. The revision may be left out"
            )
        kind, repository, revision, path = found.groups()
        revision = base.quoted(unquote(revision), "") if revision else "main"
        return f"{kind or 'models'}/{repository}@{revision}", path or ""

    def locate(self, bucket: str, key: str) -> Address:
        repository, _, revision = bucket.removeprefix("models/").partition("@")
        return Address(f"{self.endpoint}/{repository}/resolve/{revision}/{base.quoted(key)}")

    def locate_page(self, bucket: str, prefix: str, deep: bool, token: str) -> Address:
        """The Hub lists whole folders, so a page may have keys that lack the prefix."""
        repository, _, revision = bucket.partition("@")
        folder = base.quoted(prefix.rpartition("/")[0], "")
        url = f"{self.endpoint}/api/{repository}/tree/{revision}/{folder}".removesuffix("/")
        return Address(f"{url}?{token or f'recursive={str(deep).lower()}'}")

    def read_page(self, body: bytes, headers: Mapping[str, str]) -> Page:
        if not isinstance(items := json.loads(body), list):
            raise ValueError
        files = [item for item in items if item["type"] == "file"]
        # A file's ETag is its SHA-256 if it is in LFS, and else its id in git.
        etags = [(item.get("lfs") or item).get("oid", "") for item in files]
        folders = [item["path"] + "/" for item in items if item["type"] == "directory"]
        # Only the query is taken: a mirror's links name the Hub itself.
        more = _NEXT.search(headers.get("Link", ""))
        return Page([item["path"] for item in files], folders, more[1] if more else "", etags)

    def find_credentials(self, afresh: bool) -> Found:
        if is_true(setting("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
            return Found(None)
        token = setting("HF_TOKEN") or self._library("huggingface_hub").get_token()
        return Found(check_headers({"Authorization": f"Bearer {token}"}) if token else None)

    def error_code(self, headers: Mapping[str, str], body: str) -> str:
        code = headers.get("X-Error-Code", "")
        return code if re.fullmatch(r"[A-Za-z]{1,64}", code) else ""
