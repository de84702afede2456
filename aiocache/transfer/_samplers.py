"""Samplers choose a batch among the rows that are ready."""

from __future__ import annotations

import abc
import heapq
from collections.abc import Callable, Sequence
from typing import Any

Choice = tuple[list[int], list[int]]


class Ready(list[int]):
    """What a queue gives its sampler. It also knows how many rows of the partition came before
    each, which global indexes do not tell once two partitions have been filled in turn."""

    ordinals: list[int]


class BaseSampler(abc.ABC):
    def __init__(self) -> None:
        #: By partition, whatever a sampler wants to keep until `clear_cache`.
        self._states: dict[Any, Any] = {}

    @abc.abstractmethod
    def sample(
        self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any
    ) -> Choice:
        """The rows to hand out, and those to mark as consumed. No rows means "wait for more"."""

    def __call__(self, *args: Any, **kwargs: Any) -> Choice:
        return self.sample(*args, **kwargs)

    def clear_cache(self, partition_id: str) -> None:
        vars(self).get("_states", {}).pop(partition_id, None)

    def save_checkpoint(self) -> dict[str, Any]:
        """Plain values for a checkpoint to keep."""
        return {"_states": vars(self).get("_states", {})}

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        self._states = state["_states"]


class SequentialSampler(BaseSampler):
    """The oldest rows first."""

    def sample(
        self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any
    ) -> Choice:
        return ready_indexes[:batch_size], ready_indexes[:batch_size]


class Repeating(BaseSampler):
    """Asked again with the same `dp_rank` and `batch_index`, it gives the same rows."""

    def _once(
        self,
        ready: list[int],
        partition: str,
        key: tuple[Any, ...],
        choose: Callable[[], list[int]],
    ) -> Choice:
        # In a queue it is the ledger that remembers, for every process.
        alone = None not in key and not isinstance(ready, Ready)
        known = self._states.setdefault(partition, {}) if alone else {}
        rows = known[key] = known.get(key) or choose()
        return list(rows), list(rows)


class RankAwareSampler(Repeating):
    """The oldest rows first. The processes of one data-parallel rank all get the same batches."""

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        dp_rank: int | None = None,
        batch_index: int | None = None,
        task_name: str = "",
        partition_id: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Choice:
        check_rank(dp_rank, batch_index)
        rows = ready_indexes[:batch_size] if len(ready_indexes) >= batch_size else []
        key = task_name, dp_rank, batch_index
        return self._once(ready_indexes, partition_id, key, lambda: rows)


class GRPOGroupNSampler(Repeating):
    """Whole groups only. A group is `n_samples_per_prompt` rows that were put one after another."""

    def __init__(self, n_samples_per_prompt: int = 1) -> None:
        super().__init__()
        if not isinstance(n_samples_per_prompt, int) or n_samples_per_prompt < 1:
            raise ValueError(f"n_samples_per_prompt={n_samples_per_prompt!r} must be positive.")
        self.n_samples_per_prompt = n_samples_per_prompt

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        task_name: str = "",
        partition_id: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Choice:
        size = self.n_samples_per_prompt
        check_groups(batch_size, size)
        key = task_name, kwargs.get("dp_rank"), kwargs.get("batch_index")
        return self._once(
            ready_indexes, partition_id, key, lambda: whole_groups(ready_indexes, batch_size, size)
        )


class SeqlenBalancedSampler(GRPOGroupNSampler):
    """Takes whole groups for `dp_size` ranks at once, and deals them out so that each rank's
    `total_lengths`, in `custom_meta`, come to about the same."""

    def __init__(self, n_samples_per_prompt: int = 1, dp_size: int = 1) -> None:
        super().__init__(n_samples_per_prompt)
        if not isinstance(dp_size, int) or dp_size < 1:
            raise ValueError(f"dp_size={dp_size!r} must be positive.")
        self.dp_size = dp_size

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        task_name: str = "",
        partition_id: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Choice:
        """Outside a queue there are no lengths, so each rank gets the next rows."""
        if isinstance(ready_indexes, Ready):
            raise TypeError("In a queue, a SeqlenBalancedSampler's sample() cannot be overridden.")
        size, rank = self.n_samples_per_prompt, kwargs.get("dp_rank", 0)
        check_groups(batch_size, size)
        key, total = (task_name, kwargs.get("batch_index", 0)), batch_size * self.dp_size
        rows, _ = self._once(
            ready_indexes, partition_id, key, lambda: whole_groups(ready_indexes, total, size)
        )
        return rows[rank * batch_size :][:batch_size], rows[rank * batch_size :][:batch_size]


def balance(rows: list[int], lengths: list[float], group: int, ranks: int) -> list[list[int]]:
    """As many groups for each rank, by Karmarkar and Karp's differencing: of the two most uneven
    part deals, join the heaviest share of one to the lightest of the other, and so on."""
    starts = range(0, len(rows), group)
    groups = sorted((sum(lengths[at : at + group]), rows[at : at + group]) for at in starts)
    deals = [groups[at : at + ranks] for at in range(0, len(groups), ranks)]
    heap = sorted((deal[0][0] - deal[-1][0], deal) for deal in deals)
    while len(heap) > 1:
        pairs = zip(heapq.heappop(heap)[1], reversed(heapq.heappop(heap)[1]), strict=True)
        deal = sorted((one[0] + other[0], one[1] + other[1]) for one, other in pairs)
        heapq.heappush(heap, (deal[0][0] - deal[-1][0], deal))
    return [sorted(share) for _, share in reversed(heap[0][1])]


def whole_groups(ready: Sequence[int], batch_size: int, size: int) -> list[int]:
    """Without a queue's ordinals, any `size` consecutive indexes pass for a group."""
    rows, numbers = (ready, ready.ordinals) if isinstance(ready, Ready) else (sorted(ready),) * 2
    chosen: list[int] = []
    at = 0
    while len(chosen) < batch_size and at + size <= len(rows):
        starts_group = numbers is rows or numbers[at] % size == 0
        if starts_group and numbers[at + size - 1] - numbers[at] == size - 1:
            chosen += rows[at : at + size]
            at += size
        else:
            at += 1
    return chosen if len(chosen) == batch_size else []


def check_groups(batch_size: int, size: int) -> None:
    if batch_size % size:
        raise ValueError(
            f"batch_size={batch_size} must be a multiple of n_samples_per_prompt={size}."
        )


def check_rank(dp_rank: int | None, batch_index: int | None, ranks: int = 0) -> None:
    if dp_rank is None or batch_index is None:
        raise ValueError('This sampler needs sampling_config={"dp_rank": ..., "batch_index": ...}.')
    if dp_rank < 0:
        raise ValueError(f"dp_rank={dp_rank} must be 0 or more.")
    if 0 < ranks <= dp_rank:
        raise ValueError(f"dp_rank={dp_rank} must be less than dp_size={ranks}.")


BUILT_IN: dict[str, Callable[..., BaseSampler]] = {
    kind.__name__: kind
    for kind in (SequentialSampler, RankAwareSampler, GRPOGroupNSampler, SeqlenBalancedSampler)
}


def resolve(sampler: Any) -> Any:
    """An instance, for an instance, a class or the name of one of ours."""
    if isinstance(sampler, str):
        if sampler not in BUILT_IN:
            raise ValueError(f"There is no sampler {sampler!r}. Choose from {list(BUILT_IN)}.")
        return BUILT_IN[sampler]()
    made = sampler() if isinstance(sampler, type) else sampler
    if not callable(getattr(made, "sample", None)):
        raise TypeError(
            f"{sampler!r} is not a sampler. Derive from BaseSampler, and write sample()."
        )
    return made


def is_built_in(sampler: object) -> bool:
    return type(sampler) in BUILT_IN.values() or is_balanced(sampler)


def is_balanced(sampler: object) -> bool:
    """Only the ledger can deal one batch to all ranks, so it does that for a subclass too."""
    return getattr(type(sampler), "sample", None) is SeqlenBalancedSampler.sample


def describe(sampler: Any) -> list[Any]:
    """What a queue stores of its sampler: enough to make one of ours, or to name the user's."""
    kind = SeqlenBalancedSampler if is_balanced(sampler) else type(sampler)
    if not is_built_in(sampler):
        return [f"{kind.__module__}.{kind.__qualname__}"]
    names = ("n_samples_per_prompt", "dp_size")
    return [kind.__name__, *(getattr(sampler, name) for name in names if hasattr(sampler, name))]
