"""`index`: a manifest of tar shards, to publish beside them."""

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
@click.argument("specs", nargs=-1, required=True, metavar="SHARDS...")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, readable=False),
    help="The manifest, NAME.json. Its index, NAME.idx, is written beside it.",
)
@_options.progress
@_options.common
@_options.fetching
def index(specs: tuple[str, ...], output: str, **flags: Any) -> None:
    """Write a manifest of tar shards, so that a job can start without reading them.

    SHARDS are URLs, paths, or quoted patterns such as 'train-{0000..0999}.tar'.
    """
    from aiocache.datasets._shards import tools  # It loads numpy.

    if not os.path.isdir(folder := os.path.dirname(output) or "."):
        raise click.UsageError(f"There is no folder {_output.printable(folder)} to write into.")
    done: list[str] = []
    with SyncCache(**_options.cache_arguments(flags)) as cache, contextlib.ExitStack() as stack:
        if not flags["quiet"]:
            total = sum(1 for _ in tools.shard_urls(cache, specs))
            before = cache.stats().downloaded_bytes

            def look() -> tuple[Counts, int]:
                return Counts(len(done), cache.stats().downloaded_bytes - before), total

            stack.enter_context(_progress.showing(look, flags["log_interval"]))
        written = tools.write_manifest(cache, specs, output, lambda url, _: done.append(url))
    text = (
        f"Indexed {plural(written.samples, 'sample')} in {plural(written.shards, 'shard')}. Publish"
        f" both of these in the shards' folder, and give a dataset the first:\n{written.manifest}\n"
        f"{written.index_file}"
    )
    _output.result(flags["as_json"], {"ok": True, **written._asdict()}, text)
