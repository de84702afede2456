"""Which samples may stand in for a bad one: only those that the same pass asks for.

Any other might be held out for validation, whether by a `Subset` or by a sampler.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from aiocache.datasets._frameworks import callers, wrapping
from aiocache.datasets._frameworks.ranks import this_worker
from aiocache.datasets._lookahead.tracking import reading
from aiocache.datasets._nesting import is_subset, nesting_of
from aiocache.datasets._remote import RemoteDataset

MOST_SUBSTITUTES = 20
#: Tries from the batch, the plan and the worker's past, before the rest of the pass gets its turn.
#: Bad samples often lie together.
_FIRST_TRIES = 6, 4, 4
_MOST_DRAWS = 2000


def substitutes(dataset: RemoteDataset, index: int) -> Iterator[int]:
    """Distinct indices. The batch's come first: they are at hand, and the same in every run."""
    length = len(dataset)  # type: ignore[arg-type]
    batch = reading.batch if reading.dataset is dataset else ()
    if set(map(type, batch)) != {int}:
        batch = [operator.index(each) for each in batch if hasattr(each, "__index__")]
    batch = batch if index in batch else []  # A subclass may have indices of its own.
    past = list(dataset._read_state().good)
    sources = [_mixed(batch, index), _planned(dataset, index), _mixed(past, index)]
    firsts = (itertools.islice(each, n) for each, n in zip(sources, _FIRST_TRIES, strict=True))
    others = itertools.chain(*firsts, _rest_of_pass(dataset, index), *sources)
    tried = {index}
    for other in others:
        if (other := int(other + length if other < 0 else other)) not in tried:
            tried.add(other)
            yield other
            if len(tried) > MOST_SUBSTITUTES:
                return


def _mixed(indices: Sequence[Any], index: int) -> Iterator[Any]:
    """In an order of its own for each `index`. Only the first few are ever wanted."""
    count, draw = len(indices), xxh3_64_intdigest(b"%d" % index)
    step = next(n for n in itertools.count(draw >> 48) if math.gcd(n, count or 1) == 1)
    return (indices[(draw + n * step) % count] for n in range(count))


def _planned(dataset: RemoteDataset, index: int) -> Iterator[Any]:
    for feed, number in reversed(dataset._subscriptions):
        for batch in feed.plan.batches_around((number, index)):
            yield from _mixed([other for owner, other in batch if owner == number], index)


def _rest_of_pass(dataset: RemoteDataset, index: int) -> Iterator[Any]:
    """Draws from all that the pass goes through, where the callers show what that is."""
    outermost: Any = [dataset, *callers.reading_datasets()][-1]
    node = nesting_of(outermost)
    is_seen_through = any(leaf is dataset for leaf in node.leaves())
    indices: Sequence[Any] | None = None
    if (sampler := wrapping.calling_sampler()) is not None:
        indices = wrapping.indices_of(sampler)
    elif this_worker() is None or is_subset(outermost):
        node = node if is_seen_through else nesting_of(dataset)
        indices, is_seen_through = range(len(node.dataset)), True
    if indices is None or not is_seen_through:
        return
    for draw in range(min(_MOST_DRAWS, 40 * len(indices))):
        found = node.find(indices[xxh3_64_intdigest(b"%d" % index, draw) % len(indices)])
        if found and found[0] is dataset:
            yield found[1]
