"""What both back ends must do."""

# ruff: noqa: F811

import asyncio
import contextlib
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

import aiocache.transfer as tq
from aiocache import CacheError, EvictedError
from tests.aiocache.transfer.support import everything, fetch, numbered, numbers, open_queue
from tests.aiocache.transfer.worlds import client, join, world  # noqa: F401
from tests.support import until


def test_stages_add_columns_and_each_task_gets_each_row_once(client):
    first = client.put(numbered(0, 6), partition_id="p")
    assert first.is_ready and first.field_names == ["x"] and first.partition_ids == ["p"] * 6
    taken = fetch(client, 4, task="score")
    assert taken.global_indexes == first.global_indexes[:4]
    assert client.put({"y": np.arange(4.0)}, taken).field_names == ["x", "y"]
    with pytest.raises(TimeoutError, match=r"5 rows with \['x', 'y'\].*4 that it has not had"):
        fetch(client, 5, ["x", "y"], timeout=0.02)
    both = client.get_data(fetch(client, 4, ["x", "y"]))
    assert numbers(both) == both["y"].tolist() == [0, 1, 2, 3]
    assert numbers(client.get_data(fetch(client, 2, task="score"))) == [4, 5]
    with pytest.raises(TimeoutError):
        fetch(client, 1, task="score", timeout=0)


def test_data_follows_the_metadata_across_puts_and_partitions(client):
    metas = [client.put(numbered(n, n + 4), partition_id=p) for n, p in enumerate("pqp")]
    mixed = tq.BatchMeta.concat(metas).select_samples([9, 0, 1, 5, 0, 11])
    assert numbers(client.get_data(mixed)) == [3, 0, 1, 2, 0, 5]
    client.put({"y": list("abcd")}, some := mixed[:4])
    assert client.get_data(some[::-1].select_fields(["y"])) == {"y": list("dcba")}
    assert client.get_data(tq.BatchMeta.empty()) == {}


def same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor) and wanted.is_nested:
        assert got.layout == wanted.layout
        same(list(got.unbind()), list(wanted.unbind()))
    elif isinstance(wanted, torch.Tensor | np.ndarray):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert got.tolist() == wanted.tolist()
    elif isinstance(wanted, list | tuple):
        for one, other in zip(got, wanted, strict=True):
            same(one, other)
    elif isinstance(wanted, dict):
        assert list(got) == list(wanted)
        same(list(got.values()), list(wanted.values()))
    else:
        assert got == wanted


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_every_kind_of_field_comes_back_as_it_was(client):
    ragged = [torch.arange(n * 2.0).reshape(n, 2).bfloat16() for n in (3, 0, 1)]
    data = {
        "bfloat16": torch.randn(3, 5).bfloat16(),
        "transposed": torch.arange(12).reshape(4, 3).T,
        "gradient": torch.ones(3, 2, requires_grad=True),
        "bool": torch.tensor([True, False, True]),
        "no width": torch.empty(3, 0),
        "jagged": torch.nested.as_nested_tensor(ragged, layout=torch.jagged),
        "strided": torch.nested.as_nested_tensor([torch.ones(n, 4 - n) for n in (1, 2, 3)]),
        "tensors": ragged,
        "arrays": [np.arange(3), np.array(7), np.zeros((2, 2), np.int64)],
        "big-endian": np.arange(6, dtype=">u2")[::2],
        "dates": np.array(["2020-01-01", "2021-02-03", "1999-12-31"], "M8[D]"),
        "strings": np.array(["a", "日本語", ""]),
        "table": np.array([["a", "b"], ["c", "dd"], ["e", "f"]]),
        "objects": np.array([{"a": 1}, None, "x"], object),
        "values": [None, {"dict": (1, 2**70), 3: {b"\xff"}}, ["\ud800", float("inf"), True]],
        "mixed": [np.float32(1.5), {"pixels": torch.ones(2, 2).half()}, np.arange(2)],
    }
    client.put(data, partition_id="p")
    meta = fetch(client, 3, list(data))
    same(client.get_data(meta), data)
    assert meta.get_shapes("jagged") == [(3, 2), (0, 2), (1, 2)]
    assert meta.get_shapes("bfloat16") == [(5,)] * 3 and meta.get_shapes("bool") == [()] * 3
    assert meta.get_dtypes("jagged") == [torch.bfloat16] * 3
    assert meta.field_schema["values"]["is_non_tensor"] and meta.field_schema["jagged"]["is_nested"]
    picked = client.get_data(meta.select_samples([2, 0]))
    same(list(picked["jagged"].unbind()), [ragged[2], ragged[0]])
    same(picked["values"], [data["values"][2], None])


def test_a_tensordict_comes_back_as_one(client):
    fields = {"x": torch.arange(3), "text": NonTensorStack("a", "b", "c")}
    data = TensorDict({**fields, "all": NonTensorData("same", batch_size=[3])}, batch_size=[3])
    data["lists"] = NonTensorStack(*map(NonTensorData, [[1], [2, 3], []]))
    got = client.get_data(client.put(data, partition_id="p")[1:])
    assert isinstance(got, TensorDict) and got.batch_size == (2,) and got["x"].tolist() == [1, 2]
    assert list(got["text"]) == ["b", "c"] and list(got["all"]) == ["same"] * 2
    assert got.get("lists").tolist() == [[2, 3], []]
    assert torch.equal(client.get_production_status(["x"], "p")[1], torch.ones(3, 1).char())


def test_puts_of_different_widths_come_back_ragged(client):
    for width in (2, 3):
        client.put({"x": torch.ones(2, width), "n": np.ones((2, width))}, partition_id="p")
    meta = fetch(client, 4, ["x", "n"])
    data = client.get_data(meta)
    assert meta.get_shapes("x") == [(2,), (2,), (3,), (3,)] == [row.shape for row in data["n"]]
    assert [len(row) for row in data["x"].unbind()] == [2, 2, 3, 3]
    assert client.get_data(meta[2:])["x"].shape == (2, 3)


@pytest.mark.parametrize("width", [4, 100_000])
def test_nobody_sees_writes_to_what_was_put_or_got(client, width):
    data = {"x": torch.from_numpy(numbered(0, 4, width)["x"])}
    meta = client.put(data, partition_id="p")
    data["x"].zero_()
    mine, other = client.get_data(meta), client.get_data(meta)
    mine["x"].add_(10)
    assert numbers(other) == numbers(client.get_data(meta)) == [0, 1, 2, 3]
    client.clear_partition("p")
    client.put(numbered(7, 11, width), partition_id="p")
    assert numbers(mine) == [10, 11, 12, 13] and numbers(other) == [0, 1, 2, 3]


def test_force_fetch_gives_every_row_and_consumes_none(client):
    assert everything(client).size == 0
    meta = client.put(numbered(0, 3), partition_id="p")
    client.put({"y": [np.ones(2)]}, meta[1])
    found = everything(client, ["x", "y", "unknown"])
    assert found.global_indexes == meta.global_indexes and found.field_names == ["x", "y"]
    assert everything(client, ["x", "y"]).production_status.tolist() == [0, 1, 0]
    assert found.get_shapes("y") == [None, (2,), None]
    with pytest.raises(ValueError, match="has no field 'y' yet"):
        client.get_data(found)
    assert fetch(client, 3).size == 3


def test_status_and_reset(client):
    assert client.get_production_status(["x"], "p") == (None, None)
    assert client.get_consumption_status("t", "p") == (None, None)
    assert not client.check_production_status(["x"], "p")
    assert not client.check_consumption_status("t", "p")
    meta = client.put(numbered(0, 3), partition_id="p")
    assert client.get_production_status(["x", "y"], "p") == (None, None)
    client.put({"y": [1, 2]}, meta[:2])
    indexes, status = client.get_production_status(["y", "x"], "p")
    assert indexes.tolist() == meta.global_indexes and status.tolist() == [[1, 1], [1, 1], [0, 1]]
    assert client.check_production_status(["x"], "p") is True
    assert client.check_production_status(["x", "y"], "p") is False
    fetch(client, 2), fetch(client, 3, task="u")
    assert client.get_consumption_status("t", "p")[1].tolist() == [1, 1, 0]
    assert [client.check_consumption_status(task, "p") for task in "tu"] == [False, True]
    assert client.reset_consumption("p", "t") and fetch(client, 3).size == 3
    assert client.check_consumption_status("u", "p")
    client.reset_consumption("p")
    assert not any(client.get_consumption_status(task, "p")[1].any() for task in "tu")
    assert client.get_partition_list() == ["p"]


def test_custom_meta_is_replaced_by_set_and_merged_by_put(client):
    meta = client.put(numbered(0, 2), partition_id="p")
    stale = meta.copy()
    meta.update_custom_meta([{"score": 0.5, 1: (2,)}, {}])
    client.set_custom_meta(meta)
    stale.update_custom_meta([{"stage": "b"}] * 2)
    client.put({"y": [1, 2]}, stale)
    assert fetch(client, 2).custom_meta == [{"score": 0.5, 1: (2,), "stage": "b"}, {"stage": "b"}]
    meta.clear_custom_meta()
    client.set_custom_meta(meta)
    assert everything(client).custom_meta == [{}, {}]


def test_stale_metadata_never_reads_another_row(client):
    meta = client.put(numbered(0, 4), partition_id="p")
    client.clear_samples(meta[:2])
    client.clear_samples(meta[:2])
    client.put(numbered(8, 10), partition_id="p")
    for use in (client.get_data, client.set_custom_meta, lambda m: client.put({"y": [0] * 4}, m)):
        with pytest.raises(EvictedError, match="has been cleared"):
            use(meta)
    assert client.get_production_status(["y"], "p") == (None, None)
    assert numbers(client.get_data(fetch(client, 4))) == [2, 3, 8, 9]
    client.clear_partition("p")
    assert client.get_partition_list() == []
    client.put(numbered(0, 9), partition_id="p")
    with pytest.raises(EvictedError):
        client.get_data(meta[2:])


def test_bad_input_is_refused_and_changes_nothing(client):
    meta = client.put(numbered(0, 2), partition_id="p")
    for error, message, call in [
        (ValueError, "partition_id", lambda: client.put(numbered(0, 2))),
        (ValueError, "same number", lambda: client.put({"a": [1], "b": [1, 2]}, None, "p")),
        (ValueError, "has 0", lambda: client.put({"a": []}, None, "p")),
        (ValueError, "holds int64", lambda: client.put({"x": np.ones((1, 4))}, None, "p")),
        (ValueError, "3 rows", lambda: client.put({"y": [1, 2, 3]}, meta)),
        (ValueError, "twice", lambda: client.put({"y": [1, 2]}, meta.select_samples([0, 0]))),
        (ValueError, "scalar", lambda: client.put({"y": np.array(1)}, meta)),
        (TypeError, "'y'.*nothing is pickled", lambda: client.put({"y": [1, object()]}, meta)),
        (TypeError, "is a str", lambda: client.put({"y": "ab"}, meta)),
        (TypeError, "sparse", lambda: client.put({"y": torch.eye(2).to_sparse()}, meta)),
        (TypeError, "TensorDict", lambda: client.put([1], meta)),
        (TypeError, "BatchMeta", lambda: client.get_data([0])),
        (TypeError, "Did you mean", lambda: fetch(client, 1, "x")),
        (ValueError, "task_name", lambda: client.get_meta(["x"], 1, "p")),
        (ValueError, "mode", lambda: fetch(client, 1, mode="peek")),
        (ValueError, "batch_size", lambda: fetch(client, 0)),
        (ValueError, "timeout", lambda: fetch(client, 1, timeout=float("nan"))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert everything(client, ["x", "y", "a"]).field_names == meta.field_names == ["x"]
    assert fetch(client, 2).global_indexes == everything(client).global_indexes


def test_polling_mode_returns_an_empty_batch(join):
    client = join(polling_mode=True)
    client.put(numbered(0, 2), partition_id="p")
    assert fetch(client, 3).size == 0 and fetch(client, 2).size == 2
    with client.lease(["x"], 1, "p", "t") as meta:
        assert meta.size == 0


def test_threads_share_the_rows_out_while_others_wait(client):
    with ThreadPoolExecutor(6) as pool:
        waiting = [pool.submit(lambda: [fetch(client, 2) for _ in range(5)]) for _ in range(4)]
        list(pool.map(lambda n: client.put(numbered(n, n + 4), None, "p"), range(0, 40, 4)))
        metas = tq.BatchMeta.concat([meta for each in waiting for meta in each.result()])
    assert sorted(numbers(client.get_data(metas))) == list(range(40))


def test_groups_are_whole_even_when_neighbours_would_pass_for_one(join):
    client = join(sampler=tq.GRPOGroupNSampler(4))
    client.put(numbered(0, 3), partition_id="other")
    first = client.put(numbered(0, 10), partition_id="p")
    client.put(numbered(0, 3), partition_id="other")
    meta = tq.BatchMeta.concat([first, client.put(numbered(10, 12), partition_id="p")])
    client.put({"y": [0] * 6}, meta[1:7])
    with pytest.raises(TimeoutError, match="chose none"):
        fetch(client, 4, ["y"], timeout=0)
    client.put({"y": [0] * 4}, meta[8:])
    assert numbers(client.get_data(fetch(client, 4, ["x", "y"]))) == [8, 9, 10, 11]
    with pytest.raises(ValueError, match="multiple"):
        fetch(client, 6)


def test_a_rank_gets_the_same_rows_in_every_process(join, world):
    client = join(sampler=tq.RankAwareSampler)
    client.put(numbered(0, 6), partition_id="p")

    def batch(rank, number):
        config = {"dp_rank": rank, "batch_index": number}
        return numbers(client.get_data(fetch(client, 2, sampling_config=config)))

    assert [batch(0, 0), batch(1, 0), batch(0, 1)] == [[0, 1], [2, 3], [4, 5]]
    assert world.elsewhere(lambda: [batch(1, 0), batch(0, 1)]) == [[2, 3], [4, 5]]
    client.reset_consumption("p")
    assert batch(1, 0) == [0, 1]
    client.clear_samples(everything(client)[:1])
    with pytest.raises(EvictedError, match="batch 0 of dp_rank 1"):
        batch(1, 0)
    with pytest.raises(ValueError, match="sampling_config"):
        fetch(client, 2)


class Newest(tq.BaseSampler):
    meanwhile = None

    def sample(self, ready_indexes, batch_size, keep=0, rows=None):
        if action := self.meanwhile:
            self.meanwhile = None
            action()
        rows = rows or ready_indexes[::-1][:batch_size]
        return rows, rows[keep:]


def test_the_users_sampler_holds_no_lock_and_loses_no_race(join):
    client = join(sampler=(sampler := Newest()))
    client.put(numbered(0, 6), partition_id="p")
    assert numbers(client.get_data(fetch(client, 2, sampling_config={"keep": 1}))) == [5, 4]
    rival = []
    sampler.meanwhile = lambda: rival.append(fetch(client, 1))
    assert numbers(client.get_data(fetch(client, 2))) == [3, 2]
    assert numbers(client.get_data(rival[0])) == [5]
    with pytest.raises(ValueError, match="sampler chose rows"):
        fetch(client, 1, sampling_config={"rows": [10**9]})


def test_a_lease_consumes_only_on_success(client):
    client.put(numbered(0, 4), partition_id="p")
    with pytest.raises(KeyError), client.lease(["x"], 2, "p", "t") as lost:
        assert numbers(client.get_data(fetch(client, 2))) == [2, 3]
        assert not client.check_consumption_status("t", "p")
        raise KeyError
    with client.lease(["x"], 2, "p", "t", timeout=0) as again:
        assert again.global_indexes == lost.global_indexes
        client.clear_samples(again[0])
    assert client.check_consumption_status("t", "p")


def test_a_killed_consumers_lease_comes_back_and_a_killed_producers_rows_stay(client, world):
    def work():
        client.put(numbered(0, 4, 50_000), partition_id="p")
        with client.lease(["x"], 2, "p", "t"):
            pass
        with client.lease(["x"], 2, "p", "t"):
            os.kill(os.getpid(), signal.SIGKILL)

    world.until_killed(work)
    assert numbers(client.get_data(fetch(client, 2))) == [2, 3]
    assert client.check_consumption_status("t", "p")


def test_a_named_queue_outlasts_its_processes_until_it_is_empty(world):
    backend = world.name
    meta = world.elsewhere(
        lambda: (
            open_queue(name="kept", backend=backend, polling_mode=True).put(
                numbered(0, 4), None, "p"
            ),
            tq.close(),
        )[0]
    )
    client = open_queue(name="kept", backend=backend)
    assert fetch(client, 5).size == 0
    assert numbers(client.get_data(pickle.loads(pickle.dumps(meta)))) == [0, 1, 2, 3]
    client.clear_partition("p")
    tq.close()
    with pytest.raises(CacheError, match="closed"):
        client.get_partition_list()
    client = open_queue(name="kept", backend=backend)
    assert client.put(numbered(4, 8), None, "p").global_indexes == meta.global_indexes
    with pytest.raises(EvictedError, match="earlier one"):
        client.get_data(meta[1:].copy())
    client.clear_partition("p")


def test_descendants_find_an_unnamed_queue(world):
    client = open_queue(backend=world.name)
    client.put(numbered(0, 2), partition_id="p")

    def stage():
        tq.init()
        return tq.get_client().put({"y": ["a", "b"]}, fetch(tq.get_client(), 2)).size

    assert world.elsewhere(stage) == 2
    assert client.get_data(fetch(client, 2, ["y"], "u")) == {"y": ["a", "b"]}


async def test_the_async_twins(client):
    waiters = [client.async_get_meta(["x"], 2, "p", task_name=f"t{n}") for n in range(50)]
    waiting = asyncio.gather(*waiters)  # More than there are threads.
    meta = await client.async_put(numbered(0, 2), partition_id="p")
    assert [each.global_indexes for each in await waiting] == [meta.global_indexes] * 50
    assert numbers(await client.async_get_data(meta)) == [0, 1]
    meta.update_custom_meta([{"a": 1}, {}])
    await client.async_set_custom_meta(meta)
    assert await client.async_check_consumption_status("t0", "p")
    assert await client.async_reset_consumption("p", "t0")
    with contextlib.suppress(KeyError):
        async with client.async_lease(["x"], 2, "p", "t0"):
            raise KeyError
    async with client.async_lease(["x"], 1, "p", "t0", timeout=0) as leased:
        assert leased.custom_meta == [{"a": 1}]
    assert (await client.async_get_consumption_status("t0", "p"))[1].tolist() == [1, 0]
    await client.async_clear_samples(leased)
    assert (await client.async_get_production_status(["x"], "p"))[1].tolist() == [[1]]
    assert await client.async_check_production_status(["x"], "p")
    with pytest.raises(TimeoutError):
        await client.async_get_meta(["x"], 2, "p", task_name="new", timeout=0.01)
    await client.async_clear_partition("p")
    assert await client.async_get_partition_list() == []


async def test_a_cancelled_fetch_gives_its_rows_back(client, monkeypatch):
    client.put(numbered(0, 2), partition_id="p")
    taken, cancelled, call = threading.Event(), threading.Event(), client._backend().call

    def slow(command, *arguments):
        answer = call(command, *arguments)
        taken.set()
        cancelled.wait(20)
        return answer

    monkeypatch.setattr(client._backend(), "call", slow)
    task = asyncio.create_task(client.async_get_meta(["x"], 2, "p", task_name="t"))
    await asyncio.to_thread(taken.wait, 20)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    cancelled.set()
    assert fetch(client, 2).size == 2


def test_a_dataset_yields_matching_micro_batches(client):
    client.put(numbered(0, 10), partition_id="p")
    client.put(numbered(20, 25), partition_id="q")
    dataset = tq.StreamingDataset(None, 5, 2, ["x"], "p", "t", 0, True)
    pairs = [next(iter(dataset)), *dataset]
    assert [numbers(data) for data, _ in pairs] == [[0, 1], [2, 3], [4], [5, 6], [7, 8], [9]]
    assert all(numbers(client.get_data(meta)) == numbers(data) for data, meta in pairs)
    dataset.step("q")
    assert [n for data, _ in dataset for n in numbers(data)] == [20, 21, 22, 23, 24]


def test_closing_wakes_a_waiter(join):
    client = join()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(fetch, client, 1, timeout=None)
        until(waiting.running)
        tq.close()
        with pytest.raises(CacheError, match="closed"):
            waiting.result(20)


def test_a_dead_actor_is_a_clear_error(world):
    if world.name != "ray":
        pytest.skip("only Ray has an actor")  # A parameter of its own would start a second cluster.
    client = open_queue(name="doomed", backend="ray")
    world.ray.kill(world.ray.get_actor("named-doomed", "aiocache.transfer"))
    with pytest.raises(CacheError, match="cannot be reached"):
        fetch(client, 1)


def test_an_unnamed_queue_that_has_ended_is_not_started_again(world):
    conf = tq.init(backend=world.name)
    client = tq.get_client()
    client.put(numbered(0, 2), partition_id="p")
    pickled = pickle.dumps(client)
    assert world.elsewhere(lambda: open_queue(conf=conf).get_partition_list()) == ["p"]
    tq.close()
    with pytest.raises(CacheError, match="has ended"):
        tq.init(conf)
    with pytest.raises(CacheError, match="has ended"):
        pickle.loads(pickled).get_partition_list()
    assert open_queue(backend=world.name).get_partition_list() == []


@pytest.mark.parametrize("index", [2**63, -(2**63) - 1])
def test_an_index_beyond_64_bits_is_refused(join, index):
    class Wild(tq.BaseSampler):
        def sample(self, ready_indexes, batch_size):
            return [index], []

    client = join(sampler=Wild())
    real = client.put(numbered(0, 1), partition_id="p")
    meta = tq.BatchMeta([*real.global_indexes, index], ["p", "p"], real.field_schema)
    for call in (client.get_data, client.set_custom_meta, client.clear_samples):
        with pytest.raises(ValueError, match="64 bits"):
            call(meta)
    with pytest.raises(ValueError, match="64 bits"):
        client.put(numbered(5, 7), meta)
    with pytest.raises(ValueError, match="64 bits"):
        fetch(client, 1)
    assert numbers(client.get_data(real)) == [0]
