"""What each storage service must tell: where an object is, how to sign, and how to list."""

from __future__ import annotations

import abc
import enum
import importlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple
from urllib.parse import quote, urlencode

from aiocache._process import fork
from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused

#: Seconds after which credentials that name no expiry are looked up again.
UNDATED = 600.0
_BUCKET = re.compile(r"[A-Za-z0-9$][A-Za-z0-9._-]{0,254}")


class Address(NamedTuple):
    """An HTTP URL, quoted as it is sent, and the region that it is signed for."""

    url: str
    region: str = ""


class Page(NamedTuple):
    keys: list[str]
    #: Each ends in a slash.
    folders: list[str]
    #: What asks for the next page, or "" after the last.
    token: str
    #: For each key, the ETag that its object is served with, or "". Empty if the source has none.
    etags: Sequence[str] = ()


class Fault(enum.Enum):
    """Why a service refused, as far as it changes what to do."""

    STALE = enum.auto()
    DENIED = enum.auto()
    ARCHIVED = enum.auto()
    NO_BUCKET = enum.auto()
    NO_REVISION = enum.auto()
    GATED = enum.auto()
    CLOCK = enum.auto()
    REGION = enum.auto()
    UNPAID = enum.auto()
    ALLOWANCE = enum.auto()
    #: By the host that the service redirected to, which was sent no credentials.
    LINK = enum.auto()
    THROTTLED = enum.auto()
    TIMEOUT = enum.auto()


@dataclass(frozen=True)
class Found:
    """Credentials, in the form that their service signs with. None stands for none."""

    secret: Any = field(repr=False)
    seconds: float = UNDATED


@dataclass
class Grant:
    """Credentials in use. Times are by the wall clock, which goes on while a machine sleeps."""

    secret: Any = field(repr=False)
    refresh_at: float
    expires_at: float


class Service(abc.ABC):
    """Making one reads settings only: no vendor's library, no credentials and no network.

    A forked child inherits `grant` and goes on with it. A pickle holds no credentials.
    """

    name: ClassVar[str]
    extra: ClassVar[str]
    #: What a bucket is called there, how to give credentials, and what permits reading.
    unit: ClassVar[str] = "bucket"
    login: ClassVar[str]
    permission: ClassVar[str]
    faults: ClassVar[Mapping[str, Fault]]
    #: Whether it answers for an object with a signed redirect.
    redirects: ClassVar[bool] = False

    grant: Grant | None = None
    #: The vendor's own object, and the process that made it.
    _session: tuple[int, Any] | None = None

    def __init__(self) -> None:
        #: Which server holds the buckets. It is part of every key.
        self.endpoint = ""
        #: What is wrong with the settings. It matters only to those who use this service.
        self.problem = ""
        try:
            self._configure()
        except ValueError as error:
            self.problem = str(error)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "grant": None, "_session": None}

    @abc.abstractmethod
    def _configure(self) -> None: ...

    def canonical(self, url: str) -> str:
        """One spelling for all URLs of an object."""
        return url

    def split(self, url: str) -> tuple[str, str]:
        """The bucket and the key."""
        bucket, _, key = url.partition("://")[2].partition("/")
        if not _BUCKET.fullmatch(bucket):
            raise Refused(
                f"The URL has no valid {self.unit} name. Write {url[:2]}://{self.unit.upper()}/KEY,"
                " with no host, user or wildcard in the first part"
            )
        return bucket, key

    def host(self, url: str) -> str:
        """The name under which requests for `url` are limited."""
        return urls.origin(self.endpoint)

    @abc.abstractmethod
    def locate(self, bucket: str, key: str) -> Address: ...

    @abc.abstractmethod
    def locate_page(self, bucket: str, prefix: str, deep: bool, token: str) -> Address:
        """A page of the keys that start with `prefix`: all of them, or up to the next slash."""

    @abc.abstractmethod
    def read_page(self, body: bytes, headers: Mapping[str, str]) -> Page: ...

    @abc.abstractmethod
    def find_credentials(self, afresh: bool) -> Found:
        """It blocks. `afresh` says that the last ones were refused."""

    def sign(self, address: Address, headers: dict[str, str], secret: Any) -> str:
        """Add to `headers`, and return the URL to send. By default the secret is headers."""
        headers.update(secret or ())
        return address.url

    @abc.abstractmethod
    def error_code(self, headers: Mapping[str, str], body: str) -> str: ...

    def moved(self, bucket: str, used: Address, headers: Mapping[str, str], body: str) -> bool:
        """Whether a refusal says that the bucket is elsewhere. If so it is now located there."""
        return False

    def _library(self, module: str) -> Any:
        try:
            return importlib.import_module(module)
        except ImportError as error:
            raise Refused(
                f"Credentials for {self.name} are found by {module.partition('.session')[0]}, which"
                f" cannot be imported ({error}). Install aiocache-loader with its extra"
                f" [{self.extra}]"
            ) from None

    def _kept(self, afresh: bool) -> Any:
        """The vendor's object, unless it is the parent's, whose sockets and locks are not ours."""
        made_in, session = self._session or (None, None)
        if session is not None and made_in != fork.generation():
            fork.abandon(session)
            self._session = session = None
        return None if afresh else session

    def _keep(self, session: Any) -> Any:
        self._session = fork.generation(), session
        return session


def setting(*names: str) -> str:
    """The first of these environment variables that is set."""
    return next((value for name in names if (value := os.environ.get(name, "").strip())), "")


def is_true(value: str) -> bool:
    return value.lower() in ("1", "true", "yes", "on")


def endpoint_from(value: str, named_by: str) -> str:
    """In one spelling, as keys are made from it."""
    try:
        if urls.is_http(value) and not re.search(r"[@?#\s]", value):
            return urls.origin(value) + urls.wire_target(value).rstrip("/")
    except ValueError:
        pass
    raise ValueError(
        f"{named_by} is not an endpoint. Give it as https://host or http://host:port, with no"
        " password or query"
    )


def quoted(text: str, safe: str = "/") -> str:
    try:
        return quote(text, safe)
    except UnicodeEncodeError:
        raise Refused("The key is not valid Unicode text. Correct it") from None


def query(parameters: Mapping[str, str]) -> str:
    """Sorted and quoted as signatures need it. Empty values are left out."""
    return urlencode(sorted(pair for pair in parameters.items() if pair[1]), quote_via=quote)


def element(name: str, xml: str) -> str:
    """A short word from an error document, which may be cut or no XML at all."""
    found = re.search(rf"<{name}>([\w.-]{{1,64}})</{name}>", xml, re.ASCII)
    return found[1] if found else ""
