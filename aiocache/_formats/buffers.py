"""A user's value as bytes."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from aiocache.stores.log.records import LARGEST_PACKED


def flatten(data: Any) -> bytes | memoryview:
    if type(data) is bytes:
        return data
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        raise TypeError(
            f"A value must be bytes or another buffer, not {type(data).__name__}. Encode it first."
        ) from None
    if "O" in re.sub(r":[^:]*:", "", view.format):
        raise TypeError("An array of Python objects holds only addresses. Encode them first.")
    if view.nbytes > LARGEST_PACKED and view.c_contiguous:
        with contextlib.suppress(TypeError, ValueError):  # Only plain formats can be cast.
            return view.cast("B")
    return view.tobytes()
