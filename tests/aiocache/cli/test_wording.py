"""What the command makes of odd values, and how it shows them."""

from pathlib import Path

import pytest

from aiocache.cli import _doctor, _output


@pytest.mark.parametrize("line", ["a.jpg rate=5", "it's rate=5", '"it\'s" disk=True'])
def test_arguments_become_flags_but_not_in_the_users_text(line):
    error = ValueError(f"The file's line is {line!r}. Lower rate=, or it's encoding='gbk'.")
    expected = f"The file's line is {line!r}. Lower --rate, or it's --encoding 'gbk'."
    assert _output.explain(error) == expected


@pytest.mark.parametrize("value", ["nan", "0", "soon"])
def test_a_log_interval_that_is_no_time_is_refused(command, value):
    assert "--log-interval" in command("prefetch", "--log-interval", value, "a.jpg", status=2)[1]


def test_a_mount_may_have_any_name():
    mounts = "a / ext4 rw 0 0\nb /mnt/one\u2028two nfs4 rw 0 0\n"
    assert "nfs4" in _doctor.file_system(Path("/mnt/one\u2028two/cache"), mounts).found
