"""Where Lightning's way of resuming a loader would lose or repeat samples."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from aiocache.datasets._frameworks import callers


def recount(trainer: Any, steps: int | None) -> None:
    """Lightning ends a resumed epoch by its own count of batches. With another global batch size
    that would cut the epoch short, or skip what is due at its end."""
    counts = trainer.fit_loop.epoch_loop.batch_progress.current
    if steps is not None and counts.processed:
        change = steps - counts.processed
        for name in ("ready", "started", "processed", "completed"):
            setattr(counts, name, max(0, getattr(counts, name) + change))


def _has_overlooked(trainer: Any) -> bool:
    """Lightning loads the states when it sets up its loaders. `estimated_stepping_batches` makes it
    do that before it has read the checkpoint, and it never comes back to them."""
    loop = trainer.fit_loop
    return bool(getattr(loop, "_combined_loader_states_to_load", None) and loop.restarting)


def load_overlooked_states(trainer: Any) -> None:
    if _has_overlooked(trainer):
        loop = trainer.fit_loop
        counts = loop.epoch_loop.batch_progress.current
        before = counts.ready
        loop._load_combined_loader_states()
        loop._data_fetcher.fetched += counts.ready - before


def check_nothing_overlooked() -> None:
    """For a loader with no length, whose first batch was taken when it was set up."""
    if (trainer := callers.lightning_trainer()) and _has_overlooked(trainer):
        raise ValueError(
            "This stream cannot be resumed: trainer.estimated_stepping_batches made Lightning start"
            " it before loading the checkpoint. Give the stream a length: for shards, a manifest or"
            " index=True."
        )


def batches_ahead(loader: Sized) -> int:
    """Lightning finds the end of a loader that has no length by staying a batch ahead."""
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return 1
    return 0
