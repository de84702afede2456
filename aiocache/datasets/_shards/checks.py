"""What a stream makes sure of before it gives out a shard's samples: that a compressed shard's
checksum holds, that no sample's members lie apart, and that the shard fits its manifest.

That takes a pass over the shard. Its *verdict* is kept in the cache under the shard's version, so a
machine makes that pass once. A `Watch` checks a plain shard that is still downloading as the stream
goes. Without an index it cannot know that a sample is whole, so it first waits for the verdict.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import json
import secrets
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest as xxh3

from aiocache._core.client import Client, Target, keys
from aiocache._formats.tar import Members
from aiocache._formats.tar_keys import Apart, KeyLog
from aiocache._formats.tar_samples import NamingRules, SampleRun
from aiocache._process import fork
from aiocache.datasets._shards.index import SampleTable
from aiocache.datasets._shards.indexer import Indexer, list_members, miscounted, outdated
from aiocache.datasets._shards.manifest import ShardInfo
from aiocache.datasets._shards.shard import SKIM_IF_UNREAD, MemberScanner, Shard
from aiocache.datasets._shards.sources import SecondTry, known_stamp, name_of
from aiocache.errors import CacheError, FormatError, NotFoundError
from aiocache.stores.log.records import Entry
from aiocache.stores.since import ANY_TIME


class Verdict(NamedTuple):
    """On a sound tar, or on one that was read as far as members that lie `apart`."""

    #: By the naming that it was made with, if that is the stream's.
    samples: int | None
    apart: Apart | None = None
    #: Whether it is the shard that its manifest's index was made from.
    fits: bool = True


class _Rules(NamedTuple):
    naming: NamingRules
    #: Stands for `naming` in a verdict's key.
    tag: str


@functools.lru_cache(16)
def _tag_of(naming: NamingRules) -> str:
    """Only within a process can one tell that two passes have the same functions."""
    return secrets.token_hex(16)


class Checker:
    """For one stream. Unless it `waits`, members that lie apart in a downloading shard are found
    only when they come. `tag` stands for the naming's functions in other processes too."""

    def __init__(
        self, client: Client, indexer: Indexer, waits: bool, tag: str | None = None
    ) -> None:
        self.waits = waits
        self.naming = naming = indexer.naming
        self._client, self._indexer = client, indexer
        # `select` cannot part members that lie together, so the shard's own verdict may do.
        plain = NamingRules(naming.last_dot)
        self._rules = [] if naming.rename else [_Rules(plain, str(int(naming.last_dot)))]
        if naming.has_functions:
            with contextlib.suppress(TypeError):  # They need not be hashable.
                tag = tag or _tag_of(naming)
            self._rules.append(_Rules(naming, tag or indexer.tag))
        self._ahead: set[asyncio.Task[Any]] = set()
        self._generation, self._is_closed = fork.generation(), False

    async def check(
        self,
        listed: ShardInfo,
        shard: Shard,
        meanwhile: Callable[[], Awaitable[None]] | None = None,
    ) -> Watch | None:
        """Open `shard`, and raise if it must not be read. A plain one that is damaged is left for
        the stream to report in its place. `meanwhile` is called once it is open."""
        second = await SecondTry.of(self._client, shard.target)
        await shard.open()
        if meanwhile is not None:
            await meanwhile()
        while True:
            verdict, damage = None, None
            try:
                verdict = await self._verdict(listed, shard)
            except FormatError as error:
                damage = error
            misfit = verdict and _misfit(listed, shard, verdict)
            if not ((damage or misfit) and await second.is_worth_it()):
                break
            await shard.reopen()
        if damage is not None and shard.compression is not None:
            shard.is_bad = True
            raise damage
        if verdict is None:
            return await self.watch(listed, shard, is_damaged=damage is not None)
        if verdict.apart is not None:
            raise verdict.apart.error(shard.shown)
        if misfit:
            raise misfit
        return None

    async def watch(self, listed: ShardInfo, shard: Shard, *, is_damaged: bool = False) -> Watch:
        table = None
        with contextlib.suppress(NotFoundError):  # Nothing else in a stream needs the index file.
            table = await self.table(listed, shard)
        if table is not None and table.is_scattered:
            raise Apart().error(shard.shown)
        listed = listed._replace(size=None) if is_damaged else listed
        return Watch(self, listed, shard, table)

    async def table(self, listed: ShardInfo, shard: Shard) -> SampleTable | None:
        """The manifest's, or else one that this machine has made of this very version."""
        client, indexer = self._client, self._indexer
        if not listed.published:
            stamp = shard.stored.stamp
            return await client.blocking(indexer.table_of_version, listed, shard.target, stamp)
        table = await client.blocking(indexer.cached_table, listed)
        return table or (await client.on_loop(lambda _: indexer.table(listed)))[1]

    async def _verdict(self, listed: ShardInfo, shard: Shard) -> Verdict | None:
        """None for a plain shard that is still downloading."""
        blocking, verdict = shard.client.blocking, None
        for rules in self._rules:
            known = functools.partial(self._known, listed, shard.target, rules)
            verdict = await blocking(known, shard.stored.stamp)
            if verdict is None and shard.compression is not None:
                claim = keys.of_value(f"\0tar check {name_of(shard.target)}")
                async with shard.client.claim(claim):
                    verdict = await blocking(known, shard.stored.stamp)
                    verdict = verdict or await self._scan(listed, shard, rules)
            elif verdict is None and await blocking(shard.stored.is_complete):
                verdict = await self._scan(listed, shard, rules)
            if verdict is None or verdict.apart is None:
                is_ours = rules.naming == self.naming
                return verdict if is_ours or verdict is None else verdict._replace(samples=None)
        return verdict

    def _known(
        self, listed: ShardInfo, target: Target, rules: _Rules, stamp: str | None
    ) -> Verdict | None:
        if stamp is None:
            return None
        found = self._client.tiers.peek(_key(listed, target, rules, stamp), ANY_TIME)
        if isinstance(found, Entry):
            samples, apart, fits = json.loads(found.data)
            return Verdict(samples, apart and Apart(*apart), fits)
        if (table := self._indexer.table_of_version(listed, target, stamp)) is None:
            return None
        return Verdict(table.count, Apart() if table.is_scattered else None)

    async def _scan(self, listed: ShardInfo, shard: Shard, rules: _Rules) -> Verdict:
        log = KeyLog(rules.naming)
        try:
            fits = await _pass_over(listed, shard, log)
            verdict = Verdict(log.samples, await shard.client.blocking(log.apart, True), fits)
        except FormatError:
            if shard.compression is not None or not (apart := log.apart(True)):
                raise
            verdict = Verdict(None, apart)
        shard.source = await shard.decompressed()
        await shard.client.blocking(self._keep, listed, shard, rules, verdict)
        return verdict

    def _keep(self, listed: ShardInfo, shard: Shard, rules: _Rules, verdict: Verdict) -> None:
        # A copy that does not fit may have been damaged on its way, and the next one be right.
        if verdict.fits and (stamp := shard.stored.stamp) is not None:
            tiers, key = self._client.tiers, _key(listed, shard.target, rules, stamp)
            tiers.store(tiers.entry(key, json.dumps(verdict).encode()), tiers.version(key))

    async def wait_for_verdict(self, listed: ShardInfo, shard: Shard) -> None:
        """Raise if members of a plain shard that is still downloading lie apart. Damage is left for
        the stream to report in its place."""
        try:
            verdict = await self._scan(listed, shard, self._rules[-1])
        except FormatError:
            return
        if verdict.apart is not None:
            raise verdict.apart.error(shard.shown)

    async def passed(self, listed: ShardInfo, shard: Shard, samples: int) -> None:
        """A `Watch` has seen all of it."""
        if not self.naming.has_functions:
            await self._client.blocking(self._keep, listed, shard, self._rules[0], Verdict(samples))

    async def check_ahead(self, listed: ShardInfo) -> None:
        """Reach the verdict on a compressed shard in the background. Its read reports any fault."""

        def is_known() -> bool:
            target = self._client.target(listed.url)
            stamp = known_stamp(self._client.tiers, target)
            return self._known(listed, target, self._rules[0], stamp) is not None

        async def check(client: Client) -> None:
            task = asyncio.current_task()
            assert task is not None
            self._ahead.add(task)
            task.add_done_callback(self._ahead.discard)
            shard = Shard(client, client.target(listed.url))
            with contextlib.suppress(Exception), contextlib.closing(shard):
                if not self._is_closed:
                    await shard.open()
                    if shard.compression is not None:
                        await self._verdict(listed, shard)

        with contextlib.suppress(CacheError):
            if not await self._client.blocking(is_known):
                self._client.ahead(check)

    def close(self) -> None:
        self._is_closed = True
        for task in list(self._ahead) if self._generation == fork.generation() else ():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(task.cancel)


async def _pass_over(listed: ShardInfo, shard: Shard, log: KeyLog) -> bool:
    """To the checked end of the shard. Returns whether it fits its manifest's index."""
    if listed.published:
        listing = await list_members(shard, portable=True, log=log)
        return hashlib.sha256(listing).hexdigest() == listed.digest
    scanner = MemberScanner(shard, shard.source, skim_from=SKIM_IF_UNREAD)
    while found := await scanner.next():
        if (members := found[0]).names:
            await shard.client.blocking(log.add, members.names, members.heads)
            shard.source.may_reach(members.starts[-1] + members.sizes[-1])  # It refuses a bomb.
    return True


def _key(listed: ShardInfo, target: Target, rules: _Rules, stamp: str) -> bytes:
    digest = listed.digest if listed.published else ""
    return keys.of_value(f"\0tar verdict 1 {rules.tag} {digest} {name_of(target)} {stamp}")


def _misfit(listed: ShardInfo, shard: Shard, verdict: Verdict) -> Exception | None:
    if not verdict.fits or len({listed.size, shard.size} - {None}) > 1:
        return outdated(listed)
    if not verdict.apart and len({listed.samples, verdict.samples} - {None}) > 1:
        return miscounted(listed, verdict.samples)
    return None


class Watch:
    """Checks a shard as a stream reads it. With a `table`, no sample passes that is not the one
    which was indexed. Without, the first sample may wait for the whole shard's check."""

    def __init__(
        self, checker: Checker, listed: ShardInfo, shard: Shard, table: SampleTable | None
    ) -> None:
        self._checker, self._listed, self._shard, self._table = checker, listed, shard, table
        self.begin(0, None)

    def begin(self, start: int, stop: int | None) -> None:
        self._log = KeyLog(self._checker.naming)
        self._is_whole = not start and stop is None
        self._must_wait = self._checker.waits and self._table is None and stop is None
        self._number = 0 if self._table is None else self._table.number_from(start)

    async def see(self, members: Members) -> None:
        """Before any of these members is given."""
        await self._shard.client.blocking(self._log_members, members)
        if self._must_wait:
            self._must_wait = False
            await self._checker.wait_for_verdict(self._listed, self._shard)

    def _log_members(self, members: Members) -> None:
        """Only a tar's size is compared, so that an error page is reported as what it is."""
        if misfit := _misfit(self._listed, self._shard, Verdict(None)):
            raise misfit
        self._log.add(members.names, members.heads)
        if apart := self._log.apart(False):
            raise apart.error(self._shard.shown)

    def verified(self, runs: Iterator[SampleRun]) -> Iterator[SampleRun]:
        return runs if self._table is None else map(self._verify, runs)

    def _verify(self, run: SampleRun) -> SampleRun:
        assert self._table is not None
        table, first = self._table, self._number
        self._number += len(run.samples)
        if self._number > table.count:
            raise outdated(self._listed)
        for number, sample in enumerate(run.samples, first):
            if type(sample) is dict and not _is_indexed_as(sample, table, number):
                raise outdated(self._listed)
        return run

    async def end(self, last: SampleRun) -> None:
        """Before the `last` sample is given."""
        listed, shard, log = self._listed, self._shard, self._log
        if apart := await shard.client.blocking(log.apart, True):
            raise apart.error(shard.shown)
        if self._table is not None:
            await shard.client.blocking(self._verify, last)
        if self._is_whole:
            is_short = self._table is not None and self._number != self._table.count
            if misfit := _misfit(listed, shard, Verdict(log.samples, fits=not is_short)):
                raise misfit
            if self._table is not None or not listed.published:
                await self._checker.passed(listed, shard, log.samples)


def _is_indexed_as(sample: dict[str, Any], table: SampleTable, number: int) -> bool:
    key, members = table.sample(number)
    count = 2
    for _, _, checksum, kind in members:
        data = sample.get(table.extensions[kind])
        if data is None or not (table.unread_version or xxh3(data) == checksum):
            return False
        count += 1
    return sample["__key__"] == key and len(sample) == count
