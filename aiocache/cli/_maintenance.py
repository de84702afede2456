"""`stats`, `verify` and `clear`. None of them makes a cache where there is none."""

from __future__ import annotations

import dataclasses
import sys
import time
from typing import Any

import click

from aiocache._core.client import Client
from aiocache._sizes import format_size
from aiocache._sync import SyncCache
from aiocache.cli import _options, _output
from aiocache.cli._output import plural, printable
from aiocache.stores import budgets
from aiocache.stores.folder import Folder, resolve
from aiocache.stores.upkeep import Stats

_CLEAR_SCREEN = "\x1b[H\x1b[2J"

#: A field of `Stats`, its metric and the help. Those that end in `_total` are counters.
_METRICS = [
    ("handles", "handles", "Open handles. Each worker process has one."),
    ("backlog", "backlog_bytes", "Bytes in the shared tier that are still to be written to disk."),
    ("downloads", "downloads_total", "Objects and ranges fetched."),
    ("downloaded_bytes", "downloaded_bytes_total", "Bytes fetched."),
    ("requests", "requests_total", "Requests sent."),
    ("retries", "retries_total", "Attempts after a failure."),
    ("throttled", "throttled_total", "Replies that asked to slow down."),
    ("not_modified", "not_modified_total", "Revalidations that found the object unchanged."),
    ("failures", "failures_total", "Fetches that failed for good."),
    ("damaged", "damaged_total", "Cached entries found damaged and dropped."),
    ("bad_samples", "bad_samples_total", "Samples that a dataset passed over."),
]
_TIER_METRICS = [
    ("hits", "tier_hits_total", "Reads that the tier served."),
    ("evictions", "tier_evictions_total", "Entries evicted from the tier."),
    ("entries", "tier_entries", "Entries in the tier."),
    ("used", "tier_used_bytes", "Bytes that the tier takes."),
    ("pinned", "tier_pinned_bytes", "Dropped bytes that views or open files keep alive."),
    ("queued", "tier_queued_bytes", "Bytes of the budget that transfer queues have taken."),
    ("budget", "tier_budget_bytes", "The most bytes that the tier may take."),
]


@click.command()
@_options.common
@click.option("--watch", is_flag=True, help="Keep printing, with rates, until Ctrl-C.")
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 86400),
    default=1.0,
    metavar="SECONDS",
    help="Time between the updates of --watch. Default: 1.",
)
@click.option("--prometheus", is_flag=True, help="Print in Prometheus's text format.")
def stats(
    directory: str | None, as_json: bool, watch: bool, interval: float, prometheus: bool
) -> None:
    """Show what the cache holds, and what its processes are doing."""
    folder = Folder(resolve(directory))
    if prometheus:
        if as_json or watch:
            raise click.UsageError("--prometheus prints once, so it takes no --json or --watch.")
        found = _read_stats(folder) if folder.exists() else None
        _output.say(_as_prometheus(folder.directory, found))
        return
    before: tuple[float, Stats] | None = None
    while True:
        if folder.exists():
            now = time.monotonic(), _read_stats(folder)
            rates = _rates(before, now) if watch else {}
            fields = {"exists": True, **dataclasses.asdict(now[1]), **rates}
            text, before = _describe(now[1], rates), now
        else:
            fields, text = no_cache(folder)
        if watch and not as_json:
            if sys.stdout is not None and sys.stdout.isatty():
                sys.stdout.write(_CLEAR_SCREEN)
            text = f"{time.strftime('%H:%M:%S')}  {text}\n"
        _output.result(as_json, fields, text)
        if not watch:
            return
        time.sleep(interval)


def open_without_tiers(folder: Folder) -> SyncCache:
    """With every tier off, so that a job which starts meanwhile sets the budgets."""
    return SyncCache(folder.directory, memory=0, shared=0, disk=0)


def _read_stats(folder: Folder) -> Stats:
    with open_without_tiers(folder) as cache:
        found = cache.stats()
        stored = Client.of(cache).tiers.session.folder.settings
    # With no job attached, show the budgets that the next one would adopt.
    shared = found.shared.budget or stored.get("shared")
    shared = shared or budgets.default_shared(found.shared.queued)
    disk = found.disk.budget or stored.get("disk")
    disk = disk or budgets.default_disk(folder.path, found.disk.used + found.disk.queued)
    return dataclasses.replace(
        found,
        handles=found.handles - 1,
        shared=dataclasses.replace(found.shared, budget=shared),
        disk=dataclasses.replace(found.disk, budget=disk),
    )


def no_cache(folder: Folder) -> tuple[dict[str, Any], str]:
    fields = {"exists": False, "directory": folder.directory}
    return fields, f"There is no cache in {folder.directory}. Name another with --dir."


def _hits(found: Stats) -> int:
    return found.memory.hits + found.shared.hits + found.disk.hits


def _rates(before: tuple[float, Stats] | None, now: tuple[float, Stats]) -> dict[str, float]:
    """Counts start again when the last process leaves, so a fall counts as no change."""
    (began, old), (ended, new) = before or now, now
    changes = {
        "hits_per_second": _hits(new) - _hits(old),
        "downloads_per_second": new.downloads - old.downloads,
        "bytes_per_second": new.downloaded_bytes - old.downloaded_bytes,
    }
    return {name: round(n / (ended - began), 1) if n > 0 else 0.0 for name, n in changes.items()}


def _describe(found: Stats, rates: dict[str, float]) -> str:
    row = "{:<8}{:>12}{:>11}{:>11}{:>14}{:>12}".format
    lines = [found.directory, row("tier", "entries", "used", "budget", "hits", "evictions")]
    lines.append(row("memory", "-", "-", "-", f"{found.memory.hits:,}", "-"))
    for name, tier in (("shared", found.shared), ("disk", found.disk)):
        sizes = format_size(tier.used), format_size(tier.budget)
        lines.append(
            row(name, f"{tier.entries:,}", *sizes, f"{tier.hits:,}", f"{tier.evictions:,}")
        )
    if pinned := found.shared.pinned + found.disk.pinned:
        lines.append(f"{format_size(pinned)} was dropped but is kept alive by views or open files.")
    if found.shared.queued or found.disk.queued:
        lines.append(
            f"Transfer queues have {format_size(found.shared.queued)} of the shared budget and"
            f" {format_size(found.disk.queued)} of the disk budget."
        )
    if not found.handles:
        return "\n".join([*lines, "No process is using the cache. Hits are counted while one is."])
    lines += [
        f"{plural(found.handles, 'handle')} open; {format_size(found.backlog)} to write to disk",
        f"{plural(found.downloads, 'download')} ({format_size(found.downloaded_bytes)}) in"
        f" {plural(found.requests, 'request')}: {found.retries:,} retried, {found.throttled:,}"
        f" throttled, {found.not_modified:,} not modified",
        f"{plural(found.failures, 'failure')}, {found.damaged:,} damaged,"
        f" {plural(found.bad_samples, 'bad sample')}",
    ]
    if rates:
        lines.append(
            f"Now {rates['hits_per_second']:,.0f} hits/s, {rates['downloads_per_second']:,.0f}"
            f" downloads/s, {format_size(rates['bytes_per_second'])}/s"
        )
    return "\n".join(lines)


@click.command()
@_options.common
def verify(directory: str | None, as_json: bool) -> int:
    """Check every entry, and drop those that are damaged.

    Exits with 1 if it found damage. It is safe beside a running job.
    """
    folder = Folder(resolve(directory))
    if not folder.exists():
        raise ValueError(no_cache(folder)[1])
    with open_without_tiers(folder) as cache:
        report = cache.verify()
    text = f"Checked {plural(report.checked, 'entry', 'entries')}"
    text += f" ({format_size(report.checked_bytes)})."
    if report.damaged:
        text += f" Dropped {report.damaged:,} damaged; a prefetch or a read fetches them again."
    if report.index_rebuilt:
        text += " The index was damaged and has been rebuilt."
    fields = {"ok": report.ok, "directory": folder.directory, **dataclasses.asdict(report)}
    _output.result(as_json, fields, text + " All are sound." * report.ok)
    return 0 if report.ok else _output.INCOMPLETE


@click.command()
@_options.common
@click.option(
    "-y",
    "--yes",
    is_flag=True,
    help="Do not ask for confirmation. Without a terminal there is no prompt anyway.",
)
def clear(directory: str | None, as_json: bool, yes: bool) -> None:
    """Empty the cache. Its budgets, and files that it did not make, stay."""
    folder = Folder(resolve(directory))
    if not folder.exists():
        fields, text = no_cache(folder)
        return _output.result(as_json, {"ok": True, **fields, "entries": 0, "freed_bytes": 0}, text)
    before = _read_stats(folder)
    entries = max(before.disk.entries, before.shared.entries)
    held = plural(entries, "entry", "entries")
    if not yes and entries and sys.stdin is not None and sys.stdin.isatty():
        question = f"Remove {held} ({format_size(before.disk.used)}) from {folder.directory}?"
        click.confirm(_output.printable(question), abort=True, err=True)
    with open_without_tiers(folder) as cache:
        cache.clear()
        freed = max(0, before.disk.used - cache.stats().disk.used)
    fields = {"ok": True, "exists": True, "directory": folder.directory}
    text = f"Removed {held} from {folder.directory}, freeing {format_size(freed)} on disk."
    return _output.result(as_json, {**fields, "entries": entries, "freed_bytes": freed}, text)


def _as_prometheus(directory: str, found: Stats | None) -> str:
    """In its text format, version 0.0.4. `found` is None where there is no cache."""
    escaped = printable(directory).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    label = f'directory="{escaped}"'
    lines = _family("exists", "1 if the directory holds a cache.", {label: int(found is not None)})
    if found is not None:
        for field, name, text in _METRICS:
            lines += _family(name, text, {label: getattr(found, field)})
        for field, name, text in _TIER_METRICS:
            # The rest of the memory tier is known only to the process that has it.
            tiers = ["memory", "shared", "disk"] if field == "hits" else ["shared", "disk"]
            values = {f'{label},tier="{t}"': getattr(getattr(found, t), field) for t in tiers}
            lines += _family(name, text, values)
    return "\n".join(lines)


def _family(name: str, text: str, values: dict[str, int]) -> list[str]:
    kind = "counter" if name.endswith("_total") else "gauge"
    samples = [f"aiocache_{name}{{{labels}}} {value}" for labels, value in values.items()]
    return [f"# HELP aiocache_{name} {text}", f"# TYPE aiocache_{name} {kind}", *samples]
