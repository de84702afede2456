"""`az://container/blob`: Azure Blob Storage, in the account that the environment names.

Data Lake's `abfs[s]://container@account.dfs.core.windows.net/blob` names the same blobs.
"""

from __future__ import annotations

import base64
import binascii
import email.utils
import hmac
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar
from urllib.parse import parse_qsl, unquote
from xml.etree import ElementTree

from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused
from aiocache.fetchers.buckets import base
from aiocache.fetchers.buckets.base import Address, Fault, Found, Page, is_true, setting
from aiocache.fetchers.options import check_headers

_VERSION = "2021-12-02"
_SCOPE = "https://storage.azure.com/.default"
#: The standard headers in a shared-key signature, in its order.
_SIGNED = (
    *("Content-Encoding", "Content-Language", "Content-Length", "Content-Md5", "Content-Type"),
    *("Date", "If-Modified-Since", "If-Match", "If-None-Match", "If-Unmodified-Since", "Range"),
)


class Azure(base.Service):
    name, extra, unit = "Azure", "azure", "container"
    login = (
        "Run `az login`, or set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_KEY or"
        " AZURE_STORAGE_SAS_TOKEN"
    )
    permission = "the role Storage Blob Data Reader, or a SAS that may read and list"
    faults: ClassVar[Mapping[str, Fault]] = {
        "AuthenticationFailed": Fault.STALE,
        "BlobArchived": Fault.ARCHIVED,
        "BlobBeingRehydrated": Fault.ARCHIVED,
        "ContainerNotFound": Fault.NO_BUCKET,
        "PublicAccessNotPermitted": Fault.DENIED,
        "ResourceNotFound": Fault.DENIED,  # What a private container tells a stranger.
    }

    def _configure(self) -> None:
        given = _connection()
        named = setting("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
        self._account = given.get("accountname") or named
        endpoint = given.get("blobendpoint") or setting("AZURE_STORAGE_SERVICE_ENDPOINT")
        if not endpoint and not re.fullmatch(r"[a-z0-9]{3,24}", self._account):
            raise ValueError(
                "An Azure URL needs the name of its storage account. Set AZURE_STORAGE_ACCOUNT or"
                " AZURE_STORAGE_CONNECTION_STRING before the cache is opened"
            )
        scheme = given.get("defaultendpointsprotocol", "https")
        usual = f"{scheme}://{self._account}.blob.{given.get('endpointsuffix', 'core.windows.net')}"
        self.endpoint = base.endpoint_from(
            endpoint or usual, "BlobEndpoint or AZURE_STORAGE_SERVICE_ENDPOINT"
        )

    def canonical(self, url: str) -> str:
        if url.startswith("az://"):
            return url
        container, slash, key = url.partition("://")[2].partition("/")
        container, at, host = container.partition("@")
        if at and (account := host.partition(".")[0].lower()) != self._account:
            raise Refused(
                f"The URL is of the account {account[:24]!r}, and this cache reads another. Set"
                " AZURE_STORAGE_ACCOUNT before the cache is opened"
            )
        return f"az://{container}{slash}{key}"

    def split(self, url: str) -> tuple[str, str]:
        return super().split(self.canonical(url))

    def locate(self, bucket: str, key: str) -> Address:
        return Address(f"{self.endpoint}/{bucket}/{base.quoted(key)}")

    def locate_page(self, bucket: str, prefix: str, deep: bool, token: str) -> Address:
        asked = {"restype": "container", "comp": "list", "marker": token}
        asked |= {"prefix": prefix, "delimiter": "" if deep else "/", "include": "metadata"}
        return Address(f"{self.endpoint}/{bucket}?{base.query(asked)}")

    def read_page(self, body: bytes, headers: Mapping[str, str]) -> Page:
        top = ElementTree.fromstring(body)
        if top.tag != "EnumerationResults":
            raise ValueError
        blobs = [blob for blob in top.iterfind("Blobs/Blob") if not _is_folder(blob)]
        etags = [blob.findtext("Properties/Etag", "") for blob in blobs]
        folders = [_name(folder) for folder in top.iterfind("Blobs/BlobPrefix")]
        return Page(list(map(_name, blobs)), folders, top.findtext("NextMarker", ""), etags)

    def find_credentials(self, afresh: bool) -> Found:
        if is_true(setting("AZURE_NO_SIGN_REQUEST")):
            return Found(None)
        given = _connection()
        named = setting("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY")
        if sas := given.get("sharedaccesssignature"):
            return Found(_Sas.of(sas))
        if key := given.get("accountkey") or named:
            return Found(_SharedKey.of(self._account, key))
        if sas := setting("AZURE_STORAGE_SAS_TOKEN"):
            return Found(_Sas.of(sas))
        # A token opens all of its owner's accounts, so it is never sent in the clear.
        return self._token(afresh) if self.endpoint.startswith("https:") else Found(None)

    def _token(self, afresh: bool) -> Found:
        identity = self._library("azure.identity")
        source = self._kept(afresh) or self._keep(identity.DefaultAzureCredential())
        try:
            token = source.get_token(_SCOPE)
        except self._library("azure.core.exceptions").ClientAuthenticationError:
            if setting("AZURE_CLIENT_ID"):
                raise
            return Found(None)
        headers = check_headers({"Authorization": f"Bearer {token.token}"})
        return Found(headers, token.expires_on - time.time())

    def sign(self, address: Address, headers: dict[str, str], secret: Any) -> str:
        headers["X-Ms-Version"] = _VERSION
        headers["X-Ms-Date"] = email.utils.formatdate(usegmt=True)
        if isinstance(secret, _Sas | _SharedKey):
            return secret.sign(address.url, headers)
        return super().sign(address, headers, secret)

    def error_code(self, headers: Mapping[str, str], body: str) -> str:
        return base.element("Code", body)


@dataclass(frozen=True, repr=False)
class _Sas:
    query: str

    @classmethod
    def of(cls, token: str) -> _Sas:
        return cls(token.removeprefix("?"))

    def sign(self, url: str, headers: dict[str, str]) -> str:
        return f"{url}{'&' if '?' in url else '?'}{self.query}"


@dataclass(frozen=True, repr=False)
class _SharedKey:
    account: str
    key: bytes

    @classmethod
    def of(cls, account: str, key: str) -> _SharedKey:
        if not account.isalnum():
            raise ValueError("an account key needs AZURE_STORAGE_ACCOUNT too")
        try:
            return cls(account, base64.b64decode(key, validate=True))
        except binascii.Error:
            raise ValueError("the account key is not base64") from None

    def sign(self, url: str, headers: dict[str, str]) -> str:
        path, _, query = urls.split(url)[1].partition("?")
        own = sorted((n.lower(), v.strip()) for n, v in headers.items() if n.startswith("X-Ms-"))
        lines = ["GET", *(headers.get(name, "") for name in _SIGNED), *map(":".join, own)]
        lines += [f"/{self.account}{path}", *map(":".join, sorted(parse_qsl(query)))]
        mac = hmac.digest(self.key, "\n".join(lines).encode("utf-8", "surrogateescape"), "sha256")
        headers["Authorization"] = f"SharedKey {self.account}:{base64.b64encode(mac).decode()}"
        return url


def _connection() -> dict[str, str]:
    parts = (part.partition("=") for part in setting("AZURE_STORAGE_CONNECTION_STRING").split(";"))
    return {name.strip().lower(): value.strip() for name, _, value in parts}


def _is_folder(blob: ElementTree.Element) -> bool:
    """Without a hierarchical namespace, BlobFuse and Hadoop mark an empty blob as one."""
    marked = any(
        each.tag.lower() == "hdi_isfolder" and is_true(each.text or "")
        for each in blob.iterfind("Metadata/*")
    )
    return marked or blob.findtext("Properties/ResourceType") == "directory"


def _name(item: ElementTree.Element) -> str:
    if (name := item.find("Name")) is None or name.text is None:
        raise ValueError
    return unquote(name.text) if name.get("Encoded") == "true" else name.text
