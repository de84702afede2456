"""`ls` and `rm`: what a cache holds, by its objects' URLs."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Iterator
from typing import Any

import click

from aiocache._core.client import Client, removal
from aiocache._sizes import format_size
from aiocache.cli import _options, _output
from aiocache.cli._maintenance import no_cache, open_without_tiers
from aiocache.cli._output import plural, printable
from aiocache.cli._prefetch import inputs
from aiocache.cli._url_lists.base import ListOptions
from aiocache.stores import inventory
from aiocache.stores.folder import Folder, resolve

_UNNAMED, _VALUES = "(unnamed)", "(values)"
_ORIGIN = re.compile(r"(?:[^/]*://)?[^/]*/?")


@dataclasses.dataclass
class _Group:
    names: set[int] = dataclasses.field(default_factory=set)
    size: int = 0
    used: float = 0.0


@click.command()
@click.argument("prefix", default="")
@click.option(
    "--depth",
    type=click.IntRange(0),
    default=2,
    metavar="N",
    help="How many folders below the origin, or below PREFIX, to tell apart. Default: 2.",
)
@_options.common
def ls(prefix: str, depth: int, directory: str | None, as_json: bool) -> None:
    """Show what is cached, by origin and folder, or only what is under PREFIX."""
    folder = Folder(resolve(directory))
    if not folder.exists():
        fields, text = no_cache(folder)
        return _output.result(as_json, {**fields, "folders": []}, text)
    groups: dict[str, _Group] = {}
    with open_without_tiers(folder) as cache:
        client = Client.of(cache)
        start = client.keys.label(prefix)[:-1].decode(errors="replace") if prefix else ""
        for found in inventory.entries(client.tiers):
            if (name := found.name.decode(errors="replace")).startswith(start):
                key = _folder(name, start, depth) or (_VALUES if found.key[-1] else _UNNAMED)
                group = groups.get(key) or groups.setdefault(key, _Group())
                group.names.add(hash(found.name or found.key))
                group.size, group.used = group.size + found.size, max(group.used, found.used)
    rows = [
        {"folder": name, "objects": len(group.names), "bytes": group.size, "last_use": group.used}
        for name, group in sorted(groups.items(), key=lambda item: (item[0][0] == "(", item[0]))
    ]
    fields = {"exists": True, "directory": folder.directory, "folders": rows}
    return _output.result(as_json, fields, _table(rows) if rows else "Nothing is cached there.")


def _folder(name: str, start: str, depth: int) -> str:
    """An archive counts as a folder."""
    origin = _ORIGIN.match(name)
    at = max(len(start), origin.end() if origin else 0)
    folders = re.match(rf"(?:.*?(?:/|::)){{0,{depth}}}", name[at:], re.DOTALL)
    return name[: at + (folders.end() if folders else 0)]


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [f"{'Objects':>12} {'Size':>10}  {'Last use':16}  Folder"]
    for row in rows:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["last_use"]))
        size, name = format_size(row["bytes"]), printable(row["folder"])
        lines.append(f"{row['objects']:12,} {size:>10}  {when}  {name}")
    return "\n".join(lines)


@click.command()
@click.argument("patterns", nargs=-1, metavar="[SOURCE]...")
@click.option("--from", "lists", multiple=True, metavar="FILE", help="A list of URLs, or -.")
@click.option("--column", metavar="NAME", help="The column of URLs: a name, or a number from 1.")
@_options.text_files
@click.option("--unnamed", is_flag=True, help="Also the objects that were stored with no name.")
@_options.common
def rm(patterns: tuple[str, ...], lists: tuple[str, ...], unnamed: bool, **flags: Any) -> int:
    """Remove objects from the cache, with the data derived from them, and free their room.

    A SOURCE is a URL, a prefix that ends in a slash, or a quoted pattern such as
    's3://bucket/train/*.jpg'. Exits with 1 if nothing matched.
    """
    if not (patterns or lists or unnamed):
        raise click.UsageError("Name what to remove: URLs, prefixes, patterns or --from FILE.")
    if not (folder := Folder(resolve(flags["directory"]))).exists():
        raise ValueError(no_cache(folder)[1])
    with open_without_tiers(folder) as cache:
        client, before = Client.of(cache), cache.stats().disk.used
        chosen = removal.Selection(client.keys, patterns, _listed(lists, folder, flags))
        removed = inventory.remove(
            client.tiers, lambda each: chosen(each) or (unnamed and not (each.name or each.key[-1]))
        )
        freed = max(0, before - cache.stats().disk.used)
    text = f"Removed {plural(removed.objects, 'object')}, freeing {format_size(freed)} on disk."
    if not removed.objects:
        text = "Nothing matched. A prefix ends in a slash, and `aiocache ls` shows the names."
    if removed.unnamed and any(map(removal.stands_for_many, patterns)):
        _output.remark(f"warning: {removal.about_unnamed(removed.unnamed)}")
    fields = {"ok": removed.objects > 0, "objects": removed.objects, "freed_bytes": freed}
    _output.result(flags["as_json"], {**fields, "unnamed": removed.unnamed}, text)
    return 0 if removed.objects else _output.INCOMPLETE


def _listed(lists: tuple[str, ...], folder: Folder, flags: dict[str, Any]) -> Iterator[str]:
    given = {field.name for field in dataclasses.fields(ListOptions)} & flags.keys()
    options = ListOptions(**{name: flags[name] for name in given}, sha256_column="")
    for name in lists:
        inputs.check_readable(name)
        source = inputs.of_list(name, options, lambda: open_without_tiers(folder), _output.remark)
        yield from (url for url, _ in source.read())
