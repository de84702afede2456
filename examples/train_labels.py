"""Train a tiny digit classifier from a label file of URLs, in Paddle or in PyTorch.

    python -m examples.train_labels paddle
    python -m examples.train_labels torch

It draws the digits, serves them from a slow loopback origin, and reads them through a fresh cache.
"""

import argparse
import io
import logging
import os
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from aiocache.datasets import LabelFileDataset, Lookahead
from aiocache.datasets.paddleocr import SimpleDataSet
from examples._origin import Origin

SIDE, BATCH = 16, 32


class Training(NamedTuple):
    dataset: LabelFileDataset
    loader: Iterable[Any]
    #: Learns from a batch, and returns the loss and the logits from before it did.
    step: Callable[[Any, Any], tuple[Any, Any]]


def decode(item: dict[str, Any]) -> tuple[np.ndarray, int]:
    pixels = np.asarray(Image.open(io.BytesIO(item["image"])), np.float32)
    return pixels.ravel() / 255, int(item["label"])


def with_paddle(labels: str, workers: int) -> Training:
    import paddle

    paddle.seed(0)
    settings = {"label_file_list": [labels], "ratio_list": [0.8], "transforms": [decode]}
    config = {"Global": {}, "Train": {"dataset": settings, "loader": {"shuffle": True}}}
    dataset = SimpleDataSet(config, "Train", logging.getLogger("train"), seed=0)
    sampler = paddle.io.DistributedBatchSampler(dataset, BATCH, shuffle=True)
    loader = paddle.io.DataLoader(
        dataset, batch_sampler=Lookahead(sampler, dataset), num_workers=workers
    )
    nn = paddle.nn
    model = nn.Sequential(nn.Linear(SIDE * SIDE, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = paddle.optimizer.Adam(0.02, parameters=model.parameters())

    def step(images: Any, digits: Any) -> tuple[Any, Any]:
        loss = nn.functional.cross_entropy(logits := model(images), digits)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss, logits

    return Training(dataset, loader, step)


def with_torch(labels: str, workers: int) -> Training:
    import torch
    from torch import nn
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    dataset = LabelFileDataset(labels, ratios=0.8, transform=decode)
    sampler = Lookahead(BatchSampler(RandomSampler(dataset), BATCH, drop_last=False), dataset)
    loader = DataLoader(
        dataset, batch_sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )
    model = nn.Sequential(nn.Linear(SIDE * SIDE, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    def step(images: Any, digits: Any) -> tuple[Any, Any]:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(logits := model(images), digits)
        loss.backward()
        optimizer.step()
        return loss, logits

    return Training(dataset, loader, step)


def train(training: Training, epochs: int, origin: Origin) -> None:
    for epoch in range(epochs):
        training.dataset.set_epoch(epoch)
        began, requests = time.perf_counter(), origin.requests
        losses, right = [], 0
        for images, digits in training.loader:
            loss, logits = training.step(images, digits)
            losses.append(loss.item())
            right += int((logits.argmax(1) == digits).sum())
        count, seconds = len(training.dataset), time.perf_counter() - began
        print(
            f"epoch {epoch}: loss {np.mean(losses):.3f}, accuracy {right / count:.0%},"
            f" {count / seconds:,.0f} samples/s, {origin.requests - requests} requests"
        )


def draw_digits(folder: Path, count: int) -> None:
    chance, lines = random.Random(0), []
    for number in range(count):
        image, digit = Image.new("L", (SIDE, SIDE)), chance.randrange(10)
        place = chance.randint(3, 6), chance.randint(0, 3)
        ImageDraw.Draw(image).text(place, str(digit), chance.randint(180, 255))
        image.save(folder / f"{number}.png")
        lines.append(f"{number}.png\t{digit}\n")
    (folder / "labels.txt").write_text("".join(lines))


def main() -> None:
    frameworks = {"paddle": with_paddle, "torch": with_torch}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("framework", choices=frameworks)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--images", type=int, default=1500)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as cache:
        os.environ["AIOCACHE_DIR"] = cache
        draw_digits(Path(data), arguments.images)
        with Origin(Path(data), latency=0.05) as origin:
            make = frameworks[arguments.framework]
            training = make(f"{origin.url}/labels.txt", arguments.workers)
            with training.dataset.cache:
                train(training, arguments.epochs, origin)
            print(f"{origin.requests} requests for {arguments.images} images and 1 label file")


if __name__ == "__main__":
    main()
