"""What a file system asks of a blocking cache: folders, and many ranges or sizes at once."""

from __future__ import annotations

import glob
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from aiocache._core.client import Client, drive
from aiocache._process.tasks import each_of
from aiocache.errors import FetchError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused

T = TypeVar("T")

_AT_ONCE = 256


def each(
    client: Client,
    call: Callable[[Client, T], Awaitable[Any]],
    items: Sequence[T],
    return_exceptions: bool = False,
) -> list[Any]:
    """`call(client, item)` for all items, concurrently on the loop."""
    there = client.for_loop()

    async def work(item: T) -> Any:
        try:
            return await call(there, item)
        except Exception as error:
            if not return_exceptions:
                raise
            return error

    if not items:
        return []
    return drive(client.on_loop(lambda _: each_of(work, items, _AT_ONCE)))


def matching(client: Client, pattern: str) -> list[str]:
    """The URLs of the objects that match, which may be none."""
    try:
        return drive(client.matches(pattern))
    except NotFoundError:
        return []


def below(client: Client, folder: str) -> list[str]:
    """Every object under `folder`, by its name from there."""
    root, prefix = client.split(folder + "/")
    start = root + prefix
    found = matching(client, root + glob.escape(prefix))
    return [url[len(start) :] for url in found if url.startswith(start)]


def inside(client: Client, folder: str) -> list[str]:
    """The names of the objects in `folder`, and of its folders with their slash."""
    names = _names(client, folder, any_one=False)
    return sorted({"".join(name.partition("/")[:2]) for name in names} - {"", "/"})


def is_folder(client: Client, url: str) -> bool:
    return bool(_names(client, url, any_one=True))


def is_marker(client: Client, url: str) -> bool:
    """Whether this empty object is one of Azure's folders, which listings leave out."""
    if urls.scheme(url) not in urls.AZURE:
        return False
    if client.settings.offline:
        return is_folder(client, url)
    return "" not in drive(client.folder(*client.split(url), any_one=True))


def _names(client: Client, folder: str, *, any_one: bool) -> list[str]:
    """The object that some tools make to mark a folder has the name "".

    Such a listing is not kept. If it cannot be had, a kept one of everything below stands in.
    """
    root, prefix = client.split(folder + "/")
    names = None
    try:
        if not client.settings.offline:
            names = drive(client.folder(root, prefix, any_one=any_one))
    except NotFoundError:
        return []
    except (FetchError, Refused):
        pass
    return below(client, folder) if names is None else names


def is_root(client: Client, url: str) -> bool:
    return not client.split(url + "/")[1]
