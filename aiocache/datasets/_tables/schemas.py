"""Whether the files of a table agree on its columns. No I/O."""

from __future__ import annotations

from aiocache.datasets._tables.layout import Kind, Layout
from aiocache.errors import FormatError

_NAMES_SHOWN = 20


class Schema:
    """Only the chosen `columns` count. Lines of JSON may have any keys and values."""

    def __init__(self, columns: list[str] | None) -> None:
        self._chosen = columns
        #: By column: its kind, and the first file that showed it.
        self._seen: dict[str, tuple[Kind, str]] = {}
        self._first: tuple[dict[str, Kind], str] | None = None
        self._lacking: tuple[str, str] | None = None

    def add(self, layout: Layout, shown: str) -> None:
        columns = layout.columns
        if not layout.rows or (self._first and columns == self._first[0]):
            return
        if layout.format != "jsonl":
            first, first_shown = self._first = self._first or (columns, shown)
            for name in [*first, *columns] if self._chosen is None else self._chosen:
                if name not in columns or name not in first:
                    self._lacking = self._lacking or (
                        name,
                        first_shown if name in columns else shown,
                    )
        for name, kind in columns.items():
            known, other = self._seen.setdefault(name, (kind, shown))
            if known is None:
                self._seen[name] = kind, shown
            elif (self._chosen is None or name in self._chosen) and not _agree(known, kind):
                raise FormatError(
                    f"its column {name!r} holds {_described(kind)}, but in {other} it holds"
                    f" {_described(known)}. Leave it out with columns=, or write all files with"
                    " one schema.",
                    file=shown,
                )

    def finish(self) -> list[str]:
        """The columns' names."""
        check_names(self._chosen or [], list(self._seen))
        if self._lacking:
            name, shown = self._lacking
            raise FormatError(
                f"it has no column {name!r}, which {self._seen[name][1]} has. Name those that all"
                " files have with columns=.",
                file=shown,
            )
        return list(self._seen if self._chosen is None else self._chosen)


def check_names(wanted: list[str], names: list[str]) -> None:
    for name in wanted if names else ():
        if name not in names:
            shown = ", ".join(repr(each[:60]) for each in names[:_NAMES_SHOWN])
            more = ", ..." * (len(names) > _NAMES_SHOWN)
            raise ValueError(f"The table has no column {name!r}. It has {shown}{more}.")


def _agree(one: Kind, other: Kind) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_agree(one[part], other[part]) for part in one)
    return one is None or other is None or bool(one == other)


def _described(kind: Kind) -> str:
    if not isinstance(kind, dict):
        return str(kind or "null")
    if list(kind) == ["[]"]:
        return f"[{_described(kind['[]'])}]"
    return "{" + ", ".join(f"{name}: {_described(part)}" for name, part in kind.items()) + "}"
