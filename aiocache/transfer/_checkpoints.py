"""A queue saved to a folder, and loaded into either back end. This is a stored format.

`metadata.json` is written last, and names a file that has the pieces' bytes, the partitions'
columns and then their description as JSON. A `Hold` keeps the queue's pieces while they are copied
out, and keeps loaded ones out of sight until one event puts them all in place.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from aiocache._formats import plain
from aiocache._process.files import File
from aiocache._sizes import MIB
from aiocache.errors import CacheError, CorruptDataError, FormatError
from aiocache.transfer import _operations, _samplers
from aiocache.transfer._backend import Backend, Put
from aiocache.transfer._codec.encode import Column
from aiocache.transfer._joining import get_client
from aiocache.transfer._ledger.ledger import Ledger
from aiocache.transfer._ledger.terms import Hold
from aiocache.transfer._steps import run

FORMAT, _INDEX, _ROWS = 1, "metadata.json", "rows-"
#: Pieces are moved this many at a time, or fewer if they come to this size.
_PIECES, _BYTES = 256, MIB


def save_checkpoint(
    checkpoint_dir: str | os.PathLike[str],
    *,
    include_storage: bool = True,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Save the queue as it is now, while others go on using it. A kill leaves the folder's last
    checkpoint. The data is saved whatever `include_storage` says, as it is kept nowhere else."""
    client, folder = get_client(), Path(checkpoint_dir).absolute()
    index = {
        "aiocache_format": FORMAT,
        "storage_saved": True,
        "user_metadata": {**(metadata or {})},
    }
    json.dumps(index)  # What is not JSON fails before the copying.
    sampler = plain.dumps(getattr(_own_sampler(client._sampler), "save_checkpoint", lambda: None)())
    with _draft_of(folder) as draft, _holding(backend := client._backend()) as hold:
        name = _ROWS + secrets.token_hex(8)
        with _synced(draft / name) as file:
            description = _write_rows(backend, hold, file, sampler)
        with _synced(draft / _INDEX) as file:
            whole = {**index, "file": name, "description": description}
            file.write(json.dumps(whole, indent=2).encode())
        _publish(draft, folder, name)


def _own_sampler(sampler: Any) -> Any:
    """The state of ours is in the ledger."""
    return None if _samplers.is_built_in(sampler) else sampler


@contextlib.contextmanager
def _holding(backend: Backend) -> Iterator[Hold]:
    hold = Hold(secrets.randbits(62), backend.owner)
    try:
        yield hold
    finally:
        with contextlib.suppress(CacheError):
            backend.call("let_go", hold)


@contextlib.contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    """Inside the folder if there is one, since that may be another file system. Saves to one folder
    take turns, as each removes what earlier ones have left."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("ab") as lock:
        with contextlib.suppress(OSError):  # A file system without locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        drafts = [place / f".{folder.name}.draft" for place in (folder.parent, folder)]
        for left in drafts:
            shutil.rmtree(left, ignore_errors=True)
        (draft := drafts[folder.exists()]).mkdir()
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with contextlib.suppress(OSError):  # A child forked meanwhile has the file open too.
                fcntl.flock(lock, fcntl.LOCK_UN)


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _publish(draft: Path, folder: Path, name: str) -> None:
    if draft.parent != folder:
        draft.rename(folder)
        return
    for each in (name, _INDEX):
        (draft / each).replace(folder / each)
    opened = File(os.open(folder, os.O_RDONLY))
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        os.fsync(opened.fd)
    for earlier in folder.glob(_ROWS + "[0-9a-f]" * 16):
        if earlier.name != name:
            earlier.unlink(missing_ok=True)


def _groups(sizes: list[int]) -> Iterator[slice]:
    start = total = 0
    for n, size in enumerate(sizes):
        if n > start and (n - start == _PIECES or total + size > _BYTES):
            yield slice(start, n)
            start, total = n, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


def _write_rows(backend: Backend, hold: Hold, file: BinaryIO, sampler: str) -> list[int]:
    """Returns the place of the description. A place is a start, a size and a checksum."""

    def write(content: Any) -> list[int]:
        return [file.tell(), file.write(content), xxhash.xxh3_64_intdigest(content)]

    values, raw = backend.call("snapshot", hold)[0]
    ledger = Ledger.load(values, map(memoryview, raw))
    ledger.release_dead(lambda owner: False)  # Leased rows go back to their tasks.
    numbers, pieces = sorted(ledger.storage.pieces), []
    for group in _groups([ledger.storage.pieces[number].size for number in numbers]):
        found, reader = backend.locate("locate_pieces", numbers[group])
        for piece, _, _ in found[""]:
            pieces.append(
                [write(reader.view(piece, 0, piece.size).data), piece.layout, piece.shapes]
            )
    dumps = {name: partition.dump() for name, partition in ledger.partitions.items()}
    columns = [write(column) for _, some in dumps.values() for column in some]
    partitions = {name: each for name, (each, _) in dumps.items()}
    saved = [ledger.settings.origin, ledger.next_row, numbers, partitions]
    return write(plain.to_json([saved, pieces, columns, sampler]).encode())


def load_checkpoint(checkpoint_dir: str | os.PathLike[str]) -> None:
    """Replace all that the queue holds. After an error or a kill it is as it was."""
    client, folder = get_client(), Path(checkpoint_dir)
    name, description = _read_index(folder / _INDEX)
    if not (folder / name).exists():
        raise _damaged(folder / name)
    with (folder / name).open("rb") as file, _holding(backend := client._backend()) as hold:
        saved, pieces, places, sampler = json.loads(_read(file, *description))
        state = plain.loads(sampler)
        for group in _groups([place[1] for place, _, _ in pieces]):
            columns = [
                Column(str(n), layout, shapes, [np.frombuffer(_read(file, *at), np.uint8)], at[1])
                for n, (at, layout, shapes) in enumerate(pieces[group])
            ]
            run(_operations.store(backend, Put(hold, 1, None, columns), _operations.TIMEOUT))
        backend.call("restore", hold, saved, [_read(file, *place) for place in places])
    if state is not None and hasattr(_own_sampler(client._sampler), "load_checkpoint"):
        client._sampler.load_checkpoint(state)


def _read_index(path: Path) -> tuple[str, list[int]]:
    try:
        index = json.loads(path.read_bytes())
        version = index.get("aiocache_format")
        if version == FORMAT:
            start, size, checksum = map(int, index["description"])
            return Path(index["file"]).name, [start, size, checksum]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise _damaged(path) from None
    if version is None:
        raise FormatError(
            "this checkpoint is not aiocache's. TransferQueue's own are pickles, which are never"
            " loaded. Finish that run with TransferQueue, or resume without this folder.",
            file=str(path),
        )
    raise FormatError(
        f"this checkpoint has format {version} and this aiocache reads {FORMAT}. Upgrade"
        " aiocache-loader.",
        file=str(path),
    )


def _read(file: BinaryIO, start: int, size: int, checksum: int) -> bytes:
    if 0 <= start <= start + size <= os.fstat(file.fileno()).st_size:
        file.seek(start)
        if xxhash.xxh3_64_intdigest(content := file.read(size)) == checksum:
            return content
    raise _damaged(file.name)


def _damaged(path: object) -> CorruptDataError:
    return CorruptDataError(
        f"The checkpoint's file {path} is missing, cut short or changed. The queue is as it was."
        " Copy the whole folder again, or load an earlier checkpoint."
    )
