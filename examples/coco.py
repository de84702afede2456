"""A COCO-style zip of images and a zip of its annotations, trained on where they lie."""

import io
import json
import random
import tempfile
import time
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from _origin import Origin, jpeg
from PIL import Image

from aiocache import SyncCache
from aiocache.datasets import RemoteDataset
from aiocache.torch import DataLoader

IMAGES, SIDE = 400, 64


def write_archives(folder: Path) -> None:
    """Laid out as COCO's own. The annotations leave a quarter of the images out."""
    chance, coco = random.Random(0), {"images": [], "annotations": []}
    with zipfile.ZipFile(folder / "train2017.zip", "w") as images:
        for number in range(IMAGES):
            images.writestr(f"train2017/{number:012}.jpg", jpeg(number, (SIDE, SIDE)))
            if number % 4:
                coco["images"].append({"id": number, "file_name": f"{number:012}.jpg"})
                for _ in range(2):
                    box = [chance.randrange(SIDE // 2) for _ in range(4)]
                    note = {"image_id": number, "bbox": box, "category_id": chance.randrange(80)}
                    coco["annotations"].append(note)
    with zipfile.ZipFile(folder / "annotations.zip", "w", zipfile.ZIP_DEFLATED) as notes:
        notes.writestr("annotations/instances_train2017.json", json.dumps(coco))


class Coco(RemoteDataset):
    def __init__(self, base: str, cache: SyncCache) -> None:
        super().__init__(cache=cache)
        self.archive = f"{base}/train2017.zip"
        notes = f"zip://annotations/instances_train2017.json::{base}/annotations.zip"
        coco = json.loads(self.cache.get(notes))
        self.images, self.objects = coco["images"], defaultdict(list)
        for note in coco["annotations"]:
            self.objects[note["image_id"]].append(note)

    def __len__(self) -> int:
        return len(self.images)

    def urls_for(self, index: int) -> list[str]:
        return [f"zip://train2017/{self.images[index]['file_name']}::{self.archive}"]

    def __getitem__(self, index: int):
        image = Image.open(io.BytesIO(self.cache.get(self.urls_for(index)[0])))
        objects = self.objects[self.images[index]["id"]]
        return torch.from_numpy(np.array(image)), {
            "boxes": torch.tensor([each["bbox"] for each in objects]),
            "labels": torch.tensor([each["category_id"] for each in objects]),
        }


def collate(samples):
    """Images have different numbers of objects, so the targets stay a list."""
    images, targets = zip(*samples, strict=True)
    return torch.stack(images), targets


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (served := Path(scratch, "served")).mkdir()
        write_archives(served)
        with (
            Origin(served, latency=0.02) as origin,
            SyncCache(Path(scratch, "cache"), policy="epoch") as cache,
        ):
            dataset = Coco(origin.url, cache)
            loader = DataLoader(dataset, 50, shuffle=True, num_workers=2, collate_fn=collate)
            for epoch in (1, 2):
                began, asked, images, boxes = time.perf_counter(), origin.requests, 0, 0
                for pixels, targets in loader:
                    images += len(pixels)
                    boxes += sum(len(target["boxes"]) for target in targets)
                print(
                    f"Epoch {epoch}: {images} images with {boxes} boxes in"
                    f" {time.perf_counter() - began:.2f} s, {origin.requests - asked} requests"
                )


if __name__ == "__main__":
    main()
