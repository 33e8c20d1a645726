"""The Prometheus registry, with the counters and histograms that events update."""

from collections.abc import Callable, Iterable
from urllib.parse import urlsplit

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from controller.allocation.reasons import DeleteReason

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60)


class Metrics(Collector):
    def __init__(self, host: str, collect: Callable[[], Iterable[Metric]]) -> None:
        self.registry = registry = CollectorRegistry(auto_describe=False)
        self._host = urlsplit(host).netloc
        self._collect = collect
        self._series: dict[tuple[str, int], tuple[Counter, Histogram]] = {}
        registry.register(self)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, registry=registry)

        def histogram(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(name, text, labels, registry=registry, buckets=_SECONDS)

        self._requests = counter("rest_client_requests", "API requests.", "code", "method", "host")
        self._latency = histogram(
            "rest_client_request_duration_seconds", "Time to an API reply.", "verb", "host"
        )
        self.created = counter("fma_populator_launchers_created", "Launchers created.")
        self.deleted = counter("fma_populator_launchers_deleted", "Launchers deleted.", "reason")
        self.sleepers_deleted = counter(
            "fma_populator_sleepers_deleted", "Sleeping models in launchers deleted.", "reason"
        )
        for why in DeleteReason:
            self.sleepers_deleted.labels(why.name.lower())
            self.deleted.labels(why.name.lower())
        self.longest_stall = Gauge(
            "fma_populator_longest_stall_seconds",
            "The longest that the event loop has been held up.",
            registry=registry,
        )

    def collect(self) -> Iterable[Metric]:
        return self._collect()

    def observe_request(self, method: str, status: int, seconds: float) -> None:
        if (series := self._series.get((method, status))) is None:
            series = self._series[method, status] = (
                self._requests.labels(str(status or "<error>"), method, self._host),
                self._latency.labels(method, self._host),
            )
        series[0].inc()
        series[1].observe(seconds)
