"""Byte counts as people write and read them."""

from __future__ import annotations

import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d+(?:\.\d*)?(?:e\d{1,2})?|\.\d+)\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE)
_LARGEST = 1 << 62


def parse_size(value: int | float | str, name: str = "size") -> int:
    """Bytes for `512`, `"512MB"` (powers of 1000) or `"4 GiB"` (powers of 1024)."""
    number: float = -1
    if isinstance(value, str):
        if match := _SIZE.fullmatch(value.strip()):
            power = "kmgtp".index(match[2].lower()) + 1 if match[2] else 0
            number = float(match[1]) * (1024 if match[3] else 1000) ** power
    elif not isinstance(value, bool):
        number = value
    if not 0 <= number < _LARGEST or 0 < number < 1:
        raise ValueError(f'{name}={value!r} is not a size. Give bytes, or "512MB", "4 GiB" or 0.')
    return round(number)


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
