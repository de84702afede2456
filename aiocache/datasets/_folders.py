from __future__ import annotations

import bisect
import glob
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocache._core.client import Client, drive
from aiocache._process.shareable import Strings
from aiocache._sync import SyncCache
from aiocache.datasets._on_error import ErrorPolicy, OnError
from aiocache.datasets._remote import RemoteDataset
from aiocache.errors import NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.urls import Url

#: What macOS and Windows leave in folders and hide, though it has no leading dot.
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "icon\r"}
_PATHS_COMPARED = 2048


class FolderDataset(RemoteDataset):
    """A map-style dataset over a folder for each class. An item is `{"path", "bytes", "label"}`, or
    `transform` of that. `label` is an index into `classes`, and `path` starts at the class.

    Args:
        root: A local folder, a bucket's prefix, a zip file, or "zip://FOLDER::URL".
        extensions: Such as [".jpg", ".png"], in any case. By default every file is a sample.
        cache: By default, the default cache with `policy="epoch"`.
        on_error: As for `UrlDataset`.
    """

    def __init__(
        self,
        root: Url,
        *,
        extensions: Iterable[str] | str | None = None,
        cache: SyncCache | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        on_error: OnError = "raise",
    ) -> None:
        self._errors = ErrorPolicy(on_error, "substitute")
        super().__init__(cache=cache)
        root = urls.as_text(root)
        self._before, self._after, found = _list(root, Client.of(self.cache))
        endings = _endings(extensions)
        paths = sorted((p for p in found if "/" in p and p.lower().endswith(endings)), key=_order)
        if not paths:
            raise NotFoundError(
                "No folder in it holds a sample. Name the folder that has a folder for each class"
                + ", and check extensions=" * (extensions is not None),
                url=urls.redact(root),
            )
        counts = Counter(path.partition("/")[0] for path in paths)
        self.classes = list(counts)
        self.class_to_idx = {name: label for label, name in enumerate(counts)}
        self.transform = transform
        self._paths = Strings(paths)
        self._class_ends = list(itertools.accumulate(counts.values()))

    @property
    def targets(self) -> NDArray[np.int64]:
        """Every sample's label."""
        labels = np.arange(len(self._class_ends), dtype=np.int64)
        return np.repeat(labels, np.diff(self._class_ends, prepend=0))

    def __len__(self) -> int:
        return len(self._paths)

    def urls_for(self, index: int) -> list[str]:
        return [self._before + self._paths[self._paths.position(index)] + self._after]

    def __getitem__(self, index: int) -> Any:
        return self._errors.load(self._load, self._paths.position(index), self)

    def _identity(self) -> object:
        """Without the root: a copy elsewhere, or a zip of it, has the same data."""
        some = range(0, len(self._paths), len(self._paths) // _PATHS_COMPARED + 1)
        return [self._paths[index] for index in some]

    def _origin_of(self, index: int) -> tuple[object, list[Url]]:
        index = self._paths.position(index)
        label = bisect.bisect_right(self._class_ends, index)
        return (self._paths[index], label), [*self.urls_for(index)]

    def _contents(self) -> object:
        return [self._paths[index] for index in range(len(self))]

    def _load(self, index: int) -> Any:
        path, label = self._paths[index], bisect.bisect_right(self._class_ends, index)

        def item(data: bytes) -> Any:
            sample = {"path": path, "bytes": data, "label": label}
            return sample if self.transform is None else self.transform(sample)

        return self._use(self._before + path + self._after, item)


def _endings(extensions: Iterable[str] | str | None) -> tuple[str, ...]:
    if extensions is None:
        return ("",)
    given = [extensions] if isinstance(extensions, str) else extensions
    return tuple("." + each.lower().removeprefix(".") for each in given)


def _order(path: str) -> str:
    """By class, folder and name, as torchvision does. No name has a character below the joints."""
    folder, _, name = path.rpartition("/")
    return folder.replace("/", "\0\1", 1) + "\0\0" + name


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _list(root: str, client: Client) -> tuple[str, str, list[str]]:
    """What goes before and after a path to make its URL, and the paths that are not hidden."""
    is_path = urls.scheme(root) == "file"
    if is_path and os.path.isdir(folder := os.path.abspath(urls.local_path(root))):
        return os.path.join(folder, ""), "", list(_walk(folder, "", ()))
    if urls.is_member(root) and not urls.named_part(root).lower().endswith(".zip"):
        return _in_archive(*urls.split_member(root), client)
    if urls.is_literal(root) and not urls.named_part(root).lower().endswith(".zip"):
        start, prefix = client.split(root.removesuffix("/") + "/")
        return _below(start, prefix, "", client)
    before, after, paths = _in_archive("", root, client)
    # Zipping a folder puts that folder itself at the top.
    while len(tops := {p.partition("/")[0] for p in paths if "/" in p}) == 1:
        top = tops.pop() + "/"
        inner = [path[len(top) :] for path in paths if path.startswith(top)]
        if not any("/" in path for path in inner):
            break
        before, paths = before + top, inner
    return before, after, paths


def _in_archive(folder: str, archive: str, client: Client) -> tuple[str, str, list[str]]:
    if urls.scheme(archive) == "file":
        archive = urls.identity(archive)
    prefix = urls.member_name(folder.removesuffix("/") + "/")
    return _below(urls.ZIP, prefix, f"::{archive}", client)


def _below(start: str, prefix: str, after: str, client: Client) -> tuple[str, str, list[str]]:
    before = start + prefix
    found = drive(client.matches(start + glob.escape(prefix) + after))
    if not all(url.startswith(before) and url.endswith(after) for url in found):
        raise ValueError(f"{urls.redact(before + after)} is a pattern. Name one folder or archive.")
    paths = (url[len(before) : len(url) - len(after)] for url in found)
    return before, after, [path for path in paths if not any(map(_is_hidden, path.split("/")))]


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    """Links are followed, except those that lead back up."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not _is_hidden(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name
