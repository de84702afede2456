"""A queue's figures for Prometheus, served by the member that asked for them."""

from __future__ import annotations

from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from aiocache.errors import CacheError
from aiocache.transfer._backend import Backend


class Metrics(Collector):
    def __init__(self, backend: Backend, port: int) -> None:
        self._backend = backend
        registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = prometheus_client.start_http_server(port, backend.host, registry)
        except OSError as error:
            raise CacheError(
                f"The queue's metrics cannot be served on port {port} ({error}). Set metrics.port"
                " to another, or to 0 for any that is free."
            ) from error
        host = f"[{backend.host}]" if ":" in backend.host else backend.host
        backend.call("serve", backend.owner, f"{host}:{self._server.server_port}")

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Where TransferQueue has the same figure, the name is its name."""
        partitions, used = self._backend.call("figures")[0]
        yield GaugeMetricFamily("tq_partitions_total", "Partitions.", len(partitions))
        rows = _gauge("partition_samples_total", "Rows.", "partition_id")
        filled = _gauge("partition_field_progress", "Share with a field.", "partition_id", "field")
        had = _gauge(
            "partition_consumption_progress", "Share consumed.", "partition_id", "task_name"
        )
        for name, figures in partitions.items():
            rows.add_metric([name], figures.rows)
            for gauge, counts in ((filled, figures.filled), (had, figures.consumed)):
                for label, count in counts.items():
                    gauge.add_metric([name, label], count / max(figures.rows, 1))
        stored = _gauge("storage_bytes", "Room that the rows take.", "tier")
        for tier, size in zip(("memory", "disk"), used, strict=True):
            stored.add_metric([tier], size)
        yield from (rows, filled, had, stored)

    def stop(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def disown(self) -> None:
        """In a forked child, which must not keep the port."""
        self._server.socket.close()


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"tq_{name}", meaning, labels=labels)
