"""The public face. Every name here is a promise."""

import inspect
import pickle

import pytest

import aiocache
import aiocache.datasets
from aiocache import Cache, FetchError, FormatError, NotFoundError, SyncCache
from aiocache._sizes import parse_size
from tests.support import run_python


def test_the_public_names():
    assert " ".join(aiocache.__all__) == (
        "Cache CacheError CacheWarning CorruptDataError EvictedError FetchError FormatError"
        " HttpOptions NotFoundError OutageError PrefetchReport Ref Stats SyncCache TierStats"
        " VerifyReport"
    )
    assert " ".join(aiocache.datasets.__all__) == (
        "Cached ElasticSampler FolderDataset IndexedShardDataset LabelFileDataset Lookahead Mix"
        " RemoteDataset ShardDataset TableDataset UrlDataset aiter_samples iter_samples list_urls"
    )


def test_the_two_handles_are_twins():
    def methods(kind):
        return {
            name: [(p.name, p.kind, p.default) for p in inspect.signature(each).parameters.values()]
            for name, each in inspect.getmembers(kind, inspect.isfunction)
            if name == "__init__" or not name.startswith("_")
        }

    assert methods(Cache) == methods(SyncCache)
    assert " ".join(methods(Cache)) == (
        "__init__ clear close contains discard get get_many get_or_put hint invalidate lookup open"
        " path prefetch put ref resolve size stats stream verify view"
    )
    assert all(getattr(SyncCache, name).__doc__ for name in methods(SyncCache))


def test_importing_loads_no_framework():
    code = """
        import sys, aiocache
        from aiocache.datasets import *
        print(*{"torch", "accelerate", "paddle", "av", "cv2", "ray", "pyarrow"} & set(sys.modules))
    """
    assert run_python(code).strip() == ""


@pytest.mark.parametrize(
    "error",
    [
        FetchError("It failed", url="http://host/a[1]", status=503, attempts=7),
        NotFoundError("It is gone", url="/a b"),
        FormatError("no tab", file="C:/labels, v2.txt", line=3),
        FormatError("cut short", file="a.tar", offset=512),
    ],
)
def test_errors_keep_their_details_when_pickled_or_made_from_a_traceback(error):
    as_torch_does = type(error)(
        f"Caught it in a worker.\naiocache.{type(error).__name__}: {error}\n"
    )
    for twin in (pickle.loads(pickle.dumps(error)), as_torch_does):
        assert (type(twin), vars(twin)) == (type(error), vars(error))
        assert str(error) in str(twin)


def test_sizes():
    sizes = [0, "0", 1e6, "512MB", "4 GiB", "1.5k", " 2 tb ", "100"]
    assert list(map(parse_size, sizes)) == [
        0,
        0,
        10**6,
        512 * 10**6,
        4 << 30,
        1500,
        2 * 10**12,
        100,
    ]


@pytest.mark.parametrize(
    "options",
    [
        *({"disk": size} for size in (-1, "lots", "5 MBs", True, 0.5, float("nan"), "1e99")),
        {"policy": "fifo"},
        {"revalidate_after": -1},
        {"http": {"retries": 1}},
        {"key": "name"},
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_made(directory, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        SyncCache(directory, **options)
    assert not directory.exists()
