"""One life of a worker: its handles, its threads or tasks, and the checks that they share."""

import asyncio
import collections
import contextlib
import fcntl
import gc
import logging
import os
import random
import signal
import socket
import sys
import threading
import traceback
import warnings

from aiocache import CacheWarning, CorruptDataError, HttpOptions, transfer
from aiocache._core.download.plain import PlainDownloads
from aiocache._core.operations import MENDS
from aiocache.fetchers.http import retry
from aiocache.video import SharedGopStore
from aiocache.video._attachment import StoreFull
from tests.chaos import queueing, steps, world
from tests.chaos.board import LANES
from tests.chaos.handles import Awaited, Blocking
from tests.support import KB, MB

MEMORY = 256 * KB
GOP_CAPACITY = 24
COUNTS = ["failed look-ups", "changed under a reader", "warnings", "gop store full"]
COUNTS += ["copies left unchecked", "lines about outages", "hosts that never answered"]
COUNTS += ["damaged faster than mended", *queueing.COUNTS]
PLAIN_PATH = {"received": "plain bodies", "not_modified": "plain 304s", "handed_on": "handed on"}
COUNTS += PLAIN_PATH.values()


class Worker:
    def __init__(self, stage, number, life):
        self.stage, self.number, self.life = stage, number, life
        self.chance = random.Random(f"worker {stage.seed} {life}")
        self.blocking = self.chance.random() < 0.6
        self._policy = self.chance.choice(("lru", "lru", "epoch"))
        self._tiers_off = self.chance.choices(
            ([], ["memory"], ["shared"], ["disk"]), (44, 4, 1, 1)
        )[0]
        self._token = stage.board.token - self.chance.choice((0, 0, 2))
        #: A hook keeps downloads off the plain path, so most workers have a token that lasts.
        self._has_hook = self.chance.random() < 0.25
        self._guard = threading.Lock()
        self._handles, self._gops, self._queue = {}, None, None
        #: Warnings that a copy could not be checked, and the hosts that have answered.
        self.unchecked, self.answered = 0, set()

    def run(self):
        self.confine()
        lanes = [Lane(self, n) for n in range(self.chance.choice((1, 1, 2, LANES)))]
        self.stage.board.begin(lanes[0].row)
        self.handle()
        if not self.blocking:
            return asyncio.run(self._together(lanes))
        threads = [threading.Thread(target=asyncio.run, args=(lane.run(),)) for lane in lanes]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return asyncio.run(self._together([]))

    def come_and_go(self):
        self.stage.board.begin(self.number * LANES)
        self.confine()
        self.handle(), self.gops(), self.queue()
        asyncio.run(self._together([]))

    async def _together(self, lanes):
        await asyncio.gather(*(lane.run() for lane in lanes))
        self.stage.board.begin(self.number * LANES)
        for handle in self._handles.values():
            await handle.close()
        if self._gops is not None:
            self._gops.close()
        transfer.close()

    def confine(self):
        """No name reaches a real resolver, and the only proxy is the campaign's own server."""
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        os.environ.update(HTTP_PROXY=self.stage.addresses.home, NO_PROXY="127.0.0.1,named.test")
        socket.getaddrinfo = self._resolve
        backoff = retry.backoff
        retry.backoff = lambda failures: backoff(failures) / 50  # Or most kills would hit a sleep.
        warnings.simplefilter("always", CacheWarning)
        warnings.showwarning = self._warned
        logging.getLogger("aiocache").addFilter(self._logged)
        signal.signal(signal.SIGUSR2, _show_tasks)
        for method, name in PLAIN_PATH.items():
            setattr(PlainDownloads, method, self._counted(getattr(PlainDownloads, method), name))

    def _counted(self, function, name):
        def counted(*args):
            self.stage.board.count(self.number * LANES, name)
            return function(*args)

        return counted

    def _resolve(self, host, port, *args, **options):
        if host != "127.0.0.1" and self.chance.random() < 0.2:
            self.stage.board.count(self.number * LANES, "failed look-ups")
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    def _logged(self, record):
        """Any other line goes to stderr, and is a finding."""
        if is_expected := record.module in ("outages", "health"):
            self.stage.board.count(self.number * LANES, "lines about outages")
        return not is_expected

    def _warned(self, message, *_):
        if "cannot be checked" in str(message):
            self.unchecked += 1
            return self.stage.board.count(self.number * LANES, "copies left unchecked")
        self.stage.board.count(self.number * LANES, "warnings")
        if not self.stage.setting.explains(str(message)):
            self.stage.board.report("unexpected warning", f"{message}\n{traceback.format_exc()}")
        return None

    async def _authorize(self, url, refresh):
        if refresh:
            self._token = self.stage.board.token
        return {"Authorization": f"Bearer {self._token}"}

    def handle(self, revalidate_after=None, retries=30):
        with self._guard:
            if (kind := (revalidate_after, retries)) not in self._handles:
                self._handles[kind] = self.new_handle(*kind)
            return self._handles[kind]

    def new_handle(self, revalidate_after=None, retries=30):
        return (Blocking if self.blocking else Awaited)(
            self.stage.directory,
            policy=self._policy,
            http=self.http(retries),
            revalidate_after=revalidate_after,
            **{"memory": MEMORY, **self.stage.setting.budgets} | dict.fromkeys(self._tiers_off, 0),
        )

    def http(self, retries=30):
        lasting = {} if self._has_hook else {"Authorization": f"Bearer {1 << 40}"}
        return HttpOptions(
            retries=retries,
            stall_timeout=0.5,
            max_bytes=world.HUGE.size + MB,
            per_host=self.chance.choice((None, None, None, 48)),
            headers={self.stage.addresses.home: {"X-Api-Key": "secret", **lasting}},
            auth=self._authorize if self._has_hook else None,
            verify=self.stage.addresses.authority,
        )

    def queue(self):
        with self._guard:
            self._queue = self._queue or queueing.join(self.stage.queue_directory)
            return self._queue

    def gops(self):
        name = str(self.stage.directory)
        with self._guard:
            while self._gops is None:
                with contextlib.suppress(FileExistsError):
                    try:
                        self._gops = SharedGopStore.attach(GOP_CAPACITY, name)
                    except FileNotFoundError:
                        self._gops = SharedGopStore.create(GOP_CAPACITY, name, grace_bytes=MB)
            return self._gops


class Lane:
    """A thread or task, which takes steps until the campaign closes."""

    def __init__(self, worker, number):
        self.worker, self.board = worker, worker.stage.board
        self.row = worker.number * LANES + number
        self.url = worker.stage.addresses.url
        self.chance = random.Random(f"lane {worker.stage.seed} {worker.life} {number}")
        #: One lane of a worker changes things, so that each version on the board has one writer.
        self.may_change = number == 0
        #: Views and references, each with its thing and version, to be looked at again later.
        self.views, self.refs = collections.deque(maxlen=4), collections.deque(maxlen=3)
        self.step = None

    async def run(self):
        self.cache = self.worker.handle()
        while not self.board.closing:
            self.step = steps.choose(self.chance, self.worker)
            self.board.begin(self.row)
            strikes = self.board.strikes
            try:
                await self.step(self)
            except Exception as error:
                self._judge(error, self.board.strikes - strikes)
            self.count(self.step.__name__)
            await asyncio.sleep(0)
        self.board.began[self.row] = 0

    def _judge(self, error, strikes):
        if "damaged each time" in str(error) and strikes >= MENDS - 1:
            return self.count("damaged faster than mended")
        if isinstance(error, StoreFull) and self.worker.stage.setting.explains(str(error)):
            return self.count("gop store full")
        if self.worker.stage.setting.needs_mounts and queueing.NO_ROOM.match(str(error)):
            return self.count("no room to open the queue")
        return self.report("unexpected exception", "".join(traceback.format_exception(error)))

    def count(self, name):
        self.board.count(self.row, name)

    def report(self, kind, detail):
        mode = "blocking" if self.worker.blocking else "async"
        self.board.report(kind, f"{self.step.__name__} ({mode}, life {self.worker.life}): {detail}")

    def check(self, thing, data, least=0, start=0, stop=None):
        """Count one read, and return its version. `least` was the floor before the read began."""
        self.board.reads[self.row] += 1
        newest = self.board.newest(thing)
        for version in range(newest, max(-1, least - 1000), -1):
            if thing.matches(data, version, start, stop):
                if version < least:
                    self.report("old value", f"{thing.name} gave version {version} after {least}")
                return version
        return self.report("wrong bytes", f"{thing[:3]} [{start}:{stop}] gave {len(data)} bytes")

    @contextlib.contextmanager
    def reading(self, thing):
        """Gives the oldest version allowed. A reader of parts may be told of a change."""
        try:
            yield self.board.least(thing)
        except CorruptDataError as error:
            if thing.number is None or "changed" not in str(error):
                raise
            self.count("changed under a reader")

    @contextlib.contextmanager
    def exposed(self, needed=True):
        """Keeps the saboteur from editing large files: see `Saboteur.unexposed`."""
        with contextlib.ExitStack() as stack:
            if needed:
                fcntl.flock(stack.enter_context(open(self.worker.stage.truce)), fcntl.LOCK_SH)
            yield


def _show_tasks(*_):
    for task in [each for each in gc.get_objects() if isinstance(each, asyncio.Task)]:
        waiting, places = task.get_coro(), []
        while frame := getattr(waiting, "cr_frame", None):
            places.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
            waiting = waiting.cr_await
        if places:
            print("Task", " > ".join(places), file=sys.stderr, flush=True)
