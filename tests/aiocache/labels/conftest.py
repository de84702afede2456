import logging

import pytest

from aiocache.datasets import LabelFileDataset, _remote


@pytest.fixture(autouse=True)
def _close_default_caches():
    yield
    while _remote._defaults:
        _remote._defaults.popitem()[1].close()


@pytest.fixture
def write(tmp_path):
    """Saves text or bytes as a label file, and returns its path."""

    def write_one(content, name="labels.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return write_one


@pytest.fixture
def read(write, cache):
    """The paths and labels that a file's content stands for. No image is fetched."""

    def read_one(content, **options):
        return samples(LabelFileDataset(write(content), cache=cache, **options))

    def samples(dataset):
        return [dataset._sample(dataset._epochs.current(), n) for n in range(len(dataset))]

    return read_one


@pytest.fixture
def numbered(origin, write):
    """Label files of these lengths. Line n, counted through them all, has the label n and names
    /n.jpg, whose content is b"image n"."""

    def make(*lengths, extra=lambda number: ""):
        files, start = [], 0
        for length in lengths:
            numbers = range(start, start := start + length)
            urls = {n: origin.add(f"/{n}.jpg", b"image %d" % n) for n in numbers}
            text = "".join(f"{url}\t{n}{extra(n)}\n" for n, url in urls.items())
            files.append(write(text, f"part{len(files)}.txt"))
        return files

    return make


@pytest.fixture
def build():
    """A PaddleOCR dataset of this class. Other options go in the config's `dataset` section."""

    def build_one(kind, files, mode="Train", *, shuffle=False, seed=0, **options):
        section = {"data_dir": "./", "label_file_list": files, "transforms": [], **options}
        config = {"Global": {}, mode: {"dataset": section, "loader": {"shuffle": shuffle}}}
        return kind(config, mode, logging.getLogger("trainer"), seed)

    return build_one
