"""One worker's pass over one epoch: the shuffle buffer, `on_error`, and the state to resume from.

Between any two samples the state is whole: the cursor is past all that has been read, and what has
been read but not given out is in the buffer, with its place in `places`. What has failed stays
where it is until `on_error` has let it go, so a state that is saved after an error loses nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_64_intdigest

from aiocache.datasets._on_error import Skipping
from aiocache.datasets._shards.feed import Cursor, Feed, Place, ShardFailed
from aiocache.fetchers.urls import redact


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
