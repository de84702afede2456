"""Which queue this process is in, and how its descendants find the same one."""

from __future__ import annotations

import json
import os
import secrets
import sys
import threading
from collections.abc import Mapping
from typing import Any

from aiocache._process import fork
from aiocache.errors import CacheError
from aiocache.stores import folder
from aiocache.transfer import _samplers
from aiocache.transfer._backend import LOCAL, RAY, Address
from aiocache.transfer._client import TransferQueueClient
from aiocache.transfer._member import leave_all
from aiocache.transfer._operations import text

_ADDRESS_VARIABLE = "_AIOCACHE_QUEUE_ADDRESS"
_ancestors = os.environ.get(_ADDRESS_VARIABLE)
_client: TransferQueueClient | None = None
#: Keeps two threads from each making a queue.
_joining = fork.per_process(threading.RLock)


def init(
    conf: Any = None,
    *,
    name: str | None = None,
    directory: str | os.PathLike[str] | None = None,
    backend: str | None = None,
    sampler: Any = None,
    polling_mode: bool = False,
) -> dict[str, Any]:
    """Create a queue or join it. Returns a picklable `conf` with which any process can join.

    In a process that is connected to Ray the queue is on Ray, unless the arguments say otherwise.
    """
    global _client
    with _joining():
        address = _address(conf, name, directory, backend)
        client = _client_for(address, conf, sampler, polling_mode)
        client._backend(create=_address_in(conf) is None)
        if _part(metrics := _part(conf, "metrics"), "enabled"):
            client._member.serve_metrics(int(_part(metrics, "port") or 0))
        _client, os.environ[_ADDRESS_VARIABLE] = client, json.dumps(address)
    controller = {"sampler": client._sampler, "polling_mode": client._polling_mode}
    return {"controller": controller, "aiocache": address._asdict()}


def get_client() -> TransferQueueClient:
    """The client of the queue that this process, or else an ancestor, last joined."""
    if _client is None:
        if not _has_a_queue_to_join():
            raise CacheError("This process is in no queue. Call aiocache.transfer.init() first.")
        init()
    assert _client is not None
    return _client


def get_metrics_endpoint() -> str | None:
    """`host:port` of the queue's Prometheus metrics, or None if no member serves them."""
    if _client is None and not _has_a_queue_to_join():
        return None
    endpoint: str | None = get_client()._backend().call("endpoint")[0]
    return endpoint


def _has_a_queue_to_join() -> bool:
    return bool(os.environ.get("AIOCACHE_QUEUE") or _inherited())


def close() -> None:
    """Leave every queue that this process has joined. Other processes go on."""
    global _client
    _client = None
    os.environ.pop(_ADDRESS_VARIABLE, None)
    if _ancestors is not None:
        os.environ[_ADDRESS_VARIABLE] = _ancestors
    leave_all()


def client_from(conf: Any) -> TransferQueueClient:
    """A client for what `init` returned. Any other `conf` means this process's queue."""
    if isinstance(conf, TransferQueueClient):
        return conf
    address = _address_in(conf) or get_client()._member.address
    return _client_for(address, conf, None, False)


def _client_for(address: Address, conf: Any, sampler: Any, polling: bool) -> TransferQueueClient:
    controller = _part(conf, "controller")
    sampler = _part(controller, "sampler") if sampler is None else sampler
    sampler = None if sampler is None else _samplers.resolve(sampler)
    polling = bool(polling or _part(controller, "polling_mode"))
    if _client is not None and _client._member.address == address and not _client._member.closed:
        sampler = _client._sampler if sampler is None else sampler
        polling |= _client._polling_mode
        if sampler is _client._sampler and polling == _client._polling_mode:
            return _client
    return TransferQueueClient(address, sampler, polling)


def _part(conf: Any, key: str) -> Any:
    if isinstance(conf, str | bytes):
        raise TypeError(f"conf must be a mapping. For a queue's name, write name={conf!r}.")
    return conf.get(key) if isinstance(conf, Mapping) else getattr(conf, key, None)


def _address_in(conf: Any) -> Address | None:
    given = _part(conf, "aiocache")
    return None if given is None else Address(*(_part(given, key) for key in Address._fields))


def _address(conf: Any, name: str | None, directory: Any, backend: str | None) -> Address:
    if backend not in (LOCAL, RAY, None):
        raise ValueError(f'backend={backend!r} must be "local" or "ray".')
    if name is not None and not text(name, "name"):
        raise ValueError("name must not be empty. Leave it out for a queue of this job's own.")
    if name is None and (known := _address_in(conf)) is not None:
        return known
    name, inherited = name or os.environ.get("AIOCACHE_QUEUE"), _inherited()
    if inherited and name in (None, "", inherited.name) and backend in (None, inherited.backend):
        if directory is None or inherited.directory == folder.resolve(directory):
            return inherited
    if backend == RAY or (backend is None and directory is None and _belongs_on_ray(conf, name)):
        return Address(RAY, name, True, "") if name else _job_queue()
    return Address(LOCAL, name or secrets.token_hex(16), bool(name), folder.resolve(directory))


def _belongs_on_ray(conf: Any, name: str | None) -> bool:
    """A job's actors must not each make a queue on their own machine. A named queue may have rows
    stored here, so it stays here unless it is on Ray already or `conf` is TransferQueue's."""
    if not _is_on_ray():
        return False
    return not name or _part(conf, "backend") is not None or _exists(Address(RAY, name, True, ""))


def _is_on_ray() -> bool:
    return bool((ray := sys.modules.get("ray")) and ray.is_initialized())


def _exists(address: Address) -> bool:
    from aiocache.transfer._ray.backend import exists

    return exists(address)


def _inherited() -> Address | None:
    """An ancestor's queue. A Ray job's tasks and actors count as its driver's descendants."""
    if handed := os.environ.get(_ADDRESS_VARIABLE):
        return Address(*json.loads(handed))
    return address if _is_on_ray() and _exists(address := _job_queue()) else None


def _job_queue() -> Address:
    try:
        from aiocache.transfer._ray.backend import job_name
    except ImportError as error:
        raise ImportError('backend="ray" needs Ray. Install the "ray" extra.') from error
    return Address(RAY, job_name(), False, "")


def _adopt() -> None:
    """A forked child that closes and opens again must find its parent's queue."""
    global _ancestors
    _ancestors = os.environ.get(_ADDRESS_VARIABLE)


fork.in_child(_adopt)
