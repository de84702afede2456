"""`ShardDataset`, what it learns of the DataLoader that reads it, and how its workers agree on
the epoch.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import struct
import sys
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any, Literal, NamedTuple

from aiocache._core.client import Client, drive
from aiocache._formats.tar_samples import NamingRules, Sample, checked_transform
from aiocache._process.shareable import SharedBuffer, check_epoch, is_starting_worker
from aiocache._sync import SyncCache
from aiocache.datasets._frameworks import callers, wrapping
from aiocache.datasets._frameworks.ranks import Job, Ranks, this_worker
from aiocache.datasets._on_error import ErrorPolicy, OnError, Skipping
from aiocache.datasets._order.permutation import draw
from aiocache.datasets._passes import check_unchanged, is_wrappers_count, lightning_epoch
from aiocache.datasets._remote import default_cache
from aiocache.datasets._shards.assignment import Assignment, OrderSettings, PassSettings, WorkerId
from aiocache.datasets._shards.indexer import Indexer
from aiocache.datasets._shards.specs import ShardList, Shards, last_name
from aiocache.datasets._shards.worker_pass import AssignmentReader, Cursor, Progress, WorkerPass
from aiocache.errors import CacheWarning

_STATE_FORMAT = 2
_HOW_TO_RESUME = (
    "To resume mid-epoch, keep these as they were and give each rank its own state. Or start at the"
    " next epoch."
)
_HOW_TO_COUNT = (
    "Write a manifest with `aiocache index` and pass its URL in place of the shards', or pass"
    " index=True to read and index them all first."
)

#: The epoch; whether `set_epoch` was called; the latest pass's serial; the last that was no peek.
_HEADER = struct.Struct("<qqqq")
#: The token, the epoch, the serial, and a bit for each worker that has joined.
_PASS = struct.Struct("<Qqq128s")
_PASSES = 8


class _Position(NamedTuple):
    settings: PassSettings
    counted: bool
    progress: Progress


class ShardDataset:
    """An iterable dataset over WebDataset shards. An item is a sample, or `transform(sample)`.

    It splits the shards over ranks and workers. Every rank yields the same number of batches, and
    with sample counts `len` is that rank's number of samples. Each pass is the next epoch, until
    `set_epoch` is called.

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
        index: True indexes the shards that no manifest counts. None does so only if there are
            several ranks. False never does, and the ranks may then end at different steps.
        rank, world_size: The data-parallel position. By default the framework's or the launcher's.
        last_dot, select, rename, views, check_first: As for `iter_samples`.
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
        rank: int | None = None,
        world_size: int | None = None,
        last_dot: bool = False,
        select: Callable[[str], object] | None = None,
        rename: Callable[[str], str] | None = None,
        views: bool = False,
        check_first: bool = True,
    ) -> None:
        self._order = _checked_order(shuffle, buffer_size, seed, batch_size, remainder)
        self._errors = ErrorPolicy(on_error, "skip")
        self._loader = LoaderInfo(Ranks(rank, world_size))
        self.cache = default_cache() if cache is None else cache
        if not isinstance(self.cache, SyncCache):
            raise TypeError(f"A dataset needs a SyncCache, not {type(cache).__name__}.")
        self.transform = checked_transform(transform)
        self._views, self._waits = views, check_first
        naming = NamingRules(last_dot, select, rename)
        self._indexer = indexer = Indexer(self.cache, naming, keeps_bad=on_error != "raise")
        Client.of(self.cache).begin_job()
        self._shards = drive(ShardList(Client.of(self.cache), urls).all())
        self._names = f"{draw(*(last_name(shard.url) for shard in self._shards)):x}"
        self._counts: list[int] | None = None
        self._epochs = ShardEpochs()
        #: Passes begun with this copy.
        self._passes = 0
        #: Where the latest pass is, and where the next must start.
        self._position: _Position | None = None
        self._loaded: _Position | None = None
        listed = all(indexer.counts_hold(shard) or shard.published for shard in self._shards)
        self._index = True if listed else index
        if self._index:
            self._count()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _iterable_base(ShardDataset) or type(self)

    def __getstate__(self) -> dict[str, Any]:
        if is_starting_worker():  # It will not see who is calling.
            self._loader.notice_pass(self)
        return {**vars(self), "_position": None}

    def _count(self) -> list[int]:
        def passes_over(error: Exception) -> bool:
            return self._errors.passes_over(error, self.cache)

        if self._counts is None:
            self._shards = self._indexer.count_all(self._shards, passes_over)
            self._counts = [shard.samples or 0 for shard in self._shards]
        return self._counts

    def _job(self) -> tuple[Job, list[int] | None]:
        """With the shards' counts, if it goes by them. That never depends on what is cached."""
        self._loader.notice_accelerate(self)
        job = self._loader.ranks.job()
        is_counted = self._index or (self._index is None and job.ranks > 1)
        if is_counted and not self._index and (job.machines or 1) > 1:
            if not self._loader.reads_for_all:
                raise ValueError(
                    f"The {job.ranks} ranks need the shards' sample counts to take equal steps,"
                    f" and to count them, each of the {job.machines} machines would download every"
                    f" shard. {_HOW_TO_COUNT}"
                )
            is_counted = False
        job = Job(0, 1) if self._loader.reads_for_all else job
        return job, self._count() if is_counted else None

    def __len__(self) -> int:
        job, counts = self._job()
        if counts is None:
            if callers.is_lightning_fitting_a_stateful_loader():  # It would swallow a TypeError.
                raise ValueError(
                    "Lightning stays a batch ahead of a loader that has no length, so the state of"
                    " this StatefulDataLoader would skip one. Use aiocache.torch.DataLoader, or"
                    f" give the ShardDataset counts. {_HOW_TO_COUNT}"
                )
            raise TypeError(f"This ShardDataset has no length without counts. {_HOW_TO_COUNT}")
        return self._order.samples_per_rank(sum(counts), job.ranks)

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the passes from now on. It reaches the workers, persistent ones
        too."""
        self._loader.notice_accelerate(self)
        if not is_wrappers_count(epoch, self._epochs.set_by_user):
            self._epochs.set(epoch, by_user=True)
            if self._position is not None and self._position.settings.epoch != epoch:
                self._position = None
            if self._loaded is not None and self._loaded.settings.epoch != epoch:
                self._loaded = None

    def _follow_epoch(self, epoch: int) -> None:
        """Our DataLoader's next pass is of this epoch."""
        self._loader.is_ours = True
        self._epochs.set(epoch)

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: a loader may ask for the state before it asks for a sample.
        self._loader.notice_pass(self)
        loaded, told, self._loaded = self._loaded, self._loader.take_epoch(), None
        (job, counts), worker, order = self._job(), this_worker(), self._order
        if self._loader.is_idle:  # Its workers are started all the same.
            return iter(())
        worker_id = WorkerId(job.own_rank(), job.ranks, *(worker[:2] if worker else (0, 0)))
        self._passes += 1
        if loaded is None:
            token = worker and draw(worker_id.rank, worker.seed, self._passes)
            epoch, serial = self._epochs.join(token, worker_id.worker, told)
            unit = order.batch_size if order.batch_size > 1 else self._loader.batch_size
            settings = PassSettings(epoch, worker_id, unit)
        else:
            settings, serial = loaded.settings, 0
            check_unchanged(_described(settings.worker_id), _described(worker_id), _HOW_TO_RESUME)
            counts = self._counts if loaded.counted else None
        if counts is None and worker_id.ranks > 1 and not worker_id.worker:
            warnings.warn(
                f"The shards' sample counts are not known, so the {worker_id.ranks} ranks may yield"
                f" different numbers of batches, and the job may hang. {_HOW_TO_COUNT}",
                CacheWarning,
                stacklevel=2,
            )
        assignment = Assignment(order, settings, len(self._shards), counts)
        quota = assignment.quota
        start = Cursor(sample=assignment.first, left=-1 if quota is None else quota)
        progress = Progress(start) if loaded is None else loaded.progress
        self._position = _Position(settings, counts is not None, progress)
        streams = max(1, job.ranks // (job.machines or 1)) * max(1, worker_id.workers)
        skipping, cursor = Skipping(self._errors, self.cache), progress.cursor
        reader = AssignmentReader(
            self._indexer, self._shards, self._views, assignment, cursor, streams, self._waits
        )
        seed = draw(order.seed, settings.epoch, worker_id.rank, worker_id.worker)
        samples = WorkerPass(
            reader, progress, quota, order.buffer_size, seed, self.transform, skipping
        ).run()
        return self._counting_epoch(samples, progress, worker_id, serial) if serial else samples

    def _counting_epoch(
        self,
        samples: Generator[Any, None, None],
        progress: Progress,
        worker_id: WorkerId,
        serial: int,
    ) -> Iterator[Any]:
        """The samples. Once more are asked for than a look at one batch takes, the epoch counts."""
        peek = self._loader.peek(worker_id.worker, worker_id.workers)
        with contextlib.closing(samples):
            yield from itertools.islice(samples, peek)
            if progress.given == peek or not worker_id.worker:  # A later worker may just have few.
                self._epochs.mark_used(serial)
            yield from samples

    def state_dict(self) -> dict[str, Any]:
        """How far this process has come: numbers and names only. With workers, ask the
        StatefulDataLoader, which asks each of them."""
        state = {"format": _STATE_FORMAT, "settings": self._settings()}
        position = self._loaded or self._position
        if position is None:
            return {**state, "epoch": self._epochs.upcoming}
        (epoch, worker_id, unit, fixed), counted, progress = position
        state |= {"epoch": epoch, "seat": list(worker_id), "unit": unit, "fixed_shares": fixed}
        return {**state, "samples": sum(self._count()) if counted else -1, **progress.save()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass resumes from this state, unless `set_epoch` has asked for a later epoch."""
        if not isinstance(state, dict) or state.get("format") not in (1, 2) or "epoch" not in state:
            raise ValueError(
                f"This is not a ShardDataset's state of format 1 or {_STATE_FORMAT}. If a newer"
                " aiocache saved it, upgrade aiocache-loader."
            )
        if state["format"] == 1:
            state = {**state, "unit": self._order.batch_size, "fixed_shares": False}
        self._loaded = self._position = None
        if (asked := self._epochs.set_by_user) is not None and state["epoch"] < asked:
            return
        if "seat" in state:
            check_unchanged(state["settings"], self._settings(), _HOW_TO_RESUME)
            if counted := state["samples"] >= 0:
                saved, present = (
                    {"number of samples": n} for n in (state["samples"], sum(self._count()))
                )
                check_unchanged(saved, present, _HOW_TO_RESUME)
            worker_id = WorkerId(*state["seat"])
            settings = PassSettings(state["epoch"], worker_id, state["unit"], state["fixed_shares"])
            self._loaded = _Position(settings, counted, Progress.load(state))
        self._epochs.set(state["epoch"], is_used="seat" in state)

    def _settings(self) -> dict[str, Any]:
        shards = f"{len(self._shards)} with names that hash to {self._names}"
        return {
            **self._order._asdict(),
            "shards": shards,
            "last_dot": self._indexer.naming.last_dot,
        }


def _checked_order(
    shuffle: bool, buffer_size: int, seed: int, batch_size: int | None, remainder: str
) -> OrderSettings:
    if shuffle not in (False, True):
        raise ValueError(f"shuffle={shuffle!r} must be True or False. The size is buffer_size=.")
    if remainder not in ("pad", "drop"):
        raise ValueError(f'remainder={remainder!r} is not known. Use "pad" or "drop".')
    if operator.index(buffer_size) < 0:
        raise ValueError(f"buffer_size={buffer_size!r} must be 0 or more samples.")
    if batch_size is not None and operator.index(batch_size) < 1:
        raise ValueError(f"batch_size={batch_size!r} must be None, or 1 or more samples.")
    held = max(1, int(buffer_size)) if shuffle else 1
    return OrderSettings(bool(shuffle), held, operator.index(seed), int(batch_size or 1), remainder)


def _described(worker_id: WorkerId) -> dict[str, str]:
    return {"rank and worker": "rank {} of {}, worker {} of {}".format(*worker_id)}


class LoaderInfo:
    """What is known of the DataLoader. It is kept with the dataset, since a spawned or persistent
    worker cannot see for itself."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.batch_size = 1
        #: Batches that it asks of each worker before it delivers any, and that its wrapper holds.
        self._prefetch, self._held = 2, 0
        #: Whether Accelerate has rank 0 read for all, and whether this is one of the other ranks.
        self.reads_for_all = self.is_idle = False
        #: Whether it is our DataLoader, which says the epochs itself.
        self.is_ours = False
        self._epoch: int | None = None
        self._pid = os.getpid()

    def notice_accelerate(self, dataset: Any) -> None:
        is_whole = self.ranks.given is not None and self.ranks.given.ranks == 1
        if not is_whole and (job := wrapping.notice_accelerate_stream(dataset)):
            self.ranks.of_framework = job
        if (wrapper := callers.find("DataLoaderAdapter", "accelerate")) is not None:
            self._held, self.reads_for_all = 1, callers.is_a(wrapper, "DataLoaderDispatcher")
            self.is_idle = self.reads_for_all and wrapper.state.process_index > 0

    def notice_pass(self, dataset: Any) -> None:
        """A forked worker sees its parent's callers, but as they were at its first pass."""
        self.notice_accelerate(dataset)
        if hasattr(loader := callers.loader(), "prefetch_factor"):
            self.batch_size = getattr(loader, "batch_size", None) or 1
            self._prefetch = loader.prefetch_factor or 2
        if this_worker() is None:
            self._epoch = lightning_epoch()
        elif self._pid != os.getpid() and (epoch := lightning_epoch()) is not None:
            self._epoch = epoch
        self._pid = os.getpid()

    def take_epoch(self) -> int | None:
        """Lightning's, for the pass that is beginning, if it is known."""
        epoch, self._epoch = self._epoch, None
        return None if self.is_ours else epoch

    def peek(self, worker: int, workers: int) -> int:
        """How many samples a worker is asked for when the user takes one batch."""
        taken = 1 + self._held
        batches = self._prefetch + len(range(worker, taken, workers)) if workers else taken
        return batches * self.batch_size


def _iterable_base(kind: type) -> type | None:
    """Have `kind` pass for a framework's `IterableDataset`. Call it from `__class__`.

    `isinstance` asks for that, so it is the one moment at which the framework is sure to have been
    imported without our importing it. torch's class takes a registration. Paddle's does not, and is
    returned if Paddle is asking.
    """
    if base := getattr(sys.modules.get("torch.utils.data.dataset"), "IterableDataset", None):
        base.register(kind)
    if callers.is_called_from("paddle"):
        return sys.modules["paddle.io"].IterableDataset  # type: ignore[no-any-return]
    return None


class ShardEpochs:
    """The epoch of a `ShardDataset`, which its workers agree on without the training process.

    A DataLoader tells an iterable dataset nothing when a pass begins: it only starts workers, and
    each calls `iter` on its own copy. So the first worker of a pass decides its epoch in shared
    memory, and the others find that by a token which they have in common.

    The memory is a header and the last few passes. Its lock ends with its holder.
    """

    def __init__(self) -> None:
        self._buffer = SharedBuffer(_HEADER.size + _PASSES * _PASS.size)
        _HEADER.pack_into(self._buffer.memory, 0, 0, False, 1, 0)

    @contextlib.contextmanager
    def _header(self) -> Iterator[list[int]]:
        with self._buffer.locked():
            header = list(_HEADER.unpack_from(self._buffer.memory))
            yield header
            # `pack_into` would show zeros for a moment to a reader, who takes no lock.
            self._buffer.memory[: _HEADER.size] = _HEADER.pack(*header)

    @property
    def set_by_user(self) -> int | None:
        epoch, is_manual, _, _ = _HEADER.unpack_from(self._buffer.memory)
        return epoch if is_manual else None

    @property
    def upcoming(self) -> int:
        """The epoch that a new pass would be."""
        epoch, is_manual, serial, used = _HEADER.unpack_from(self._buffer.memory)
        return int(epoch + (used == serial and not is_manual))

    def set(self, epoch: int, *, by_user: bool = False, is_used: bool = False) -> None:
        with self._header() as header:
            _, is_manual, serial, _ = header
            header[:] = check_epoch(epoch), is_manual or by_user, serial + 1, (serial + 1) * is_used

    def join(self, token: int | None, worker: int, told: int | None) -> tuple[int, int]:
        """The epoch and serial of the worker's pass. With no token, that is always a new one.
        `told` is the epoch that a framework has reached, if that is known."""
        memory, bit = self._buffer.memory, 1 << worker % 1024
        with self._header() as header:
            if header[1]:
                return header[0], 0
            spans = range(_HEADER.size, len(memory), _PASS.size)
            passes = sorted(
                ((*_PASS.unpack_from(memory, at), at) for at in spans), key=lambda p: p[2]
            )
            found, epoch, serial, bits, at = next(
                (p for p in passes[::-1] if p[0] == token), passes[0]
            )
            joined = int.from_bytes(bits, "little")  # type: ignore[arg-type]
            if found != token or joined & bit:
                epoch, serial, joined, at = self.upcoming, header[2] + 1, 0, passes[0][-1]
                epoch = epoch if told is None else told
                header[0], header[2] = epoch, serial
            _PASS.pack_into(
                memory, at, token or 0, epoch, serial, (joined | bit).to_bytes(128, "little")
            )
            return epoch, serial

    def mark_used(self, serial: int) -> None:
        """The pass has gone beyond a peek, so the next is a new epoch."""
        with self._header() as header:
            header[3] = max(header[3], serial)
