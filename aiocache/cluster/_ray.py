"""Ray itself: importing it, connecting to it, and the nodes that take part."""

from __future__ import annotations

import concurrent.futures
import warnings
from typing import Any, NamedTuple

from aiocache.errors import CacheError, CacheWarning

try:
    import ray
except ImportError as error:
    raise ImportError(
        "Clusters need Ray, on every node: pip install 'aiocache-loader[ray]'", name="ray"
    ) from error

__all__ = ["GONE", "Node", "connect", "live_nodes", "pinned_to", "ray", "results_of"]

#: What a call raises when the process or the node that it went to has died.
GONE: tuple[type[Exception], ...] = (
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.TaskUnschedulableError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.OutOfMemoryError,  # Ray has killed it to relieve its node.
)


class Node(NamedTuple):
    #: Ray's, in hex. It changes when Ray restarts.
    id: str
    #: For messages.
    label: str
    cpus: float


def connect(address: str = "auto", **options: Any) -> None:
    """To a cluster that is running. Ray's own default is to start one if it finds none."""
    if ray.is_initialized():
        return
    try:
        ray.init(address, **options)
    except (ConnectionError, RuntimeError) as error:
        raise CacheError(
            f"Could not join the Ray cluster at {address}. Run this on one of its nodes, where"
            f" `ray status` works. Ray said: {error}"
        ) from error


def live_nodes(resource: str) -> list[Node]:
    nodes = [
        Node(id_, f"{node['NodeManagerHostname']} ({id_[:8]})", node["Resources"].get("CPU", 0))
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get(resource, 0) > 0
        for id_ in [node["NodeID"]]
    ]
    if not nodes:
        raise CacheError(
            f"No live node of the cluster has the resource {resource!r}. Start the workers first,"
            " or name a resource that `ray status` lists."
        )
    return sorted(nodes)


def pinned_to(node: Node) -> dict[str, Any]:
    """Options for a task or an actor. It takes no CPU, so a node full of trainers still runs it."""
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


def results_of(nodes: list[Node], calls: list[Any]) -> list[Any]:
    """What each node answered, or None if it or its process has died. Other failures are raised."""
    # Unlike `ray.get`, this lets any exception from a signal handler through.
    futures: list[concurrent.futures.Future[Any]] = [call.future() for call in calls]
    results = []
    for node, future in zip(nodes, futures, strict=True):
        try:
            results.append(future.result())
        except ray.exceptions.RayError as error:
            if any(each["Alive"] and each["NodeID"] == node.id for each in ray.nodes()):
                # A call can fail long before Ray lists its node as dead.
                if not isinstance(error, GONE) or getattr(error, "actor_init_failed", False):
                    raise failure_on(node, error) from error
                warnings.warn(
                    f"Node {node.label} is left out: it has died, or our process on it has. Check"
                    " `ray status`, and run this again to include it.",
                    CacheWarning,
                    stacklevel=1,
                )
            results.append(None)
    return results


def failure_on(node: Node, error: BaseException) -> CacheError:
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, CacheError | OSError | ValueError):
        return CacheError(f"On node {node.label}: {cause}")
    last_line = str(cause).strip().rpartition("\n")[2]
    return CacheError(
        f"On node {node.label}: {type(cause).__name__}: {last_line}. Check that it has the same"
        " aiocache-loader as this process, and can import whatever the cache's options refer to."
    )
