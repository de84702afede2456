"""Moving a sampler that is not ours, and the datasets under it, from epoch to epoch."""

from __future__ import annotations

from typing import Any

from aiocache.datasets import _callers, _nesting
from aiocache.datasets._passes import EpochCounter, Tally
from aiocache.datasets._wrapping import chain


class _OurEpoch(int):
    """An epoch that we set. A sampler that holds a plain `int` has had one from somebody else, even
    if it is the same number, and is then left to them."""


class SamplerEpochs:
    def __init__(self, sampler: Any) -> None:
        self.counter = EpochCounter()
        self._sampler = sampler
        numbered = self._numbered()
        # Any other sampler with a state may put its epoch in it, and counts its own passes.
        if numbered is not None and numbered.epoch == 0:
            if _callers.is_a(numbered, "DistributedSampler") or not hasattr(numbered, "state_dict"):
                numbered.epoch = _OurEpoch(0)

    def _numbered(self) -> Any:
        """The sampler whose order follows its `epoch`, as `DistributedSampler`'s does."""
        for each in chain(self._sampler):
            epoch = getattr(each, "__dict__", {}).get("epoch")
            if isinstance(epoch, int) and hasattr(each, "set_epoch"):
                return each
        return None

    def set_epoch(self, epoch: int) -> None:
        self.counter.set_epoch(epoch)
        if self.counter.is_manual:
            self._tell_sampler(self.counter.epoch)

    def _tell_sampler(self, epoch: int) -> None:
        for each in chain(self._sampler):
            if hasattr(each, "set_epoch"):
                return each.set_epoch(epoch)  # type: ignore[no-any-return]
        return None

    def load(self, epoch: int, start: int, *, is_at_end: bool = False) -> None:
        self._hear_sampler()
        self.counter.load(epoch, start, is_at_end=is_at_end)
        numbered = self._numbered()
        if numbered is not None and numbered.epoch != self.counter.epoch:
            ours = type(numbered.epoch) is _OurEpoch
            numbered.set_epoch(_OurEpoch(self.counter.epoch) if ours else self.counter.epoch)

    def _hear_sampler(self) -> None:
        numbered = self._numbered()
        if numbered is not None and type(numbered.epoch) is not _OurEpoch:
            self.counter.follow(numbered.epoch)

    def begin(self, tally: Tally, node: _nesting.Node) -> None:
        self._hear_sampler()
        self.counter.begin(tally)
        epoch, numbered = self.counter.epoch, self._numbered()
        if numbered is not None and type(numbered.epoch) is _OurEpoch and numbered.epoch != epoch:
            numbered.set_epoch(_OurEpoch(epoch))
        if picks_by_index(self._sampler):
            _nesting.check_fixed_indices(node)
            _nesting.follow_where_fixed(node, epoch)
        else:
            node.follow_epoch(epoch)


def picks_by_index(sampler: Any) -> bool:
    """Whether it goes through a part of the dataset, as `SubsetRandomSampler` does."""
    return any(_callers.is_a(each, "SubsetRandomSampler") for each in chain(sampler))
