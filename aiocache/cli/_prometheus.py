"""`Stats` in Prometheus's text format, version 0.0.4."""

from __future__ import annotations

from aiocache.cli._output import printable
from aiocache.stores.upkeep import Stats

#: A field of `Stats`, its metric and the help. Those that end in `_total` are counters.
_WHOLE = [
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
_BY_TIER = [
    ("hits", "tier_hits_total", "Reads that the tier served."),
    ("evictions", "tier_evictions_total", "Entries evicted from the tier."),
    ("entries", "tier_entries", "Entries in the tier."),
    ("used", "tier_used_bytes", "Bytes that the tier takes."),
    ("pinned", "tier_pinned_bytes", "Dropped bytes that views or open files keep alive."),
    ("queued", "tier_queued_bytes", "Bytes of the budget that transfer queues have taken."),
    ("budget", "tier_budget_bytes", "The most bytes that the tier may take."),
]


def exposition(directory: str, found: Stats | None) -> str:
    """`found` is None where there is no cache."""
    escaped = printable(directory).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    label = f'directory="{escaped}"'
    lines = _family("exists", "1 if the directory holds a cache.", {label: int(found is not None)})
    if found is not None:
        for field, name, text in _WHOLE:
            lines += _family(name, text, {label: getattr(found, field)})
        for field, name, text in _BY_TIER:
            # The rest of the memory tier is known only to the process that has it.
            tiers = ["memory", "shared", "disk"] if field == "hits" else ["shared", "disk"]
            values = {f'{label},tier="{t}"': getattr(getattr(found, t), field) for t in tiers}
            lines += _family(name, text, values)
    return "\n".join(lines)


def _family(name: str, text: str, values: dict[str, int]) -> list[str]:
    kind = "counter" if name.endswith("_total") else "gauge"
    samples = [f"aiocache_{name}{{{labels}}} {value}" for labels, value in values.items()]
    return [f"# HELP aiocache_{name} {text}", f"# TYPE aiocache_{name} {kind}", *samples]
