"""`fetch=`: the URLs that a table's rows name."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from aiocache.datasets._labels.parse import BadLine, PathResolver
from aiocache.datasets._tables.catalog import Catalog
from aiocache.datasets._tables.layout import Row
from aiocache.errors import FormatError
from aiocache.fetchers import urls
from aiocache.fetchers.urls import Url

#: By key of an item: a URL, a list of them, or None for an empty cell.
Links = dict[str, Any]

_resolver = functools.lru_cache(4096)(PathResolver)


class LinkColumns:
    def __init__(self, fetch: Mapping[str, str], data_dir: Url | None) -> None:
        is_mapping = isinstance(fetch, Mapping)
        if not (is_mapping and all(isinstance(each, str) for each in (*fetch, *fetch.values()))):
            raise TypeError('fetch= maps a new key to the column of its URLs: {"image": "url"}.')
        self.columns = dict(fetch)
        self._data_dir = None if data_dir is None else urls.as_text(data_dir)
        _resolver("", self._data_dir)  # It refuses a command.

    def of(self, row: Row, number: int, catalog: Catalog) -> Links:
        file, line = catalog.place_of(number)
        try:
            table = catalog.urls[file]
            return {key: self._resolved(row.get(name), table) for key, name in self.columns.items()}
        except ValueError as error:
            message = f"row {line} {error}."
            raise FormatError(message, file=urls.redact(catalog.urls[file])) from None

    def _resolved(self, cell: Any, table: str) -> Any:
        if isinstance(cell, list):
            return [self._resolved(each, table) for each in cell]
        if not isinstance(cell, str | None):
            raise ValueError(f"has a value of type {type(cell).__name__} where fetch= needs a URL")
        if cell is None or not (cell := cell.strip()):
            return None
        try:
            return _resolver(table, self._data_dir).resolve(cell)
        except BadLine:
            raise ValueError(
                f"names {urls.redact(cell)[:200]}, but a remote table cannot name a local file or"
                " a command. Make data_dir a URL or, if you trust the table, download it and use"
                " your copy"
            ) from None


def urls_in(links: Any) -> list[str]:
    if isinstance(links, str | None):
        return [links] if links else []
    each = links.values() if isinstance(links, dict) else links
    return [url for link in each for url in urls_in(link)]
