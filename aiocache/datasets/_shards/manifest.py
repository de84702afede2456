"""Manifests: wids shard lists, to which ours add where each shard's index is.

    {"wids_version": 1,
     "aiocache": {"format": 1, "index": "index.idx", "made_from": "../shards/"},
     "shardlist": [{"url": "a.tar", "nsamples": 1000, "filesize": 112640,
                    "aiocache_index": [START, STOP, SHA256]}]}

A shard that is compressed, or whose samples' members lie apart, also has `"aiocache_whole"`:
the bytes that it takes in a cache, packed and unpacked.

Names are relative to the shards' folder, where the manifest is to be put. Until it is,
a local manifest falls back on `made_from`, which is where they were when it was written.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin

from aiocache._core.client import Client, Target
from aiocache._sizes import MIB
from aiocache.datasets._shards.sources import drop_bad, open_source, parsed
from aiocache.errors import FormatError
from aiocache.fetchers import urls

FORMAT = 1
_LARGEST = 256 * MIB


class IndexRange(NamedTuple):
    """Where a shard's listing is."""

    url: str
    start: int
    stop: int


class ShardInfo(NamedTuple):
    url: str
    #: Samples, as the default naming makes them.
    samples: int | None = None
    #: The SHA-256 of its listing.
    digest: str | None = None
    published: IndexRange | None = None
    #: Its bytes as stored.
    size: int | None = None
    #: If it is known that long ranges cannot serve its samples: the bytes that it takes in a cache.
    whole: int | None = None


def is_manifest(url: str) -> bool:
    path = url if urls.scheme(url) == "file" else urls.named_part(url)
    return urls.scheme(url) != "pipe" and path.lower().endswith(".json")


async def read_manifest(client: Client, url: str, *, nested: bool = False) -> list[ShardInfo]:
    target = client.target(url, is_list=True)

    async def parse() -> tuple[_Manifest, list[ShardInfo]]:
        manifest = await client.blocking(_Manifest, url, await _read(client, target))
        return manifest, manifest.shards(manifest.top)

    try:
        manifest, found = await parsed(client, target, parse)
        for part in manifest.parts():
            if "source_url" not in part:
                found += manifest.shards(part)
            elif nested:
                raise manifest.error("manifests may be nested only one level deep")
            else:
                source = manifest.resolve(manifest.home, part["source_url"])
                found += await read_manifest(client, source, nested=True)
        if not found:
            raise manifest.error("it lists no shards")
    except FormatError:
        await drop_bad(client, url)
        raise
    return found


async def _read(client: Client, target: Target) -> bytes:
    with contextlib.closing(await open_source(client, target)) as source:
        if (source.known_size or 0) <= _LARGEST:
            if len(raw := await source.read(0, _LARGEST + 1)) <= _LARGEST:
                return raw
    raise FormatError(
        f"this manifest is over the limit of {_LARGEST // MIB} MiB. Split it, and pass the parts.",
        file=urls.redact(target.url),
    )


class _Manifest:
    def __init__(self, url: str, raw: bytes) -> None:
        self._shown = urls.redact(url)
        self._is_local = urls.is_local(url)
        self.home = _folder(url)
        try:
            self.top = json.loads(raw)
        except (ValueError, RecursionError) as error:
            start = urls.scrub(raw[:500].decode(errors="replace"))[:60]
            problem = f"it is not JSON, and starts with {start!r}"
            raise self.error(problem, getattr(error, "lineno", None)) from None
        if not isinstance(self.top, dict) or not self.top.keys() & {"shardlist", "datasets"}:
            raise self.error('it has no "shardlist"')
        self._ours = self.top.get("aiocache", {})
        if not isinstance(self._ours, dict):
            raise self.error('its "aiocache" is not an object')
        for name, version, known in (
            ("wids_version", self.top.get("wids_version", 1), 1),
            ("format", self._ours.get("format", FORMAT), FORMAT),
        ):
            if version != known:
                raise FormatError(
                    f"this manifest has {name} {version!r:.20}, and this aiocache reads {known}."
                    " Upgrade aiocache-loader.",
                    file=self._shown,
                )

    def parts(self) -> list[dict[str, Any]]:
        return self._objects(self.top, "datasets")

    def _objects(self, owner: dict[str, Any], name: str) -> list[dict[str, Any]]:
        found = owner.get(name, [])
        if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
            raise self.error(f'its "{name}" is not a list of objects')
        return found

    def shards(self, owner: dict[str, Any]) -> list[ShardInfo]:
        entries = self._objects(owner, "shardlist")
        base = self.home
        if owner.get("base"):
            base = self.resolve(base, owner["base"]).removesuffix("/") + "/"
        elif entries and self._is_local and self._ours.get("made_from"):
            if not os.path.exists(self.resolve(base, entries[0].get("url"))):
                base = self.resolve(base, self._ours["made_from"]).removesuffix("/") + "/"
        return [self._shard(base, entry) for entry in entries]

    def _shard(self, base: str, entry: dict[str, Any]) -> ShardInfo:
        url, count = self.resolve(base, entry.get("url")), entry.get("nsamples")
        if type(count) is not int or not 0 <= count < 1 << 32:
            raise self.error(f'{urls.redact(url)} has no whole number as its "nsamples"')
        size, whole = (
            found if type(found := entry.get(name)) is int and 0 < found < 1 << 50 else None
            for name in ("filesize", "aiocache_whole")
        )
        match entry.get("aiocache_index"):
            case None:
                return ShardInfo(url, count, size=size)
            case [int(start), int(stop), str(digest)] if 0 <= start < stop and len(digest) == 64:
                index = self.resolve(self.home, self._ours.get("index"))
                return ShardInfo(url, count, digest, IndexRange(index, start, stop), size, whole)
        raise self.error(f'the "aiocache_index" of {urls.redact(url)} is damaged')

    def resolve(self, base: str, name: object) -> str:
        if not isinstance(name, str) or not name:
            raise self.error("a shard or an index in it has no URL")
        if urls.scheme(name) != "file" or name.lower().startswith("file://"):
            url = name
        elif urls.scheme(base) == "file":
            url = os.path.normpath(os.path.join(urls.local_path(base), name))
        elif urls.is_literal(base):
            url = urls.join(base, name)
        else:
            plain = re.sub(r"[%#?]", lambda mark: quote(mark[0]), name) if self._ours else name
            url = urljoin(base, plain)
        if not self._is_local and not urls.is_remote(url):
            raise self.error(
                f"it names {urls.redact(url)}, but only a local manifest may name local files or"
                " commands"
            )
        return url

    def error(self, problem: str, line: int | None = None) -> FormatError:
        message = f"this manifest is not valid: {problem}. Write one with `aiocache index`."
        return FormatError(message, file=self._shown, line=line)


def _folder(url: str) -> str:
    if urls.scheme(url) == "file":
        return os.path.join(os.path.dirname(urls.identity(url)), "")
    return urls.join(url, ".")


def portable_names(shards: Sequence[str], folder: str) -> tuple[list[str], str | None]:
    """How a manifest in the local `folder` names the shards, and its `made_from`."""
    names = [_without_secrets(url) for url in shards]
    common = os.path.commonprefix(names).rpartition("/")[0] + "/"  # noqa: RUF071
    kinds = set(map(urls.scheme, names))
    made_from: str | None = common
    if kinds == {"file"}:
        made_from = None if common == os.path.join(folder, "") else os.path.relpath(common, folder)
    elif (
        kinds & {"pipe", "zip"}
        or common.count("/") < 3
        or (not urls.is_literal(common) and re.search("[%?]", "".join(names)))
    ):
        return names, None
    rests = [name[len(common) :] for name in names]
    return [f"./{rest}" if ":" in rest else rest for rest in rests], made_from


def _without_secrets(url: str) -> str:
    if urls.is_member(url):
        member, archive = urls.split_member(url)
        return urls.member_url(member, _without_secrets(archive))
    name = urls.identity(url)
    if urls.scheme(name) in ("http", "https"):
        if urls.credentials(name) is not None:
            name = urls.origin(name) + urls.split(name)[1]
        if "=***" in urls.redact(name):
            raise ValueError(
                f"{urls.redact(url)} may hold a secret, which a manifest would publish. Send it as"
                " a header instead."
            )
    return name
