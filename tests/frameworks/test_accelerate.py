import pytest

from tests.frameworks.data import ALL, check_epochs, fetched, flat
from tests.frameworks.jobs import run_script

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def records(served, tmp_path_factory):
    return run_script("with_accelerate", tmp_path_factory.mktemp("accelerate"), served.base)


@pytest.mark.parametrize(
    "case",
    [
        "ours",
        "indexed",
        "divided",
        "elastic",
        "elastic alone",
        "our stream",
        "stream",
        "stream alone",
    ],
)
def test_each_sample_once_and_each_machine_its_share(records, served, case):
    check_epochs(records[case])
    first, second = fetched(served, case)
    assert first and second and not first & second


@pytest.mark.parametrize(
    ("case", "repeats"), [("random", 6), ("own sampler", 6), ("distributed", 0)]
)
def test_other_samplers_are_split_once_and_fetch_only_what_they_use(records, served, case, repeats):
    check_epochs(records[case], repeats=repeats)
    for paths, epochs in zip(fetched(served, case), records[case], strict=True):
        assert paths == {f"/n/{n}" for n in flat(flat(epochs))}


def test_a_stream_that_rank_0_reads_for_all(records, served):
    check_epochs(records["stream for all"])
    assert list(map(len, fetched(served, "stream for all"))) == [6, 0]


def test_a_split_sampler_cannot_be_read_for_all(records):
    assert all("dispatch_batches=False" in each for each in records["dispatched"])


def test_accelerate_hears_of_the_last_batch(records):
    assert records["gathered"] == [ALL[:89]] * 2
    assert records["synced"] == [[4, 9, 11]] * 2


@pytest.mark.parametrize("case", ["loaded", "skipped"])
def test_both_ways_to_resume(records, served, case):
    assert records[case] == [batches[5:] for batches in records["whole"]]
    assert sum(map(len, fetched(served, case))) == 50


@pytest.mark.parametrize("case", ["stream", "sampler"])
def test_skipping_batches_of_other_orders(records, case):
    assert all(len(rest) == 10 and rest == skipped for rest, skipped in records[f"skipped {case}"])


def test_a_stream_inside_another_is_not_split_twice(records):
    assert all("world_size=1" in each for each in records["chained"])
