from pathlib import Path

import numpy as np

import aiocache.transfer as tq
from aiocache import SyncCache


def numbered(start, stop, width=4):
    """Rows whose every element is the row's number."""
    return {"x": np.repeat(np.arange(start, stop), width).reshape(-1, width)}


def numbers(data):
    assert (data["x"] == data["x"][:, :1]).all()
    return data["x"][:, 0].tolist()


def fetch(client, count, fields=("x",), task="t", partition="p", **options):
    return client.get_meta(fields, count, partition, task_name=task, **{"timeout": 20, **options})


def everything(client, fields=("x",), partition="p"):
    return client.get_meta(fields, 1, partition, mode="force_fetch")


def open_queue(**options):
    tq.init(**options)
    return tq.get_client()


def set_budgets(directory, **budgets):
    SyncCache(directory, **budgets).close()


def files(client, tier, kind=""):
    """The queue's files in shared memory (0) or on disk (1)."""
    medium = client._backend()._files.media[tier]
    return [Path(medium.path(name)) for name in sorted(medium.names()) if name.startswith(kind)]
