"""A small object from a plain reply into the tiers, by callbacks alone."""

from __future__ import annotations

from collections.abc import Callable

from aiocache import _trace
from aiocache._core import tracing
from aiocache._core.download.checks import Confirmations, to_ask_about
from aiocache._core.schedule.pending import Outcome, PendingDownload, Priority
from aiocache._core.services import Services
from aiocache.fetchers.base import FirstRequest
from aiocache.fetchers.http.plain import LARGEST, SMALL, PlainRequest
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.log.records import Entry, make_entry, without_name

_NO_CONDITIONS: dict[str, str] = {}
_REQUESTS, _DOWNLOADS, _BYTES = map(int, (Count.requests, Count.downloads, Count.downloaded_bytes))


class PlainDownloads:
    """It calls `arrived` when there is something to publish, and for each download either `finish`
    or `hand_on`."""

    def __init__(
        self,
        services: Services,
        arrived: Callable[[], None],
        finish: Callable[[PendingDownload, Outcome], None],
        hand_on: Callable[[PendingDownload, FirstRequest | None], None],
    ) -> None:
        self._services = services
        self._tiers = services.tiers
        self._arrived = arrived
        self._finish = finish
        self._hand_on = hand_on
        self._confirmations = Confirmations(services, finish, self._start_over)
        services.closers.append(self._confirmations.close)
        limit = services.settings.http.max_bytes
        self._max_bytes = limit if isinstance(limit, int) else LARGEST

    def start(self, download: PendingDownload) -> bool:
        """For the holder of the claim. False if the download needs the general path."""
        target, tiers, host = download.target, self._tiers, download.queue.host
        if target.ticket is None or target.sha256 or download.is_followed or host is None:
            return False
        if tiers.claims.has_ended(target.key, target.ticket):
            return False
        conditions = _NO_CONDITIONS
        if (old := target.old) is not None:
            if old.size > LARGEST or not (conditions := to_ask_about(target, old).conditions()):
                return False
        download.request = self._services.send_plain(target.url, host, self, download, conditions)
        return download.request is not None

    def sending(self, request: PlainRequest) -> None:
        download: PendingDownload = request.subject
        target, tiers = download.target, self._tiers
        tiers.counts[_REQUESTS] += 1
        if tiers.trace_id:
            download.trace_number = tracing.begin_request(tiers, target.url, target.key, False)
            _trace.emit(_trace.SEND, 0, download.trace_number)

    def accepts(self, request: PlainRequest, size: int) -> bool:
        download: PendingDownload = request.subject
        if size > self._max_bytes or download.target.old is not None:
            return False
        if size > SMALL and not download.has_room(size):
            return False
        self._services.note_size(size)
        if download.trace_number:
            _trace.emit(_trace.REPLY, 0, download.trace_number)
        return True

    def received(self, request: PlainRequest, body: memoryview, version: bytes) -> None:
        download: PendingDownload = request.subject
        tiers, key, size = self._tiers, download.target.key, len(body)
        download.request, download.downloaded = None, size
        tiers.counts[_DOWNLOADS] += 1
        tiers.counts[_BYTES] += size
        if download.trace_number:
            _trace.emit(_trace.END, _trace.DONE, download.trace_number, b"", size)
            _trace.emit(_trace.DOWNLOAD, _trace.WHOLE, tiers.trace_id, key, size)
        meta = self._services.label(download.target.url) + version + download.target.since.tag
        entry = make_entry(key, body, meta, download.asked, tiers.flags)  # type: ignore[arg-type]
        publisher = self._services.publisher
        publisher.add(entry, download.version, self._published, request, _is_read_later(download))
        self._arrived()

    def is_known(self, request: PlainRequest, etag: bytes, modified: bytes) -> bool:
        """Only if they match to the byte. The general path judges the others."""
        if (old := request.subject.target.old) is None:
            return False
        known = without_name(old.meta).split(b"\n")
        if not known[0]:
            return modified == known[1]
        return etag == known[0] if etag else not known[1] or modified in (b"", known[1])

    def not_modified(self, request: PlainRequest) -> None:
        download: PendingDownload = request.subject
        download.request = None
        self._tiers.counts[Count.not_modified] += 1
        self._services.freshness.answered(download.target.url)
        if download.trace_number:
            _trace.emit(_trace.REPLY, 0, download.trace_number)
            _trace.emit(_trace.END, _trace.DONE, download.trace_number)
        self._confirmations.add(download, is_last=not self._services.limits.active)

    def _start_over(self, download: PendingDownload) -> None:
        download.target.ticket = None
        self._hand_on(download, None)

    def _published(self, request: PlainRequest, entry: Entry, lane: int | Exception | None) -> None:
        download: PendingDownload = request.subject
        outcome: Outcome
        try:
            outcome = lane if isinstance(lane, Exception) else self._copy(download, entry, lane)
        except MemoryError as error:
            outcome = error
        request.release()
        self._finish(download, outcome)

    def _copy(self, download: PendingDownload, entry: Entry, lane: int | None) -> Entry | None:
        """The entry with bytes of its own, if a waiter or the memory tier has a use for them."""
        tiers = self._tiers
        stays = tiers.stays(lane) or (
            lane == 0 and _is_read_later(download) and tiers.overflow.is_due_on_disk()
        )
        if stays and not download.wants_entry:
            return None
        if not (
            download.wants_entry or download.priority < Priority.BACKGROUND or tiers.memory.budget
        ):
            return None
        entry = Entry(entry.key, bytes(entry.data), *entry[2:])
        if not stays:
            tiers.remember(entry, download.version)
        return entry

    def handed_on(self, request: PlainRequest, first: FirstRequest) -> None:
        download: PendingDownload = request.subject
        download.request, first.number = None, download.trace_number
        self._hand_on(download, first)

    def cancel(self, download: PendingDownload) -> None:
        request, download.request = download.request, None
        assert request is not None
        request.cancel()
        if download.trace_number:
            _trace.emit(_trace.END, _trace.CANCELLED, download.trace_number)


def _is_read_later(download: PendingDownload) -> bool:
    """Whether it is in a window, whose reader will take it from the tiers."""
    return not download.wants_entry and bool(download.waiters) and download.waiters[0].will_read
