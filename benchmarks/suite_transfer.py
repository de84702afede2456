"""Transfer queue

A round trip is `put`, `get_meta` and `get_data` of a TensorDict, then a sum over all of the result,
so that a mapping pays for its page faults. Clearing the rows is not timed. The same function drives
both packages, from one process. TransferQueue runs on a one-node Ray cluster on loopback, with its
default in-memory storage, and is measured with one storage unit and with two: the faster counts.
Before timing, one program runs against both, and their answers must agree. A round trip by key is
`kv_batch_put` with tags, `kv_batch_get`, the sum and `kv_clear`.

For flatness, a partition is filled eight rows at a time. Half of its rows lack the wanted field and
half are consumed. Each timed cycle adds eight rows, fetches, reads and clears them, so the size
holds. Among keys, every row has a tag and a cycle is the round trip by key.

In the crowd, each producer puts 8 x 512 at a time and each consumer fetches, reads and clears as
many. CPU is that of all of them once they have joined.
"""

import contextlib
import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

import aiocache.transfer as ours
from benchmarks.harness import Row, Timings, interleave, isolated, times
from tests.raycluster import RayCluster

#: A name, a batch, round trips in one run, the unit and the target.
SIZES = [
    ("8 x 512 int64", (8, 512), 20, "us", 5),
    ("64 MB", (64, 125_000), 1, "ms", 2),
]
CYCLES, PUTS = 2000, 3200


def _trips(client: Any, data: TensorDict, count: int) -> float:
    seconds, wanted = 0.0, int(data["x"].sum())
    for _ in range(count):
        began = time.perf_counter()
        client.put(data, partition_id="p")
        meta = client.get_meta(["x"], len(data), "p", task_name="t")
        got = client.get_data(meta)["x"]
        total = int((got.values() if got.is_nested else got).sum())
        seconds += time.perf_counter() - began
        assert total == wanted
        client.clear_samples(meta)
    return seconds


def _keyed_trips(tq: ModuleType, data: TensorDict, count: int, **queue: Any) -> float:
    if queue:
        tq.init(**queue)
    keys, wanted = [f"key {n}" for n in range(len(data))], int(data["x"].sum())
    began = time.perf_counter()
    for _ in range(count):
        tq.kv_batch_put(keys, "p", data, [{"status": "done"}] * len(keys))
        assert int(tq.kv_batch_get(keys, "p")["x"].values().sum()) == wanted
        tq.kv_clear(keys, "p")
    return time.perf_counter() - began


def _answers(tq: ModuleType) -> list[Any]:
    """What a program that knows only the common interface sees."""
    client, seen = tq.get_client(), []

    def note(meta: Any) -> Any:
        data = client.get_data(meta)
        values = {name: [row.tolist() for row in data[name]] for name in meta.field_names}
        shapes = {name: [tuple(s) for s in meta.get_shapes(name)] for name in meta.field_names}
        dtypes = [meta.get_dtypes(name) for name in meta.field_names]
        seen.append([meta.global_indexes, meta.is_ready, meta.custom_meta, values, shapes, dtypes])
        return meta

    ragged = torch.nested.as_nested_tensor(
        [torch.ones(n) for n in (1, 3, 2, 4)], layout=torch.jagged
    )
    client.put(TensorDict({"x": torch.arange(12).reshape(6, 2)}, 6), partition_id="a")
    meta = note(client.get_meta(["x"], 4, "a", task_name="one"))
    meta.update_custom_meta([{"n": n} for n in range(4)])
    seen.append(client.put(data=TensorDict({"y": ragged}, 4), metadata=meta).field_names)
    meta = note(
        client.get_meta(data_fields=["x", "y"], batch_size=4, partition_id="a", task_name="2")
    )
    note(tq.BatchMeta.concat(meta.chunk(3)[::-1]).select_fields(["y", "unknown"]))
    note(meta.select_fields(["x"]).union(meta.select_fields(["y"]))[1:3])
    seen.append([each.tolist() for each in client.get_production_status(["x", "y"], "a")])
    seen.append([each.tolist() for each in client.get_consumption_status("one", "a")])
    seen += [client.get_consumption_status("one", "b"), client.get_production_status(["z"], "a")]
    seen += [client.check_production_status([name], "a") for name in "xy"]
    seen += [client.reset_consumption("a", "one"), client.get_partition_list()]
    client.clear_samples(meta[:2])
    note(client.get_meta(["x"], 4, "a", task_name="one"))
    seen.append(client.check_consumption_status("one", "a"))
    everything = client.get_meta(["y"], 1, "a", mode="force_fetch")
    seen.append(sorted(zip(everything.global_indexes, everything.production_status, strict=True)))
    client.clear_partition("a")
    return [*seen, client.get_partition_list()]


@contextlib.contextmanager
def _peer(units: int) -> Iterator[ModuleType]:
    import transfer_queue
    from omegaconf import OmegaConf

    storage = {"SimpleStorage": {"num_data_storage_units": units}}
    transfer_queue.init(OmegaConf.create({"backend": storage}))
    try:
        yield transfer_queue
    finally:
        transfer_queue.close()


def _measure(clients: dict[str, Any]) -> Iterator[Timings]:
    for _, shape, count, _, _ in SIZES:
        data = TensorDict({"x": torch.randint(1000, shape)}, shape[0])
        for client in clients.values():
            _trips(client, data, 1)
        yield interleave({k: functools.partial(_trips, c, data, count) for k, c in clients.items()})


def _measure_keyed(peer: ModuleType, scratch: Path) -> Timings:
    _, shape, count, _, _ = SIZES[0]
    data = TensorDict({"x": torch.randint(1000, shape)}, shape[0])
    trips = functools.partial(_keyed_trips, ours, data, count, name="bench", directory=scratch)
    contenders = {
        backend: functools.partial(trips, backend=backend) for backend in ("local", "ray")
    }
    contenders["peer"] = functools.partial(_keyed_trips, peer, data, count)
    for contender in contenders.values():
        contender()
    return interleave(contenders)


def _beside_the_peer(scratch: Path) -> list[list[Timings]]:
    # With its default of 8 on a smaller machine, the peer logs a warning at every call.
    os.environ.setdefault("TQ_NUM_THREADS", str(min(8, torch.get_num_threads())))
    clients, answers, by_units = {}, [], []
    with RayCluster(1, cpus=8, object_store=1 << 30) as cluster:
        cluster.connect()
        for backend in ("local", "ray"):
            ours.init(name="bench", directory=scratch, backend=backend)
            clients[backend] = ours.get_client()
            answers.append(_answers(ours))
        for units in (1, 2):
            with _peer(units) as peer:
                assert answers == [theirs := _answers(peer)] * 2, (answers, theirs)
                plain = _measure({**clients, "peer": peer.get_client()})
                by_units.append([*plain, _measure_keyed(peer, scratch)])
        ours.close()
    return by_units


def round_trips(scratch: Path) -> Iterator[Row]:
    by_units = isolated(_beside_the_peer, scratch)
    cases = [*SIZES, (f"{SIZES[0][0]} by key", *SIZES[0][1:])]
    for (name, _, count, unit, target), *both in zip(cases, *by_units, strict=True):
        runs = min(both, key=lambda runs: statistics.median(runs["peer"]))
        compare = functools.partial(times, against="TransferQueue", theirs=runs["peer"], unit=unit)
        yield compare(f"Round trip of {name}", runs["local"], sooner=target, count=count)
        yield compare(f'The same with `backend="ray"`, {name}', runs["ray"], count=count)


def _filled(scratch: Path, rows: int) -> Any:
    ours.init(name=f"{rows} rows", directory=scratch)
    client, values = ours.get_client(), np.zeros((8, 4), np.int64)
    for _ in range(rows // 16):
        client.put({"x": values}, partition_id="p")
        client.put({"other": values}, partition_id="p")
    client.get_meta(["x"], rows // 16 * 8, "p", task_name="t")
    return client


def _cycles(client: Any) -> float:
    data, began = {"x": np.ones((8, 4), np.int64)}, time.perf_counter()
    for _ in range(CYCLES):
        client.put(data, partition_id="p")
        meta = client.get_meta(["x"], 8, "p", task_name="t")
        assert client.get_data(meta)["x"].all() and not client.check_consumption_status("t", "p")
        client.clear_samples(meta)
    return time.perf_counter() - began


def flatness(scratch: Path) -> Iterator[Row]:
    few, many = _filled(scratch, 1000), _filled(scratch, 1_000_000)
    runs = interleave({"few": lambda: _cycles(few), "many": lambda: _cycles(many)})
    for client in (few, many):
        client.clear_partition("p")
    ours.close()
    case, against = "A cycle of five calls among a million rows", "a thousand rows"
    yield times(case, runs["many"], against, runs["few"], at_most=1.5, count=CYCLES, unit="us")


def key_flatness(scratch: Path) -> Iterator[Row]:
    data, contenders = TensorDict({"x": torch.ones(8, 4)}, 8), {}
    many = TensorDict({"x": torch.ones(100, 4)}, 100)
    for count in (1000, 1_000_000):
        ours.init(**(queue := {"name": f"{count} keys", "directory": scratch}))
        for at in range(0, count, 100):
            ours.kv_batch_put([f"old {at + n}" for n in range(100)], "p", many, [{"at": at}] * 100)
        contenders[queue["name"]] = functools.partial(_keyed_trips, ours, data, CYCLES, **queue)
    few, most = interleave(contenders).values()
    for name in contenders:
        ours.init(name=name, directory=scratch)
        ours.get_client().clear_partition("p")
    ours.close()
    case, against = "A round trip by key among a million keys", "a thousand keys"
    yield times(case, most, against, few, at_most=1.5, count=CYCLES, unit="us")


def _in_a_crowd(produces: bool, count: int, start: Any, spent: Any) -> None:
    client, data = ours.get_client(), {"x": np.ones((8, 512), np.int64)}
    client.get_partition_list()
    start.wait()
    began = time.process_time()
    for _ in range(count):
        if produces:
            client.put(data, partition_id="p")
        else:
            meta = client.get_meta(["x"], 8, "p", task_name="t")
            assert client.get_data(meta)["x"].all()
            client.clear_samples(meta)
    spent.put(time.process_time() - began)
    start.wait()


def _crowd(scratch: Path, pairs: int) -> float:
    ours.init(directory=scratch)
    context = multiprocessing.get_context("fork")
    start, spent = context.Barrier(2 * pairs), context.SimpleQueue()
    work = [(n < pairs, PUTS // pairs, start, spent) for n in range(2 * pairs)]
    members = [context.Process(target=_in_a_crowd, args=each) for each in work]
    for member in members:
        member.start()
    seconds = sum(spent.get() for _ in members)
    for member in members:
        member.join()
    ours.close()
    return seconds


def crowd(scratch: Path) -> Iterator[Row]:
    runs = interleave({"16": lambda: _crowd(scratch, 16), "2": lambda: _crowd(scratch, 2)})
    case = "CPU for each put with 16 producers and 16 consumers"
    yield times(case, runs["16"], "2 and 2", runs["2"], at_most=2, count=PUTS, unit="us")


CASES = [round_trips, flatness, key_flatness, crowd]
