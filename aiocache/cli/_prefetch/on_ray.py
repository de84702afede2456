"""`prefetch --ray`: the backend that fetches on a cluster's nodes."""

from __future__ import annotations

import contextlib
import signal
import socket
import sys
import urllib.parse
from collections.abc import Iterable
from typing import Any

from aiocache._sizes import format_size
from aiocache.cli import _signals
from aiocache.cli._output import plural
from aiocache.cli._prefetch.backends import OnFailure, Summary
from aiocache.cli._prefetch.failures import Failure
from aiocache.cli._progress import Counts
from aiocache.cli._url_lists.entries import Entry
from aiocache.errors import CacheError

try:
    from aiocache.cluster import _ray
    from aiocache.cluster._cache_spec import CacheSpec
    from aiocache.cluster._driver import AgentPool, Dispatcher
except ImportError as error:
    raise CacheError(str(error)) from error

__all__ = ["CacheSpec", "RayBackend"]

_CONNECT_TIMEOUT, _MAX_NAMED = 10.0, 10


class RayBackend:
    counts_entries = True

    def __init__(self, flags: dict[str, Any], spec: CacheSpec, on_failure: OnFailure) -> None:
        self._placement = flags["placement"] or "replicate"
        resource = flags["resource"] or "CPU"
        with contextlib.ExitStack() as exits:
            # Until it is shut down, Ray prints its news, such as a node's death, on our stdout.
            exits.enter_context(contextlib.redirect_stdout(sys.stderr))
            exits.callback(_ray.ray.shutdown)
            _connect(flags["ray"])
            self._pool = AgentPool(spec, self._placement, flags["tar"], resource)
            exits.callback(self._pool.close)
            self._dispatcher = Dispatcher(
                self._pool, spec.keys(), lambda *f: on_failure(Failure.of(*f))
            )
            exits.callback(self._dispatcher.close)
            self._exits = exits.pop_all()
        self.room = min(self._pool.rooms, key=lambda room: room.budget)

    def counts(self) -> Counts:
        totals = vars(self._dispatcher.totals()) | {"arriving": self._dispatcher.arriving()}
        return Counts(*(totals[name] for name in Counts._fields))

    def is_overfull(self) -> bool:
        return self._dispatcher.is_overfull()

    def run(self, batches: Iterable[list[Entry]]) -> None:
        self._dispatcher.run(batches)

    def summary(self) -> Summary:
        totals, lost = self._dispatcher.totals(), self._dispatcher.lost()
        nodes = len(self._pool.nodes)
        fields = {"placement": self._placement, "nodes": nodes, "lost_nodes": lost}
        fields |= {"copied": totals.copied, "copied_bytes": totals.copied_bytes}
        how = "Replicated on" if self._pool.replicate else "Partitioned over"
        lines = [
            f"{how} {plural(nodes, 'node')}, with {plural(totals.copied, 'copy', 'copies')}"
            f" ({format_size(totals.copied_bytes)}) between them."
        ]
        if lost:
            lines.append(
                f"Lost {plural(len(lost), 'node')}: {', '.join(lost[:_MAX_NAMED])}"
                f"{', ...' * (len(lost) > _MAX_NAMED)}. Run it again on the nodes that will train."
            )
        return Summary(not lost, fields, lines)

    def close(self) -> None:
        self._exits.close()


def _connect(address: str) -> None:
    _check_address(address)
    handlers = {number: signal.getsignal(number) for number in _signals.ENDING}
    try:
        _ray.connect(address, logging_level="error", log_to_driver=False)
    finally:
        for number, handler in handlers.items():  # Ray puts in its own.
            signal.signal(number, handler)


def _check_address(address: str) -> None:
    """Ray tries a wrong address for minutes, and takes "local" as an order to start a cluster."""
    if address == "auto":
        return
    try:
        parts = urllib.parse.urlsplit(f"//{address}")
        place = (parts.hostname, parts.port) if parts.port and not parts.path else None
    except ValueError:
        place = None
    if place is None:
        raise CacheError(
            f"--ray takes auto, or the HOST:PORT that `ray start --head` printed, not {address!r}."
            " Run the command on one of the cluster's nodes, as with `ray job submit`."
        )
    try:
        socket.create_connection(place, _CONNECT_TIMEOUT).close()
    except OSError as error:
        raise CacheError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Check the address"
            " with `ray status`."
        ) from None
