import copy
import gc
import io
import logging
import pickle
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from aiocache import Cache, NotFoundError
from aiocache.datasets import UrlDataset
from aiocache.datasets._remote import default_cache
from tests.aiocache.datasets.samples import Pairs, as_list, size_of_jpeg
from tests.origin import Reply
from tests.support import run_python, until

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def jpeg(width):
    encoded = io.BytesIO()
    Image.new("RGB", (width, 8)).save(encoded, "JPEG")
    return encoded.getvalue()


@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_jpegs_through_a_plain_dataloader_are_downloaded_once(origin, cache, start):
    urls = [origin.add(f"/{n}.jpg", jpeg(n + 1)) for n in range(64)]
    loader = DataLoader(
        UrlDataset(urls, cache=cache, transform=size_of_jpeg),
        batch_size=8,
        shuffle=True,
        num_workers=2,
        multiprocessing_context=start,
        persistent_workers=start != "fork",
    )
    for _ in range(2):
        assert sorted(torch.cat([widths for widths, _ in loader]).tolist()) == [*range(1, 65)]
    assert len(origin.log) == 64


def test_a_batch_is_fetched_concurrently_and_once_even_with_no_tier(origin, open_cache):
    objects = origin.add_many(32, 10)
    origin.always["*"] = Reply(wait=threading.Barrier(16))
    dataset = UrlDataset(objects, cache=open_cache(memory=0, shared=0, disk=0))
    indices = random.Random(0).sample(range(32), 16)
    assert dataset.__getitems__(indices) == [list(objects.values())[n] for n in indices]
    assert len(origin.log) == 16


def test_a_users_dataset_gets_batch_concurrency(origin, cache):
    data = list(origin.add_many(16, 10).values())
    origin.always["*"] = Reply(wait=threading.Barrier(8))
    loader = DataLoader(Pairs(origin.base, 8, cache), batch_sampler=[[7, 1, 4, 2]], collate_fn=list)
    assert list(loader) == [[data[2 * n] + data[2 * n + 1] for n in (7, 1, 4, 2)]]


def test_a_subclass_keeps_its_own_getitem_in_batches(origin, cache):
    class Labelled(UrlDataset):
        def __getitem__(self, index):
            return super().__getitem__(index), index

    dataset = Labelled([origin.add("/a", b"a"), origin.add("/b", b"b")], cache=cache)
    assert list(DataLoader(dataset, batch_size=2, collate_fn=list)) == [[(b"a", 0), (b"b", 1)]]


def test_indices_and_urls_of_every_kind(origin, cache, tmp_path):
    (tmp_path / "猫.bin").write_bytes(b"local")
    urls = (url for url in [np.str_(origin.add("/a", b"a")), tmp_path / "猫.bin"])
    dataset = UrlDataset(urls, cache=cache, on_error="substitute")
    assert list(dataset) == [b"a", b"local"]
    assert dataset[-1] == dataset[np.int64(1)] == dataset[torch.tensor(1)] == b"local"
    assert list(UrlDataset([], cache=cache)) == []
    with pytest.raises(IndexError, match="2 samples"):
        dataset[2]
    with pytest.raises(TypeError, match="iterable of URLs"):
        UrlDataset("http://host/a", cache=cache)


@pytest.mark.parametrize("count", [3, 50_000])
def test_a_dataset_can_be_pickled_and_copied(origin, cache, count):
    urls = [f"{origin.base}/some/long/path/{n}" for n in range(count)]
    origin.add(f"/some/long/path/{count - 1}", b"last")
    dataset = UrlDataset(urls, cache=cache)
    for twin in (pickle.loads(pickle.dumps(dataset)), copy.deepcopy(dataset)):
        assert (len(twin), twin[-1]) == (count, b"last")
        twin.cache.close()


def test_the_default_cache_has_the_epoch_policy(origin, tmp_path):
    dataset = UrlDataset([origin.add("/a", b"a")])
    assert dataset[0] == b"a"
    assert dataset.cache is default_cache()
    assert dataset.cache.directory == tmp_path / "default-cache"
    assert dataset.cache._handle.settings.tier_config.epoch
    dataset.cache.close()


async def test_an_async_cache_is_refused(directory):
    async with Cache(directory) as cache:
        with pytest.raises(TypeError, match="SyncCache"):
            UrlDataset([], cache=cache)


def test_an_error_keeps_its_details_through_the_dataloader(origin, cache):
    url = origin.base + "/gone.jpg"
    with pytest.raises(NotFoundError) as caught:
        list(DataLoader(UrlDataset([url], cache=cache), num_workers=1))
    assert (caught.value.url, caught.value.status, caught.value.attempts) == (url, 404, 1)
    assert len(origin.log) == 1


def test_substitution_is_deterministic_and_counted(origin, cache, caplog):
    urls = [origin.add(f"/{n}.jpg", jpeg(n + 1)) for n in range(40)]
    urls[3], urls[20] = origin.base + "/gone.jpg", origin.add("/bad.jpg", b"no picture")
    dataset = UrlDataset(urls, cache=cache, transform=size_of_jpeg, on_error="substitute")
    alone = [width for width, _ in dataset]
    counted = cache.stats().bad_samples
    loader = DataLoader(dataset, batch_size=5, num_workers=2, collate_fn=as_list)
    loaded = [width for batch in loader for width, _ in batch]
    assert cache.stats().bad_samples == counted + 2 >= 4
    assert [width for batch in loader for width, _ in batch] == loaded
    assert [width for width, _ in dataset] == alone
    for widths in (alone, loaded):
        assert [n for n, width in enumerate(widths) if width != n + 1] == [3, 20]
    assert "gone.jpg" in caplog.text


def test_when_every_sample_is_missing_the_real_cause_comes_quickly(origin, cache):
    dataset = UrlDataset(
        [f"{origin.base}/{n}" for n in range(10_000)], cache=cache, on_error="substitute"
    )
    with pytest.raises(NotFoundError, match=r"/7\]"):
        dataset[7]
    assert len(origin.log) == 21


def test_on_error_may_be_a_function(origin, cache):
    urls = [
        origin.add("/a", b"a"),
        origin.base + "/gone",
        origin.add("/no", b"", Reply(status=403)),
    ]
    dataset = UrlDataset(urls[:2], cache=cache, on_error=lambda error: error.status == 404)
    assert dataset[1] == b"a"
    with pytest.raises(Exception, match="403"):
        UrlDataset(urls, cache=cache, on_error=lambda error: error.status == 404)[2]
    with pytest.raises(ValueError, match="substitute"):
        UrlDataset(urls, cache=cache, on_error="skip")


def test_reading_many_urls_copies_no_pages_in_a_worker(directory):
    code = """
        import os, sys
        from aiocache import SyncCache
        from aiocache.datasets import UrlDataset
        from benchmarks.harness import private_memory
        urls = (f"https://example.invalid/train/{n:012}.jpg" for n in range(500_000))
        dataset = UrlDataset(urls, cache=SyncCache(sys.argv[1]))
        if not os.fork():
            before = private_memory()
            assert sum(len(dataset.urls_for(n)[0]) for n in range(0, 500_000, 5)) == 4_600_000
            print(private_memory() - before, flush=True)
            os._exit(0)
        os.wait()
    """
    assert int(run_python(code, directory)) < 8_000_000  # As a list, the URLs would cost 50 MB.


def test_a_failed_samples_data_is_freed_without_the_collector(origin, cache, monkeypatch):
    monkeypatch.setattr(logging.getLogger("aiocache"), "disabled", True)
    decoded = []

    def transform(data):
        image = np.frombuffer(data, np.uint8)
        decoded.append(weakref.ref(image))
        return 1 / len(image)

    urls = [origin.add("/empty", b""), origin.add("/good", b"x")]
    dataset = UrlDataset(urls, cache=cache, transform=transform, on_error="substitute")
    gc.disable()
    try:
        assert dataset[0] == 1
        assert [image() for image in decoded] == [None, None]
    finally:
        gc.enable()


def test_what_was_fetched_ahead_is_read_by_its_key_and_still_mended(
    origin, open_cache, monkeypatch
):
    cache, together = open_cache(policy="epoch"), Reply(wait=threading.Barrier(8))
    cache.get_many(origin.add(f"/connect/{n}", b"", together) for n in range(8))
    urls = [origin.add(f"/{n}", b"%d" % n) for n in range(8)]
    origin.add("/5", b"5", Reply(body=b"spoilt"))
    dataset, one_by_one, load = UrlDataset(urls, cache=cache, transform=int), [], UrlDataset._load
    monkeypatch.setattr(UrlDataset, "_load", lambda self, n: one_by_one.append(n) or load(self, n))
    monkeypatch.setattr("aiocache.fetchers.http.plain._SLOW", 30)
    dataset._hint(list(range(7)))
    until(lambda: all(slot.is_done for slot in dataset._window().slots.values()))
    assert dataset.__getitems__(list(range(8))) == list(range(8))
    assert one_by_one == [7] and len(origin.requests("/5")) == 2
