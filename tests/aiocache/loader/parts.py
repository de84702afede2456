"""What the loader's tests share, and their spawned workers must be able to import."""

import itertools

import torch.utils.data

from aiocache.datasets import UrlDataset


def numbers(origin, count, cache, prefix="/n", **options):
    """A dataset whose items are their own indices."""
    urls = [origin.add(f"{prefix}/{n}", b"%d" % n) for n in range(count)]
    return UrlDataset(urls, cache=cache, transform=int, **options)


def batches(loader, steps=None):
    return [batch.tolist() for batch in itertools.islice(loader, steps)]


def samples(loader, steps=None):
    return [each for batch in batches(loader, steps) for each in batch]


class Transformed(torch.utils.data.Dataset):
    def __init__(self, base):
        self.base = base

    def __len__(self):
        return len(self.base)

    def __getitem__(self, index):
        return self.base[index] + 0


class Counting(torch.utils.data.IterableDataset):
    def __len__(self):
        return 20

    def __iter__(self):
        return iter(range(20))
