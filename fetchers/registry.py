"""Which schemes there are beyond HTTP, files and commands: the services', and the user's own."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused
from aiocache.fetchers.buckets.azure import Azure
from aiocache.fetchers.buckets.base import Service
from aiocache.fetchers.buckets.gcs import Gcs
from aiocache.fetchers.buckets.hub import Hub
from aiocache.fetchers.buckets.s3 import S3

Hook = Callable[[str], Any]


class Hooks(NamedTuple):
    read: Hook | None
    locate: Hook | None
    list_prefix: Hook | None


registered: dict[str, Hooks] = {}


def register(
    scheme: str,
    read: Hook | None = None,
    *,
    locate: Hook | None = None,
    list_prefix: Hook | None = None,
) -> None:
    """Make `scheme://...` a source for every cache of this process and of its workers.

    Give `read` or `locate`. Each function may be async; otherwise it runs in a thread. It raises
    FileNotFoundError for an object that does not exist.

    Args:
        read: `read(url)` gives the object: bytes, a binary file, or an iterable of bytes.
        locate: `locate(url)` gives an http(s) URL of the object, such as a presigned one. Ranges,
            retries and resuming then work as for any other.
        list_prefix: `list_prefix(prefix)` gives every URL that starts so. Globs need it.
    """
    if not isinstance(scheme, str) or not re.fullmatch(r"[a-z][a-z0-9+.-]*", scheme):
        raise ValueError(f"{scheme!r} is not a scheme. Give a lower-case name, without '://'.")
    if scheme in (*urls.PLAIN, *urls.BUCKETS, "zip"):
        raise ValueError(f"{scheme} is built in and cannot be replaced. Choose another name.")
    if (read is None) == (locate is None):
        raise TypeError("Give either read or locate.")
    hooks = Hooks(read, locate, list_prefix)
    for name, hook in hooks._asdict().items():
        if hook is not None and not callable(hook):
            raise TypeError(f"{name} must be a function of a URL, not {type(hook).__name__}.")
    registered[scheme] = hooks


class Schemes:
    """One handle's view of the schemes. Its endpoints are fixed when it is made, and travel with
    it, so that all of its processes agree on keys."""

    def __init__(self) -> None:
        self.services: dict[str, Service] = {"s3": S3(), "gs": Gcs(), "hf": Hub()}
        self.services |= dict.fromkeys(urls.AZURE, Azure())

    def __getstate__(self) -> tuple[dict[str, Service], dict[str, Hooks]]:
        return self.services, {name: each for name, each in registered.items() if _travels(each)}

    def __setstate__(self, state: tuple[dict[str, Service], dict[str, Hooks]]) -> None:
        self.services, brought = state
        for name, hooks in brought.items():
            registered.setdefault(name, hooks)

    def endpoints(self) -> tuple[str, ...]:
        return tuple(service.endpoint for service in self.services.values())

    def check(self, scheme: str) -> None:
        if (service := self.services.get(scheme)) is not None:
            if service.problem:
                raise Refused(service.problem)
        elif scheme == "zip":
            raise Refused("This names no archive. Write zip://MEMBER::URL")
        elif scheme not in urls.PLAIN and scheme not in registered:
            raise Refused(
                f"{scheme}:// is not supported. Use http(s)://, s3://, gs://, az://, hf://, file://,"
                " a path or pipe:, or add it with aiocache.fetchers.register. For spawned workers"
                " its functions must be picklable"
            )

    def name(self, url: str) -> str:
        """What names the object of a service's URL. This is part of the stored format."""
        self.check(scheme := urls.scheme(url))
        service = self.services[scheme]
        return f"\0bucket\0{service.endpoint}\0{service.canonical(urls.identity(url))}"

    def split(self, url: str) -> tuple[str, str]:
        """The part of a URL that cannot be listed, and the rest."""
        if (service := self.services.get(scheme := urls.scheme(url))) is None:
            return url[: len(scheme) + 3], url[len(scheme) + 3 :]
        key = service.split(url)[1]
        return url[: len(url) - len(key)].removesuffix("/") + "/", key

    def host(self, url: str) -> str:
        """The name under which requests for a URL are limited, or "" for files and commands."""
        if url.startswith(urls.HTTP) or (scheme := urls.scheme(url)) in ("http", "https"):
            try:
                return urls.origin(url)
            except ValueError:  # Opening it will say what is wrong.
                return ""
        if (service := self.services.get(scheme)) is not None:
            return service.host(url)
        if urls.is_member(url):
            return self.host(urls.outermost(url))
        return "" if scheme in urls.PLAIN else f"{scheme}://"


def _travels(hooks: Hooks) -> bool:
    """A lambda must not break the pickling of a cache that has no use for it."""
    try:
        pickle.dumps(hooks)
    except Exception:
        return False
    return True
