from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from aiocache._core.client import Client, drive
from aiocache._formats.text import check_encoding
from aiocache._process import fork
from aiocache._process.shareable import are_positions, position
from aiocache._process.tasks import each_of
from aiocache._sync import SyncCache
from aiocache.datasets._lookahead.plan import ANY_NUMBER
from aiocache.datasets._lookahead.scatter import ScatterWatch
from aiocache.datasets._lookahead.tracking import reading
from aiocache.datasets._on_error import ErrorPolicy, OnError
from aiocache.datasets._order.permutation import Ints
from aiocache.datasets._order.storage import Storage
from aiocache.datasets._remote import RemoteDataset
from aiocache.datasets._shards.specs import Shards
from aiocache.datasets._tables.access import RowAccess
from aiocache.datasets._tables.catalog import Catalog
from aiocache.datasets._tables.layout import Row, TextOptions
from aiocache.datasets._tables.links import LinkColumns, Links, urls_in
from aiocache.datasets._tables.listing import list_files, progress
from aiocache.datasets._tables.schemas import check_names
from aiocache.datasets._tables.unpacking import Unpacker
from aiocache.datasets._tolerance import host_shares
from aiocache.errors import FormatError
from aiocache.fetchers.http.dead_links import HostShares
from aiocache.fetchers.urls import Url, redact


class TableDataset(RemoteDataset):
    """A map-style dataset over Parquet, Arrow, JSON Lines, CSV or TSV files. An item is a dict of a
    row's plain Python values, or `transform` of that.

    Files that no manifest lists are counted here, once per machine. A row group is decoded once
    into the cache, where all workers take rows from it.

    Args:
        urls: A URL, path, pattern, folder or manifest, or a list of them.
        columns: The only ones to read. By default all.
        fetch: Like `{"image": "url"}`, which adds to each row, as "image", the bytes of the URL in
            its column "url". A remote table cannot name local files or commands.
        data_dir: The folder or URL under which the relative paths of `fetch` lie. By default the
            working directory, or for a remote table the folder that it is in.
        delimiter: Of CSV. By default the first lines decide between tab, comma, semicolon and bar.
        names: The columns of a CSV or TSV file that has no header.
        quotes: Whether double quotes enclose cells (True) or are ordinary text (False). By default
            they enclose cells, except in a TSV row that parses only with them as text.
        encoding: Of text. By default UTF-8, or what a byte-order mark says.
        cache: By default, the default cache with `policy="epoch"`.
        on_error: "raise", "substitute" another row, or a function of the exception that returns
            True to substitute. A file that is found bad or missing here is then left out.
    """

    def __init__(
        self,
        urls: Shards,
        *,
        columns: Iterable[str] | None = None,
        fetch: Mapping[str, str] | None = None,
        data_dir: Url | None = None,
        delimiter: str | None = None,
        names: Iterable[str] | None = None,
        quotes: bool | None = None,
        encoding: str | None = None,
        cache: SyncCache | None = None,
        transform: Callable[[Row], Any] | None = None,
        on_error: OnError = "raise",
    ) -> None:
        self._errors = ErrorPolicy(on_error, "substitute")
        self._links = LinkColumns(fetch, data_dir) if fetch else None
        self._options = options = text_options(delimiter, names, encoding)._replace(quotes=quotes)
        chosen = None if columns is None else checked_names(columns, "columns")
        linked = [*self._links.columns.values()] if self._links else []
        #: The columns that are read only for their URLs.
        self._hidden = [name for name in linked if chosen and name not in chosen]
        super().__init__(cache=cache)
        self.transform = transform
        files = list_files(
            self.cache, urls, options, lambda error: self._errors.passes_over(error, self.cache)
        )
        self._catalog = Catalog(files, chosen and [*dict.fromkeys(chosen + linked)])
        check_names(linked, self._catalog.names)
        #: The table's row at each index, if a filter has left some out.
        self._picks: Ints | None = None
        self._length = self._catalog.rows
        self._opened: _Opened | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def __len__(self) -> int:
        return self._length

    @property
    def columns(self) -> list[str]:
        """The names of the columns that are read. For JSON Lines, the keys in each file's first
        1,000 lines."""
        return [name for name in self._catalog.names if name not in self._hidden]

    def filter(self, keep: Callable[[Row], object], columns: Iterable[str]) -> Self:
        """A dataset like this one, of the rows for which `keep(row)` is true.

        Args:
            columns: Those that `keep` is given, and the only ones that are read now. They need not
                be among this dataset's.
        """
        catalog = self._catalog.with_columns(checked_names(columns, "columns"))
        client, picks = Client.of(self.cache), array("q")
        unpacker, groups = Unpacker(client, catalog), range(catalog.groups)
        with progress("Filtering", len(groups), "group", quiet=False) as advance:
            for first in groups[:: unpacker.at_once]:
                some = groups[first : first + unpacker.at_once]
                fetch = functools.partial(unpacker.fetch, client.for_loop())
                job = functools.partial(each_of, fetch, some, len(some))
                fetched = drive(client.on_loop(lambda _: job()))  # noqa: B023
                for group, records in zip(map(catalog.group, some), fetched, strict=True):
                    decode = drive(unpacker.file(client, group.file)).decode
                    picks.extend(self._kept(keep, decode, records, group.first_row))
                    advance()
        part, found = copy.copy(self), np.frombuffer(picks, np.int64)
        part._stand_alone()
        part._picks = found if self._picks is None else np.intersect1d(found, self._picks, True)
        part._length = len(part._picks)
        return part

    def _kept(
        self,
        keep: Callable[[Row], object],
        decode: Callable[[bytes], Row],
        records: Callable[[], Iterable[Iterable[Any]]],
        first_row: int,
    ) -> Iterator[int]:
        """The numbers of a group's rows that pass. `on_error` may leave out a bad row, or the rest
        of a group that cannot be read."""

        def each_record() -> Iterator[Any]:
            for run in records():
                yield from run

        every = each_record()
        for row in itertools.count(first_row):
            try:
                if (record := next(every, None)) is None:
                    return
                if keep(decode(bytes(record))):
                    yield row
            except FormatError as error:
                if not self._errors.passes_over(error, self.cache):
                    raise

    def urls_for(self, index: int) -> list[str]:
        """The URLs that `fetch=` downloads for this row. Finding them reads the row."""
        if self._links is None:
            return []
        number = self._row_at(position(index, self._length))
        return urls_in(self._links.of(self._row(number), number, self._catalog))

    def __getitem__(self, index: int) -> Any:
        if type(index) is not int or not 0 <= index < self._length:
            index = position(index, self._length)
        return self._errors.load(self._load, index, self)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """A small row takes less time to read than the calls around `__getitem__`."""
        is_plain = not (self._has_urls() or self._errors.substitutes or reading.is_led)
        if not is_plain or getattr(type(self).__getitem__, "__wrapped__", None) is not _GET_ITEM:
            return super().__getitems__(indices)
        if not are_positions(indices, self._length):
            return super().__getitems__(indices)
        numbers = indices if self._picks is None else self._picks[list(indices)].tolist()
        if self._read_state().has_missed:
            self._look_ahead_from(indices)
        rows = self._open().each(numbers, lambda number: self._missed(number, indices))
        return list(rows if self.transform is None else map(self.transform, rows))

    def _load(self, index: int) -> Any:
        if self._links is not None:
            return self._load_linked(self._row_at(index), self._links)
        row = self._row(self._row_at(index))
        return row if self.transform is None else self.transform(row)

    def _load_linked(self, number: int, columns: LinkColumns) -> Any:
        def fetched(link: Any) -> Any:
            if isinstance(link, list):
                return list(map(fetched, link))
            return link and self.cache.get(link)

        def item_of(row: Row, links: Links) -> Row:
            kept = {name: value for name, value in row.items() if name not in self._hidden}
            return kept | {key: fetched(link) for key, link in links.items()}

        links = columns.of(row := self._row(number), number, self._catalog)
        try:
            item = item_of(row, links)
            if self.transform is None:
                return item
            try:
                return self.transform(item)
            except Exception:
                refetch = Client.of(self.cache).refetch
                if True not in [drive(refetch(url)) for url in urls_in(links)]:
                    raise
            return self.transform(item_of(self._row(number), links))
        except Exception as error:
            file, line = self._catalog.place_of(number)
            note = f"The sample is in {redact(self._catalog.urls[file])}, row {line}."
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
            raise

    def _row_at(self, index: int) -> int:
        return index if self._picks is None else self._picks.item(index)

    def _row(self, number: int) -> Row:
        if (row := self._open().at_hand(number)) is not None:
            return row
        return self._missed(number, reading.batch if reading.dataset is self else ())

    def _missed(self, number: int, batch: Sequence[Any]) -> Row:
        """Until a row is missing, a batch does not look ahead."""
        opened, state = self._open(), self._read_state()
        if batch is not opened.batch or not len(batch):
            opened.batch = batch
            if len(batch) and not state.has_missed:
                state.has_missed = True
                self._look_ahead_from(batch)
            groups = self._groups_of(batch) or [self._catalog.group_of(number)]
            if not opened.unpacker.has_window:
                opened.scatter.saw(groups)
            if self._can_look_ahead():
                opened.expect(groups)
        return opened.read(number)

    def _open(self) -> _Opened:
        opened = self._opened
        if opened is None or opened.generation != fork.generation():
            opened = self._opened = _Opened(self.cache, self._catalog)
        return opened

    def _groups_of(self, indices: Sequence[Any]) -> list[int]:
        """What is no index is left for `__getitem__` to report."""
        try:
            if len(indices) == 1:
                return [self._catalog.group_of(self._row_at(position(indices[0], self._length)))]
            found = np.array(indices, np.int64).ravel()
        except (TypeError, ValueError, OverflowError, IndexError):
            return []
        if not len(found) or found.view(np.uint64).max() >= self._length:  # Or is negative.
            found = found[(found >= -self._length) & (found < self._length)] % max(1, self._length)
        return self._catalog.groups_of(found if self._picks is None else self._picks[found])

    def _has_urls(self) -> bool:
        return self._links is not None or type(self).urls_for is not TableDataset.urls_for

    def _urls_of(self, indices: Iterable[Any]) -> list[Url]:
        return super()._urls_of(indices) if self._has_urls() else []

    def _batch(self, indices: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        if self._links is not None and self._can_look_ahead():
            self._open().expect(self._groups_of(indices))
        return super()._batch(indices)

    def _can_look_ahead(self) -> bool:
        """Whether groups that are unpacked early will still be there when they are read."""
        unpacker = self._open().unpacker
        return unpacker.has_window or self._catalog.size <= unpacker.room()

    def _expect_blocks(self, indices: list[Any]) -> None:
        self._open().unpacker.has_window = True

    def _blocks_to_plan(self) -> Callable[[list[Any]], list[int]] | None:
        return None if self._has_urls() else self._groups_of

    def _hint(self, indices: list[Any]) -> None:
        opened, groups = self._open(), self._groups_of(indices)
        if not opened.unpacker.has_window and len(groups) > 1 and groups == sorted(groups):
            # A few hundred rows ahead would not give a group the time to arrive.
            size = self._catalog.group(groups[-1]).size
            ahead = min(opened.unpacker.at_once, Client.of(self.cache).tiers.holding_room() // size)
            last = min(groups[-1] + ahead, self._catalog.groups - 1)
            opened.expect([*groups, *range(groups[-1], last + 1)])
        elif self._can_look_ahead():
            opened.expect(groups)
        if self._has_urls():
            opened.coming = (opened.coming + indices)[-max(len(indices), self._room()) :]
            self._hint_urls(opened)

    def _hint_urls(self, opened: _Opened) -> None:
        """In order, as far as the rows have been unpacked."""
        is_ready, coming = functools.cache(opened.is_ready), opened.coming
        count = sum(1 for _ in itertools.takewhile(is_ready, self._groups_of(coming)))
        if count:
            opened.coming = coming[count:]
            super()._hint(coming[:count])

    def _room(self) -> int:
        return super()._room() if self._has_urls() else ANY_NUMBER

    def _host_shares(self) -> HostShares | None:
        """They are judged by one group, since rows from all over would unpack the whole table."""
        if not (self._errors.substitutes and self._has_urls() and self._length):
            return None
        if (state := self._read_state()).shares is None:
            group = self._catalog.group(self._catalog.group_of(self._row_at(0)))
            stop = group.first_row + group.rows
            count = stop if self._picks is None else int(self._picks.searchsorted(stop))
            state.shares = host_shares(Client.of(self.cache), count, self._urls_of)
        return state.shares or None

    def _downloads_blocks(self) -> bool:
        """Local files too need room for their unpacked groups."""
        return True

    def _storage(self) -> Storage:
        return self._catalog.storage._replace(picks=self._picks)

    def _recipe(self) -> object:
        return self.transform, self._catalog.columns, self._hidden, self._links, self._options

    def _origin_of(self, index: int) -> tuple[object, list[Url]]:
        number = self._row_at(position(index, self._length))
        file, row = self._catalog.place_of(number)
        opened = drive(self._open().unpacker.file(Client.of(self.cache), file))
        return (opened.name, row), [*self.urls_for(index)]

    def _contents(self) -> object:
        catalog = self._catalog
        return self._identity(), [catalog.file(number).version for number in range(len(catalog))]

    def _identity(self) -> object:
        picks = None if self._picks is None else xxh3_64_intdigest(self._picks.tobytes())
        return self._catalog.identity, picks


_GET_ITEM = vars(TableDataset.__getitem__)["__wrapped__"]


class _Opened(RowAccess):
    """With what this process knows of the order."""

    def __init__(self, cache: SyncCache, catalog: Catalog) -> None:
        super().__init__(Client.of(cache), catalog)
        self.scatter = ScatterWatch(cache, catalog.size, catalog.rows, catalog.groups, "row group")
        #: The latest batch that has missed.
        self.batch: Sequence[Any] = ()
        #: Indices whose URLs are to be fetched ahead, once their rows can be read.
        self.coming = list[Any]()


def checked_names(given: Iterable[str], option: str) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    if not names or not all(isinstance(name, str) for name in names) or len({*names}) < len(names):
        raise ValueError(f"{option}={given!r} must be one or more different names.")
    return names


def text_options(
    delimiter: str | None, names: Iterable[str] | None, encoding: str | None
) -> TextOptions:
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise ValueError(f"delimiter={delimiter!r} must be one character, like '\\t'.")
    names = None if names is None else checked_names(names, "names")
    return TextOptions(delimiter, names, encoding and check_encoding(encoding))
