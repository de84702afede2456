"""What a worker does. Each step takes its `Lane`, and checks every byte that it is given."""

import contextlib
import hashlib
import itertools
import pickle

import numpy as np

from aiocache import EvictedError, FetchError, FormatError
from aiocache.datasets import Cached, IndexedShardDataset, Lookahead, TableDataset, UrlDataset
from tests.chaos import queueing, world
from tests.chaos.board import WORKERS
from tests.support import KB

STEPS = {queueing.produce_rows: 20, queueing.consume_rows: 36}
_KINDS = [world.COLD, world.MUTABLE[:-2], world.MEDIUM, world.MUTABLE[-2:], world.LARGE]
_KIND_WEIGHTS = list(itertools.accumulate([640, 320, 30, 4, 6]))


def step(weight):
    return lambda function: STEPS.setdefault(function, weight) and function


def choose(chance, worker):
    chosen = chance.choices(list(STEPS), list(STEPS.values()))[0]
    needs_a_dataset = chosen in (index_a_shard, read_a_table, decode_once, read_with_look_ahead)
    return stream_shards if needs_a_dataset and not worker.blocking else chosen


def any_thing(lane):
    return lane.chance.choice(lane.chance.choices(_KINDS, cum_weights=_KIND_WEIGHTS)[0])


def owned(lane, things):
    """One that no other worker changes. Large ones come up less often."""
    mine = things[lane.worker.number :: WORKERS]
    return lane.chance.choices(mine, [1 if each.size > world.FOLLOWED else 30 for each in mine])[0]


@step(200)
async def read_the_hot_set(lane):
    read = lane.chance.choice((lane.cache.get, lane.cache.view))
    for thing in lane.chance.choices(lane.chance.sample(world.HOT, 4), k=300):
        lane.check(thing, await read(lane.url(thing)))


@step(60)
async def get(lane):
    with lane.reading(thing := any_thing(lane)) as least:
        lane.check(thing, await lane.cache.get(lane.url(thing)), least)


@step(10)
async def get_by_digest(lane):
    thing = lane.chance.choice(world.COLD)
    digest = hashlib.sha256(thing.content()).hexdigest()
    lane.check(thing, await lane.cache.get(lane.url(thing), sha256=digest))


@step(40)
async def get_a_range(lane):
    thing = any_thing(lane)
    start = thing.size * lane.chance.randrange(4) // 4
    stop = lane.chance.choice((None, start + 32, start + 70 * KB))
    with lane.reading(thing) as least:
        data = await lane.cache.get(lane.url(thing), start=start, stop=stop)
        lane.check(thing, data, least, start, stop)


@step(40)
async def view(lane):
    thing = any_thing(lane)
    with lane.exposed(thing.size > world.FOLLOWED), lane.reading(thing) as least:
        data = await lane.cache.view(lane.url(thing))
        version = lane.check(thing, data, least)
    if thing.size <= world.FOLLOWED and version is not None:
        lane.views.append((thing, version, data))


@step(30)
async def look_at_old_views(lane):
    for thing, version, data in lane.views:
        if not thing.matches(data, version):
            lane.report("wrong bytes", f"a view of {thing.name} has changed")


@step(15)
async def get_many(lane):
    things = [any_thing(lane) for _ in range(8)]
    floors = list(map(lane.board.least, things))
    found = await lane.cache.get_many(map(lane.url, things), return_exceptions=True)
    for thing, least, data in zip(things, floors, found, strict=True):
        _check_outcome(lane, thing, data, least)


@step(12)
async def stream(lane):
    things = {lane.url(thing): thing for thing in (any_thing(lane) for _ in range(10))}
    floors = {url: lane.board.least(thing) for url, thing in things.items()}
    ordered, leave_at, seen = lane.chance.random() < 0.5, lane.chance.randrange(30), []
    pairs = lane.cache.stream(things, ordered=ordered, return_exceptions=True)
    async with contextlib.aclosing(pairs):
        async for url, data in pairs:
            _check_outcome(lane, things[url], data, floors[url])
            seen.append(url)
            if len(seen) == leave_at:
                return
    assert seen == list(things) if ordered else sorted(seen) == sorted(things)


def _check_outcome(lane, thing, outcome, least):
    with lane.reading(thing):
        if isinstance(outcome, Exception):
            raise outcome
        lane.check(thing, outcome, least)


@step(25)
async def open_and_seek(lane):
    thing = lane.chance.choice(world.MEDIUM) if lane.chance.random() < 0.1 else any_thing(lane)
    start = lane.chance.choice((0, thing.size // 2))
    stop = lane.chance.choice((None, None, start + 100))
    with lane.reading(thing) as least:
        async with lane.cache.open(lane.url(thing)) as file:
            file.seek(start)
            data = await file.read(40) + await file.read(-1 if stop is None else 60)
        lane.check(thing, data, least, start, stop)


@step(15)
async def path(lane):
    with lane.exposed(), lane.reading(thing := any_thing(lane)) as least:
        async with lane.cache.path(lane.url(thing)) as local:
            await lane.cache.get(lane.url(lane.chance.choice(world.COLD)))
            lane.check(thing, local.read_bytes(), least)


@step(15)
async def pass_references(lane):
    if (thing := any_thing(lane)).size <= world.FOLLOWED:
        with lane.reading(thing) as least:
            lane.refs.append((thing, least, pickle.dumps(await lane.cache.ref(lane.url(thing)))))
    for thing, least, pickled in lane.refs:
        try:
            with lane.reading(thing):
                lane.check(thing, *await lane.cache.resolve([pickle.loads(pickled)]), least)
        except EvictedError:
            assert thing.number is not None, f"{thing.name} never changes"


@step(10)
async def ask_about(lane):
    thing = lane.chance.choice(world.COLD)
    await lane.cache.contains(lane.url(thing))
    assert await lane.cache.size(lane.url(thing)) == thing.size


@step(6)
async def fetch_ahead(lane):
    lane.cache.hint([f"{lane.worker.stage.addresses.base('dead')}/{lane.chance.random()}"])
    lane.cache.hint(lane.url(any_thing(lane)) for _ in range(4))
    report = await lane.cache.prefetch(map(lane.url, lane.chance.sample(world.COLD, 4)))
    assert not report.failed, report


@step(8)
async def revalidate(lane):
    cache = lane.worker.handle(revalidate_after=0)
    for thing in lane.chance.sample(world.MUTABLE[:-2], 3):
        start, stop = lane.chance.choice(((0, None), (8, 48)))
        with lane.reading(thing) as least:
            data = await cache.get(lane.url(thing), start=start, stop=stop)
            lane.check(thing, data, least, start, stop)


@step(40)
async def change_and_invalidate(lane):
    if lane.may_change:
        thing, board = owned(lane, world.MUTABLE), lane.board
        board.issued[thing.number] += 1
        if lane.chance.random() < 0.8:
            await lane.cache.invalidate(lane.url(thing))
            board.floor[thing.number] = board.issued[thing.number]


@step(6)
async def begin_a_job(lane):
    """It never reads what was replaced before it began, unless it warns that it could not ask."""
    things = [each for each in lane.chance.sample(world.MUTABLE[:-1], 4) if _has_validator(each)]
    floors, unchecked = list(map(lane.board.newest, things)), lane.worker.unchecked
    cache = lane.worker.new_handle()
    try:
        for thing, least in zip(things, floors, strict=True):
            start, stop = lane.chance.choice(((0, None), (0, None), (8, 48)))
            with lane.reading(thing):
                data = await cache.get(lane.url(thing), start=start, stop=stop)
                lane.check(thing, data, least * (lane.worker.unchecked == unchecked), start, stop)
    finally:
        await cache.close()


def _has_validator(thing):
    return thing.manner != "no-validator"


def _uncached(lane, thing):
    return f"{lane.url(thing)}?{lane.chance.getrandbits(64)}"


async def _once_answered(lane, thing):
    """The handle with default retries, or None if the thing's host has yet to answer it."""
    cache = lane.worker.handle(retries=None)
    if thing.manner not in lane.worker.answered:
        try:
            lane.check(thing, await cache.get(_uncached(lane, thing)))
        except FetchError:
            return lane.count("hosts that never answered")
        lane.worker.answered.add(thing.manner)
    return cache


@step(1)
async def outlast_an_outage(lane):
    if (cache := await _once_answered(lane, world.DOWN[0])) is None:
        return
    urls = [_uncached(lane, thing) for thing in world.DOWN]
    lane.board.begin_outage()
    if lane.worker.blocking:
        dataset = UrlDataset(urls, cache=cache.cache, on_error="substitute")
        found = dataset.__getitems__(range(len(urls)))
    else:
        found = await cache.get_many(urls)
    for thing, data in zip(world.DOWN, found, strict=True):
        lane.check(thing, data)


@step(1)
async def outlast_throttling(lane):
    if (cache := await _once_answered(lane, world.BUSY[0])) is not None:
        found = await cache.get_many([_uncached(lane, thing) for thing in world.BUSY])
        for thing, data in zip(world.BUSY, found, strict=True):
            lane.check(thing, data)


@step(80)
async def put_or_discard(lane):
    if lane.may_change:
        thing, board = owned(lane, world.OWN), lane.board
        version = board.issued[thing.number] = board.issued[thing.number] + 1
        if lane.chance.random() < 0.8:
            await lane.cache.put(thing.name, thing.content(version))
        else:
            await lane.cache.discard(thing.name)
        board.floor[thing.number] = version


@step(60)
async def look_up(lane):
    for thing in lane.chance.sample(world.OWN[: -1 if lane.chance.random() < 0.98 else None], 8):
        with lane.exposed(thing.size > world.FOLLOWED):
            least = lane.board.least(thing)
            if (data := await lane.cache.lookup(thing.name)) is not None:
                version = lane.check(thing, data, least)
                if thing.size <= world.FOLLOWED and version is not None:
                    lane.views.append((thing, version, data))


@step(10)
async def get_or_put(lane):
    thing = lane.chance.choice(world.MADE)
    lane.check(thing, await lane.cache.get_or_put(thing.name, thing.content))


@step(1)
async def clear(lane):
    if lane.may_change and lane.worker.number == 0:
        board = lane.board
        floors = [*board.issued[: world.CHANGING], *(n + 1 for n in board.floor[world.CHANGING :])]
        await lane.cache.clear()
        for number, floor in enumerate(floors):
            board.cleared[number] = floor


@step(0.2)
async def verify(lane):
    await lane.cache.verify()


@step(20)
async def stats(lane):
    found = await lane.cache.stats()
    if found.memory.used > found.memory.budget:
        lane.report("budget overrun", f"the memory tier: {found.memory}")
    # The checks on reading turn most harm that writers do each other into a mere miss.
    if found.damaged and not lane.worker.stage.damage:
        lane.report("damage of its own making", f"{found.damaged} entries")


@step(6)
async def meet_refusals(lane):
    thing = lane.chance.choice(world.FICKLE)
    try:
        lane.check(thing, await lane.cache.get(lane.url(thing)))
        await lane.cache.invalidate(lane.url(thing))
    except FetchError as error:
        if error.status not in (403, 404):
            raise


@step(0.1)
async def meet_an_endless_body(lane):
    try:
        await lane.cache.get(lane.url(world.ENDLESS))
    except FetchError as error:
        if "max_bytes" in str(error):
            return
        raise
    lane.report("wrong bytes", "an endless body came to an end")


@step(0.1)
async def get_a_huge_object(lane):
    lane.check(world.HUGE, await lane.cache.get(lane.url(world.HUGE)))


def _check_sample(lane, sample, expected):
    lane.board.reads[lane.row] += 1
    if any(sample.get(name) != value for name, value in expected.items()) or len(sample) != 4:
        lane.report("wrong bytes", f"sample {sample['__key__']} of {sample['__url__']}")


def _some_shards(lane, count):
    weights = [1 / (1 + shard.size // world.FOLLOWED) ** 2 for shard in world.SHARDS]
    return lane.chance.choices(list(world.SHARDS), weights, k=count)


@step(6)
async def stream_shards(lane):
    shards = _some_shards(lane, 2)
    expected = [sample for shard in shards for sample in world.SHARDS[shard]]
    leave_at = lane.chance.randrange(3 * len(expected))
    how = {"views": lane.chance.random() < 0.3, "check_first": lane.chance.random() < 0.5}
    samples = lane.cache.samples(list(map(lane.url, shards)), **how)
    async with contextlib.aclosing(samples):
        async for sample in samples:
            _check_sample(lane, sample, expected.pop(0))
            if len(expected) == leave_at:
                return
    assert not expected, f"{len(expected)} samples never came"


@step(2)
async def index_a_shard(lane):
    [shard] = _some_shards(lane, 1)
    dataset, expected = (
        IndexedShardDataset(lane.url(shard), cache=lane.cache.cache),
        world.SHARDS[shard],
    )
    assert len(dataset) == len(expected)
    for number in lane.chance.sample(range(len(expected)), 8):
        _check_sample(lane, dataset[number], expected[number])


@step(1)
async def meet_a_cut_shard(lane):
    expected = iter(next(iter(world.SHARDS.values())))
    with contextlib.suppress(FormatError):
        async for sample in lane.cache.samples(lane.url(world.CUT_SHARD)):
            _check_sample(lane, sample, next(expected))
        lane.report("wrong bytes", "a cut shard ended without an error")


@step(12)
async def read_an_archive(lane):
    archive, at = lane.url(lane.chance.choice(world.ARCHIVES)), lane.chance.randrange(56)
    things = [*world.MEMBERS[at : at + 4], lane.chance.choice(world.MEMBERS)]
    found = await lane.cache.get_many([f"zip://{thing.name}::{archive}" for thing in things])
    for thing, data in zip(things, found, strict=True):
        lane.check(thing, data)


@step(4)
async def read_a_table(lane):
    table = lane.chance.choice(world.TABLES)
    dataset = TableDataset(lane.url(table), cache=lane.cache.cache)
    numbers = lane.chance.sample(range(len(world.ROWS)), 8)
    lane.board.reads[lane.row] += len(numbers)
    if dataset.__getitems__(numbers) != [world.ROWS[number] for number in numbers]:
        lane.report("wrong bytes", f"rows {numbers} of {table.name}")
    assert len(dataset) == len(world.ROWS)


@step(4)
async def read_with_look_ahead(lane):
    things = lane.chance.sample(world.COLD, 24)
    dataset = UrlDataset(map(lane.url, things), cache=lane.cache.cache)
    batches = [list(range(at, at + 4)) for at in range(0, len(things), 4)]
    for batch in Lookahead(batches, dataset):
        for index, data in zip(batch, dataset.__getitems__(batch), strict=True):
            lane.check(things[index], data)


def _decode(data):
    return {"pixels": np.frombuffer(data, np.uint8)}


@step(4)
async def decode_once(lane):
    things, cache = lane.chance.sample(world.COLD[:100], 6), lane.cache.cache
    raw = UrlDataset(map(lane.url, things), cache=cache, transform=_decode)
    found = Cached(raw, "1", cache=cache).__getitems__(range(len(things)))
    for thing, sample in zip(things, found, strict=True):
        lane.check(thing, sample["pixels"])
        sample["pixels"][:] = 0


@step(25)
async def share_gops(lane):
    store, refs = lane.worker.gops(), {}
    for number in lane.chance.sample(range(len(world.GOPS)), 4):
        thing, (video, first) = world.GOPS[number], divmod(30 * number, 300)
        ref = store.lookup(f"{video}.mp4", first + lane.chance.randrange(30))
        refs[thing] = ref or store.put(f"{video}.mp4", first, 30, thing.content())
    with contextlib.suppress(EvictedError):
        lane.check(thing, store.read(refs[thing]))
        for thing, array in zip(refs, store.get_batch(refs.values()), strict=True):
            lane.check(thing, array)
        lane.views.append((thing, 0, array))
