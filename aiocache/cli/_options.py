"""Flags that several subcommands share, and the cache that they describe."""

from __future__ import annotations

import csv
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import click

from aiocache._formats import text
from aiocache._sizes import parse_size
from aiocache.fetchers.options import HttpOptions

F = TypeVar("F", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


def _size(value: str) -> int:
    try:
        return parse_size(value)
    except ValueError:
        raise ValueError(f"{value!r} is not a size such as 512MB, '4 GiB' or 0.") from None


def _interval(value: str) -> float:
    if not 0.01 <= (seconds := float(value)) <= 86400:  # `click.FloatRange` lets nan through.
        raise ValueError(f"{value} is not from 0.01 to 86400 seconds.")
    return seconds


def size_option(flag: str, description: str) -> Callable[[F], F]:
    return click.option(flag, type=_size, metavar="SIZE", help=description)


def _number(flag: str, kind: type, description: str) -> Callable[[F], F]:
    """`HttpOptions` has the default, and checks the value."""
    default = getattr(HttpOptions(), flag[2:].replace("-", "_"))
    shown = "" if default is None else f" Default: {default:g}."
    return click.option(flag, type=kind, metavar="N", help=description + shown)


common = together(
    click.option(
        "--dir",
        "directory",
        type=click.Path(file_okay=False),
        help="The cache. Default: $AIOCACHE_DIR, else your cache folder.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the result as one line of JSON."),
)

progress = together(
    click.option("-q", "--quiet", is_flag=True, help="Show no progress."),
    click.option(
        "--log-interval",
        type=_interval,
        default=5.0,
        metavar="SECONDS",
        help="Time between lines of progress when stderr is not a terminal. Default: 5.",
    ),
)

fetching = together(
    size_option("--disk", "Budget of the disk tier, such as 2TB. It is stored with the cache."),
    size_option("--shared", "Budget of the shared-memory tier, likewise."),
    click.option(
        "--policy",
        type=click.Choice(["lru", "epoch"]),
        default="lru",
        help="When the cache is full, lru drops the oldest entries and epoch keeps them.",
    ),
    click.option(
        "--revalidate-after",
        type=float,
        metavar="SECONDS",
        help="Ask the source whether cached objects older than this have changed.",
    ),
    click.option("--cache-local", is_flag=True, help="Copy local files into the cache too."),
    click.option("--allow-pipe", is_flag=True, help="Let pipe: URLs run their shell command."),
    _number("--concurrency", int, "Requests in flight, per process."),
    _number("--per-host", int, "Requests in flight to one host, over all processes."),
    _number("--rate", float, "Requests a second to one host, over all processes."),
    _number("--retries", int, "Retries after a temporary failure. Default: 6."),
    _number(
        "--outage-timeout",
        float,
        "Seconds to wait for a host that goes down. Default: 600, or 0 with --retries.",
    ),
    _number("--stall-timeout", float, "Seconds to wait for a reply, or for more of it."),
    _number("--min-rate", float, "Bytes a second below which a download has stalled."),
    size_option("--max-bytes", "Refuse larger objects."),
    click.option(
        "--header",
        "headers",
        type=(str, str),
        multiple=True,
        metavar="ORIGIN HEADER",
        help="Send 'Name: value', or the lines of @FILE, to this origin and no other.",
    ),
    click.option("--ca-file", type=click.Path(exists=True), help="Trust this private authority."),
    click.option("--insecure", is_flag=True, help="Do not check certificates."),
)


def cache_arguments(flags: dict[str, Any]) -> dict[str, Any]:
    """Arguments for `SyncCache`, from `--dir` and the flags of `fetching`."""
    if flags["ca_file"] and flags["insecure"]:
        raise click.UsageError("Give --ca-file or --insecure, not both.")
    http = {field.name: flags.get(field.name) for field in dataclasses.fields(HttpOptions)}
    http["headers"] = _headers(flags["headers"])
    http["verify"] = flags["ca_file"] or not flags["insecure"]
    names = "directory disk shared policy revalidate_after cache_local allow_pipe"
    return {
        **{name: flags[name] for name in names.split()},
        "memory": 0,  # It would go with this process.
        "http": HttpOptions(**{name: value for name, value in http.items() if value is not None}),
    }


def _headers(given: list[tuple[str, str]]) -> dict[str, dict[str, str]]:
    headers: dict[str, dict[str, str]] = {}
    for origin, header in given:
        lines = [header]
        if header.startswith("@"):
            with open(header[1:], "rb") as file:
                lines = [line for line in text.lines(file, header[1:]) if line.strip()]
        for name, colon, value in (line.partition(":") for line in lines):
            if not colon or not origin.lower().startswith(("http://", "https://")):
                raise click.UsageError(
                    "--header takes an origin, then the header:"
                    " --header https://data.example.com 'Authorization: Bearer ...'"
                )
            headers.setdefault(origin, {})[name.strip()] = value.strip()
    return headers


_DELIMITERS = {"\\t": "\t", "tab": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def _delimiter(value: str) -> str:
    value = _DELIMITERS.get(value.lower(), value)
    if len(value) != 1 or value in '"\r\n':
        raise ValueError("it must be one character, or tab, space, comma or semicolon.")
    return value


def column_names(value: str) -> list[str]:
    names = next(csv.reader([value], skipinitialspace=True), [])
    if not names or len(set(names)) < len(names):
        raise ValueError("it must be different names with commas between them.")
    return names


text_files = together(
    click.option("--delimiter", type=_delimiter, metavar="CHAR", help="What separates columns."),
    click.option(
        "--names", type=column_names, metavar="A,B", help="The columns of a CSV with no header."
    ),
    click.option(
        "--quotes/--no-quotes", default=None, help="Whether quotes enclose cells, or are text."
    ),
    click.option(
        "--encoding", type=text.check_encoding, metavar="NAME", help="Such as gbk or cp1252."
    ),
)
