"""The cache folder: one private subfolder per user, and the settings stored in it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import stat
import tempfile
from typing import Any

import platformdirs

from aiocache.errors import FormatError
from aiocache.stores.ipc.locks import LockFile, LockTimeout

FORMAT = 1
SETTINGS = "cache.json"


def resolve(directory: str | os.PathLike[str] | None) -> str:
    chosen = directory or os.environ.get("AIOCACHE_DIR") or platformdirs.user_cache_dir("aiocache")
    return os.path.realpath(os.path.expanduser(chosen))


class Folder:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.path = os.path.join(directory, f"aiocache-{os.geteuid()}")
        self.settings: dict[str, Any] = {}
        #: Why nothing can be stored here, if so. `trusted` says whether it may still be read.
        self.problem: OSError | None = None
        self.trusted = True

    def exists(self) -> bool:
        return os.path.isdir(self.path)

    def open(self) -> None:
        """Read the settings, making the folder if need be."""
        for _ in range(5):  # Someone may be removing it at this moment.
            try:
                self.restore()
                self.problem = None
            except OSError as error:
                self.problem = error
            if not isinstance(self.problem, FileNotFoundError | FileExistsError):
                return

    def restore(self) -> None:
        """Make the folder and its settings file, which someone may have removed mid-run."""
        if not self.exists():
            os.makedirs(self.directory, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.path, 0o700)
        self._check_owner()
        if stored := self.read():
            self.settings = stored
        else:
            self.update()

    def update(self, **changes: int) -> None:
        lock = LockFile(lambda: os.open(f"{self.path}/cache.lock", os.O_RDWR | os.O_CREAT, 0o600))
        try:
            with contextlib.suppress(LockTimeout):
                lock.lock(0, 2.0)
            stored = self.read()
            fresh = {"format": FORMAT, "id": secrets.randbits(63) + 1}
            self.settings = {**(stored or self.settings or fresh), **changes}
            if self.settings != stored:
                self._write()
        finally:
            lock.close()

    def _write(self) -> None:
        """The draft's name is ours alone, since the lock may do nothing on this file system."""
        handle, draft = tempfile.mkstemp(prefix=f"{SETTINGS}.", dir=self.path)
        try:
            with open(handle, "w") as file:
                json.dump(self.settings, file)
            os.replace(draft, f"{self.path}/{SETTINGS}")
        except OSError:
            os.unlink(draft)
            raise

    def read(self) -> dict[str, Any] | None:
        path = f"{self.path}/{SETTINGS}"
        try:
            with open(path, "rb") as file:
                stored = json.loads(file.read(65536))
        except (FileNotFoundError, ValueError):
            return None
        if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
            return None
        if stored["format"] > FORMAT:
            raise FormatError(
                f"this cache has format {stored['format']} and this aiocache reads format {FORMAT}."
                " It was left untouched. Upgrade aiocache-loader, or use another directory.",
                file=path,
            )
        sound = all(isinstance(value, int) and 0 < value < 1 << 64 for value in stored.values())
        return stored if sound and "id" in stored else None

    def _check_owner(self) -> None:
        status = os.lstat(self.path)
        if stat.S_ISDIR(status.st_mode):
            if status.st_uid == os.geteuid():
                return
            # Some mounts show every file as another user's, our own included.
            with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=self.path) as probe:
                if os.fstat(probe.fileno()).st_uid == status.st_uid:
                    return
        self.trusted = False
        raise PermissionError(f"{self.path} is not a folder that belongs to this user")

    def machine_name(self) -> str:
        """Names the shared memory. It outlasts a removal of the folder, and it differs between
        containers that share /dev/shm and each have a folder of their own at the same path."""
        top = self.directory
        while not os.path.exists(top):
            top = os.path.dirname(top)
        mount = os.stat(top)
        while top != "/" and (above := os.stat(top := os.path.dirname(top))).st_dev == mount.st_dev:
            mount = above
        identity = f"{mount.st_dev} {mount.st_ino} {self.path}"
        return hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]
