"""Shard specs: lists, brace ranges, `::`, `${X}`, globs, prefixes and manifests."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator

from aiocache._core.client import Client
from aiocache._formats import braces
from aiocache.datasets._shards.manifest import ShardInfo, is_manifest, read_manifest
from aiocache.errors import NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.globs import is_pattern
from aiocache.fetchers.urls import Url, as_text

Shards = Url | Iterable[Url]

MOST_SHARDS = 10_000_000
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_NESTING = 10
#: Not the "::" inside an IPv6 address.
_SEPARATOR = re.compile(r"::(?![0-9A-Fa-f:.]*\])")
_SHARD_NAME = re.compile(r"(?i)\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst)$")


class LiteralUrl(str):
    """One shard's URL, which someone else has expanded already."""


def expand(given: Shards) -> Iterator[str]:
    """The URLs and paths that a spec, or each of several, stands for."""
    for spec in [given] if isinstance(given, str | bytes | os.PathLike) else given:
        if isinstance(spec, LiteralUrl):
            yield spec
            continue
        text = as_text(spec)
        if _is_file(text):
            yield text
            continue
        for part in _parts(_substitute(text)):
            for name in braces.expand(part, MOST_SHARDS):
                yield from _matches(name)


def _parts(spec: str) -> Iterator[str]:
    """The "::" after a zip's member leads to its archive, and separates nothing."""
    members = ""
    for part in _SEPARATOR.split(spec):
        if urls.scheme(part.strip()) == "zip":
            members += f"{part.strip()}::"
        else:
            yield members + part.strip()
            members = ""
    if members:
        yield members.removesuffix("::")


def last_name(url: str) -> str:
    """Shards may move, and be signed anew, between a checkpoint and its use."""
    return urls.named_part(url).rpartition("/")[2]


def _is_file(name: str) -> bool:
    return urls.scheme(name) == "file" and os.path.isfile(name)


def _substitute(spec: str) -> str:
    def value(match: re.Match[str]) -> str:
        if (found := os.environ.get(f"WDS_{match[1]}")) is None:
            raise ValueError(f"A shard spec uses {match[0]}. Set the variable WDS_{match[1]}.")
        return found

    for _ in range(_NESTING):
        spec, count = _VARIABLE.subn(value, spec)
        if not count:
            return spec
    raise ValueError(
        "The WDS_ variables of a shard spec refer to each other in a cycle. Remove one reference."
    )


def _matches(name: str) -> list[str]:
    if urls.scheme(name) != "file" or _is_file(name):
        return [name]
    path = os.path.expanduser(urls.local_path(name))
    if not re.search(r"[*?[]", path):
        return [path if name.startswith("~") else name]
    if found := sorted(filter(os.path.isfile, glob.iglob(path, recursive=True))):
        return found
    raise NotFoundError(
        "No file matches this pattern. Check it, and the working directory", url=urls.redact(name)
    )


def _shards_among(found: list[str], pattern: str) -> list[str]:
    """Beside its shards, a prefix tends to hold an index, a README and the like."""
    if not (named := urls.named_part(pattern)).endswith("/") and re.search(r"[*?[]", named):
        return found
    if shards := [u for u in found if _SHARD_NAME.search(urls.named_part(u)) and "/._" not in u]:
        return shards
    raise NotFoundError(
        "Nothing under this prefix is named like a tar file. Check it, or end it with a glob",
        url=urls.redact(pattern),
    )


class ShardList:
    """The shards of a spec one by one, with what its manifests say of them."""

    def __init__(self, client: Client, given: Shards) -> None:
        self._client = client
        self._names = expand(given)
        self._matched: Iterator[str] = iter(())
        self._listed: Iterator[ShardInfo] = iter(())

    async def next(self) -> ShardInfo | None:
        while (listed := next(self._listed, None)) is None:
            name = await self._next_name()
            if name is None or isinstance(name, LiteralUrl) or not is_manifest(name):
                return None if name is None else ShardInfo(str(name))
            self._listed = iter(await read_manifest(self._client, name))
        return listed

    async def _next_name(self) -> str | None:
        while (name := next(self._matched, None)) is None:
            name = await self._client.blocking(next, self._names, None)
            if name is None or isinstance(name, LiteralUrl) or not is_pattern(name):
                break
            self._matched = iter(_shards_among(await self._client.matches(name), name))
        return name

    async def all(self) -> list[ShardInfo]:
        found = []
        while listed := await self.next():
            self._client.target(listed.url)
            found.append(listed)
        if not found:
            raise ValueError("No shards were given. Pass a spec such as 'train-{0000..0146}.tar'.")
        return found
