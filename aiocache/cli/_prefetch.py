"""`prefetch`: its flags, and the sources that they name."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from aiocache._lists import text
from aiocache._lists.layout import FORMATS, Layout
from aiocache._sync import SyncCache
from aiocache.cli import _feed, _options, _output, _run

_DELIMITERS = {"\\t": "\t", "tab": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def _delimiter(value: str) -> str:
    value = _DELIMITERS.get(value.lower(), value)
    if len(value) != 1 or value in '"\r\n':
        raise ValueError("it must be one character, or tab, space, comma or semicolon.")
    return value


def _encoding(value: str) -> str:
    text.check_encoding(value)
    return value


_lists = _options.together(
    click.option(
        "--from",
        "lists",
        multiple=True,
        metavar="FILE",
        help="A list: one URL a line, CSV, TSV, JSON Lines or Parquet. A path, a URL or -.",
    ),
    click.option(
        "--labels",
        multiple=True,
        metavar="FILE",
        help="A label file of path<TAB>label lines. Fetches every path that it names.",
    ),
    click.option("--data-dir", metavar="URL", help="What the paths of --labels are relative to."),
    click.option(
        "--column", metavar="NAME", help="The column of URLs: a name, or a number from 1."
    ),
    click.option(
        "--sha256-column",
        metavar="NAME",
        help="The column of digests to check, or '' for none. Default: sha256, if there is one.",
    ),
    click.option(
        "--format",
        type=click.Choice(FORMATS),
        default="auto",
        help="The format of the lists, where their content leaves a doubt.",
    ),
    click.option("--delimiter", type=_delimiter, metavar="CHAR", help="What separates columns."),
    click.option("--encoding", type=_encoding, metavar="NAME", help="Such as gbk or cp1252."),
)

_running = _options.together(
    click.option(
        "--failures",
        type=click.Path(dir_okay=False, readable=False),
        help="Write what failed, and why, to this file. --from reads it back.",
    ),
    click.option(
        "--processes",
        type=click.IntRange(1, 256),
        default=1,
        metavar="N",
        help="Fetch with this many processes, when one core is not enough.",
    ),
    click.option("-q", "--quiet", is_flag=True, help="Show no progress."),
    click.option(
        "--log-interval",
        type=click.FloatRange(0.01, 86400),
        default=5.0,
        metavar="SECONDS",
        help="Time between lines of progress when stderr is not a terminal. Default: 5.",
    ),
)


@click.command()
@click.argument("patterns", nargs=-1, metavar="[SOURCE]...")
@_lists
@_running
@_options.common
@_options.fetching
def prefetch(**flags: Any) -> int:
    """Download whatever is not cached yet.

    A SOURCE is a URL, a quoted pattern such as 'https://host/{000..999}.jpg', or - for a list on
    standard input. Exits with 0 only if everything is in the cache at the end.
    """
    arguments = _options.cache_arguments(flags)
    lists = [*flags["lists"], *(name for name in flags["patterns"] if name == "-")]
    patterns = [pattern for pattern in flags["patterns"] if pattern != "-"]
    if not (patterns or lists or flags["labels"]):
        raise click.UsageError("Name what to fetch: URLs, --from FILE, --labels FILE, or -.")
    if "-" in flags["labels"] or lists.count("-") > 1:
        raise click.UsageError("Standard input can be read once, as a list of URLs.")
    if flags["data_dir"] and not flags["labels"]:
        raise click.UsageError("--data-dir goes with --labels.")
    if not flags["cache_local"]:
        _refuse_local(patterns)
    layout = Layout(**{field.name: flags[field.name] for field in dataclasses.fields(Layout)})
    inputs = [*lists, *flags["labels"]]
    for name in inputs:
        _feed.check_readable(name)
    sources = [_feed.of_pattern(pattern) for pattern in patterns]
    sources += [_feed.of_list(name, layout, _uncached(arguments), _output.remark) for name in lists]
    with SyncCache(**arguments) as cache:
        sources += [_feed.of_labels(n, cache, flags["data_dir"], layout) for n in flags["labels"]]
        interval = None if flags["quiet"] else flags["log_interval"]
        job = _run.Job(sources, inputs, flags["failures"], flags["processes"], interval)
        return _run.run(job, cache, flags["as_json"])


def _uncached(arguments: dict[str, Any]) -> Callable[[], SyncCache]:
    """With every tier off, a list at a URL is read afresh each time and takes no room."""
    http = dataclasses.replace(arguments["http"], max_bytes=None)
    return functools.partial(SyncCache, **{**arguments, "shared": 0, "disk": 0, "http": http})


def _refuse_local(patterns: list[str]) -> None:
    """`aiocache prefetch urls.txt` would find the file in place, fetch nothing and succeed."""
    for pattern in patterns:
        if not _feed.is_remote(pattern):
            raise click.UsageError(
                f"{_output.printable(pattern)} is not a URL. If it is a list of URLs, put --from"
                " before it. To copy local files into the cache, add --cache-local."
            )
