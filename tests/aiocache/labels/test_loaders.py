"""Under the real DataLoaders. Paddle and torch each get a process of their own."""

import importlib.util
import json
import re

import pytest

from tests.support import run_python

#: Importing Paddle warns that ccache is missing.
QUIET = 'import warnings; warnings.filterwarnings("ignore", "No ccache|This DataLoader will")\n'

EXAMPLE = "from examples.train_labels import main; main()"

EPOCHS = """
import json, sys, numpy
from operator import itemgetter
from aiocache.datasets import Lookahead
from aiocache.datasets.paddleocr import SimpleDataSet

framework, labels = sys.argv[1:]
section = {"label_file_list": [labels], "ratio_list": 0.5}
section["transforms"] = [itemgetter("label", "epoch"), numpy.int64]
config = {"Train": {"dataset": section, "loader": {"shuffle": True}}}
dataset = SimpleDataSet(config, "Train", None, 0)
batches = [list(range(start, 40, 8)) for start in (3, 0, 7, 5, 1, 6, 2, 4)]
options = {"batch_sampler": Lookahead(batches, dataset), "num_workers": 2}
if framework == "paddle":
    from paddle.io import DataLoader
else:
    from torch.utils.data import DataLoader
    options["multiprocessing_context"] = "spawn"
loader = DataLoader(dataset, persistent_workers=True, **options)
epochs = []
for epoch in range(3):
    dataset.reset_data_lines(epoch=epoch)
    loaded = [batch.tolist() for batch in loader]
    epochs.append([loaded, [[dataset[index].tolist() for index in batch] for batch in batches]])
print(json.dumps(epochs))
"""


@pytest.fixture(params=["paddle", "torch"])
def framework(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    return request.param


def test_the_example_learns_and_fetches_each_image_once(framework):
    out = run_python(QUIET + EXAMPLE, framework, "--images", 600, "--epochs", 4)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", out)]
    requests = [int(count) for count in re.findall(r"(\d+) requests", out)]
    assert len(losses) == 4
    assert losses[-1] < losses[0] / 2
    assert requests[0] == 480 < requests[-1] <= 601


def test_persistent_workers_agree_with_the_parent_in_every_epoch(framework, numbered, origin):
    epochs = json.loads(run_python(QUIET + EPOCHS, framework, *numbered(80)))
    lines = []
    for number, (loaded, expected) in enumerate(epochs):
        assert loaded == expected
        samples = [sample for batch in loaded for sample in batch]
        assert {epoch for _, epoch in samples} == {number}
        lines.append({label for label, _ in samples})
    assert lines[0] != lines[1] != lines[2]
    assert len(origin.log) == len(set().union(*lines))
