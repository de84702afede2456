"""The client's operations: arguments checked, the back end asked, and the answer given shape."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from aiocache._formats import arrays, plain
from aiocache._sizes import format_size
from aiocache.errors import CorruptDataError, EvictedError
from aiocache.transfer import _samplers, _schema
from aiocache.transfer._backend import Backend, Put, QueueFullError
from aiocache.transfer._codec import decode, encode
from aiocache.transfer._codec.layout import parse
from aiocache.transfer._ledger.storage import MOST_ROWS
from aiocache.transfer._ledger.terms import Batch, Claim, Custom, Request, Rows, Status
from aiocache.transfer._samplers import (
    GRPOGroupNSampler,
    RankAwareSampler,
    Ready,
    Repeating,
)
from aiocache.transfer._steps import Deadline, Steps
from aiocache.transfer.metadata import BatchMeta

_INDEXES = 1 << 63
#: Seconds that `get_meta` waits for rows, and `put` for room.
TIMEOUT = 60.0
Fetched = tuple[BatchMeta, Claim | None]


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise (ValueError if value is None else TypeError)(f"{what} must be a str, not {value!r}.")
    return str(value)


def field_names(fields: Iterable[str]) -> tuple[str, ...]:
    if isinstance(fields, str):
        raise TypeError(f"data_fields must be a list of names. Did you mean [{fields!r}]?")
    return tuple(dict.fromkeys(text(name, "A field's name") for name in fields))


def indexes(values: Iterable[Any], source: str) -> list[int]:
    rows = list(map(operator.index, values))
    if rows and not -_INDEXES <= min(rows) <= max(rows) < _INDEXES:
        raise ValueError(
            f"{source} has an index that does not fit in 64 bits, so it names no row. Use the"
            " indexes that the queue gave."
        )
    return rows


def rows_of(backend: Backend, meta: BatchMeta) -> Rows:
    if not isinstance(meta, BatchMeta):
        raise TypeError(f"metadata must be a BatchMeta, not a {type(meta).__name__}.")
    if meta._origins - {backend.settings.origin}:
        raise EvictedError(
            "This metadata is from another queue, or from an earlier one of the same name. Call"
            " get_meta() on this one."
        )
    pairs = zip(meta.partition_ids, indexes(meta.global_indexes, "This metadata"), strict=True)
    stretches = itertools.groupby(pairs, operator.itemgetter(0))
    return [(text(name, "partition_id"), [row for _, row in some]) for name, some in stretches]


def to_custom(values: Iterable[Mapping[Any, Any]]) -> Custom:
    dumps = plain.dumps
    return [{dumps(key): dumps(value) for key, value in each.items()} for each in values]


def from_custom(stored: Mapping[str, str]) -> dict[Any, Any]:
    """One parse for the row: a trainer lists every key's tag each time that it looks for work."""
    flat = iter(plain.loads(f"[{','.join(itertools.chain.from_iterable(stored.items()))}]"))
    return dict(zip(flat, flat, strict=True))


def check_count(count: int) -> None:
    if not 0 < count < MOST_ROWS:
        raise ValueError(f"A put takes 1 to {MOST_ROWS - 1:,} rows, and this data has {count:,}.")


def put(
    backend: Backend,
    data: Any,
    meta: BatchMeta | None,
    partition: str | None,
    parser: encode.Parser | None,
    timeout: float | None,
) -> Steps[BatchMeta]:
    fields, count = encode.fields_of(data, parser)
    check_count(count)
    rows = text(partition, "partition_id") if meta is None else _targets(backend, meta, count)
    custom = to_custom(meta.custom_meta) if meta is not None and any(meta.custom_meta) else None
    job = Put(rows, count, custom, [encode.encode(name, field) for name, field in fields.items()])
    first = yield from store(backend, job, timeout)
    if meta is None:
        meta = BatchMeta(range(first, first + count), [str(rows)] * count)
    meta._origins = frozenset([backend.settings.origin])
    meta._describe(fields, True)
    return meta


def store(backend: Backend, job: Put, timeout: float | None) -> Steps[Any]:
    deadline = Deadline(timeout)
    while (answer := backend.store(job))[0] is None:
        if not (wait := deadline.wait(backend, answer[1])):
            size = format_size(sum(column.size for column in job.columns))
            raise QueueFullError(
                f"The queue had no room for {size} within {timeout:g} s, in memory or on disk. Rows"
                " stay until clear_samples() or clear_partition(), even once they are consumed."
            )
        yield wait
    return answer[0]


def _targets(backend: Backend, meta: BatchMeta, count: int) -> Rows:
    rows = rows_of(backend, meta)
    if meta.size != count:
        raise ValueError(f"The data has {count} rows and the metadata has {meta.size}.")
    if len(set(meta.global_indexes)) != count:
        raise ValueError("The metadata names a row twice, so it would get two values.")
    return rows


def get_data(backend: Backend, meta: BatchMeta) -> Any:
    rows, fields = rows_of(backend, meta), list(meta.field_schema)
    return read(backend, meta.size, meta._keyed, "locate", rows, fields) if rows else {}


def read(backend: Backend, count: int, keyed: bool, *finding: Any) -> Any:
    before: Mapping[str, Any] | None = None
    while True:
        found, reader = backend.locate(*finding)
        try:
            return decode.assemble(found, count, reader, keyed)
        except CorruptDataError:
            if found == before:
                raise
            before = found  # The rows may have just been cleared, or given new values.


def set_custom_meta(backend: Backend, meta: BatchMeta) -> None:
    backend.call("set_custom", rows_of(backend, meta), to_custom(meta.custom_meta), False)


def clear_samples(backend: Backend, meta: BatchMeta) -> None:
    backend.call("clear_rows", rows_of(backend, meta))


def status_pair(status: Status | None) -> tuple[Any, Any]:
    if status is None:
        return None, None
    if status.torch:
        with contextlib.suppress(ImportError):
            torch = arrays.need(arrays.TORCH)
            return torch.from_numpy(status.rows.copy()), torch.from_numpy(status.values.copy())
    return status.rows.copy(), status.values.copy()


class FetchArguments(NamedTuple):
    """The caller's arguments, not yet checked."""

    data_fields: Iterable[str]
    batch_size: int
    partition_id: str
    mode: str
    task_name: str | None
    sampling_config: Mapping[str, Any] | None
    timeout: float | None
    lease: bool = False


def fetch(backend: Backend, sampler: Any, polling: bool, asked: FetchArguments) -> Steps[Fetched]:
    """`get_meta`. The ledger applies our own samplers itself, in one step. The user's runs here
    with no lock held, and is asked again if another consumer takes one of its rows first."""
    deadline = Deadline(asked.timeout)
    name, fields = text(asked.partition_id, "partition_id"), field_names(asked.data_fields)
    if asked.mode == "force_fetch":
        return meta_of(backend, name, backend.call("everything", name, fields)[0]), None
    if asked.mode == "insert":
        return _insert(backend, name, fields, operator.index(asked.batch_size)), None
    if asked.mode != "fetch":
        raise ValueError(f'mode={asked.mode!r} must be "fetch", "force_fetch" or "insert".')
    sampler = sampler_of(backend) if sampler is None else sampler
    config = dict(asked.sampling_config or {})
    request = _request(asked, fields, sampler, config, backend.owner if asked.lease else 0)
    while True:
        if _samplers.is_built_in(sampler):
            found, version = backend.call("fetch", request)
        else:
            found, version = _ask_sampler(backend, sampler, request, config)
        if isinstance(found, Batch):
            return _fetched(backend, name, found)
        if polling or backend.settings.polling_mode:
            return BatchMeta.empty(), None
        if not (wait := deadline.wait(backend, version)):
            raise _timed_out(request, found, asked.timeout)
        yield wait


def _insert(backend: Backend, name: str, fields: tuple[str, ...], count: int) -> BatchMeta:
    check_count(count)
    first = backend.call("insert", name, count)[0]
    unknown = {"dtype": None, "shape": None, "is_nested": False, "is_non_tensor": False}
    meta = BatchMeta(range(first, first + count), [name] * count, dict.fromkeys(fields, unknown))
    meta._origins = frozenset([backend.settings.origin])
    return meta


def _fetched(backend: Backend, partition: str, batch: Batch) -> Fetched:
    try:
        return meta_of(backend, partition, batch), batch.claim
    except BaseException:  # Such as a tensor in custom_meta, in a process without torch.
        if batch.claim is not None:
            backend.call("settle", batch.claim, False)
        raise


def sampler_of(backend: Backend) -> Any:
    kind, *arguments = backend.settings.sampler
    if kind not in _samplers.BUILT_IN:
        raise ValueError(
            f"This queue was made with the sampler {kind}, and a queue stores no code. Pass it to"
            " init(sampler=...) in each process that fetches."
        )
    return _samplers.BUILT_IN[kind](*arguments)


def _request(
    asked: FetchArguments, fields: tuple[str, ...], sampler: Any, config: dict[str, Any], owner: int
) -> Request:
    task, size = text(asked.task_name, "task_name"), operator.index(asked.batch_size)
    if size < 1:
        raise ValueError(f"batch_size={size} must be at least 1.")
    group = sampler.n_samples_per_prompt if isinstance(sampler, GRPOGroupNSampler) else 1
    _samplers.check_groups(size, group)
    rank, number, batch_key = config.get("dp_rank"), config.get("batch_index"), None
    ranks = sampler.dp_size if _samplers.is_balanced(sampler) else 0
    if ranks or isinstance(sampler, RankAwareSampler):
        _samplers.check_rank(rank, number, ranks)
    if isinstance(sampler, Repeating) and rank is not None and number is not None:
        batch_key = operator.index(rank), operator.index(number)
    return Request(str(asked.partition_id), task, fields, size, group, batch_key, owner, ranks)


def _ask_sampler(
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
    size = request.size * (request.ranks or 1)
    why = ", and the sampler chose none" if ready >= size else ""
    return TimeoutError(
        f"After {timeout:g} s, task {request.task!r} still waits for {size} rows with"
        f" {list(request.fields)} in partition {request.partition!r}: {ready} that it has not had"
        f" are ready{why}. Check the producer and those names, or raise timeout=."
    )


def meta_of(backend: Backend, partition: str, batch: Batch) -> BatchMeta:
    meta = BatchMeta(batch.rows, [partition] * len(batch.rows), None, batch.ready)
    for name, (layout, shapes) in batch.fields.items():
        meta.field_schema[name] = _schema.entry_for(parse(layout), shapes)
    for mine, stored in zip(meta.custom_meta, batch.custom or (), strict=False):
        mine.update(from_custom(stored))
    meta._origins = frozenset([backend.settings.origin])
    return meta
