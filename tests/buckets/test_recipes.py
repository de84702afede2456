"""Each recipe as it is printed, with its made-up addresses pointed at loopback servers."""

import functools
import io
import json
import re
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from examples._origin import jpeg
from tests.frameworks.jobs import run_together, torchrun
from tests.shards import tar_of
from tests.support import ROOT
from tests.zips import zip_of

PAGE = (ROOT / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r'^```python title="(.*?)"\n(.*?)^```', PAGE, re.S | re.M))
NUMBERS = range(40)
picture = functools.cache(functools.partial(jpeg, size=(48, 48)))


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=10)
    return buffer.getvalue()


def pets(folder):
    return {f"{folder}/{('cat', 'dog')[n % 2]}/{n}.jpg": picture(n) for n in NUMBERS}


def files(base):
    Image.new("L", (48, 48)).save(mask := io.BytesIO(), "PNG")
    rows = [f"{base}/images/{n + 1}.jpg,{n % 2},train" for n in NUMBERS]  # The last link is dead.
    yield "images.csv", "\n".join(["url,label,split", *rows, f"{base}/0.jpg,0,test"]).encode()
    yield "labels.txt", "".join(f"images/{n}.jpg\t{n}\n" for n in NUMBERS).encode()
    yield "books.jsonl", "\n".join(json.dumps({"text": f"book {n}"}) for n in NUMBERS).encode()
    yield "points.parquet", parquet(x=[n / 40 for n in NUMBERS], y=[n / 20 for n in NUMBERS])
    yield "pets.zip", zip_of(pets("train"))
    for n in NUMBERS:
        yield from ((f"images/{n}.jpg", picture(n)), (f"masks/{n}.png", mask.getvalue()))
    for shard in range(4):
        pairs = [[(f"{n}.jpg", picture(n)), (f"{n}.cls", b"1")] for n in NUMBERS[shard::4]]
        yield f"train-{shard}.tar", tar_of([member for pair in pairs for member in pair])


@pytest.fixture
def run(request, origin, hf, tmp_path):
    """Runs a recipe, and returns how many samples it trained on."""
    for name, data in files(origin.base):
        origin.add(f"/{name}", data)
    for part in range(2):
        hf.put(f"data/train-{part}.parquet", parquet(text=list(map(str, NUMBERS[part::2]))))

    def run(name, *launcher, **variables):
        code = RECIPES[name].replace("https://data.example.com", origin.base)
        if "s3://" in code:
            bucket = request.getfixturevalue("s3")
            code = code.replace("s3://my-bucket/", bucket.root)
            for key, data in pets("pets").items():
                bucket.put(key, data)
        (tmp_path / name).write_text(code)
        variables["ACCELERATE_USE_CPU"] = "true"
        said = run_together([([*launcher, name], variables)], tmp_path)
        return sum(map(int, re.findall(r"batch of\s*(\d)", said)))

    return run


def command(start, folder, base=""):
    [line] = re.findall(rf"^{start}.*", PAGE, re.M)
    line = line.replace("https://data.example.com", base).replace("'", "")
    return subprocess.check_output([sys.executable, "-m", *line.split()], cwd=folder, text=True)


@pytest.mark.parametrize("name", sorted({*RECIPES} - {"shards.py", "resume.py", "slow.py"}))
def test_a_recipe_trains_on_every_sample(run, name):
    assert run(name) == 40


def test_shards_by_their_manifest_on_two_ranks(run, origin, tmp_path):
    command("aiocache index", tmp_path, origin.base)
    for name in ("shards.json", "shards.idx"):
        origin.add(f"/{name}", (tmp_path / name).read_bytes())
    assert run("shards.py", *torchrun()) == 40


def test_a_finished_job_has_nothing_to_resume(run):
    assert [run("resume.py", *torchrun()) for _ in range(2)] == [80, 0]


def test_the_profile_of_a_slow_loader(run, tmp_path):
    assert run("slow.py", AIOCACHE_TRACE="trace") == 40
    assert "The loop waited for data" in command("aiocache profile", tmp_path)
