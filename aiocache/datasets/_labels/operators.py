"""PaddleOCR's operators: building them, running them, and the resize that it puts among them."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from aiocache.errors import CacheError

Operator = Callable[[Any], Any]


class Rejected(CacheError):
    """An operator returned None, which is how it says that a sample is of no use."""


def build(transforms: Iterable[Any] | None, global_config: Mapping[str, Any]) -> list[Operator]:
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


def run(operators: Iterable[Operator], data: Any) -> Any:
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


def fit(data: dict[str, Any], width: int, height: int) -> dict[str, Any]:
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
