"""No sample that is held out for validation is ever trained on."""

import pytest
import torch
from torch.utils import data

from aiocache import NotFoundError
from aiocache.datasets import LabelFileDataset, Lookahead, Mix
from aiocache.datasets.paddleocr import SimpleDataSet
from aiocache.torch import DataLoader
from tests.aiocache.loader.parts import Transformed, numbers, samples


def halves(dataset):
    return data.random_split(dataset, [0.5, 0.5], torch.Generator().manual_seed(0))


LOADERS = {
    "subset": lambda part, **options: data.DataLoader(part, shuffle=True, **options),
    "wrapped": lambda part, **options: data.DataLoader(Transformed(part), **options),
    "sampler": lambda part, **options: data.DataLoader(
        part.dataset, sampler=data.SubsetRandomSampler(part.indices), **options
    ),
    "ours": lambda part, **options: DataLoader(part, shuffle=True, **options),
    "ours, by a list": lambda part, **options: DataLoader(
        part.dataset, sampler=part.indices, **options
    ),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize(("size", "workers"), [(1, 0), (1, 2), (8, 0), (8, 2)])
def test_a_substitute_is_a_sample_of_the_same_pass(origin, cache, name, size, workers):
    parts = halves(numbers(origin, 80, cache, on_error="substitute"))
    for number in [*range(0, 80, 3), *parts[0].indices[:10]]:
        origin.objects.pop(f"/n/{number}", None)
    for part in (parts[1], parts[0], parts[1]):
        taken = samples(LOADERS[name](part, batch_size=size, num_workers=workers))
        assert len(taken) == 40 and set(taken) <= set(part.indices)
    assert set(parts[0]) <= set(parts[0].indices)


def test_where_the_pass_is_not_known_the_error_stands(origin, cache):
    dataset = numbers(origin, 9, cache, on_error="substitute")
    del origin.objects["/n/0"]
    with pytest.raises(NotFoundError, match=r"No substitute was tried(?s:.*)torch\.DataLoader"):
        samples(data.DataLoader(dataset, sampler=iter([0, 1])))
    assert len(samples(data.DataLoader(dataset))) == 9


def label_of(item):
    return int(item["label"])


@pytest.fixture
def labels(origin, cache, tmp_path):
    lines = [f"{origin.add(f'/n/{n}', b'x')}\t{n}\n" for n in range(64)]
    (tmp_path / "a.txt").write_text("".join(lines[:24]))
    (tmp_path / "b.txt").write_text("".join(lines[24:]))

    def make(names="ab", **options):
        files = [tmp_path / f"{name}.txt" for name in names]
        return LabelFileDataset(files, cache=cache, transform=label_of, **options)

    return make


@pytest.mark.parametrize("options", [{"shuffle": True}, {"ratios": [0.5, 2, 1]}])
def test_the_parts_of_a_split_share_no_line(labels, options):
    seen = []
    for part in labels("aba", **options).split([0.75, 0.25], seed=1):
        loader = DataLoader(part, 4, num_workers=1)
        epochs = [samples(loader) for _ in range(3)]
        assert epochs[0] != epochs[1] != epochs[2]
        seen.append(set().union(*epochs))
    assert not seen[0] & seen[1] and list(map(len, seen)) == [48, 16]
    assert set(labels().split([48, 16], seed=1)[1]) == seen[1] != set(labels().split([48, 16])[1])
    with pytest.raises(ValueError, match="add up to 64"):
        labels().split([0.5, 0.4])


@pytest.mark.parametrize("options", [{"shuffle": True}, {"ratios": 0.5}])
@pytest.mark.parametrize("name", ["subset", "wrapped", "sampler"])
@pytest.mark.parametrize("workers", [0, 1])
def test_random_split_and_set_epoch_are_refused_together(labels, options, name, workers):
    loader = LOADERS[name](halves(dataset := labels(**options))[0], num_workers=workers)
    samples(loader)
    dataset.set_epoch(1)
    with pytest.raises(ValueError, match=r"dataset\.split"):
        next(iter(loader))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_samplers_split_is_noticed_in_workers_that_are_not_forked(labels, persistent):
    options = {"multiprocessing_context": "forkserver", "persistent_workers": persistent}
    part = halves(dataset := labels(shuffle=True))[0]
    loader = LOADERS["sampler"](part, num_workers=1, **options)
    whole = data.DataLoader(dataset, sampler=range(64), num_workers=1, **options)
    assert len(samples(loader)) == 32
    dataset.set_epoch(1)
    with pytest.raises(ValueError, match=r"dataset\.split"):
        samples(loader)
    assert sorted(samples(whole)) == [*range(64)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_pass_does_not_go_on_over_the_lines_of_a_later_one(labels, workers):
    dataset = labels(ratios=0.5)
    loader, second = (DataLoader(dataset, 2, shuffle=True, num_workers=workers) for _ in "ab")
    batches = iter(loader)
    taken = [next(batches) for _ in range(3)]
    next(iter(second))
    assert len(set(torch.cat([*taken, *batches]).tolist())) == 32

    batches = iter(loader)
    taken = [next(batches) for _ in range(3)]
    next(iter(loader))
    with pytest.raises(RuntimeError, match="use a second loader"):
        next(batches)
    assert len(set(samples(loader))) == 32


@pytest.mark.parametrize("name", ["ours", "sampler"])
def test_our_loader_leaves_the_lines_of_a_split_where_they_are(labels, name):
    def make(dataset):
        part = halves(dataset)[0]
        if name == "ours":
            return DataLoader(part, 4, shuffle=True)
        return DataLoader(dataset, 4, sampler=data.SubsetRandomSampler(part.indices))

    loader = make(labels(shuffle=True))
    assert len({frozenset(samples(loader)) for _ in range(3)}) == 1
    with pytest.raises(ValueError, match=r"dataset\.split"):
        next(iter(make(labels(ratios=0.5))))
    with pytest.raises(ValueError, match="use weights"):
        Mix([labels(ratios=0.5)], [1])


@pytest.mark.parametrize("paddle", [False, True])
def test_lookahead_draws_new_lines_when_nobody_sets_the_epoch(labels, tmp_path, cache, paddle):
    settings = {
        "label_file_list": [tmp_path / "b.txt"],
        "ratio_list": 0.5,
        "transforms": [label_of],
    }
    config = {"Train": {"dataset": settings, "loader": {"shuffle": True}}}
    dataset = SimpleDataSet(config, "Train", None, 0, cache=cache) if paddle else labels(ratios=0.5)
    sampler = Lookahead(data.BatchSampler(range(len(dataset)), 4, False), dataset)
    loader = data.DataLoader(dataset, batch_sampler=sampler, num_workers=2, persistent_workers=True)
    first = set(dataset)
    next(iter(loader))
    assert first == set(samples(loader)) != set(samples(loader))
    dataset.set_epoch(0)
    assert set(samples(loader)) == set(samples(loader)) == first


def test_a_line_stays_on_its_machine_while_the_dataset_shuffles(labels):
    ranks = [DataLoader(labels(shuffle=True), 4, rank=n, world_size=2) for n in range(2)]
    epochs = [[samples(rank) for rank in ranks] for _ in range(2)]
    assert sorted(epochs[0][0] + epochs[0][1]) == list(range(64))
    assert epochs[0][0] != epochs[1][0] and set(epochs[0][0]) == set(epochs[1][0])


def test_a_sampler_that_may_pick_by_index_never_has_the_lines_moved(labels):
    def make(dataset):
        sampler = data.WeightedRandomSampler([1] * 20 + [0] * (len(dataset) - 20), 200)
        return DataLoader(dataset, 4, sampler=sampler)

    loader = make(labels(shuffle=True))
    assert len({n for _ in range(3) for n in samples(loader)}) == 20
    samples(loader := make(labels(ratios=0.5)))
    with pytest.raises(ValueError, match=r"dataset\.set_epoch"):
        next(iter(loader))


def test_datasets_that_are_read_side_by_side_stay_in_step(labels):
    class Pairs:
        def __init__(self):
            self.images, self.masks = (labels(shuffle=True, ratios=0.5) for _ in range(2))

        def __len__(self):
            return len(self.images)

        def __getitem__(self, index):
            return self.images[index] - self.masks[index]

    loader = DataLoader(Pairs(), 4, shuffle=True)
    assert {n for _ in range(3) for n in samples(loader)} == {0}


def test_a_second_loader_does_not_move_the_lines_under_the_first(labels):
    first, second = (DataLoader(dataset, 4) for dataset in [labels(shuffle=True)] * 2)
    samples(first)
    before = samples(passing := iter(first), 5)
    samples(second), samples(second), list(first.sampler)
    assert sorted(before + samples(passing)) == list(range(64))


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_ranks_of_an_unseeded_paddleocr_dataset_agree(labels, tmp_path, cache, shuffle):
    settings = {"label_file_list": [tmp_path / "a.txt"], "transforms": [label_of]}
    config = {"Train": {"dataset": settings, "loader": {"shuffle": True}}}
    datasets = [SimpleDataSet(config, "Train", None, cache=cache) for _ in range(2)]
    options = {"shuffle": shuffle, "world_size": 2, "partitions": 1}
    ranks = [DataLoader(each, 4, rank=n, **options) for n, each in enumerate(datasets)]
    assert sorted(samples(ranks[0]) + samples(ranks[1])) == list(range(24))
    with pytest.raises(ValueError, match=r"dataset\.split"):
        halves(datasets[0])[0][0]  # Its substitutes and extra samples would cross over.


@pytest.mark.parametrize("kind", [DataLoader, data.DataLoader])
def test_a_mix_cannot_be_split(kind):
    with pytest.raises(ValueError, match="Split the sources"):
        next(iter(kind(halves(Mix([range(50), range(4)], [1, 1]))[0])))


def test_a_substitute_stays_within_a_sampler_over_the_first_indices(origin, cache):
    dataset = numbers(origin, 40, cache, on_error="substitute")
    for number in range(0, 10, 2):
        del origin.objects[f"/n/{number}"]
    assert max(samples(data.DataLoader(dataset, sampler=data.RandomSampler(range(10))))) < 10
