from __future__ import annotations

import numbers
import operator
import os
from collections.abc import Callable, Iterable
from typing import Any

from aiocache._core.keys import Url
from aiocache._sync import SyncCache
from aiocache.datasets._errors import ErrorPolicy, OnError
from aiocache.datasets._label_epochs import Epoch, Epochs, Share, key_of, quick_order
from aiocache.datasets._label_lines import Lines
from aiocache.datasets._label_reader import LabelFile
from aiocache.datasets._remote import RemoteDataset
from aiocache.datasets._shareable import check_epoch, position

_HIGHEST_RATIO = 1000


class LabelFileDataset(RemoteDataset):
    """A map-style dataset over files of `path<TAB>label` lines.

    An item is a dict with `img_path`, `label` and `image` (bytes), or `transform` of that dict.

    Args:
        label_files: One or more paths or URLs. A remote file cannot name local files or commands.
        data_dir: The folder or URL under which relative paths lie. By default the working
            directory, or for a remote label file the folder that it is in.
        ratios: Each epoch takes `round(n * ratio)` of a file's n lines. One number, or one a file.
        encoding: By default UTF-8, or UTF-16 or UTF-32 where the file shows it.
        shuffle: Mix the lines of all files anew for each epoch.
        seed: With the epoch, it decides the lines, their order, and the draws from lists of paths.
        cache: By default, the default cache with `policy="epoch"`.
        on_error: What to do when fetching or transforming a sample fails: "raise", "substitute"
            another sample, or a function of the exception that returns True to substitute.
    """

    def __init__(
        self,
        label_files: Url | Iterable[Url],
        *,
        data_dir: Url | None = None,
        ratios: float | Iterable[float] = 1.0,
        delimiter: str = "\t",
        encoding: str | None = None,
        shuffle: bool = False,
        seed: int = 0,
        cache: SyncCache | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        on_error: OnError = "raise",
    ) -> None:
        self._errors = ErrorPolicy(on_error, "substitute")
        self._shuffle, self._seed = shuffle, operator.index(seed)
        self.transform = transform
        given = [label_files] if isinstance(label_files, str | os.PathLike) else label_files
        files = [LabelFile(url, data_dir, delimiter, encoding) for url in given]
        if not files:
            raise ValueError("The list of label files is empty. Name at least one.")
        ratios = self._check_ratios(ratios, len(files))
        super().__init__(cache=cache)
        self._lines = Lines(files, self.cache)
        bounds = self._lines.bounds
        self._shares = list(map(Share, map(range, bounds, bounds[1:]), ratios))
        self._length = sum(share.taken for share in self._shares)
        if not self._length:
            raise ValueError(f"The ratios {ratios} take none of {bounds[-1]} lines. Raise them.")
        self._epochs = Epochs(self._length, bounds[-1])
        self._begin()

    def _check_ratios(self, given: float | Iterable[float], count: int) -> list[float]:
        several = isinstance(given, Iterable) and not isinstance(given, str)
        ratios: list[Any] = list(given) if several else [given] * count  # type: ignore[arg-type]
        if len(ratios) != count:
            raise ValueError(
                f"There are {len(ratios)} ratios for {count} label files. Give one for each file,"
                " or one number for all."
            )
        for ratio in ratios:
            if not (isinstance(ratio, numbers.Real) and 0 <= float(ratio) <= _HIGHEST_RATIO):
                raise ValueError(f"The ratio {ratio!r} is not a number from 0 to {_HIGHEST_RATIO}.")
        return list(map(float, ratios))

    def _begin(self) -> None:
        """Not through `set_epoch`, which a subclass may extend with what it has yet to set up."""
        LabelFileDataset.set_epoch(self, 0)

    def set_epoch(self, epoch: int) -> None:
        """Draw this epoch's lines and order. Workers follow at once, persistent ones too."""
        key = key_of(self._seed, epoch := check_epoch(epoch))
        self._epochs.publish(epoch, key, quick_order(self._shares, self._shuffle, key), None)

    def __len__(self) -> int:
        return self._length

    def urls_for(self, index: int) -> list[str]:
        return [self._sample(self._epochs.current(), position(index, self._length))[0]]

    def __getitem__(self, index: int) -> Any:
        epoch, transform = self._epochs.current(), self.transform
        return self._errors.load(
            lambda index: self._load(epoch, index, transform),
            position(index, self._length),
            self._length,
            self.cache,
        )

    def _sample(self, epoch: Epoch, index: int) -> tuple[str, str]:
        return self._lines.sample(epoch.lines[index], epoch.draw(index))

    def _load(
        self, epoch: Epoch, index: int, finish: Callable[[dict[str, Any]], Any] | None
    ) -> Any:
        try:
            url, label = self._sample(epoch, index)
            item = {"img_path": url, "label": label, "image": self.cache.get(url)}
            return item if finish is None else finish(item)
        except Exception as error:
            note = "The sample is in {}, line {}.".format(*self._lines.place(epoch.lines[index]))
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
            raise
