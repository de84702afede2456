"""Ways in which an object's old bytes could outlast a change."""

import struct
import time

import pytest

from aiocache.stores.log import records
from tests.origin import content
from tests.stores.helpers import BLOB, segments, tiers_of


@pytest.mark.parametrize("size", [100, BLOB])
@pytest.mark.parametrize("before_removal", [0, 1])
def test_an_invalidate_while_a_renewal_removes_its_old_copy_stands(
    origin, open_cache, monkeypatch, size, before_removal
):
    """The renewal has the second version in hand when the third is announced."""
    renewing, other = open_cache(revalidate_after=0), open_cache()
    other.get(url := origin.add("/a", b"first"))
    origin.add("/a", content(size))
    forget, removals = tiers_of(renewing).forget, []

    def interfere(*arguments):
        if len(removals) == before_removal:
            other.invalidate(origin.add("/a", b"third"))
        removals.append(arguments)
        return forget(*arguments)

    monkeypatch.setattr(tiers_of(renewing), "forget", interfere)
    assert renewing.get(url) in (content(size), b"third")
    assert len(removals) > before_removal and other.get(url) == b"third"


@pytest.mark.parametrize("size", [100, BLOB])
@pytest.mark.parametrize(
    "stamp", [time.time() + 1e6, float("inf"), float("nan")], ids=["later", "inf", "nan"]
)
def test_a_confirmation_dated_in_the_future_is_not_believed(
    origin, open_cache, directory, size, stamp
):
    """The date lies outside the checksum. A flipped bit or a clock set back can put it there."""
    cache = open_cache(memory=0, shared=0, revalidate_after=3600)
    cache.get(url := origin.add("/a", content(size)))
    with open(*segments(directory), "r+b") as file:
        file.seek(records.CHECKED_AT)
        file.write(struct.pack("<d", stamp))
    origin.add("/a", b"new")
    assert open_cache(memory=0, shared=0, offline=True).get(url) == content(size)
    assert cache.size(url) == 3 and cache.get(url) == b"new"
