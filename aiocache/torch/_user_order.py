"""The order of a sampler that the user gave.

A pass is resumed from the sampler's own state if it has one. Otherwise the sampler goes through
the epoch again, from the same random state, and the batches already delivered are left out unread.
"""

from __future__ import annotations

import base64
import collections
import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_intdigest

from aiocache.datasets import Lookahead
from aiocache.datasets._frameworks import callers, wrapping
from aiocache.datasets._frameworks.ranks import Ranks
from aiocache.datasets._lookahead.plan import hashable
from aiocache.datasets._order.permutation import draw
from aiocache.datasets._passes import Tally, check_state, check_unchanged
from aiocache.torch._orders import Order

_KIND = "sampler"
#: More than any loader has drawn and not delivered.
_SNAPSHOTS = 4096


class _Snapshot(NamedTuple):
    """How things stood when a batch had been drawn."""

    #: Of each batch's first index, so far.
    checksum: int = 0
    sampler: Any = None


@dataclasses.dataclass
class _Notes:
    """What a pass's state is made from."""

    start: _Snapshot
    random: str | None
    drawn: int = 0
    snapshots: collections.deque[_Snapshot] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_SNAPSHOTS)
    )

    def of(self, batches: Iterator[tuple[Any, Any]]) -> Iterator[list[Any]]:
        for batch, state in batches:
            self.snapshots.append(_Snapshot(_added(self.after(self.drawn).checksum, batch), state))
            self.drawn += 1
            yield batch

    def after(self, batches: int) -> _Snapshot:
        return self.snapshots[batches - 1 - self.drawn] if batches and self.drawn else self.start


class UserOrder(Order):
    def __init__(self, lookahead: Lookahead, seed: int) -> None:
        self._lookahead, self._seed = lookahead, seed
        self._source: Any = lookahead.batch_sampler
        self._ranks = Ranks(None, None)
        self.counter = lookahead._epochs.counter
        #: The random state from which the latest pass drew its order, and that pass's epoch.
        self._random: str | None = None
        self._random_epoch = 0
        self._start = _Snapshot()

    def set_epoch(self, epoch: int) -> None:
        self._lookahead.set_epoch(epoch)

    def split_as(self, wrapper: wrapping.Splitting) -> Any:
        from aiocache.datasets._frameworks.accelerate import Delegating

        sampler, job = self._lookahead.batch_sampler, wrapper.job
        self._ranks.of_framework = job
        if job.ranks > 1 and not wrapping.is_split(sampler):
            wrapping.seed_alike(sampler, self._seed)
            shard = Delegating(self._lookahead, job.ranks, job.rank, *wrapper[1:])
            self._source = shard.own_batches()
            return shard
        return None

    def steps(self, by_torch: Callable[[], int]) -> int:
        return len(self._source)

    def real_in_last_step(self, size: int) -> int:
        sampler = wrapping.innermost(self._source)
        if getattr(self._source, "drop_last", False) or not hasattr(sampler, "__len__"):
            return 0
        if callers.is_a(sampler, "DistributedSampler"):
            return 0 if sampler.drop_last else len(sampler.dataset) % size
        is_of_samples = sampler is not self._lookahead.batch_sampler
        return len(sampler) % size if is_of_samples and not wrapping.is_split(sampler) else 0

    def _stateful(self) -> Any:
        """The outermost sampler that has a state of its own."""
        return next((each for each in self._chain() if hasattr(type(each), "state_dict")), None)

    def _chain(self) -> Iterator[Any]:
        return wrapping.chain(self._lookahead.batch_sampler)

    def _generator(self) -> Any:
        """The one that the sampler draws from, if it is one of torch's random samplers."""
        for each in self._chain():
            if (generator := getattr(each, "__dict__", {}).get("generator", 0)) is None:
                return torch.default_generator
            if isinstance(generator, torch.Generator):
                return generator
        return None

    def begin(self, tally: Tally) -> Iterator[list[Any]]:
        (counter := self.counter).settle()
        is_again = counter.tally is None or counter.tally.is_peek
        if any(isinstance(each, Lookahead) for each in self._chain()):
            counter.begin(tally)  # Lightning has wrapped it for prediction.
            return (batch for batch in self._source)
        self._lookahead._epochs.begin(tally, self._lookahead._planner.node)
        if not is_again or counter.epoch != self._random_epoch:
            self._random, self._random_epoch = None, counter.epoch
        stateful = self._stateful()
        if not counter.start:
            self._start = _Snapshot()
        elif stateful is not None:
            stateful.load_state_dict(copy.deepcopy(self._start.sampler))
        tally.notes = notes = _Notes(self._start, self._random)

        def sampler_state() -> Any:
            return None if stateful is None else copy.deepcopy(stateful.state_dict())

        batches = self._from_start(notes, resumes_itself=stateful is not None)
        return notes.of(self._lookahead._ahead_of(batches, sampler_state))

    def _from_start(self, notes: _Notes, *, resumes_itself: bool) -> Iterator[Any]:
        skipped, checksum = (0, self._start.checksum) if resumes_itself else (self.counter.start, 0)
        with self._same_draws():
            batches = iter(self._source)
            for batch in itertools.islice(batches, skipped):
                checksum = _added(checksum, batch)
            first = list(itertools.islice(batches, 1))
        if skipped and self._start.checksum not in (0, checksum):
            raise ValueError(
                "The sampler does not give the order in which this state was saved, so the rest of"
                " the epoch is not known. Make its order follow from set_epoch or a generator, or"
                " give it state_dict and load_state_dict."
            )
        notes.start, notes.random = self._start._replace(checksum=checksum), self._random
        yield from itertools.chain(first, batches)

    @contextlib.contextmanager
    def _same_draws(self) -> Iterator[None]:
        """Draw as the pass that this one repeats did, if there is one."""
        if (generator := self._generator()) is None:
            yield
            return
        before = generator.get_state()
        if is_repeat := self._random is not None:
            saved = bytearray(base64.b64decode(self._random))
            generator.set_state(torch.frombuffer(saved, dtype=torch.uint8))
        else:
            self._random = _encoded(generator)
        yield
        if is_repeat and generator is torch.default_generator:
            generator.set_state(before)

    def _fixed(self) -> dict[str, Any]:
        node = self._lookahead._planner.node
        data = draw(node.identity()) if hasattr(node.dataset, "__len__") else 0
        return {
            "data": f"{data:016x}",
            "world_size": self._ranks.job().ranks,
            "batch_size": getattr(self._source, "batch_size", None),
        }

    def state_dict(self) -> dict[str, Any]:
        counter, fixed = self.counter, self._fixed()
        counter.settle()
        random = self._random if counter.epoch == self._random_epoch else None
        notes = (counter.tally and counter.tally.notes) or _Notes(self._start, random)
        done = counter.tally.delivered if counter.tally else 0
        is_finished = bool(counter.tally and counter.tally.is_finished)
        snapshot, random, generator = notes.after(done), notes.random, self._generator()
        if is_finished or random is None:  # The next pass draws from where the generator is now.
            random = None if generator in (None, torch.default_generator) else _encoded(generator)
        return {
            "kind": _KIND,
            "format": 1,
            **fixed,
            "epoch": counter.epoch + is_finished,
            "batches": 0 if is_finished else counter.start + done,
            "random": random,
            # Each rank's differs, and a framework may give one rank's state to all.
            "checksum": snapshot.checksum if fixed["world_size"] == 1 else 0,
            "sampler": copy.deepcopy(snapshot.sampler),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_state(state, _KIND, ("epoch", "batches", "checksum"))
        check_unchanged(state, self._fixed(), "With your own sampler, it must stay the same.")
        self._lookahead._epochs.load(state["epoch"], state["batches"])
        self._random, self._random_epoch = state["random"], state["epoch"]
        self._start = _Snapshot(state["checksum"], state["sampler"])
        if not state["batches"] and state["sampler"] is not None:  # It had reached its end.
            self._stateful().load_state_dict(copy.deepcopy(state["sampler"]))
            next(iter(self._source), None)


def _added(checksum: int, batch: Any) -> int:
    """53 bits, which any JSON reader keeps."""
    first = hashable(batch[:1]) if hasattr(batch, "__getitem__") else ()
    plain = [each for each in first if isinstance(each, int | str)]
    return xxh3_64_intdigest(repr(plain).encode(), checksum) >> 11


def _encoded(generator: Any) -> str:
    return base64.b64encode(generator.get_state().numpy().tobytes()).decode()
