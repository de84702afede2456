"""Where this process sits in a distributed job. It never imports a framework."""

from __future__ import annotations

import os
import sys


def rank_and_ranks() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, ranks = os.environ.get("RANK"), os.environ.get("WORLD_SIZE") or "1"
    rank = rank or ("0" if ranks == "1" else "")
    if not (rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks)):
        raise ValueError(
            f"RANK={rank!r} and WORLD_SIZE={ranks!r} name no rank. Set both, with RANK from 0 to"
            " WORLD_SIZE - 1, or neither."
        )
    return int(rank), int(ranks)


def worker_and_workers() -> tuple[int, int]:
    """(0, 0) in a process that is no worker."""
    for name in ("torch.utils.data", "paddle.io"):
        if info := getattr(sys.modules.get(name), "get_worker_info", lambda: None)():
            return int(info.id), int(info.num_workers)
    return 0, 0


def is_one_machine(ranks: int) -> bool:
    """Whether it is certain that all the ranks run here. Many launchers do not say."""
    if (here := os.environ.get("LOCAL_WORLD_SIZE")) is not None and ranks > 1:
        return here == str(ranks)
    return ranks == 1 or os.environ.get("SLURM_NNODES") == "1"
