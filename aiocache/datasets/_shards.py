from __future__ import annotations

import contextlib
import operator
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from aiocache._core import seam
from aiocache._core.runners import drive
from aiocache._sync import SyncCache
from aiocache.datasets import _shard_ranks as job
from aiocache.datasets._errors import ErrorPolicy, OnError, Skipping
from aiocache.datasets._remote import default_cache
from aiocache.datasets._shard_feed import Cursor, Feed
from aiocache.datasets._shard_pass import Pass, Progress
from aiocache.datasets._shard_plan import Order, Plan, Seat, draw
from aiocache.datasets._shard_specs import ShardList, Shards
from aiocache.datasets._shareable import SharedEpoch, is_starting_worker
from aiocache.datasets._tar_indexer import Indexer
from aiocache.errors import CacheWarning
from aiocache.fetchers.tar_samples import Naming, Sample, checked_transform
from aiocache.fetchers.urls import is_literal

_STATE_FORMAT = 1
_HOW_TO_COUNT = (
    "Write a manifest with `aiocache index` and pass its URL in place of the shards', or pass"
    " index=True to read and index them all first."
)


class _Position(NamedTuple):
    epoch: int
    seat: Seat
    counted: bool
    progress: Progress


class ShardDataset:
    """An iterable dataset over WebDataset shards. An item is a sample, or `transform(sample)`.

    It splits the shards over ranks and workers. With sample counts, every rank yields the same
    number of batches and `len` is that rank's number of samples.

    Args:
        urls: A shard spec, a list of them, or the URL of a manifest.
        cache: By default, the default cache with `policy="epoch"`.
        shuffle: Mix the shards, and the samples through a buffer of `buffer_size` in each worker.
        seed: With the epoch, it decides the order. It must be the same on every rank.
        batch_size: The DataLoader's, which does the batching. Every batch is then full.
        remainder: "pad" the last batches with repeated samples, or "drop" what does not fill them.
        on_error: "raise", "skip" a bad sample or the rest of a bad shard, or a function of the
            exception that returns True to skip and False to stop. With counts, others replace
            what is skipped.
        index: True indexes the shards that no manifest counts. None uses the indexes in the cache
            if all are there and the job is known to run on one machine. False never uses them.
        last_dot, select, rename, views: As for `iter_samples`.
    """

    def __init__(
        self,
        urls: Shards,
        *,
        cache: SyncCache | None = None,
        transform: Callable[[Sample], Any] | None = None,
        shuffle: bool = False,
        buffer_size: int = 1000,
        seed: int = 0,
        batch_size: int | None = None,
        remainder: Literal["pad", "drop"] = "pad",
        on_error: OnError = "raise",
        index: bool | None = None,
        last_dot: bool = False,
        select: Callable[[str], object] | None = None,
        rename: Callable[[str], str] | None = None,
        views: bool = False,
    ) -> None:
        self._order = _checked_order(shuffle, buffer_size, seed, batch_size, remainder)
        self._errors = ErrorPolicy(on_error, "skip")
        self.cache = default_cache() if cache is None else cache
        if not isinstance(self.cache, SyncCache):
            raise TypeError(f"A dataset needs a SyncCache, not {type(cache).__name__}.")
        self.transform = checked_transform(transform)
        self._views = views
        self._indexer = indexer = Indexer(self.cache, Naming(last_dot, select, rename))
        self._shards = drive(ShardList(seam.operations(self.cache), urls).all())
        self._names = f"{draw(*(_last_name(shard.url) for shard in self._shards)):x}"
        self._counts: list[int] | None = None
        self._epoch = SharedEpoch()
        self._ranks: tuple[int, int] | None = None
        self._warned = False
        #: Where the latest pass is, and where the next must start.
        self._position: _Position | None = None
        self._loaded: _Position | None = None
        listed = all(indexer.counts_hold(shard) or shard.published for shard in self._shards)
        #: Whether any counts are owed to this machine's cache, which another's may not match.
        self._by_chance = not (index or listed)
        ranks = 1
        with contextlib.suppress(ValueError):  # The launcher may be yet to set the rank.
            ranks = job.rank_and_ranks()[1]
        may_look = index is None and job.is_one_machine(ranks)
        if not self._by_chance or (may_look and indexer.knows_all(self._shards)):
            self._count()
        self._warn_if_uncounted(ranks)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # A DataLoader asks `isinstance(dataset, IterableDataset)`, which asks this. It is the one
        # moment at which torch is sure to have been imported, without our importing it.
        if base := getattr(sys.modules.get("torch.utils.data.dataset"), "IterableDataset", None):
            base.register(ShardDataset)
        return type(self)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        ranks = self._rank_and_ranks() if is_starting_worker() else None
        return {**vars(self), "_ranks": ranks, "_position": None}

    def _count(self) -> None:
        def passes_over(error: Exception) -> bool:
            return self._errors.passes_over(error, self.cache)

        self._shards = self._indexer.count_all(self._shards, passes_over)
        self._counts = [shard.samples or 0 for shard in self._shards]

    def _counts_for(self, ranks: int) -> list[int] | None:
        """Ranks that did not all have them would each split the epoch their own way."""
        return None if self._by_chance and not job.is_one_machine(ranks) else self._counts

    def _rank_and_ranks(self) -> tuple[int, int]:
        return self._ranks or job.rank_and_ranks()

    def _seat(self) -> Seat:
        return Seat(*self._rank_and_ranks(), *job.worker_and_workers())

    def _warn_if_uncounted(self, ranks: int) -> None:
        if ranks > 1 and self._counts_for(ranks) is None and not self._warned:
            self._warned = True
            warnings.warn(
                f"The shards' sample counts are not known, so the {ranks} ranks may yield different"
                f" numbers of batches, and the job may hang. {_HOW_TO_COUNT}",
                CacheWarning,
                stacklevel=3,
            )

    def __len__(self) -> int:
        ranks = self._rank_and_ranks()[1]
        if (counts := self._counts_for(ranks)) is None:
            raise TypeError(f"This ShardDataset has no length without counts. {_HOW_TO_COUNT}")
        return self._order.batches_per_rank(sum(counts), ranks) * self._order.batch_size

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Call it on every rank before each epoch. Workers hear of it, persistent ones too."""
        self._epoch.value = epoch
        if self._position is not None and self._position.epoch != epoch:
            self._position = None
        if self._loaded is not None and self._loaded.epoch != epoch:
            self._loaded = None

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: a loader may ask for the state before it asks for a sample.
        loaded, self._loaded = self._loaded, None
        seat, order = self._seat(), self._order
        if loaded is not None:
            _agree("rank and worker", _described(loaded.seat), _described(seat))
        if not seat.worker:
            self._warn_if_uncounted(seat.ranks)
        epoch = self._epoch.value if loaded is None else loaded.epoch
        counts = self._counts_for(seat.ranks)
        if loaded is not None:
            counts = self._counts if loaded.counted else None
        plan = Plan(order, epoch, seat, len(self._shards), counts)
        start = Cursor(sample=plan.first, left=-1 if plan.quota is None else plan.quota)
        progress = Progress(start) if loaded is None else loaded.progress
        self._position = _Position(epoch, seat, counts is not None, progress)
        return Pass(
            Feed(self._indexer, self._shards, self._views, plan, progress.cursor),
            progress,
            plan.quota,
            order.buffer_size,
            draw(order.seed, epoch, seat.rank, seat.worker),
            self.transform,
            Skipping(self._errors, self.cache),
        ).run()

    def state_dict(self) -> dict[str, Any]:
        """How far this process has come: numbers and names only. With workers, ask the
        StatefulDataLoader, which asks each of them."""
        state = {"format": _STATE_FORMAT, "settings": self._settings(), "epoch": self._epoch.value}
        position = self._loaded or self._position
        if position is None:
            return state
        epoch, seat, counted, progress = position
        samples = sum(self._counts or ()) if counted else -1
        return {**state, "epoch": epoch, "seat": list(seat), "samples": samples, **progress.save()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass goes on from there, unless `set_epoch` has asked for a later epoch."""
        if (
            not isinstance(state, dict)
            or state.get("format") != _STATE_FORMAT
            or "epoch" not in state
        ):
            raise ValueError(
                f"This is not a ShardDataset's state of format {_STATE_FORMAT}. If a newer aiocache"
                " saved it, upgrade aiocache-loader."
            )
        self._loaded = self._position = None
        if state["epoch"] < self._epoch.value:
            return
        if "seat" in state:
            for name, value in self._settings().items():
                _agree(name, state["settings"][name], value)
            if counted := state["samples"] >= 0:
                self._by_chance = False  # Every rank's state asks for them.
                if self._counts is None:
                    self._count()
                _agree("number of samples", state["samples"], sum(self._counts or ()))
            self._loaded = _Position(
                state["epoch"], Seat(*state["seat"]), counted, Progress.load(state)
            )
        self._epoch.value = state["epoch"]

    def _settings(self) -> dict[str, Any]:
        shards = f"{len(self._shards)} with names that hash to {self._names}"
        return {
            **self._order._asdict(),
            "shards": shards,
            "last_dot": self._indexer.naming.last_dot,
        }


def _checked_order(
    shuffle: bool, buffer_size: int, seed: int, batch_size: int | None, remainder: str
) -> Order:
    if shuffle not in (False, True):
        raise ValueError(f"shuffle={shuffle!r} must be True or False. The size is buffer_size=.")
    if remainder not in ("pad", "drop"):
        raise ValueError(f'remainder={remainder!r} is not known. Use "pad" or "drop".')
    if operator.index(buffer_size) < 0:
        raise ValueError(f"buffer_size={buffer_size!r} must be 0 or more samples.")
    if batch_size is not None and operator.index(batch_size) < 1:
        raise ValueError(f"batch_size={batch_size!r} must be None, or 1 or more samples.")
    held = max(1, int(buffer_size)) if shuffle else 1
    return Order(bool(shuffle), held, operator.index(seed), int(batch_size or 1), remainder)


def _last_name(url: str) -> str:
    """Shards may move, and be signed anew, between a checkpoint and its use."""
    return (url if is_literal(url) else re.split(r"[?#]", url)[0]).rpartition("/")[2]


def _described(seat: Seat) -> str:
    return f"rank {seat.rank} of {seat.ranks}, worker {seat.worker} of {seat.workers}"


def _agree(what: str, saved: object, present: object) -> None:
    if saved != present:
        raise ValueError(
            f"The state was saved with {what} = {saved}, but now it is {present}. To resume"
            " mid-epoch, keep these as they were and give each rank its own state. Or start at the"
            " next epoch."
        )
