"""The `aiocache` command."""

from __future__ import annotations

import gc
import pkgutil
import sys
import warnings
from typing import NoReturn

import click

from aiocache import __version__
from aiocache.cli import _output, _signals
from aiocache.errors import CacheError

__all__ = ["main"]

_COMMANDS = {
    "prefetch": "_prefetch.command:prefetch",
    "index": "_index:index",
    "stats": "_maintenance:stats",
    "ls": "_contents:ls",
    "rm": "_contents:rm",
    "verify": "_maintenance:verify",
    "clear": "_maintenance:clear",
    "doctor": "_doctor:doctor",
    "profile": "_profile:profile",
    "capture-streams": "_capture:capture_streams",
}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="aiocache-loader %(version)s")
def _aiocache() -> None:
    """Fill, inspect and empty a cache of training data."""


def _load_commands() -> None:
    """Only the one that is being run. The help, and the reply to a misspelling, need them all."""
    for name in _COMMANDS.keys() & sys.argv[1:2] or _COMMANDS:
        _aiocache.add_command(pkgutil.resolve_name(f"{__name__}.{_COMMANDS[name]}"))


def main() -> NoReturn:
    _load_commands()
    gc.freeze()  # Modules are never garbage, and walking them slows every collection and the exit.
    warnings.showwarning = _output.show_warning
    try:
        _signals.stop_on_signals()
        status = _run()
    except _signals.Stopped as stop:
        status = stop.status
    sys.exit(status)


def _run() -> int:
    try:
        status: int | None = _aiocache.main(prog_name="aiocache", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        _output.error_as_json(error.format_message())
        return _output.UNUSABLE
    except click.Abort:
        return _output.INCOMPLETE
    except (CacheError, OSError, ValueError) as error:
        _output.remark(f"error: {_output.explain(error)}")
        _output.error_as_json(_output.explain(error))
        return _output.UNUSABLE
    return status or 0
