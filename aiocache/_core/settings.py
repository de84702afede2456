"""A handle's arguments, checked. They are all that a pickled handle holds."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from aiocache._sizes import parse_size
from aiocache.fetchers.options import HttpOptions
from aiocache.fetchers.registry import Schemes
from aiocache.stores import folder
from aiocache.stores.session import TierConfig

Size = int | float | str
Policy = Literal["lru", "epoch"]


class Job:
    """It begins when a handle is made, and again when a dataset is made on it. Workers inherit
    it."""

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self.began, self.name = time.time(), os.urandom(8).hex()

    def __getstate__(self) -> tuple[float, str, str, int, bytes]:
        return self.began, self.name, os.uname().nodename, os.getpid(), _start_of(os.getpid())

    def __setstate__(self, state: tuple[float, str, str, int, bytes]) -> None:
        began, self.name, host, pid, started = state
        self.began = min(began, time.time())  # It may come from another machine's clock.
        if host == os.uname().nodename and _start_of(pid) != started:
            self.begin()  # It was saved by a program that has ended.


def _start_of(pid: int) -> bytes:
    """When the process started, which tells it from a later one with its id."""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[19]
    return b""


@dataclass(frozen=True, slots=True)
class Settings:
    tier_config: TierConfig
    http: HttpOptions
    revalidate_after: float | None
    key: Callable[[str], str | bytes] | None
    cache_local: bool
    allow_pipe: bool
    offline: bool
    schemes: Schemes = field(default_factory=Schemes, compare=False, repr=False)
    job: Job = field(default_factory=Job, compare=False, repr=False)


def check(
    directory: str | os.PathLike[str] | None,
    memory: Size | None,
    shared: Size | None,
    disk: Size | None,
    policy: Policy,
    http: HttpOptions | None,
    revalidate_after: float | None,
    key: Callable[[str], str | bytes] | None,
    cache_local: bool,
    allow_pipe: bool,
    offline: bool,
) -> Settings:
    if policy not in ("lru", "epoch"):
        raise ValueError(f'policy={policy!r} is not known. Use "lru" or "epoch".')
    if http is not None and not isinstance(http, HttpOptions):
        raise TypeError(f"http must be an HttpOptions, not {type(http).__name__}.")
    if revalidate_after is not None and not revalidate_after >= 0:
        raise ValueError(f"revalidate_after={revalidate_after!r} must be 0 or more seconds.")
    if key is not None and not callable(key):
        raise TypeError("key must be a function from a URL to its cache key.")

    def size(name: str, value: Size | None) -> int | None:
        return None if value is None else parse_size(value, name)

    config = TierConfig(
        folder.resolve(directory),
        size("memory", memory),
        size("shared", shared),
        size("disk", disk),
        epoch=policy == "epoch",
        created=time.time(),
    )
    return Settings(
        config, http or HttpOptions(), revalidate_after, key, cache_local, allow_pipe, offline
    )
