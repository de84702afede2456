"""The drop-in for PaddleOCR's SimpleDataSet."""

import copy
import pickle
import random
import sys
import types
import warnings

import numpy as np
import pytest
from torch.utils.data import DataLoader

from aiocache import CacheError, CacheWarning, HttpOptions, NotFoundError
from aiocache.datasets import Lookahead
from aiocache.datasets.paddleocr import SimpleDataSet
from tests.support import in_forks, run_python, until


def numbers(dataset):
    return [int(item["label"]) for item in dataset]


def keep(condition):
    return lambda data: data if condition(int(data["label"])) else None


class Mix:
    def __init__(self, count):
        self.ext_data_num = count

    def __call__(self, data):
        return data


def test_the_order_is_paddleocrs(build, numbered):
    state = random.getstate()
    dataset = build(SimpleDataSet, numbered(10, 10), shuffle=True, ratio_list=[0.5, 0.5])
    assert numbers(dataset) == [10, 12, 9, 16, 2, 4, 0, 6, 14, 19]
    assert (dataset.need_reset, dataset.data_idx_order_list) == (True, list(range(10)))
    assert random.getstate() == state


def test_what_is_drawn_depends_on_the_mode(build, numbered):
    files, drawn = numbered(10, 10), random.Random(3).sample(range(10), 10)
    training = build(SimpleDataSet, files, seed=3)
    assert numbers(training) == drawn + [n + 10 for n in drawn]
    assert not training.need_reset
    evaluation = build(SimpleDataSet, files, "Eval", shuffle=True, seed=3, ratio_list=[2, 0.4])
    assert numbers(evaluation) == [*range(10), *random.Random(3).sample(range(10, 20), 4)]


@pytest.mark.parametrize(
    ("given", "order", "epoch"),
    [({"seed": 5}, 5, 5), ({"epoch": 6}, 6, 6), ({"seed": 5, "epoch": 0}, 5, 0)],
)
def test_reset_data_lines(build, numbered, given, order, epoch):
    files, options = numbered(20), {"shuffle": True, "ratio_list": 0.5}
    dataset = build(SimpleDataSet, files, seed=1, **options)
    assert dataset[0]["epoch"] == 1
    dataset.reset_data_lines(**given)
    assert numbers(dataset) == numbers(build(SimpleDataSet, files, seed=order, **options))
    assert dataset[0]["epoch"] == epoch


def test_without_a_seed_runs_differ_but_workers_agree(build, numbered):
    files = numbered(30)
    dataset = build(SimpleDataSet, files, seed=None)
    assert in_forks(2, lambda _: numbers(dataset)) == [numbers(dataset)] * 2
    assert numbers(dataset) != numbers(build(SimpleDataSet, files, seed=None))


def test_operators_run_in_order_on_paddleocrs_dict(build, write, tmp_path):
    write(b"pixels", "a.jpg")
    ops = [lambda data: {**data, "first": True}, lambda data: [data]]
    dataset = build(
        SimpleDataSet, write("a.jpg x y\n"), data_dir=tmp_path, delimiter=" ", transforms=ops
    )
    path = str(tmp_path / "a.jpg")
    item = {"img_path": path, "label": "x", "image": b"pixels", "filename": path}
    assert dataset[0] == [{**item, "epoch": 0, "ext_data": [], "first": True}]


def test_specs_are_built_by_paddleocr_and_the_config_is_unchanged(numbered, monkeypatch):
    def create_operators(specs, global_config):
        [(name, arguments)] = specs[0].items()
        arguments.update(global_config)
        return [lambda data: (name, arguments)]

    module = types.SimpleNamespace(create_operators=create_operators)
    monkeypatch.setitem(sys.modules, "ppocr.data.imaug", module)
    section = {"label_file_list": numbered(1), "transforms": [dict, {"Crop": {"size": 3}}]}
    config = {"Global": {"depth": 1}, "Eval": {"dataset": section, "loader": {"shuffle": False}}}
    before = copy.deepcopy(config)
    assert SimpleDataSet(config, "Eval", None)[0] == ("Crop", {"size": 3, "depth": 1})
    assert config == before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"transforms": [{"DecodeImage": None}]}, ImportError, "PaddleOCR is needed.*DecodeImage"),
        ({"transforms": ["DecodeImage"]}, TypeError, "neither a callable"),
        ({"label_file_list": None}, KeyError, r"Train\.dataset\.label_file_list"),
        ({"ratio_list": [1.5]}, ValueError, "name it again"),
        ({"ratio_list": [1, 1]}, ValueError, "2 ratios for 1"),
    ],
)
def test_a_bad_config_is_explained(build, numbered, monkeypatch, options, error, message):
    monkeypatch.setitem(sys.modules, "ppocr.data.imaug", None)
    with pytest.raises(error, match=message):
        build(SimpleDataSet, numbered(2), **options)


def step(name):
    return lambda data: {**data, "steps": data.get("steps", "") + name}


@pytest.mark.parametrize(("options", "steps"), [({}, "ab"), ({"ext_op_transform_idx": 1}, "a")])
def test_extra_samples_pass_through_the_first_operators(build, numbered, options, steps):
    ops = [step("a"), step("b"), step("c"), Mix(2), Mix(5)]
    dataset = build(SimpleDataSet, numbered(20), transforms=ops, **options)
    for extras in (dataset[0]["ext_data"], dataset.get_ext_data()):
        assert [extra["steps"] for extra in extras] == [steps] * 2
        assert all(extra["image"] == b"image " + extra["label"].encode() for extra in extras)


def test_extra_samples_are_random_yet_reproducible(build, numbered):
    dataset = build(
        SimpleDataSet, numbered(20), "Eval", transforms=[Mix(1)], ext_op_transform_idx=0
    )

    def drawn(epoch):
        dataset.set_epoch(epoch)
        return [item["ext_data"][0]["label"] for item in dataset]

    assert drawn(1) == drawn(1) != drawn(2)
    assert len(set(drawn(1))) > 8


@pytest.mark.parametrize(("mode", "distinct"), [("Train", 3), ("Eval", 1)])
def test_each_pass_of_training_draws_anew_though_no_epoch_is_announced(
    build, numbered, mode, distinct
):
    def three_passes():
        dataset = build(SimpleDataSet, files, mode, transforms=[Mix(1)], ext_op_transform_idx=0)
        batches = Lookahead([range(10), range(10, 20)], dataset)
        loader = DataLoader(
            dataset, batch_sampler=batches, collate_fn=list, num_workers=1, persistent_workers=True
        )
        passes = [[item for batch in loader for item in batch] for _ in range(3)]
        assert [numbers(items) for items in passes] == [numbers(dataset)] * 3
        return [tuple(item["ext_data"][0]["label"] for item in items) for items in passes]

    files = numbered(20)
    drawn = three_passes()
    assert len(set(drawn)) == distinct
    assert three_passes() == drawn


def test_unusable_extra_samples_are_skipped(build, numbered, origin):
    def polys(data):
        return {**data, "polys": np.zeros((3, 4 if int(data["label"]) % 2 else 8, 2))}

    ops = [polys, keep(lambda n: n != 3), Mix(30)]
    dataset = build(SimpleDataSet, numbered(8), "Eval", transforms=ops)
    del origin.objects["/5.jpg"]
    extras = dataset[0]["ext_data"]
    assert (len(extras), set(numbers(extras))) == (30, {1, 7})


def test_the_search_for_extra_samples_ends(build, numbered):
    ops = [lambda data: {**data, "polys": np.zeros((1, 8, 2))}, dict, Mix(1)]
    with pytest.raises(CacheError, match="four points"):
        build(SimpleDataSet, numbered(3), transforms=ops)[0]


def test_extra_samples_are_fetched_ahead(build, numbered, origin):
    dataset = build(SimpleDataSet, numbered(200), transforms=[dict, dict, Mix(2)])
    batches = iter(Lookahead([[150], [20], [90]], dataset))
    dataset[next(batches)[0]]
    until(lambda: all(map(dataset.cache.contains, dataset.urls_for(90))))
    item = dataset[90]
    assert [each["img_path"] for each in (item, *item["ext_data"])] == dataset.urls_for(90)


def test_a_subclass_can_supply_the_extra_samples(build, numbered):
    class Own(SimpleDataSet):
        def get_ext_data(self):
            return ["own", *super().get_ext_data()]

    assert build(Own, numbered(1))[0]["ext_data"] == ["own"]


def test_evaluation_takes_the_next_sample_and_logs_why(build, numbered, origin, caplog):
    dataset = build(
        SimpleDataSet, numbered(5), "Eval", transforms=[keep(lambda n: n not in (1, 4))]
    )
    del origin.objects["/2.jpg"]
    assert numbers(dataset) == [0, 3, 3, 3, 0]
    logged = [record.getMessage() for record in caplog.records if record.name == "trainer"]
    assert len(logged) == dataset.cache.stats().bad_samples == 4
    assert "returned None" in logged[0]
    assert "part0.txt, line 2" in logged[0]
    assert "404" in logged[1]


def test_training_takes_a_random_sample(build, numbered):
    dataset = build(SimpleDataSet, numbered(60), transforms=[keep(lambda n: n % 2)])
    own = random.Random(0).sample(range(60), 60)
    taken = numbers(dataset)
    assert all(got == n if n % 2 else got % 2 for n, got in zip(own, taken, strict=True))
    distances = {own.index(got) - index for index, got in enumerate(taken)}
    assert len(distances) > 15


def test_a_long_run_of_dropped_samples_is_crossed_but_not_an_endless_one(build, write, tmp_path):
    image = write(b"pixels", "a.jpg")
    file = write("".join(f"{image}\t{n}\n" for n in range(3000)))
    dataset = build(SimpleDataSet, file, "Eval", transforms=[keep(lambda n: n == 2000)])
    assert dataset[1000]["label"] == "2000"
    with pytest.raises(CacheError, match=r"returned None(?s:.*)1000 other samples"):
        dataset[999]


@pytest.mark.parametrize("mode", ["Train", "Eval"])
def test_when_every_image_is_missing_the_cause_is_raised(build, numbered, origin, mode):
    dataset = build(SimpleDataSet, numbered(200), mode)
    origin.objects.clear()
    with pytest.raises(NotFoundError, match="status 404"):
        dataset[0]
    assert dataset.cache.stats().bad_samples == 21


SHUFFLED = random.Random(0).sample(range(40), 40)


def warnings_from(dataset, indices):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CacheWarning)
        for index in indices:
            dataset[index]
    return [str(each.message) for each in caught if each.category is CacheWarning]


def test_shuffled_remote_reads_warn_once_over_all_workers(build, numbered):
    dataset = build(SimpleDataSet, numbered(40), shuffle=True)
    [[message]] = in_forks(1, lambda _: warnings_from(dataset, SHUFFLED))
    assert "Lookahead(batch_sampler, dataset)" in message
    assert warnings_from(dataset, SHUFFLED) == []


def test_the_log_has_that_warning_too(build, numbered, caplog):
    dataset = build(SimpleDataSet, numbered(40), shuffle=True)
    assert warnings_from(dataset, SHUFFLED) == caplog.messages != []


@pytest.mark.parametrize("indices", [range(40), range(1, 40, 4), [0, 1, 8, 9, 16, 17, 24, 25, 32]])
def test_reads_in_order_do_not_warn(build, numbered, indices):
    assert warnings_from(build(SimpleDataSet, numbered(40), shuffle=True), indices) == []


def test_nor_do_planned_or_local_ones(build, numbered, write):
    dataset = build(SimpleDataSet, numbered(40), shuffle=True)
    assert warnings_from(dataset, next(iter(Lookahead([SHUFFLED], dataset)))) == []
    local = build(SimpleDataSet, write(f"{write(b'pixels', 'a.jpg')}\tx\n" * 40))
    assert warnings_from(local, SHUFFLED) == []


def test_the_list_of_indices_does_not_travel_to_workers(build, numbered):
    dataset = build(SimpleDataSet, numbered(300))
    size = len(pickle.dumps(dataset))
    assert len(dataset.data_idx_order_list) == 300
    assert len(pickle.dumps(dataset)) == size


SILENCED = """
    import pickle, sys, types, warnings
    from aiocache import CacheWarning, SyncCache
    from aiocache.datasets.paddleocr import SimpleDataSet

    def import_paddleocr():
        sys.modules["ppocr"] = types.ModuleType("ppocr")
        warnings.simplefilter("ignore")

    def build():
        section = {"dataset": {"label_file_list": sys.argv[1]}, "loader": {"shuffle": False}}
        return SimpleDataSet({"Eval": section}, "Eval", None)

    warnings.showwarning = lambda message, category, *_: print(category.__name__)
    exec(sys.argv[2])
    warnings.warn("another library's")
    SyncCache(disk="77MB").close()  # The default cache is open, with another budget.
"""


@pytest.mark.parametrize(
    ("steps", "heard"),
    [
        ("import_paddleocr(); kept = build()", True),
        ("kept = pickle.dumps(build()); import_paddleocr(); pickle.loads(kept)", True),
        (
            "warnings.simplefilter('ignore', CacheWarning); import_paddleocr(); build(); build()",
            False,
        ),
        (
            "import_paddleocr(); warnings.filterwarnings('ignore', '.', CacheWarning); build()",
            False,
        ),
        ("sys.warnoptions.append('ignore'); import_paddleocr(); build()", False),
        ("warnings.simplefilter('ignore'); build()", False),
    ],
)
def test_paddleocr_does_not_silence_the_cache_but_the_user_can(write, steps, heard):
    assert run_python(SILENCED, write("a.jpg\tx\n"), steps).split() == ["CacheWarning"] * heard


def test_label_files_are_read_through_the_cache_given(origin, open_cache, tmp_path, monkeypatch):
    origin.add("/a.jpg", b"pixels")
    cache = open_cache(http=HttpOptions(headers={origin.base: {"X-Key": "open"}}))
    monkeypatch.setenv("AIOCACHE_DIR", str(tmp_path / "default"))
    settings = {"label_file_list": [origin.add("/labels.txt", b"a.jpg\tx\n")]}
    config = {"Eval": {"dataset": settings, "loader": {"shuffle": False}}}
    assert SimpleDataSet(config, "Eval", None, cache=cache)[0]["image"] == b"pixels"
    assert [seen.headers["x-key"] for seen in origin.log] == ["open"] * 2
    assert not (tmp_path / "default").exists()
