"""The driver's side of a prefetch: batches to the nodes that own them, and their replies.

The caller's thread reads the list, which may block for ever, so replies are handled in a thread of
their own. A prefetch has three passes: the list; under `partition`, what lost nodes had finished;
and an audit of all of it, since later objects may have evicted earlier ones. What has been done is
spooled to a nameless file for the last two, so the length of the list costs no memory.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import json
import os
import queue
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from aiocache._core.keys import Keys
from aiocache.cluster._ledger import MOST_OBJECTS, Ledger
from aiocache.cluster._members import Members
from aiocache.cluster._messages import Outcome, Pulse, Tally, Wanted
from aiocache.cluster._placement import fingerprint
from aiocache.cluster._ray import GONE, failure_on
from aiocache.errors import CacheError

OnFailure = Callable[[str, str | None, Exception], None]

#: Nodes are asked for their progress this often, or less so as to keep to so many calls a second.
#: It is also the longest that a batch waits to be filled.
_PULSE, _PULSES = 0.5, 200


class Dispatcher:
    """Call `run` once, and `close` whatever happens. The figures may be read from any thread."""

    def __init__(self, members: Members, keys: Keys, on_failure: OnFailure) -> None:
        self._members = members
        self._keys = keys
        self._on_failure = on_failure
        self._ledger = Ledger(members.names)
        self._auditing = self._reading = self._calling_the_roll = False
        self._error: Exception | None = None
        self._closed = False
        #: Guards all of the state, and tells of each reply.
        self._changed = threading.Condition()
        self._replies: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._pulsing: set[int] = set()
        self._arriving = [0] * len(members.nodes)
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._listener = threading.Thread(target=self._listen, name="aiocache-nodes", daemon=True)
        self._listener.start()

    def tally(self) -> Tally:
        return self._ledger.total()

    def arriving(self) -> int:
        return sum(self._arriving)

    def is_overfull(self) -> bool:
        """Whether some node has been given more than its budget."""
        everything = self.tally()
        return any(
            (everything if self._members.replicate else own).downloaded_bytes > room.budget
            for own, room in zip(self._ledger.tallies, self._members.rooms, strict=True)
        )

    def lost(self) -> list[str]:
        members = self._members
        return members.absent + [members.nodes[node].label for node in sorted(self._ledger.lost)]

    def run(self, batches: Iterable[list[Wanted]]) -> None:
        self._pass(batches)
        ledger, redone = self._ledger, set[int]()
        while not self._members.replicate and (fresh := self._call_the_roll() - redone):
            redone |= fresh
            for node in fresh:
                ledger.undo(node)
            self._pass(self._spooled(fresh))
        self._auditing = True
        ledger.fix_batch_size(MOST_OBJECTS)
        self._pass(self._spooled(set(range(len(self._members.nodes))) - redone))
        self._call_the_roll()

    def _pass(self, batches: Iterable[list[Wanted]]) -> None:
        self._reading = True
        for batch in batches:
            entries = [(each, fingerprint(self._keys, each[0])) for each in batch]
            with self._changed:
                self._wait(lambda: self._ledger.has_room)
                self._ledger.add(entries)
                self._send()
        with self._changed:
            self._reading = False
            self._send()
            self._wait(lambda: self._ledger.is_idle)

    def _call_the_roll(self) -> frozenset[int]:
        """The nodes that have been lost, up to this moment."""
        with self._changed:
            self._calling_the_roll = True  # Or one round of pulses might follow another for ever.
            self._wait(lambda: not self._pulsing)
            self._take_pulses()
            self._wait(lambda: not self._pulsing)
            self._calling_the_roll = False
            return self._ledger.lost

    def _wait(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._error or condition())
        if self._error is not None:
            raise self._error

    def _spooled(self, owners: Collection[int]) -> Iterator[list[Wanted]]:
        """What these nodes had finished by now. More may be written meanwhile."""
        with self._changed:
            end = self._spool.seek(0, os.SEEK_END)
        offset = 0
        while offset < end:
            with self._changed:
                self._spool.seek(offset)
                line = self._spool.readline()
            offset += len(line)
            owner, entries = json.loads(line)
            if owner in owners:
                yield [(url, digest) for url, digest in entries]

    def _send(self, *, overdue: bool = False) -> None:
        for number, node, wanted in self._ledger.orders(short=overdue or not self._reading):
            agent = self._members.agents[node]
            call = (agent.audit if self._auditing else agent.fill).remote(wanted, self._ledger.lost)
            self._expect(call, node, functools.partial(self._settle, number))

    def _take_pulses(self) -> None:
        for node, agent in enumerate(self._members.agents):
            if node not in self._ledger.lost:
                self._pulsing.add(node)
                self._expect(agent.pulse.remote(), node, self._note_pulse)

    def _expect(self, call: Any, node: int, handle: Callable[[int, Any], None]) -> None:
        def receive(reply: concurrent.futures.Future[Any]) -> None:
            if (error := reply.exception()) is None:
                handle(node, reply.result())
            elif isinstance(error, GONE):
                self._lose(node)
            else:
                raise failure_on(self._members.nodes[node], error) from error

        # This runs in a thread of Ray's, which must not wait for our lock.
        call.future().add_done_callback(lambda reply: self._replies.put(lambda: receive(reply)))

    def _settle(self, number: int, node: int, outcome: Outcome) -> None:
        if not self._ledger.settle(number, outcome):
            return
        self._arriving[node] = max(0, self._arriving[node] - outcome.tally.downloaded_bytes)
        if outcome.done:
            self._spool.seek(0, os.SEEK_END)
            self._spool.write(json.dumps([node, outcome.done]).encode() + b"\n")
        for failure in outcome.failures:
            self._on_failure(*failure)
        for other in outcome.unreachable:
            self._lose(other)

    def _note_pulse(self, node: int, pulse: Pulse) -> None:
        self._pulsing.discard(node)
        self._arriving[node] = pulse.arriving
        self._members.warn(node, pulse.warnings)

    def _lose(self, node: int) -> None:
        self._pulsing.discard(node)
        self._arriving[node] = 0
        if node not in self._ledger.lost:
            self._ledger.lose(node)
            self._members.dismiss(node)
        if not self._ledger.has_nodes:
            raise CacheError(
                "Every node has been lost. What they fetched is kept: run this again when the"
                " cluster is back."
            )

    def _listen(self) -> None:
        interval, due = max(_PULSE, len(self._members.nodes) / _PULSES), 0.0
        while not self._closed and self._error is None:
            reply = None
            with contextlib.suppress(queue.Empty):
                reply = self._replies.get(timeout=max(0.0, due - time.monotonic()))
            with self._changed:
                try:
                    if reply is not None:
                        reply()
                    if self._closed:
                        return
                    if overdue := time.monotonic() > due:
                        due = time.monotonic() + interval
                        if not (self._pulsing or self._calling_the_roll):
                            self._take_pulses()
                    self._send(overdue=overdue)
                except Exception as error:
                    self._error = error
                self._changed.notify_all()

    def close(self) -> None:
        self._closed = True
        self._replies.put(lambda: None)
        self._listener.join(1.0)
        self._spool.close()
