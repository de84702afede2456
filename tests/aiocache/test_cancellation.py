"""A call that is cancelled, at any phase, gives back everything that it held."""

import asyncio
import contextlib
import gc
import os
import threading

import pytest

from aiocache import Cache, HttpOptions
from tests.origin import Reply, content
from tests.support import KB, MB

NEVER = threading.Event()


@pytest.fixture(autouse=True)
def _no_collector():
    """A file that only the collector would close pins its bytes in the cache until then."""
    gc.disable()
    yield
    gc.enable()


async def settled(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.002)


def descriptors():
    """Less the sockets, as the origin's are in this process too."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.append(os.readlink(f"/proc/self/fd/{name}"))
    return {name for name in found if name.endswith(".bin") or name.startswith("pipe:")}


def held(cache):
    engine = cache._handle.engine()
    limits, http = engine.services.limits, engine.services._sources.get("http")
    hosts = [*limits._hosts.values(), limits._local]
    return {
        "claims": engine.claims._held,
        "turns": limits.active + len(limits._shut) + sum(host.waiting for host in hosts),
        "extra connections": sum(host.extra_connections for host in hosts),
        "memory": sum(len(host.memory._shares) for host in hosts),
        "large": limits.large._taken.total(),
        "connections": len(http.client.pool.in_use) if http else 0,
        "tasks": len(asyncio.all_tasks() - {asyncio.current_task(), engine._lifetime}),
        "downloads": len(engine.scheduler.started) + engine.scheduler.waiting,
    }


@contextlib.asynccontextmanager
async def audited(directory, **options):
    complaints = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: complaints.append(context))
    async with Cache(directory, **options) as cache:
        before = descriptors()
        yield cache
        left = {}

        def is_clean():
            # Judged on one look, as the janitor opens dropped files for a moment.
            left.update(held(cache), descriptors=descriptors() - before)
            return not any(left.values())

        with contextlib.suppress(TimeoutError):
            await settled(is_clean)
        assert not any(left.values()), left
        assert (await cache.verify()).ok
    assert complaints == []


async def by_open(cache, url):
    async with cache.open(url) as file:
        return await file.read()


async def by_stream(cache, url):
    async with contextlib.aclosing(cache.stream([url])) as stream:
        return (await anext(stream))[1]


CALLS = [
    lambda cache, url: cache.get(url),
    lambda cache, url: cache.get(url, start=1),
    lambda cache, url: cache.prefetch([url]),
    by_open,
    by_stream,
]
PHASES = {
    "headers": (KB, Reply(wait=NEVER)),
    "back-off": (KB, Reply(500, {"Retry-After": "200"})),
    "small body": (100 * KB, Reply(pause_at=KB)),
    "gathered body": (MB, Reply(pause_at=500 * KB)),
    "blob": (9 * MB, Reply(pause_at=MB)),
    "parts": (33 * MB, Reply(pause_at=MB)),
}


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize("phase", PHASES)
async def test_cancelled_while_the_source_is_silent(origins, directory, phase):
    size, reply = PHASES[phase]
    async with audited(directory, http=HttpOptions(per_host=3)) as cache:
        for call in CALLS:
            origin = origins()
            origin.always["/a"] = reply
            task = asyncio.create_task(call(cache, url := origin.add("/a", content(size))))
            await settled(lambda o=origin: o.log and o.log[0].sent == (reply.pause_at or 0))
            await asyncio.sleep(0.01)
            await cancel(task)
            assert task.cancelled()
            del task  # Its traceback holds the file.
        if phase != "back-off":
            origin.always.clear()
            await settled(lambda: not held(cache)["claims"])
            assert await cache.get(url) == content(size)


@pytest.mark.parametrize("source", ["small", "blob", "file", "pipe"])
async def test_cancelled_after_any_number_of_turns_of_the_loop(origin, directory, tmp_path, source):
    data = content(KB if source == "small" else MB + 1)
    (file := tmp_path / "a").write_bytes(data)
    url = {"file": file, "pipe": f"pipe:cat {file}"}.get(source) or origin.add("/a", data)
    async with audited(directory, cache_local=True, allow_pipe=True) as cache:
        turns = 0
        while True:
            task = asyncio.create_task(by_open(cache, url))
            for _ in range(turns := turns + 1 + turns // 20):
                await asyncio.sleep(0.0001 if turns > 20 else 0)
            await cancel(task)
            if not task.cancelled():
                assert task.result() == data
                break
            await cache.invalidate(url)


async def test_cancelled_in_the_queue_or_in_the_auth_hook(origin, directory):
    asked, answer = asyncio.Event(), asyncio.Event()

    async def auth(url, refresh):
        asked.set()
        await answer.wait()

    objects = origin.add_many(6, 10)
    async with audited(directory, http=HttpOptions(concurrency=2, auth=auth)) as cache:
        tasks = [asyncio.create_task(cache.get(url)) for url in objects]
        await asked.wait()
        await settled(lambda: held(cache)["downloads"] == 6 and held(cache)["claims"] >= 2)
        for task in tasks[:-1]:
            task.cancel()
        answer.set()
        assert await tasks[-1] == list(objects.values())[-1]


async def test_one_caller_leaving_does_not_cancel_anothers_download(origin, directory):
    url = origin.add("/a", b"data", Reply(wait=(go := threading.Event())))
    async with audited(directory) as cache:
        leaving = asyncio.create_task(cache.get(url))
        async with asyncio.TaskGroup() as group:
            staying = group.create_task(cache.get(url))
            pending = cache._handle.engine().scheduler.downloads
            await settled(lambda: origin.log and sum(len(d.waiters) for d in pending.values()) == 2)
            await cancel(leaving)
            go.set()
        assert (staying.result(), len(origin.log)) == (b"data", 1)


async def test_cancelled_while_another_handle_has_the_claim(origin, directory):
    url = origin.add("/a", b"data", Reply(wait=(go := threading.Event())))
    async with audited(directory) as cache, Cache(directory) as other:
        first = asyncio.create_task(other.get(url))
        await settled(lambda: origin.log)
        waiting = asyncio.create_task(cache.get(url))
        await settled(lambda: cache._handle.engine().claims._waiting)
        await cancel(waiting)
        go.set()
        assert await first == b"data"
