"""Every name here is a promise. The package's own `__all__` is pinned in test_surface.py."""

import pkgutil

import pytest

from aiocache import datasets
from aiocache.datasets import LabelFileDataset, Lookahead, RemoteDataset, UrlDataset, paddleocr
from tests.faces import public_face

SIMPLE = (
    "(config, mode, logger, seed=None, *, cache=None) cache data_idx_order_list{}"
    " ext_op_transform_idx get_ext_data() logger mode need_reset ops"
    " reset_data_lines(seed=None, epoch=None) seed set_epoch(epoch) split(sizes, *, seed=0)"
    " transform urls_for(index){}"
)


@pytest.fixture
def labels(tmp_path):
    (tmp_path / "labels.txt").write_text("a.jpg\tx\t100\t32\n")
    return tmp_path / "labels.txt"


def test_the_modules():
    found = [each.name for each in pkgutil.iter_modules(datasets.__path__)]
    assert [name for name in found if not name.startswith("_")] == ["paddleocr"]
    assert paddleocr.__all__ == ["MultiScaleDataSet", "SimpleDataSet"]


def test_the_map_style_datasets(cache, labels):
    assert public_face(RemoteDataset(cache=cache)) == "(*, cache=None) cache urls_for(index)"
    assert public_face(urls := UrlDataset([], cache=cache)) == (
        "(urls, *, cache=None, transform=None, on_error='raise') cache transform urls_for(index)"
    )
    assert public_face(Lookahead([], urls)) == (
        "(batch_sampler, dataset=None, *, batches=None, **from_lightning) batch_sampler"
        " set_epoch(epoch)"
    )
    assert public_face(LabelFileDataset(labels, cache=cache)) == (
        "(label_files, *, data_dir=None, ratios=1.0, delimiter='\\t', extra_columns=None,"
        " encoding=None, shuffle=False,"
        " seed=0, cache=None, transform=None, on_error='raise') cache set_epoch(epoch)"
        " split(sizes, *, seed=0) transform urls_for(index)"
    )


def test_the_order():
    assert public_face(datasets.ElasticSampler(1, 1)) == (
        "(dataset, batch_size, *, shuffle=True, seed=0, drop_last=False, pad=True, rank=None,"
        " world_size=None, partitions=None, shuffle_window=512000000) batch_size drop_last"
        " load_state_dict(state) sampler set_epoch(epoch) state_dict(delivered=None)"
    )
    assert public_face(datasets.Mix([[1]], [1])) == (
        "(datasets, weights, *, length=None) datasets set_epoch(epoch) weights"
    )


def test_the_drop_ins(cache, labels):
    config = {"Eval": {"dataset": {"label_file_list": labels}, "loader": {"shuffle": False}}}
    simple = paddleocr.SimpleDataSet(config, "Eval", None, cache=cache)
    assert public_face(simple) == SIMPLE.format("", "")
    scaled = paddleocr.MultiScaleDataSet(config, "Eval", None, cache=cache)
    assert public_face(scaled) == SIMPLE.format(" ds_width", " wh_ratio wh_ratio_sort")
