"""Memory that a dataset shares with its workers, however they are started."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import multiprocessing.context
import multiprocessing.reduction
import operator
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from aiocache._process.files import File, memory_file
from aiocache._sizes import MIB


def is_starting_worker() -> bool:
    """Whether what is being pickled now goes to a process that is being spawned."""
    return multiprocessing.context.get_spawning_popen() is not None


class SharedBuffer:
    """Nameless, so no kill can leak it. A forked or spawned worker sees the same bytes. Pickled
    for any other reason, it is copied."""

    def __init__(self, size: int, file: File | None = None) -> None:
        self._file = file or memory_file()
        if file is None:
            os.ftruncate(self._file.fd, size)
        self.memory: mmap.mmap = self._file.map(size, writable=True)

    def __reduce__(self) -> tuple[Any, ...]:
        if is_starting_worker():
            return _receive, (len(self.memory), multiprocessing.reduction.DupFd(self._file.fd))
        return _copy, (self.memory[:],)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. A record lock belongs to its process, and ends with it."""
        fcntl.lockf(self._file.fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._file.fd, fcntl.LOCK_UN)


def _receive(size: int, descriptor: Any) -> SharedBuffer:
    fd = descriptor.detach()
    os.set_inheritable(fd, False)
    return SharedBuffer(size, File(fd))


def _copy(data: bytes) -> SharedBuffer:
    buffer = SharedBuffer(len(data))
    buffer.memory[:] = data
    return buffer


class SharedEpoch:
    """An epoch number that the workers see change, persistent ones too.

    It is one aligned word, so a reader never meets half of a write. A deep copy or a plain pickle
    keeps the number and goes its own way.
    """

    def __init__(self) -> None:
        self.__setstate__((SharedBuffer(8),))

    def __getstate__(self) -> tuple[SharedBuffer]:
        return (self._buffer,)

    def __setstate__(self, state: tuple[SharedBuffer]) -> None:
        (self._buffer,) = state
        self._word = memoryview(self._buffer.memory).cast("q")

    @property
    def value(self) -> int:
        return self._word[0]

    @value.setter
    def value(self, epoch: int) -> None:
        self._word[0] = check_epoch(epoch)


def check_epoch(epoch: int) -> int:
    if not -(2**63) <= (epoch := operator.index(epoch)) < 2**63:
        raise ValueError(f"The epoch {epoch} does not fit in 64 bits. Use a smaller number.")
    return epoch


def are_positions(indices: Sequence[Any], count: int) -> bool:
    """Whether there are some, and all are plain integers from 0 to the last."""
    return set(map(type, indices)) == {int} and 0 <= min(indices) <= max(indices) < count


def position(index: int, count: int) -> int:
    """Any kind of integer, negative too, as a plain one from 0."""
    if not -count <= (index := operator.index(index)) < count:
        raise IndexError(f"Index {index} is out of range for {count} samples.")
    return index % count


class Strings:
    """A list of strings in two flat buffers.

    Reading a Python list writes to its items' reference counts, which makes each forked worker
    copy all of its pages. These are never written, and large ones are not copied by spawn either.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        text, ends = bytearray(), array("Q", [0])
        file, written = None, 0
        for string in strings:
            text += string.encode("utf-8", "surrogatepass")
            ends.append(written + len(text))
            if len(text) >= MIB:
                file = file or memory_file()
                file.write(written, text)
                written += len(text)
                text.clear()
        text += bytes(-(written + len(text)) % 8)
        ends_at = written + len(text)
        if file is None:
            self.__setstate__((bytes(text) + ends.tobytes(), ends_at))
        else:
            file.write(written, text, memoryview(ends).cast("B"))
            self.__setstate__((SharedBuffer(file.size(), file), ends_at))

    def __getstate__(self) -> tuple[bytes | SharedBuffer, int]:
        return self._state

    def __setstate__(self, state: tuple[bytes | SharedBuffer, int]) -> None:
        self._state = store, ends_at = state
        self._text = store if isinstance(store, bytes) else store.memory
        self._ends = memoryview(self._text)[ends_at:].cast("Q")
        self._count = len(self._ends) - 1

    def __len__(self) -> int:
        return self._count

    def position(self, index: int) -> int:
        return (
            index
            if type(index) is int and 0 <= index < self._count
            else position(index, self._count)
        )

    def __getitem__(self, index: int) -> str:
        return self._text[self._ends[index] : self._ends[index + 1]].decode(
            "utf-8", "surrogatepass"
        )

    def take(self, indices: Sequence[Any]) -> list[str] | None:
        """None unless all `are_positions`."""
        if not are_positions(indices, self._count):
            return None
        text, ends = self._text, self._ends
        return [text[ends[n] : ends[n + 1]].decode("utf-8", "surrogatepass") for n in indices]
