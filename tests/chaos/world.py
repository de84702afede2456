"""The objects of a campaign. Each version of each is a slice of one pool of random bytes."""

import gzip
import io
import json
import random
import zipfile
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_intdigest

from tests.shards import samples_of, shard_of
from tests.support import KB, MB
from tests.zips import zip_of

POOL = random.Random(0).randbytes(40 * MB)
#: How the origin serves an object for as long as it exists. Passing faults come on top.
MANNERS = (
    *["plain"] * 8,
    *("chunked", "unframed", "gzip", "no-ranges", "no-validator"),
    *("moved", "abroad", "token", "odd", "signed", "named", "proxied"),
)
#: Above this size a view or a path may be the cache's own file, which nobody may then edit.
FOLLOWED = MB
CHANGING, VALUES = 32, 32


class Thing(NamedTuple):
    name: str
    size: int
    manner: str = "plain"
    #: Its place on the board, if it changes.
    number: int | None = None
    #: Its bytes, if they are no slice of the pool.
    body: bytes | None = None

    @property
    def target(self):
        """What must reach the server, byte for byte."""
        return f"/{self.name}/a%20b/%E7%8C%AB%2F+c" if self.manner == "odd" else f"/{self.name}"

    def span(self, version):
        size = self.size + version % 3 * 7
        start = xxh3_64_intdigest(self.name.encode(), version) % (len(POOL) - size)
        return start, start + size

    def content(self, version=0):
        return memoryview(self.body or POOL)[slice(*((None,) if self.body else self.span(version)))]

    def matches(self, data, version, start=0, stop=None):
        low, high = self.span(version)
        low, high = min(low + start, high), high if stop is None else min(low + stop, high)
        return len(data) == high - low and POOL.startswith(data, low)


def _things(prefix, sizes, manners=MANNERS, first=None):
    return [
        Thing(f"{prefix}{n}", size, manners[n % len(manners)], None if first is None else first + n)
        for n, size in enumerate(sizes)
    ]


def _shard(number, count, size, pack, manner):
    samples = samples_of(count, size, f"s{number}-")
    body = pack(shard_of(samples))
    return Thing(f"shard{number}.tar", len(body), manner, body=body), samples


_sizes = random.Random(1)
HOT = _things("hot", [0, *(_sizes.randrange(1, 2 * KB) for _ in range(23))])
COLD = _things("cold", [int(2 ** _sizes.uniform(6, 17)) for _ in range(3000)])
COLD += _things("secure", [5 * KB, 90 * KB] * 8, ["secure"])
MEDIUM = _things("medium", [FOLLOWED + 30_001 * n for n in range(1, 13)], MANNERS[6:])
LARGE = _things("large", [8 * MB + 1 + 99_991 * n for n in range(4)], MANNERS[6:])
#: It comes over several connections, and no tier has room for it.
HUGE = Thing("huge", 33 * MB)
#: Versions on the board: first those of the origin's objects, then those of the users' values.
MUTABLE = _things(
    "mutable",
    [*(_sizes.randrange(64, 40 * KB) for _ in range(CHANGING - 2)), FOLLOWED + KB, 8 * MB + KB],
    ("plain", "plain", "chunked", "no-ranges", "no-validator"),
    first=0,
)
OWN = _things(
    "value",
    [*(_sizes.randrange(64, 40 * KB) for _ in range(VALUES - 1)), 8 * MB + KB],
    first=CHANGING,
)
MADE = _things("made", [_sizes.randrange(20 * KB) for _ in range(200)])
GOPS = _things("gop", [_sizes.randrange(1, 60 * KB) for _ in range(96)])
#: Now there, now refused with 403 or 404.
FICKLE = _things("fickle", [3 * KB] * 8, ["fickle"])
#: On hosts of their own: one that goes down, and one that throttles.
DOWN = _things("down", [3 * KB] * 8, ["down"])
BUSY = _things("busy", [3 * KB] * 24, ["busy"])
ENDLESS = Thing("endless", 64 * KB, "endless")

SHARDS = dict(
    _shard(n, *each)
    for n, each in enumerate(
        [
            *[(60, 2 * KB, bytes, manner) for manner in ("plain", "chunked", "no-ranges")],
            (60, 2 * KB, lambda data: gzip.compress(data, 1, mtime=0), "plain"),
            *[(40, 30 * KB, bytes, "plain")] * 3,
            (40, 220 * KB, bytes, "plain"),
        ]
    )
)
CUT_SHARD = Thing("cut.tar", 20 * KB, body=next(iter(SHARDS)).body[: 20 * KB])

#: The members of each archive, and the rows of each table.
MEMBERS = _things("member", [_sizes.randrange(30 * KB) for _ in range(60)])
ROWS = [{"number": n, "text": POOL[n * 900 : n * 900 + 900].hex()} for n in range(300)]


def _file(name, body, manner="plain"):
    return Thing(name, len(body), manner, body=body)


def _parquet():
    pq.write_table(pa.Table.from_pylist(ROWS), buffer := io.BytesIO(), row_group_size=40)
    return buffer.getvalue()


_members = {thing.name: bytes(thing.content()) for thing in MEMBERS}
_lines = "".join(f"{json.dumps(row)}\n" for row in ROWS).encode()
ARCHIVES = [
    _file("stored.zip", zip_of(_members)),
    _file("packed.zip", zip_of(_members, zipfile.ZIP_DEFLATED)),
    _file("whole.zip", zip_of(_members), "no-ranges"),
]
TABLES = [
    _file("rows.parquet", _parquet()),
    _file("rows.jsonl", _lines),
    _file("rows.jsonl.gz", gzip.compress(_lines, 1, mtime=0)),
]

SERVED = {
    thing.target: thing
    for group in (HOT, COLD, MEDIUM, LARGE, MUTABLE, FICKLE, DOWN, BUSY, SHARDS, ARCHIVES, TABLES)
    for thing in (*group, HUGE, ENDLESS, CUT_SHARD)
}
