"""For each cause that matters: the evidence, and the setting to change."""

from __future__ import annotations

import math
import sqlite3
from collections.abc import Callable
from typing import NamedTuple

from aiocache._sizes import KIB, format_size
from aiocache.profile import _hosts
from aiocache.profile._facts import Facts
from aiocache.profile._hosts import Host
from aiocache.profile._words import counted, duration, percent

#: Waiting for less than this share of the time is not worth a change.
HEALTHY = 0.05
#: A cause is explained from this share of the waiting.
_MATTERS = 0.1
#: What a budget needs beyond its objects: a share for staging and segments, and bytes for each.
_HEADROOM, _PER_OBJECT = 1.15, 512

_PREFETCH = "fill the cache before the job with `aiocache prefetch`"

#: The evidence, the name of a setting, and the advice.
_Said = tuple[str, str, str]


class Finding(NamedTuple):
    cause: str
    seconds: float
    evidence: str
    setting: str
    advice: str


def findings(database: sqlite3.Connection, facts: Facts) -> list[Finding]:
    waiting = facts.waiting
    if waiting.share < HEALTHY:
        return []
    return [
        Finding(cause, seconds, *_explain(database, facts, cause))
        for cause, seconds in waiting.causes.items()
        if seconds >= _MATTERS * waiting.seconds
    ]


def _explain(database: sqlite3.Connection, facts: Facts, cause: str) -> _Said:
    if cause in _OF_THE_MACHINE:
        return _OF_THE_MACHINE[cause](facts)
    (name,) = database.execute(
        "SELECT host FROM blame JOIN requests r ON r.id = request WHERE cause = ?"
        " GROUP BY host ORDER BY sum(seconds) DESC",
        (cause,),
    ).fetchone()
    return _OF_A_HOST[cause](facts, _hosts.host(database, name))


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


def _latency(facts: Facts, host: Host) -> _Said:
    evidence = f"{_answers(host)}, with {host.in_flight:.0f} in flight on average."
    if limit := _tight_limit(host):
        return evidence, limit[0], f"{_raise(*limit)}, or leave it out."
    advice = (
        f"No limit of yours held requests back. Either {_PREFETCH}, or make fewer round trips with"
        f" {_shards(facts)}, or read from a nearer copy."
    )
    return evidence, "prefetch", advice


def _raise(setting: str, value: float) -> str:
    return f"Raise HttpOptions({setting}=...) above {value:g}"


def _shards(facts: Facts) -> str:
    return "larger shards" if "shards" in facts.ahead else "tar shards"


def _bandwidth(facts: Facts, host: Host) -> _Said:
    speed = format_size(host.speed)
    evidence = (
        f"{host.name} sent {format_size(host.bytes)} at {speed}/s, with {host.in_flight:.0f} in"
        " flight on average."
    )
    rest = f"{_PREFETCH}, or store smaller samples, or read from a nearer copy."
    if limit := _tight_limit(host):
        advice = f"{_raise(*limit)}. If the link itself is full, {rest}"
        return evidence, limit[0], advice
    return evidence, "prefetch", f"Take the transfer off the job's time: {rest}"


def _throttling(facts: Facts, host: Host) -> _Said:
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
        f" per_host=. {_shards(facts).capitalize()} need fewer requests."
    )
    return evidence, "rate", advice


def _lookahead(facts: Facts, host: Host) -> _Said:
    unhinted = facts.hints < max(1, facts.downloads / 2)
    if unhinted and facts.ahead:
        what = "Reading shards" if "shards" in facts.ahead else "cache.stream"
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


def _errors(facts: Facts, host: Host) -> _Said:
    evidence = (
        f"{counted(host.requests, 'request')} to {host.name} took"
        f" {counted(host.retries, 'retry', 'retries')}, and {host.failed:,} failed for good."
    )
    if host.failed > host.retries:
        return evidence, "urls", "Check the URLs and credentials: failures are not cached."
    advice = "Check the server. If connections hang, lower HttpOptions(stall_timeout=...)."
    return evidence, "stall_timeout", advice


def _cache(facts: Facts) -> _Said:
    cache = max(facts.caches, key=lambda each: each.repeat_bytes)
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


def _disk(facts: Facts) -> _Said:
    evidence = (
        f"The disk tier served {counted(facts.reads['disk'], 'read')}. Local files and unpacking"
        " count here too."
    )
    advice = (
        "Raise shared= so that more is read from memory, move the cache to a faster disk, or add"
        " workers. For files on a slow mount, set cache_local=True."
    )
    return evidence, "shared", advice


def _other(facts: Facts) -> _Said:
    work = "starting workers, decoding or transforms" if facts.waiting.who == "loop" else "CPU"
    evidence = f"No download was outstanding: the time went to {work}."
    advice = "Raise num_workers if cores are free, and set persistent_workers=True."
    return evidence, "num_workers", advice


_OF_A_HOST: dict[str, Callable[[Facts, Host], _Said]] = {
    "latency": _latency,
    "bandwidth": _bandwidth,
    "throttling": _throttling,
    "lookahead": _lookahead,
    "errors": _errors,
}
_OF_THE_MACHINE: dict[str, Callable[[Facts], _Said]] = {
    "cache": _cache,
    "disk": _disk,
    "other": _other,
}
