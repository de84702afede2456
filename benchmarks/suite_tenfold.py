"""DataLoader, ten times the size

The same with 40,000 objects, 4 GB, so that starting workers and connections counts for little. The
targets were set for the usual size. The tar shards' section has its own tenfold case.

Epoch 1 fills both cores as it does there, and nearly all of its writing to disk now falls inside
the epoch. Fresh pages are dear on this machine, so those writes keep no second copy in the page
cache, which halves the epoch's system time.

Over TLS the limit at this size is CPU for each object, not handshakes. We fill both cores, where
fsspec leaves a fifth idle. Of all samples in a profile, 37% are the workers' Python, 20% their time
in the kernel and 16% nginx. Cryptography, on both sides, is 10%.
"""

from benchmarks import suite_loader
from benchmarks.harness import Row, rates
from benchmarks.loading import COUNT, LATENCY
from benchmarks.suite_loader import BARE, FSSPEC

MANY = 10 * COUNT


def plain(scratch):
    names = ["ahead", "fsspec", "bare"]
    t, requests = suite_loader.compare(scratch, names, latency=LATENCY, count=MANY)
    yield rates("Epoch 1, `Lookahead`", MANY, t["ahead:1"], FSSPEC, t["fsspec:1"], 1.5)
    yield rates("Epoch 1, `Lookahead`", MANY, t["ahead:1"], BARE, t["bare"], 0.8)
    yield rates("Epoch 2, `Lookahead`", MANY, t["ahead:2"], FSSPEC, t["fsspec:2"], 1.25)
    each = " or ".join(map(str, sorted(requests)))
    yield Row("Origin requests per object", each, target="exactly 1", met=requests == {1})


def tls(scratch):
    t, _ = suite_loader.compare(scratch, ["ahead", "fsspec"], latency=LATENCY, tls=True, count=MANY)
    yield rates("Epoch 1 over TLS, `Lookahead`", MANY, t["ahead:1"], FSSPEC, t["fsspec:1"], 1.5)


CASES = [plain, tls]
