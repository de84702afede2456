from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Self

from aiocache.datasets._elastic import ElasticSampler
from aiocache.datasets._frameworks import callers, lightning, wrapping
from aiocache.datasets._lookahead.plan import MOST_BATCHES
from aiocache.datasets._lookahead.planner import Planner
from aiocache.datasets._lookahead.sampler_epochs import SamplerEpochs
from aiocache.datasets._passes import Counted, Tally
from aiocache.errors import CacheWarning


class Lookahead:
    """Wraps a batch sampler so that workers fetch their next batches while they work on this one.

    Pass it to the DataLoader as `batch_sampler=`, and make it before the workers start. It yields
    the sampler's own batches, and forwards `len` and every other attribute. Each pass is the next
    epoch for the sampler and the dataset, unless `set_epoch` is used.

    Args:
        batch_sampler: Any iterable of batches of indices.
        dataset: The one given to the DataLoader: a `RemoteDataset`, or any nesting of `Subset`,
            `ConcatDataset`, `Mix` and wrappers of the same length over some.
        batches: How many batches are known ahead of those that the DataLoader has asked for, over
            all workers. By default enough for 1,024 samples, and at least 8.
        from_lightning: Not for users: Lightning makes batch samplers anew with other arguments.
    """

    batch_sampler: Any
    _planner: Planner
    _epochs: SamplerEpochs
    _saved: _SamplerState

    def __init__(
        self,
        batch_sampler: Iterable[Any],
        dataset: Any = None,
        *,
        batches: int | None = None,
        **from_lightning: Any,
    ) -> None:
        if dataset is None and (original := callers.being_rebuilt(Lookahead)) is not None:
            own = lightning.rebuilt(original.batch_sampler, batch_sampler, **from_lightning)
            self._set_up(own, original._planner)
            return
        if dataset is None or from_lightning:
            raise TypeError("The arguments are Lookahead(batch_sampler, dataset, *, batches=None).")
        most = MOST_BATCHES // 2
        if batches is not None and not (isinstance(batches, int) and 0 <= batches <= most):
            raise ValueError(f"batches={batches!r} must be a whole number from 0 to {most}.")
        self._set_up(batch_sampler, Planner(dataset, batches))
        if self._planner.feed() is None:
            warnings.warn(
                f"Lookahead found no aiocache dataset in this {type(dataset).__name__}, so nothing"
                " is fetched ahead. Subclass RemoteDataset; only Subset, ConcatDataset, Mix and"
                " wrappers of the same length are searched for one.",
                CacheWarning,
                stacklevel=2,
            )

    @classmethod
    def _over_any(cls, batch_sampler: Iterable[Any], dataset: Any) -> Self:
        """With no warning if the dataset is not ours."""
        lookahead = object.__new__(cls)
        lookahead._set_up(batch_sampler, Planner(dataset, None))
        lookahead._planner.feed()
        return lookahead

    def _set_up(self, batch_sampler: Any, planner: Planner) -> None:
        saved, epochs = _SamplerState(batch_sampler), SamplerEpochs(batch_sampler)
        vars(self).update(
            batch_sampler=batch_sampler, _planner=planner, _epochs=epochs, _saved=saved
        )
        # From Python 3.12, torchdata's check for these does not see through `__getattr__`.
        for name in ("state_dict", "load_state_dict"):
            if hasattr(batch_sampler, name):
                vars(self)[name] = getattr(saved, name)

    def _elastic(self) -> ElasticSampler | None:
        sampler = wrapping.innermost(self.batch_sampler)
        return sampler if isinstance(sampler, ElasticSampler) else None

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the passes from now on, for the sampler and the dataset."""
        self._saved.latest = None
        (self._elastic() or self._epochs).set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        wrapping.check_split_once(self.batch_sampler)
        return self._pass_over(self.batch_sampler)

    def _pass_over(self, source: Iterable[Any]) -> Iterator[Any]:
        """`source` is the sampler, or something that takes a part of its batches."""
        return _Pass(self, source)

    def _begin(self, source: Iterable[Any], tally: Tally) -> Iterator[Any]:
        """The source's batches, for a caller that keeps the tally."""
        if isinstance(source, ElasticSampler):
            return source._begin(tally)
        if self._elastic() is None:
            self._epochs.begin(tally, self._planner.node)
        return iter(source)

    def _ahead_of(self, batches: Iterator[Any], snapshot: Any = int) -> Iterator[tuple[Any, Any]]:
        elastic = self._elastic()
        reads = None if elastic is None else elastic._block_reads
        return self._planner.ahead_of(batches, reads, snapshot)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "batch_sampler" not in vars(self):
            raise AttributeError(name)
        if name == "batch_size":
            wrapping.notice_accelerate(self)
        return getattr(self.batch_sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "batch_sampler":
            self._set_up(value, self._planner)
        elif name in vars(self) or not hasattr(self.batch_sampler, name):
            vars(self)[name] = value
        else:
            setattr(self.batch_sampler, name, value)


class _SamplerState:
    """The sampler itself has run ahead, so its state is kept as it was at the latest batch."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.latest: Any = None

    def now(self) -> Any:
        """An `ElasticSampler` needs no copy: it goes by the batches delivered."""
        save = getattr(self._sampler, "state_dict", None)
        return None if isinstance(self._sampler, ElasticSampler) else save and copy.deepcopy(save())

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self.latest is None:
            return self._sampler.state_dict(*args, **kwargs)
        return copy.deepcopy(self.latest)

    def load_state_dict(self, state: Any) -> Any:
        self.latest = None
        return self._sampler.load_state_dict(state)


class _Pass(Counted[Any]):
    """torchdata saves it as each batch is drawn, and loads it after the sampler's own state."""

    def __init__(self, owner: Lookahead, source: Iterable[Any]) -> None:
        self._owner, self._source = owner, source
        self._start(Tally.of_caller())
        if skipped := _batches_in_state_of_1_0_0():
            self._skip(skipped)

    def _start(self, tally: Tally) -> None:
        # The sampler's iterator is made now, so it draws its seed when it would have unwrapped.
        saved = self._owner._saved
        self._inner = inner = self._owner._begin(self._source, tally)
        save = getattr(inner, "state_dict", lambda: None)
        saved.latest, self._inner_state, self._skipped = None, save(), 0
        ahead = self._owner._ahead_of(inner, lambda: (saved.now(), save()))
        super().__init__(ahead, tally)

    def __next__(self) -> Any:
        saved = self._owner._saved
        saved.latest = None
        batch, (saved.latest, self._inner_state) = super().__next__()
        return batch

    def state_dict(self) -> dict[str, Any]:
        tally, source = self.tally, self._source
        if isinstance(source, ElasticSampler):
            return source._state(tally.given, tally.ran_out)
        epoch, batches = self._owner._epochs.counter.epoch, self._skipped + tally.given
        return {
            "epoch": epoch,
            "batches": batches,
            "inner": self._inner_state,
            "ended": tally.ran_out,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if isinstance(self._source, ElasticSampler):
            self._source.load_state_dict(state)
            return self._start(Tally(self.tally.ahead))
        self._owner._epochs.load(state["epoch"], 0)
        self._start(Tally(self.tally.ahead, ran_out=state["ended"]))
        if state["inner"] is not None:
            self._inner.load_state_dict(state["inner"])  # type: ignore[attr-defined]
            self._inner_state, self._skipped = state["inner"], state["batches"]
            return None
        return self._skip(state["batches"])

    def _skip(self, count: int) -> None:
        self._skipped = count
        if not hasattr(self._source, "state_dict"):
            next(itertools.islice(self._inner, count, count), None)


def _batches_in_state_of_1_0_0() -> int:
    """A StatefulDataLoader's state from then has nothing for our iterator, only its own count."""
    for frame in callers.frames():
        if callers.package_of(frame) == "torchdata" and "state_dict" in frame.f_code.co_varnames:
            state = frame.f_locals["state_dict"]
            if state.get("_sampler_iter_state", {}) is None:
                return int(state["_sampler_iter_yielded"])
    return 0
