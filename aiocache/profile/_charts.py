"""Charts as inline SVG. Every text is escaped here. A series' colour is that of its CSS class."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from aiocache.profile._metrics import Values
from aiocache.profile._summary import duration

Format = Callable[[float], str]

_TOP, _BOTTOM, _RIGHT, _ROW = 10, 24, 28, 24


class Axis(NamedTuple):
    most: float
    label: Format

    def ticks(self) -> list[float]:
        rough = self.most / 5
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough * 0.999)
        return [step * n for n in range(int(self.most / step + 1e-6) + 1)]


def time_axis(seconds: float) -> Axis:
    return Axis(max(seconds, 1e-3), lambda at: f"{at:,.10g} s")


class Frame:
    """A plot area with its axes, to which marks are added."""

    def __init__(
        self, x: Axis, y: Axis | None, *, width: int = 520, height: int = 200, left: int = 72
    ) -> None:
        self._x, self._y = x, y
        self._width, self._height, self._left = width, height, left
        self._floor = height - _BOTTOM
        self._marks: list[str] = []
        for tick in x.ticks():
            self.add(f'<path class="grid" d="M{self.x(tick):.1f} {_TOP}V{self._floor}"/>')
            self.text(self.x(tick), height - 7, x.label(tick), "middle")
        for tick in y.ticks() if y else ():
            self.add(f'<path class="grid" d="M{left} {self.y(tick):.1f}H{width - _RIGHT}"/>')
            self.text(left - 6, self.y(tick) + 4, y.label(tick) if y else "", "end")

    def x(self, value: float) -> float:
        return self._left + value / self._x.most * (self._width - self._left - _RIGHT)

    def y(self, value: float) -> float:
        assert self._y is not None
        return self._floor - value / self._y.most * (self._floor - _TOP)

    def add(self, mark: str) -> None:
        self._marks.append(mark)

    def text(self, x: float, y: float, text: str, anchor: str) -> None:
        self.add(f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>')

    def line(self, name: str, xs: Iterable[float], ys: Iterable[float]) -> None:
        points = _points(map(self.x, xs), map(self.y, ys))
        self.add(f'<polyline class="line {name}" points="{points}"/>')

    def dot(self, name: str, x: float, y: float, tip: str, radius: int = 3) -> None:
        place = f'cx="{self.x(x):.1f}" cy="{self.y(y):.1f}" r="{radius}"'
        self.add(f'<circle class="{name}" {place}><title>{escape(tip)}</title></circle>')

    def stack(
        self, edges: Values, layers: Mapping[str, Values], y: Callable[[float], float]
    ) -> None:
        xs = [self.x(edge) for edge in np.repeat(edges, 2)[1:-1]]
        low = np.zeros(len(xs))
        for name, values in layers.items():
            if values.any():
                high = low + np.repeat(values, 2)
                outline = _points([*xs, *xs[::-1]], map(y, [*high, *low[::-1]]))
                self.add(f'<polygon class="{name}" points="{outline}"/>')
                low = high

    def svg(self, title: str) -> str:
        return (
            f'<svg viewBox="0 0 {self._width} {self._height}" role="img"'
            f' aria-label="{escape(title)}">{"".join(self._marks)}</svg>'
        )


def _points(xs: Iterable[float], ys: Iterable[float]) -> str:
    """Without the points in the middle of a level stretch."""
    points = [(f"{x:.1f}", f"{y:.1f}") for x, y in zip(xs, ys, strict=True)]
    return " ".join(
        f"{x},{y}"
        for n, (x, y) in enumerate(points)
        if not (0 < n < len(points) - 1 and points[n - 1][1] == y == points[n + 1][1])
    )


def lines(title: str, edges: Values, series: Mapping[str, Values], label: Format) -> str:
    most = max(1.0, *(float(values.max()) for values in series.values()))
    frame = Frame(time_axis(edges[-1]), Axis(most * 1.05, label))
    for name, values in series.items():
        frame.line(name, (edges[1:] + edges[:-1]) / 2, values)
    return frame.svg(title)


def stacked(title: str, edges: Values, layers: Mapping[str, Values], label: Format) -> str:
    most = max(1.0, float(np.sum(list(layers.values()), axis=0).max()))
    frame = Frame(time_axis(edges[-1]), Axis(most * 1.05, label))
    frame.stack(edges, layers, frame.y)
    return frame.svg(title)


class Track(NamedTuple):
    name: str
    began: float
    ended: float
    #: For each step, the share of it that was spent waiting, by cause.
    waits: Mapping[str, Values]
    is_open: bool


def timeline(title: str, edges: Values, tracks: Sequence[Track]) -> str:
    height, left = _TOP + _ROW * len(tracks) + _BOTTOM, 220
    frame = Frame(time_axis(edges[-1]), None, width=1080, height=height, left=left)
    for number, track in enumerate(tracks):
        floor, start, stop = (
            _TOP + _ROW * (number + 1) - 3,
            frame.x(track.began),
            frame.x(track.ended),
        )
        waited = sum(float(shares.sum()) for shares in track.waits.values()) * float(edges[1])
        frame.add(f'<g class="lane"><title>{escape(track.name)}: waited {duration(waited)}</title>')
        short = track.name if len(track.name) <= 32 else f"{track.name[:12]}…{track.name[-19:]}"
        frame.text(left - 8, floor - 5, short, "end")
        size = f'width="{max(1, stop - start):.1f}" height="18"'
        frame.add(f'<rect class="alive" x="{start:.1f}" y="{floor - 18}" {size}/>')
        frame.stack(edges, track.waits, _above(floor))
        if track.is_open:
            frame.text(stop + 4, floor - 5, "✕", "start")
        frame.add("</g>")
    return frame.svg(title)


def _above(floor: float) -> Callable[[float], float]:
    return lambda share: floor - 18 * min(1.0, share)


def legend(names: Mapping[str, str]) -> str:
    keys = (f'<li><i class="{name}"></i>{escape(label)}</li>' for name, label in names.items())
    return f'<ul class="legend">{"".join(keys)}</ul>'
