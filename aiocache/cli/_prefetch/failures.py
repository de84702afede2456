"""What failed: a few lines for the screen, and all of it in a file that `--from` reads back.

The file is JSON Lines. It holds whole URLs, secrets included, so only its owner may read it. It is
written under another name and moved into place at the end, since it may be this run's own input.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple, TextIO

from aiocache._core.client import NotKept
from aiocache._formats import text
from aiocache.cli import _output
from aiocache.cli._url_lists.base import FAILURE_FORMAT, FAILURE_MARK
from aiocache.errors import CacheError, FormatError
from aiocache.fetchers import urls

_SHOWN, _KEPT = 10, 100
#: A spreadsheet that splits the line there would take the rest for a formula.
_FORMULA = re.compile(r"(?<=[,;])[=+@-]")


class Failure(NamedTuple):
    url: str
    sha256: str | None
    kind: str
    status: int | None
    error: str

    @classmethod
    def of(cls, url: str, digest: str | None, error: Exception) -> Failure:
        general = (each for each in (NotKept, FormatError) if isinstance(error, each))
        kind = next(general, type(error)).__name__
        return cls(url, digest, kind, getattr(error, "status", None), _output.explain(error))


class Failures:
    """`add` may be called from any thread."""

    def __init__(self, path: str | None, inputs: Iterable[str]) -> None:
        self.path = path
        #: The file that holds those of a whole run. A stream cannot be read back.
        self.kept_in: str | None = None
        #: The first few, without their secrets.
        self.first: list[dict[str, Any]] = []
        self.count = self.not_fitting = 0
        self._lock = threading.Lock()
        self._write_error: OSError | None = None
        self._temporary: str | None = None
        self._file = None if path is None else self._open(path, inputs)

    def _open(self, path: str, inputs: Iterable[str]) -> TextIO:
        if path.startswith(("/dev/std", "/dev/fd/")) or _is_special(path):
            return open(path, "a")
        _refuse_a_list(path, inputs)
        folder, name = os.path.split(os.path.realpath(path))
        try:
            descriptor, self._temporary = tempfile.mkstemp(".partial", f"{name[:100]}.", folder)
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"--failures {path}") from None
        return open(descriptor, "w")

    def add(self, failure: Failure) -> None:
        with self._lock:
            self.count += 1
            self.not_fitting += failure.kind == "NotKept"
            if len(self.first) < _KEPT:
                self.first.append(failure._replace(url=urls.redact(failure.url))._asdict())
            self._write(failure)
            number = self.count - self.not_fitting
        if failure.kind != "NotKept" and number <= _SHOWN + 1:
            more = "more have failed; " + ("see the file" if self.path else "--failures lists all")
            _output.remark(f"failed: {failure.error}" if number <= _SHOWN else f"{more}.")

    def _write(self, failure: Failure) -> None:
        if self._file is not None and self._write_error is None:
            line = json.dumps({**failure._asdict(), FAILURE_MARK: FAILURE_FORMAT})
            try:
                self._file.write(_FORMULA.sub(lambda m: f"\\u{ord(m[0]):04x}", line) + "\n")
            except OSError as error:
                self._write_error = error

    def close(self, *, complete: bool) -> None:
        """The failures of a run that was cut short never replace those of a whole one."""
        with self._lock:
            file, self._file = self._file, None
        if file is None or self.path is None:
            return
        try:
            file.close()
        except OSError as error:
            self._write_error = error
        if self._temporary is not None:
            self._move_into_place(self._temporary, self.path, complete)
        if self._write_error is not None:
            raise OSError(
                self._write_error.errno, self._write_error.strerror, f"--failures {self.path}"
            )

    def _move_into_place(self, temporary: str, path: str, complete: bool) -> None:
        if self._write_error is not None or not (complete or self.count):
            os.unlink(temporary)
        elif complete:
            os.replace(temporary, os.path.realpath(path))
            self.kept_in = path
        else:
            _output.remark(f"The run did not finish. Its failures so far are in {temporary}.")


def _is_special(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def _refuse_a_list(path: str, inputs: Iterable[str]) -> None:
    for source in inputs:
        with contextlib.suppress(OSError):
            same = os.path.samefile("/dev/stdin" if source == "-" else source, path)
            if same and not _holds_failures(path):
                raise ValueError(
                    f"--failures {path} would overwrite the list that is being read. Name another"
                    " file."
                )


def _holds_failures(path: str) -> bool:
    with open(path, "rb") as file:
        try:
            return f'"{FAILURE_MARK}"' in next(text.lines(file, path), f'"{FAILURE_MARK}"')
        except CacheError:
            return False
