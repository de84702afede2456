import pytest

from tests.frameworks.data import check_epochs, fetched
from tests.frameworks.jobs import recorded, run_together

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def records(served, tmp_path_factory):
    command = ["-m", "tests.frameworks.with_paddle", served.base]
    launcher = [{"PADDLE_TRAINER_ID": str(n), "PADDLE_TRAINERS_NUM": "2"} for n in range(2)]
    run_together(
        [(command, each) for each in launcher], folder := tmp_path_factory.mktemp("paddle")
    )
    return recorded(folder)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("case", ["stream", "elastic"])
def test_each_sample_once_and_each_machine_its_share(records, served, case, workers):
    check_epochs(records[f"{case} {workers}"])
    first, second = fetched(served, f"{case} {workers}")
    assert first and second and not first & second


@pytest.mark.parametrize("workers", [0, 2])
def test_the_state_counts_only_what_was_delivered(records, workers):
    assert records[f"positions {workers}"] == [[*range(8, 90, 8), 90]] * 2
