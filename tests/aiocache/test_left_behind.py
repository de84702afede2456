"""Caches and loops that are left unclosed. The collector runs in any thread, under any lock."""

import threading
from pathlib import Path

import pytest

from tests.origin import Reply
from tests.support import run_python, shm_files

PRELUDE = """
        import asyncio, concurrent.futures, faulthandler, gc, os, sys, threading, time
        from aiocache import Cache, CacheError, SyncCache
        from aiocache._core import handle
        from aiocache._core.schedule import engine
        from aiocache._process import fork, loop_thread
        from tests.support import until
        faulthandler.dump_traceback_later(60, exit=True)
        directory, *urls = sys.argv[1:]
        gc.disable()

        async def heard():
            '''Ends when the origin has the request for /stalled, if that is among the URLs.'''
            while urls[-1].endswith("/stalled") and not os.path.exists(directory + ".heard"):
                await asyncio.sleep(0.01)

        def collect_inside_a_pool(first=lambda: None):
            '''`submit` makes its future under a lock that all pools share.'''
            class Collecting(concurrent.futures.Future):
                def __init__(self):
                    concurrent.futures._base.Future = concurrent.futures.Future
                    first()
                    gc.collect()
                    super().__init__()

            concurrent.futures._base.Future = Collecting
            assert asyncio.run(asyncio.to_thread(int, "7")) == 7
"""


@pytest.fixture
def stalled(origin, directory):
    """A URL whose first request is never answered."""
    sign = Path(f"{directory}.heard")

    def reply(seen):
        wait = None if sign.exists() else threading.Event()
        sign.touch()
        return Reply(body=b"bb", wait=wait)

    origin.always["/stalled"] = reply
    return origin.base + "/stalled"


@pytest.mark.parametrize("ending", ["loop.close()", "pass"])
@pytest.mark.parametrize("work", ["idle", "downloading"])
def test_collecting_what_a_loop_left_wedges_nothing(origin, directory, stalled, ending, work):
    code = """
        cache, loop = Cache(directory), asyncio.new_event_loop()

        async def main():
            await cache.get(urls[0])
            cache.hint(urls[1:])
            await heard()

        loop.run_until_complete(main())
        %s
        asyncio.run(cache.close())
        del cache, loop
        collect_inside_a_pool()
        until(lambda: not any("disk" in each.name for each in threading.enumerate()))
        with SyncCache(directory) as cache:
            print([len(data) for data in cache.get_many(urls)])
    """
    urls = [origin.add("/a", b"a")]
    if work == "downloading":
        urls.append(stalled)
    assert run_python(PRELUDE + code % ending, directory, *urls) == f"{[1, 2][: len(urls)]}\n"
    assert not shm_files(directory)


@pytest.mark.parametrize(
    "block",
    [
        "Cache(directory)",
        "cache.path(urls[0])",
        "cache.open(urls[0])",
        "client.async_lease(['x'], 1, 'p', 'task')",
    ],
)
def test_collecting_a_task_left_inside_a_block_wedges_nothing(origin, directory, block):
    code = """
        import logging, warnings
        import aiocache.transfer as tq
        # Python has its own complaints about any such task.
        logging.getLogger("asyncio").disabled = True
        warnings.simplefilter("ignore", RuntimeWarning)
        sys.unraisablehook = id
        tq.init(directory=directory)
        cache, client, loop = Cache(directory), tq.get_client(), asyncio.new_event_loop()
        client.put({"x": ["row"]}, partition_id="p")

        async def stuck():
            async with %s:
                try:
                    loop.stop()
                    await loop.create_future()
                finally:
                    print("collected")

        loop.create_task(stuck())
        loop.run_forever()
        loop.close()
        collect_inside_a_pool(lambda: print("collecting"))
        print(asyncio.run(cache.get(urls[0])))
        tq.close()
    """
    code = PRELUDE + code % block
    assert run_python(code, directory, origin.add("/a", b"a")) == "collecting\ncollected\nb'a'\n"


def test_a_new_loop_for_each_call_leaks_no_threads_or_sockets(origin, directory):
    code = """
        cache, counts = Cache(directory), []
        for url in urls:
            loop = asyncio.new_event_loop()
            assert loop.run_until_complete(cache.get(url))
            loop.close()
            gc.collect()
            counts.append(len(os.listdir("/proc/self/fd")))
        assert counts[-1] < counts[5] + 10, counts
        until(lambda: threading.active_count() < 10)
        print(len(counts))
    """
    assert run_python(PRELUDE + code, directory, *origin.add_many(40, 10)) == "40\n"


def test_a_download_left_on_a_closed_loop_does_not_hold_up_the_next(directory, stalled):
    code = """
        cache, loop = Cache(directory), asyncio.new_event_loop()

        async def main():
            cache.hint(urls)
            await heard()

        loop.run_until_complete(main())
        loop.close()
        print(asyncio.run(asyncio.wait_for(cache.get(urls[0]), 30)))
    """
    assert run_python(PRELUDE + code, directory, stalled) == "b'bb'\n"


def test_a_loop_that_runs_again_after_the_close_ends_its_tasks(origin, directory):
    code = """
        cache, loop = Cache(directory), asyncio.new_event_loop()
        loop.run_until_complete(cache.get(urls[0]))
        tasks = asyncio.all_tasks(loop)
        asyncio.run(cache.close())
        print(len(loop.run_until_complete(asyncio.wait(tasks, timeout=20))[1]))
    """
    assert run_python(PRELUDE + code, directory, origin.add("/a", b"a")) == "0\n"


def test_a_first_miss_that_meets_a_close_leaves_no_task(origin, directory):
    code = """
        cache = Cache(directory)

        class Overtaken(engine.Engine):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                closing = threading.Thread(target=asyncio.run, args=[cache.close()])
                closing.start()
                closing.join()

        async def main():
            handle.Engine = Overtaken
            try:
                await cache.get(urls[0])
            except CacheError as error:
                print(error)
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                assert not (await asyncio.wait(others, timeout=20))[1]

        asyncio.run(main())
    """
    assert "has been closed" in run_python(PRELUDE + code, directory, origin.add("/a", b"a"))


def test_a_generator_that_owns_a_cache_may_be_collected_on_the_loop(origin, directory):
    code = """
        def samples():
            with SyncCache(directory) as cache:
                yield cache.get(urls[0])

        cycle = [samples()]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        wait, waited_on_the_loop = loop_thread.Call.wait, []

        def noted(*given):
            waited_on_the_loop.append(loop_thread.is_current())
            wait(*given)

        loop_thread.Call.wait = noted
        loop_thread.loop().call_soon_threadsafe(gc.collect)
        until(lambda: not fork._resources)
        print(waited_on_the_loop)
    """
    assert run_python(PRELUDE + code, directory, origin.add("/a", b"a")) == "[False]\n"
    assert not shm_files(directory)


def test_such_a_generator_may_be_collected_while_the_loop_waits_for_a_pool(origin, directory):
    code = """
        def samples():
            with SyncCache(directory) as cache:
                cache.get(urls[0])
                yield cache._handle._engines[loop_thread.loop()]

        cycle = [samples()]
        cycle.append(cycle)
        its = next(cycle[0])
        del cycle

        def hold_up_the_loop():
            loop_thread.loop().call_soon_threadsafe(its.services.threads.submit, int)
            until(its.services.threads._shutdown_lock.locked)

        collect_inside_a_pool(hold_up_the_loop)
        print(until(its.has_ended), len(fork._resources))
    """
    assert run_python(PRELUDE + code, directory, origin.add("/a", b"a")) == "True 0\n"
    assert not shm_files(directory)
