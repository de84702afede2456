"""The data of the jobs: both the origin's side, and a rank's. A sample is its own number."""

import json
import os
from pathlib import Path

from aiocache import HttpOptions, SyncCache
from aiocache.datasets import IndexedShardDataset, LabelFileDataset, ShardDataset, UrlDataset
from tests.shards import publish

COUNT, BATCH = 90, 4
ALL = list(range(COUNT))


def serve(origin):
    for number in ALL:
        origin.add(f"/n/{number}", b"%d" % number)
    origin.add("/labels.txt", "".join(f"n/{n}\t{n}\n" for n in ALL).encode())
    publish(origin, [15] * 6)


def fetched(origin, case):
    """By rank, the samples or shards that it asked the origin for."""
    found = [set(), set()]
    for seen in origin.log:
        its_case, _, rank = seen.headers.get("x-case", "").partition("@")
        if its_case == case and (seen.path.startswith("/n/") or seen.path.endswith(".tar")):
            found[int(rank)].add(seen.path)
    return found


def flat(batches):
    return [each for batch in batches for each in batch]


def check_epochs(ranks, *, repeats=0, epochs=2):
    """`ranks[rank][epoch]` is a list of batches."""
    assert {len(rank) for rank in ranks} == {epochs}
    for parts in zip(*ranks, strict=True):
        taken = flat(flat(parts))
        assert sorted(set(taken)) == ALL and len(taken) <= COUNT + repeats
        assert len(set(map(len, parts))) == 1
    assert all(rank[0] != rank[1] for rank in ranks if epochs > 1)


def _of_url(data):
    return {"x": int(data)}


def _of_label(item):
    return {"x": int(item["label"])}


def _of_sample(sample):
    return {"x": 15 * int(sample["__key__"][1:4]) + int(sample["cls"])}


class Rank:
    """Each case has a cache of its own, and says in its requests who is asking."""

    def __init__(self, base):
        self.base, self.records = base, {}
        self.number = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)

    def _cache(self, case):
        http = HttpOptions(headers={self.base: {"X-Case": f"{case}@{self.number}"}})
        return SyncCache(f"cache-{case}-{self.number}", policy="epoch", http=http)

    def urls(self, case):
        pattern = f"{self.base}/n/{{0..{COUNT - 1}}}"
        return UrlDataset(pattern, cache=self._cache(case), transform=_of_url)

    def labels(self, case, **options):
        url = f"{self.base}/labels.txt"
        return LabelFileDataset(url, cache=self._cache(case), transform=_of_label, **options)

    def stream(self, case, spec="set.json"):
        url, cache = f"{self.base}/set/{spec}", self._cache(case)
        return ShardDataset(url, cache=cache, transform=_of_sample, shuffle=True)

    def indexed(self, case):
        url = f"{self.base}/set/set.json"
        return IndexedShardDataset(url, cache=self._cache(case), transform=_of_sample)

    def save(self):
        Path(f"rank-{self.number}.json").write_text(json.dumps(self.records))
