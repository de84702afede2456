"""One worker's pass over one epoch: the shuffle buffer, `on_error`, and the state to resume from.

Between any two samples the state is whole: the cursor is past all that has been read, and what has
been read but not given out is in the buffer, with its place in `places`. What has failed stays
where it is until `on_error` has let it go, so a state that is saved after an error loses nothing.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_64_intdigest

from aiocache._core import seam
from aiocache._core.runners import drive
from aiocache._formats.tar_samples import scattered
from aiocache._process.tasks import each_of
from aiocache.datasets._on_error import Skipping
from aiocache.datasets._shards.assignment import Leg, Plan
from aiocache.datasets._shards.indexer import Indexer, miscounted, outdated
from aiocache.datasets._shards.manifest import Listed
from aiocache.datasets._shards.samples import SampleStream, ShardPrefetcher
from aiocache.datasets._shards.shard import Shard
from aiocache.datasets._shards.sources import Ranges
from aiocache.errors import CorruptDataError
from aiocache.fetchers.urls import redact

#: A shard's number, and where a sample starts and stops in it.
Place = tuple[int, int, int]

_RANGES_AT_ONCE = 256


@dataclass
class Cursor:
    """The next sample to read is number `sample` of its leg's shard."""

    leg: int = 0
    sample: int = 0
    #: Where that sample starts, or -1 if that is not known yet.
    offset: int = -1
    #: The size of the shard in which that offset was found, if it is known.
    size: int | None = None
    #: Samples still to read, or -1 for all that there are.
    left: int = -1
    #: Compressed shards among those read, which range requests cannot serve.
    compressed: list[int] = field(default_factory=list)


class ShardFailed(Exception):
    """The rest of a shard cannot be read. The cursor is still in it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Feed:
    def __init__(
        self,
        indexer: Indexer,
        shards: Sequence[Listed],
        views: bool,
        plan: Plan,
        cursor: Cursor,
        streams: int,
    ) -> None:
        self._indexer = indexer
        self._operations = seam.operations(indexer.cache)
        self._shards = shards
        self._views = views
        self._plan = plan
        self._cursor = cursor
        self._ahead = ShardPrefetcher(self._operations, streams)

    def samples(self) -> Generator[tuple[Any, Place], None, None]:
        """Each sample, or an error in its place. The cursor is always past what was last given."""
        cursor = self._cursor
        while cursor.left and (leg := self._plan.leg(cursor.leg)) is not None:
            try:
                with contextlib.closing(self._shard(self._shards[leg.shard])) as shard:
                    yield from self._leg(leg, shard)
            except Exception as error:
                raise ShardFailed(error) from None

    def skip_shard(self) -> None:
        cursor = self._cursor
        if cursor.left > 0 and (leg := self._plan.leg(cursor.leg)) is not None:
            cursor.left -= min(cursor.left, max(0, leg.stop - cursor.sample))
        self._next_leg()

    def _shard(self, listed: Listed) -> Shard:
        return Shard(self._operations, self._operations.target(listed.url))

    def _next_leg(self) -> None:
        cursor = self._cursor
        leg = self._plan.leg(cursor.leg + 1)
        cursor.leg, cursor.sample, cursor.offset = cursor.leg + 1, leg.first if leg else 0, -1

    def _leg(self, leg: Leg, shard: Shard) -> Iterator[tuple[Any, Place]]:
        number, _, stop = leg
        cursor, plan, listed = self._cursor, self._plan, self._shards[number]
        count = listed.samples if plan.quota is not None else None
        start, skip = self._entry(listed, shard)
        stream = SampleStream(shard, self._indexer.naming, self._views, start)
        position = cursor.sample - skip
        for sample, end in self._each(number, shard, stream):
            head, start, position = start, end, position + 1
            if count is not None and (position == count) != stream.has_ended:
                raise miscounted(listed, position if stream.has_ended else f"more than {count}")
            if position <= cursor.sample:
                continue
            cursor.sample, cursor.offset, cursor.size = position, start, shard.size
            if stream.has_ended or position == stop:
                self._next_leg()  # Now, so that a run resumed from here never opens this shard.
            if (position - 1) % plan.sharers == plan.turn:
                cursor.left -= cursor.left > 0
                yield sample, (number, head, start)
            if stream.has_ended:
                return
            if not cursor.left or position == stop:
                drive(shard.stored.finish())
                return
        if count is not None:
            raise miscounted(listed, position)
        self._next_leg()

    def _entry(self, listed: Listed, shard: Shard) -> tuple[int, int]:
        """Where to start reading the leg's shard, and how many samples to pass over from there."""
        cursor, indexer = self._cursor, self._indexer
        if cursor.offset >= 0:
            if _differs(shard, cursor.size):
                raise CorruptDataError(
                    f"{shard.shown} has changed since the state was saved. Start at the next epoch."
                )
            return cursor.offset, 0
        layout = indexer.at_hand(listed) or indexer.made_before(listed)
        if layout is None and cursor.sample and listed.published:
            layout = indexer.run(lambda: indexer.layout(listed))[1]
        if layout is None:
            return 0, cursor.sample
        if layout.is_scattered:
            raise scattered(shard.shown)
        if not cursor.sample:
            return 0, 0
        if _differs(shard, layout.size):
            raise outdated(listed)
        return layout.head(cursor.sample), 0

    def _each(self, number: int, shard: Shard, stream: SampleStream) -> Iterator[Any]:
        cursor = self._cursor
        batches = drive(stream.next())
        if shard.compression is not None and number not in cursor.compressed:
            cursor.compressed.append(number)
        coming = self._plan.after(cursor.leg, cursor.sample, cursor.left)
        drive(self._ahead.opened(shard, (self._shards[each].url for each in coming)))
        while batches is not None:
            for batch in batches:
                yield from zip(batch.samples, batch.ends, strict=True)
            batches = drive(stream.next())

    def again(self, places: Sequence[Place]) -> list[Any]:
        """These samples, or errors in their places. Of a plain shard nothing else is fetched."""
        by_shard = collections.defaultdict(list)
        for place in sorted(set(places)):
            by_shard[place[0]].append(place)
        found: dict[Place, Any] = {}
        for number, some in by_shard.items():
            listed = self._shards[number]
            try:
                with contextlib.closing(self._reopened(number, some)) as shard:
                    for place in some:
                        found[place] = self._one(listed, shard, *place[1:])
            except Exception as error:
                found = {**dict.fromkeys(some, error), **found}
        # Padding may put one sample in the buffer twice, and a transform may change it.
        return [dict(each) if type(each := found[place]) is dict else each for place in places]

    def _reopened(self, number: int, places: list[Place]) -> Shard:
        listed, indexer = self._shards[number], self._indexer
        target = self._operations.target(listed.url)
        if (
            not target.key
            or number in self._cursor.compressed
            or indexer.cache.contains(target.url)
        ):
            return self._shard(listed)

        async def fetch(place: Place) -> tuple[int, bytes]:
            return place[1], await indexer.operations.get(listed.url, place[1], place[2], None)

        held = dict(indexer.run(lambda: each_of(fetch, places, _RANGES_AT_ONCE)))
        return Shard(self._operations, target, Ranges(self._operations, listed.url, held))

    def _one(self, listed: Listed, shard: Shard, start: int, stop: int) -> Any:
        stream = SampleStream(shard, self._indexer.naming, self._views, start, stop)
        found: list[Any] = []
        while (batches := drive(stream.next())) is not None:
            found += (sample for batch in batches for sample in batch.samples)
        if len(found) != 1:
            raise outdated(listed)
        return found[0]

    def close(self) -> None:
        self._ahead.close()


def _differs(shard: Shard, size: int | None) -> bool:
    """In another version of a shard, an offset may well lead to the middle of a sample."""
    drive(shard.open())
    if None in (size, shard.size) or size == shard.size:
        return False
    drive(shard.reject())  # It may be the cached copy that is out of date.
    return True


@dataclass
class Progress:
    cursor: Cursor
    places: list[Place] = field(default_factory=list)
    #: Samples taken out of the buffer, and those of them that were given out.
    drawn: int = 0
    given: int = 0
    stopped: bool = False

    def save(self) -> dict[str, Any]:
        """Only numbers, and nothing that the pass will go on to change."""
        places: list[int] = []
        for place in self.places:
            places += place
        cursor = {**vars(self.cursor), "compressed": list(self.cursor.compressed)}
        return {**vars(self), "cursor": cursor, "places": places}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Progress:
        numbers, cursor = iter(saved["places"]), Cursor(**saved["cursor"])
        places = list(zip(numbers, numbers, numbers, strict=True))
        cursor = dataclasses.replace(cursor, compressed=list(cursor.compressed))
        return cls(cursor, places, saved["drawn"], saved["given"], saved["stopped"])


@dataclass
class Pass:
    feed: Feed
    progress: Progress
    #: How many samples it must give, if that is known.
    quota: int | None
    buffer_size: int
    seed: int
    transform: Callable[[Any], Any] | None
    skipping: Skipping

    def run(self) -> Generator[Any, None, None]:
        progress = self.progress
        with contextlib.closing(self.feed):
            buffer = [] if progress.stopped else self.feed.again(progress.places)
            while not progress.stopped:
                try:
                    with contextlib.closing(self.feed.samples()) as samples:
                        yield from self._mix(buffer, samples)
                except ShardFailed as failed:
                    error = failed.error
                else:
                    if self.quota is None or progress.given >= self.quota:
                        return
                    progress.cursor.left = self.quota - progress.given
                    continue
                self._skip(error, is_shard=True)
                self.feed.skip_shard()

    def _mix(self, buffer: list[Any], samples: Iterator[tuple[Any, Place]]) -> Iterator[Any]:
        progress, size, seed, transform = self.progress, self.buffer_size, self.seed, self.transform
        places = progress.places
        while not progress.stopped:
            if len(buffer) < size:
                for sample, place in samples:
                    buffer.append(sample)
                    places.append(place)
                    if len(buffer) >= size:
                        break
            if not buffer:
                return
            at = xxh3_64_intdigest(b"%d" % progress.drawn, seed) % len(buffer) if size > 1 else 0
            sample = buffer[at]
            try:
                if isinstance(sample, Exception):
                    raise sample
                item, is_good = sample if transform is None else transform(sample), True
            except Exception as error:
                self._skip(_explained(error, sample), is_shard=False)
                is_good = False
            buffer[at], places[at] = buffer[-1], places[-1]
            del buffer[-1], places[-1]
            progress.drawn += 1
            if is_good:
                progress.given += 1
                yield item

    def _skip(self, error: Exception, *, is_shard: bool) -> None:
        progress = self.progress
        progress.stopped = not self.skipping.goes_on(error, progress.given, is_shard=is_shard)


def _explained(error: Exception, sample: Any) -> Exception:
    if error is not sample and "__key__" in sample and "__url__" in sample:
        error.add_note(f"In the sample {sample['__key__']!r} of {redact(str(sample['__url__']))}.")
        if isinstance(error, KeyError):
            error.add_note(
                "If a member is missing, the shard may have it elsewhere: write it with"
                " `tar --sort=name`, or read it with IndexedShardDataset."
            )
    return error
