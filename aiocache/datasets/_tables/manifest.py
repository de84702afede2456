"""Manifests: every file's layout, so that a job need not open the files to start.

    {"aiocache_tables": 1, "made_from": "../data/", "files": [
    {"url": "a.parquet", "format": "parquet", "size": 1024, "columns": {...}, "runs": [...], ...}]}

Names are relative to the files' folder, where the manifest is to be put. Until it is, a local
manifest falls back on `made_from`, which is where they were when it was written.
"""

from __future__ import annotations

import json
import os
import re
from typing import Any

from aiocache._core.client import Client
from aiocache._sizes import MIB
from aiocache.datasets._labels.parse import BadLine, PathResolver
from aiocache.datasets._shards.manifest import is_manifest, portable_names
from aiocache.datasets._shards.tools import replacing
from aiocache.datasets._tables.layout import FORMAT, Layout
from aiocache.errors import FormatError
from aiocache.fetchers import urls

Listed = tuple[str, Layout]

LARGEST = 256 * MIB
_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"aiocache_tables"')
_UNSAID: dict[str, Any] = {"weights": [], "marks": []}


def read(client: Client, url: str) -> list[Listed] | None:
    """None if it is something else: JSON Lines are often named .json too. It blocks."""
    if not is_manifest(url):
        return None
    with client.read_list(url) as file:
        if not _START.match(head := file.read(64)):
            return None
        raw = head + b"".join(file.read(MIB) for _ in range(LARGEST // MIB))
    try:
        if len(raw) > LARGEST:
            raise ValueError(f"it is over the limit of {LARGEST // MIB} MiB, and must be split")
        top = json.loads(raw)
        if (version := top["aiocache_tables"]) != FORMAT:
            raise FormatError(
                f"this manifest has format {version!r:.20}, and this aiocache reads {FORMAT}."
                " Upgrade aiocache-loader.",
                file=urls.redact(url),
            )
        return _listed(url, top)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "its entries are damaged"
        raise FormatError(
            f"this manifest is not valid: {cause}. Write one with `aiocache index`.",
            file=urls.redact(url),
            line=getattr(error, "lineno", None),
        ) from None


def _listed(url: str, top: dict[str, Any]) -> list[Listed]:
    folder, entries = None, top["files"]
    if urls.scheme(url) == "file":
        folder = os.path.dirname(urls.identity(url))
        made_from = top.get("made_from")
        if made_from and not os.path.exists(os.path.join(folder, entries[0]["url"])):
            folder = made_from if urls.is_remote(made_from) else os.path.join(folder, made_from)
    paths, listed = PathResolver(url, folder), []
    for entry in entries:
        try:
            name = paths.resolve(entry.pop("url"))
        except BadLine:
            raise ValueError("only a local manifest may name local files or commands") from None
        if not (layout := Layout(**{**_UNSAID, **entry})).is_sound():
            raise ValueError(f"the entry of {urls.redact(name)} is damaged")
        listed.append((name, layout))
    if not listed:
        raise ValueError("it lists no files")
    return listed


def write(path: str, listed: list[Listed]) -> None:
    names, made_from = portable_names([url for url, _ in listed], os.path.dirname(path))
    unsaid = {**_UNSAID, **Layout._field_defaults}
    entries = (
        {"url": name, **{k: v for k, v in layout._asdict().items() if v != unsaid.get(k)}}
        for name, (_, layout) in zip(names, listed, strict=True)
    )
    lines = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
    top = f'"aiocache_tables": {FORMAT}, "made_from": {json.dumps(made_from)}'
    with replacing(path) as file:
        file.write(f'{{{top}, "files": [\n{lines}]}}\n'.encode())
