"""Helpers, and the datasets and transforms that spawned workers must be able to import."""

import io
import os
import random
import threading

from PIL import Image

from aiocache.datasets import RemoteDataset
from tests.origin import Reply


def shuffled(count, size=4, seed=0):
    order = random.Random(seed).sample(range(count), count)
    return [order[first : first + size] for first in range(0, count, size)]


def hold_until_asked_for(origin, count):
    """No reply goes out until `count` requests are waiting, which takes look-ahead."""
    enough = threading.Event()

    def reply(seen):
        if len(origin.log) >= count:
            enough.set()
        return Reply(wait=enough)

    origin.log.clear()
    origin.always["*"] = reply
    return enough


def size_of_jpeg(data):
    with Image.open(io.BytesIO(data)) as image:
        image.load()
        return image.size


def with_pid(data):
    return data, os.getpid()


def as_list(batch):
    return batch


class Pairs(RemoteDataset):
    """A user's own dataset, with two objects in each sample."""

    def __init__(self, base, count, cache):
        super().__init__(cache=cache)
        self.base, self.count = base, count

    def __len__(self):
        return self.count

    def urls_for(self, index):
        return [f"{self.base}/o/{2 * index}", f"{self.base}/o/{2 * index + 1}"]

    def __getitem__(self, index):
        return b"".join(self.cache.get(url) for url in self.urls_for(index))
