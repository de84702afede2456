"""What every source is asked, and what it answers."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from aiocache._sizes import GIB, MIB, format_size
from aiocache.errors import FetchError, NotFoundError
from aiocache.fetchers import urls

#: Without `max_bytes`, this is what stops a body that declares no length and never ends.
_UNDECLARED_LIMIT = 16 * GIB
#: Objects from this size on are fetched over several connections.
PARALLEL_FROM = 32 * MIB


class Version(NamedTuple):
    """What a source says to tell one state of an object from another."""

    etag: str = ""
    modified: str = ""
    #: Whether the source serves ranges of it.
    ranges: bool = False
    #: For one with no validator: whether its reply says not to count on it staying the same.
    is_passing: bool = False
    #: A digest of the credentials that it was fetched with, if the reply may depend on them.
    owner: str = ""

    @property
    def validator(self) -> str:
        """A value under which ranges may be joined, or "". A weak ETag is not one, and no date
        may stand in for it (RFC 9110, 13.1.5)."""
        return "" if self.etag.startswith("W/") else self.etag or self.modified

    @property
    def joinable(self) -> bool:
        """Whether parts of it can be fetched apart and put together."""
        return self.ranges and bool(self.validator)

    def conditions(self) -> dict[str, str]:
        """The headers that ask for an object unless it is still this version."""
        if self.etag:
            return {"If-None-Match": self.etag}
        return {"If-Modified-Since": self.modified} if self.modified else {}

    def differs(self, other: Version) -> bool:
        if self.etag and other.etag:
            return self.etag != other.etag
        return bool(self.modified and other.modified) and self.modified != other.modified

    def encode(self) -> bytes:
        text = f"{self.etag}\n{self.modified}\n{'r' * self.ranges}"
        text += "\np" * self.is_passing + (f"\n{self.owner}@" if self.owner else "")
        return text.encode("utf-8", "surrogateescape")

    @classmethod
    def decode(cls, raw: bytes) -> Version:
        """From the end of an entry's meta, after any name."""
        text = raw.rpartition(b"\0")[2].decode("utf-8", "surrogateescape")
        etag, modified, ranges, *rest = *text.split("\n"), "", ""
        owner = next((each[:-1] for each in rest if each.endswith("@")), "")
        return cls(etag, modified, bool(ranges), "p" in rest, owner)


class FirstRequest:
    """Marks the first request for an object, which may be on its way already."""

    #: What the source signed it with, and its number in a trace, if it has been sent.
    signed: object = None
    number = 0

    def close(self) -> None:
        """Give up whatever it still holds."""


class Request(NamedTuple):
    url: str
    start: int = 0
    stop: int | None = None
    #: Raise `Changed` if the object is no longer this version.
    expect: Version | None = None
    #: Raise `NotModified` if the object is still this version.
    unless: Version | None = None
    first: FirstRequest | None = None
    #: Whether a cached copy will be used if this fails, so that it should not wait for the source.
    is_check: bool = False

    @property
    def is_range(self) -> bool:
        return self.start > 0 or self.stop is not None


class Changed(Exception):
    """The object is not the one that the bytes received so far belong to."""


class NotModified(Exception):
    pass


class NoRanges(Exception):
    """Only the whole object will do, of `size` bytes if the source says. It gives no ranges, or
    none that are sure to be of one version."""

    def __init__(self, size: int | None = None) -> None:
        self.size = size


class Refused(Exception):
    """The request cannot be made or its answer used, and trying again would not change that."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Body(Protocol):
    #: Of the whole object, if the source says.
    size: int | None
    version: Version
    #: After the end: False if the body may have been cut and nothing could tell.
    confirmed: bool
    #: Where the first reply ends, if only the object's start was asked for. `read` goes on past it.
    reach: int | None

    async def read(self) -> bytes:
        """The next bytes, or b"" at the end. Interruptions are mended here where they can be."""

    def close(self) -> None: ...


class Source(Protocol):
    async def open(self, request: Request) -> Body: ...

    async def close(self) -> None: ...


class HostBoard(Protocol):
    """Limits on hosts, shared with other processes. No call waits."""

    def take_slot(self, host: bytes, limit: int) -> int | None: ...
    def release_slot(self, host: bytes, slot: int) -> bool: ...
    def delay(self, host: bytes, rate: float | None) -> float: ...
    def pause(self, host: bytes, seconds: float) -> None: ...
    def share(self, host: bytes, held: int, wanted: int) -> int: ...


class Observer(Protocol):
    def requested(self) -> None: ...
    def retried(self) -> None: ...
    def throttled(self) -> None: ...


def refusal_of(url: str, why: Refused | str) -> FetchError:
    """The error for a refusal that no attempts were counted for."""
    status = getattr(why, "status", None)
    kind = NotFoundError if status == 404 else FetchError
    return kind(str(why), url=urls.redact(url), status=status, attempts=0)


def undeclared_limit(max_bytes: object) -> int:
    return max_bytes if isinstance(max_bytes, int) else _UNDECLARED_LIMIT


def too_large(shown_url: str, limit: int, status: int | None = None) -> FetchError:
    return FetchError(
        f"The object is larger than the limit of {format_size(limit)}. If that is expected, raise"
        " HttpOptions(max_bytes=...)",
        url=shown_url,
        status=status,
    )
