"""WebDataset's caching functions on this cache, for pipelines that already use them.

`cache_dir` defaults to $WDS_CACHE, else our default cache. `cache_size`, in bytes, is the budget of
the disk tier; -1 means $WDS_CACHE_SIZE, else the cache's own. $WDS_VERBOSE_CACHE=1 is `verbose`.
As in WebDataset, `pipe:` specs run their command.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import shutil
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from aiocache._core.client import Client, drive
from aiocache._core.client import File as StreamedFile
from aiocache._formats import tar
from aiocache._formats.tar import describe
from aiocache._process import fork
from aiocache._process.files import File
from aiocache._sizes import MIB, format_size, parse_size
from aiocache._sync import SyncCache
from aiocache.datasets._shards.samples import iter_samples
from aiocache.datasets._shards.sources import drop_bad, parsed
from aiocache.datasets._shards.specs import LiteralUrl
from aiocache.datasets._shards.tools import replacing
from aiocache.errors import FormatError
from aiocache.fetchers import local, urls
from aiocache.stores import folder
from aiocache.stores.blobs.leases import KeptPaths, Lease
from aiocache.stores.upkeep import trim

__all__ = [
    "FileCache",
    "LRUCleanup",
    "StreamingOpen",
    "cached_tarfile_samples",
    "cached_tarfile_to_samples",
    "cached_url_opener",
    "check_tar_format",
    "download",
    "get_file_cached",
    "get_filetype",
    "lru_cleanup",
    "pipe_cleaner",
    "url_to_cache_name",
]

_Path = str | os.PathLike[str]
_Handler = Callable[[Exception], object]
_ToName = Callable[[str], str]

_URL_IN_COMMAND = re.compile(r"""(?<![^\s'"=])(?:https?|hdfs|gs|ais|s3)://[^\s'"|]+""")
#: Enough of a file to unpack its first header: a bz2 block must be read whole.
_ENOUGH = 2 * MIB
_HANDLES_KEPT = 8
_PAGE = "(HTML document)"

_handles: dict[tuple[Any, ...], SyncCache] = {}
#: What keeps each thread's last path from `get_file_cached` alive.
_leases: dict[int, Lease] = {}
#: The earlier ones, by cache folder.
_kept: dict[str, KeptPaths] = {}
_keeping = fork.per_process(threading.Lock)


def _reraise(error: Exception) -> bool:
    raise error


def get_filetype(fname: _Path) -> str:
    """What the file holds, by its content, in the words of `file`: "POSIX tar archive", "POSIX tar
    archive (gzip compressed data)", "gzip compressed data", "HTML document", "empty" or "data"."""
    return describe(local.read(os.fspath(fname), 0, _ENOUGH))


def check_tar_format(fname: _Path) -> bool:
    """Whether the file starts as a tar archive does, be it plain or compressed."""
    return "tar archive" in get_filetype(fname)


def pipe_cleaner(spec: str) -> str:
    """The URL inside a `pipe:` command, else the command. Any other spec is returned as it is."""
    if not spec.startswith(urls.PIPE):
        return spec
    command = spec.removeprefix(urls.PIPE)
    found = _URL_IN_COMMAND.search(command)
    return found[0] if found else command


def url_to_cache_name(url: str, ndir: int = 0) -> str:
    """WebDataset's name for a copy: the file's own, after `ndir` of its folders. Of a command, or a
    URL of another kind, it is the last 128 characters, quoted."""
    parts = urllib.parse.urlparse(url)
    if parts.scheme in ("", "file", "http", "https", "ftp", "ftps", "gs", "s3", "ais"):
        return "/".join(parts.path.lstrip("/").split("/")[-ndir - 1 :])
    return urllib.parse.quote(url, safe="_+{}*,-")[-128:]


def get_file_cached(
    spec: _Path,
    cache_size: float = -1,
    cache_dir: _Path | None = None,
    url_to_name: _ToName | None = None,
    verbose: bool = False,
) -> str:
    """A local file with the bytes of `spec`, which lasts while the cache's budget allows, and at
    least until the next call.

    `url_to_name` gives the cache key, which by default is the whole URL or command.
    """
    _announce(cache := _cache(cache_size, cache_dir, url_to_name), os.fspath(spec), verbose)
    return _path_of(cache, os.fspath(spec))


def _path_of(cache: SyncCache, url: str) -> str:
    client = Client.of(cache)
    if last := _leases.pop(threading.get_ident(), None):
        last.release()
    if isinstance(lease := drive(client.lease(url)), str):
        return lease
    _leases[threading.get_ident()] = lease
    with _keeping():
        if (kept := _kept.get(name := str(cache.directory))) is None or kept.owner != os.getpid():
            kept = _kept[name] = KeptPaths()
        return kept.keep(client.tiers, lease, client.target(url).key)


class FileCache:
    """The stage that opens each shard of a pipeline from the cache. Making it begins a job.

    The cache keeps to `cache_size` at all times, so `cache_cleanup_interval` has no effect.
    """

    def __init__(
        self,
        cache_dir: _Path | None = None,
        *,
        url_to_name: _ToName | None = None,
        verbose: bool = False,
        validator: Callable[[str], object] | None = check_tar_format,
        handler: _Handler = _reraise,
        cache_size: float = -1,
        cache_cleanup_interval: float = 30,
    ) -> None:
        self.cache_dir, self.url_to_name = _directory(cache_dir), url_to_name
        self.verbose, self.validator, self.handler = verbose, validator, handler
        self._cache = _for_a_job(_cache(cache_size, cache_dir, url_to_name))

    def get_file(self, url: str) -> str:
        """As `get_file_cached`, for a file that `validator` accepts."""
        [item] = _opened(self._cache, [{"url": url}], _reraise, self.validator, self.verbose)
        with item["stream"]:
            return _path_of(self._cache, url)

    def __call__(self, urls: Iterable[str | dict[str, Any]]) -> Iterator[dict[str, Any]]:
        cache = self._cache
        for item in _opened(cache, _items(urls), self.handler, self.validator, self.verbose):
            yield {**item, "local_path": _path_of(cache, item["url"])}


class StreamingOpen:
    """The stage that opens each shard at once, and caches it as it is read."""

    def __init__(self, verbose: bool = False, handler: _Handler = _reraise) -> None:
        self.verbose, self.handler = verbose, handler
        self._cache = _for_a_job(_cache(-1, None, None))

    def __call__(self, urls: Iterable[str | dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for item in _items(urls):
            try:
                opened = self._open(item["url"])
            except Exception as error:
                if self.handler(error):
                    continue
                return
            yield item | opened

    def _open(self, url: str) -> dict[str, Any]:
        client = Client.of(self._cache)
        _announce(self._cache, url, self.verbose)
        if (target := client.target(url)).key:
            return {"stream": StreamedFile(client.open_lazily(target))}
        return {"stream": local.open_file(url), "local_path": urls.local_path(url)}


class LRUCleanup:
    """`lru_cleanup`, at most once in `interval` seconds."""

    def __init__(
        self,
        cache_dir: _Path | None = None,
        cache_size: float = 10**12,
        keyfn: Callable[[str], Any] | None = None,
        verbose: bool = False,
        interval: float | None = 30,
    ) -> None:
        self.cache_dir, self.cache_size, self.keyfn = cache_dir, cache_size, keyfn
        self.verbose, self.interval, self.last_run = verbose, interval, 0.0

    def set_cache_dir(self, cache_dir: _Path) -> None:
        self.cache_dir = cache_dir

    def cleanup(self) -> None:
        if time.time() >= self.last_run + (self.interval or 0):
            lru_cleanup(self.cache_dir, self.cache_size, self.keyfn, self.verbose)
            self.last_run = time.time()


def _items(given: Iterable[str | dict[str, Any]]) -> Iterator[dict[str, Any]]:
    return (each if isinstance(each, dict) else {"url": each} for each in given)


def _for_a_job(cache: SyncCache) -> SyncCache:
    if not fork.is_loader_worker():
        Client.of(cache).begin_job()
    return cache


def cached_url_opener(
    data: Iterable[dict[str, Any]],
    handler: _Handler = _reraise,
    cache_size: float = -1,
    cache_dir: _Path | None = None,
    url_to_name: _ToName | None = None,
    validator: Callable[[str], object] | None = check_tar_format,
    verbose: bool = False,
    always: bool = False,
) -> Iterator[dict[str, Any]]:
    """Add an open binary `stream` to each `{"url": ...}`. `always` caches local files too.

    A file for whose path `validator` returns False is an error. After an error, `handler` returns
    True to skip that URL and False to stop.
    """
    cache = _cache(cache_size, cache_dir, url_to_name, always)
    yield from _opened(cache, data, handler, validator, verbose)


def _opened(
    cache: SyncCache,
    data: Iterable[dict[str, Any]],
    handler: _Handler,
    validator: Callable[[str], object] | None,
    verbose: bool,
) -> Iterator[dict[str, Any]]:
    client = Client.of(cache)
    for item in data:
        url = os.fspath(item["url"])
        try:
            _announce(cache, url, verbose)
            opening = functools.partial(_open_valid, cache, url, validator)
            stream = drive(parsed(client, client.target(url), opening))
        except Exception as error:
            goes_on = False
            try:
                goes_on = bool(handler(error))
            finally:
                # Like a stream's bad shard, it is kept only to spare each epoch the download.
                if isinstance(error, FormatError) and (not goes_on or _PAGE in str(error)):
                    drive(drop_bad(client, url))
            if goes_on:
                continue
            return
        yield {**item, "stream": stream}


async def _open_valid(
    cache: SyncCache, url: str, validator: Callable[[str], object] | None
) -> BinaryIO:
    with cache.path(url) as path:
        if validator is not None and not validator(str(path)):
            raise _refused(url, str(path))
        stream = local.open_file(str(path))
        if Client.of(cache).target(url).key:
            File(os.dup(stream.fileno())).pin()  # The pin lasts while the stream is open.
    return stream


def cached_tarfile_samples(
    src: Iterable[dict[str, Any]],
    handler: _Handler = _reraise,
    cache_size: float = -1,
    cache_dir: _Path | None = None,
    verbose: bool = False,
    url_to_name: _ToName | None = None,
    always: bool = False,
) -> Iterator[dict[str, Any]]:
    """The samples of each `{"url": ...}`, as `aiocache.datasets.iter_samples` gives them."""
    cache = _cache(cache_size, cache_dir, url_to_name, always)
    yield from _samples(cache, handler, verbose, src)


def _samples(
    cache: SyncCache, handler: _Handler, verbose: bool, src: Iterable[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    def shards() -> Iterator[str]:
        for item in src:
            _announce(cache, url := os.fspath(item["url"]), verbose)
            yield LiteralUrl(url)

    yield from iter_samples(shards(), cache=cache, on_error=handler)


def cached_tarfile_to_samples(
    handler: _Handler = _reraise,
    cache_size: float = -1,
    cache_dir: _Path | None = None,
    verbose: bool = False,
    url_to_name: _ToName | None = None,
    always: bool = False,
) -> Callable[..., Iterator[dict[str, Any]]]:
    """`cached_tarfile_samples` with all but its first argument given: a stage of a pipeline. Making
    it begins a job, which the pipeline's workers are in through all their epochs."""
    cache = _for_a_job(_cache(cache_size, cache_dir, url_to_name, always))
    return functools.partial(_samples, cache, handler, verbose)


def lru_cleanup(
    cache_dir: _Path | None,
    cache_size: float,
    keyfn: Callable[[str], Any] | None = None,
    verbose: bool = False,
) -> None:
    """Evict until the cache holds at most `cache_size` bytes, least recently used first, or those
    first for whose file `keyfn` is lowest. Files in use stay, and so do all that are not ours."""
    if cache_size < 0 or not folder.Folder(_directory(cache_dir)).exists():
        return
    for size in trim(Client.of(_cache(math.inf, cache_dir, None)).tiers, cache_size, keyfn):
        _say(f"evicted {format_size(size)}", verbose)


def download(url: _Path, dest: _Path, chunk_size: int = MIB, verbose: bool = False) -> None:
    """Copy `url` to `dest` through the cache. `dest` appears whole or not at all."""
    if chunk_size < 1:
        raise ValueError(f"chunk_size={chunk_size!r} must be 1 or more bytes.")
    cache = _cache(-1, None, None)
    _announce(cache, os.fspath(url), verbose)
    with cache.open(url) as source, replacing(os.fspath(dest)) as copy:
        shutil.copyfileobj(source, copy, chunk_size)


def _directory(cache_dir: _Path | None) -> str:
    return folder.resolve(cache_dir or os.environ.get("WDS_CACHE"))


def _cache(
    size: float | None,
    directory: _Path | None,
    key: _ToName | None,
    always: bool = False,
) -> SyncCache:
    given = size is not None and size != -1
    wanted = size if given else os.environ.get("WDS_CACHE_SIZE")
    disk = None
    if wanted not in (None, "", "-1", math.inf):
        # To WebDataset, 0 means no limit.
        disk = parse_size(wanted or 0, "cache_size" if given else "WDS_CACHE_SIZE") or None
    name = (_directory(directory), disk, key, always)
    if (cache := _handles.get(name)) is None or Client.of(cache).is_closed:
        cache = SyncCache(name[0], disk=disk, key=key, cache_local=always, allow_pipe=True)
        _handles[name] = cache
        for old in list(_handles)[:-_HANDLES_KEPT]:
            _handles.pop(old, None)
    return cache


def _release_all() -> None:
    while _leases:
        _leases.popitem()[1].release()
    while _kept:
        _kept.popitem()[1].release()


fork.at_exit(_release_all)


def _refused(url: str, path: str) -> FormatError:
    start = urls.scrub(local.read(path, 0, tar.BLOCK).decode(errors="replace"))[:100]
    message = (
        f"the validator refused this file ({get_filetype(path)}), which starts with {start!r}."
        " Check the URL, and any login that it needs."
    )
    return tar.NotATarError(message, file=urls.redact(url), offset=0)


def _announce(cache: SyncCache, url: str, verbose: bool) -> None:
    if _is_verbose(verbose):
        with contextlib.suppress(Exception):  # The read itself will report it.
            near = not Client.of(cache).target(url).key or cache.contains(url)
            _say(f"{'opening' if near else 'downloading'} {urls.redact(url)}", verbose)


def _is_verbose(verbose: bool) -> bool:
    return verbose or os.environ.get("WDS_VERBOSE_CACHE", "0") not in ("", "0")


def _say(text: str, verbose: bool) -> None:
    if _is_verbose(verbose):
        print(f"# {text}", file=sys.stderr)
