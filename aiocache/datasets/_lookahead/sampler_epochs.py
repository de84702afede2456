"""Moving a sampler that is not ours, and the datasets under it, from epoch to epoch."""

from __future__ import annotations

from typing import Any

from aiocache.datasets._frameworks import callers, wrapping
from aiocache.datasets._nesting import Node
from aiocache.datasets._passes import EpochCounter, Moves, Tally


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
            if callers.is_a(numbered, "DistributedSampler") or not hasattr(numbered, "state_dict"):
                numbered.epoch = _OurEpoch(0)

    def _numbered(self) -> Any:
        """The sampler whose order follows its `epoch`, as `DistributedSampler`'s does."""
        for each in wrapping.chain(self._sampler):
            epoch = getattr(each, "__dict__", {}).get("epoch")
            if isinstance(epoch, int) and hasattr(each, "set_epoch"):
                return each
        return None

    def set_epoch(self, epoch: int) -> None:
        self.counter.set_epoch(epoch)
        if self.counter.is_manual:
            self._tell_sampler(self.counter.epoch)

    def _tell_sampler(self, epoch: int) -> None:
        for each in wrapping.chain(self._sampler):
            if hasattr(each, "set_epoch"):
                return each.set_epoch(epoch)  # type: ignore[no-any-return]
        return None

    def load(self, epoch: int, start: int) -> None:
        self._hear_sampler()
        self.counter.load(epoch, start)
        numbered = self._numbered()
        if numbered is not None and numbered.epoch != self.counter.epoch:
            ours = type(numbered.epoch) is _OurEpoch
            numbered.set_epoch(_OurEpoch(self.counter.epoch) if ours else self.counter.epoch)

    def _hear_sampler(self) -> None:
        numbered = self._numbered()
        if numbered is not None and type(numbered.epoch) is not _OurEpoch:
            self.counter.follow(numbered.epoch)

    def begin(self, tally: Tally, node: Node) -> None:
        self._hear_sampler()
        self.counter.begin(tally)
        epoch, numbered = self.counter.epoch, self._numbered()
        if numbered is not None and type(numbered.epoch) is _OurEpoch and numbered.epoch != epoch:
            numbered.set_epoch(_OurEpoch(epoch))
        wrapping.reseed(self._sampler, epoch)
        node.follow_epoch(self.counter, self._moves(node) if node.redraws() else Moves.ALWAYS)

    def _moves(self, node: Node) -> Moves:
        if wrapping.is_partial(indices := wrapping.indices_of(self._sampler), node.dataset):
            node.check_fixed_indices()
        elif indices is not None:
            return Moves.ALWAYS
        return Moves.NEVER
