"""Where this process stands in a distributed job. It never imports a framework."""

from __future__ import annotations

import operator
import os
import sys
from typing import Any, NamedTuple

from aiocache._process.shareable import is_starting_worker
from aiocache.datasets._frameworks import callers


class Job(NamedTuple):
    #: None while the launcher has told only how many there are.
    rank: int | None
    ranks: int
    machines: int | None = None

    def own_rank(self) -> int:
        if self.rank is None or not 0 <= self.rank < self.ranks:
            raise ValueError(
                f"The environment has a world size of {self.ranks} and the rank {self.rank}. Set"
                " RANK from 0 to WORLD_SIZE - 1, start torch.distributed first, or pass rank= and"
                " world_size=."
            )
        return self.rank

    def partitions(self) -> int:
        """One for each machine, if the ranks are known to be spread evenly over them."""
        return self.machines if self.machines and self.ranks % self.machines == 0 else self.ranks


class Ranks:
    """The data-parallel position: as the user gave it, else as the framework that last asked for
    samples has it, else as the launcher does."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self.given = _checked(rank, world_size)
        self.of_framework: Job | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return {**vars(self), "of_framework": self.job() if is_starting_worker() else None}

    def job(self) -> Job:
        if trainer := callers.lightning_trainer():
            split = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
            self.of_framework = Job(split["rank"], split["num_replicas"], trainer.num_nodes)
        launched = _launched()
        job = self.of_framework or launched
        machines = job.machines or (launched.machines if launched.ranks > 1 else None)
        return (self.given or job)._replace(machines=machines if job.ranks > 1 else None)


def _checked(rank: int | None, world_size: int | None) -> Job | None:
    if rank is None and world_size is None:
        return None
    rank = 0 if rank is None and world_size == 1 else rank
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise ValueError(
            f"rank={rank!r} and world_size={world_size!r} name no rank. Pass both, with the rank"
            " from 0 to world_size - 1, or neither."
        )
    return Job(operator.index(rank), operator.index(world_size))


def _launched() -> Job:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
    else:
        rank, ranks = (
            _number("RANK", "PADDLE_TRAINER_ID"),
            _number("WORLD_SIZE", "PADDLE_TRAINERS_NUM"),
        )
        if rank is None and _number("NODE_RANK") == 0:
            rank = _number("LOCAL_RANK")  # Lightning's launcher sets no RANK.
        if (ranks := ranks or 1) == 1:
            rank = rank or 0
    machines = _number("GROUP_WORLD_SIZE", "PADDLE_NNODES")
    if machines is None and (here := _number("LOCAL_WORLD_SIZE", "PADDLE_LOCAL_SIZE")):
        machines = -(-ranks // here)
    return Job(rank, ranks, machines or _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES"))


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


class Worker(NamedTuple):
    number: int
    workers: int
    #: The same in all the workers that a loader started together.
    seed: int


def this_worker() -> Worker | None:
    for name in ("torch.utils.data", "paddle.io"):
        if info := getattr(sys.modules.get(name), "get_worker_info", lambda: None)():
            seed = info.seed if name == "paddle.io" else info.seed - info.id
            return Worker(int(info.id), int(info.num_workers), int(seed))
    return None


def worker_count() -> int | None:
    worker = this_worker()
    return worker and worker.workers
