import pytest

from aiocache._core.pacing import TICK, Signs, Window


def widened(loads, latency=0.05):
    """Whether a full window widens at the last look. A load is the loop's share of a CPU."""
    window, busy = Window(), 0.0
    for tick, load in enumerate(loads, 1):
        busy, size = busy + load * TICK, window.size
        window.look(Signs(size, 0, 0.0, 0.01, latency, now=tick * TICK, busy=busy))
    return window.size > size


@pytest.mark.parametrize(
    ("loads", "widens"),
    [
        ([0.2] * 100, True),
        ([0.9] * 100, False),
        ([0.9] * 100 + [0.0] * 10, False),
        ([0.9] * 100 + [0.2] * 200, True),
    ],
)
def test_a_busy_loop_makes_no_more_handshakes(loads, widens):
    assert widened(loads) == widens


def test_a_far_origin_gets_its_connections_all_the_same():
    assert widened([0.9] * 100, latency=0.2)
