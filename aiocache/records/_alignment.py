"""Which bytes of a series are records.

Invariants:

- A *candidate* begins with the magic, passes the check, and is followed at once by the next magic
  or by the end. So a record that lost or gained bytes is none.
- A *chain* is a longest run of adjacent candidates. A magic inside other fields makes false
  chains, and these overlap the true one.
- Of two chains that overlap, one *beats* the other if it needs less damage to explain: it reaches
  further, or exactly to an end of the series, on one side, and no less far on the other. Where
  unbeaten chains overlap, neither gives rows.
- Lost bytes can move a false magic to where the true one was due, so that a chain runs on through
  the damage. A false chain then ends there and its mirror image begins, and the chain is split.
- Next to damage, a false magic may have vouched for a broken record. If any lies near, one more
  record is given up.

Only offsets wait for a verdict, never bytes, so memory does not grow with the wait.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocache.records._slices import JoinedSlices

Check = Callable[[NDArray[Any]], Any]
Offsets = NDArray[np.intp]

# All in records.
#: A false chain can outlast the true one by this much through chance alone.
_SLACK = 2
#: A shorter chain with damage on both sides may be chance.
_SHORTEST = 3
#: How far from damage false magics are looked for.
_NEAR = 16


class RecordFormat(NamedTuple):
    dtype: np.dtype[Any]
    magic: bytes
    check: Check | None

    def find_magic(self, data: bytearray) -> Offsets:
        octets = np.frombuffer(data, np.uint8)
        found = np.flatnonzero(octets[: max(0, len(data) - len(self.magic) + 1)] == self.magic[0])
        for offset, value in enumerate(self.magic[1:], 1):
            found = found[octets[found + offset] == value]
        return found

    def candidates(self, data: bytearray, limit: int) -> Offsets:
        """Those that begin before `limit`. `data` has a record and a magic more, or is the end."""
        size, found = self.dtype.itemsize, self.find_magic(data)
        cut = [len(data) - n for n in range(len(self.magic)) if data.endswith(self.magic[:n])]
        begins = np.concatenate([found, cut[::-1]])
        found = found[: np.searchsorted(found, limit)]
        if not _are_adjacent(begins[: len(found) + 1], size):
            due = found + size
            found = found[begins.take(np.searchsorted(begins, due), mode="clip") == due]
        if self.check is None or not len(found):
            return found
        at_every_byte = np.ndarray(len(data) - size + 1, f"V{size}", data, strides=(1,))
        # Picking records out copies them, and sound ones need no picking.
        picked = slice(found[0], found[-1] + 1, size) if _are_adjacent(found, size) else found
        passed = np.asarray(self.check(at_every_byte[picked].view(self.dtype)))
        if passed.dtype != bool or passed.shape != found.shape:
            raise TypeError("check must return an array with one bool for each record it is given.")
        return np.compress(passed, found)


class Chain(NamedTuple):
    start: int
    stop: int
    #: That side is no damage's edge: it is an end of the series, or the chain was settled there.
    firm_start: bool = False
    firm_stop: bool = False


class Aligner:
    """`aged` says that the head may have been cut, so that offset 0 is no likelier than another."""

    def __init__(self, series: JoinedSlices, fmt: RecordFormat, block: int, *, aged: bool) -> None:
        self._series, self._format, self._aged = series, fmt, aged
        self._size = fmt.dtype.itemsize
        self._block = block * self._size
        self._ended: list[Chain] = []
        self._growing: dict[int, Chain] = {}  # By where each stops for now.

    def spans(self) -> Iterator[tuple[int, int]]:
        """The stretches that are whole records, in order."""
        base, beyond = 0, self._size + len(self._format.magic)
        while data := self._series.read(base, base + self._block + beyond):
            found = self._format.candidates(data, self._block) + base
            base += self._block
            self._extend(found, base)
            yield from self._judge(self._take_settled())
        yield from self._judge([*self._ended, *self._growing.values()])

    def _extend(self, found: Offsets, limit: int) -> None:
        before, self._growing = self._growing, {}
        for start, stop in _runs(found, self._size, set(before)):
            fresh = Chain(start, stop, firm_start=start == 0 and not self._aged)
            chain = before.pop(start, fresh)._replace(stop=stop)
            if stop >= limit:
                self._growing[stop] = chain
            else:
                self._ended.append(chain)
        self._ended += before.values()

    def _take_settled(self) -> list[Chain]:
        """The chains whose verdict no later byte can change."""
        if len(self._growing) > 1:
            return []
        for chain in self._growing.values():
            cut = chain.stop - _NEAR * self._size
            latest = max([chain.start, *(each.stop for each in self._ended)])
            if latest > cut - _NEAR * self._size:
                return []
            self._ended.append(chain._replace(stop=cut, firm_stop=True))
            self._growing[chain.stop] = Chain(cut, chain.stop, firm_start=True)
        settled, self._ended = self._ended, []
        return settled

    def _judge(self, chains: list[Chain]) -> Iterator[tuple[int, int]]:
        size, end = self._size, self._series.measured
        chains = [each._replace(firm_stop=True) if each.stop == end else each for each in chains]
        chains = _split_at_mirrors(chains, size)
        beaten = {
            loser
            for pair in _overlapping(chains)
            for winner, loser in (pair, pair[::-1])
            if _beats(winner, loser, size)
        }
        for chain in _undisputed([each for each in chains if each not in beaten], size):
            start, stop = self._trimmed(chain)
            alone = not (chain.firm_start or chain.firm_stop or start < size or stop + size > end)
            if stop - start >= (_SHORTEST if alone else 1) * size:
                yield start, stop

    def _trimmed(self, chain: Chain) -> tuple[int, int]:
        start, stop, size = chain.start, chain.stop, self._size
        near = min(_NEAR * size, stop - start)
        if not chain.firm_start and start >= size and self._has_false_magic(start, near):
            start += size
        if not chain.firm_stop and stop + size <= self._series.measured:
            stop -= size * self._has_false_magic(stop - near, near)
        return start, stop

    def _has_false_magic(self, start: int, count: int) -> bool:
        found = self._format.find_magic(self._series.read(start, start + count))
        return len(found) > count // self._size


def _are_adjacent(found: Offsets, size: int) -> bool:
    return bool((found[1:] - found[:-1] == size).all())


def _runs(found: Offsets, size: int, continued: set[int]) -> Iterator[tuple[int, int]]:
    """Runs of adjacent candidates, less the short ones deep inside another, which never matter."""
    if not len(found):
        return
    if _are_adjacent(found, size):
        yield int(found[0]), int(found[-1]) + size
        return
    found = found[np.argsort(found % size, kind="stable")]
    breaks = np.flatnonzero(np.diff(found) != size)
    starts, stops = found[np.r_[0, breaks + 1]], found[np.r_[breaks, -1]] + size
    order = np.argsort(starts)
    starts, stops, margin = starts[order], stops[order], (_SLACK + 1) * size
    reach = np.r_[0, np.maximum.accumulate(stops)][np.searchsorted(starts, starts - margin)]
    kept = (reach < stops + margin) | (stops - starts >= _SHORTEST * size)
    kept |= np.isin(starts, list(continued))
    yield from zip(starts[kept].tolist(), stops[kept].tolist(), strict=True)


def _overlapping(chains: list[Chain]) -> Iterator[tuple[Chain, Chain]]:
    unfinished: list[Chain] = []
    for chain in sorted(chains):
        unfinished = [each for each in unfinished if each.stop > chain.start]
        yield from ((each, chain) for each in unfinished)
        unfinished.append(chain)


def _beats(one: Chain, other: Chain, size: int) -> bool:
    def advantage(further: int, firmer: int) -> int:
        return further if abs(further) > _SLACK * size else firmer

    head = advantage(other.start - one.start, one.firm_start - other.firm_start)
    tail = advantage(one.stop - other.stop, one.firm_stop - other.firm_stop)
    if not head and one.start >= size and one.stop - other.stop <= _SLACK * size:
        return False  # A tail can be cut at a false magic too: after other damage, it is no proof.
    return min(head, tail) >= 0 < max(head, tail)


def _split_at_mirrors(chains: list[Chain], size: int) -> list[Chain]:
    rivals: dict[Chain, list[Chain]] = {chain: [] for chain in chains}
    for one, other in _overlapping([c for c in chains if c.stop - c.start >= _SHORTEST * size]):
        rivals[one].append(other)
        rivals[other].append(one)
    parts: list[Chain] = []
    for chain, others in rivals.items():
        starts = {other.start for other in others}
        holes = []
        for other in others:
            mirrored = other.stop + (2 * chain.start - 2 * other.stop) % size
            for start in range(mirrored - _SLACK * size, mirrored + (_SLACK + 1) * size, size):
                if start in starts and start > other.start:
                    holes.append((min(start, other.stop), max(start, other.stop)))
        parts += _without(chain, holes, size)
    return parts


def _undisputed(chains: list[Chain], size: int) -> Iterator[Chain]:
    holes: dict[Chain, list[tuple[int, int]]] = {chain: [] for chain in sorted(chains)}
    for one, other in _overlapping(chains):
        holes[one].append((other.start - size, other.stop + size))
        holes[other].append((one.start - size, one.stop + size))
    yield from sorted(part for chain in holes for part in _without(chain, holes[chain], size))


def _without(chain: Chain, holes: list[tuple[int, int]], size: int) -> Iterator[Chain]:
    """The parts of `chain` whose records touch none of `holes`."""
    for low, high in sorted(holes):
        stop = min(chain.stop, low - (low - chain.start) % size)
        if stop > chain.start:
            yield chain._replace(stop=stop, firm_stop=False)
        if high > chain.start:
            chain = chain._replace(start=high + (chain.start - high) % size, firm_start=False)
    if chain.start < chain.stop:
        yield chain
