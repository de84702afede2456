"""Removing objects by URL, prefix or pattern, which is matched against their stored names."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable

from aiocache._core import keys
from aiocache._core.keys import Keys
from aiocache._formats import braces
from aiocache.errors import FetchError
from aiocache.fetchers import urls
from aiocache.fetchers.globs import Glob, is_pattern
from aiocache.stores.inventory import Stored


def stands_for_many(url: str) -> bool:
    if urls.is_literal(url):
        return is_pattern(url) or "{" in url
    path = urls.named_part(url)
    is_path = urls.scheme(url) != "pipe" and path == url
    return is_path and (path.endswith("/") or bool(re.search(r"[*{[]", urls.split(path)[1])))


class Selection:
    """An archive stands for its members too. A URL with a query is known only by its key."""

    def __init__(
        self, handle_keys: Keys, patterns: Iterable[str], exact: Iterable[str] = ()
    ) -> None:
        self._handle_keys = handle_keys
        self._keys, self._names = set[bytes](), set[bytes]()
        self._prefixes: tuple[bytes, ...] = ()
        self._globs: list[tuple[bytes, Glob]] = []
        for pattern in patterns:
            with contextlib.suppress(FetchError):  # It may be an object's own name.
                self._add(pattern)
            for each in braces.expand(pattern):
                (self._add_pattern if stands_for_many(each) else self._add)(each)
        for url in exact:
            self._add(url)

    def _add(self, url: str) -> None:
        key = self._handle_keys.of_archive(url)
        self._keys.update((key, keys.outline(key)))
        if "?" not in urls.identity(url) or urls.is_literal(urls.outermost(url)):
            self._names.add(self._handle_keys.label(url)[:-1])

    def _add_pattern(self, pattern: str) -> None:
        name = self._handle_keys.label(pattern)[:-1]
        if not (wildcard := re.search(rb"[*?[]", name)):
            self._prefixes += (name if name.endswith((b"/", b"::")) else name + b"/",)
        else:
            self._globs.append((name[: wildcard.start()], Glob(_as_path(name))))

    def __call__(self, found: Stored) -> bool:
        if found.key in self._keys:
            return True
        name = found.name
        archive = name.partition(b"::")[0]
        if name in self._names or archive in self._names or name.startswith(self._prefixes):
            return bool(name)
        return any(
            name.startswith(start) and glob.select(map(_as_path, {name, archive}))
            for start, glob in self._globs
        )


def _as_path(name: bytes) -> str:
    return name.decode(errors="replace").replace("::", "::/")


def about_unnamed(count: int) -> str:
    return (
        f"{count:,} cached objects were stored by release 1.0.0, with no name for a prefix or a"
        " pattern to match. Name them by URL, or use `aiocache rm --unnamed`."
    )
