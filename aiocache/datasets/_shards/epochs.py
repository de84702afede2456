"""The epoch of a `ShardDataset`, which its workers agree on without the training process.

A DataLoader tells an iterable dataset nothing when a pass begins: it only starts workers, and each
calls `iter` on its own copy. So the first worker of a pass decides its epoch in shared memory, and
the others find that by a token which they have in common.

The memory is a header and the last few passes. Its lock ends with its holder.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator

from aiocache._process.shareable import SharedBuffer, check_epoch

#: The epoch; whether `set_epoch` was called; the latest pass's serial; the last that was no peek.
_HEADER = struct.Struct("<qqqq")
#: The token, the epoch, the serial, and a bit for each worker that has joined.
_PASS = struct.Struct("<Qqq128s")
_PASSES = 8


class ShardEpochs:
    def __init__(self) -> None:
        self._buffer = SharedBuffer(_HEADER.size + _PASSES * _PASS.size)
        _HEADER.pack_into(self._buffer.memory, 0, 0, False, 1, 0)

    @contextlib.contextmanager
    def _header(self) -> Iterator[list[int]]:
        with self._buffer.locked():
            header = list(_HEADER.unpack_from(self._buffer.memory))
            yield header
            _HEADER.pack_into(self._buffer.memory, 0, *header)

    @property
    def set_by_user(self) -> int | None:
        epoch, is_manual, _, _ = _HEADER.unpack_from(self._buffer.memory)
        return epoch if is_manual else None

    @property
    def upcoming(self) -> int:
        """The epoch that a new pass would be."""
        epoch, is_manual, serial, used = _HEADER.unpack_from(self._buffer.memory)
        return int(epoch + (used == serial and not is_manual))

    def set(self, epoch: int, *, by_user: bool = False, is_used: bool = False) -> None:
        with self._header() as header:
            _, is_manual, serial, _ = header
            header[:] = check_epoch(epoch), is_manual or by_user, serial + 1, (serial + 1) * is_used

    def join(self, token: int | None, worker: int, told: int | None) -> tuple[int, int]:
        """The epoch and serial of the worker's pass. With no token, that is always a new one.
        `told` is the epoch that a framework has reached, if that is known."""
        memory, bit = self._buffer.memory, 1 << worker % 1024
        with self._header() as header:
            if header[1]:
                return header[0], 0
            places = range(_HEADER.size, len(memory), _PASS.size)
            passes = sorted(
                ((*_PASS.unpack_from(memory, at), at) for at in places), key=lambda p: p[2]
            )
            found, epoch, serial, bits, at = next(
                (p for p in passes[::-1] if p[0] == token), passes[0]
            )
            joined = int.from_bytes(bits, "little")  # type: ignore[arg-type]
            if found != token or joined & bit:
                epoch, serial, joined, at = self.upcoming, header[2] + 1, 0, passes[0][-1]
                epoch = epoch if told is None else told
                header[0], header[2] = epoch, serial
            _PASS.pack_into(
                memory, at, token or 0, epoch, serial, (joined | bit).to_bytes(128, "little")
            )
            return epoch, serial

    def mark_used(self, serial: int) -> None:
        """The pass has gone beyond a peek, so the next is a new epoch."""
        with self._header() as header:
            header[3] = max(header[3], serial)
