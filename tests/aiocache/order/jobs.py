"""The ranks of a job, in one process."""

import itertools

import numpy as np

from aiocache.datasets import ElasticSampler, RemoteDataset
from aiocache.datasets._order.storage import Storage


class Files(RemoteDataset):
    """What the order sees of shards with so many samples each."""

    def __init__(self, counts, size=1000):
        self.counts, self.size = np.array(counts), size

    def __len__(self):
        return int(self.counts.sum())

    def _storage(self):
        return Storage.of_files(self.counts, self.counts * self.size, np.ones_like(self.counts))


class Subset:
    def __init__(self, dataset, indices):
        self.dataset, self.indices = dataset, indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return self.dataset[self.indices[index]]


def job(dataset, size, ranks, epoch=None, **options):
    samplers = [
        ElasticSampler(dataset, size, rank=n, world_size=ranks, **options) for n in range(ranks)
    ]
    for sampler in samplers if epoch is not None else ():
        sampler.set_epoch(epoch)
    return samplers


def flat(batches):
    return [each for batch in batches for each in batch]


def global_batches(samplers, steps=None):
    parts = [list(itertools.islice(each, steps)) for each in samplers]
    return [flat(step) for step in itertools.zip_longest(*parts, fillvalue=[])]
