"""The training campaign: `python -m tests.chaos.training`.

A job's ranks step together, as if they reduced gradients. One is killed at a random moment, and the
job starts again from its last checkpoint with other ranks, workers and batch size, on machines that
may be new. Meanwhile the origin has outages. What the checkpoints cover must be each sample exactly
once in each epoch.
"""

import argparse
import collections
import contextlib
import io
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from aiocache import SyncCache
from aiocache.datasets import (
    Cached,
    FolderDataset,
    IndexedShardDataset,
    LabelFileDataset,
    TableDataset,
    UrlDataset,
)
from aiocache.torch import DataLoader
from tests.origin import Origin, Reply, content
from tests.shards import tar_of
from tests.support import shm_files, until
from tests.zips import zip_of

SAMPLES, PARTS, PATIENCE = 403, 4, 90
_CONTEXT = multiprocessing.get_context("fork")


def sample(number):
    return b"%06d" % number + content(700, number)


def number_of(item):
    if isinstance(item, dict):
        item = next(item[name] for name in ("image", "bin", "bytes") if name in item)
    number = int(item[:6])
    assert item == sample(number), "wrong bytes"
    return number


DATASETS = {
    "urls": lambda base, **how: UrlDataset(f"{base}/{{0..{SAMPLES - 1}}}", **how),
    "labels": lambda base, **how: LabelFileDataset(f"{base}/labels.txt", **how),
    "shards": lambda base, **how: IndexedShardDataset(f"{base}/{{0..{PARTS - 1}}}.tar", **how),
    "tables": lambda base, **how: TableDataset(f"{base}/{{0..{PARTS - 1}}}.parquet", **how),
    "zip": lambda base, **how: FolderDataset(f"{base}/all.zip", **how),
    "cached": lambda base, **how: Cached(DATASETS["urls"](base, **how), "1", cache=how["cache"]),
}


def serve(connection, down_until):
    origin, everything = Origin(), range(SAMPLES)
    for number in everything:
        origin.add(f"/{number}", sample(number))
    origin.add("/labels.txt", "".join(f"{n}\tlabel\n" for n in everything).encode())
    members = {f"class {n % 3}/{n}": sample(n) for n in everything}
    origin.add("/all.zip", zip_of(members, zipfile.ZIP_DEFLATED))
    for part in range(PARTS):
        some = everything[part::PARTS]
        origin.add(f"/{part}.tar", tar_of([(f"{n}.bin", sample(n)) for n in some]))
        table = pa.table({"bin": list(map(sample, some))})
        pq.write_table(table, buffer := io.BytesIO(), row_group_size=30)
        origin.add(f"/{part}.parquet", buffer.getvalue())

    def answer(seen):
        if time.monotonic() < down_until.value:
            return random.Random(down_until.value).choice([Reply(503), Reply(reset=True)])
        return None

    origin.always["*"] = answer
    connection.send(origin.base)
    threading.Event().wait()


def be_a_rank(connection, kind, base, machine, state, options):
    """Sends each batch with the state after it, and waits for the other ranks."""
    os.setsid()
    warnings.filterwarnings("ignore", ".*(cannot be checked|worker processes in total)")
    logging.getLogger("aiocache").setLevel(logging.ERROR)
    try:
        cache = SyncCache(machine, shared="16MB", disk="64MB", policy="epoch")
        dataset = DATASETS[kind](base, cache=cache, transform=number_of)
        loader = DataLoader(dataset, shuffle=True, pad=False, collate_fn=list, **options)
        if state is not None:
            loader.load_state_dict(state)
        while True:
            for batch in loader:
                connection.send((batch, loader.state_dict()))
                connection.recv()
            connection.send((None, loader.state_dict()))
            connection.recv()
    except Exception:
        connection.send(("error", traceback.format_exc()))


class Job:
    """One dataset's training, over many lives."""

    def __init__(self, kind, campaign):
        self.kind, self.campaign, self.chance = kind, campaign, campaign.chance
        #: The last checkpoint, and the samples of its epoch that it covers.
        self.state, self.covered = None, []

    def live(self):
        chance, ranks = self.chance, self.chance.randint(1, 4)
        size, per_machine = chance.randint(2, 12), chance.choice((1, 2, 4))
        processes, connections = [], []
        for rank in range(ranks):
            options = {"rank": rank, "world_size": ranks, "batch_size": size}
            options["num_workers"] = chance.choice((0, 1, 2))
            ours, theirs = _CONTEXT.Pipe()
            place = self.campaign.base, self.campaign.machines[rank // per_machine]
            arguments = theirs, self.kind, *place, self.state, options
            processes.append(_CONTEXT.Process(target=be_a_rank, args=arguments))
            processes[-1].start()
            theirs.close()
            connections.append(ours)
        try:
            self._train(connections, chance.choice((0, 1, 5, 20, 40, 60)))
            time.sleep(chance.random() ** 3 / 5)
            os.kill(chance.choice(processes).pid, signal.SIGKILL)
            time.sleep(chance.random() / 20)
        finally:
            for process in processes:
                process.kill()
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()

    def _train(self, connections, steps):
        delivered = list(self.covered)
        for _ in range(steps):
            assert all(each.poll(PATIENCE) for each in connections), "a rank hangs"
            batches, states = zip(*(each.recv() for each in connections), strict=True)
            assert "error" not in batches, states[batches.index("error")]
            assert all(state == states[0] for state in states), f"the states differ: {states}"
            if None in batches:
                assert not any(batches), "the ranks took unequal steps"
                self._end_epoch(delivered)
                delivered = []
            else:
                delivered += [number for batch in batches for number in batch]
                self.campaign.counts["steps"] += 1
            if None in batches or self.chance.random() < 0.3:
                self.state, self.covered = json.loads(json.dumps(states[0])), list(delivered)
            if self.chance.random() < 0.02:
                self.campaign.begin_outage()
            for each in connections:
                each.send(None)

    def _end_epoch(self, delivered):
        counts = collections.Counter(delivered)
        wrong = {number: counts[number] for number in range(SAMPLES) if counts[number] != 1}
        assert not wrong, f"{len(wrong)} samples did not come once: {list(wrong.items())[:9]}"
        self.campaign.counts[f"epochs of {self.kind}"] += 1


class Campaign:
    def __init__(self, seed, folder):
        self.chance, self.counts = random.Random(seed), collections.Counter()
        self._folder, self._made = folder, []
        self.machines = [self._new_machine() for _ in range(4)]
        self._down_until = _CONTEXT.RawValue("d")
        ours, theirs = _CONTEXT.Pipe()
        self._origin = _CONTEXT.Process(target=serve, args=(theirs, self._down_until), daemon=True)
        self._origin.start()
        self.base = ours.recv()

    def _new_machine(self):
        self._made.append(self._folder / str(len(self._made)))
        return self._made[-1]

    def begin_outage(self):
        self._down_until.value = time.monotonic() + self.chance.uniform(0.1, 0.8)
        self.counts["outages"] += 1

    def run(self, kills, forget):
        jobs = [Job(kind, self) for kind in DATASETS]
        for number in range(kills):
            if self.chance.random() < 0.5:
                self.machines[self.chance.choice((0, 0, 1, 2, 3))] = self._new_machine()
            job = jobs[number % len(jobs)]
            job.state = None if forget else job.state
            try:
                job.live()
            except AssertionError as error:
                raise AssertionError(f"life {number}, {job.kind}: {error}") from None
            self.counts["kills"] += 1
        until(lambda: not any(map(shm_files, self._made)))

    def close(self):
        self._origin.kill()
        self._origin.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--forget", action="store_true", help="lose the states, to be caught")
    arguments = parser.parse_args()
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    with (
        tempfile.TemporaryDirectory(prefix="aiocache-training-") as folder,
        contextlib.closing(Campaign(arguments.seed, Path(folder))) as campaign,
    ):
        try:
            campaign.run(arguments.kills, arguments.forget)
        except AssertionError as error:
            print(f"FOUND in {error}")
            sys.exit(1)
        finally:
            print(", ".join(f"{name}: {n:,}" for name, n in sorted(campaign.counts.items())))


if __name__ == "__main__":
    main()
