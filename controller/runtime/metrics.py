"""Prometheus metrics. Gauges are computed when scraped, so events pay nothing for them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cache.informer import Informer
from controller.planning.fleet import Fleet
from controller.planning.outcome import Phase, Why
from controller.planning.totals import Totals
from controller.runtime.queue import WorkQueue

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60)
_POOL_GAUGES = {
    "wanted": ("launchers_wanted", "Launchers wanted: the larger of policy and demand, per node."),
    "ready": ("launchers_ready", "Ready launchers that are bound or of the current template."),
    "short": ("launchers_short", "Wanted launchers that are not Ready, summed over nodes."),
    "blocked": ("launchers_blocked", "Wanted launchers that a cordon or taint keeps off a node."),
    "demand": ("demand", "Requesters that are on a node and have not ended."),
    "waiting": ("requesters_waiting", "Requesters that no launcher is bound to."),
}


class QueueMetrics:
    def __init__(self, metrics: "Metrics", name: str) -> None:
        self.added: Callable[[], None] = metrics.queue_adds.labels(name).inc
        self.retried: Callable[[], None] = metrics.queue_retries.labels(name).inc
        self.waited: Callable[[float], None] = metrics.queue_wait.labels(name).observe
        self.worked: Callable[[float], None] = metrics.queue_work.labels(name).observe


class Metrics(Collector):
    def __init__(self, host: str, collect: Callable[[], Iterable[Metric]]) -> None:
        self.registry = registry = CollectorRegistry(auto_describe=False)
        self._host = urlsplit(host).netloc
        self._collect = collect
        registry.register(self)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, registry=registry)

        def histogram(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(name, text, labels, registry=registry, buckets=_SECONDS)

        self.queue_adds = counter("workqueue_adds", "Items added to a queue.", "name")
        self.queue_retries = counter("workqueue_retries", "Items that failed.", "name")
        self.queue_wait = histogram("workqueue_queue_duration_seconds", "Time queued.", "name")
        self.queue_work = histogram("workqueue_work_duration_seconds", "Time at work.", "name")
        self._requests = counter("rest_client_requests", "API requests.", "code", "method", "host")
        self._latency = histogram(
            "rest_client_request_duration_seconds", "Time to an API reply.", "verb", "host"
        )
        self.reconciles = counter("fma_populator_reconciles", "Turns of the writer.", "result")
        self.created = counter("fma_populator_launchers_created", "Launchers created.")
        self.deleted = counter("fma_populator_launchers_deleted", "Launchers deleted.", "reason")
        for why in Why:
            self.deleted.labels(why.name.lower())
        self.dirtied = counter("fma_populator_keys_dirtied", "Keys that events marked dirty.")
        self.longest_stall = Gauge(
            "fma_populator_longest_stall_seconds",
            "The longest that the event loop has been held up.",
            registry=registry,
        )

    def collect(self) -> Iterable[Metric]:
        return self._collect()

    def observe_request(self, method: str, status: int, seconds: float) -> None:
        self._requests.labels(str(status or "<error>"), method, self._host).inc()
        self._latency.labels(method, self._host).observe(seconds)


class Families:
    """Builds the gauges. A namespace label appears only where there can be several."""

    def __init__(self, spans_namespaces: bool) -> None:
        self._by_namespace = spans_namespaces

    def process(self, fleet: Fleet, leading: bool) -> Iterator[Metric]:
        yield GaugeMetricFamily("fma_populator_leader", "1 on the leader.", value=leading)
        types = fleet.types
        yield GaugeMetricFamily("fma_populator_nodes", "Nodes known.", value=len(types.nodes))
        yield GaugeMetricFamily("fma_populator_node_types", "Node types.", value=len(types.types))
        yield CounterMetricFamily(
            "fma_populator_selector_evaluations", "Selectors evaluated.", value=types.evaluations
        )

    def watches(self, informers: Iterable[Informer[Any]], now: float) -> Iterator[Metric]:
        labels = self._labels("namespace", "resource")
        age = GaugeMetricFamily(
            "fma_populator_watch_age_seconds", "Time since a watch showed life.", labels=labels
        )
        counters = {
            count: CounterMetricFamily(f"fma_populator_watch_{name}", text, labels=labels)
            for count, name, text in (
                ("events", "events", "Changes received."),
                ("watches", "starts", "Watches opened."),
                ("lists", "lists", "Whole lists read."),
            )
        }
        for informer in informers:
            values = self._labels(informer.scope.namespace, informer.scope.resource.plural)
            age.add_metric(values, now - informer.heard_at)
            for count, family in counters.items():
                family.add_metric(values, informer.counts[count])
        yield from (age, *counters.values())

    def queues(self, queues: dict[str, WorkQueue[Any] | None]) -> Iterator[Metric]:
        depth, unfinished, longest = (
            GaugeMetricFamily(f"workqueue_{name}", text, labels=["name"])
            for name, text in (
                ("depth", "Items waiting."),
                ("unfinished_work_seconds", "Time spent on items that are still running."),
                ("longest_running_processor_seconds", "Age of the oldest running item."),
            )
        )
        for name, queue in queues.items():
            running = [] if queue is None else queue.running_seconds()
            depth.add_metric([name], 0 if queue is None else len(queue))
            unfinished.add_metric([name], sum(running))
            longest.add_metric([name], max(running, default=0))
        yield from (depth, unfinished, longest)

    def pool(self, fleet: Fleet, totals: Totals) -> Iterator[Metric]:
        """Only the leader exports these, so that a sum over replicas counts each launcher once."""
        labels = self._labels("namespace", "lcfg_name")
        pods = GaugeMetricFamily(
            "fma_launcher_pod_count", "Launcher Pods by phase.", labels=[*labels, "phase"]
        )
        gauges = {
            field: GaugeMetricFamily(f"fma_populator_{name}", text, labels=labels)
            for field, (name, text) in _POOL_GAUGES.items()
        }
        malformed = GaugeMetricFamily(
            "fma_populator_config_malformed", "1 if a config cannot be used.", labels=labels
        )
        for config in sorted({*fleet.configs, *totals.configs()}):
            total, values = totals.of_config(config), self._labels(*config)
            if config in fleet.configs or total.phases.total():
                for phase in Phase:
                    pods.add_metric([*values, phase.value], total.phases[phase])
            for field, family in gauges.items():
                family.add_metric(values, getattr(total, field))
            revision = fleet.revisions.get(config)
            malformed.add_metric(values, bool(revision and revision.malformed))

        invalid = GaugeMetricFamily(
            "fma_populator_policy_invalid",
            "1 if a policy is invalid.",
            labels=self._labels("namespace", "lpp_name"),
        )
        for ref, policy in fleet.policies.items():
            invalid.add_metric(self._labels(*ref), policy.rule is None)
        yield from (pods, *gauges.values(), malformed, invalid)

    def _labels(self, namespace: str, other: str) -> list[str]:
        return [namespace, other] if self._by_namespace else [other]
