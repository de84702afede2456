"""Train a tiny language model on a mix of Parquet and JSON Lines, and resume it on other ranks.

    python -m examples.train_tables

It writes stories and sums, and serves them from a slow loopback origin. Two ranks train until they
stop in mid-epoch, and three go on from their checkpoint.
"""

import gzip
import itertools
import json
import multiprocessing
import os
import random
import tempfile
import warnings
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from aiocache.datasets import Mix, TableDataset
from aiocache.torch import DataLoader
from examples._origin import Origin

CONTEXT, GLOBAL_BATCH, STEPS, STOP = 32, 24, 80, 30


def tokenize(row: dict[str, Any]) -> tuple[int, torch.Tensor]:
    return row["id"], torch.tensor(list(row["text"].encode().ljust(CONTEXT + 1)[: CONTEXT + 1]))


def loader_for(base: str, ranks: int) -> DataLoader:
    options = {"columns": ["id", "text"], "transform": tokenize}
    stories = TableDataset(f"{base}/stories-{{0..3}}.parquet", **options)
    sums = TableDataset(f"{base}/sums-{{0..1}}.jsonl.gz", **options)
    good_stories = stories.filter(lambda row: row["score"] > 0.2, ["score"])
    mix = Mix([good_stories, sums], [0.75, 0.25], length=STEPS * GLOBAL_BATCH)
    return DataLoader(mix, GLOBAL_BATCH // ranks, num_workers=1, partitions=1)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 16)
        self.recur = nn.GRU(16, 48, batch_first=True)
        self.guess = nn.Linear(48, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.guess(self.recur(self.embed(tokens[:, :-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(rank: int, ranks: int, base: str, home: Path, steps: int | None) -> None:
    """One rank. It goes on from the checkpoint in `home` if there is one, and leaves a new one."""
    meeting = (home / f"meeting-{ranks}").as_uri()
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=ranks)
    torch.manual_seed(0)
    model, loader = Model(), loader_for(base, ranks)
    parts = {"model": model, "adam": torch.optim.Adam(model.parameters(), 0.01), "data": loader}
    if (checkpoint := home / "checkpoint.pt").exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
    parallel, seen, losses = nn.parallel.DistributedDataParallel(model), [], []
    for ids, tokens in itertools.islice(loader, steps):
        parts["adam"].zero_grad()
        (loss := parallel(tokens)).backward()
        parts["adam"].step()
        seen.append(ids.tolist())
        losses.append(loss.item())
    (home / f"seen-{ranks}-{rank}.json").write_text(json.dumps(seen))
    if rank == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        print(f"{ranks} ranks, {len(seen)} steps: loss {losses[0]:.2f} to {losses[-1]:.2f}")
    torch.distributed.destroy_process_group()


def run_job(ranks: int, base: str, home: Path, steps: int | None = None) -> list[list[int]]:
    """The ids in each of its global batches."""
    start = multiprocessing.get_context("fork").Process
    processes = [start(target=train, args=(n, ranks, base, home, steps)) for n in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    seen = [json.loads((home / f"seen-{ranks}-{n}.json").read_text()) for n in range(ranks)]
    return [sorted(itertools.chain(*step)) for step in zip(*seen, strict=True)]


def write_tables(folder: Path) -> None:
    chance, ids = random.Random(0), itertools.count()
    words = ("the", "a"), ("cat", "fox", "owl"), ("sees", "follows"), ("the moon.", "a river.")
    for number in range(4):
        texts = (" ".join(map(chance.choice, words)) for _ in range(500))
        rows = [{"id": next(ids), "text": text, "score": chance.random()} for text in texts]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"stories-{number}.parquet", 100)
    for number in range(2):
        pairs = (chance.choices(range(50), k=2) for _ in range(300))
        rows = [{"id": next(ids), "text": f"{a} plus {b} is {a + b}."} for a, b in pairs]
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"sums-{number}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


def main() -> None:
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # It imports much, which the ranks then inherit.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as home:
        os.environ.update(AIOCACHE_DIR=f"{home}/cache", GLOO_SOCKET_IFNAME="lo")
        write_tables(Path(data))
        with Origin(Path(data), latency=0.02) as origin:
            batches = run_job(2, origin.url, Path(home), STOP) + run_job(3, origin.url, Path(home))
            unbroken = loader_for(origin.url, 1)
            with unbroken.dataset.datasets[0].cache:
                if batches != [sorted(ids.tolist()) for ids, _ in unbroken]:
                    raise SystemExit("The batches differ.")
    print(f"{len(batches)} steps in all, with the same batches as a job that never stopped")


if __name__ == "__main__":
    main()
