"""What a file system asks of a blocking cache: folders, and many ranges or sizes at once."""

from __future__ import annotations

import glob
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from aiocache._core import listings
from aiocache._core.operations import Operations
from aiocache._core.runners import LoopRunner, drive
from aiocache._core.schedule.engine import Engine
from aiocache._process.tasks import each_of
from aiocache.errors import FetchError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused, refusal_of

T = TypeVar("T")

_AT_ONCE = 256


def each(
    operations: Operations,
    call: Callable[[Operations, T], Awaitable[Any]],
    items: Sequence[T],
    return_exceptions: bool = False,
) -> list[Any]:
    """`call(operations, item)` for all items, concurrently on the loop."""
    there = Operations(operations.handle, LoopRunner(operations.handle))

    async def work(item: T) -> Any:
        try:
            return await call(there, item)
        except Exception as error:
            if not return_exceptions:
                raise
            return error

    if not items:
        return []
    return drive(operations.runner.on_loop(lambda _: each_of(work, items, _AT_ONCE)))


def matching(operations: Operations, pattern: str) -> list[str]:
    """The URLs of the objects that match, which may be none."""
    try:
        return drive(listings.matches(operations, pattern))
    except NotFoundError:
        return []


def below(operations: Operations, folder: str) -> list[str]:
    """Every object under `folder`, by its name from there."""
    root, prefix = _split(operations, folder)
    start = root + prefix
    found = matching(operations, root + glob.escape(prefix))
    return [url[len(start) :] for url in found if url.startswith(start)]


def inside(operations: Operations, folder: str) -> list[str]:
    """The names of the objects in `folder`, and of its folders with their slash."""
    names = _names(operations, folder, any_one=False)
    return sorted({"".join(name.partition("/")[:2]) for name in names} - {"", "/"})


def is_folder(operations: Operations, url: str) -> bool:
    return bool(_names(operations, url, any_one=True))


def _names(operations: Operations, folder: str, *, any_one: bool) -> list[str]:
    """The object that some tools make to mark a folder has the name "".

    Such a listing is not kept. If it cannot be had, a kept one of everything below stands in.
    """
    root, prefix = _split(operations, folder)

    async def ask(engine: Engine) -> list[str]:
        names: list[str] = []
        async for page in engine.services.lister(root).pages(root, prefix, False):
            names += [key[len(prefix) :] for key in (*page.keys, *page.folders)]
            if any_one and names:
                break
        return names

    names = None
    try:
        if not operations.handle.settings.offline:
            names = drive(operations.runner.on_loop(ask))
    except NotFoundError:
        return []
    except (FetchError, Refused):
        pass
    return below(operations, folder) if names is None else names


def is_root(operations: Operations, url: str) -> bool:
    return not _split(operations, url)[1]


def _split(operations: Operations, folder: str) -> tuple[str, str]:
    schemes = operations.handle.settings.schemes
    try:
        schemes.check(urls.scheme(folder))
        return schemes.split(folder + "/")
    except Refused as refusal:
        raise refusal_of(folder, refusal) from refusal.__cause__
