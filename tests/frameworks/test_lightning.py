import pytest

from aiocache.datasets import ElasticSampler
from tests.frameworks.data import ALL, check_epochs, fetched, flat
from tests.frameworks.jobs import run_script

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lightning")


@pytest.fixture(scope="module")
def two(served, folder):
    return run_script("with_lightning", folder, served.base, "machines")


@pytest.fixture(scope="module")
def one(served, folder, two):
    records = run_script("with_lightning", folder, served.base, "alone", ranks=1)
    return {case: record for case, [record] in records.items()}


@pytest.mark.parametrize(
    "case",
    ["ours", "ours in fabric", "in a hook", "elastic", "elastic alone", "stream", "our stream"],
)
def test_each_sample_once_and_each_machine_its_share(two, served, case):
    check_epochs(two[case])
    first, second = fetched(served, case)
    assert first and second and not first & second


@pytest.mark.parametrize(
    "case", ["own sampler", "fabric", "random", "random in a hook", "distributed"]
)
def test_other_samplers_are_split_once_and_fetch_only_what_they_use(two, served, case):
    check_epochs(two[case])
    for paths, epochs in zip(fetched(served, case), two[case], strict=True):
        assert paths == {f"/n/{n}" for n in flat(flat(epochs))}


def test_a_samplers_choice_of_samples_stands(two):
    for parts in zip(*two["chosen"], strict=True):
        assert sorted(flat(flat(parts))) == ALL[:40]


def test_ratios_draw_other_lines_in_each_epoch(two):
    first, second = (set(flat(flat(parts))) for parts in zip(*two["ratios"], strict=True))
    assert len(first) == len(second) == 36 and first != second


@pytest.mark.parametrize(("case", "count"), [("ours", 89), ("sequential", 90), ("elastic", 90)])
def test_predicting_gives_each_sample_exactly_once(two, one, case, count):
    assert sorted(flat(flat(two[f"predict {case}"]))) == ALL[:count]
    assert sorted(flat(one[f"predict {case}"])) == ALL[:count]


def test_a_checkpoint_of_two_ranks_resumes_on_one(two, one):
    first, second = (
        [a + b for a, b in zip(*parts, strict=True)] for parts in zip(*two["ours"], strict=True)
    )
    assert one["same size"] == [first[5:], second]
    assert one["last batch"] == [second]
    assert sorted(flat(one["smaller"][0])) == sorted(flat(second[5:]))
    assert sorted(flat(one["larger"][0])) == sorted(flat(first[5:]))
    assert [one[f"{case} validations"] for case in ("same size", "smaller", "larger")] == [2, 1, 2]


def test_torchdatas_loader_resumes_a_stream_with_counts(one):
    first, second = one["stateful"]
    assert one["stateful resumed"] == [first[5:], second]


def test_torchdatas_loader_is_refused_for_training_on_a_stream_without_counts(one):
    message, trained = one["no counts"]
    assert "aiocache.torch.DataLoader" in message and not trained
    assert one["no counts validations"] == 1


def test_a_checkpoint_from_the_end_of_an_epoch_goes_on_with_the_next(one):
    (expected := ElasticSampler(90, 4)).set_epoch(1)
    assert one["epoch end"] == [list(expected)]


def test_a_state_is_loaded_even_if_the_loader_was_set_up_before_the_checkpoint_was_read(one):
    assert one["estimated"] == one["larger"]


@pytest.mark.parametrize("case", ["limited", "reloaded"])
def test_a_stream_follows_lightnings_epoch(one, case):
    first, second = one[case]
    assert first != second


def test_a_stream_with_no_length_resumes(one):
    _, second, third = one["uncounted"]
    assert one["uncounted 30"] == [second[7:], third]
    assert one["uncounted 23"] == [second, third]


def test_under_lightnings_own_launcher_and_with_no_manifest(served, tmp_path):
    records = run_script("with_lightning", tmp_path, served.base, "launcher", ranks=1)
    assert records["length"][1] == 45
    check_epochs(records["stream"])
