"""The machines that a campaign runs on, and the breakages that prove that it can fail."""

import contextlib
import os
import re
import resource
import sys
import time
from array import array
from dataclasses import dataclass, field
from pathlib import Path

from aiocache._core import freshness, runners
from aiocache.fetchers.options import HttpOptions
from aiocache.stores import queues, tiers
from aiocache.stores.blobs import blob
from aiocache.stores.ipc import membership, reaper
from aiocache.stores.log import index, log, policy
from aiocache.video._log import GopLog
from tests.chaos import saboteur
from tests.stores.test_mounts import UNSHARE, fill_up, may_mount, mount
from tests.support import MB

_INSIDE = "AIOCACHE_CHAOS_INSIDE"


@dataclass(frozen=True)
class Setting:
    budgets: dict = field(default_factory=lambda: {"shared": 4 * MB, "disk": 32 * MB})
    shm: int = 1024 * MB
    #: The size of the cache's file system, if it is to have a small one of its own.
    disk: int | None = None
    descriptors: int | None = None
    drops_root: bool = False
    #: A pattern for the warnings that it may cost.
    warning: str | None = None

    def explains(self, message):
        return self.warning is not None and re.search(self.warning, message)

    @property
    def needs_mounts(self):
        return self.warning is not None

    def prepare(self, folder):
        """Returns the cache's directory, and the file that is now and then to fill its medium."""
        (folder / "disk").mkdir()
        if self.descriptors:
            resource.setrlimit(resource.RLIMIT_NOFILE, (self.descriptors, self.descriptors))
        if self.disk:
            mount(folder / "disk", f"size={self.disk}")
        crowded = folder / "disk" if self.disk else Path("/dev/shm")
        return folder / "disk/cache", crowded / "hog" if self.needs_mounts else None

    def clean_up(self, folder):
        if self.disk:
            os.spawnlp(os.P_WAIT, "umount", "umount", "--lazy", folder / "disk")


SETTINGS = {
    "plain": Setting(),
    "small-shm": Setting(
        {"shared": 48 * MB, "disk": 32 * MB},
        shm=64 * MB,
        warning=r"/dev/shm (is too small|has no room)",
    ),
    "full-disk": Setting(disk=24 * MB, warning="cannot be written to .*No space left"),
    "few-descriptors": Setting(descriptors=1024),
    "not-root": Setting(drops_root=True),
}


def enter(setting):
    """Start this program again with a /dev/shm of its own, where that is allowed. Then no other
    cache can clean up after the campaign, and nothing that it fills is anybody else's."""
    again = [sys.executable, *sys.orig_argv[1:]]
    inside = os.environ.get(_INSIDE)
    if inside is None and may_mount():
        os.execvpe(UNSHARE[0], [*UNSHARE, *again], {**os.environ, _INSIDE: "unshared"})
    if inside == "unshared":
        mount("/dev/shm", f"size={setting.shm}")
        if setting.drops_root:
            as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
            os.execvpe(as_user[0], [*as_user, *again], {**os.environ, _INSIDE: "mounted"})
    elif inside is None and (setting.needs_mounts or (setting.drops_root and not os.geteuid())):
        sys.exit("This setting needs `unshare --map-root-user --mount`, which is not allowed here.")


def toggle(hog):
    if hog.exists():
        hog.unlink()
    else:
        with contextlib.suppress(OSError):
            fill_up(hog)


def _break_the_lock():
    """Only that of the two tiers. Claims, the join lock and the GOP store keep theirs."""
    attach, mark_busy = log.Log.attach, index.Index.mark_busy

    def attach_unlocked(self):
        file = attach(self)
        if not isinstance(self, GopLog):
            file.lock = lambda byte, timeout: None
        return file

    def dawdle(self):
        """With the header read. On few cores, writers would otherwise seldom overlap."""
        time.sleep(0.002)
        mark_busy(self)

    log.Log.attach, index.Index.mark_busy = attach_unlocked, dawdle


def _break_the_checksum():
    log.Log.verifies = property(lambda self: False, lambda self, value: None)


def _break_the_block_checksum():
    """Other harm removes large files too soon for a flipped bit in one to be read."""
    saboteur.FILES, saboteur.HARMS = {"*.bin": 1}, {"flipped": 1}
    blob.Blob._checksums = lambda self, offset, data: array("Q", [1] * -(-len(data) // blob.BLOCK))


def _break_the_removal():
    tiers.Tiers.forget = lambda self, key, seen=None: self.version(key)


def _break_the_check():
    freshness.Rule.is_met = lambda self, key, meta, checked: True


def _break_the_patience():
    HttpOptions.outage_wait = 0.0


def _break_the_budget():
    policy.room = lambda budget, index_bytes: 2 * budget


def _break_the_loans():
    queues.Loans.of = lambda self, medium: 0


def _break_the_wake_up():
    runners._Flag.set = lambda self: None


def _break_the_clean_up():
    membership.Membership.remove_files = reaper.ensure = lambda *arguments, **options: None


BREAKAGES = {
    "lock": _break_the_lock,
    "checksum": _break_the_checksum,
    "block-checksum": _break_the_block_checksum,
    "removal": _break_the_removal,
    "check": _break_the_check,
    "patience": _break_the_patience,
    "budget": _break_the_budget,
    "loans": _break_the_loans,
    "wake-up": _break_the_wake_up,
    "clean-up": _break_the_clean_up,
}
