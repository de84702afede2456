"""A profile in words, for the terminal and the head of the report: for each cause that matters,
the evidence and the setting to change."""

from __future__ import annotations

import math
import sqlite3
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from aiocache._sizes import KIB, format_size
from aiocache.profile import _metrics
from aiocache.profile._metrics import CAUSES, Host, Metrics

#: Waiting for less than this share of the time is not worth a change.
HEALTHY = 0.05
#: A cause is explained from this share of the waiting.
_MATTERS = 0.1
#: What a budget needs beyond its objects: a share for staging and segments, and bytes for each.
_HEADROOM, _PER_OBJECT = 1.15, 512

_PREFETCH = "fill the cache before the job with `aiocache prefetch`"

#: The evidence, the name of a setting, and the advice.
_Explanation = tuple[str, str, str]

_WIDTH, _DAMAGE_SHOWN = 96, 3


class Finding(NamedTuple):
    cause: str
    seconds: float
    evidence: str
    setting: str
    advice: str


def findings(database: sqlite3.Connection, metrics: Metrics) -> list[Finding]:
    waiting = metrics.waiting
    if waiting.share < HEALTHY:
        return []
    return [
        Finding(cause, seconds, *_explain(database, metrics, cause))
        for cause, seconds in waiting.causes.items()
        if seconds >= _MATTERS * waiting.seconds
    ]


def _explain(database: sqlite3.Connection, metrics: Metrics, cause: str) -> _Explanation:
    if cause in _OF_THE_MACHINE:
        return _OF_THE_MACHINE[cause](metrics)
    (name,) = database.execute(
        "SELECT host FROM blame JOIN requests r ON r.id = request WHERE cause = ?"
        " GROUP BY host ORDER BY sum(seconds) DESC",
        (cause,),
    ).fetchone()
    return _OF_A_HOST[cause](metrics, _metrics.host(database, name))


def _answers(host: Host) -> str:
    if not host.latency:
        return f"{host.name} served no request"
    return f"{host.name} takes {duration(host.latency[0])} to answer"


def _tight_limit(host: Host) -> tuple[str, int] | None:
    """A limit of the user's that the requests in flight came near."""
    if host.per_host and host.in_flight > host.per_host / 2:
        return "per_host", host.per_host
    # One host among several may have only half of `concurrency`.
    if host.concurrency and host.in_flight_per_process > host.concurrency / 4:
        return "concurrency", host.concurrency
    return None


def _latency(metrics: Metrics, host: Host) -> _Explanation:
    evidence = f"{_answers(host)}, with {host.in_flight:.0f} in flight on average."
    if limit := _tight_limit(host):
        return evidence, limit[0], f"{_raise(*limit)}, or leave it out."
    advice = (
        f"None of your limits held requests back. Either {_PREFETCH}, or make fewer round trips"
        f" with {_shards(metrics)}, or read from a nearer copy."
    )
    return evidence, "prefetch", advice


def _raise(setting: str, value: float) -> str:
    return f"Raise HttpOptions({setting}=...) above {value:g}"


def _shards(metrics: Metrics) -> str:
    return "larger shards" if "shards" in metrics.ahead else "tar shards"


def _bandwidth(metrics: Metrics, host: Host) -> _Explanation:
    speed = format_size(host.speed)
    evidence = (
        f"{host.name} sent {format_size(host.bytes)} at {speed}/s, with {host.in_flight:.0f} in"
        " flight on average."
    )
    rest = f"{_PREFETCH}, or store smaller samples, or read from a nearer copy."
    if limit := _tight_limit(host):
        advice = f"{_raise(*limit)}. If the link itself is full, {rest}"
        return evidence, limit[0], advice
    return evidence, "prefetch", f"Download before the job starts: {rest}"


def _throttling(metrics: Metrics, host: Host) -> _Explanation:
    if not host.throttled and host.rate:
        evidence = f"{host.name} refused nothing, but requests waited for rate={host.rate:g}."
        return evidence, "rate", f"{_raise('rate', host.rate)}, if the host allows."
    rate = min(host.served, 0.8 * host.rate) if host.rate else host.served
    evidence = (
        f"{host.name} refused {counted(host.throttled, 'attempt')} with 429, 503 or Retry-After,"
        f" and served {host.served:,.1f} requests a second to a machine."
    )
    advice = (
        f"Stay under its limit, starting from HttpOptions(rate={max(1, round(rate))}), or cap"
        f" per_host=. {_shards(metrics).capitalize()} need fewer requests."
    )
    return evidence, "rate", advice


def _lookahead(metrics: Metrics, host: Host) -> _Explanation:
    unhinted = metrics.hints < max(1, metrics.downloads / 2)
    if unhinted and metrics.ahead:
        what = "Reading shards" if "shards" in metrics.ahead else "cache.stream"
        evidence = f"{_answers(host)}. {what} looks ahead by itself, but not far enough for that."
        advice = f"Pass the next URLs to cache.hint(urls) sooner, or {_PREFETCH}."
        return evidence, "prefetch", advice
    if unhinted:
        evidence = f"{_answers(host)}, and most downloads began only when their bytes were needed."
        advice = (
            "Use aiocache.torch.DataLoader, or wrap the batch sampler in"
            " aiocache.datasets.Lookahead. Without a DataLoader, use"
            " cache.stream(urls) or cache.hint(urls)."
        )
        return evidence, "Lookahead", advice
    evidence = f"{_answers(host)}. Downloads began ahead of their reads, but not far enough."
    advice = (
        "Raise Lookahead(batches=...), or hint sooner. A small cache also holds look-ahead back:"
        " raise memory=."
    )
    return evidence, "batches", advice


def _errors(metrics: Metrics, host: Host) -> _Explanation:
    evidence = (
        f"{counted(host.requests, 'request')} to {host.name} took"
        f" {counted(host.retries, 'retry', 'retries')}, and {host.failed:,} failed for good."
    )
    if host.failed > host.retries:
        return evidence, "urls", "Check the URLs and credentials: failures are not cached."
    advice = "Check the server. If connections hang, lower HttpOptions(stall_timeout=...)."
    return evidence, "stall_timeout", advice


def _cache(metrics: Metrics) -> _Explanation:
    cache = max(metrics.caches, key=lambda each: each.repeat_bytes)
    evidence = (
        f"{counted(cache.repeat_downloads, 'download')} ({format_size(cache.repeat_bytes)}) fetched"
        f" what the cache had dropped. The job reads {format_size(cache.working_set)}, and the"
        f" largest tier has {format_size(cache.budget)}."
    )
    needed = cache.working_set * _HEADROOM + cache.objects * _PER_OBJECT + 256 * KIB
    if needed <= cache.budget:
        advice = (
            "That should fit. Raise it if other jobs share the cache, or give this one its own."
        )
        return evidence, cache.tier, advice
    advice = f'Set {cache.tier}="{_rounded_up(needed)}"'
    advice += "." if cache.tier == "disk" else ", or give disk= that much."
    if cache.rates:
        own, other = ("lru", "epoch") if cache.policy == "lru" else ("epoch", "lru")
        now, then = cache.rate_at_budget(own), cache.rate_at_budget(other)
        if then > now + 0.03:
            advice += (
                f' At the present size, policy="{other}" would hit {percent(then)} of repeat reads'
                f" in place of {percent(now)}."
            )
    return evidence, cache.tier, advice


def _rounded_up(size: float) -> str:
    power = min(4, int(math.log10(size / 10)) // 3)
    return f"{math.ceil(size / 1000**power)}{' kMGT'[power].strip()}B"


def _disk(metrics: Metrics) -> _Explanation:
    evidence = (
        f"The disk tier served {counted(metrics.reads['disk'], 'read')}. Local files and unpacking"
        " count here too."
    )
    advice = (
        "Raise shared= so that more is read from memory, move the cache to a faster disk, or add"
        " workers. For files on a slow mount, set cache_local=True."
    )
    return evidence, "shared", advice


def _other(metrics: Metrics) -> _Explanation:
    work = "starting workers, decoding or transforms" if metrics.waiting.who == "loop" else "CPU"
    evidence = f"No download was outstanding: the time went to {work}."
    advice = "Raise num_workers if cores are free, and set persistent_workers=True."
    return evidence, "num_workers", advice


_OF_A_HOST: dict[str, Callable[[Metrics, Host], _Explanation]] = {
    "latency": _latency,
    "bandwidth": _bandwidth,
    "throttling": _throttling,
    "lookahead": _lookahead,
    "errors": _errors,
}
_OF_THE_MACHINE: dict[str, Callable[[Metrics], _Explanation]] = {
    "cache": _cache,
    "disk": _disk,
    "other": _other,
}


def overview(metrics: Metrics) -> str:
    processes = counted(sum(metrics.endings.values()), "process", "processes")
    return (
        f"{duration(metrics.seconds)}, {processes}, {counted(sum(metrics.reads.values()), 'read')},"
        f" {counted(metrics.downloads, 'download')} ({format_size(metrics.downloaded_bytes)})"
    )


def headline(metrics: Metrics) -> str:
    waiting = metrics.waiting
    if not waiting.how_many:
        return "Nothing was read through a cache."
    one = "loop" if waiting.who == "loop" else "reader"
    who = f"The {one}" if waiting.how_many == 1 else f"{waiting.how_many:,} {one}s"
    return (
        f"{who} waited for data {percent(waiting.share)} of the time:"
        f" {duration(waiting.seconds)} of {duration(waiting.out_of)}."
    )


def verdict(metrics: Metrics, findings: list[Finding]) -> str:
    if findings:
        return f"The main cause is {CAUSES[findings[0].cause]}."
    return "Data is not what holds this job up. Change nothing." if metrics.waiting.how_many else ""


def notes(metrics: Metrics) -> list[str]:
    said = []
    if metrics.runs > 1:
        said.append(
            f"This folder holds {metrics.runs:,} runs, which are counted as one. To see what a"
            " change did, trace into an empty folder."
        )
    if metrics.waiting.who == "readers" and sum(metrics.endings.values()) > 1:
        said.append(
            "A DataLoader hides some of its workers' waits. To time the training loop itself,"
            " iterate over aiocache.profile.watch(loader)."
        )
    if count := metrics.endings.get("open"):
        processes = counted(count, "process", "processes")
        said.append(f"Killed or still running, and included up to the last event: {processes}.")
    if count := metrics.endings.get("cut"):
        processes = counted(count, "process", "processes")
        said.append(
            f"Tracing stopped early in {processes}, at AIOCACHE_TRACE_LIMIT or a full disk."
        )
    said += [f"Left out: {message}" for message in metrics.damage[:_DAMAGE_SHOWN]]
    if (more := len(metrics.damage) - _DAMAGE_SHOWN) > 0:
        said.append(f"Left out: {more:,} more damaged parts, listed in the table `damage`.")
    return said


def as_text(metrics: Metrics, findings: list[Finding]) -> str:
    waiting, explained = metrics.waiting, {finding.cause: finding for finding in findings}
    lines = [f"Traced {overview(metrics)}.", "", headline(metrics), verdict(metrics, findings), ""]
    for cause, seconds in waiting.causes.items():
        if (share := seconds / waiting.seconds) >= 0.01:
            lines.append(f"  {CAUSES[cause]:<22}{duration(seconds):>9}{percent(share):>7}")
        if finding := explained.get(cause):
            lines += _wrapped(finding.evidence, 6) + _wrapped(f"Change: {finding.advice}", 6)
    if total := sum(metrics.reads.values()):
        served = ", ".join(f"{tier} {percent(n / total)}" for tier, n in metrics.reads.items())
        lines += ["", f"Reads came from: {served}."]
    for note in notes(metrics):
        lines += _wrapped(note, 0)
    return "\n".join(lines)


def _wrapped(text: str, indent: int) -> list[str]:
    lines = textwrap.wrap(text, _WIDTH - indent, break_long_words=False, break_on_hyphens=False)
    return [" " * indent + line for line in lines]


def as_fields(metrics: Metrics, findings: list[Finding]) -> dict[str, Any]:
    waiting = metrics.waiting
    return {
        "seconds": metrics.seconds,
        "processes": sum(metrics.endings.values()),
        "waiting": {
            "who": waiting.who,
            "seconds": waiting.seconds,
            "share": waiting.share,
            "causes": {**dict.fromkeys(CAUSES, 0.0), **waiting.causes},
        },
        "findings": [finding._asdict() for finding in findings],
        "reads": metrics.reads,
        "downloads": metrics.downloads,
        "downloaded_bytes": metrics.downloaded_bytes,
        "notes": notes(metrics),
    }


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 600:
        return f"{seconds / 60:.0f} min"
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.0995 or 0.995 <= share < 0.9995 else f"{share:.0%}"


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or f'{one}s'}"
