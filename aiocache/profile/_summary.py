"""A profile in words, for the terminal and the head of the report."""

from __future__ import annotations

import textwrap
from typing import Any

from aiocache._sizes import format_size
from aiocache.profile._advice import Finding
from aiocache.profile._causes import CAUSES
from aiocache.profile._facts import Facts
from aiocache.profile._words import counted, duration, percent

_WIDTH, _DAMAGE_SHOWN = 96, 3


def overview(facts: Facts) -> str:
    processes = counted(sum(facts.endings.values()), "process", "processes")
    return (
        f"{duration(facts.seconds)}, {processes}, {counted(sum(facts.reads.values()), 'read')},"
        f" {counted(facts.downloads, 'download')} ({format_size(facts.downloaded_bytes)})"
    )


def headline(facts: Facts) -> str:
    waiting = facts.waiting
    if not waiting.how_many:
        return "Nothing was read through a cache."
    one = "loop" if waiting.who == "loop" else "reader"
    who = f"The {one}" if waiting.how_many == 1 else f"{waiting.how_many:,} {one}s"
    return (
        f"{who} waited for data {percent(waiting.share)} of the time:"
        f" {duration(waiting.seconds)} of {duration(waiting.out_of)}."
    )


def verdict(facts: Facts, findings: list[Finding]) -> str:
    if findings:
        return f"The main cause is {CAUSES[findings[0].cause]}."
    return "Data is not what holds this job up. Change nothing." if facts.waiting.how_many else ""


def notes(facts: Facts) -> list[str]:
    said = []
    if facts.runs > 1:
        said.append(
            f"This folder holds {facts.runs:,} runs, which are counted as one. To see what a change"
            " did, trace into an empty folder."
        )
    if facts.waiting.who == "readers" and sum(facts.endings.values()) > 1:
        said.append(
            "A DataLoader hides some of its workers' waits. To time the training loop itself,"
            " iterate over aiocache.profile.watch(loader)."
        )
    if count := facts.endings.get("open"):
        processes = counted(count, "process", "processes")
        said.append(f"Killed or still running, and included up to the last event: {processes}.")
    if count := facts.endings.get("cut"):
        processes = counted(count, "process", "processes")
        said.append(
            f"Tracing stopped early in {processes}, at AIOCACHE_TRACE_LIMIT or a full disk."
        )
    said += [f"Left out: {message}" for message in facts.damage[:_DAMAGE_SHOWN]]
    if (more := len(facts.damage) - _DAMAGE_SHOWN) > 0:
        said.append(f"Left out: {more:,} more damaged parts, listed in the table `damage`.")
    return said


def as_text(facts: Facts, findings: list[Finding]) -> str:
    waiting, explained = facts.waiting, {finding.cause: finding for finding in findings}
    lines = [f"Traced {overview(facts)}.", "", headline(facts), verdict(facts, findings), ""]
    for cause, seconds in waiting.causes.items():
        if (share := seconds / waiting.seconds) >= 0.01:
            lines.append(f"  {CAUSES[cause]:<22}{duration(seconds):>9}{percent(share):>7}")
        if finding := explained.get(cause):
            lines += _wrapped(finding.evidence, 6) + _wrapped(f"Change: {finding.advice}", 6)
    if total := sum(facts.reads.values()):
        served = ", ".join(f"{tier} {percent(n / total)}" for tier, n in facts.reads.items())
        lines += ["", f"Reads came from: {served}."]
    for note in notes(facts):
        lines += _wrapped(note, 0)
    return "\n".join(lines)


def _wrapped(text: str, indent: int) -> list[str]:
    lines = textwrap.wrap(text, _WIDTH - indent, break_long_words=False, break_on_hyphens=False)
    return [" " * indent + line for line in lines]


def as_fields(facts: Facts, findings: list[Finding]) -> dict[str, Any]:
    waiting = facts.waiting
    return {
        "seconds": facts.seconds,
        "processes": sum(facts.endings.values()),
        "waiting": {
            "who": waiting.who,
            "seconds": waiting.seconds,
            "share": waiting.share,
            "causes": {**dict.fromkeys(CAUSES, 0.0), **waiting.causes},
        },
        "findings": [finding._asdict() for finding in findings],
        "reads": facts.reads,
        "downloads": facts.downloads,
        "downloaded_bytes": facts.downloaded_bytes,
        "notes": notes(facts),
    }
