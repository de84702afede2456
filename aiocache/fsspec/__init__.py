"""A read-only fsspec file system: `fsspec.open("aiocache::https://...")` reads through the cache.

In a chain, fsspec strips the scheme from a bucket's path and passes it as `target_protocol`. So a
path here is a whole URL or such a remainder, and listings name things the way they were asked for.
"""

from __future__ import annotations

import contextlib
import errno
import importlib.util
import os
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from aiocache._core.client import BUFFER, Client, File, drive

try:
    import fsspec
    from fsspec.implementations.chained import ChainedFileSystem
    from fsspec.registry import known_implementations
except ImportError as error:
    raise ImportError(
        "aiocache.fsspec needs fsspec 2025.12 or later. Install aiocache-loader's fsspec extra."
    ) from error

from aiocache._sync import SyncCache
from aiocache.errors import FetchError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.options import HttpOptions
from aiocache.fetchers.registry import Schemes
from aiocache.fsspec import _browsing
from aiocache.stores import folder

__all__ = ["AiocacheFileSystem"]

_OURS = "aiocache://"
_ALIASES = {"gcs": "gs", "s3a": "s3", "local": "file"}
_UNLISTED = *urls.PLAIN, "zip"
#: What fsspec and its users pass to any file system, and what means nothing to this one.
_GENERIC = {"fo", "asynchronous", "loop", "use_listings_cache", "listings_expiry_time", "max_paths"}
#: What Hugging Face asks of aiohttp for each compressed file.
_AS_WE_DO = {"requote_redirect_url", "trust_env"}
_RENAMED = {
    "cache_storage": "directory",
    "check_files": "revalidate_after",
    "expiry_time": "revalidate_after",
    "cache_mapper": "key",
}

#: fsspec makes a file system for every URL. Those with equal options share a handle.
_shared: deque[tuple[object, SyncCache]] = deque(maxlen=8)


def _cache_for(options: dict[str, Any]) -> SyncCache:
    for old in sorted(options.keys() & _RENAMED):
        raise TypeError(f"{old} is an option of fsspec's own caches. Here, use {_RENAMED[old]}.")
    if isinstance(options.get("http"), Mapping):
        options["http"] = HttpOptions(**options["http"])
    identity = options, folder.resolve(options.get("directory")), Schemes().endpoints()
    for known, cache in _shared.copy():
        if known == identity and not Client.of(cache).is_closed:
            return cache
    _shared.append((identity, cache := SyncCache(**options)))
    return cache


class AiocacheFileSystem(ChainedFileSystem):  # type: ignore[misc]
    """Takes the arguments of `SyncCache`, or one that is already open as `cache`."""

    protocol = "aiocache"
    # fsspec tells instances apart by the repr of their options, which leaves out credentials.
    cachable = False

    def __init__(
        self,
        *,
        cache: SyncCache | None = None,
        target_protocol: str | None = None,
        target_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if target_options:
            raise ValueError(
                f"The options for {target_protocol} ({', '.join(target_options)}) would have no"
                " effect, as aiocache sends the requests itself. Put `aiocache::` right before the"
                " URL, and pass aiocache={'http': {...}}. Buckets are set up in the environment."
            )
        options = {name: value for name, value in options.items() if name not in _GENERIC}
        if unknown := set(options.pop("client_kwargs", ())) - _AS_WE_DO:
            raise TypeError(
                f"client_kwargs has {min(unknown)}, which would have no effect. Use http."
            )
        if cache is not None and (options or not isinstance(cache, SyncCache)):
            raise TypeError("cache must be a SyncCache, and then no other option can be given.")
        self.cache = _cache_for(options) if cache is None else cache
        self._scheme = _ALIASES.get(target_protocol or "local", target_protocol)
        self._client = Client.of(self.cache)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        path = os.fspath(path).removeprefix("aiocache::")
        # Hugging Face opens any listed name that has a scheme as it is, which would pass us by.
        if not urls.split(url := path.removeprefix(_OURS))[0]:
            path = url
        return path if urls.is_http(url) else path.rstrip("/") or path

    def unstrip_protocol(self, name: str) -> str:
        return _OURS + self._url(name)

    def _url(self, path: Any) -> str:
        name: str = self._strip_protocol(path).removeprefix(_OURS)
        if not urls.split(name)[0]:
            return name if self._scheme == "file" else f"{self._scheme}://{name}"
        scheme, _, rest = name.partition("://")
        return f"{_ALIASES.get(scheme, scheme)}://{rest}"

    def _kind(self, path: Any) -> str:
        """ "file", "bucket" for all that can be listed, or "single" for what cannot."""
        scheme = urls.scheme(self._url(path))
        return "file" if scheme == "file" else "single" if scheme in _UNLISTED else "bucket"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise OSError(errno.EROFS, "aiocache only reads. Write to the URL without `aiocache::`")

    rm = rm_file = rmdir = mkdir = makedirs = copy = cp_file = _refuse

    def _open(self, path: str, mode: str = "rb", **_: Any) -> _File:
        return _File(self, path) if mode == "rb" else self._refuse()

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **more: Any
    ) -> list[str]:
        names = self._strip_protocol(path if isinstance(path, list) else [path])
        found = {name for name in names if self._kind(name) == "single"}
        if others := [name for name in names if name not in found]:
            if recursive and maxdepth is None:
                maxdepth = sys.maxsize  # With a depth, `glob` matches folders too.
            found.update(super().expand_path(others, recursive, maxdepth, **more))
        return sorted(found)

    def get(self, rpath: Any, lpath: Any, *args: Any, **more: Any) -> None:
        # fsspec would take a URL with a query for a pattern, and so `lpath` for a folder.
        if isinstance(rpath, str) and self._kind(rpath) == "single":
            rpath, lpath = [rpath], os.path.expanduser(lpath)
            if not (lpath.endswith("/") or os.path.isdir(lpath)):
                lpath = [lpath]
        super().get(rpath, lpath, *args, **more)

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> Any:
        return self.cache.get(self._url(path), start=start or 0, stop=end)

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **more: Any) -> Any:
        start, end = more.get("start"), more.get("end")
        paths = self.expand_path(path, recursive)
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(path, start, end)
        if recursive:
            paths = self._without_folders(paths)
        if start or end is not None:
            found = self.cat_ranges(paths, start, end, on_error=on_error)
        else:
            found = self.cache.get_many(
                map(self._url, paths), return_exceptions=on_error != "raise"
            )
        pairs = zip(paths, found, strict=True)
        return {name: data for name, data in pairs if on_error != "omit" or type(data) is bytes}

    def _without_folders(self, names: list[str]) -> list[str]:
        """Asking costs a request, so in a bucket only those with something below them are asked."""
        parents = {name.rpartition("/")[0].rstrip("/") for name in names}
        doubtful = (name for name in names if name in parents or self._kind(name) == "file")
        folders = set(filter(self.isdir, doubtful))
        return [name for name in names if name not in folders]

    def cat_ranges(
        self,
        paths: list[str],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **_: Any,
    ) -> list[Any]:
        if isinstance(paths, str):
            raise TypeError("paths must be a list. For one path, use cat_file.")
        edges = [list(e) if isinstance(e, Iterable) else [e] * len(paths) for e in (starts, ends)]
        if any(len(each) != len(paths) for each in edges):
            raise ValueError("starts and ends must each be one value, or one for each path.")
        return _browsing.each(
            self._client,
            lambda there, wanted: there.get(self._url(wanted[0]), wanted[1] or 0, wanted[2], None),
            list(zip(paths, *edges, strict=True)),
            on_error != "raise",
        )

    def sizes(self, paths: Iterable[str]) -> list[int]:
        return _browsing.each(
            self._client, lambda client, url: client.size(url), [self._url(p) for p in paths]
        )

    def info(self, path: str, **_: Any) -> Any:
        name, url, kind = self._strip_protocol(path), self._url(path), self._kind(path)
        if kind == "file":
            return fsspec.filesystem("file").info(url)
        if kind == "bucket" and _browsing.is_root(self._client, url):
            if _browsing.is_folder(self._client, url):
                return _entry(name, None)
            raise NotFoundError("This is missing or empty. Check the name", url=urls.redact(url))
        try:
            size = self.cache.size(url)
            return _entry(
                name, None if not size and _browsing.is_marker(self._client, url) else size
            )
        except FetchError:
            with contextlib.suppress(FetchError):
                if kind == "bucket" and _browsing.is_folder(self._client, url):
                    return _entry(name, None)
            raise

    def _type(self, path: str) -> str | None:
        """Only a missing object gives None. A refusal or an outage is an error, not a "no"."""
        try:
            return str(self.info(path)["type"])
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self, path: str, **_: Any) -> bool:
        return self._type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._kind(path) != "single" and self._type(path) == "directory"

    def ls(self, path: str, detail: bool = True, **_: Any) -> Any:
        name, url, kind = self._strip_protocol(path), self._url(path), self._kind(path)
        if kind == "file":
            return fsspec.filesystem("file").ls(url, detail=detail)
        inner = _browsing.inside(self._client, url) if kind == "bucket" else []
        if not inner:
            entry = self.info(path)
            return [] if entry["type"] == "directory" else [entry if detail else name]
        names = [f"{name}/{each}" for each in inner]
        return self._entries(names) if detail else self._listed(names, False)

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **_: Any,
    ) -> Any:
        name, url, kind = self._strip_protocol(path), self._url(path), self._kind(path)
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1.")
        if kind == "file":
            return fsspec.filesystem("file").find(url, maxdepth, withdirs, detail)
        lister = _browsing.inside if maxdepth == 1 else _browsing.below
        if not (inner := lister(self._client, url) if kind == "bucket" else []):
            return self._listed([name] if self.isfile(path) else [], detail)
        folders = {key[: at + 1] for key in inner for at, c in enumerate(key) if c == "/"}
        keys = {*inner, *folders, ""} if withdirs else set(inner) - folders
        kept = [key for key in keys if not maxdepth or key[:-1].count("/") < maxdepth]
        return self._listed([f"{name}/{key}" for key in kept], detail)

    def glob(self, path: str, maxdepth: int | None = None, **more: Any) -> Any:
        name, url, kind = self._strip_protocol(path), self._url(path), self._kind(path)
        slash = "/" * os.fspath(path).endswith("/")
        if kind == "file":
            return fsspec.filesystem("file").glob(url + slash, maxdepth, **more)
        if kind == "single":
            return self._listed([name], more.get("detail", False))
        if maxdepth is not None or slash or not fsspec.core.has_magic(name):
            return super().glob(path, maxdepth, **more)
        # The pattern and its matches begin alike, with the part of the URL that `name` may lack.
        skipped = url.index("://") + 3
        start = name.removesuffix(url[skipped:])
        found = [start + each[skipped:] for each in _browsing.matching(self._client, url)]
        return self._listed(found, more.get("detail", False))

    def _listed(self, names: list[str], detail: bool) -> Any:
        """Folders come with a slash. Sizes cost a request each, so only `detail` asks for them."""
        if not detail:
            return sorted(set(self._strip_protocol(names)))
        found: dict[str, Any] = {}
        for entry in self._entries(names):
            found.setdefault(entry["name"], entry)  # An object comes before a folder of its name.
        return found

    def _entries(self, names: list[str]) -> list[dict[str, Any]]:
        files = [name for name in names if self._strip_protocol(name) == name]
        sizes = dict(zip(files, self.sizes(files), strict=True))
        return [_entry(self._strip_protocol(name), sizes.get(name)) for name in sorted(names)]


def _entry(name: str, size: int | None) -> dict[str, Any]:
    return {"name": name, "size": size or 0, "type": "directory" if size is None else "file"}


class _File(File):
    """Readable while it downloads. It pickles as its path and position."""

    def __init__(self, fs: AiocacheFileSystem, path: str, position: int = 0) -> None:
        self.fs, self.path, self.blocksize = fs, path, BUFFER
        super().__init__(fs._client.open_lazily(fs._client.target(fs._url(path))))
        self.seek(position)

    @property
    def size(self) -> int:
        return drive(self._reader.size())

    def info(self) -> dict[str, Any]:
        return _entry(self.path, self.size)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _File, (self.fs, self.path, self.tell())


class _Absent(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """fsspec wants a class for each link of a chain, though we never use a bucket's own."""

    def __init__(self, *_: Any, **__: Any) -> None:
        advice = known_implementations[self.protocol].get("err", "Its package is missing")
        raise ImportError(f"{advice}, and start Python again. Or put `aiocache::` before the URL.")


def _register() -> None:
    fsspec.register_implementation("aiocache", AiocacheFileSystem, clobber=True)
    for scheme in (*urls.BUCKETS, "gcs", "s3a"):
        if scheme in known_implementations and scheme not in fsspec.registry:
            package = known_implementations[scheme]["class"].partition(".")[0]
            if importlib.util.find_spec(package) is None:
                fsspec.register_implementation(
                    scheme, type("Absent", (_Absent,), {"protocol": scheme})
                )


_register()
