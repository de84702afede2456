import pytest

from tests.frameworks.data import ALL, check_epochs, fetched, flat
from tests.frameworks.jobs import run_script

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def two(served, folder):
    return run_script("with_trainer", folder, served.base, "machines")


@pytest.fixture(scope="module")
def one(served, folder, two):
    records = run_script("with_trainer", folder, served.base, "alone", ranks=1)
    return {case: record for case, [record] in records.items()}


@pytest.mark.parametrize("case", ["ours", "indexed", "our stream", "stream"])
def test_each_sample_once_and_each_machine_its_share(two, served, case):
    check_epochs(two[case])
    first, second = fetched(served, case)
    assert first and second and not first & second


def test_a_stream_under_the_trainers_defaults(two):
    check_epochs(two["stream for all"])


def test_a_subclasss_sampler_is_kept(two):
    for parts in zip(*two["chosen"], strict=True):
        assert sorted(flat(flat(parts))) == ALL[:40]


def test_predictions_are_in_the_datasets_order(two):
    assert two["predicted"] == [ALL, ALL]


def test_a_checkpoint_of_two_ranks_resumes_on_one_and_replays_nothing(two, one, served):
    second = [epochs[1] for epochs in two["ours"]]
    rest = sorted(flat(flat(batches[4:] for batches in second)))
    assert [sorted(flat(epoch)) for epoch in one["resumed"]] == [rest]
    assert fetched(served, "resumed")[0] == {f"/n/{n}" for n in rest}
    assert sorted(flat(one["at the end"][0][:4])) == sorted(flat(flat(each[:2] for each in second)))
    assert "gradient_accumulation_steps" in one["refused"]


def test_a_stream_resumes(two, one):
    assert flat(one["uncounted resumed"]) == flat(one["uncounted"])[30:]
    assert two["our stream resumed"] == [[epochs[1][4:]] for epochs in two["our stream"]]
