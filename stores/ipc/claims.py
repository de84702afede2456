"""Claims and host limits: who downloads what, and how hard a host may be asked.

Both live in the control block and are used from the event loop, so nothing here waits: a busy lock
means "ask again". A lock that stays busy has a stopped holder, and is then done without. The worst
that can follow is a second download.
"""

from __future__ import annotations

import functools
import struct
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from xxhash import xxh3_64_digest, xxh3_128_digest

from aiocache.stores.ipc import control_block as layout
from aiocache.stores.ipc.control_block import Machine
from aiocache.stores.ipc.locks import LockTimeout, Mutex

T = TypeVar("T")

_CLAIM = struct.Struct("<8sQ")
_SIZE = _CLAIM.size
_FREE = bytes(_SIZE)
_WINDOW, _WINDOWS = 32 * _SIZE, layout.CLAIMS - 32
_CLAIMS_START, _ENDED_AT = 8 * layout.CLAIMS_AT, layout.FINISHED_AT

#: Tag, the earliest time for the next request, the end of a pause, who last found no free slot.
_HOST = struct.Struct("<8sddQ")
#: Written as a slice: `pack_into` would show zeros for a moment to other processes.
_TIME = struct.Struct("<d")
_HOST_WINDOW = 16
_GIVE_UP_ON_LOCK = 2.0
#: Connections that a machine has to one host, and the fewest that a process gets of them.
CONNECTIONS, _FEWEST = 1024, 4
#: Milliseconds for which a share lasts.
_SHARE_LASTS = 3000
_WORD = (1 << 64) - 1


def _window_of(key: bytes) -> int:
    return _CLAIMS_START + (key[10] << 8 | key[11]) % _WINDOWS * _SIZE


@functools.lru_cache(1024)
def _host_window(host: bytes) -> tuple[bytes, int, int]:
    tag = xxh3_64_digest(host)
    first = (tag[0] << 8 | tag[1]) % (layout.HOSTS - _HOST_WINDOW)
    start = 8 * layout.HOSTS_AT + first * _HOST.size
    return tag, start, start + _HOST_WINDOW * _HOST.size


class _TryLock:
    def __init__(self, machine: Machine, byte: int) -> None:
        self._mutex = Mutex(machine.locks, byte)
        self._busy_since = self._last_try = 0.0

    def run(self, action: Callable[[], T]) -> T | None:
        """None if the lock is busy."""
        try:
            result = self._mutex.run(action, 0)
        except LockTimeout:
            now = time.monotonic()
            if not self._busy_since or now - self._last_try > 60:
                self._busy_since = now
            self._last_try = now
            return None
        self._busy_since = 0.0
        return result

    def is_stuck(self) -> bool:
        return self._last_try - self._busy_since > _GIVE_UP_ON_LOCK


class Claims:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._memory = machine.memory
        self._words = machine.words
        self._token = machine.token.to_bytes(8, "little")
        self._lock = _TryLock(machine, layout.CLAIMS_LOCK)

    def ticket(self, key: bytes) -> int:
        """Read it before looking in the tiers. Unless `has_ended` once the claim is won, nobody has
        stored the object in between.

        Keys share a word, which counts their ended claims and holds two bytes of the last three.
        """
        return self._words[_ENDED_AT + (key[12] << 6 | key[9] & 63)]

    def has_ended(self, key: bytes, ticket: int) -> bool:
        """Whether a claim on `key` may have ended since the ticket was read."""
        if (word := self._words[_ENDED_AT + (key[12] << 6 | key[9] & 63)]) == ticket:
            return False
        count, mark = word - ticket & 0xFFFF, key[0] << 8 | key[1]
        return not 0 < count <= 3 or any(word >> 16 * n & 0xFFFF == mark for n in (1, 2, 3)[:count])

    def is_claimed(self, key: bytes) -> bool:
        start = _window_of(key)
        at = self._memory.find(key[:8], start, start + _WINDOW)
        return at >= 0 and self._is_held(at)

    def try_claim(self, key: bytes) -> bool:
        return not self.is_claimed(key) and self.claim_many([key]) == [True]

    def claim_many(self, keys: Sequence[bytes]) -> list[bool] | None:
        """Which were won. None if the table's lock is busy."""

        def take_all() -> list[bool]:
            if True in (won := list(map(self._take, keys))):
                self._machine.beat()
            return won

        won = self._lock.run(take_all)
        if won is None and self._lock.is_stuck():
            return [not self.is_claimed(key) for key in keys]
        return won

    def _take(self, key: bytes) -> bool:
        memory, start, tag = self._memory, _window_of(key), key[:8]
        at = memory.find(tag, start, start + _WINDOW)
        if at < 0:
            at = start if memory[start : start + _SIZE] == _FREE else self._vacancy(start)
        elif self._is_held(at):
            return False
        else:
            self._end(key)  # Its dead owner may have stored it.
        if at >= 0:
            memory[at : at + _SIZE] = tag + self._token
        return True

    def release(self, key: bytes) -> None:
        self._end(key)
        start = _window_of(key)
        if (at := self._memory.find(key[:8] + self._token, start, start + _WINDOW)) >= 0:
            self._memory[at : at + _SIZE] = _FREE

    def _end(self, key: bytes) -> None:
        words, at = self._words, _ENDED_AT + (key[12] << 6 | key[9] & 63)
        word = words[at]
        words[at] = word >> 16 << 32 & _WORD | key[0] << 24 | key[1] << 16 | word + 1 & 0xFFFF

    def _is_held(self, at: int) -> bool:
        token = _CLAIM.unpack_from(self._memory, at)[1]
        return bool(token) and self._machine.is_running(token)

    def _vacancy(self, start: int) -> int:
        slots = range(start, start + _WINDOW, _CLAIM.size)
        for at in slots:
            if self._memory[at : at + _CLAIM.size] == _FREE:
                return at
        return next((at for at in slots if not self._is_held(at)), -1)


class HostBoard:
    """Per-host limits summed over all processes. A connection slot is a claim, so that a killed
    process's slots come free by themselves. Times are on the machine's monotonic clock."""

    def __init__(self, machine: Machine, claims: Claims) -> None:
        self._machine = machine
        self._claims = claims
        self._lock = _TryLock(machine, layout.HOSTS_LOCK)
        self._next_slot = 0

    def take_slot(self, host: bytes, limit: int) -> int | None:
        for step in range(min(limit, 64)):
            slot = (self._next_slot + step) % limit
            if self._claims.try_claim(xxh3_128_digest(host, slot)):
                self._next_slot = slot + 1
                return slot
        self._next_slot += 64 if limit > 64 else 0
        self._set(host, 3, self._machine.token)
        return None

    def release_slot(self, host: bytes, slot: int) -> bool:
        """Returns whether another process is waiting, and should get its turn."""
        self._claims.release(xxh3_128_digest(host, slot))
        at = self._find(host)
        if at < 0 or _HOST.unpack_from(self._machine.memory, at)[3] in (0, self._machine.token):
            return False
        self._set(host, 3, 0)
        return True

    def delay(self, host: bytes, rate: float | None) -> float:
        """Seconds until a request may start. At 0 the turn has been taken."""
        now = time.monotonic()
        at = self._find(host)
        if at >= 0:
            _, due, paused_until, _ = _HOST.unpack_from(self._machine.memory, at)
            if (wait := max(paused_until, due if rate else 0) - now) > 0:
                return float(wait)
        if not rate:
            return 0.0
        turn = self._lock.run(lambda: self._take_turn(host, rate, now))
        if turn is None:
            return 0.0 if self._lock.is_stuck() else 0.001
        return turn

    def _take_turn(self, host: bytes, rate: float, now: float) -> float:
        row = self._row(host, now)
        due = _HOST.unpack_from(self._machine.memory, row)[1]
        if due > now:
            return float(due - now)
        # A timer fires late by a little. Making that up keeps the mean at `rate`.
        self._machine.memory[row + 8 : row + 16] = _TIME.pack(max(due, now - 0.01) + 1 / rate)
        return 0.0

    def pause(self, host: bytes, seconds: float) -> None:
        now = time.monotonic()
        row = self._row(host, now)
        until = max(_HOST.unpack_from(self._machine.memory, row)[2], now + seconds)
        self._machine.memory[row + 16 : row + 24] = _TIME.pack(until)

    def share(self, host: bytes, held: int, wanted: int) -> int:
        """How many connections this process may have to `host`, up to `wanted`. It has `held`.

        That is an equal part, as far as the others have let go of theirs. A word holds the time at
        which its share lapses, and then the count. Wanting none gives the share up.
        """
        words, now = self._machine.words, time.monotonic_ns() // 1_000_000
        start = layout.SHARES_AT + _host_window(host)[0][2] % layout.HOST_GROUPS * layout.SHARERS
        own, row = self._machine.token % layout.SHARERS, words[start : start + layout.SHARERS]
        others = [word & 0xFFFF for n, word in enumerate(row) if word >> 16 > now and n != own]
        fair = min(CONNECTIONS // (len(others) + 1), CONNECTIONS - sum(others))
        share = min(wanted, max(_FEWEST, fair))
        row[own] = now + _SHARE_LASTS << 16 | min(max(share, held), 0xFFFF) if wanted else 0
        return share

    def _set(self, host: bytes, word: int, value: int) -> None:
        self._machine.words[self._row(host, time.monotonic()) // 8 + word] = value

    def _find(self, host: bytes) -> int:
        return self._machine.memory.find(*_host_window(host))

    def _row(self, host: bytes, now: float) -> int:
        """The host's row, taken if need be from the host that has been idle longest."""
        memory = self._machine.memory
        tag, start, stop = _host_window(host)
        if (at := memory.find(tag, start, stop)) < 0:
            rows = range(start, stop, _HOST.size)
            at = min(rows, key=lambda row: max(_HOST.unpack_from(memory, row)[1:3]))
            memory[at : at + _HOST.size] = _HOST.pack(tag, now, 0.0, 0)
        return at
