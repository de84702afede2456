"""One rank of a job under Accelerate."""

import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torch.utils import data

from aiocache.datasets import ElasticSampler, Lookahead
from aiocache.torch import DataLoader
from tests.frameworks.data import BATCH, Rank

rank = Rank(sys.argv[1])


def accelerator(**options):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))


def epoch(loader):
    batches = []
    for batch in loader:
        torch.distributed.all_reduce(torch.ones(1))
        batches.append(batch["x"].tolist())
    assert len(batches) <= len(loader)
    return batches


def train(case, loader, *, peeks=True, **options):
    loader = accelerator(**options).prepare(loader)
    if peeks and rank.number == 0:
        next(iter(loader))
    rank.records[case] = [epoch(loader), epoch(loader)]
    assert len(loader) == len(rank.records[case][0]), case


def around(case, sampler, **options):
    dataset = rank.urls(case)
    batches = sampler(dataset)
    if not isinstance(batches, ElasticSampler):
        batches = data.BatchSampler(batches, BATCH, drop_last=False)
    loader = data.DataLoader(dataset, batch_sampler=Lookahead(batches, dataset), num_workers=2)
    train(case, loader, **options)


accelerator()
train("ours", DataLoader(rank.urls("ours"), BATCH, shuffle=True, num_workers=2))
train("indexed", DataLoader(rank.indexed("indexed"), BATCH, shuffle=True), dispatch_batches=True)
train("divided", DataLoader(rank.urls("divided"), 2 * BATCH, shuffle=True), split_batches=True)
train("our stream", DataLoader(rank.stream("our stream"), BATCH, num_workers=2))
dataset = rank.urls("own sampler")
train("own sampler", DataLoader(dataset, BATCH, sampler=data.RandomSampler(dataset)))

around("random", data.RandomSampler, peeks=False)  # Accelerate would wait to share a seed.
around("distributed", data.DistributedSampler)
around("elastic", lambda dataset: ElasticSampler(dataset, BATCH))
dataset = rank.urls("elastic alone")
train("elastic alone", data.DataLoader(dataset, batch_sampler=ElasticSampler(dataset, BATCH)))
try:
    around("dispatched", data.DistributedSampler, dispatch_batches=True)
except ValueError as error:
    rank.records["dispatched"] = str(error)

for case, workers, dispatch in [
    ("stream", 2, False),
    ("stream alone", 0, False),
    ("stream for all", 2, None),
]:
    loader = data.DataLoader(rank.stream(case), BATCH, num_workers=workers)
    train(case, loader, peeks=dispatch is False, dispatch_batches=dispatch)

# Evaluation, with 89 samples so that one is padding.
judge = accelerator()
loader = judge.prepare(DataLoader(data.Subset(rank.urls("gathered"), range(89)), BATCH))
rank.records["gathered"] = [n for b in loader for n in judge.gather_for_metrics(b["x"]).tolist()]

# Accumulation must end with the epoch, which has 12 steps.
judge = Accelerator(cpu=True, gradient_accumulation_steps=5)
rank.records["synced"] = []
for step, _ in enumerate(judge.prepare(DataLoader(rank.urls("synced"), BATCH))):
    with judge.accumulate():
        rank.records["synced"] += [step] * judge.sync_gradients


def make(case, **options):
    judge = accelerator(**options)
    return judge, judge.prepare(DataLoader(rank.urls(case), BATCH, shuffle=True, num_workers=2))


judge, loader = make("whole", use_stateful_dataloader=True)
epoch(loader)
rank.records["whole"] = []
for batch in loader:
    rank.records["whole"].append(batch["x"].tolist())
    if len(rank.records["whole"]) == 5:
        judge.save_state("checkpoint")
judge.wait_for_everyone()
judge, loader = make("loaded", use_stateful_dataloader=True)
judge.load_state("checkpoint")
rank.records["loaded"] = epoch(loader)
judge, loader = make("skipped")
loader.set_epoch(1)
skipping = skip_first_batches(loader, 5)
assert skipping.device == judge.device
rank.records["skipped"] = epoch(skipping)
dataset = rank.urls("skipped sampler")
for case, made in [
    ("stream", lambda: DataLoader(rank.stream("skipped stream"), BATCH)),
    ("sampler", lambda: DataLoader(dataset, BATCH, sampler=data.RandomSampler(dataset))),
]:
    whole, loader = judge.prepare(made(), made())
    whole.set_epoch(1), loader.set_epoch(1)
    rank.records[f"skipped {case}"] = [epoch(whole)[2:], epoch(skip_first_batches(loader, 2))]

try:
    chained = data.ChainDataset([rank.stream("chained")])
    train("chained", data.DataLoader(chained, BATCH), dispatch_batches=False)
except ValueError as error:
    rank.records["chained"] = str(error)

rank.save()
torch.distributed.destroy_process_group()
