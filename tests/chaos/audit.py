"""The last look at the cache, once every worker has closed it."""

from aiocache import SyncCache
from tests.chaos import queueing, world
from tests.chaos.worker import Lane, Worker
from tests.support import own_folder


def audit(stage, life):
    worker = Worker(stage, 0, life)
    worker.confine()
    lane = Lane(worker, 0)
    lane.step = audit
    stage.board.begin(lane.row)
    queueing.audit(lane)
    options = {**stage.setting.budgets, "http": worker.http()}
    with SyncCache(stage.directory, **options) as cache:
        first, second = cache.verify(), cache.verify()
    leases = list(own_folder(stage.directory).glob("leases/*"))
    if not second.ok or leases or (first.damaged and not stage.damage):
        lane.report("failed audit", f"{first}, then {second}; leases: {leases}")

    # A rebuild lists every record that is still live, so an old value that lay hidden shows now.
    (own_folder(stage.directory) / "index").unlink()
    with SyncCache(stage.directory, **options) as cache:
        for thing in world.OWN:
            if (data := cache.lookup(thing.name)) is not None:
                lane.check(thing, data, stage.board.least(thing))
        for thing in world.MUTABLE:
            lane.check(thing, cache.get(lane.url(thing)), stage.board.least(thing))
    with SyncCache(stage.directory, revalidate_after=0, **options) as cache:
        for thing in world.MUTABLE:
            lane.check(thing, cache.get(lane.url(thing)), stage.board.newest(thing))
