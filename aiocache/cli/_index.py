"""`index`: a manifest of tar shards or of tables, to publish beside them."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import click

from aiocache._sync import SyncCache
from aiocache.cli import _options, _output, _progress
from aiocache.cli._output import plural
from aiocache.cli._progress import Counts


@click.command()
@click.argument("specs", nargs=-1, required=True, metavar="FILES...")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, readable=False),
    help="The manifest, NAME.json. For shards, their index, NAME.idx, is written beside it.",
)
@click.option(
    "--tables", is_flag=True, help="Treat the files as tables, whatever their extensions."
)
@_options.text_files
@_options.progress
@_options.common
@_options.fetching
def index(specs: tuple[str, ...], output: str, **flags: Any) -> None:
    """Write a manifest of tar shards or of tables, so that a job can start without reading them.

    FILES are URLs, paths, or quoted patterns such as 'train-{0000..0999}.tar' or
    's3://bucket/*.parquet'.
    """
    from aiocache.datasets._tables.tools import are_tables  # It loads numpy.

    if not os.path.isdir(folder := os.path.dirname(output) or "."):
        raise click.UsageError(f"There is no folder {_output.printable(folder)} to write into.")
    with SyncCache(**_options.cache_arguments(flags)) as cache:
        write = _of_tables if flags["tables"] or are_tables(cache, specs) else _of_shards
        fields, text = write(cache, specs, output, flags)
    _output.result(flags["as_json"], {"ok": True, **fields}, text)


def _of_tables(
    cache: SyncCache, specs: tuple[str, ...], output: str, flags: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    from aiocache.datasets._tables import layout, tools

    options = layout.TextOptions(*map(flags.__getitem__, layout.TextOptions._fields))
    written = tools.write_manifest(cache, specs, output, options, quiet=flags["quiet"])
    return written._asdict(), (
        f"Counted {plural(written.rows, 'row')} in {plural(written.files, 'file')}. Publish this in"
        f" their folder, and give it to a TableDataset:\n{written.manifest}"
    )


def _of_shards(
    cache: SyncCache, specs: tuple[str, ...], output: str, flags: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    from aiocache.datasets._shards import tools

    done: list[str] = []
    with contextlib.ExitStack() as stack:
        if not flags["quiet"]:
            total = sum(1 for _ in tools.shard_urls(cache, specs))
            before = cache.stats().downloaded_bytes

            def look() -> tuple[Counts, int]:
                return Counts(len(done), cache.stats().downloaded_bytes - before), total

            stack.enter_context(_progress.showing(look, flags["log_interval"]))
        written = tools.write_manifest(cache, specs, output, lambda url, _: done.append(url))
    return written._asdict(), (
        f"Indexed {plural(written.samples, 'sample')} in {plural(written.shards, 'shard')}. Publish"
        f" both of these in the shards' folder, and give a dataset the first:\n{written.manifest}\n"
        f"{written.index_file}"
    )
