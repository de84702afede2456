import collections
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("ray")

from aiocache.cluster._cache_spec import CacheSpec
from aiocache.cluster._messages import BatchResult, Totals
from aiocache.cluster._placement import Identity, Placement, fingerprint, names
from aiocache.cluster._work_queue import MAX_BATCHES_PER_NODE, WorkQueue

KEYS = CacheSpec(None).keys()
PRINTS = [fingerprint(KEYS, f"https://host/{n}.jpg") for n in range(20_000)]


def test_the_scores_never_change():
    assert Placement(["1", "2", "3"]).owners(PRINTS[:12]) == [0, 0, 0, 0, 0, 2, 0, 2, 2, 2, 2, 2]


def test_shares_are_even_and_a_new_node_takes_only_its_own():
    nodes = [str(n) for n in range(20)]
    before, after = Placement(nodes[:-1]).owners(PRINTS), Placement(nodes).owners(PRINTS)
    assert all(850 < count < 1150 for count in collections.Counter(after).values())
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {19}
    assert Placement(nodes).owners(PRINTS, without={19}) == before
    assert [line[0] for line in Placement(nodes).ranked(PRINTS, {19}, 2)] == before


def test_the_order_of_the_nodes_does_not_matter():
    nodes, shuffled = list("abcdef"), list("dfbace")
    owners = [[each[n] for n in Placement(each).owners(PRINTS)] for each in (nodes, shuffled)]
    assert owners[0] == owners[1]


def test_two_signatures_of_one_url_have_one_owner():
    urls = [f"https://host/a?X-Amz-Signature={n:064}&X-Amz-Date={n}" for n in range(2)]
    assert fingerprint(KEYS, urls[0]) == fingerprint(KEYS, urls[1])


def test_a_cache_has_one_name_and_clones_are_told_apart():
    plain, clone, twin = Identity(1, "a", "m1"), Identity(2, "b", "m2"), Identity(2, "c", "m3")
    nodes = [plain, None, plain, clone, twin, twin._replace(machine="m4")]
    assert names(nodes) == {0: "1", 3: "2 b", 4: "2 c", 5: "2 c 1"}
    assert names([plain._replace(host="renamed", machine="rebooted")]) == {0: "1"}


@given(st.integers(0, 2**32))
def test_the_work_queue_finishes_each_entry_once_whoever_dies(seed):
    chance, work = random.Random(seed), WorkQueue(list("abcde"))
    entries = [((str(n), None), PRINTS[n]) for n in range(300)]
    rest, out, finished = list(entries), [], []
    while rest or not work.is_idle:
        work.add([rest.pop() for _ in range(min(len(rest), chance.randrange(40)))])
        assigned = list(work.assign(short=chance.random() < 0.3))
        assert not {order.node for order in assigned} & work.lost
        out += assigned
        assert all(
            n <= MAX_BATCHES_PER_NODE
            for n in collections.Counter(order.node for order in out).values()
        )
        if chance.random() < 0.05 and len(work.lost) < 4:
            work.lose(chance.randrange(5))
        elif out:
            number, _, wanted = out.pop(chance.randrange(len(out)))
            size = chance.choice([1, 1 << 30])
            if work.complete(number, BatchResult(Totals(len(wanted)), done=wanted, size=size)):
                finished += wanted
    assert sorted(finished) == sorted(wanted for wanted, _ in entries)
    assert work.total().downloaded == 300
