from __future__ import annotations

import copy
import numbers
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from aiocache._process.shareable import check_epoch, is_starting_worker, position
from aiocache._sync import SyncCache
from aiocache.datasets._frameworks import callers, wrapping
from aiocache.datasets._labels.epochs import (
    Epoch,
    Epochs,
    FileLines,
    default_order,
    key_of,
    split_lines,
)
from aiocache.datasets._labels.parse import Extra, LabelFile
from aiocache.datasets._labels.table import LabelTable
from aiocache.datasets._nesting import is_subset
from aiocache.datasets._on_error import ErrorPolicy, OnError
from aiocache.datasets._order.permutation import Ints
from aiocache.datasets._passes import EpochCounter, Moves, Tally
from aiocache.datasets._remote import RemoteDataset
from aiocache.fetchers.urls import Url, identity

_HIGHEST_RATIO = 1000
#: A split is looked for whenever the draw or the caller changes, and once in so many reads.
_UNCHECKED = 64
_USE_SPLIT = "Use `train, validation = dataset.split([0.9, 0.1])`, which divides the lines."
_OVERTAKEN = (
    "A second iterator over this loader has moved the dataset to the next epoch, so the rest of"
    " this pass would repeat some samples and miss others. To look at a batch in mid-epoch, use a"
    " second loader."
)


class LabelFileDataset(RemoteDataset):
    """A map-style dataset over files of `path<TAB>label` lines.

    An item is a dict with `img_path`, `label` and `image` (bytes), or `transform` of that dict.

    Args:
        label_files: One or more paths or URLs. A remote file cannot name local files or commands.
        data_dir: The folder or URL under which relative paths lie. By default the working
            directory, or for a remote label file the folder that it is in.
        ratios: Each epoch takes `round(n * ratio)` of a file's n lines. One number, or one a file.
        extra_columns: "ignore" ends a label at the next delimiter, and "keep" does not. By default
            a tab in a label is an error, and any other delimiter is kept.
        encoding: By default UTF-8, or what a byte-order mark says.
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
        extra_columns: Extra = None,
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
        files = [LabelFile(url, data_dir, delimiter, encoding, extra_columns) for url in given]
        if not files:
            raise ValueError("The list of label files is empty. Name at least one.")
        ratios = self._check_ratios(ratios, len(files))
        super().__init__(cache=cache)
        self._label_table = LabelTable(files, self.cache)
        bounds = self._label_table.bounds
        self._take(list(map(FileLines, map(range, bounds, bounds[1:]), ratios)))

    def _take(self, files: list[FileLines]) -> None:
        self._file_lines, self._length = files, sum(file.taken for file in files)
        if not self._length:
            ratios, lines = [each.ratio for each in files], sum(len(each.lines) for each in files)
            raise ValueError(f"The ratios {ratios} take none of {lines} lines. Raise them.")
        self._moves = self._redraws()
        self._repeats = any(file.ratio > 1 for file in files)
        self._checked, self._reads = (0, 0, 0), 0
        self._epochs = Epochs(self._length, self._label_table.bounds[-1])
        self._begin()
        #: Whether the user chooses the epochs.
        self._is_manual = False
        #: The epoch that a pass last drew lines for, and the latest pass that relies on them.
        self._drawn_for = 0
        self._active_pass: tuple[int, Tally] | None = None
        #: In a spawned worker, which cannot see its loader: as many indices as the sampler has.
        self._sampled: range | None = None

    def __getstate__(self) -> dict[str, Any]:
        indices = wrapping.indices_of(wrapping.calling_sampler()) if is_starting_worker() else None
        return {**vars(self), "_sampled": None if indices is None else range(len(indices))}

    def split(self, sizes: Iterable[float], *, seed: int = 0) -> list[Self]:
        """Datasets like this one that share no line, whatever their epochs.

        Args:
            sizes: Fractions that add up to 1, or numbers of lines that add up to all.
            seed: It alone decides which part a line is in.
        """
        parts = []
        for files in split_lines(
            self._file_lines, self._label_table.names(), sizes, operator.index(seed)
        ):
            parts.append(part := copy.copy(self))
            part._stand_alone()
            part._take(files)
        return parts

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
        self._epochs.publish(epoch, key, default_order(self._file_lines, self._shuffle, key), None)
        self._is_manual = True

    def _follow_epoch(self, counter: EpochCounter, moves: Moves) -> None:
        owner, tally = self._active_pass or (None, None)
        running = tally if tally and tally.is_live else None
        # A second loader must leave the dataset alone in the middle of the first one's pass.
        if not self._follows_loader() or (running and owner != id(counter)):
            return
        self._active_pass = (id(counter), counter.tally) if counter.tally else None
        if self._move_to(counter, moves):
            self._is_manual = False
            if running and self._moves:
                running.refusal = _OVERTAKEN

    def _follows_loader(self) -> bool:
        return not self._is_manual

    def _move_to(self, counter: EpochCounter, moves: Moves) -> bool:
        """Take up the counter's epoch. Returns whether the lines were drawn anew."""
        epoch, is_partial = counter.epoch, any(file.ratio % 1 for file in self._file_lines)
        if is_partial and moves is Moves.NEVER and epoch != self._drawn_for:
            raise ValueError(
                "With ratios, each epoch should draw other lines, but this sampler may rely on"
                " each index keeping its line. If it does not, call dataset.set_epoch(epoch)"
                " before each pass."
            )
        if epoch != self._drawn_for and (is_partial or moves is Moves.ALWAYS):
            self.set_epoch(epoch)
            self._drawn_for = epoch
            return True
        if epoch != self._epochs.current().number:
            self._epochs.rekey(epoch, key_of(self._seed, epoch))
        return False

    def _redraws(self) -> bool:
        return self._shuffle or any(file.ratio % 1 for file in self._file_lines)

    def _samples_now(self) -> Ints:
        return np.array(self._epochs.current().lines, np.int64)

    def _identity(self) -> object:
        files = [(file.ratio, xxh3_64_intdigest(file.numbers().data)) for file in self._file_lines]
        return self._label_table.checksum(), files, self._moves and self._seed

    def _check_fixed_indices(self) -> None:
        if any(file.ratio not in (0, 1) for file in self._file_lines):
            raise ValueError(
                "With ratios, a label dataset's indices do not stand for fixed lines, so a Subset"
                f" or a Mix cannot pick from it. {_USE_SPLIT} In a Mix, use weights for ratios."
            )

    def _crosses_indices(self) -> bool:
        """Whether one line has been at more than one index."""
        return self._repeats or (self._moves and self._epochs.draws > 1)

    def _check_no_subset(self) -> None:
        datasets = [self, *callers.reading_datasets()]
        indices = self._sampled or wrapping.indices_of(wrapping.calling_sampler())
        if any(map(is_subset, datasets)) or wrapping.is_partial(indices, datasets[-1]):
            raise ValueError(
                "Only some of this label dataset's indices are read, as after random_split, but"
                " each epoch moves the lines to other indices. So validation samples would be"
                f" trained on. {_USE_SPLIT} To split over ranks, use aiocache.torch.DataLoader."
            )

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        self._check_now_and_then()
        return super().__getitems__(indices)

    def _look_ahead_from(self, indices: Sequence[Any]) -> None:
        self._check_now_and_then()
        super()._look_ahead_from(indices)

    def _check_now_and_then(self) -> None:
        if self._crosses_indices():
            self._reads += 1
            now = self._epochs.draws, os.getpid(), id(callers.outside().f_code)
            if now != self._checked or not self._reads % _UNCHECKED:
                self._check_no_subset()
                self._checked = now

    def __len__(self) -> int:
        return self._length

    def urls_for(self, index: int) -> list[str]:
        return [self._sample(self._epochs.current(), position(index, self._length))[0]]

    def _origin_of(self, index: int) -> tuple[object, list[Url]]:
        url, label = self._sample(self._epochs.current(), position(index, self._length))
        return (identity(url), label), [url]

    def __getitem__(self, index: int) -> Any:
        epoch, transform = self._epochs.current(), self.transform
        return self._errors.load(
            lambda index: self._load(epoch, index, transform),
            position(index, self._length),
            self,
        )

    def _sample(self, epoch: Epoch, index: int) -> tuple[str, str]:
        return self._label_table.sample(epoch.lines[index], epoch.draw(index))

    def _load(
        self, epoch: Epoch, index: int, finish: Callable[[dict[str, Any]], Any] | None
    ) -> Any:
        try:
            url, label = self._sample(epoch, index)
            if finish is None:
                return {"img_path": url, "label": label, "image": self.cache.get(url)}
            return self._use(
                url, lambda data: finish({"img_path": url, "label": label, "image": data})
            )
        except Exception as error:
            note = "The sample is in {}, line {}.".format(
                *self._label_table.place(epoch.lines[index])
            )
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
            raise
