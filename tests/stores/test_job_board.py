"""What a job's processes remember, when there is more of it than fits."""

import os

from aiocache.stores.ipc import control_block
from aiocache.stores.ipc.job_board import JobBoard
from tests.support import in_forks


def board_of(cache, job="a"):
    return JobBoard(cache._handle.tiers.machine, 1.0, lambda: job)


def test_failures_take_memory_as_they_come_and_belong_to_one_job(cache):
    board, file = board_of(cache), cache._handle.tiers.machine.locks.fd
    for n in range(500):
        board.remember(b"%d" % n, n, 404, 1)
    assert os.fstat(file).st_size - control_block.SIZE <= 64 << 10
    for n in range(500, 50_000):
        board.remember(b"%d" % n, n, 404, 1)
    board.remember(b"7", 0, 0, 0)
    assert [n for n in range(50_000) if board.failure(b"%d" % n) != (n, 404, 1)] == [7]
    assert board_of(cache, "b").failure(b"8") is None


def test_a_full_table_drops_what_is_due_first(cache, monkeypatch):
    monkeypatch.setattr("aiocache.stores.ipc.job_board._LEVELS", (1, 1))
    board = board_of(cache)
    for n in range(1, 41):
        board.remember(b"%d" % n, n, 404, 1)
    assert [n for n in range(1, 41) if board.failure(b"%d" % n)] == list(range(9, 41))


def test_a_busy_row_outlasts_many_that_are_written_once(cache):
    board = board_of(cache)
    for _ in range(100):
        board.row(b"busy", writes=True)[0] = 7
    for n in range(5000):
        assert not any(board.row(b"%d" % n, writes=True))
    assert board.row(b"busy", writes=False)[0] == 7
    assert board.row(b"0", writes=False) is None


def test_a_row_that_processes_write_at_once_is_never_lost(cache):
    (board := board_of(cache)).row(b"busy", writes=True)[0] = 7

    def work(_):
        return sum(board.row(b"busy", writes=True)[0] != 7 for _ in range(200_000))

    assert in_forks(3, work) == [0, 0, 0]
