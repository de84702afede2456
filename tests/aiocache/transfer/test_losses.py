"""Ways in which rows could be lost, refused or misread without anybody being killed."""

import os
import subprocess
import sys

import pytest

import aiocache.transfer as tq
from aiocache import CorruptDataError
from aiocache._formats import arrays
from tests.aiocache.transfer.support import fetch, files, numbered, numbers, open_queue


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 8)])
def test_a_later_put_does_not_turn_a_lost_block_into_zeros(client, harm):
    """systemd deletes a user's shared memory at logout."""
    old = client.put(numbered(1, 5), partition_id="p")
    harm(*files(client, 0, "block"))
    new = client.put(numbered(5, 9), partition_id="p")
    assert numbers(client.get_data(new)) == [5, 6, 7, 8]
    with pytest.raises(CorruptDataError):
        client.get_data(old)


PARENT = """
import atexit, multiprocessing, multiprocessing.util, sys
import aiocache.transfer as tq

def consume(exiting):
    exiting.recv()
    client = tq.get_client()
    print(client.get_data(client.get_meta(["x"], 2, "p", task_name="t", timeout=0))["x"])

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    ours, theirs = context.Pipe()
    atexit.register(ours.send, "the queue's exit handler has run")
    tq.init()
    tq.get_client().put({"x": ["a", "b"]}, partition_id="p")
    context.Process(target=consume, args=[theirs]).start()
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_exiting_parent_keeps_the_queue_for_the_children_it_waits_for(tmp_path, method):
    (script := tmp_path / "parent.py").write_text(PARENT)
    done = subprocess.run([sys.executable, script, method], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("['a', 'b']\n", "")


def test_only_a_batch_that_was_handed_out_counts_as_cleared():
    client = open_queue(sampler=tq.RankAwareSampler())

    def batch(number):
        client.put(numbered(0, 300), partition_id="p")
        return fetch(client, 300, sampling_config={"dp_rank": 0, "batch_index": number})

    order = [5, 1, 3, 2, 0, 6, 4]
    for done, number in enumerate(order, 1):
        client.clear_samples(batch(number))
        for earlier in order[:done]:
            with pytest.raises(tq.EvictedError):
                fetch(client, 300, sampling_config={"dp_rank": 0, "batch_index": earlier})


def test_a_fetch_that_cannot_describe_its_rows_gives_them_back(client, monkeypatch):
    torch = pytest.importorskip("torch")
    meta = client.put(numbered(0, 1), partition_id="p")
    meta.update_custom_meta([{"score": torch.ones(1)}])
    client.set_custom_meta(meta)
    arrays.dtype_of.cache_clear()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        with pytest.raises(ImportError, match="stored with torch"):
            fetch(client, 1)
    assert fetch(client, 1, timeout=0).global_indexes == meta.global_indexes
