"""One run of `prefetch`, from its sources to its verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from typing import Any

from aiocache._sizes import format_size
from aiocache._sync import SyncCache
from aiocache.cli import _output, _process, _progress, _signals
from aiocache.cli._crew import Check, Crew, Solo
from aiocache.cli._failures import Failures
from aiocache.cli._feed import Feed, Source
from aiocache.cli._output import plural
from aiocache.cli._progress import Counts
from aiocache.errors import CacheError


@dataclasses.dataclass(frozen=True)
class Job:
    sources: list[Source]
    #: The lists that the sources read, which `failures` must not overwrite.
    inputs: list[str]
    failures: str | None
    processes: int
    #: None shows no progress.
    log_interval: float | None
    check: Check | None = None


def run(job: Job, cache: SyncCache, as_json: bool) -> int:
    began = time.monotonic()
    _refuse_to_keep_nothing(cache)
    _process.tune_for_downloads()
    failures, feed = Failures(job.failures, job.inputs), Feed(job.sources)
    ending: BaseException | None = None
    complete = False
    try:
        with contextlib.closing(_crew(job, cache, failures)) as crew, contextlib.closing(feed):
            try:
                with _watching(job, cache, crew, feed):
                    crew.run(feed.batches())
            except (_signals.Stopped, CacheError) as error:
                ending = error
        ending = ending or feed.error
        complete = ending is None
    finally:
        failures.close(complete=complete)
    if not isinstance(ending, _signals.Stopped | CacheError | OSError | ValueError | None):
        raise ending
    return _conclude(crew.counts(), failures, cache, ending, time.monotonic() - began, as_json)


def _crew(job: Job, cache: SyncCache, failures: Failures) -> Solo | Crew:
    if job.processes == 1:
        return Solo(cache, job.check, failures.add)
    return Crew(job.processes, cache, job.check, failures.add)


def _refuse_to_keep_nothing(cache: SyncCache) -> None:
    tiers = cache._handle.attach()
    unwritable = tiers.session.folder.problem is not None and tiers.disk is not None
    if unwritable and not cache.stats().disk.entries:
        raise CacheError(f"Nothing can be kept in {cache.directory}. Name another with --dir.")
    if tiers.disk is None and (tiers.shared is None or tiers.machine.members() == 1):
        raise CacheError(
            "The disk tier is off and no running job holds the shared tier, so nothing would"
            " outlast this command. Give --disk a size, and --dir a folder of your own."
        )


def _room(cache: SyncCache) -> tuple[str, int]:
    """The tier that has to hold the set, and its budget."""
    tiers = cache._handle.attach()
    log = tiers.disk or tiers.shared
    return "disk" if tiers.disk else "shared", log.budget() if log else 0


@contextlib.contextmanager
def _watching(job: Job, cache: SyncCache, crew: Solo | Crew, feed: Feed) -> Iterator[None]:
    if job.log_interval is None:
        yield
        return
    tier, budget = _room(cache)
    measuring, warned = threading.Event(), threading.Event()

    def look() -> tuple[Counts, int | None]:
        counts = crew.counts()
        if not measuring.is_set():
            measuring.set()
            feed.measure()
        if counts.downloaded_bytes > budget and not warned.is_set():
            warned.set()
            _output.remark(
                f"warning: more has been downloaded than the {tier} budget of"
                f" {format_size(budget)} holds. To keep it all, start again with a larger --{tier}."
            )
        return counts, feed.total()

    with _progress.showing(look, job.log_interval):
        yield


def _conclude(
    counts: Counts,
    failures: Failures,
    cache: SyncCache,
    ending: BaseException | None,
    seconds: float,
    as_json: bool,
) -> int:
    ok = ending is None and not counts.failed and not counts.not_kept
    fields: dict[str, Any] = {"ok": ok, "total": counts.done, **counts._asdict()}
    del fields["arriving"]
    fields.update(
        seconds=round(seconds, 3), directory=str(cache.directory), failures=failures.first
    )
    lines = [_summary(counts, seconds)]
    if failures.not_fitting:
        lines.append(_does_not_fit(failures.not_fitting, cache))
    if failures.count and failures.path and ending is None:
        lines.append(f"To try those again: --from {failures.path}")
    status = 0 if ok else _output.INCOMPLETE
    if isinstance(ending, _signals.Stopped):
        status, fields["error"] = ending.status, "Stopped. Run it again to fetch the rest."
        lines.append(fields["error"])
    elif ending is not None:
        status, fields["error"] = _output.UNUSABLE, _output.explain(ending)
        _output.remark(f"error: {fields['error']}")
    if as_json and failures.not_fitting:
        _output.remark(lines[1])
    if as_json or counts.done or status != _output.UNUSABLE:
        _output.result(as_json, fields, "\n".join(lines))
    return status


def _summary(counts: Counts, seconds: float) -> str:
    size = counts.downloaded_bytes
    flow = f" ({format_size(size)}, {format_size(size / seconds)}/s)" if size else ""
    return (
        f"{plural(counts.done, 'object')} in {seconds:.1f} s: {counts.downloaded:,} downloaded"
        f"{flow}, {counts.already_cached:,} already cached, {counts.failed:,} failed."
    )


def _does_not_fit(count: int, cache: SyncCache) -> str:
    tier, budget = _room(cache)
    return (
        f"The set does not fit: {plural(count, 'object')} could not be kept. The {tier} budget is"
        f" {format_size(budget)}. Raise it with --{tier}, or free some space."
    )
