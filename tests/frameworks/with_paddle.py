"""One rank under Paddle's DataLoader, as Paddle's launcher starts it."""

import os
import sys

from paddle.io import DataLoader

from aiocache.datasets import ElasticSampler, Lookahead
from tests.frameworks.data import BATCH, Rank

rank = Rank(sys.argv[1])
rank.number = int(os.environ["PADDLE_TRAINER_ID"])


def epoch(loader):
    return [batch["x"].tolist() for batch in loader]


for workers in (0, 2):
    dataset = rank.stream(case := f"stream {workers}")
    loader = DataLoader(dataset, batch_size=BATCH, num_workers=workers)
    rank.records[case] = [epoch(loader), epoch(loader)]

    dataset = rank.indexed(case := f"elastic {workers}")
    sampler = Lookahead(ElasticSampler(dataset, BATCH), dataset)
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=workers)
    if rank.number == 0:
        next(iter(loader))
    rank.records[case] = [epoch(loader), epoch(loader)]
    rank.records[f"positions {workers}"] = [
        sampler.state_dict(None if workers else step + 1)["position"]
        for step, _ in enumerate(loader)
    ]
rank.save()
