"""The two back ends. On Ray, "elsewhere" is the second node of a real cluster."""

import multiprocessing
import signal

import pytest

import aiocache.transfer as tq
from tests.aiocache.transfer.support import open_queue
from tests.raycluster import RayCluster
from tests.support import in_forks


class Local:
    name = "local"

    def elsewhere(self, work):
        return in_forks(1, lambda _: work())[0]

    def until_killed(self, work):
        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        process.join(60)
        assert process.exitcode == -signal.SIGKILL


class OnRay:
    name = "ray"

    def __init__(self, ray, node):
        self.ray = ray
        self._place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, False)

    def elsewhere(self, work):
        def task():
            try:
                return work()
            finally:
                tq.close()

        remote = self.ray.remote(scheduling_strategy=self._place, max_retries=0)(task)
        return self.ray.get(remote.remote(), timeout=90)

    def until_killed(self, work):
        with pytest.raises(self.ray.exceptions.WorkerCrashedError):
            self.elsewhere(work)


@pytest.fixture(scope="module", params=["local", "ray"])
def world(request):
    if request.param == "local":
        yield Local()
        return
    with RayCluster(2) as cluster:
        world = OnRay(cluster.connect(), cluster.nodes[1].id)
        # Starting an actor takes a second, so one member keeps the common queue from ending.
        world.ray.get(anchor(world).join.remote(), timeout=90)
        yield world


def anchor(world):
    class Anchor:
        def join(self):
            tq.init(name="common", backend="ray")

    world.anchor = world.ray.remote(num_cpus=0)(Anchor).remote()
    return world.anchor


@pytest.fixture
def join(world):
    def join(**options):
        return open_queue(name="common", backend=world.name, **options)

    yield join
    client = join()
    for partition in client.get_partition_list():
        client.clear_partition(partition)


@pytest.fixture
def client(join):
    return join()
