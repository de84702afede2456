from pathlib import Path

import numpy as np

from aiocache.video import _catalog as catalog
from aiocache.video import _log
from aiocache.video._attachment import name_of
from tests.support import allocated


def store_files(store_id):
    return sorted(Path("/dev/shm").glob(f"aiocache-{name_of(store_id)}-*"))


def gop_bytes(store):
    """What the store's segments take of /dev/shm."""
    return allocated(p for p in store_files(store.store_id) if p.suffix in (".seg", ".bin"))


def payload(number, size=1000):
    return (f"{number}|".encode() * size)[:size]


def audit(store):
    """The catalog, its chains, its totals and the log must all agree."""
    attachment = store._attachment
    if attachment is None or attachment.catalog.words[catalog.REMOVED]:
        return
    book, words = attachment.catalog, attachment.catalog.words

    def length(which):
        count, row = 0, words[which]
        while row:
            count, row = count + 1, words[row + catalog.NEXT]
        return count

    def check(writer):
        states = book.table()[:, catalog.STATE].copy()
        held = book.rows(states != catalog.FREE).tolist()
        for row in held:
            assert _log.locate(writer, book.key(row)) == words[row + catalog.WHERE]
            video = book.memory[8 * (row + catalog.VIDEO) : 8 * (row + catalog.FIRST)]
            found = book.find_exact(video, words[row + catalog.FIRST], words[row + catalog.LENGTH])
            assert (found == row) == (words[row + catalog.STATE] >= catalog.LIVE)
        buckets = writer.header.buckets
        assert sum(len(list(writer.index.places(n, buckets))) for n in range(buckets)) == len(held)
        assert length(catalog.FREE_LIST) == (states == catalog.FREE).sum()
        assert length(catalog.SPARE_LIST) == (states == catalog.SPARE).sum()
        totals = list(words[catalog.LIVE_COUNT : catalog.FREE_LIST])
        attachment.writer._recount()
        assert totals == list(words[catalog.LIVE_COUNT : catalog.FREE_LIST])
        assert totals[0] <= store.capacity

    attachment.writer.change(check, 10)


def assert_same(found, expected):
    pairs = enumerate(zip(found, expected, strict=True))
    assert [n for n, (a, b) in pairs if a.dtype != b.dtype or not np.array_equal(a, b)] == []
