import json
import os
import subprocess
import sys
import uuid

import pytest

from aiocache import SyncCache
from tests.raycluster import RayCluster
from tests.support import ROOT, shm_files, until

# Compiling our modules afresh would be much of each agent's start.
COMPILED = {"PYTHONDONTWRITEBYTECODE": ""}


class Site:
    """One test's caches on a cluster. Each node has a home of its own, so `~` tells them apart."""

    def __init__(self, cluster):
        self.cluster, self.name, self.started = cluster, uuid.uuid4().hex, []
        self.options = {"directory": f"~/{self.name}"}

    def folder(self, node):
        return f"{node.environment['HOME']}/{self.name}"

    def cache(self, node, **options):
        return SyncCache(self.folder(node), **{"offline": True, **options})

    def holdings(self, urls):
        """For each live node, the objects that it gives without the origin."""
        found = []
        for node in self.cluster.nodes:
            with self.cache(node) as cache:
                found.append({url: cache.get(url) for url in urls if cache.contains(url)})
                assert cache.verify().damaged == 0
        return found

    def add_node(self, home, **options):
        return self.cluster.add({"HOME": home, **COMPILED}, **options)

    def kill(self, node):
        import ray

        self.cluster.kill(node)
        until(lambda: not any(n["Alive"] and n["NodeID"] == node.id for n in ray.nodes()))

    def start(self, *args):
        line = [sys.executable, "-m", "aiocache", "prefetch", "--ray", self.cluster.address]
        line += ["--dir", self.options["directory"], *map(str, args)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = {**os.environ, **COMPILED, **self.cluster.environment}
        self.started.append(subprocess.Popen(line, **pipes, text=True, cwd=ROOT, env=environment))
        return self.started[-1]

    def finish(self, process, status=0, given=None):
        out, err = process.communicate(given, timeout=90)
        assert process.returncode == status and "Traceback" not in err, (out, err)
        return (json.loads(out) if "--json" in process.args else out), err


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    pytest.importorskip("ray")
    homes = [tmp_path_factory.mktemp("node") for _ in range(3)]
    with RayCluster([{"HOME": home, **COMPILED} for home in homes]) as running:
        running.connect()
        yield running
    for folder in (folder for home in homes for folder in home.iterdir()):
        until(lambda folder=folder: not shm_files(folder))


@pytest.fixture
def site(cluster):
    made = Site(cluster)
    yield made
    for process in made.started:
        with process:
            process.kill()
