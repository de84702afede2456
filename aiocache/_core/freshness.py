"""Which cached copies a handle may use without asking their source.

By default, those that the source has confirmed since the job began, to the same credentials. A
record holds the time of its last confirmation to the credentials that fetched it. A confirmation to
any others is an entry of its own, a *voucher*, since a record's meta cannot change.
"""

from __future__ import annotations

import collections
import math
import re
import time
from collections.abc import Sequence
from hashlib import sha256

from aiocache._core.archives.editions import MemberRule
from aiocache._core.settings import Settings
from aiocache.errors import FetchError
from aiocache.fetchers.base import Version
from aiocache.fetchers.owners import Owners
from aiocache.fetchers.urls import HTTP, Url, as_text, is_member, split_member
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.log.records import Entry, without_name
from aiocache.stores.since import ANY_TIME, Since, Summary
from aiocache.stores.tiers import Tiers

#: URLs that name one version for good: a Hub commit, and the version ids of S3, Azure and Google.
_is_pinned = re.compile(
    r"^hf://(?:[^/@]+/){1,2}[^/@]+@[0-9a-f]{40}/|^https?://[^?]*/resolve/[0-9a-f]{40}/"
    r"|^https?://[^?]*\?(?:.*&)?(?:versionId=[\w.%+-]{32,}|generation=\d{16}"
    r"|(?:versionid|snapshot)=\d{4}-\d\d-\d\dT[\w.:%]{16,})(?:&|$)"
).match
#: How the meta of a copy that has no owner ends.
_NO_OWNER = b"\n", b"r", b"p"
#: Replies in a row that refuse a check, after which it is the host that is at fault.
_REFUSALS = 8
#: Seconds for which such a host is left alone. They double while it goes on failing.
_FIRST_REST, _LONGEST_REST = 5.0, 600.0
_MOST_EXCUSED = _MOST_ARCHIVES = 1 << 16
#: Seconds after a listing in which another dataset may join its job.
_MADE_TOGETHER = 60.0


class Rule(Since):
    """For readers with the credentials of `owner`."""

    owner = ""
    #: Whether a copy is good for a whole job, and may be used if its source cannot be asked.
    is_per_job = False
    #: Whether its host is being left alone.
    is_resting = False
    #: Whether the copy is in doubt whatever its source says of its version.
    is_doubted = False
    _own: bytes | tuple[bytes, ...] = _NO_OWNER
    _trusted: tuple[bytes, ...] = ()
    _excused: dict[bytes, None]

    def is_met(self, key: bytes, meta: bytes, checked: float) -> bool:
        if (checked >= self and meta.endswith(self._own)) or without_name(meta) in self._trusted:
            return True
        return (self.is_resting or key in self._excused) and self.may_excuse(meta)

    def accepts(self, tiers: Tiers, found: Entry | Summary) -> bool:
        if self.is_met(found.key, found.meta, found.checked):
            return True
        if self.owns(found.meta):
            return False
        voucher = tiers.summary(self._voucher_key(found))
        return voucher is not None and voucher.checked >= self

    def owns(self, meta: bytes) -> bool:
        return meta.endswith(self._own)

    def may_excuse(self, meta: bytes) -> bool:
        """One tenant's copy never stands in for another's."""
        return self.is_per_job and (self.owns(meta) or not self.owner or meta.endswith(_NO_OWNER))

    def excuse(self, key: bytes) -> None:
        if len(self._excused) >= _MOST_EXCUSED:
            self._excused.clear()
        self._excused[key] = None

    def _voucher_key(self, found: Entry | Summary) -> bytes:
        name = b"\0voucher\0%b%b%d" % (found.key, self.tag, found.checksum)
        return sha256(name).digest()[:13] + found.key[13:]


def confirm(tiers: Tiers, confirmed: Sequence[tuple[Since, Entry | Summary]], asked: float) -> None:
    """The source, asked at that time or later, has told the readers of each rule that its copy is
    current. It blocks."""
    own, vouchers = [], []
    for rule, found in confirmed:
        if isinstance(rule, Rule) and not rule.owns(found.meta):
            voucher = tiers.entry(rule._voucher_key(found), b"", b"", asked)
            vouchers.append(voucher)
            found = voucher  # It may be there already, from an earlier job.
        own.append((found.key, found.checksum))
    tiers.confirm(own, asked)
    tiers.store_all([(entry, tiers.version(entry.key)) for entry in vouchers])


def _activity(tiers: Tiers) -> list[int]:
    counts = Count.memory_hits, Count.shared_hits, Count.disk_hits, Count.downloads
    return [tiers.machine.total(count) for count in (*counts, Count.not_modified)]


class Freshness:
    """One handle's rules, in this process."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.owners = Owners(settings.http, settings.schemes)
        #: By host: failed checks in a row, and for those left alone, until when and for how long.
        self._refusals = collections.Counter[str]()
        self._rests: dict[str, tuple[float, float]] = {}
        self._excused: dict[bytes, None] = {}
        self._rules: dict[tuple[str, bool, bool], Rule] = {}
        self._usual: Since | None = None
        self._archives: dict[str, MemberRule] = {}
        self._listed: tuple[float, list[int]] | None = None
        self._reset()

    def has_listed(self) -> bool:
        return self._listed is not None

    def note_listing(self, tiers: Tiers) -> None:
        self._listed = time.monotonic(), _activity(tiers)

    def begin_job(self, tiers: Tiers | None) -> None:
        """Datasets that are made together, with nothing read in between, are one job. Or the second
        would void all that the first one's listing has confirmed."""
        if self._listed and tiers and time.monotonic() - self._listed[0] < _MADE_TOGETHER:
            if self._listed[1] == _activity(tiers):
                return
        self._listed = None
        self._settings.job.begin()
        self.owners.forget()
        self._refusals.clear()
        self._rests, self._excused, self._rules, self._archives = {}, {}, {}, {}
        self._reset()

    def _reset(self) -> None:
        settings = self._settings
        is_steady = settings.revalidate_after in (None, math.inf) and not self._rests
        has_owners = settings.http.headers or settings.http.auth
        is_usual = is_steady and not (settings.offline or has_owners)
        self._usual = self._rule("", False, False) if is_usual else None

    def since(self, url: Url, is_list: bool = False) -> Since:
        """A list that has no validator is not trusted."""
        if type(url) is not str:
            url = as_text(url)
        if "?" in url or "@" in url or "/resolve/" in url:
            if _is_pinned(url):
                return ANY_TIME
        elif self._usual is not None and url.startswith(HTTP) and not is_list:
            return self._usual
        if is_member(url):
            return self.of_members(split_member(url)[1])
        if self._settings.offline:
            return ANY_TIME
        return self._rule(self.owners.of(url), is_list, self.is_resting(url))

    def of_members(self, archive: str) -> MemberRule:
        if (rule := self._archives.get(archive)) is None:
            if len(self._archives) >= _MOST_ARCHIVES:
                self._archives = {}
            rule = self._archives[archive] = MemberRule(math.inf)
        return rule

    def is_resting(self, url: str) -> bool:
        rest = self._rests.get(self._settings.schemes.host(url)) if self._rests else None
        return rest is not None and time.monotonic() < rest[0]

    def _rule(self, owner: str, is_list: bool, is_resting: bool) -> Rule:
        if (rule := self._rules.get(kind := (owner, is_list, is_resting))) is not None:
            return rule
        age = self._settings.revalidate_after
        rule = self._new_rule(self._settings.job.began if age is None else time.time() - age, owner)
        if age is None:
            rule.is_per_job, rule.is_resting = True, is_resting
        if age is None and not is_list:
            rule._trusted = tuple(Version(ranges=r, owner=owner).encode() for r in (False, True))
        if age in (None, math.inf):
            self._rules[kind] = rule
        return rule

    def _new_rule(self, since: float, owner: str) -> Rule:
        rule = Rule(since)
        rule._excused = self._excused
        if owner:
            rule.owner = owner
            rule._own = rule.tag = Version(owner=owner).encode().removeprefix(Version().encode())
        return rule

    def doubting(self, url: str) -> Rule:
        rule = self._new_rule(time.time(), self.owners.of(url))
        rule.is_doubted, rule._excused = True, {}
        return rule

    def answered(self, url: str) -> None:
        """A check has been made."""
        if self._refusals:
            self._refusals.pop(host := self._settings.schemes.host(url), None)
            if self._rests.pop(host, None):
                self._reset()

    def failed(self, url: str, error: FetchError) -> None:
        """A check could not be made. A status may concern that one object."""
        host, now = self._settings.schemes.host(url), time.monotonic()
        self._refusals[host] += _REFUSALS if error.status is None else 1
        until, rest = self._rests.get(host, (0.0, _FIRST_REST / 2))
        if host and self._refusals[host] >= _REFUSALS and until <= now:
            rest = min(2 * rest, _LONGEST_REST)
            self._rests[host], self._usual = (now + rest, rest), None
