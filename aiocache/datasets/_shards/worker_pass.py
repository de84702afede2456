"""One worker's pass over one epoch: the shuffle buffer, `on_error`, and the state to resume from.

Between any two samples the state is whole: the cursor is past all that has been read, and what has
been read but not given out is in the buffer, with its offsets in `spans`. What has failed stays
where it is until `on_error` has let it go, so a state that is saved after an error loses nothing.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_64_intdigest

from aiocache._core.client import Client, drive
from aiocache._process.tasks import each_of
from aiocache.datasets._on_error import Skipping
from aiocache.datasets._shards.assignment import Assignment, ShardPart
from aiocache.datasets._shards.checks import Checker, Watch
from aiocache.datasets._shards.indexer import Indexer, miscounted
from aiocache.datasets._shards.manifest import ShardInfo
from aiocache.datasets._shards.samples import SampleStream, ShardPrefetcher
from aiocache.datasets._shards.shard import Shard
from aiocache.datasets._shards.sources import RangeBytes
from aiocache.errors import CorruptDataError, FormatError
from aiocache.fetchers.urls import redact

#: A shard's number, where a sample starts and stops in it, and the sample's `_mark`.
SampleSpan = tuple[int, int, int, int]

_RANGES_AT_ONCE = 256


@dataclass
class Cursor:
    """The next sample to read is number `sample` of its part's shard."""

    part: int = 0
    sample: int = 0
    #: Where that sample starts, or -1 if that is not known yet.
    offset: int = -1
    #: The size of the shard in which that offset was found, if it is known.
    size: int | None = None
    #: Where the sample before it starts, or -1 if that is not known, and its `_mark`.
    previous: int = -1
    mark: int = 0
    #: Samples still to read, or -1 for all that there are.
    left: int = -1
    #: Compressed shards among those read, which range requests cannot serve.
    compressed: list[int] = field(default_factory=list)


class ShardFailed(Exception):
    """The rest of a shard cannot be read. The cursor is still in it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class AssignmentReader:
    """The samples of an assignment in the order they lie in, from any point of it."""

    def __init__(
        self,
        indexer: Indexer,
        shards: Sequence[ShardInfo],
        views: bool,
        assignment: Assignment,
        cursor: Cursor,
        streams: int,
        check_first: bool,
    ) -> None:
        self._indexer = indexer
        self._client = Client.of(indexer.cache)
        self._shards = shards
        self._views = views
        self._assignment = assignment
        self._cursor = cursor
        self._checker = Checker(self._client, indexer, check_first, indexer.tag)
        self._ahead = ShardPrefetcher(self._client, self._checker, streams)
        self._failed: Shard | None = None

    def samples(self) -> Generator[tuple[Any, SampleSpan], None, None]:
        """Each sample, or an error in its place. The cursor is always past what was last given."""
        cursor = self._cursor
        while cursor.left and (part := self._assignment.part(cursor.part)) is not None:
            shard = None
            try:
                shard = self._shard(self._shards[part.shard])
                yield from self._read_part(part, shard)
            except Exception as error:
                self._failed, shard = shard, None
                raise ShardFailed(error) from None
            finally:
                if shard is not None:
                    shard.close()

    def give_up(self, *, goes_on: bool) -> None:
        """Close the shard that has failed, once `on_error` has decided."""
        if (shard := self._failed) is not None:
            self._failed = None
            drive(shard.give_up(goes_on=goes_on))

    def skip_shard(self) -> None:
        cursor = self._cursor
        if cursor.left > 0 and (part := self._assignment.part(cursor.part)) is not None:
            cursor.left -= min(cursor.left, max(0, part.stop - cursor.sample))
        self._next_part()

    def _shard(self, listed: ShardInfo) -> Shard:
        return Shard(self._client, self._client.target(listed.url))

    def _listed(self, number: int) -> ShardInfo:
        listed = self._shards[number]
        return self._indexer.for_naming(listed) if self._assignment.quota is None else listed

    def _next_part(self) -> None:
        cursor = self._cursor
        part = self._assignment.part(cursor.part + 1)
        cursor.part, cursor.sample, cursor.offset = cursor.part + 1, part.first if part else 0, -1

    def _read_part(self, part: ShardPart, shard: Shard) -> Iterator[tuple[Any, SampleSpan]]:
        number, _, stop = part
        cursor, assignment, listed = self._cursor, self._assignment, self._listed(number)
        count = listed.samples if assignment.quota is not None else None
        coming = map(self._listed, assignment.after(cursor.part, cursor.sample, cursor.left))
        watch = drive(self._ahead.start(listed, shard, coming))
        if shard.compression is not None and number not in cursor.compressed:
            cursor.compressed.append(number)
        start, skip = self._start_of(listed, shard)
        stream = SampleStream(shard, watch, self._indexer.naming, self._views, start)
        position, found = cursor.sample - skip, _samples_and_ends(stream)
        if cursor.offset >= 0 and skip:
            _expect(found, shard, (number, start, cursor.offset, cursor.mark))
            start, position = cursor.offset, cursor.sample
        for sample, end in found:
            head, start, position = start, end, position + 1
            if count is not None and (position == count) != stream.has_ended:
                raise miscounted(listed, position if stream.has_ended else f"more than {count}")
            if position <= cursor.sample:
                continue
            cursor.sample, cursor.offset, cursor.size = position, start, shard.size
            cursor.previous, cursor.mark = head, _mark(sample)
            if stream.has_ended or position == stop:
                self._next_part()  # Now, so that a run resumed from here never opens this shard.
            if (position - 1) % assignment.sharers == assignment.turn:
                cursor.left -= cursor.left > 0
                yield sample, (number, head, start, cursor.mark)
            if stream.has_ended:
                return
            if not cursor.left or position == stop:
                drive(shard.stored.finish())
                return
        if count is not None:
            raise miscounted(listed, position)
        self._next_part()

    def _start_of(self, listed: ShardInfo, shard: Shard) -> tuple[int, int]:
        """Where to start reading the part's shard, and how many samples to pass over from there."""
        cursor = self._cursor
        if cursor.offset >= 0:
            # In another version of a shard, an offset may well lead to the middle of a sample.
            if len({cursor.size, shard.size} - {None}) > 1:
                raise _changed(shard)
            return (cursor.offset, 0) if cursor.previous < 0 else (cursor.previous, 1)
        table = drive(self._checker.table(listed, shard)) if cursor.sample else None
        if table is None or cursor.sample >= table.count:
            return 0, cursor.sample
        return table.head(cursor.sample), 0

    def reread(self, spans: Sequence[SampleSpan]) -> list[Any]:
        """These samples, or errors in their places. Of a plain shard nothing else is fetched."""
        by_shard = collections.defaultdict(list)
        for span in sorted(set(spans)):
            by_shard[span[0]].append(span)
        found: dict[SampleSpan, Any] = {}
        for number, some in by_shard.items():
            listed = self._listed(number)
            try:
                ranges = self._ranges(number, some)
                shard = Shard(self._client, self._client.target(listed.url), ranges)
                with contextlib.closing(shard):
                    watch = drive(
                        (self._checker.watch if ranges else self._checker.check)(listed, shard)
                    )
                    for span in some:
                        found[span] = self._sample_at(shard, watch, span)
            except Exception as error:
                found = {**dict.fromkeys(some, error), **found}
        # Padding may put one sample in the buffer twice, and a transform may change it.
        return [dict(each) if type(each := found[span]) is dict else each for span in spans]

    def _ranges(self, number: int, spans: list[SampleSpan]) -> RangeBytes | None:
        """None if the shard is to be opened whole."""
        listed, indexer = self._shards[number], self._indexer
        target = self._client.target(listed.url)
        if (
            not target.key
            or number in self._cursor.compressed
            or self._client.tiers.summary(target.key)
        ):
            return None

        async def fetch(span: SampleSpan) -> tuple[int, bytes]:
            return span[1], await indexer.client.get(listed.url, span[1], span[2], None)

        held = dict(indexer.run(lambda: each_of(fetch, spans, _RANGES_AT_ONCE)))
        return RangeBytes(self._client, listed.url, held)

    def _sample_at(self, shard: Shard, watch: Watch | None, span: SampleSpan) -> Any:
        stream = SampleStream(shard, watch, self._indexer.naming, self._views, *span[1:3])
        found = _samples_and_ends(stream)
        sample = _expect(found, shard, span)
        if next(found, None) is not None:
            raise _changed(shard)
        return sample

    def close(self) -> None:
        self._ahead.close()


def _samples_and_ends(stream: SampleStream) -> Iterator[Any]:
    while (runs := drive(stream.next())) is not None:
        for run in runs:
            yield from zip(run.samples, run.ends, strict=True)


def _mark(sample: Any) -> int:
    """A checksum of its key, by which a resumed pass knows it again. 0 matches any sample."""
    if type(sample) is not dict:
        return 0
    return zlib.crc32(sample["__key__"].encode("utf-8", "surrogatepass"))


def _expect(found: Iterator[Any], shard: Shard, span: SampleSpan) -> Any:
    """The next sample, which must be the one that was at `span` when the state was saved."""
    _, head, stop, mark = span
    try:
        sample, end = next(found, (None, -1))
    except FormatError as error:
        if error.offset != head:
            raise
        raise _changed(shard) from error
    if end < 0 or (mark and (mark, stop) != (_mark(sample), end)):
        raise _changed(shard)
    return sample


def _changed(shard: Shard) -> CorruptDataError:
    shard.is_bad = True  # It may be the cached copy that is out of date.
    return CorruptDataError(
        f"{shard.shown} has changed since the state was saved. Start at the next epoch."
    )


@dataclass
class Progress:
    cursor: Cursor
    spans: list[SampleSpan] = field(default_factory=list)
    #: Samples taken out of the buffer, and those of them that were given out.
    drawn: int = 0
    given: int = 0
    stopped: bool = False

    def save(self) -> dict[str, Any]:
        """Only numbers, and nothing that the pass will go on to change."""
        cursor = {**vars(self.cursor), "compressed": list(self.cursor.compressed)}
        cursor["leg"] = cursor.pop("part")
        counts = {"drawn": self.drawn, "given": self.given, "stopped": self.stopped}
        places = list(itertools.chain(*self.spans))
        marks = places[3::4]
        del places[3::4]
        return {"cursor": cursor, "places": places, "marks": marks, **counts}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Progress:
        numbers, fields = iter(saved["places"]), dict(saved["cursor"])
        fields.update(part=fields.pop("leg"), compressed=list(fields["compressed"]))
        marks = saved.get("marks") or [0] * (len(saved["places"]) // 3)  # Format 1 has none.
        spans = list(zip(numbers, numbers, numbers, marks, strict=True))
        return cls(Cursor(**fields), spans, saved["drawn"], saved["given"], saved["stopped"])


@dataclass
class WorkerPass:
    reader: AssignmentReader
    progress: Progress
    #: How many samples it must give, if that is known.
    quota: int | None
    buffer_size: int
    seed: int
    transform: Callable[[Any], Any] | None
    skipping: Skipping

    def run(self) -> Generator[Any, None, None]:
        progress = self.progress
        with contextlib.closing(self.reader):
            buffer = [] if progress.stopped else self.reader.reread(progress.spans)
            while not progress.stopped:
                try:
                    with contextlib.closing(self.reader.samples()) as samples:
                        yield from self._shuffled(buffer, samples)
                except ShardFailed as failed:
                    error = failed.error
                else:
                    if self.quota is None or progress.given >= self.quota:
                        return
                    progress.cursor.left = self.quota - progress.given
                    continue
                goes_on = False
                try:
                    self._skip(error, is_shard=True)
                    goes_on = not progress.stopped
                finally:
                    self.reader.give_up(goes_on=goes_on)
                self.reader.skip_shard()

    def _shuffled(
        self, buffer: list[Any], samples: Iterator[tuple[Any, SampleSpan]]
    ) -> Iterator[Any]:
        progress, size, seed, transform = self.progress, self.buffer_size, self.seed, self.transform
        spans = progress.spans
        while not progress.stopped:
            if len(buffer) < size:
                for sample, span in samples:
                    buffer.append(sample)
                    spans.append(span)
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
            buffer[at], spans[at] = buffer[-1], spans[-1]
            del buffer[-1], spans[-1]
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
