"""`get_meta`: a sampler's choice, made and recorded for every process to see.

The ledger applies our own samplers itself, in one step. The user's runs in the calling process with
no lock held, and is asked again if another consumer takes one of its rows first.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from aiocache.transfer import _samplers, _schema
from aiocache.transfer._backend import Backend
from aiocache.transfer._codec import plain
from aiocache.transfer._codec.layout import parse
from aiocache.transfer._ledger.ledger import Batch, Request
from aiocache.transfer._ledger.state import Claim
from aiocache.transfer._operations import field_names, indexes, text
from aiocache.transfer._samplers import GRPOGroupNSampler, RankAwareSampler, Ready, Repeating
from aiocache.transfer._steps import Patience, Steps
from aiocache.transfer.metadata import BatchMeta

Fetched = tuple[BatchMeta, Claim | None]


class Order(NamedTuple):
    """The caller's arguments, not yet checked."""

    data_fields: Iterable[str]
    batch_size: int
    partition_id: str
    mode: str
    task_name: str | None
    sampling_config: Mapping[str, Any] | None
    timeout: float | None
    lease: bool = False


def fetch(backend: Backend, sampler: Any, polling: bool, order: Order) -> Steps[Fetched]:
    patience = Patience(order.timeout)
    name, fields = text(order.partition_id, "partition_id"), field_names(order.data_fields)
    if order.mode == "force_fetch":
        return _meta_of(backend, name, backend.call("everything", name, fields)[0]), None
    if order.mode != "fetch":
        raise ValueError(f'mode={order.mode!r} must be "fetch" or "force_fetch".')
    sampler = _sampler_of(backend) if sampler is None else sampler
    config = dict(order.sampling_config or {})
    request = _request(order, fields, sampler, config, backend.owner if order.lease else 0)
    while True:
        if _samplers.is_built_in(sampler):
            found, version = backend.call("fetch", request)
        else:
            found, version = _consult(backend, sampler, request, config)
        if isinstance(found, Batch):
            return _handed_over(backend, name, found)
        if polling or backend.settings.polling_mode:
            return BatchMeta.empty(), None
        if not (wait := patience.wait(backend, version)):
            raise _timed_out(request, found, order.timeout)
        yield wait


def _handed_over(backend: Backend, partition: str, batch: Batch) -> Fetched:
    try:
        return _meta_of(backend, partition, batch), batch.claim
    except BaseException:  # Such as a tensor in custom_meta, in a process without torch.
        if batch.claim is not None:
            backend.call("settle", batch.claim, False)
        raise


def _sampler_of(backend: Backend) -> Any:
    kind, *arguments = backend.settings.sampler
    if kind not in _samplers.BUILT_IN:
        raise ValueError(
            f"This queue was made with the sampler {kind}, and a queue stores no code. Pass it to"
            " init(sampler=...) in each process that fetches."
        )
    return _samplers.BUILT_IN[kind](*arguments)


def _request(
    order: Order, fields: tuple[str, ...], sampler: Any, config: dict[str, Any], owner: int
) -> Request:
    task, size = text(order.task_name, "task_name"), operator.index(order.batch_size)
    if size < 1:
        raise ValueError(f"batch_size={size} must be at least 1.")
    group = sampler.n_samples_per_prompt if isinstance(sampler, GRPOGroupNSampler) else 1
    _samplers.check_groups(size, group)
    rank, number, turn = config.get("dp_rank"), config.get("batch_index"), None
    if isinstance(sampler, RankAwareSampler):
        _samplers.check_rank(rank, number)
    if isinstance(sampler, Repeating) and rank is not None and number is not None:
        turn = operator.index(rank), operator.index(number)
    return Request(str(order.partition_id), task, fields, size, group, turn, owner)


def _consult(
    backend: Backend, sampler: Any, request: Request, config: dict[str, Any]
) -> tuple[Batch | int, int]:
    refused = None
    while True:
        ready, version = backend.call("offer", request)
        if not isinstance(ready, Ready):
            return ready, version
        offered = set(ready)
        chosen = sampler.sample(ready, request.size, **config)
        rows, consumed = (indexes(each, "The sampler's choice") for each in chosen)
        if not rows:
            return len(offered), version
        if not offered.issuperset(rows) and rows == refused:
            raise ValueError(f"The sampler chose rows that are not in {request.partition!r}.")
        # A sampler may hand out again what it has handed out before.
        batch, version = backend.call("accept", request, rows, sorted(offered & set(consumed)))
        if batch is not None:
            return batch, version
        refused = rows


def _timed_out(request: Request, ready: int, timeout: float | None) -> TimeoutError:
    why = ", and the sampler chose none" if ready >= request.size else ""
    return TimeoutError(
        f"After {timeout:g} s, task {request.task!r} still waits for {request.size} rows with"
        f" {list(request.fields)} in partition {request.partition!r}: {ready} that it has not had"
        f" are ready{why}. Check the producer and those names, or raise timeout=."
    )


def _meta_of(backend: Backend, partition: str, batch: Batch) -> BatchMeta:
    meta = BatchMeta(batch.rows, [partition] * len(batch.rows), None, batch.ready)
    for name, (layout, shapes) in batch.fields.items():
        meta.field_schema[name] = _schema.entry_for(parse(layout), shapes)
    for mine, stored in zip(meta.custom_meta, batch.custom or (), strict=False):
        mine.update((plain.loads(key), plain.loads(value)) for key, value in stored.items())
    meta._origins = frozenset([backend.settings.origin])
    return meta
