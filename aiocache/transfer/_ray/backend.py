"""The back end for a Ray cluster: calls to the queue's actor, and reads from the object store."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import ray

from aiocache._formats.arrays import Bytes
from aiocache.errors import CacheError
from aiocache.transfer import _backend
from aiocache.transfer._backend import Address, Put
from aiocache.transfer._codec.layout import Piece, Run
from aiocache.transfer._ledger.terms import Settings
from aiocache.transfer._ray.actor import QueueActor

NAMESPACE = "aiocache.transfer"
#: Every member keeps a call open, and so does every waiting consumer.
_CALLS = 1_000_000
_JOIN_WAIT = 120.0


def job_name() -> str:
    if not ray.is_initialized():
        raise CacheError('backend="ray" needs a cluster. Call ray.init() first.')
    return str(ray.get_runtime_context().get_job_id())


def actor_name(address: Address) -> str:
    return f"{'named' if address.named else 'job'}-{address.name}"


def exists(address: Address) -> bool:
    try:
        ray.get_actor(actor_name(address), NAMESPACE)
    except ValueError:
        return False
    return True


class RayBackend:
    def __init__(self, address: Address, settings: Settings, create: bool) -> None:
        job_name()
        self.owner = secrets.randbits(62) + 2
        self.host = ray.util.get_node_ip_address()
        self._closed = False
        self._actor, self.settings = self._join(address, settings, create)

    def _join(self, address: Address, settings: Settings, create: bool) -> tuple[Any, Settings]:
        node = ray.get_runtime_context().get_node_id()
        actor_class = ray.remote(QueueActor).options(
            name=actor_name(address),
            namespace=NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            max_concurrency=_CALLS,
            # Not the caller's placement group, whose removal would end the queue.
            scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                node, soft=True
            ),
        )
        deadline, cause = time.monotonic() + _JOIN_WAIT, "its predecessor has not exited"
        while (left := deadline - time.monotonic()) > 0:
            if not (create or exists(address)):
                raise _backend.ended()
            try:
                if create:
                    actor = actor_class.remote(settings, address.named)
                else:
                    actor = ray.get_actor(actor_name(address), NAMESPACE)
                self._held = actor.hold.remote(self.owner)
                if found := ray.get(actor.join.remote(self.owner, [self._held]), timeout=left):
                    return actor, found
            except (ray.exceptions.RayError, ValueError) as error:  # It is just now exiting.
                cause = str(error)
                if getattr(error, "actor_init_failed", False):
                    break
            time.sleep(0.05)
        raise CacheError(f"The queue's actor did not start. Is aiocache on every node? {cause}")

    def _ask(self, method: Any, *arguments: Any) -> tuple[Any, int]:
        if self._closed:
            raise _backend.closed()
        with _translated():
            result, version = ray.get(method.remote(*arguments))
        if isinstance(result, Exception):
            raise result
        return result, version

    def call(self, command: str, *arguments: Any) -> tuple[Any, int]:
        return self._ask(self._actor.call, command, *arguments)

    def store(self, put: Put) -> tuple[Any, int]:
        arrays = [c.parts[0] if len(c.parts) == 1 else np.concatenate(c.parts) for c in put.columns]
        bare = put._replace(columns=[column._replace(parts=[]) for column in put.columns])
        try:
            return self._ask(self._actor.store, bare, *arrays)
        except CacheError as error:
            full = ray.exceptions.ObjectStoreFullError | ray.exceptions.OutOfDiskError
            if not isinstance(error.__cause__, full):
                raise
            return None, self.call("names")[1]

    def locate(self, command: str, *arguments: Any) -> tuple[Mapping[str, list[Run]], _Objects]:
        (found, objects), _ = self._ask(self._actor.locate, command, *arguments)
        with _translated():
            arrays = ray.get(list(objects.values()))
        return found, _Objects(dict(zip(objects, arrays, strict=True)))

    def wait(self, version: int, seconds: float) -> None:
        with _translated():
            ray.get(self._actor.wait.remote(version, seconds))

    async def async_wait(self, version: int, seconds: float) -> None:
        with _translated():
            await self._actor.wait.remote(version, seconds)

    def close(self) -> None:
        self._closed = True
        if ray.is_initialized():  # Otherwise any call would start a cluster.
            with contextlib.suppress(Exception):  # The actor, or that whole session, has gone.
                ray.get(self._actor.leave.remote(self.owner), timeout=10)


class _Objects:
    """Ray maps its store shared and offers no private mapping, so reads are copies."""

    def __init__(self, arrays: dict[int, Bytes]) -> None:
        self._arrays = arrays

    def view(self, piece: Piece, start: int, size: int) -> Bytes:
        return self._arrays[piece.block][start : start + size].copy()

    def read_into(self, piece: Piece, start: int, target: Bytes) -> None:
        target[:] = self._arrays[piece.block][start : start + len(target)]


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    if not ray.is_initialized():
        raise CacheError("Ray has been shut down. Call ray.init(), then close() and init() again.")
    try:
        yield
    except ray.exceptions.RayError as error:
        raise CacheError(
            f"The queue on Ray cannot be reached ({type(error).__name__}). If its actor or that"
            " actor's node has died, so have its rows: call close(), then init(), and put again."
        ) from error
