"""What the PaddleOCR datasets need of PaddleOCR: its operators, its resize, and warnings that
are heard in its jobs.
"""

from __future__ import annotations

import copy
import logging
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from aiocache._process.shareable import SharedBuffer
from aiocache.errors import CacheError, CacheWarning

Operator = Callable[[Any], Any]

#: Remote reads in a row, each at a new distance from the last, that show a shuffled order.
_CONVINCING = 4
_MESSAGE = (
    "Remote images are being read in an order that the dataset cannot foresee, so nothing is"
    " fetched ahead. Give the DataLoader"
    " batch_sampler=aiocache.datasets.Lookahead(batch_sampler, dataset)."
)
_IGNORE_ALL = ("ignore", None, Warning, None, 0)


class Rejected(CacheError):
    """An operator returned None, which is how it says that a sample is of no use."""


def build_operators(
    transforms: Iterable[Any] | None, global_config: Mapping[str, Any]
) -> list[Operator]:
    return [
        each if callable(each) else _from_spec(each, global_config) for each in transforms or ()
    ]


def _from_spec(spec: Any, global_config: Mapping[str, Any]) -> Operator:
    if not isinstance(spec, Mapping) or len(spec) != 1:
        raise TypeError(
            f"The transform {spec!r} is neither a callable nor one operator's name with its"
            " arguments, like {'DecodeImage': {'img_mode': 'BGR'}}."
        )
    try:
        from ppocr.data.imaug import create_operators
    except ImportError as error:
        raise ImportError(
            f"PaddleOCR is needed to build the operator {next(iter(spec))}: {error}. Run from its"
            " folder or add that to PYTHONPATH, or give callables as transforms."
        ) from error
    # It writes the global settings into the spec.
    operator: Operator = create_operators(*copy.deepcopy(([dict(spec)], global_config)))[0]
    return operator


def run_operators(operators: Iterable[Operator], data: Any) -> Any:
    for operator in operators:
        if (data := operator(data)) is None:
            name = getattr(operator, "__name__", type(operator).__name__)
            raise Rejected(f"The operator {name} returned None.")
    return data


def opencv() -> Any:
    try:
        import cv2
    except ImportError as error:
        raise ImportError(
            f"MultiScaleDataSet needs OpenCV: {error}. Install aiocache-loader[ocr]."
        ) from error
    return cv2


def resize_and_pad(data: dict[str, Any], width: int, height: int) -> dict[str, Any]:
    """Make the image CHW float32 in [-1, 1], of this height, and padded on the right to `width`."""
    image, cv2 = data["image"], opencv()
    if not isinstance(image, np.ndarray):
        raise TypeError(
            f"The image is still {type(image).__name__}, and cannot be resized. Decode it in an"
            " operator before the last, such as DecodeImage."
        )
    used = min(width, math.ceil(height * image.shape[1] / image.shape[0]))
    resized = np.atleast_3d(cv2.resize(image, (used, height), interpolation=cv2.INTER_LINEAR))
    scaled = np.ascontiguousarray(resized.transpose(2, 0, 1), np.float32)
    scaled /= 255  # In these steps, the roundings are PaddleOCR's to the last bit.
    scaled -= 0.5
    padded = np.zeros((len(scaled), height, width), np.float32)
    np.multiply(scaled, 2, out=padded[:, :, :used])
    data["image"], data["valid_ratio"] = padded, used / width
    return data


def restore_warnings() -> None:
    """Importing PaddleOCR's operators turns every warning off. Turn ours on again, unless the user
    has said otherwise, by a filter for `CacheWarning` or by `-W ignore`."""
    if "ppocr" in sys.modules and _IGNORE_ALL in warnings.filters:
        own = [each for each in warnings.filters if each[2] is CacheWarning]
        if "ignore" not in sys.warnoptions:
            warnings.filterwarnings("default", category=CacheWarning)
        for action, message, _, module, line in reversed(own):
            text, place = (getattr(each, "pattern", each or "") for each in (message, module))
            warnings.filterwarnings(action, text, CacheWarning, place, line)  # type: ignore[arg-type]


class LookaheadCheck:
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
