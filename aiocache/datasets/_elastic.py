from __future__ import annotations

import copy
import dataclasses
import numbers
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from aiocache._sizes import parse_size
from aiocache.datasets._frameworks import callers, wrapping
from aiocache.datasets._frameworks.ranks import Job, Ranks
from aiocache.datasets._nesting import Mixed, Node, nesting_of
from aiocache.datasets._order import steps as stepping
from aiocache.datasets._order.blocks import BlockOrder
from aiocache.datasets._order.mixing import Mark, MixOrder
from aiocache.datasets._order.partitions import Order, Redrawn, Shuffled
from aiocache.datasets._order.permutation import Ints, draw
from aiocache.datasets._order.steps import Batch, Remainder, Steps
from aiocache.datasets._passes import Counted, EpochCounter, Moves, Tally, check_state

WINDOW = 512_000_000
_KIND = "ElasticSampler"


class _Settings(NamedTuple):
    """With the data, they decide the order. A state brings its own."""

    seed: int
    shuffle: bool
    #: None for the default, until a pass has need of it.
    partitions: int | None
    shuffle_window: int


class _Split(NamedTuple):
    """How an epoch is cut into this rank's batches."""

    job: Job
    batch_size: int
    remainder: Remainder

    def steps(self, start: int, length: int) -> Steps:
        return Steps.of(start, length, self.batch_size, self.job.ranks, self.remainder)


@dataclasses.dataclass
class BlockReads:
    """What look-ahead should know of a pass over samples that lie in files."""

    orders: list[tuple[Node, BlockOrder]]
    partitions: range
    #: Samples that a step takes from each partition.
    step: int
    #: Indices in the latest batch that are of other partitions, and so not worth a block.
    strays: list[Any] = dataclasses.field(default_factory=list)


class ElasticSampler:
    """A batch sampler whose order does not depend on the number of ranks or workers.

    It gives this rank's batches, as lists of indices. Each pass is the next epoch, until
    `set_epoch` is called. It does no I/O and needs no framework.

    Args:
        dataset: A map-style dataset, or just a number of samples.
        batch_size: Of one rank.
        seed: With the epoch, it decides the order. It must be the same on every rank.
        drop_last: Leave out the last global batch if it is not full.
        pad: Repeat a few samples at the end, so that the ranks' last batches have one size. With
            False, each sample comes exactly once.
        rank, world_size: The data-parallel position. By default the framework's or the launcher's.
        partitions: How many fixed shares the samples are dealt into. By default one a machine, or
            one a rank if the machines are not known.
        shuffle_window: Bytes of a partition's shards that are mixed at a time.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        partitions: int | None = None,
        shuffle_window: int | str = WINDOW,
    ) -> None:
        if original := callers.being_rebuilt(ElasticSampler):
            vars(self).update(vars(original._twin(in_order=callers.is_overfitting())))
            return
        self._dataset = range(int(dataset)) if isinstance(dataset, numbers.Integral) else dataset
        if not (hasattr(self._dataset, "__len__") and hasattr(self._dataset, "__getitem__")):
            raise TypeError(
                f"ElasticSampler needs a dataset with an index and a length, not a"
                f" {type(dataset).__name__}. For shards, use IndexedShardDataset."
            )
        self._batch_size = _positive("batch_size", batch_size)
        self._settings = _Settings(
            operator.index(seed),
            bool(shuffle),
            None if partitions is None else _positive("partitions", partitions),
            _positive("shuffle_window", parse_size(shuffle_window, "shuffle_window")),
        )
        self.drop_last, self._pad = bool(drop_last), bool(pad)
        self._ranks = Ranks(rank, world_size)
        #: That of a loader's `generator`. Those of several ranks might differ.
        self._seed_if_alone: int | None = None
        self._wrapper: wrapping.Splitting | None = None
        self._counter = EpochCounter(is_elastic=True)
        #: For a `Mix`: where a loaded state left its sources.
        self._mark: Mark | None = None
        self._node: Node | None = None
        self._identity: tuple[int, str] | None = None
        self._orders: dict[object, Order] = {}
        self._latest: tuple[_Settings, _Split] | None = None
        self._block_reads: BlockReads | None = None
        self._nesting()  # It refuses a split that could leak.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_node": None, "_orders": {}, "_block_reads": None}

    def _twin(self, *, in_order: bool = False) -> Self:
        """One that goes on from here by itself."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _counter=copy.copy(self._counter))
        if in_order:
            twin._settings = self._settings._replace(shuffle=False)
        return twin

    @property
    def batch_size(self) -> int:
        wrapping.notice_accelerate(self)
        return self._batch_size

    @property
    def sampler(self) -> Self:
        """This same sampler. Lightning and Accelerate look here for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the passes from now on. A loaded state of that epoch still holds."""
        self._counter.set_epoch(epoch)

    def __len__(self) -> int:
        """This rank's steps in a whole epoch, even if the next pass resumes one."""
        return self._steps_from(0)

    def _steps_from(self, start: int) -> int:
        split = self._split()
        steps = split.steps(start, len(self._dataset))
        if split.remainder == "keep":
            return steps.count_for(split.job.own_rank(), split.job.ranks)
        return steps.full + len(steps.tail)

    def _samples(self) -> int:
        """This rank's, in a whole epoch."""
        split = self._split()
        steps, place = split.steps(0, len(self._dataset)), (split.job.own_rank(), split.job.ranks)
        last = (len(stepping.share(size, *place)) for size in steps.tail)
        return steps.full * split.batch_size + sum(last)

    def _split_as(self, wrapper: wrapping.Splitting) -> None:
        """Do the splitting that Accelerate would have done."""
        self._wrapper, self._ranks.of_framework = wrapper, wrapper.job

    def _split(self) -> _Split:
        job, size, wrapper = self._ranks.job(), self._batch_size, self._wrapper
        if wrapper and wrapper.divides_batches:
            if size % job.ranks:
                raise ValueError(
                    f"With split_batches, batch_size={size} must be a multiple of the {job.ranks}"
                    " ranks."
                )
            size //= job.ranks
        if isinstance(self._nesting(), Mixed):
            return _Split(job, size, "drop" if self.drop_last else "pad last")
        if getattr(callers.lightning_trainer(), "predicting", False):
            return _Split(job, size, "keep")
        if self.drop_last:
            return _Split(job, size, "drop")
        if not self._pad or (wrapper and not wrapper.pads):
            return _Split(job, size, "keep")
        return _Split(job, size, "pad last" if wrapper or not self._settings.shuffle else "pad")

    def _settled(self, job: Job) -> _Settings:
        seed, _, partitions, _ = self._settings
        seed = self._seed_if_alone if self._seed_if_alone is not None and job.ranks == 1 else seed
        return self._settings._replace(seed=seed, partitions=partitions or job.partitions())

    def _nesting(self) -> Node:
        if self._node is None:
            self._node = nesting_of(self._dataset)
        return self._node

    def __iter__(self) -> Iterator[list[Any]]:
        wrapping.check_split_once(self)
        tally = Tally.of_caller()
        return _Pass(self, self._begin(tally), tally)

    def _begin(self, tally: Tally, *, is_read: bool = True) -> Iterator[list[Any]]:
        split, node, length = self._split(), self._nesting(), len(self._dataset)
        rank, ranks, settings = split.job.own_rank(), split.job.ranks, self._settled(split.job)
        self._counter.begin(tally)
        self._latest = settings, split
        epoch, start = self._counter.epoch, self._counter.start
        if is_read:
            node.follow_epoch(
                self._counter, Moves.FOR_NEW_SAMPLES if settings.shuffle else Moves.ALWAYS
            )
        steps, whole = split.steps(start, length), split.steps(0, length)
        if isinstance(node, Mixed):
            mix = self._mix_order(node, settings)
            taken = self._taken(mix, split, epoch, start)
            batches = mix.batches(epoch, steps, whole, taken, rank, ranks)
            orders, partitions = list(zip(node.children, mix.sources, strict=True)), mix.partitions
        else:
            order = self._order(node, settings)
            batches = stepping.batches(order, epoch, steps, rank, ranks, split.remainder)
            orders, partitions = [(node, order)], order.partitions
        by_blocks = [(at, each) for at, each in orders if isinstance(each, BlockOrder)]
        self._block_reads = BlockReads(
            [(at, each) for at, each in by_blocks if each.pays()],
            stepping.partitions_of(rank, ranks, partitions),
            -(-steps.size // partitions),
        )
        return _noting_strays(batches, self._block_reads)

    def _order(self, node: Node, settings: _Settings) -> Order:
        seed, shuffle, partitions, window = settings
        assert partitions is not None
        if node.redraws() and (shuffle or partitions > 1):
            return Redrawn(node.samples(), partitions, seed, shuffle)
        length = len(node.dataset)
        if (order := self._orders.get(key := (id(node), length, settings))) is None:
            storage = node.storage()
            if storage and length and (shuffle or storage.is_in_order()):
                order = BlockOrder(storage, partitions, seed, window, shuffle)
            else:
                # Unshuffled, a rank has the same samples in every epoch without any dealing.
                order = Shuffled(length, partitions, seed) if shuffle else Order(length)
            self._orders[key] = order
        return order

    def _mix_order(self, node: Mixed, settings: _Settings) -> MixOrder:
        partitions = settings.partitions
        assert partitions is not None
        if (in_files := node.sources_in_files) > 1:
            settings = settings._replace(shuffle_window=settings.shuffle_window // in_files)
        sources = [
            self._order(source, settings._replace(seed=draw(settings.seed, number), shuffle=True))
            for number, source in enumerate(node.children)
        ]
        return MixOrder(sources, node.dataset.weights, partitions, settings.seed)

    def _taken(self, mix: MixOrder, split: _Split, epoch: int, start: int, done: int = 0) -> Ints:
        """What each source has given after `done` steps of a pass that begins at `start`."""
        length, mark = len(self._dataset), self._mark
        if mark is None or (epoch, start) < mark[:2]:
            mark = Mark(0, 0, [0] * len(mix.sources))
        whole, taken = split.steps(0, length), np.array(mark.taken)
        if epoch > mark.epoch:
            rest = split.steps(mark.position, length)
            taken += mix.taken_in(mark.epoch, rest, whole, length)
            taken += mix.taken_in_epochs(mark.epoch + 1, epoch, whole)
        taken += mix.taken_in(epoch, split.steps(start, length), whole, done)
        return taken

    def state_dict(self, delivered: int | None = None) -> dict[str, Any]:
        """The position after the batches that the loader has delivered: a few JSON values, the same
        on every rank.

        Args:
            delivered: How many batches of this pass have been trained on. It is needed only if
                something other than a DataLoader's workers reads ahead of the training loop.
        """
        self._counter.settle()
        tally = self._counter.tally
        if delivered is None and tally and not tally.is_exact:
            raise ValueError(
                "This loader reads ahead in a thread, so its position is not known here. Pass the"
                " number of this pass's batches that were used: state_dict(delivered=step + 1)."
            )
        if tally is None:
            return self._state(0, False)
        if delivered is None:
            return self._state(tally.delivered, tally.is_finished)
        if not 0 <= delivered <= tally.given:
            raise ValueError(f"delivered={delivered!r}, but this pass has given {tally.given}.")
        return self._state(delivered, False)

    def _state(self, done: int, is_finished: bool) -> dict[str, Any]:
        counter, node, length = self._counter, self._nesting(), len(self._dataset)
        if counter.tally is None or self._latest is None:
            split = self._split()
            settings = self._settled(split.job)
        else:
            settings, split = self._latest
        epoch, start = counter.epoch, counter.start
        if is_finished:
            epoch, start, done = epoch + 1, 0, 0
        position = min(split.steps(start, length).position_after(done), max(start, length))
        state = {"kind": _KIND, "format": 1, "data": self._data(), **settings._asdict()}
        if isinstance(node, Mixed):
            taken = self._taken(self._mix_order(node, settings), split, epoch, start, done)
            state["taken"] = taken.tolist()
        return {**state, "epoch": epoch, "position": position}

    def _data(self) -> str:
        length = len(self._dataset)
        if self._identity is None or self._identity[0] != length:
            self._identity = length, f"{draw(self._nesting().identity()):016x}"
        return self._identity[1]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass gives the rest of the state's epoch, on any number of ranks. The state's
        seed, partitions and window replace this sampler's."""
        check_state(state, _KIND, ("epoch", "position", "partitions", "shuffle_window"))
        if missing := [name for name in _Settings._fields if name not in state]:
            raise ValueError(f"This state is damaged: it has no {missing[0]!r}.")
        if state.get("data", self._data()) != self._data():
            raise ValueError(
                "This state was saved with other data: the samples, their order or a Subset's"
                " indices differ. Make the dataset as it was, and give random_split a seeded"
                ' generator. If the same data has only moved, remove the state\'s "data".'
            )
        if state["shuffle"] != self._settings.shuffle:
            raise ValueError(f"This state was saved with shuffle={state['shuffle']}. Pass that.")
        self._settings = _Settings(*(state[name] for name in _Settings._fields))
        self._seed_if_alone = None
        epoch, position = state["epoch"], state["position"]
        self._mark = Mark(epoch, position, list(state["taken"])) if "taken" in state else None
        rest = self._split().steps(position, len(self._dataset))
        self._counter.load(epoch, position, is_at_end=not (rest.full or rest.tail))


class _Pass(Counted[list[Any]]):
    """torchdata saves it as each batch is drawn, and loads it after the sampler's own state."""

    def __init__(self, sampler: ElasticSampler, batches: Iterator[list[Any]], tally: Tally) -> None:
        super().__init__(batches, tally)
        self._sampler = sampler

    def state_dict(self) -> dict[str, Any]:
        return self._sampler._state(self.tally.given, self.tally.ran_out)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sampler.load_state_dict(state)
        super().__init__(iter(()), Tally(self.tally.ahead))
        self.batches = self._sampler._begin(self.tally)


def _noting_strays(batches: Iterator[Batch], reads: BlockReads) -> Iterator[list[Any]]:
    for batch, reads.strays in batches:
        yield batch


def _positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name}={value!r} must be an integer, 1 or more.")
    return operator.index(value)
