"""Reading a shard from end to end, to check it and list its members."""

from __future__ import annotations

import bisect
import contextlib

from xxhash import xxh3_64, xxh3_64_intdigest

from aiocache._core.keys import Target
from aiocache._core.operations import Operations
from aiocache._formats import tar
from aiocache._formats.tar import Members, Window
from aiocache.datasets._shards.index import ListingWriter
from aiocache.datasets._shards.shard import SPARE, Links, Shard, Walk
from aiocache.errors import FormatError


async def list_members(operations: Operations, target: Target, *, portable: bool) -> bytes:
    """Of a plain local file only the headers are read, unless the listing is to be `portable`."""
    with contextlib.closing(Shard(operations, target)) as shard:
        try:
            await shard.open()
            return await _list(shard, portable)
        except FormatError:
            await shard.reject()
            raise


async def _list(shard: Shard, portable: bool) -> bytes:
    writer, links = ListingWriter(), Links(shard)
    unread = None if portable else shard.file
    walk = Walk(shard, shard.source, skim_from=SPARE if unread else 0)
    while found := await walk.next():
        members = found[0]
        sums = [0] * len(members.names) if unread else await _checksums(shard, *found)
        first = len(writer.heads)
        writer.add(members.names, members.heads, members.starts, members.sizes, sums)
        for row, name in members.links.items():
            start, _ = await links.resolve(members.heads[row], members.names[row], name)
            linked = bisect.bisect_left(writer.heads, start) - 1
            for column in (writer.starts, writer.sizes, writer.sums):
                column[first + row] = column[linked]
    if shard.file:
        await shard.operations.runner.blocking(shard.file.check)
    size = await shard.stored.size()
    return writer.finish(size, shard.compression is not None, unread.stamp if unread else "")


async def _checksums(shard: Shard, members: Members, window: Window) -> list[int]:
    sums = await shard.operations.runner.blocking(_within, members, window)
    for row in range(len(sums), len(members.names)):
        digest, at = xxh3_64(), members.starts[row]
        end = at + members.sizes[row]
        while at < end:
            if (
                not shard.source.may_reach(end)
                or (piece := await shard.source.window(at)).stop <= at
            ):
                raise tar.cut_short(shard.shown, members.heads[row])
            digest.update(piece.data[at - piece.base : min(end, piece.stop) - piece.base])
            at = piece.stop
        sums.append(digest.intdigest())
    return sums


def _within(members: Members, window: Window) -> list[int]:
    data, base, stop = memoryview(window.data), window.base, window.stop
    return [
        xxh3_64_intdigest(data[start - base : start - base + size])
        for start, size in zip(members.starts, members.sizes, strict=True)
        if start + size <= stop
    ]
