"""`prefetch`: its flags, and one run from the inputs that they name to its report."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from aiocache._formats import braces
from aiocache._sizes import format_size
from aiocache._sync import SyncCache
from aiocache.cli import _options, _output, _progress, _signals
from aiocache.cli._output import plural
from aiocache.cli._prefetch import inputs
from aiocache.cli._prefetch.backends import Backend, Check, LocalBackend, OnFailure
from aiocache.cli._prefetch.failures import Failures
from aiocache.cli._prefetch.inputs import InputReader
from aiocache.cli._progress import Counts
from aiocache.cli._url_lists.base import FORMATS, ListOptions, shown
from aiocache.errors import CacheError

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
    _options.text_files,
)

_running = _options.together(
    click.option(
        "--tar", is_flag=True, help="The objects are tar shards: validate and index each."
    ),
    click.option(
        "--columns",
        type=_options.column_names,
        metavar="A,B",
        help="The objects are tables: fetch only these columns, as a TableDataset of them will.",
    ),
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
)

_cluster = _options.together(
    click.option(
        "--ray",
        metavar="ADDRESS",
        help="Fill the caches of this Ray cluster's nodes: auto, or the head's HOST:PORT.",
    ),
    click.option(
        "--placement",
        type=click.Choice(["replicate", "partition"]),
        help="With --ray: every object on every node, or each on one. Default: replicate.",
    ),
    click.option(
        "--resource",
        metavar="NAME",
        help="With --ray: the nodes that have this resource take part. Default: CPU.",
    ),
)


@click.command()
@click.argument("patterns", nargs=-1, metavar="[SOURCE]...")
@_lists
@_running
@_cluster
@_options.progress
@_options.common
@_options.fetching
def prefetch(**flags: Any) -> int:
    """Download whatever is not cached yet.

    A SOURCE is a URL, a quoted pattern such as 'https://host/{000..999}.jpg' or
    's3://bucket/train/*.jpg', or - for a list on standard input. Exits with 0 only if everything
    is in the cache at the end.
    """
    patterns = [pattern for pattern in flags["patterns"] if pattern != "-"]
    lists = [*flags["lists"], *(name for name in flags["patterns"] if name == "-")]
    arguments = _options.cache_arguments(flags)
    _refuse_bad_sources(flags, patterns, lists)
    _refuse_mixed_flags(flags)
    options = ListOptions(
        **{field.name: flags[field.name] for field in dataclasses.fields(ListOptions)}
    )
    of_source = inputs.of_shards if flags["tar"] else inputs.of_pattern
    of_source = inputs.of_tables if flags["columns"] else of_source
    with _prepared(flags, arguments) as (cache, start):
        sources = [
            *(of_source(pattern, cache) for pattern in patterns),
            *(
                inputs.of_list(name, options, _uncached(cache, arguments), _output.remark)
                for name in lists
            ),
            *(
                inputs.of_labels(name, cache, flags["data_dir"], options)
                for name in flags["labels"]
            ),
        ]
        failures = Failures(flags["failures"], [*lists, *flags["labels"]])
        return _run(start, InputReader(sources), failures, flags)


@contextlib.contextmanager
def _prepared(
    flags: dict[str, Any], arguments: dict[str, Any]
) -> Iterator[tuple[SyncCache, Callable[[OnFailure], Backend]]]:
    """The cache through which label files and manifests are read, and what starts the backend."""
    if flags["columns"]:
        from aiocache.cli._prefetch.columns import ColumnsBackend
        from aiocache.datasets._tables.layout import TextOptions

        options = TextOptions(*map(flags.__getitem__, TextOptions._fields))
        with SyncCache(**arguments) as cache:
            yield cache, functools.partial(ColumnsBackend, cache, flags["columns"], options)
    elif flags["ray"] is None:
        check = _shard_check() if flags["tar"] else None
        with SyncCache(**arguments) as cache:
            yield cache, functools.partial(LocalBackend, cache, flags["processes"], check)
    else:
        from aiocache.cli._prefetch import on_ray  # It loads Ray.

        spec = on_ray.CacheSpec(arguments)
        with spec.temporary_cache() as cache:
            yield cache, functools.partial(on_ray.RayBackend, flags, spec)


def _shard_check() -> Check:
    from aiocache.datasets._shards.tools import index_shard  # It loads numpy.

    return index_shard


def _uncached(cache: SyncCache, arguments: dict[str, Any]) -> Callable[[], SyncCache]:
    """With every tier off, a list at a URL is read afresh each time and takes no room."""
    http = dataclasses.replace(arguments["http"], max_bytes=None)
    changes = {"directory": cache.directory, "shared": 0, "disk": 0, "http": http}
    return functools.partial(SyncCache, **{**arguments, **changes})


def _refuse_mixed_flags(flags: dict[str, Any]) -> None:
    for name in ("placement", "resource"):
        if flags[name] is not None and flags["ray"] is None:
            raise click.UsageError(f"--{name} goes with --ray.")
    if flags["columns"] and (flags["tar"] or flags["ray"] or flags["processes"] > 1):
        raise click.UsageError("--columns cannot go with --tar, --ray or --processes.")
    if flags["ray"] is not None and flags["processes"] > 1:
        raise click.UsageError("With --ray each node fetches in one process. Drop --processes.")


def _refuse_bad_sources(flags: dict[str, Any], patterns: list[str], lists: list[str]) -> None:
    """A mistake in the last source should not wait until the first has been fetched."""
    if not (patterns or lists or flags["labels"]):
        raise click.UsageError("Name what to fetch: URLs, --from FILE, --labels FILE, or -.")
    if "-" in flags["labels"] or lists.count("-") > 1:
        raise click.UsageError("Standard input can be read once, as a list of URLs.")
    if flags["data_dir"] and not flags["labels"]:
        raise click.UsageError("--data-dir goes with --labels.")
    for name in (*lists, *flags["labels"]):
        inputs.check_readable(name)
    for pattern in [] if flags["tar"] or flags["columns"] else patterns:
        braces.count(pattern)
        # `aiocache prefetch urls.txt` would find the file in place, fetch nothing and succeed.
        if not flags["cache_local"] and not inputs.is_remote(next(braces.expand(pattern))):
            raise click.UsageError(
                f"{shown(pattern)} is not a URL. If it is a list of URLs, put --from before it."
                " To copy local files into the cache, add --cache-local."
            )


def _run(
    start: Callable[[OnFailure], Backend],
    reader: InputReader,
    failures: Failures,
    flags: dict[str, Any],
) -> int:
    began = time.monotonic()
    ending: BaseException | None = None
    complete = False
    try:
        with contextlib.closing(start(failures.add)) as backend, contextlib.closing(reader):
            progress = _showing_progress(backend, reader, flags["log_interval"])
            try:
                with contextlib.nullcontext() if flags["quiet"] else progress:
                    backend.run(reader.batches())
            except (_signals.Stopped, CacheError) as error:
                ending = error
        ending = ending or reader.error
        complete = ending is None
    finally:
        failures.close(complete=complete)
    if not isinstance(ending, _signals.Stopped | CacheError | OSError | ValueError | None):
        raise ending
    return _report(backend, failures, ending, time.monotonic() - began, flags["as_json"])


def _showing_progress(
    backend: Backend, reader: InputReader, interval: float
) -> contextlib.AbstractContextManager[None]:
    tier, budget = backend.room.tier, backend.room.describe()
    estimating, warned = threading.Event(), threading.Event()

    def look() -> tuple[Counts, int | None]:
        counts = backend.counts()
        if not estimating.is_set():
            estimating.set()
            reader.estimate()
        if not warned.is_set() and backend.is_overfull():
            warned.set()
            _output.remark(
                f"warning: more has been downloaded than the {tier} budget of"
                f" {budget} holds. To keep it all, start again with a larger --{tier}."
            )
        return counts, reader.total() if backend.counts_entries else None

    return _progress.showing(look, interval)


def _report(
    backend: Backend,
    failures: Failures,
    ending: BaseException | None,
    seconds: float,
    as_json: bool,
) -> int:
    counts, summary = backend.counts(), backend.summary()
    ok = ending is None and summary.ok and not counts.failed and not counts.not_kept
    fields: dict[str, Any] = {"ok": ok, "total": counts.done, **counts._asdict()}
    del fields["arriving"]
    fields.update(seconds=round(seconds, 3), **summary.fields, failures=failures.first)
    lines = [_totals_line(counts, seconds), *summary.lines]
    if failures.not_fitting:
        lines.append(_does_not_fit(failures.not_fitting, backend))
    if failures.count and failures.kept_in and ending is None:
        lines.append(f"To try those again: --from {shlex.quote(failures.kept_in)}")
    status = 0 if ok else _output.INCOMPLETE
    if isinstance(ending, _signals.Stopped):
        status, fields["error"] = ending.status, "Stopped. Run it again to fetch the rest."
        lines.append(fields["error"])
    elif ending is not None:
        status, fields["error"] = _output.UNUSABLE, _output.explain(ending)
        _output.remark(f"error: {fields['error']}")
    if as_json and failures.not_fitting:
        _output.remark(_does_not_fit(failures.not_fitting, backend))
    if as_json or counts.done or status != _output.UNUSABLE:
        _output.result(as_json, fields, "\n".join(lines))
    return status


def _totals_line(counts: Counts, seconds: float) -> str:
    size = counts.downloaded_bytes
    flow = f" ({format_size(size)}, {format_size(size / seconds)}/s)" if size else ""
    return (
        f"{plural(counts.done, 'object')} in {seconds:.1f} s: {counts.downloaded:,} downloaded"
        f"{flow}, {counts.already_cached:,} already cached, {counts.failed:,} failed."
    )


def _does_not_fit(count: int, backend: Backend) -> str:
    tier, budget = backend.room.tier, backend.room.describe()
    return (
        f"The set does not fit: {plural(count, 'object')} could not be kept. The {tier} budget is"
        f" {budget}. Raise it with --{tier}, or free some space."
    )
