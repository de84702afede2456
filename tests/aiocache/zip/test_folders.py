import pytest

from aiocache import CorruptDataError, NotFoundError
from aiocache.datasets import Cached, FolderDataset, Mix, UrlDataset
from aiocache.torch import DataLoader
from tests.buckets.conftest import gs, setenv  # noqa: F401
from tests.faces import public_face
from tests.origin import content
from tests.support import KB, until
from tests.zips import zip_of

SAMPLES = ["cat/b.jpg", "cat/z.JPG", "cat/a/1.jpg", "cat-fish/1.png", "dog [1]/é ?.jpg"]
OTHERS = ["README", "cat/.DS_Store", "cat/Thumbs.db", ".git/x", "__MACOSX/cat/._b.jpg"]
ITEMS = [
    {"path": path, "bytes": path.encode(), "label": label}
    for path, label in zip(SAMPLES, [0, 0, 0, 1, 2], strict=True)
]


def tree(top=""):
    return {top + path: path.encode() for path in OTHERS + SAMPLES[::-1]}


def write(folder):
    for path, data in tree().items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    return folder


def test_one_tree_is_one_dataset_wherever_it_lies(origin, open_cache, tmp_path, gs):  # noqa: F811
    cache = open_cache()  # A handle keeps the endpoints that it was made with.
    (tmp_path / "pets.zip").write_bytes(zip_of(tree("pets/")))
    for path, data in tree("pets[1]/").items():
        gs.put(path, data)
    roots = [
        write(tmp_path / "pets"),
        tmp_path / "pets.zip",
        f"{gs.root}pets[1]",
        origin.add("/flat.zip", zip_of(tree())),
        f"zip://train::{origin.add('/a.zip', zip_of(tree('train/') | tree('val/')))}",
    ]
    datasets = [FolderDataset(root, cache=cache) for root in roots]
    state = DataLoader(datasets[0], 2, shuffle=True).state_dict()
    for dataset in datasets:
        assert list(dataset) == ITEMS
        assert dataset.classes == ["cat", "cat-fish", "dog [1]"]
        assert (dataset.class_to_idx["cat-fish"], list(dataset.targets)) == (1, [0, 0, 0, 1, 2])
        DataLoader(dataset, 2, shuffle=True).load_state_dict(state)
    assert public_face(datasets[0]) == (
        "(root, *, extensions=None, cache=None, transform=None, on_error='raise') cache"
        " class_to_idx classes targets transform urls_for(index)"
    )


def test_a_pattern_of_archives_in_a_bucket(open_cache, gs):  # noqa: F811
    for name in "ab":
        gs.put(f"{name}.zip", zip_of({"x.txt": name.encode()}))
    dataset = UrlDataset(f"zip://x.txt::{gs.root}*.zip", cache=open_cache())
    assert list(dataset) == [b"a", b"b"]


def test_extensions_links_and_roots_without_classes(cache, tmp_path):
    root = write(tmp_path / "pets")
    (root / "cat/loop").symlink_to(root)
    (root / "wolf").symlink_to(root / "dog [1]")
    dataset = FolderDataset(root, extensions=["jpg"], cache=cache)
    assert (len(dataset), dataset.classes) == (5, ["cat", "dog [1]", "wolf"])
    with pytest.raises(NotFoundError, match="a folder for each class"):
        FolderDataset(root / "cat-fish", cache=cache)
    with pytest.raises(NotFoundError, match="no such file"):
        FolderDataset(root / "none", cache=cache)


def number_of(sample):
    return int(sample["path"][2:])


def numbered(origin, cache, count, first=0, **options):
    members = {f"{n % 3}/{n}": content(5 * KB, n) for n in range(first, first + count)}
    archive = origin.add(f"/{first}.zip", zip_of(members))
    return FolderDataset(archive, cache=cache, transform=number_of, **options)


def flat(batches):
    return [number for batch in batches for number in batch.tolist()]


def test_ranks_split_an_epoch_and_the_next_makes_no_request(origin, cache):
    dataset = numbered(origin, cache, 120)
    options = {"shuffle": True, "world_size": 2, "num_workers": 1, "persistent_workers": True}
    loaders = [
        DataLoader(dataset, 6, rank=rank, multiprocessing_context=start, **options)
        for rank, start in enumerate(["fork", "spawn"])
    ]
    assert sorted(flat(loaders[0]) + flat(loaders[1])) == [*range(120)]
    assert sum(seen.sent for seen in origin.log) < 1.2 * len(origin.objects["/0.zip"])
    origin.log.clear()
    assert sorted(flat(loaders[0]) + flat(loaders[1])) == [*range(120)]
    assert origin.log == []


def test_a_mix_resumes_and_looks_ahead(origin, cache):
    parts = numbered(origin, cache, 40), numbered(origin, cache, 40, first=100)
    loader = DataLoader(Mix(parts, [1, 1]), 4, shuffle=True)
    batches = iter(loader)
    seen = flat(next(batches) for _ in range(3))
    until(lambda: cache.stats().downloads > 2 + 3 * 4 + 8)
    resumed = DataLoader(Mix(parts, [1, 1]), 4, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == (rest := flat(batches))
    assert sorted(seen + rest) == [*range(40), *range(100, 140)]


def test_a_damaged_member_can_be_substituted(origin, cache):
    archive = zip_of({"a/0": b"spoil me", "a/1": b"1", "b/2": b"2"}).replace(b"spoil", b"spoiL")
    url = origin.add("/a.zip", archive)
    with pytest.raises(CorruptDataError):
        FolderDataset(url, cache=cache)[0]
    dataset = FolderDataset(url, cache=cache, transform=number_of, on_error="substitute")
    numbers = flat(DataLoader(dataset, 3))
    assert len(numbers) == 3 and set(numbers) == {1, 2}


def _label_and_bytes(sample):
    return sample["label"], sample["bytes"]


@pytest.mark.parametrize("is_local", [False, True])
def test_decoded_samples_follow_the_archive(origin, open_cache, tmp_path, is_local):
    def read(members):
        if members:
            (tmp_path / "a.zip").write_bytes(archive := zip_of(members))
            origin.add("/a.zip", archive)
        root = tmp_path / "a.zip" if is_local else f"{origin.base}/a.zip"
        dataset = Cached(FolderDataset(root, cache=open_cache(), transform=_label_and_bytes), 1)
        return dataset.__getitems__(range(len(dataset)))

    assert read({"b/1": b"old", "c/1": b"c"}) == [(0, b"old"), (1, b"c")]
    origin.log.clear()
    assert read(None) == [(0, b"old"), (1, b"c")] and not any(seen.sent for seen in origin.log)
    assert read({"a/1": b"a", "b/1": b"new", "c/1": b"c"}) == [(0, b"a"), (1, b"new"), (2, b"c")]
