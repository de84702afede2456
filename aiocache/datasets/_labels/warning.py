"""Warnings in a PaddleOCR job: letting them be heard, and the one for a sampler not wrapped."""

from __future__ import annotations

import logging
import sys
import warnings

from aiocache._process.shareable import SharedBuffer
from aiocache.errors import CacheWarning

#: Remote reads in a row, each at a new distance from the last, that show a shuffled order.
_CONVINCING = 4
_MESSAGE = (
    "Remote images are being read in an order that the dataset cannot foresee, so nothing is"
    " fetched ahead. Give the DataLoader"
    " batch_sampler=aiocache.datasets.Lookahead(batch_sampler, dataset)."
)
_IGNORE_ALL = ("ignore", None, Warning, None, 0)


def unsilence() -> None:
    """Importing PaddleOCR's operators turns every warning off. Turn ours on again, unless the user
    has said otherwise, by a filter for `CacheWarning` or by `-W ignore`."""
    if "ppocr" in sys.modules and _IGNORE_ALL in warnings.filters:
        own = [each for each in warnings.filters if each[2] is CacheWarning]
        if "ignore" not in sys.warnoptions:
            warnings.filterwarnings("default", category=CacheWarning)
        for action, message, _, module, line in reversed(own):
            text, place = (getattr(each, "pattern", each or "") for each in (message, module))
            warnings.filterwarnings(action, text, CacheWarning, place, line)  # type: ignore[arg-type]


class UnforeseenReads:
    """Is told of reads that had no look-ahead, and warns once over all of a dataset's workers."""

    def __init__(self, logger: logging.Logger | None) -> None:
        self._logger = logger
        self._warned = SharedBuffer(1)
        self._last, self._step, self._in_a_row = -1, 1, 0

    @property
    def has_warned(self) -> bool:
        return bool(self._warned.memory[0])

    def saw(self, index: int, *, remote: bool) -> None:
        step = index - self._last
        self._in_a_row = 0 if step in (0, 1, self._step) else self._in_a_row + remote
        self._last, self._step = index, step
        if self._in_a_row >= _CONVINCING and not self.has_warned:
            self._warned.memory[0] = 1
            if self._logger is not None:  # Its file is where PaddleOCR's users look.
                self._logger.warning(_MESSAGE)
            warnings.warn(_MESSAGE, CacheWarning, stacklevel=2)
