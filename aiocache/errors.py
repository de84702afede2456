"""Errors, split by what the caller can do about them.

Each can be built from its message alone, which is how a DataLoader re-raises a worker's error.
The details are then read back from the text.
"""

from __future__ import annotations

import re

__all__ = [
    "CacheError",
    "CacheWarning",
    "CorruptDataError",
    "EvictedError",
    "FetchError",
    "FormatError",
    "NotFoundError",
    "OutageError",
]

_FETCH_DETAILS = re.compile(r"\[(?:status (\d+), )?(\d+) attempts?, (.*)\]$", re.MULTILINE)
_FORMAT_DETAILS = re.compile(r"^(?:[\w.]+Error: )?(.+?), (line|offset) (\d+): ", re.MULTILINE)


class CacheWarning(RuntimeWarning):
    """The cache goes on working, but more slowly or with other settings than were asked for."""


class CacheError(Exception):
    """Base of every error that aiocache raises about data, sources or storage."""


class FetchError(CacheError):
    """An object could not be read from its source. `url` has its secrets removed."""

    #: Whether it was given up early, for a reader that said it could do without the object.
    is_hasty = False

    def __init__(
        self, message: str, *, url: str | None = None, status: int | None = None, attempts: int = 1
    ) -> None:
        if url is not None:
            answer = "" if status is None else f"status {status}, "
            message = f"{message} [{answer}{attempts} attempt{'s' * (attempts != 1)}, {url}]"
        elif found := _FETCH_DETAILS.findall(message):
            code, count, url = found[-1]
            status, attempts = int(code) if code else None, int(count)
        super().__init__(message)
        self.url = url
        self.status = status
        self.attempts = attempts


class NotFoundError(FetchError, FileNotFoundError):
    """The source says that the object does not exist."""


class OutageError(FetchError):
    """The source as a whole is down, or only throttles. `on_error` never skips this error."""


class CorruptDataError(CacheError):
    """The bytes are not the expected ones, or the object changed while it was being read."""


class EvictedError(CacheError):
    """What a reference pointed to has been dropped and cannot be fetched again."""


class FormatError(CacheError):
    """A file is not what it should be. Names the `file`, and the `line` or byte `offset`."""

    def __init__(
        self,
        message: str,
        *,
        file: str | None = None,
        line: int | None = None,
        offset: int | None = None,
    ) -> None:
        if file is not None:
            where = "" if offset is None else f", offset {offset}"
            where = where if line is None else f", line {line}"
            message = f"{file}{where}: {message}"
        elif found := _FORMAT_DETAILS.findall(message):
            file, unit, number = found[-1]
            line, offset = (int(number), None) if unit == "line" else (None, int(number))
        super().__init__(message)
        self.file = file
        self.line = line
        self.offset = offset
