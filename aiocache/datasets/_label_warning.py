"""The warning for a PaddleOCR job whose class was swapped but whose sampler was not wrapped."""

from __future__ import annotations

import logging
import warnings

from aiocache.datasets._shareable import SharedBuffer
from aiocache.errors import CacheWarning

#: Remote reads in a row, each at a new distance from the last, that show a shuffled order.
_CONVINCING = 4
_MESSAGE = (
    "Remote images are being read in an order that the dataset cannot foresee, so nothing is"
    " fetched ahead. Give the DataLoader"
    " batch_sampler=aiocache.datasets.Lookahead(batch_sampler, dataset)."
)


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
            if self._logger is not None:  # Importing PaddleOCR turns all of Python's warnings off.
                self._logger.warning(_MESSAGE)
            warnings.warn(_MESSAGE, CacheWarning, stacklevel=2)
