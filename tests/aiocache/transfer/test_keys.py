"""Rows by key, checkpoints and the balanced sampler, on both back ends."""

# ruff: noqa: F811

import asyncio
import json
import pickle
import random
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import aiocache.transfer as tq
from aiocache import CorruptDataError, EvictedError, FormatError
from aiocache.transfer import _samplers
from tests.aiocache.transfer import kinds
from tests.aiocache.transfer.support import everything, fetch, numbered, numbers
from tests.aiocache.transfer.worlds import client, join, world  # noqa: F401


def put(keys, value=0, **options):
    data = TensorDict({"x": torch.full((len(keys), 3), value)}, len(keys))
    return tq.kv_batch_put(list(keys), "p", data, **options)


def values(keys):
    return [int(row[0]) for row in tq.kv_batch_get(list(keys), "p")["x"]]


def test_fields_and_tags_add_up_under_a_key(client):
    assert tq.kv_put("a", "p", tag={"status": "new", "n": 1}).fields == []
    meta = put("ba", 7, tags=[{}, {"status": "done"}])
    assert meta == tq.KVBatchMeta(["b", "a"], [{}, {"status": "done", "n": 1}], "p", ["x"])
    assert tq.kv_put("a", "p", {"y": "text", "z": torch.tensor(2.0)}).fields == ["x", "y", "z"]
    assert set(tq.kv_batch_get(["a", "b"], "p").keys()) == {"x"}
    one = tq.kv_batch_get("a", "p", ["y", "z", "unknown"])
    assert one.batch_size == (1,) and one["y"][0] == "text" and one["z"].tolist() == [2.0]
    assert tq.kv_batch_get_by_meta(meta, "x")["x"].offsets().tolist() == [0, 3, 6]
    assert tq.kv_list() == tq.kv_list("p") == {"p": {"a": {"status": "done", "n": 1}, "b": {}}}
    found = client.kv_retrieve_meta(["b", "none", "a"], "p")
    assert client.kv_retrieve_keys([*found.global_indexes, -1], "p") == ["b", "a", None]
    assert client.get_data(pickle.loads(pickle.dumps(found))[:1])["x"].is_nested
    tq.kv_clear(["a", "none"], "p")
    assert tq.kv_list() == {"p": {"b": {}}} and tq.kv_list("other") == {}
    with pytest.raises(tq.StorageKeyNotFoundError, match=r"^Row \d+ is not") as caught:
        client.get_data(found)
    assert isinstance(caught.value, KeyError) and isinstance(caught.value, EvictedError)
    assert put("a", 8).tags == [{}] and values("ab") == [8, 7]
    put("a", 0.5)
    assert [row.dtype for row in tq.kv_batch_get(["a", "b"], "p")["x"]] == [
        torch.float32,
        torch.int64,
    ]


def test_bad_input_is_refused_and_makes_no_key(client):
    meta = put("a")
    for error, message, call in [
        (ValueError, "nothing to put", lambda: tq.kv_put("b", "p")),
        (ValueError, "'b' is given twice", lambda: put("bb")),
        (ValueError, "tags has 2", lambda: put("b", tags=[{}, {}])),
        (ValueError, "1 keys.*2 rows", lambda: tq.kv_batch_put(["b"], "p", {"x": [1, 2]})),
        (TypeError, "key must be a str", lambda: tq.kv_put(5, "p", tag={})),
        (TypeError, "pickled", lambda: tq.kv_put("b", "p", tag={"n": object()})),
        (ValueError, "'b' was not found", lambda: values("ab")),
        (ValueError, "empty", lambda: values("")),
        (ValueError, r"lacks the fields \['y'\]", lambda: tq.kv_batch_get_by_meta(meta, "y")),
        (ValueError, "keep the fields", lambda: put("b", data_parser=lambda data: {})),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert tq.kv_list() == {"p": {"a": {}}}


def test_the_awaited_calls_and_racing_puts_of_one_key(client):
    async def main():
        await asyncio.gather(*(tq.async_kv_put("a", "p", {str(n): n}, {n: n}) for n in range(9)))
        meta = await tq.async_kv_batch_put(["a"], "p", tags=[{}])
        assert len((await tq.async_kv_batch_get_by_meta(meta)).keys()) == len(meta.tags[0]) == 9
        assert (await tq.async_kv_batch_get("a", "p"))["4"][0] == 4
        assert everything(client).size == 1
        await tq.async_kv_clear("a", "p")
        assert await tq.async_kv_list() == {"p": {}}

    asyncio.run(main())


def test_inserted_rows_are_filled_later_through_a_parser(client):
    meta = client.get_meta(["x"], 2, "p", mode="insert")
    assert meta.size == 2 and not meta.is_ready and not client.check_production_status(["x"], "p")
    client.put({"x": ["3", "4"]}, meta, None, lambda d: {"x": np.array(d["x"], int)[:, None]})
    assert numbers(client.get_data(fetch(client, 2))) == [3, 4]


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_any_selection_of_any_kind_of_field_comes_back(client, kind):
    chance, rows, metas = random.Random(kind), [], []
    for _ in range(3):
        column, some = kinds.make(kind, chance, count := chance.randint(1, 5))
        keys = [str(n) for n in range(len(rows), len(rows) + count)]
        data = TensorDict({"f": column}, count) if kind.startswith("boxed") else {"f": column}
        metas.append(client.put(data, partition_id="p"))
        tq.kv_batch_put(keys, "keyed", data)
        rows += some
    meta = tq.BatchMeta.concat(metas, validate=False)
    for _ in range(6):
        chosen = chance.choices(range(len(rows)), k=chance.randint(1, 7))
        for data in (
            client.get_data(meta.select_samples(chosen)),
            tq.kv_batch_get(list(map(str, chosen)), "keyed"),
        ):
            kinds.check(kind, data, [rows[n] for n in chosen])


class Derived(tq.SeqlenBalancedSampler):
    pass


@pytest.mark.parametrize("kind", [tq.SeqlenBalancedSampler, Derived])
def test_ranks_get_whole_groups_of_about_one_length(join, kind):
    client = join(sampler=kind(2, 2))
    meta = client.put(numbered(0, 8), partition_id="p")
    meta.update_custom_meta([{"total_lengths": n} for n in (9, 9, 8, 8, 2, 2, 1, 1)])
    client.set_custom_meta(meta)

    def share(rank, number=0):
        config = {"dp_rank": rank, "batch_index": number}
        return numbers(client.get_data(fetch(client, 4, sampling_config=config, timeout=0)))

    assert sorted([share(1), share(0)]) == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert share(0) == share(0) and client.check_consumption_status("t", "p")
    with pytest.raises(TimeoutError, match="8 rows"):
        share(0, 1)
    with pytest.raises(ValueError, match="dp_size=2"):
        share(2)


@pytest.mark.parametrize("seed", range(5))
def test_balanced_shares_differ_by_less_than_a_group(seed):
    lengths = random.Random(seed).choices(range(1, 4000), k=96)
    shares = _samplers.balance(list(range(96)), lengths, 2, 4)
    assert sorted(np.ravel(shares)) == list(range(96)) and set(map(len, shares)) == {24}
    assert all(row ^ 1 in share for share in shares for row in share)
    totals = [sum(lengths[row] for row in share) for share in shares]
    assert max(totals) - min(totals) < 1000


def test_a_checkpoint_brings_back_rows_keys_and_what_was_consumed(client, tmp_path):
    folder, first = tmp_path / "new" / "step 1", put("abc", 1, tags=[{"n": (1, b"2")}] * 3)
    put("b", 2), tq.kv_clear("c", "p")
    rows = client.put({**numbered(0, 6, 20_000), "t": list("uvwxyz")}, partition_id="q")
    fetch(client, 2, partition="q")
    with client.lease(["x"], 2, "q", "t"):
        tq.save_checkpoint(folder, metadata={"global_steps": 1})
    assert json.loads((folder / "metadata.json").read_text())["user_metadata"]["global_steps"] == 1
    client.clear_partition("q"), put("az", 3)
    later = client.put(numbered(0, 1), partition_id="later")
    tq.load_checkpoint(folder)
    assert tq.kv_list() == {"p": dict.fromkeys("ab", first.tags[0]), "q": {}}
    assert values("ab") == [1, 2] and client.get_data(rows)["t"] == list("uvwxyz")
    assert numbers(client.get_data(fetch(client, 4, partition="q"))) == [2, 3, 4, 5]
    assert client.put(numbered(0, 1), None, "later").global_indexes > later.global_indexes
    for name in client.get_partition_list():
        client.clear_partition(name)
    tq.save_checkpoint(folder)
    assert len(list(folder.iterdir())) == 2 and not list(folder.parent.glob("*draft"))
    put("a"), tq.load_checkpoint(folder)
    assert tq.kv_list() == {}


def test_saves_to_one_folder_take_turns(client, tmp_path):
    put("a", 1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(tq.save_checkpoint, [tmp_path / "saved"] * 20))
    put("a", 2), tq.load_checkpoint(tmp_path / "saved")
    assert values("a") == [1]


def test_another_queues_checkpoint_never_answers_to_this_ones_metadata(join, tmp_path):
    tq.init(backend="local")
    put("abcd", 1), tq.save_checkpoint(tmp_path / "saved"), tq.close()
    before = (client := join()).put(numbered(0, 4), partition_id="p")
    tq.load_checkpoint(tmp_path / "saved")
    assert values("da") == [1, 1]
    with pytest.raises(EvictedError):
        client.get_data(before)


def test_a_damaged_or_foreign_checkpoint_changes_nothing(client, tmp_path):
    put("a", 1), tq.save_checkpoint(folder := tmp_path / "saved"), put("a", 2)
    [rows], index = folder.glob("rows-*"), folder / "metadata.json"
    for path, error, spoil in [
        (rows, CorruptDataError, lambda raw: raw[:-1]),
        (rows, CorruptDataError, lambda raw: b"\xff" + raw[1:]),
        (index, CorruptDataError, lambda raw: raw[:-9]),
        (index, FormatError, lambda raw: raw.replace(b'format": 1', b'format": 2')),
        (index, FormatError, lambda raw: b'{"storage_saved": true}'),
    ]:
        path.write_bytes(spoil(sound := path.read_bytes()))
        with pytest.raises(error):
            tq.load_checkpoint(folder)
        path.write_bytes(sound)
        assert values("a") == [2]
    with pytest.raises(FileNotFoundError):
        tq.load_checkpoint(tmp_path / "none")


def test_any_member_finds_the_metrics(join, world):
    client = join()
    assert tq.get_metrics_endpoint() is None
    join(conf={"metrics": {"enabled": True, "port": 0}})
    client.put(numbered(0, 4), partition_id='a "b"'), fetch(client, 1, partition='a "b"')

    def ask():
        tq.init(name="common", backend=world.name)
        return tq.get_metrics_endpoint()

    endpoint = world.elsewhere(ask)
    assert endpoint.startswith("127.0.0.1:")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{endpoint}/metrics", timeout=20) as reply:
        page = reply.read().decode()
    assert 'tq_partition_samples_total{partition_id="a \\"b\\""} 4.0' in page
    assert 'task_name="t"} 0.25' in page
    client.close()
    join()
    assert tq.get_metrics_endpoint() is None
