"""The drop-in for PaddleOCR's MultiScaleDataSet."""

import numpy as np
import pytest

from aiocache import FormatError
from aiocache.datasets import Lookahead
from aiocache.datasets.paddleocr import MultiScaleDataSet
from tests.support import in_forks, until

cv2 = pytest.importorskip("cv2")


def width_of(number):
    return 10 + number * 7 % 20 * 5


def size_columns(number):
    return f"\t{width_of(number)}\t20"


def pixels(number):
    return np.random.default_rng(number).integers(0, 256, (20, width_of(number), 3), np.uint8)


def decode(data):
    return {**data, "image": pixels(int(data["label"]))}


@pytest.fixture
def scaled(build, numbered):
    def make(mode="Eval", *, first=decode, **options):
        files = numbered(20, extra=size_columns)
        return build(MultiScaleDataSet, files, mode, transforms=[first, dict], **options)

    return make


@pytest.mark.parametrize(("number", "used"), [(0, 16), (3, 24), (1, 72), (2, 100)])
def test_the_image_is_resized_scaled_and_padded(scaled, number, used):
    item = scaled()[100, 32, number, None]
    resized = cv2.resize(pixels(number), (used, 32), interpolation=cv2.INTER_LINEAR)
    assert (item["image"].shape, item["image"].dtype) == ((3, 32, 100), np.float32)
    expected = resized.transpose(2, 0, 1) / 127.5 - 1
    np.testing.assert_allclose(item["image"][:, :, :used], expected, atol=1e-6)
    assert not item["image"][:, :, used:].any()
    assert (item["valid_ratio"], item["label"]) == (used / 100, str(number))


def test_that_happens_just_before_the_last_operator(build, numbered):
    ops = [decode, lambda d: {**d, "was": d["image"].shape}, lambda d: (d["was"], d["image"].shape)]
    dataset = build(MultiScaleDataSet, numbered(1), transforms=ops)
    assert dataset[64, 16, 0] == ((20, 10, 3), (3, 16, 64))


def test_a_grey_image_keeps_its_one_channel(scaled):
    dataset = scaled(first=lambda data: {**data, "image": np.full((20, 10), 255, np.uint8)})
    assert dataset[8, 4, 0, None]["image"].tolist() == [[[1, 1, 0, 0, 0, 0, 0, 0]] * 4]


@pytest.mark.parametrize(("ratio", "width"), [(0.2, 16), (2.5, 32), (np.float64(2.6), 48)])
def test_a_ratio_sets_the_width_only_with_ds_width(scaled, ratio, width):
    assert scaled(ds_width=True)[99, 16, 0, ratio]["image"].shape == (3, 16, width)
    assert scaled()[99, 16, 0, ratio]["image"].shape == (3, 16, 99)


def test_ranks_are_within_this_epochs_sample(scaled):
    dataset, samples = scaled("Train", ds_width=True, ratio_list=0.5, shuffle=True), set()

    def numbers(ratio):
        return [int(dataset[32, 8, index, ratio]["label"]) for index in range(len(dataset))]

    first = dataset.wh_ratio, dataset.wh_ratio.copy()
    for epoch in range(3):
        dataset.reset_data_lines(epoch=epoch)
        plain, ranked = numbers(None), numbers(1.0)
        assert ranked == sorted(plain, key=width_of) == [plain[n] for n in dataset.wh_ratio_sort]
        assert dataset.wh_ratio.tolist() == [width_of(number) / 20 for number in plain]
        assert in_forks(1, lambda _: numbers(1.0)) == [ranked]
        samples.add(frozenset(plain))
    assert len(samples) == 3
    np.testing.assert_array_equal(*first)


def test_the_substitute_is_the_next_rank_even_in_training(scaled, origin):
    dataset = scaled("Train", ds_width=True)
    ranked = sorted(range(20), key=width_of)
    del origin.objects[f"/{ranked[4]}.jpg"], origin.objects[f"/{ranked[19]}.jpg"]
    for rank, other in ((4, 5), (19, 0)):
        item = dataset[0, 8, rank, 3.0]
        assert (item["label"], item["image"].shape) == (str(ranked[other]), (3, 8, 24))


@pytest.mark.parametrize("ratio", [None, np.float64(2.25)])
def test_lookahead_takes_tuples(scaled, origin, ratio):
    dataset = scaled(ds_width=True)
    batches = [[(32, 8, np.int64(n), ratio) for n in pair] for pair in ((7, 2), (11, 0), (5, 16))]
    planned = iter(Lookahead(batches, dataset))
    dataset[next(planned)[0]]
    until(lambda: len(origin.log) == 6)
    fetched = {origin.base + seen.path for seen in origin.log}
    assert fetched == {dataset[index]["img_path"] for batch in batches for index in batch}


@pytest.mark.parametrize("delimiter", ["\t", " "])
def test_sizes_are_read_however_they_are_written(build, write, delimiter):
    text = "a.jpg\tx\t30\t20\nb.jpg\tx\t7\t50.0\t20\n".replace("\t", delimiter)
    dataset = build(MultiScaleDataSet, write(text), "Eval", ds_width=True, delimiter=delimiter)
    assert dataset.wh_ratio.tolist() == [1.5, 2.5]


@pytest.mark.parametrize("size", ["", "\t10\t0", "\tn/a\t20"])
def test_ds_width_needs_every_size(build, write, size):
    with pytest.raises(FormatError, match=r"line 3: ds_width needs"):
        build(MultiScaleDataSet, write(f"a.jpg\tx\t10\t20\n\nb.jpg\ty{size}\n"), ds_width=True)


def test_misuse_is_explained(scaled):
    with pytest.raises(TypeError, match="MultiScaleSampler"):
        scaled()[0]
    with pytest.raises(TypeError, match="DecodeImage"):
        scaled(first=dict)[32, 8, 0, None]
    with pytest.raises(AttributeError, match="ds_width"):
        _ = scaled().wh_ratio
