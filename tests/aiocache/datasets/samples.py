"""Datasets and transforms that spawned workers must be able to import."""

import io
import os

from PIL import Image

from aiocache.datasets import RemoteDataset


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
