"""What /metrics gives to Prometheus."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from archzoo import Model

_GAUGES = {
    "running": ("sequences_running", "Sequences that hold KV cache"),
    "waiting": ("sequences_waiting", "Sequences that are queued or preempted"),
    "kv_cache_usage": ("kv_cache_usage_ratio", "The share of the KV cache that they hold"),
}
_SECONDS = [0.005 * 2**power for power in range(18)]


class Metrics:
    def __init__(self, model: Model) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineStats(model))
        self.requests = Counter(
            "archzoo_requests", "Requests that have ended", ["route", "status"], registry=registry
        )
        self.under_way = Gauge("archzoo_requests_under_way", "Requests now", registry=registry)
        self.duration, self.first_token = (
            Histogram(
                f"archzoo_{name}_seconds", text, ["route"], registry=registry, buckets=_SECONDS
            )
            for name, text in [
                ("request_duration", "Until a request has been answered"),
                ("time_to_first_token", "Until a stream's first event"),
            ]
        )


class _EngineStats(Collector):
    def __init__(self, model: Model) -> None:
        self._model = model

    def collect(self) -> Iterator[Metric]:
        for field, value in asdict(self._model.stats()).items():
            if field in _GAUGES:
                name, text = _GAUGES[field]
                yield GaugeMetricFamily(f"archzoo_{name}", text, value)
            else:
                text = f"{field.replace('_', ' ').capitalize()} since the start"
                yield CounterMetricFamily(f"archzoo_{field}", text, value)
