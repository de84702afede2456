import inspect
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import aiocache.transfer as tq
from aiocache.transfer.metadata import BatchMeta
from tests.support import run_python


def dense(shape=(2,), dtype=torch.float32):
    return {"dtype": dtype, "shape": shape, "is_nested": False, "is_non_tensor": False}


def batch(size=4, start=0, **options):
    rows = range(start, start + size)
    ragged = dense(None) | {"is_nested": True, "per_sample_shapes": [(n,) for n in rows]}
    given = {
        "field_schema": {"r": ragged, "d": dense()},
        "production_status": [1] * size,
        "custom_meta": [{"n": [n]} for n in rows],
    }
    return BatchMeta(rows, [f"p{n % 2}" for n in rows], **given | options)


def check(meta, rows):
    assert meta.global_indexes == rows and meta.partition_ids == [f"p{n % 2}" for n in rows]
    assert meta.get_shapes("r") == [(n,) for n in rows]
    assert meta.custom_meta == [{"n": [n]} for n in rows]
    assert len(meta) == meta.size == len(meta.production_status) == len(rows)


def test_the_surface():
    assert tq.BatchMeta is BatchMeta
    methods = {k: v for k, v in vars(tq.TransferQueueClient).items() if not k.startswith("_")}
    del methods["close"]
    methods |= {name: getattr(tq, name) for name in tq.__all__ if "kv_" in name}
    blocking = [name for name in methods if not name.startswith("async_")]
    assert len(methods) == 2 * len(blocking) == 42
    for name in blocking:
        twins = methods[name], methods[f"async_{name}"]
        assert len({tuple(inspect.signature(twin).parameters.values()) for twin in twins}) == 1


def test_numpy_needs_no_torch_and_no_ray():
    run_python("""
        import sys
        sys.modules.update(torch=None, tensordict=None, ray=None)
        import numpy as np, aiocache.transfer as tq
        tq.init()
        tq.get_client().put({"x": np.arange(4)}, partition_id="p")
        batches = tq.StreamingDataset(None, 4, 2, ["x"], "p", "t", 0, True)
        assert [data["x"].tolist() for data, _ in batches] == [[0, 1], [2, 3]]
    """)
    run_python("import sys, aiocache.transfer; assert not {'torch', 'ray'} & set(sys.modules)")


def test_defaults_and_copies():
    meta = BatchMeta(np.arange(2), ["p", "p"])
    assert meta.global_indexes == [0, 1] and type(meta.global_indexes[0]) is int
    assert meta.production_status.dtype == np.int8 and meta.production_status.tolist() == [0, 0]
    assert not meta.is_ready and not BatchMeta.empty().is_ready and batch().is_ready
    status, extra, schema = np.ones(4, np.int8), {"a": [1]}, batch().field_schema
    meta = batch(production_status=status, extra_info=extra, field_schema=schema)
    status[0], schema["r"]["per_sample_shapes"][0] = 0, None
    extra["a"].clear()
    for other in (meta.copy(), meta[:], meta.select_fields(["r"]), BatchMeta.concat([meta])):
        other.custom_meta[0]["n"].clear(), other.extra_info["a"].clear()
        other.production_status[0] = other.field_schema["r"]["per_sample_shapes"][0] = 0
    meta.get_all_custom_meta()[0]["n"].clear(), meta.get_all_extra_info()["a"].clear()
    check(meta := pickle.loads(pickle.dumps(meta)), [0, 1, 2, 3])
    assert meta.is_ready and meta.extra_info == {"a": [1]} and meta.field_names == ["d", "r"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: BatchMeta([0], []),
        lambda: batch(production_status=[1]),
        lambda: batch(custom_meta=[{}]),
        lambda: batch(field_schema={"r": {"per_sample_shapes": [(1,)]}}),
        lambda: batch().update_custom_meta([{}]),
        lambda: batch().add_fields({"x": [1]}),
        lambda: batch().reorder([0, 1, 1, 2]),
        lambda: batch().select_samples([4]),
        lambda: batch().select_samples([-1]),
        lambda: batch().chunk(0),
        lambda: batch().union(batch(start=2)),
        lambda: batch(1).union(BatchMeta([0], ["other"])),
        lambda: BatchMeta.concat([batch(), batch().select_fields(["d"])]),
        lambda: BatchMeta.concat(batch(field_schema={"d": dense((n,))}) for n in (1, 2)),
        lambda: BatchMeta.concat(batch(field_schema={"d": dense(dtype=t)}) for t in (int, bool)),
        lambda: BatchMeta.concat(batch(extra_info={"a": [np.arange(n)]}) for n in (2, 3)),
    ],
)
def test_mismatches_are_value_errors(call):
    with pytest.raises(ValueError):
        call()


def test_selections_keep_the_columns_together():
    meta = batch(10)
    check(meta[-1], [9]), check(meta[7:1:-3], [7, 4]), check(meta.select_samples([]), [])
    assert [len(part) for part in meta.chunk(3)] == [4, 3, 3]
    assert [len(part) for part in batch(1).chunk(3)] == [1, 0, 0]
    check(BatchMeta.concat([*meta.chunk(3), BatchMeta.empty()]), list(range(10)))
    check(meta.chunk_by_partition()[1], [1, 3, 5, 7, 9])
    assert meta.select_fields(["d", "unknown"]).field_names == ["d"]
    with pytest.raises(IndexError):
        meta[10]
    meta = batch(3, production_status=[1, 0, 0])
    meta.reorder([2, 0, 1])
    check(meta, [2, 0, 1])
    assert meta.production_status.tolist() == [0, 1, 0]


def test_a_sample_is_a_lazy_read_only_view():
    meta = batch()
    sample = meta.samples[-1]
    meta.update_custom_meta([{"more": 1}] * 4)
    assert (sample.global_index, sample.partition_id, sample.production_status) == (3, "p1", 1)
    assert sample.custom_meta == {"n": [3], "more": 1} and sample.fields["r"]["shape"] == (3,)
    assert [each.global_index for each in meta.samples] == [0, 1, 2, 3]
    for mapping in (sample.custom_meta, sample.fields, sample.fields["d"]):
        with pytest.raises(TypeError):
            mapping["x"] = 1
    with pytest.raises(AttributeError):
        sample.global_index = 0


def test_add_fields_and_extra_info():
    meta = BatchMeta([0, 1], ["p", "p"])
    assert meta.add_fields({"text": ["a", "b"]}, set_all_ready=False) is meta and not meta.is_ready
    meta.add_fields(TensorDict({"x": torch.ones(2, 3)}, batch_size=[2]))
    assert meta.is_ready and meta.field_schema["x"] == dense((3,))
    assert meta.get_dtypes("text") == meta.get_shapes("text") == [None, None]
    with pytest.raises(KeyError, match="only"):
        meta.get_shapes("unknown")
    meta.set_extra_info("a", 1), meta.update_extra_info({"b": 2})
    assert meta.remove_extra_info("a") == 1 and not meta.has_extra_info("a")
    assert (meta.get_extra_info("b"), meta.get_extra_info("a", 7)) == (2, 7)
    meta.clear_extra_info()
    assert meta.extra_info == {}


def test_union_and_concat_merge():
    left = batch(3, production_status=[1, 1, 0], extra_info={"a": 1, "b": 1})
    schema, custom = {"d": dense((9,)), "e": dense()}, [{"m": 1}] * 3
    right = batch(3, field_schema=schema, production_status=[0, 1, 1], custom_meta=custom)
    right.set_extra_info("b", 2)
    both = left.union(right)
    assert both.field_names == ["d", "e", "r"] and both.get_shapes("d") == [(9,)] * 3
    assert both.production_status.tolist() == [0, 1, 0] and both.extra_info == {"a": 1, "b": 2}
    assert both.custom_meta[1] == {"n": [1], "m": 1} and left.field_names == ["d", "r"]
    one = batch(1, field_schema={"r": dense()}, extra_info={"t": torch.ones(2), "a": 1})
    joined = BatchMeta.concat([one, batch(2, extra_info={"t": torch.ones(2)}).select_fields(["r"])])
    assert joined.get_shapes("r") == [(2,), (0,), (1,)] and set(joined.extra_info) == {"t", "a"}


def test_samplers_on_their_own():
    assert tq.SequentialSampler()([5, 2, 9], 2) == ([5, 2], [5, 2])
    groups = tq.GRPOGroupNSampler(n_samples_per_prompt=3)
    assert groups.sample([11, 0, 1, 3, 4, 5, 6, 7, 9, 10], 6)[0] == [3, 4, 5, 9, 10, 11]
    assert groups.sample([0, 1, 3, 4, 6, 7], 3) == ([], [])
    ranks = tq.RankAwareSampler()
    assert ranks.sample([0], 2, 0, 0, "t", "p") == ([], [])
    assert ranks.sample([0, 1, 2], 2, 0, 0, "t", "p") == ranks.sample([2], 2, 0, 0, "t", "p")
    assert ranks.sample([2, 3], 2, 1, 0, "t", "p")[0] == [2, 3]
    ranks.clear_cache("p")
    assert ranks.sample([4, 5], 2, 0, 0, "t", "p")[0] == [4, 5]
    for call in (lambda: tq.GRPOGroupNSampler(0), lambda: ranks.sample([0], 1, -1, 0, "t", "p")):
        with pytest.raises(ValueError):
            call()
