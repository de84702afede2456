"""What IndexedShardDataset costs the origin under our loader."""

import random

import pytest
from torch.utils.data import ConcatDataset, Subset

from aiocache import CacheWarning, SyncCache
from aiocache.datasets import IndexedShardDataset, Mix
from aiocache.torch import DataLoader
from tests.aiocache.loader.parts import numbers
from tests.origin import Reply, content
from tests.shards import COMPRESSORS, hard_link, key_of, publish, tar_of
from tests.support import KB, MB, own_folder


def keys_of(loader):
    return [key for batch in loader for key in batch]


def cost(origin):
    """Requests for shards, and all the bytes sent over those of the shards. It starts anew."""
    size = sum(len(data) for path, data in origin.objects.items() if ".t" in path)
    log, origin.log = origin.log, []
    return sum(".t" in seen.path for seen in log), sum(seen.sent for seen in log) / size


def opened(manifest, cache, **options):
    return IndexedShardDataset(manifest, cache=cache, transform=key_of, **options)


@pytest.mark.parametrize("counts", [[150] * 16, [2400]], ids=["shards", "one shard"])
@pytest.mark.parametrize("kind", ["whole", "subset", "in order", "joined"])
def test_machines_download_their_shares_once_by_long_ranges(origin, tmp_path, counts, kind):
    manifest, keys = publish(origin, counts, 4 * KB)
    chosen = random.Random(0).sample(range(2400), 900) if kind == "subset" else range(2400)
    caches = [SyncCache(tmp_path / f"machine-{n}", policy="epoch") for n in range(3)]
    loaders = []
    for rank, cache in enumerate(caches):
        dataset = Subset(opened(manifest, cache), chosen)
        dataset = ConcatDataset([dataset.dataset, []]) if kind == "joined" else dataset
        options = {"rank": rank, "world_size": 3, "num_workers": 2, "shuffle_window": "2MB"}
        loaders.append(DataLoader(dataset, 10, kind != "in order", **options))
    try:
        for epoch in range(2):
            assert sorted(key for each in loaders for key in keys_of(each)) == sorted(
                keys[n] for n in chosen
            )
            requests, share = cost(origin)
            assert requests <= (0 if epoch else 70) and share <= (0 if epoch else 1.2)
    finally:
        for cache in caches:
            cache.close()


@pytest.mark.parametrize("policy", ["epoch", "lru"])
@pytest.mark.parametrize("shared", [0, MB, 12 * MB])
def test_a_cache_a_quarter_of_the_data_holds_the_window(origin, open_cache, policy, shared):
    manifest, keys = publish(origin, [100] * 24, 20 * KB)
    disk = 0 if shared > MB else 12 * MB
    cache = open_cache(policy=policy, memory=0, shared=shared, disk=disk)
    loader = DataLoader(opened(manifest, cache), 8, True, num_workers=2, shuffle_window="5MB")
    for _ in range(2):
        assert sorted(keys_of(loader)) == keys
        assert cost(origin)[1] <= 1.1


def test_a_cache_too_small_for_the_window_says_so_first_and_reads_by_samples(origin, open_cache):
    manifest, keys = publish(origin, [100] * 3, 20 * KB)
    loader = DataLoader(opened(manifest, open_cache(shared=MB, disk=2 * MB)), 8, True)
    with pytest.raises(CacheWarning, match="Lower shuffle_window"):
        next(iter(loader))
    assert cost(origin)[0] == 0
    with pytest.warns(CacheWarning):
        assert sorted(keys_of(loader)) == keys
    assert cost(origin)[1] <= 1.1


def test_a_sparse_subset_is_read_by_samples(origin, cache, monkeypatch):
    monkeypatch.setattr("aiocache.datasets._order.blocks._REQUEST_COST", 30 * KB)
    manifest, keys = publish(origin, [200] * 4, 4 * KB)
    loader = DataLoader(Subset(opened(manifest, cache), range(0, 800, 50)), 4, True)
    assert sorted(keys_of(loader)) == keys[::50]
    assert cost(origin)[1] < 0.1


def test_compressed_shards_are_dealt_whole_whatever_their_names(origin, tmp_path):
    manifest, keys = publish(origin, [40] * 12, 4 * KB, COMPRESSORS["gzip"])
    found = []
    for rank in range(2):
        with SyncCache(tmp_path / f"machine-{rank}") as cache:
            dataset = opened(manifest, cache)
            assert set(dataset._storage().blocks) == {1}
            found += keys_of(DataLoader(dataset, 8, True, rank=rank, world_size=2, num_workers=2))
    assert sorted(found) == keys and cost(origin)[0] == 12


@pytest.mark.parametrize("shape", ["apart", "linked"])
def test_members_that_lie_outside_their_samples_block(origin, cache, shape):
    def repack(_):
        if shape == "apart":
            return tar_of([(f"{n:03}.{x}", b"%d" % n) for x in ("cls", "txt") for n in range(200)])
        links = [hard_link(f"{n:03}.txt", "000.cls") for n in range(200)]
        return tar_of([m for n in range(200) for m in ((f"{n:03}.cls", b"%d" % n), links[n])])

    manifest, _ = publish(origin, [1], pack=repack)
    dataset = IndexedShardDataset(manifest, cache=cache, transform=lambda s: (s["cls"], s["txt"]))
    found = keys_of(DataLoader(dataset, 8, True, collate_fn=list))
    texts = [b"%d" % n for n in range(200)]
    assert sorted(found) == sorted((n, n if shape == "apart" else b"0") for n in texts)
    assert shape == "linked" or cost(origin)[0] == 1


def test_a_compressed_shards_unpacked_copy_counts_in_the_window(origin, open_cache):
    def sparse(tar):
        members = [
            (f"{n:03}.bin", content(4 * KB, f"{hash(tar)}{n}") + bytes(16 * KB)) for n in range(50)
        ]
        return COMPRESSORS["gzip"](tar_of(members))

    manifest, _ = publish(origin, [1] * 30, pack=sparse)
    dataset = opened(manifest, open_cache(policy="epoch", memory=0, shared=0, disk=14 * MB))
    assert len(keys_of(DataLoader(dataset, 8, True, num_workers=2, shuffle_window="5MB"))) == 1500
    assert cost(origin)[1] <= 1.2


def test_blocks_far_larger_than_their_shards_others_are_read_by_samples(origin, open_cache):
    members = [(f"{n:04}.bin", content(400 * KB if n < 60 else 500, n)) for n in range(3000)]
    manifest, _ = publish(origin, [1], pack=lambda _: tar_of(members))
    dataset = opened(manifest, open_cache(policy="epoch", memory=0, shared=0, disk=10 * MB))
    assert len(keys_of(DataLoader(dataset, 8, True, num_workers=2, shuffle_window="3MB"))) == 3000
    assert cost(origin)[1] <= 1.2


def test_a_server_without_ranges_is_asked_for_whole_shards(origin, cache):
    manifest, keys = publish(origin, [400] * 3, 4 * KB)
    origin.always["*"] = Reply(ranges=False)
    with pytest.warns(CacheWarning, match="without ranges"):
        assert sorted(keys_of(DataLoader(opened(manifest, cache), 8, True))) == keys
    assert cost(origin)[0] == 3 + 1


def test_a_state_of_shards_with_other_contents_is_refused(origins, cache):
    def loader(data):
        manifest, _ = publish(origins(), [1], pack=lambda _: tar_of([("a.bin", data)]))
        return DataLoader(opened(manifest, cache))

    loader(b"same").load_state_dict(state := loader(b"same").state_dict())
    with pytest.raises(ValueError, match="other data"):
        loader(b"else").load_state_dict(state)


def test_a_mix_reads_its_shards_by_blocks(origin, tmp_path):
    manifest, keys = publish(origin, [150] * 8, 4 * KB)
    found = []
    for rank in range(2):
        with SyncCache(tmp_path / f"machine-{rank}") as cache:
            mix = Mix(
                [opened(manifest, cache), numbers(origin, 50, cache), range(9)],
                [60, 23, 17],
                length=1980,
            )
            found += keys_of(
                DataLoader(mix, 30, rank=rank, world_size=2, num_workers=2, collate_fn=list)
            )
    found = [each for each in found if isinstance(each, str)]
    assert len(set(found) & set(keys)) == len(found) == 1188
    requests, share = cost(origin)
    assert requests < 130 and share <= 1.2


def test_a_damaged_block_gives_right_samples(origin, open_cache, directory):
    manifest, _ = publish(origin, [100], 4 * KB)
    cache = open_cache(shared=0, memory=0)
    loader = DataLoader(IndexedShardDataset(manifest, cache=cache), 8, collate_fn=list)
    before = keys_of(loader)
    for segment in own_folder(directory).glob("*.seg"):
        data = segment.read_bytes()
        segment.write_bytes(data.replace(before[50]["jpg"], bytes(4 * KB)))
    cost(origin)
    assert keys_of(loader) == before and cost(origin)[0] == 1
    cache.verify()
