"""`prefetch --ray`: the nodes of a cluster as the crew."""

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
from aiocache.cli._prefetch.failures import Failure
from aiocache.cli._prefetch.workers import OnFailure, Verdict
from aiocache.cli._progress import Counts
from aiocache.cli._url_lists.entries import Entry
from aiocache.errors import CacheError

try:
    from aiocache.cluster import _ray
    from aiocache.cluster._dispatch import Dispatcher
    from aiocache.cluster._members import Members
    from aiocache.cluster._recipe import Recipe
except ImportError as error:
    raise CacheError(str(error)) from error

__all__ = ["Nodes", "Recipe"]

_KNOCK, _NAMED = 10.0, 10


class Nodes:
    def __init__(self, flags: dict[str, Any], recipe: Recipe, on_failure: OnFailure) -> None:
        self._placement = flags["placement"] or "replicate"
        resource = flags["resource"] or "CPU"
        with contextlib.ExitStack() as exits:
            # Until it is shut down, Ray prints its news, such as a node's death, on our stdout.
            exits.enter_context(contextlib.redirect_stdout(sys.stderr))
            exits.callback(_ray.ray.shutdown)
            _connect(flags["ray"])
            self._members = Members(recipe, self._placement, flags["tar"], resource)
            exits.callback(self._members.close)
            self._dispatcher = Dispatcher(
                self._members, recipe.keys(), lambda *f: on_failure(Failure.of(*f))
            )
            exits.callback(self._dispatcher.close)
            self._exits = exits.pop_all()
        self.room = min(self._members.rooms, key=lambda room: room.budget)

    def counts(self) -> Counts:
        tally = vars(self._dispatcher.tally()) | {"arriving": self._dispatcher.arriving()}
        return Counts(*(tally[name] for name in Counts._fields))

    def is_overfull(self) -> bool:
        return self._dispatcher.is_overfull()

    def run(self, batches: Iterable[list[Entry]]) -> None:
        self._dispatcher.run(batches)

    def verdict(self) -> Verdict:
        tally, lost = self._dispatcher.tally(), self._dispatcher.lost()
        nodes = len(self._members.nodes)
        fields = {"placement": self._placement, "nodes": nodes, "lost_nodes": lost}
        fields |= {"copied": tally.copied, "copied_bytes": tally.copied_bytes}
        how = "Replicated on" if self._members.replicate else "Partitioned over"
        lines = [
            f"{how} {plural(nodes, 'node')}, with {plural(tally.copied, 'copy', 'copies')}"
            f" ({format_size(tally.copied_bytes)}) between them."
        ]
        if lost:
            lines.append(
                f"Lost {plural(len(lost), 'node')}: {', '.join(lost[:_NAMED])}"
                f"{', ...' * (len(lost) > _NAMED)}. Run it again on the nodes that will train."
            )
        return Verdict(not lost, fields, lines)

    def close(self) -> None:
        self._exits.close()


def _connect(address: str) -> None:
    _knock(address)
    handlers = {number: signal.getsignal(number) for number in _signals.ENDING}
    try:
        _ray.connect(address, logging_level="error", log_to_driver=False)
    finally:
        for number, handler in handlers.items():  # Ray puts in its own.
            signal.signal(number, handler)


def _knock(address: str) -> None:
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
        socket.create_connection(place, _KNOCK).close()
    except OSError as error:
        raise CacheError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Check the address"
            " with `ray status`."
        ) from None
