"""Shrinking the disk tier on request, for `lru_cleanup`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from aiocache.stores.log import media
from aiocache.stores.log.table import MAIN, RETIRED, STAGING, Row
from aiocache.stores.log.writer import Writer
from aiocache.stores.tiers import Tiers


class _Segment(NamedTuple):
    last_used: int
    number: int
    size: int
    path: str
    is_pinned: bool
    keys: list[bytes]


def trim(tiers: Tiers, most: float, rank: Callable[[str], Any] | None) -> list[int]:
    """Drop segments until the disk holds `most` bytes. Returns their sizes."""
    if (disk := tiers.disk) is None:
        return []
    tiers.mover.flush()
    segments = sorted(tiers.mover.in_tier(disk, _survey, urgent=True) or [])
    if rank is not None:
        segments.sort(key=lambda segment: rank(segment.path))
    held, dropped = sum(segment.size for segment in segments), []
    for segment in segments:
        if held > most and not segment.is_pinned:
            for key in segment.keys:
                tiers.forget(key)
            tiers.mover.in_tier(disk, functools.partial(_drop, segment.number), urgent=True)
            held -= segment.size
            dropped.append(segment.size)
    return dropped


def _survey(writer: Writer, _: object) -> list[_Segment]:
    for lane in (MAIN, STAGING):
        writer.seal(lane)
    return [_describe(writer, row) for row in list(writer.table.rows()) if row.lane != RETIRED]


def _describe(writer: Writer, row: Row) -> _Segment:
    live = {found.key: place.stamp for found, place in writer.residents(row.segment) if place}
    name = media.content_name if row.is_blob else media.segment_name
    path = writer.log.medium.path(name(row.segment))
    last_used = max([row.tick, *live.values()])
    return _Segment(last_used, row.segment, row.size, path, writer.is_pinned(row), list(live))


def _drop(segment: int, writer: Writer, _: object) -> None:
    row = writer.table.find(segment)
    if row is not None and not any(place for _, place in writer.residents(segment)):
        writer.drop(row)
