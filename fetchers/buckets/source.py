"""Objects and listings of one service, as signed HTTP requests."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Mapping
from xml.etree.ElementTree import ParseError

from aiocache._sizes import KIB, MIB
from aiocache.errors import FetchError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Changed, FirstRequest, Refused, Request, refusal_of
from aiocache.fetchers.buckets.base import Address, Fault, Grant, Page, Service
from aiocache.fetchers.buckets.credentials import Credentials
from aiocache.fetchers.buckets.refusals import explain
from aiocache.fetchers.http import retry
from aiocache.fetchers.http.body import HttpBody
from aiocache.fetchers.http.client import Reply
from aiocache.fetchers.http.connection import Response
from aiocache.fetchers.http.host_limits import Host
from aiocache.fetchers.http.links import Follower, Links
from aiocache.fetchers.http.plain import Listener, PlainRequest
from aiocache.fetchers.http.transfer import Transfer

#: How often one attempt may be sent again, to another region or with other credentials.
_RESENDS = 3
_LONGEST_ERROR = 16 * KIB
_LARGEST_PAGE = 64 * MIB
_BY_STATUS = {401: Fault.STALE, 403: Fault.DENIED}
#: Some services give a failure that may pass a status that says it will not.
_PASSING = {Fault.THROTTLED: 429, Fault.TIMEOUT: 408}


class BucketSource:
    def __init__(self, service: Service, links: Links) -> None:
        self.service = service
        self.client = links.client
        self._links = links
        self.credentials = Credentials(service)

    async def open(self, request: Request) -> HttpBody:
        url, service = request.url, self.service
        try:
            bucket, key = service.split(url)
            if not key or key.endswith("/"):
                raise Refused(f"This names a prefix, not an object. {urls.WHERE_PATTERNS_GO}")
        except Refused as refusal:
            raise refusal_of(url, refusal) from None
        follower = Follower(self._links, request, is_likely=True) if service.redirects else None
        call = _Call(self, url, bucket, functools.partial(service.locate, bucket, key), follower)
        return await HttpBody(self.client, request, call.get, ranges=True).opened()

    def send_plain(
        self, url: str, host: Host, listener: Listener, subject: object, conditions: dict[str, str]
    ) -> PlainRequest | None:
        service, client = self.service, self.client
        if (grant := self.credentials.at_hand()) is None or (
            client.large and client.large.has(url)
        ):
            return None
        if service.redirects and self._links.leads_away(service.endpoint):
            return None
        try:
            bucket, key = service.split(url)
            if not key or key.endswith("/"):
                return None
            address = service.locate(bucket, key)
            headers = client.configured(origin := urls.origin(address.url)) | conditions
            url = service.sign(address, headers, grant.secret)
        except (Refused, ValueError):
            return None  # `open` will say what is wrong.
        return client.send_plain(host, origin, url, headers, listener, subject, (address, grant))

    async def pages(self, root: str, prefix: str, deep: bool) -> AsyncIterator[Page]:
        """`root` is the URL of a bucket, with its slash."""
        service, url, token, seen = self.service, root + prefix, "", set()
        bucket = service.split(root)[0]
        while True:
            locate = functools.partial(service.locate_page, bucket, prefix, deep, token)
            yield (page := await self._page(_Call(self, url, bucket, locate, lists=True)))
            if not (token := page.token):
                return
            if token in seen:
                raise refusal_of(url, "The listing repeats a page. Check the server")
            seen.add(token)

    async def _page(self, call: _Call) -> Page:
        try:
            page = self.service.read_page(await self._read(call), call.headers)
            texts = *page.keys, *page.folders, page.token, *page.etags
            if all(isinstance(each, str) for each in texts):
                return page
        except FetchError:
            if call.code == "EntryNotFound":  # Only the Hub has folders that can be missing.
                return Page([], [], "")
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, ParseError):
            pass
        endpoint = self.service.endpoint
        raise refusal_of(call.url, f"The reply is not a listing. Check the endpoint ({endpoint})")

    async def _read(self, call: _Call) -> bytes:
        for _ in range(_RESENDS):
            body = HttpBody(self.client, Request(call.url), call.get, max_bytes=_LARGEST_PAGE)
            with contextlib.suppress(Changed), contextlib.closing(await body.opened()):
                chunks = []
                while chunk := await body.read():
                    chunks.append(chunk)
                return b"".join(chunks)
        raise refusal_of(call.url, "The listing was cut short each time. Check the network")

    async def close(self) -> None:
        await self.credentials.close()


class _Call:
    """One request, signed anew each time that it is sent."""

    _address: Address
    _grant: Grant

    def __init__(
        self,
        source: BucketSource,
        url: str,
        bucket: str,
        locate: Callable[[], Address],
        follower: Follower | None = None,
        *,
        lists: bool = False,
    ) -> None:
        self.url = url
        #: Of the last reply.
        self.headers: Mapping[str, str] = {}
        self.code = ""
        self._source = source
        self._bucket = bucket
        self._locate = locate
        self._follower = follower
        self._lists = lists
        #: Whether the last request went to another origin than the service's.
        self._is_away = False
        #: The ETag of the cached copy.
        self._held = ""

    async def get(self, url: str, headers: dict[str, str], first: FirstRequest | None) -> Reply:
        client, service = self._source.client, self._source.service
        # Not all of them know If-Range, and the version in every reply is checked anyway.
        headers.pop("If-Range", None)
        resends, self._held = _RESENDS, headers.get("If-None-Match", "")
        while True:
            self._address = self._locate()
            if first is not None and isinstance(first.signed, tuple):
                self._address, self._grant = first.signed
            reply, first = await self._send(headers, first, service.host(url)), None
            if reply.label:
                self._relabel(reply)
            status, self.headers = reply.response.status, reply.response.headers
            if status < 300 or status in (304, 416) or retry.status_may_pass(status):
                return reply
            try:
                body = await _start_of(Transfer(reply.response, client.options))
            except BaseException:
                client.finish(reply)
                raise
            self.code = service.error_code(self.headers, body)
            fault = service.faults.get(self.code) or _BY_STATUS.get(status)
            if self._is_away and not self.code and status in _BY_STATUS:
                fault = Fault.LINK
            if fault in _PASSING:
                reply.response.status = _PASSING[fault]
                return reply
            client.finish(reply)
            if not (resends and await self._is_mended(status, fault, body)):
                raise self._refusal(status, fault)
            resends -= 1

    async def _send(self, headers: dict[str, str], first: FirstRequest | None, host: str) -> Reply:
        source, url = self._source, self._address.url
        if self._follower is None:
            return await source.client.get(url, headers, first, host, self)
        secret = (await source.credentials.current()).secret
        return await self._follower.get(url, headers, first, host, self, secret)

    async def sign(self, url: str, headers: dict[str, str]) -> str:
        self._grant = grant = await self._source.credentials.current()
        address, self._is_away = self._address, False
        if url is not address.url:  # A redirect within the origin.
            address = Address(urls.origin(url) + urls.wire_target(url), address.region)
        return self._source.service.sign(address, headers, grant.secret)

    def follows(self, response: Response) -> bool:
        """The way to another region needs a signature of its own."""
        region, headers = self._address.region, response.headers
        is_held = headers.get("X-Linked-ETag") == self._held != ""
        self._is_away = not is_held and headers.get("x-amz-bucket-region", region) == region
        return self._is_away

    def _relabel(self, reply: Reply) -> None:
        """The Hub's own ETag is a hash of the file. Each of its storage hosts may have another."""
        reply.response.headers["ETag"] = reply.label
        if reply.label == self._held:
            reply.response.status = 304

    async def _is_mended(self, status: int, fault: Fault | None, body: str) -> bool:
        source = self._source
        if fault is Fault.LINK:  # It may have expired while the request waited for its turn.
            return True
        if source.service.moved(self._bucket, self._address, self.headers, body):
            return True
        lacking = self._grant.secret is None and fault is Fault.DENIED
        if lacking or fault is Fault.STALE or status == 401:
            return await source.credentials.renew(self._grant)
        return False

    def _refusal(self, status: int, fault: Fault | None) -> Refused:
        signed = self._grant.secret is not None
        message = explain(self._source.service, fault, status, self.code, signed, self._lists)
        if status == 404 and fault is None and "*" in self.url:
            message = f"There is no object with exactly this name. {urls.WHERE_PATTERNS_GO}"
        # A denial must not pass for a missing object, whose cached copy would be dropped.
        return Refused(message, None if status == 404 and fault is Fault.DENIED else status)


async def _start_of(transfer: Transfer) -> str:
    text = b""
    while len(text) < _LONGEST_ERROR and (more := await transfer.read()):
        text += more
    return text.decode(errors="replace")
