"""Requests on an idle connection: plain replies by callbacks, and all others handed on."""

import asyncio
import contextlib
import gzip
import itertools
import math
import random
import socket
import threading
import time

import pytest

from aiocache import Cache, FetchError, HttpOptions, NotFoundError
from aiocache._core.download import general
from aiocache.fetchers.http import plain
from tests.origin import Reply, content
from tests.support import KB, MB, run_python, until

DATA = content(100 * KB)


@pytest.fixture
def handed_on(monkeypatch):
    """For each download that took the general path, whether its request had been sent."""
    seen, whole = [], general.Download.whole

    def noting(download, first):
        seen.append(first is not None)
        return whole(download, first)

    monkeypatch.setattr(general.Download, "whole", noting)
    monkeypatch.setattr(plain, "_SLOW", math.inf)  # A busy machine must not look like a slow host.
    return seen


@pytest.fixture
def connected(origin, open_cache, handed_on):
    def connect(**options):
        cache = open_cache(**options)
        cache.get(origin.add("/first", b""))
        origin.log.clear()
        handed_on.clear()
        return cache

    return connect


@pytest.mark.parametrize("policy", ["lru", "epoch"])
@pytest.mark.parametrize("size", [0, 1, 100 * KB, plain.LARGEST])
def test_a_plain_reply_takes_no_task(origin, connected, handed_on, open_cache, size, policy):
    cache, objects = connected(policy=policy), origin.add_many(5, size)
    got = [cache.get(url) for url in objects]
    assert got == list(objects.values())
    assert {type(each) for each in got} == {bytes}
    assert (handed_on, origin.connections, cache.stats().downloads) == ([], 1, 6)
    cache.close()
    assert open_cache(offline=True).get_many(objects) == got


def test_its_version_is_kept_as_the_general_path_keeps_it(origin, connected, open_cache):
    cache, reply = connected(), Reply(modified="Tue, 15 Nov 1994 12:45:26 GMT")
    urls = [origin.add("/plain", DATA, reply), origin.add("/general", DATA, reply)]
    cache.get(urls[0])
    open_cache().get(urls[1])
    tiers, keys = cache._handle.attach(), cache._handle.keys
    first, second = (tiers.summary(keys.of_url(url)).meta for url in urls)
    assert first.replace(b"/plain", b"/general") == second
    assert open_cache(revalidate_after=0).get(urls[0]) == DATA
    assert origin.log[-1].status == 304


@pytest.mark.parametrize(
    ("data", "reply"),
    [
        (DATA, Reply(framing="chunked")),
        (DATA, Reply(body=gzip.compress(DATA), headers={"Content-Encoding": "gzip"})),
        (DATA, Reply(203, body=DATA)),
        (DATA, Reply(headers={"ETag": '"caf\xe9"'}, etag=False)),
        (DATA, Reply(headers={"X-Long": "a" * 20_000})),
        (DATA, Reply(pace=(10 * KB, 0.05))),
        (content(plain.LARGEST + 1), Reply()),
        (content(9 * MB), Reply()),
    ],
    ids=["chunked", "encoded", "203", "odd tag", "long head", "slow", "larger", "blob"],
)
def test_any_other_is_handed_on_without_asking_again(origin, connected, handed_on, data, reply):
    cache = connected(http=HttpOptions(stall_timeout=0.8))
    assert cache.get(origin.add("/a", data, reply)) == data
    assert (len(origin.log), handed_on) == (1, [True])
    assert cache.get(origin.add("/b", b"b")) == b"b"
    assert (origin.connections, cache.stats().requests) == (1, 3)


def test_a_cut_body_is_continued_from_where_it_broke(origin, connected, handed_on):
    assert connected().get(origin.add("/a", DATA, Reply(cut=60_000))) == DATA
    assert [seen.headers.get("range") for seen in origin.log] == [None, "bytes=60000-"]
    assert handed_on == [True]


def test_refusals_and_redirects_count_as_the_first_attempt(origin, connected, quick_retries):
    cache = connected(http=HttpOptions(retries=1, max_bytes=200 * KB))
    with pytest.raises(NotFoundError) as caught:
        cache.get(origin.base + "/missing")
    assert (caught.value.attempts, len(origin.log)) == (1, 1)
    with pytest.raises(FetchError) as caught:
        cache.get(origin.add("/failing", b"", Reply(500), Reply(500)))
    assert (caught.value.attempts, len(origin.log)) == (2, 4)  # One asks whether the host is down.
    moved = origin.add("/old", b"", Reply(302, {"Location": origin.add("/new", DATA)}))
    assert (cache.get(moved), len(origin.log)) == (DATA, 6)
    with pytest.raises(FetchError, match="larger than the limit"):
        cache.get(origin.add("/large", content(201 * KB)))


def test_a_connection_that_closes_as_it_is_used_costs_no_attempt(origin, connected):
    cache = connected(http=HttpOptions(retries=0))
    assert cache.get(origin.add("/a", DATA, Reply(reset=True))) == DATA
    assert (cache.stats().retries, cache.stats().requests) == (0, 2)


@pytest.mark.parametrize("reply", [Reply(wait=threading.Event()), Reply(pause_at=KB)])
def test_a_stall_is_noticed(origin, connected, reply):
    cache = connected(http=HttpOptions(retries=0, stall_timeout=1.5))
    with pytest.raises(FetchError, match="Nothing came"):
        cache.get(origin.add("/a", DATA, reply))


async def test_a_cancelled_one_gives_everything_back(origin, directory):
    async with Cache(directory) as cache:
        await cache.get(origin.add("/first", b""))
        url, engine = origin.add("/a", DATA, Reply(pause_at=KB)), cache._handle.engine()
        task = asyncio.create_task(cache.get(url))
        await asyncio.to_thread(origin.wait_for, lambda: origin.log[-1].sent == KB)
        [download] = engine.scheduler.started
        assert download.request is not None
        task.cancel()
        await asyncio.wait([task])
        assert (engine.services.limits.active, engine.claims._held) == (0, 0)
        assert await cache.get(url) == DATA


@contextlib.contextmanager
def scripted(answer):
    """A server that sends the pieces that `answer(path)` gives, each in a packet of its own."""

    def serve(link):
        with link, contextlib.suppress(OSError):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while request := link.recv(1 << 16):
                for piece in answer(request.split()[1].decode()):
                    link.sendall(piece)
                    time.sleep(0.001)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve, args=[server.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}"
        server.shutdown(socket.SHUT_RDWR)


def test_replies_in_any_form_and_any_pieces(open_cache):
    def body_of(path):
        return content(random.Random(path).randrange(3000), path)

    def answer(path):
        chance, body = random.Random(path), body_of(path)
        name = chance.choice([b"Content-Length: ", b"content-length:", b"CONTENT-LENGTH:  "])
        head = b"HTTP/1.1 200 OK\r\n%b%d\r\n\r\n" % (name, len(body))
        hints = b"HTTP/1.1 103 Early Hints\r\nContent-Type: text/html\r\n\r\n"
        head = chance.choice([head, head, head, hints + head, head.replace(b"\r\n", b"\n")])
        reply = head + body
        cuts = sorted(chance.randrange(min(len(reply), limit)) for limit in (60, 200, 5000))
        cuts = [0, *chance.sample(cuts, chance.randrange(4)), len(reply)]
        cuts.sort()
        return [reply[start:stop] for start, stop in itertools.pairwise(cuts)]

    cache = open_cache(http=HttpOptions(retries=0))
    with scripted(answer) as base:
        for number in range(150):
            assert cache.get(f"{base}/{number}") == body_of(f"/{number}")
    assert cache.stats().requests == 150


def test_bytes_beyond_a_reply_never_become_the_next(open_cache):
    def answer(path):
        reply = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b"
        return [reply % (len(path), path.encode()) + reply % (5, b"wrong") * (path == "/twice")]

    cache = open_cache(http=HttpOptions(retries=0))
    with scripted(answer) as base:
        for path in ("/first", "/twice", "/next"):
            assert cache.get(base + path) == path.encode()
        cache.clear()
        cache.close()
        cache = open_cache(http=HttpOptions(retries=0))
        assert cache.get(base + "/twice") + cache.get(base + "/next") == b"/twice/next"


def test_a_request_longer_than_the_socket_takes_at_once(origin, connected):
    cache = connected()
    [engine] = cache._handle._engines.values()
    [idle] = engine.services._sources["http"].client.pool._idle
    idle.link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    assert cache.get(origin.add("/" + "a" * 60_000, DATA)) == DATA


def test_an_idle_connection_that_the_server_closes_is_let_go(origin, connected):
    [engine] = connected()._handle._engines.values()
    origin.close()
    until(lambda: not engine.services._sources["http"].client.pool._idle)


def test_aiohttp_is_imported_for_the_first_redirect(origin, directory):
    code = """
        import sys, aiocache
        with aiocache.SyncCache(sys.argv[1]) as cache:
            for url in sys.argv[2:]:
                print(cache.get(url).decode(), "aiohttp" in sys.modules)
    """
    moved = origin.add("/old", b"", Reply(302, {"Location": origin.add("/new", b"new")}))
    assert run_python(code, directory, origin.add("/a", b"a"), moved) == "a False\nnew True\n"
