"""A real Ray cluster on loopback, for tests and benchmarks.

    with RayCluster([{"AIOCACHE_DIR": a}, {"AIOCACHE_DIR": b}]) as cluster:
        cluster.connect()  # Or give another process `cluster.address` and `cluster.environment`.
        cluster.kill(cluster.nodes[1])
        cluster.add({"AIOCACHE_DIR": b})

Nothing here names an address but loopback, which takes more than Ray's switches:

- The head's API server asks three cloud metadata services where it runs, and posts a report, even
  with the dashboard and usage statistics off. It is never started, so there is no state API.
- A node finds its own address by routing to a public DNS server, unless it is told that this
  platform has no clusters. It then takes 127.0.0.1, and listens only there.
- A node with TPUs asks Google's metadata service about them. Nodes declare that they have none.
- Ray Data queries a Prometheus server for its usage report, which is off.
- Nodes are sealed against the user's cloud credentials and the metadata servers, as tests are.

Each node runs under a keeper: this file as a program. When the keeper's stdin closes, as it also
does if the tests are killed, the keeper kills its own descendants and nothing else.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.buckets import servers

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_AUTH_MODE": "disabled",  # Otherwise Ray wants a token in the user's home.
}
SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    "memory_monitor_refresh_ms": 0,  # It would kill workers for the memory that others use.
    # A killed node is noticed in about 2 s. A live one has 10 s for each reply, on a busy machine.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 10_000,
    "health_check_failure_threshold": 3,
}
PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Node:
    environment: dict
    keeper: subprocess.Popen
    id: str = ""
    """Ray's name for it, in hex."""


class RayCluster:
    """`nodes` is a count, or each node's own environment variables. The first is the head."""

    def __init__(self, nodes=3, *, cpus=1, object_store=100 << 20):
        self._wanted = [{}] * nodes if isinstance(nodes, int) else list(nodes)
        self._options = {"num_cpus": cpus, "object_store_memory": object_store}
        self._exits = contextlib.ExitStack()
        self.nodes = []
        """Those that are alive."""
        self.address = None

    def __enter__(self):
        with contextlib.ExitStack() as exits:
            # Not pytest's tmp_path: the path of a Unix socket has at most 107 bytes.
            self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
            exits.callback(shutil.rmtree, self.folder)
            self.environment = {**ENVIRONMENT, "RAY_TMPDIR": str(self.folder)}
            exits.callback(self._stop_all)
            self.add(self._wanted[0])
            for node in [self._start(environment) for environment in self._wanted[1:]]:
                self._await(node)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error):
        self._exits.close()

    def connect(self, **options):
        """Make this process a driver until the cluster ends. Returns the `ray` module."""
        for name, value in self.environment.items():
            self._exits.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        import ray
        from ray._private import ray_constants

        # Ray reads its variables at import, which may have been earlier.
        ray_constants.ENABLE_RAY_CLUSTER = False
        ray._config.initialize("")
        self._exits.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        self._exits.callback(ray.shutdown)
        ray.init(self.address, **{"logging_level": "error", "log_to_driver": False, **options})
        return ray

    def add(self, environment=None, **options):
        """Start a node. `options` go to Ray: `num_cpus`, `labels`, `resources`, `node_name`."""
        return self._await(self._start(environment or {}, **options))

    def kill(self, node):
        """SIGKILL all of a node's processes. Ray notices within about two seconds."""
        self.nodes.remove(node)
        node.keeper.communicate(timeout=60)

    def _start(self, environment, **options):
        options = {**self._options, **options, "gcs_address": self.address}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        inherited = {k: v for k, v in inherited.items() if not k.lower().endswith("_proxy")}
        inherited = {k: v for k, v in inherited.items() if not servers.is_vendors(k)}
        inherited |= servers.sealed(self.folder)
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        own = {name: str(value) for name, value in environment.items()}
        # A node that was given no cache folder must not reach the user's.
        own.setdefault("AIOCACHE_DIR", tempfile.mkdtemp(prefix="cache-", dir=self.folder))
        with open(self.folder / "keepers.log", "ab") as log:
            keeper = subprocess.Popen(
                [sys.executable, "-P", __file__, json.dumps(options)],
                env={**inherited, "PYTHONPATH": path, **self.environment, **own},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        self.nodes.append(Node(own, keeper))
        return self.nodes[-1]

    def _await(self, node):
        line = node.keeper.stdout.readline()
        if not line:
            raise RuntimeError(
                f"a node did not start:\n{(self.folder / 'keepers.log').read_text()}"
            )
        node.id, self.address = json.loads(line)
        return node

    def _stop_all(self):
        for node in reversed(list(self.nodes)):
            self.kill(node)


def _set_variable(name, value):
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _start_node(options):
    from ray._private.node import Node as RayNode
    from ray._private.parameter import RayParams

    assert hasattr(RayNode, "start_api_server"), "find how this Ray starts its usage reporter"
    RayNode.start_api_server = lambda *args, **kwargs: None
    head = options["gcs_address"] is None
    options["resources"] = {"TPU": 0, **options.get("resources", {})}
    # Ray numbers its sockets by looking for a free name, which nodes that start together all find.
    sockets = f"{os.environ['RAY_TMPDIR']}/{os.getpid()}"
    parameters = RayParams(
        raylet_socket_name=f"{sockets}.raylet",
        plasma_store_socket_name=f"{sockets}.plasma",
        node_ip_address="127.0.0.1",
        num_gpus=0,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        dashboard_agent_listen_port=0,
        _system_config=SYSTEM_CONFIG if head else None,
        **options,
    )
    return RayNode(parameters, head=head, shutdown_at_exit=False, spawn_reaper=False)


def _kill_descendants():
    """All but the cache's reapers, which free its shared memory and then end by themselves."""
    import psutil  # Ray brings it.

    from aiocache.stores.ipc import reaper

    patience = time.monotonic() + 10
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                if (line := process.cmdline()) and reaper._WAIT not in line:
                    process.kill()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if time.monotonic() > patience:
            return  # A reaper waits for as long as a process outside this node uses its cache.
        time.sleep(0.01)


def _keep(options):
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # Orphans stay our descendants.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        node = _start_node(options)
        print(json.dumps([node.node_id, node.gcs_address]), file=answer, flush=True)
        sys.stdin.read()
    finally:
        _kill_descendants()
    os._exit(0)


if __name__ == "__main__":
    _keep(json.loads(sys.argv[1]))
