"""Results go to stdout, as text or as JSON. Progress, remarks and errors go to stderr."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any, TextIO

from aiocache.cli._signals import Stopped
from aiocache.errors import CacheError

#: Exit statuses: the job was done but not all is well; the job could not be done as asked.
INCOMPLETE, UNUSABLE = 1, 2

#: The library's arguments as its messages write them, with the start of a value if one follows.
#: What is in quotes is the user's own text, and is matched only to be passed over.
_ARGUMENT = re.compile(
    r"""(?<!\S)(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|"""
    r"(?<![^\s(])(disk|shared|max_bytes|min_rate|stall_timeout|retries|per_host|rate|concurrency"
    r"|outage_timeout|revalidate_after|allow_pipe|cache_local|data_dir|encoding|delimiter)"
    r"=(?:True|([\w'\"-]))?"
)
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

#: Set while a progress bar is on the screen, to print above it.
above_bar: Callable[[str], None] | None = None


def result(as_json: bool, fields: Mapping[str, Any], text: str) -> None:
    say(json.dumps(fields) if as_json else printable(text))


def say(text: str) -> None:
    try:
        _write(sys.stdout, text)
    except BrokenPipeError:
        raise Stopped(signal.SIGPIPE) from None


def remark(text: str) -> None:
    """A log that has gone away is no reason to stop the work."""
    text = f"aiocache: {printable(text)}"
    with contextlib.suppress(OSError):
        above_bar(text) if above_bar else _write(sys.stderr, text)


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    try:
        stream.write(
            text.encode(stream.encoding, "backslashreplace").decode(stream.encoding) + "\n"
        )
        stream.flush()
    except OSError:
        # Else Python would try again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def printable(text: str) -> str:
    """Names and servers' replies must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def explain(error: BaseException) -> str:
    """The error's message, with the library's arguments named as this command's flags."""
    if isinstance(error, OSError) and not isinstance(error, CacheError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    text = str(error) or type(error).__name__
    return _ARGUMENT.sub(_as_flag, text)


def _as_flag(found: re.Match[str]) -> str:
    name, value = found.groups()
    return found[0] if name is None else f"--{name.replace('_', '-')} {value or ''}".rstrip()


def show_warning(message: Warning | str, *_where: object, **_more: object) -> None:
    remark(f"warning: {explain(Warning(message))}")


def error_as_json(message: str) -> None:
    if "--json" in sys.argv[1:]:
        with contextlib.suppress(OSError):
            say(json.dumps({"ok": False, "error": message}))


def plural(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or f'{one}s'}"
