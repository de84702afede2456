"""Drop-ins for PaddleOCR's `SimpleDataSet` and `MultiScaleDataSet`. They need no Paddle."""

from __future__ import annotations

import contextvars
import functools
import itertools
import logging
import operator
import random
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocache._process.shareable import check_epoch, position
from aiocache._sync import SyncCache
from aiocache.datasets._labels import paddle
from aiocache.datasets._labels.dataset import LabelFileDataset
from aiocache.datasets._labels.epochs import Epoch, Numbers, key_of, paddleocr_order
from aiocache.datasets._labels.paddle import LookaheadCheck, Rejected, restore_warnings
from aiocache.datasets._on_error import ErrorPolicy
from aiocache.datasets._passes import EpochCounter, Moves
from aiocache.datasets._substitutes import MOST_SUBSTITUTES
from aiocache.errors import CacheError
from aiocache.fetchers.urls import scheme

__all__ = ["MultiScaleDataSet", "SimpleDataSet"]

#: Operators drop samples by design, such as all with a long text, and ranking by width puts those
#: side by side. So far more of them are passed over than of samples that fail.
_MOST_REJECTED = 1000
#: Draws that may be wasted in the search for one sample's extra samples.
_MOST_UNUSABLE = 250
#: What a draw is for. The extra samples take the numbers from the last on.
_SUBSTITUTES, _EXTRAS = 1, 2

#: The epoch and index of the sample being made, since `get_ext_data` takes no arguments.
_making = contextvars.ContextVar[tuple[Epoch, int] | None]("making", default=None)


class SimpleDataSet(LabelFileDataset):
    """PaddleOCR's dataset of that name, with the same order for a seed, reading through the cache.

    Args:
        config: PaddleOCR's whole configuration. It is left unchanged.
        mode: The section to use: "Train", "Eval" or "Test".
        logger: Told of the samples that are passed over, and of a lack of look-ahead.
        seed: Decides the lines and their order. With None they differ from run to run.
        cache: By default, the default cache with `policy="epoch"`.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        mode: str,
        logger: logging.Logger | None,
        seed: int | None = None,
        *,
        cache: SyncCache | None = None,
    ) -> None:
        settings = _required(config, mode, "dataset")
        self.mode, self.logger, self.seed = mode.lower(), logger, seed
        self.ops = paddle.build_operators(settings.get("transforms"), config.get("Global") or {})
        restore_warnings()
        self.ext_op_transform_idx = settings.get("ext_op_transform_idx", 2)
        self._lookahead_check = LookaheadCheck(logger)
        super().__init__(
            _required(config, mode, "dataset", "label_file_list"),
            data_dir=settings.get("data_dir") or None,
            ratios=1.0 if (ratios := settings.get("ratio_list")) is None else ratios,
            delimiter=settings.get("delimiter", "\t"),
            extra_columns="ignore",
            encoding=settings.get("encoding"),
            shuffle=_required(config, mode, "loader", "shuffle"),
            cache=cache,
        )
        self._errors = ErrorPolicy("substitute", "substitute", logger)
        self.need_reset = any(file.ratio < 1 for file in self._file_lines)

    def _recipe(self) -> object:
        return self.ops

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("data_idx_order_list", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        restore_warnings()  # Unpickling the operators has imported PaddleOCR.

    def _check_ratios(self, given: float | Iterable[float], count: int) -> list[float]:
        ratios = super()._check_ratios(given, count)
        if self.mode == "train" and max(ratios) > 1:
            raise ValueError(
                f"ratio_list holds {max(ratios)}, but PaddleOCR takes a line at most once. To take"
                " a file more often, name it again in label_file_list."
            )
        return [min(ratio, 1.0) for ratio in ratios]

    def _begin(self) -> None:
        self._reset(self.seed, None)

    def reset_data_lines(self, seed: int | None = None, epoch: int | None = None) -> None:
        """Draw the lines and their order anew. Workers follow at once, persistent ones too.

        The order follows `seed`, else `epoch`. A sample's `epoch` is `epoch`, else `seed`.
        """
        self._reset(seed, epoch)
        self.seed = seed

    def set_epoch(self, epoch: int) -> None:
        """The same as `reset_data_lines(epoch=epoch)`."""
        self.reset_data_lines(epoch=epoch)

    def _reset(self, seed: int | None, epoch: int | None) -> None:
        number = check_epoch((seed or 0) if epoch is None else epoch)
        seed = epoch if seed is None else seed
        seed = secrets.randbits(64) if seed is None else operator.index(seed)
        lines = paddleocr_order(self._file_lines, self.mode == "train", self._shuffle, seed)
        self._epochs.publish(number, key_of(seed, number), lines, self._rank(lines))
        self._is_manual = True
        self._last_pass: int | None = None

    def _follows_loader(self) -> bool:
        return self.mode == "train"

    def _move_to(self, counter: EpochCounter, moves: Moves) -> bool:
        """PaddleOCR's loop announces an epoch only if `need_reset`, yet its draws always differ."""
        epoch, last = counter.epoch, self._last_pass
        # Unseeded, each rank and each run would have other lines at the indices.
        is_unsettled = self.seed is None and last is None and counter.is_elastic
        is_due = is_unsettled or (self.need_reset and epoch != (last or 0))
        if redraws := is_due and moves is not Moves.NEVER and not self._is_manual:
            self._reset((self.seed or 0) + epoch, epoch)
        elif last not in (None, epoch):
            current = self._epochs.current()
            self._epochs.rekey(current.number, key_of(current.key, current.number))
        self._last_pass = epoch
        return redraws

    def _crosses_indices(self) -> bool:
        """In training, substitutes and extra samples come from anywhere."""
        return self.mode == "train" or super()._crosses_indices()

    def _redraws(self) -> bool:
        return self.mode == "train" or any(file.ratio < 1 for file in self._file_lines)

    def _rank(self, lines: Numbers) -> Numbers | None:
        return None

    @functools.cached_property
    def data_idx_order_list(self) -> list[int]:
        """The indices from 0 to `len(self) - 1`, as in PaddleOCR. It is made when first used."""
        return list(range(len(self)))

    def urls_for(self, index: int) -> list[str]:
        return self._urls_at(self._epochs.current(), position(index, self._length))

    def _urls_at(self, epoch: Epoch, index: int) -> list[str]:
        extras = itertools.islice(self._extras(epoch, index), self._extras_wanted())
        return [self._sample(epoch, each)[0] for each in (index, *extras)]

    def __getitem__(self, index: int) -> Any:
        index, ops = position(index, self._length), self.ops
        in_turn = self.mode != "train"
        return self._read(self._epochs.current(), range(self._length), index, in_turn, ops)

    def _read(
        self,
        epoch: Epoch,
        indices: Sequence[int],
        place: int,
        in_turn: bool,
        ops: Sequence[paddle.Operator],
    ) -> Any:
        """The sample at `indices[place]`, or else at the next place if `in_turn`, or any."""
        failures = 0

        def load(place: int) -> Any:
            nonlocal failures
            try:
                return self._make(epoch, indices[place], ops)
            except Exception as error:
                failures += not isinstance(error, Rejected)
                raise

        if not (self._looks_ahead() or self._lookahead_check.has_warned):
            url, _ = self._sample(epoch, indices[place])
            self._lookahead_check.saw(place, remote=scheme(url) != "file")
        others = self._substitutes(epoch, indices, place, in_turn)
        bounded = itertools.takewhile(lambda _: failures <= MOST_SUBSTITUTES, others)
        return self._errors.load(load, place, self, bounded)

    def _make(self, epoch: Epoch, index: int, ops: Sequence[paddle.Operator]) -> Any:
        def finish(data: dict[str, Any]) -> Any:
            token = _making.set((epoch, index))
            try:
                data["ext_data"] = self.get_ext_data()
            finally:
                _making.reset(token)
            return _operate(ops, epoch, data)

        return self._load(epoch, index, finish)

    def _substitutes(
        self, epoch: Epoch, indices: Sequence[int], place: int, in_turn: bool
    ) -> Iterator[int]:
        offsets: Sequence[int] = range(1, self._length)
        if not in_turn:
            generator = random.Random(epoch.draw(place, _SUBSTITUTES))
            offsets = generator.sample(offsets, min(len(offsets), _MOST_REJECTED))
        places = [(place + offset) % self._length for offset in offsets[:_MOST_REJECTED]]
        for tried, other in enumerate(places):
            if tried > 1 and tried & (tried - 1) == 0:  # A long search must not go one by one.
                coming = (indices[each] for each in places[tried : 2 * tried])
                self.cache.hint(url for index in coming for url in self._urls_at(epoch, index))
            yield other

    def get_ext_data(self) -> list[Any]:
        """The extra random samples that an operator asks for with `ext_data_num`."""
        if not (wanted := self._extras_wanted()):
            return []
        epoch, index = _making.get() or (self._epochs.current(), secrets.randbits(64))
        finish = functools.partial(_operate, self.ops[: self.ext_op_transform_idx], epoch)
        found, failures = [], 0
        for other in itertools.islice(self._extras(epoch, index), wanted + _MOST_UNUSABLE):
            try:
                data = self._load(epoch, other, finish)
            except Exception as error:
                failures += not isinstance(error, Rejected)
                if failures > MOST_SUBSTITUTES or not self._errors.passes_over(error, self.cache):
                    raise
                continue
            if _has_four_points(data):
                found.append(data)
                if len(found) == wanted:
                    return found
        raise CacheError(
            f"Only {len(found)} of {wanted} extra samples were found. The others drawn were dropped"
            " by an operator, or their polys do not have four points. Check the labels, or remove"
            " the operator that has ext_data_num."
        )

    def _extras_wanted(self) -> int:
        for op in self.ops:
            if (wanted := getattr(op, "ext_data_num", None)) is not None:
                return int(wanted)
        return 0

    def _extras(self, epoch: Epoch, index: int) -> Iterator[int]:
        """They follow from the index, which is what lets them be fetched ahead."""
        return (epoch.draw(index, purpose) % self._length for purpose in itertools.count(_EXTRAS))


class MultiScaleDataSet(SimpleDataSet):
    """Indexed by `(width, height, index, ratio)`, as PaddleOCR's `MultiScaleSampler` yields them.

    The image is resized, normalised and padded before the last operator. With `ds_width` in the
    configuration and a ratio, the index is a rank by aspect ratio and the ratio sets the width.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        mode: str,
        logger: logging.Logger | None,
        seed: int | None = None,
        *,
        cache: SyncCache | None = None,
    ) -> None:
        paddle.opencv()
        self.ds_width = _required(config, mode, "dataset").get("ds_width", False)
        self._shapes: tuple[Epoch, NDArray[np.float64], NDArray[np.intp]] | None = None
        super().__init__(config, mode, logger, seed, cache=cache)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_shapes": None}

    def _rank(self, lines: Numbers) -> Numbers | None:
        # Ties fall as they do in PaddleOCR only with numpy's default sort.
        return np.argsort(self._label_table.aspect_ratios()[lines]) if self.ds_width else None

    @property
    def wh_ratio(self) -> NDArray[np.float64]:
        """Width over height at each index of this epoch. It needs `ds_width`."""
        return self._current_shapes()[1]

    @property
    def wh_ratio_sort(self) -> NDArray[np.intp]:
        """This epoch's indices from the narrowest image to the widest. It needs `ds_width`."""
        return self._current_shapes()[2]

    def _current_shapes(self) -> tuple[Epoch, NDArray[np.float64], NDArray[np.intp]]:
        """Copies, since a sampler may keep them for longer than an epoch's slot stays the same."""
        if not self.ds_width:
            raise AttributeError("Aspect ratios are read only with ds_width: true in the config.")
        epoch = self._epochs.current()
        if self._shapes is None or self._shapes[0] is not epoch:
            ratios = self._label_table.aspect_ratios()[np.asarray(epoch.lines)]
            self._shapes = epoch, ratios, np.array(epoch.ranked, np.intp)
        return self._shapes

    def urls_for(self, index: Any) -> list[str]:
        epoch = self._epochs.current()
        _, _, indices, place = self._locate(epoch, index)
        return self._urls_at(epoch, indices[place])

    def __getitem__(self, index: Any) -> Any:
        epoch = self._epochs.current()
        width, height, indices, place = self._locate(epoch, index)
        fit = functools.partial(paddle.resize_and_pad, width=width, height=height)
        return self._read(epoch, indices, place, True, [*self.ops[:-1], fit, *self.ops[-1:]])

    def _locate(self, epoch: Epoch, index: Any) -> tuple[int, int, Sequence[int], int]:
        """The width and the height, then the indices in the order meant, and a place in them."""
        if not hasattr(index, "__len__") or len(index) not in (3, 4):
            raise TypeError(
                f"MultiScaleDataSet is indexed by (width, height, index, ratio), not {index!r}."
                " Use it with PaddleOCR's MultiScaleSampler, or use SimpleDataSet."
            )
        width, height, place, *ratio = index
        indices: Sequence[int] = range(self._length)
        if self.ds_width and ratio and ratio[0] is not None:
            width, indices = height * max(1, round(float(ratio[0]))), epoch.ranked
        if min(width, height) < 1:
            raise ValueError(f"The width and the height in {index!r} must be at least 1.")
        return int(width), int(height), indices, position(place, self._length)


def _operate(ops: Sequence[paddle.Operator], epoch: Epoch, data: dict[str, Any]) -> Any:
    data["filename"], data["epoch"] = data["img_path"], epoch.number
    return paddle.run_operators(ops, data)


def _has_four_points(data: Any) -> bool:
    if not isinstance(data, Mapping) or "polys" not in data:
        return True
    polys = data["polys"]
    if isinstance(polys, np.ndarray) and polys.dtype != object:
        return bool(polys.shape[1:2] == (4,))
    return all(len(poly) == 4 for poly in polys)


def _required(config: Mapping[str, Any], *keys: str) -> Any:
    value: Any = config
    for depth, key in enumerate(keys, 1):
        if not isinstance(value, Mapping) or value.get(key) is None:
            raise KeyError(f"The config has no {'.'.join(keys[:depth])}. Add it.")
        value = value[key]
    return value
