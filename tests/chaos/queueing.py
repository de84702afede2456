"""The transfer queue: no row is wrong, none comes after it was cleared, and none is lost.

It borrows from the cache's budgets. The saboteur spares its files, since it promises to report
damage and not to survive it.
"""

import asyncio
import contextlib
import re

import numpy as np

from aiocache import transfer
from tests.chaos import world
from tests.chaos.board import ACCEPTED, CLEARED, READ
from tests.support import KB

NAME = "chaos"
_FIELDS = ["number", "payload"]
#: By partition. Wide rows are written outside the queue's lock, and vast ones go to disk.
_WIDTHS = {"narrow": 2 * KB, "wide": 100 * KB, "wider": 700 * KB, "vast": 2048 * KB}
_WEIGHTS = [3, 3, 1, 1]
COUNTS = ["queue full", "no room to open the queue"]
NO_ROOM = re.compile(r"The queue cannot be opened \(.*No space left")


def join(directory):
    transfer.init(name=NAME, directory=directory)
    return transfer.get_client()


def _row(number, partition):
    return world.Thing(f"row{number}", _WIDTHS[partition])


async def produce_rows(lane):
    partition, client = lane.chance.choices(list(_WIDTHS), _WEIGHTS)[0], lane.worker.queue()
    numbers = [lane.board.new_row(lane.row) for _ in range(2)]
    payloads = [np.frombuffer(_row(number, partition).content(), np.uint8) for number in numbers]
    data = {"number": np.array(numbers), "payload": np.stack(payloads)}
    try:  # Open files may hold the cache's room, and nobody clears rows once the campaign closes.
        if lane.worker.blocking:
            client.put(data, partition_id=partition, timeout=0.3)
        elif lane.chance.random() < 0.5:
            await client.async_put(data, partition_id=partition, timeout=0.3)
        else:
            keys, tags = list(map(str, numbers)), [{"number": number} for number in numbers]
            await asyncio.wait_for(transfer.async_kv_batch_put(keys, partition, data, tags), 0.3)
    except TimeoutError:
        lane.count("queue full")
        return
    for number in numbers:
        lane.board.rows[ACCEPTED][number] = 1


async def consume_rows(lane):
    partition, client = lane.chance.choice(list(_WIDTHS)), lane.worker.queue()
    order = {"partition_id": partition, "task_name": "train", "timeout": 0}
    async with contextlib.AsyncExitStack() as stack:
        try:
            if lane.worker.blocking:
                meta = stack.enter_context(client.lease(_FIELDS, 2, **order))
            else:
                meta = await stack.enter_async_context(client.async_lease(_FIELDS, 2, **order))
        except TimeoutError:
            return
        numbers = _check(lane, client.get_data(meta), partition)
        if any(keys := client.kv_retrieve_keys(meta.global_indexes, partition)):
            for key, tag, number in zip(keys, meta.custom_meta, numbers, strict=True):
                if key is not None and (key, tag) != (str(number), {"number": number}):
                    lane.report("old value", f"row {number} has the key {key} and the tag {tag}")
        if all(keys):
            transfer.kv_clear(keys, partition)
        else:
            client.clear_samples(meta)
        for number in numbers:
            lane.board.rows[CLEARED][number] = 1


def _check(lane, data, partition):
    numbers = data["number"].tolist()
    for number, payload in zip(numbers, data["payload"], strict=True):
        lane.check(_row(number, partition), np.asarray(payload))
        if lane.board.rows[CLEARED][number]:
            lane.report("old value", f"row {number} came again after it was cleared")
        lane.board.rows[READ][number] = 1
    return numbers


def audit(lane):
    """What dead consumers had leased is there to be taken, like all else that nobody has read."""
    client = lane.worker.queue()
    for partition in _WIDTHS:
        with contextlib.suppress(TimeoutError):
            while True:
                meta = client.get_meta(_FIELDS, 2, partition, task_name="train", timeout=0)
                _check(lane, client.get_data(meta), partition)
    accepted, read = (np.frombuffer(lane.board.rows[mark], np.uint8) for mark in (ACCEPTED, READ))
    if lost := np.flatnonzero(accepted > read).tolist():
        lane.report("lost rows", f"{len(lost)} were put and never read: {lost[:20]}")
    transfer.close()
