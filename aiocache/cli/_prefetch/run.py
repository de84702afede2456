"""One run of `prefetch`, from its sources to its verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from aiocache._sizes import format_size
from aiocache.cli import _output, _progress, _signals
from aiocache.cli._output import plural
from aiocache.cli._prefetch.failures import Failures
from aiocache.cli._prefetch.inputs import Feed, Source
from aiocache.cli._prefetch.workers import Crew, OnFailure
from aiocache.cli._progress import Counts
from aiocache.errors import CacheError


@dataclasses.dataclass(frozen=True)
class Job:
    sources: list[Source]
    #: The lists that the sources read, which `failures` must not overwrite.
    inputs: list[str]
    failures: str | None
    crew: Callable[[OnFailure], Crew]
    #: None shows no progress.
    log_interval: float | None


def run(job: Job, as_json: bool) -> int:
    began = time.monotonic()
    failures, feed = Failures(job.failures, job.inputs), Feed(job.sources)
    ending: BaseException | None = None
    complete = False
    try:
        with contextlib.closing(job.crew(failures.add)) as crew, contextlib.closing(feed):
            try:
                with _watching(job, crew, feed):
                    crew.run(feed.batches())
            except (_signals.Stopped, CacheError) as error:
                ending = error
        ending = ending or feed.error
        complete = ending is None
    finally:
        failures.close(complete=complete)
    if not isinstance(ending, _signals.Stopped | CacheError | OSError | ValueError | None):
        raise ending
    return _conclude(crew, failures, ending, time.monotonic() - began, as_json)


@contextlib.contextmanager
def _watching(job: Job, crew: Crew, feed: Feed) -> Iterator[None]:
    if job.log_interval is None:
        yield
        return
    tier, budget = crew.room.tier, crew.room.describe()
    measuring, warned = threading.Event(), threading.Event()

    def look() -> tuple[Counts, int | None]:
        counts = crew.counts()
        if not measuring.is_set():
            measuring.set()
            feed.measure()
        if not warned.is_set() and crew.is_overfull():
            warned.set()
            _output.remark(
                f"warning: more has been downloaded than the {tier} budget of"
                f" {budget} holds. To keep it all, start again with a larger --{tier}."
            )
        return counts, feed.total()

    with _progress.showing(look, job.log_interval):
        yield


def _conclude(
    crew: Crew,
    failures: Failures,
    ending: BaseException | None,
    seconds: float,
    as_json: bool,
) -> int:
    counts, verdict = crew.counts(), crew.verdict()
    ok = ending is None and verdict.ok and not counts.failed and not counts.not_kept
    fields: dict[str, Any] = {"ok": ok, "total": counts.done, **counts._asdict()}
    del fields["arriving"]
    fields.update(seconds=round(seconds, 3), **verdict.fields, failures=failures.first)
    lines = [_summary(counts, seconds), *verdict.lines]
    if failures.not_fitting:
        lines.append(_does_not_fit(failures.not_fitting, crew))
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
        _output.remark(_does_not_fit(failures.not_fitting, crew))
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


def _does_not_fit(count: int, crew: Crew) -> str:
    tier, budget = crew.room.tier, crew.room.describe()
    return (
        f"The set does not fit: {plural(count, 'object')} could not be kept. The {tier} budget is"
        f" {budget}. Raise it with --{tier}, or free some space."
    )
