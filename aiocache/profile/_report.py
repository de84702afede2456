"""The HTML report: one file, with no script, that loads nothing."""

from __future__ import annotations

import collections
import datetime
import importlib.resources
import itertools
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from html import escape

import numpy as np

from aiocache._sizes import format_size
from aiocache.profile import _charts, _metrics, _summary
from aiocache.profile._charts import Axis, Frame, Track, legend
from aiocache.profile._metrics import (
    CAUSES,
    MAX_HOSTS,
    Host,
    Metrics,
    Series,
    Values,
    accrued,
    process_names,
)
from aiocache.profile._replay import POLICIES, Replay
from aiocache.profile._summary import Finding, counted, duration, percent

_STEPS, _TRACK_STEPS = 60, 400
_MAX_LOOPS, _MAX_TRACKS, _MAX_CACHES, _SLOWEST = 16, 48, 4, 10


def render(database: sqlite3.Connection, metrics: Metrics, findings: list[Finding]) -> str:
    style = importlib.resources.files(__package__).joinpath("report.css").read_text()
    series = Series(database, metrics.seconds, _STEPS)
    began = datetime.datetime.fromtimestamp(metrics.began, datetime.UTC)
    sections = [
        _waiting(metrics, findings),
        _throughput(series),
        _tiers(series, metrics),
        _timeline(database, metrics),
        *map(_replay, metrics.caches[:_MAX_CACHES]),
        _hosts(metrics.hosts),
        _slowest(database),
    ]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta http-equiv="Content-Security-Policy"'
        " content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>aiocache profile</title><style>{style}</style></head><body>\n"
        f"<header><h1>aiocache profile</h1><p>{began:%Y-%m-%d %H:%M} UTC."
        f" {_summary.overview(metrics)}.</p></header>\n"
        f"<main>{''.join(sections)}</main></body></html>\n"
    )


def _section(name: str, title: str, *parts: str, wide: bool = False) -> str:
    kind = ' class="wide"' if wide else ""
    return f'<section id="{name}"{kind}><h2>{escape(title)}</h2>{"".join(parts)}</section>\n'


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    table = f"<table><thead>{row('th', heads)}</thead><tbody>{body}</tbody></table>"
    return f'<div class="scroll">{table}</div>'


def _waiting(metrics: Metrics, findings: list[Finding]) -> str:
    waiting = metrics.waiting
    shown = {c: s for c, s in waiting.causes.items() if s >= waiting.seconds / 100}
    bars = "".join(
        f'<i class="{cause}" style="width:{seconds / waiting.out_of:.2%}"></i>'
        for cause, seconds in shown.items()
    )
    keys = {cause: f"{CAUSES[cause]}, {duration(seconds)}" for cause, seconds in shown.items()}
    cards = "".join(
        f'<article class="{each.cause}"><h3>{CAUSES[each.cause].capitalize()}:'
        f" {percent(each.seconds / waiting.seconds)} of the waiting</h3>"
        f"<p>{escape(each.evidence)}</p><p><b>Change:</b> {escape(each.advice)}</p></article>"
        for each in findings
    )
    return _section(
        "waiting",
        f"{_summary.headline(metrics)} {_summary.verdict(metrics, findings)}",
        f'<div class="bar">{bars}</div>',
        legend({**keys, "alive": "not waiting"}),
        f'<div class="cards">{cards}</div>',
        *map(_note, _summary.notes(metrics)),
        wide=True,
    )


def _throughput(series: Series) -> str:
    lines = {"read": series.read_bytes(), "downloaded": series.downloaded_bytes()}
    title = "Throughput"
    chart = _charts.lines(title, series.edges, lines, lambda size: f"{format_size(size)}/s")
    note = _note("An object counts as read, whole, when it is asked for.")
    return _section("throughput", title, chart, legend({name: name for name in lines}), note)


def _tiers(series: Series, metrics: Metrics) -> str:
    title, total = "Reads by tier", max(1, sum(metrics.reads.values()))
    chart = _charts.stacked(title, series.edges, series.reads(), lambda rate: f"{rate:,.10g}/s")
    keys = {tier: f"{tier} {n:,} ({percent(n / total)})" for tier, n in metrics.reads.items()}
    moves = [
        f" {verb}: {', '.join(f'{tier} {n:,}' for tier, n in counts.items() if n)}."
        for verb, counts in (("Evicted from", metrics.evicted), ("Spilled to", metrics.spilled))
        if any(counts.values())
    ]
    note = _note(f"What was fetched ahead in time is a hit.{''.join(moves)}")
    return _section("tiers", title, chart, legend(keys), note)


def _timeline(database: sqlite3.Connection, metrics: Metrics) -> str:
    edges = np.linspace(0, max(metrics.seconds, 1e-3), _TRACK_STEPS + 1)
    readers = _metrics.readers(database)
    waited = dict(database.execute("SELECT process, sum(seconds) FROM blame GROUP BY process"))
    shown = sorted(sorted(readers, key=lambda each: -waited.get(each.process, 0))[:_MAX_TRACKS])
    tracks = list(itertools.islice(_loop_tracks(database, edges), _MAX_LOOPS))
    tracks += _reader_tracks(database, shown, edges)
    seen = {cause for track in tracks for cause, shares in track.waits.items() if shares.any()}
    keys = {name: label for name, label in {"loop": "loop waits", **CAUSES}.items() if name in seen}
    note = "The height is the share of each moment spent waiting."
    if any(track.is_open for track in tracks):
        note += " ✕ marks a process that was killed or is still running."
    if len(shown) < len(readers):
        note += f" These are the {len(shown)} of {len(readers):,} that waited longest."
    title = "Timeline per worker"
    chart = f'<div class="scroll">{_charts.timeline(title, edges, tracks)}</div>'
    keys["alive"] = "not waiting"
    return _section("timeline", title, chart, legend(keys), _note(note), wide=True)


def _loop_tracks(database: sqlite3.Connection, edges: Values) -> Iterator[Track]:
    for process, name in list(process_names(database).items()):
        if len(waits := _metrics.loop_waits(database, process)):
            waited = accrued(waits, waits[:, 1] - waits[:, 0], edges)
            shares = {"loop": np.diff(waited) / edges[1]}
            yield Track(f"loop in {name}", waits[0, 0], waits[-1, 1], shares, False)


def _reader_tracks(
    database: sqlite3.Connection, readers: list[_metrics.ReaderThread], edges: Values
) -> Iterator[Track]:
    names = process_names(database)
    endings = dict(database.execute("SELECT id, ending FROM processes"))
    threads = collections.Counter(reader.process for reader in readers)
    for process, thread, began, ended in readers:
        shares = np.diff(_metrics.blamed_until(database, process, thread, edges), axis=0) / edges[1]
        name = names[process] + (f" thread {thread}" if threads[process] > 1 else "")
        waits = dict(zip(CAUSES, shares.T, strict=True))
        yield Track(name, began, ended, waits, endings[process] == "open")


def _replay(cache: Replay) -> str:
    title = "Hit rate at other cache sizes"
    about = (
        f"{counted(cache.objects, 'object')}, {format_size(cache.working_set)}, on {cache.machine}"
        f' with {cache.tier}={format_size(cache.budget)} and policy="{cache.policy}".'
    )
    if cache.hit_rate is None:
        note = _note(
            f"{about} Nothing was read twice, so size made no difference. Trace two epochs."
        )
        return _section(f"replay-{cache.id}", title, note, wide=True)
    rows = [
        (
            format_size(size) + " (this run)" * (size == cache.budget),
            *(percent(cache.rates[name][n]) for name in POLICIES),
        )
        for n, size in enumerate(cache.sizes)
        if size == cache.budget
        or round(size / max(1, cache.working_set), 2) in (0.1, 0.3, 0.5, 0.7, 0.9, 1)
    ]
    keys = {**{name: name for name in POLICIES}, "actual": f"measured, {percent(cache.hit_rate)}"}
    chart = f"<div>{_replay_chart(title, cache, cache.hit_rate)}{legend(keys)}</div>"
    both = f'<div class="pair">{chart}{_table(("Size", *POLICIES), rows)}</div>'
    note = _note(f"{about} Rates are of the reads after an object's first, from a replay.")
    return _section(f"replay-{cache.id}", title, both, note, wide=True)


def _replay_chart(title: str, cache: Replay, measured: float) -> str:
    most = max(1, cache.working_set)
    frame = Frame(Axis(most, format_size), Axis(1, lambda share: f"{share:.0%}"))
    for name, rates in cache.rates.items():
        points = [each for each in zip(cache.sizes, rates, strict=True) if each[0] <= most]
        frame.line(name, *zip(*points, strict=True))
        for size, rate in points:
            frame.dot(name, size, rate, f"{name}, {format_size(size)}: {percent(rate)}")
    frame.dot("actual", min(most, cache.budget), measured, f"measured: {percent(measured)}", 5)
    return frame.svg(title)


def _hosts(hosts: list[Host]) -> str:
    heads = ("Host", "Median", "90%", "99%", "Requests", "Received", "Speed", "In flight")
    rows = [
        (
            host.name,
            *(list(map(duration, host.latency)) or ["-"] * 3),
            f"{host.requests:,}",
            format_size(host.bytes),
            f"{format_size(host.speed)}/s",
            f"{host.in_flight:.1f}",
            *(f"{count:,}" for count in (host.retries, host.throttled, host.failed)),
        )
        for host in hosts
    ]
    table = _table((*heads, "Retries", "Throttled", "Failed"), rows)
    note = _note(
        "From sending a request to its reply's headers, with connecting and redirects. Speed and"
        f" requests in flight are per machine, while it had any out. Up to {MAX_HOSTS} hosts."
    )
    parts = (table, note) if hosts else (_note("No request was made."),)
    return _section("hosts", "Latency per host", *parts, wide=True)


def _slowest(database: sqlite3.Connection) -> str:
    rows = database.execute(
        "SELECT url, sum(seconds), r.ended - r.began, bytes, retries, outcome FROM blame"
        f" JOIN requests r ON r.id = request GROUP BY request ORDER BY 2 DESC LIMIT {_SLOWEST}"
    ).fetchall()
    cells = [
        (url, duration(waited), duration(took), format_size(size), str(retries), outcome)
        for url, waited, took, size, retries, outcome in rows
    ]
    table = _table(
        ("URL, without its query", "Waited for", "Took", "Size", "Retries", "End"), cells
    )
    return _section("slowest", "Requests waited for longest", table, wide=True) if rows else ""
