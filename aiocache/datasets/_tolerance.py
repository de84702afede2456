"""What a dataset that substitutes tells the fetchers, so that they need not wait for dead links."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from typing import Any

from aiocache._core.client import Client, Target
from aiocache.fetchers.http.dead_links import DeadLinks, HostShares
from aiocache.fetchers.http.health import Health
from aiocache.fetchers.urls import Url, as_text
from aiocache.stores.ipc.job_board import JobBoard

#: Samples by which the hosts' shares of a dataset are judged. They are the same in every process.
_SAMPLED = 512


def host_shares(
    client: Client, length: int, urls_of: Callable[[Iterable[Any]], list[Url]]
) -> HostShares:
    some = random.Random(0).sample(range(length), min(length, _SAMPLED))
    return HostShares(list(map(as_text, urls_of(some))), client.settings.schemes.host)


def are_all_dead(client: Client, targets: list[Target], shares: HostShares) -> bool:
    settings = client.settings
    board = JobBoard(client.tiers.machine, settings.tier_config.created, lambda: settings.job.name)
    dead, name_of = DeadLinks(Health(board)), settings.schemes.host
    return all(dead.failure_of(each.url, name_of(each.url), shares) for each in targets)
