"""What `Cache` and `SyncCache` have in common: arguments, pickling, and ownership of a handle."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import ClassVar

from aiocache._core import settings
from aiocache._core.handle import Handle
from aiocache._core.operations import Operations
from aiocache._core.runners import LoopRunner, ThreadRunner, for_caller
from aiocache._core.settings import Policy, Settings, Size
from aiocache._process import fork
from aiocache.fetchers.options import HttpOptions
from aiocache.fetchers.urls import Url


class CacheBase:
    _runner_type: ClassVar[type[LoopRunner | ThreadRunner]]

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        memory: Size | None = None,
        shared: Size | None = None,
        disk: Size | None = None,
        policy: Policy = "lru",
        http: HttpOptions | None = None,
        revalidate_after: float | None = None,
        key: Callable[[str], str | bytes] | None = None,
        cache_local: bool = False,
        allow_pipe: bool = False,
        offline: bool = False,
    ) -> None:
        """Open the cache that `directory` names, making it if need be.

        Args:
            directory: By default $AIOCACHE_DIR, else the user's cache folder.
            memory: Budget of this process's own tier, in bytes or like "512MB". 0 turns it off.
            shared: Budget of the machine's shared-memory tier. It is stored with the cache, and
                None adopts what is stored. 0 turns the tier off for this handle alone.
            disk: Budget of the disk tier, likewise.
            policy: "lru", or "epoch" for data that is read once per epoch and may not fit.
            http: Limits, retries and credentials.
            revalidate_after: Seconds after which the source is asked whether an object has
                changed. None asks once in each job, and `math.inf` never.
            key: Maps a URL to its cache key, for mirrors or unusual signatures.
            cache_local: Also cache local paths, such as those on a slow network mount.
            allow_pipe: Let `pipe:command` URLs run their shell command.
            offline: Never touch the network. A miss is an error.
        """
        self.__setstate__(
            settings.check(
                directory, memory, shared, disk, policy, http, revalidate_after, key,
                cache_local, allow_pipe, offline,
            )
        )  # fmt: skip
        # Attaching now keeps the shared tier alive between one epoch's workers and the next's.
        self._handle.attach(quiet=False)

    def __getstate__(self) -> Settings:
        return self._handle.settings

    def __setstate__(self, state: Settings) -> None:
        self._handle = handle = Handle(state)
        self._operations = Operations(handle, for_caller(self._runner_type, handle))
        fork.close_with(self, handle, handle.close)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.directory)!r})"

    @property
    def directory(self) -> Path:
        return Path(self._handle.settings.tier_config.directory)

    def hint(self, urls: Iterable[Url]) -> None:
        """Start fetching `urls` in the background, and return at once.

        These fetches yield to demand reads. Their failures are silent: a later read tries again
        and reports. At most 100,000 hints wait at a time, and more are dropped.
        """
        self._operations.hint(urls)
