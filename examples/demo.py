"""Two epochs over JPEGs behind a slow origin, with several workers. It needs no torch.

The few lines of `epoch` stand in for a DataLoader: new workers each epoch, batches dealt in turn.
"""

import io
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

from _origin import Origin, jpeg
from PIL import Image

from aiocache import SyncCache
from aiocache.datasets import Lookahead, UrlDataset

IMAGES, LATENCY, WORKERS, BATCH = 2000, 0.05, 4, 32


class ShuffledBatches:
    def __iter__(self):
        order = random.sample(range(IMAGES), IMAGES)
        return (order[first : first + BATCH] for first in range(0, IMAGES, BATCH))


def decode(data: bytes) -> tuple[int, int]:
    with Image.open(io.BytesIO(data)) as image:
        image.load()
        return image.size


def work(dataset, inbox, outbox) -> None:
    for indices in iter(inbox.get, None):
        outbox.put(dataset.__getitems__(indices))


def epoch(dataset, batch_sampler):
    inboxes, outbox = [multiprocessing.Queue() for _ in range(WORKERS)], multiprocessing.Queue()
    workers = [
        multiprocessing.Process(target=work, args=(dataset, inbox, outbox), daemon=True)
        for inbox in inboxes
    ]
    for worker in workers:
        worker.start()
    waiting = 0
    for number, indices in enumerate(batch_sampler):
        inboxes[number % WORKERS].put(indices)
        waiting += 1
        if waiting > 2 * WORKERS:
            waiting -= 1
            yield outbox.get(timeout=60)
    for _ in range(waiting):
        yield outbox.get(timeout=60)
    for inbox, worker in zip(inboxes, workers, strict=True):
        inbox.put(None)
        worker.join()


def train(name: str, dataset: UrlDataset, origin: Origin) -> None:
    cache = dataset.cache
    before, asked, began = cache.stats(), origin.requests, time.perf_counter()
    count = sum(map(len, epoch(dataset, Lookahead(ShuffledBatches(), dataset))))
    rate, after = count / (time.perf_counter() - began), cache.stats()
    tiers = ("memory", "shared", "disk")
    hits = (getattr(after, tier).hits - getattr(before, tier).hits for tier in tiers)
    print(f"{name:<18}{rate:>9,.0f}{origin.requests - asked:>10,}", *(f"{n:>7,}" for n in hits))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        images, directory = Path(scratch, "images"), Path(scratch, "cache")
        images.mkdir()
        for number in range(IMAGES):
            (images / f"{number}.jpg").write_bytes(jpeg(number))
        print(f"{IMAGES:,} JPEGs, {LATENCY * 1000:.0f} ms away, decoded by {WORKERS} workers\n")
        print(f"{'':<18}{'':>9}{'origin':>10} {'hits in':>15}")
        print(f"{'':<18}{'images/s':>9}{'requests':>10} {'memory':>7} {'shared':>7} {'disk':>7}")
        with Origin(images, LATENCY) as origin:
            urls = [f"{origin.url}/{number}.jpg" for number in range(IMAGES)]
            with SyncCache(directory, policy="epoch") as cache:
                dataset = UrlDataset(urls, cache=cache, transform=decode)
                train("epoch 1", dataset, origin)
                train("epoch 2", dataset, origin)
            with SyncCache(directory, policy="epoch") as cache:
                train("a new job's first", UrlDataset(urls, cache=cache, transform=decode), origin)
        print("\nA new job asks whether each image has changed, and downloads none that has not.")


if __name__ == "__main__":
    main()
