"""Builds the gauges when they are scraped, so that events pay nothing for them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, product
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from cache.informer import Informer
from controller.allocation.preloading.loads import Limit
from controller.allocation.sleeper_room import SleeperRoom
from controller.engine.leader_loop import LeaderLoop
from controller.engine.scheduling.scheduler import PLAN_QUEUE
from controller.engine.scheduling.stats import QueueStats
from controller.engine.writes import QueueName
from controller.launcher.versions import VERSIONS
from controller.model.names import Ref
from controller.model.preload_jobs import Status
from controller.model.quantity import UNIT
from controller.planning.plans import Phase
from controller.reporting.counts import CountIndex
from controller.reporting.findings import hash_mismatch
from controller.reporting.histogram import Histogram
from controller.reporting.readiness import unplaced
from controller.reporting.requesters import StrandedBy, stranded_requesters
from controller.reporting.rollouts import NODE_STATES, rollout_of, staging_of
from controller.reporting.starts import CAUSES, MOST_MODELS, WAIT_BUCKETS, Path, Starts
from controller.runtime.telemetry.logs import dropped_lines
from controller.state.cluster import Cluster
from controller.state.halts import Stage
from controller.state.suspects import suspicions

_POOL_GAUGES = {
    "wanted": ("launchers_wanted", "Launchers wanted: the larger of policy and demand, per node."),
    "ready": ("launchers_ready", "Ready launchers that are bound or of the current template."),
    "short": ("launchers_short", "Wanted launchers that are not Ready, summed over nodes."),
    "preloading": ("launchers_preloading", "Launchers being loaded, or starting for preloading."),
    "blocked": ("launchers_blocked", "Wanted launchers that a cordon or taint keeps off a node."),
    "held_back": ("launchers_held_back", "Launchers that the idle memory budget holds back."),
    "over_budget": (
        "nodes_over_budget",
        "Nodes that exceed their idle memory budget, or whose launchers request no memory.",
    ),
    "demand": ("demand", "Requesters that are on a node and have not ended."),
    "waiting": ("requesters_waiting", "Requesters that no launcher is bound to."),
    "sleepers": ("sleepers", "Sleeping models that we know of."),
}


class Families:
    """A namespace label appears only where there can be several."""

    def __init__(self, spans_namespaces: bool) -> None:
        self._by_namespace = spans_namespaces

    def process(self, fleet: Cluster, leading: bool) -> Iterator[Metric]:
        yield GaugeMetricFamily("fma_populator_leader", "1 on the leader.", value=leading)
        types = fleet.types
        yield GaugeMetricFamily("fma_populator_nodes", "Nodes known.", value=len(types.nodes))
        yield GaugeMetricFamily("fma_populator_node_types", "Node types.", value=len(types.types))
        yield GaugeMetricFamily(
            "fma_populator_go_populators",
            "Pods of FMA's Go populator in the namespaces that we serve.",
            value=len(fleet.go_populators),
        )
        yield CounterMetricFamily(
            "fma_populator_selector_evaluations", "Selectors evaluated.", value=types.evaluations
        )
        yield CounterMetricFamily(
            "fma_populator_log_lines_dropped",
            "Log lines dropped because the output was blocked.",
            value=dropped_lines(),
        )
        errors = CounterMetricFamily(
            "fma_populator_internal_errors", "Errors in our own code.", labels=["stage"]
        )
        halted = _gauge("halts", "Pieces of work that an internal error has halted.", ["stage"])
        for stage in Stage:
            errors.add_metric([stage.value], fleet.halts.errors[stage])
            halted.add_metric([stage.value], sum(each.stage is stage for each in fleet.halts))
        yield from (errors, halted)

    def watches(self, informers: Iterable[Informer[Any]], now: float) -> Iterator[Metric]:
        labels = self._labels("namespace", "resource")
        age = GaugeMetricFamily(
            "fma_populator_watch_age_seconds",
            "Time since a watch last got an event or a reply.",
            labels=labels,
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

    def work(self, leader_loop: LeaderLoop | None, now: float) -> Iterator[Metric]:
        """A standby exports zeros, so that a rate misses no first increase."""
        depth, unfinished, longest, adds, retries = (
            family(f"workqueue_{name}", text, labels=["name"])
            for family, name, text in (
                (GaugeMetricFamily, "depth", "Items waiting."),
                (GaugeMetricFamily, "unfinished_work_seconds", "Time spent on running items."),
                (GaugeMetricFamily, "longest_running_processor_seconds", "Age of the oldest."),
                (CounterMetricFamily, "adds", "Items added to a queue."),
                (CounterMetricFamily, "retries", "Items that failed."),
            )
        )
        waits, work = (
            HistogramMetricFamily(f"workqueue_{name}_duration_seconds", text, labels=["name"])
            for name, text in (("queue", "Time queued."), ("work", "Time at work."))
        )
        for name in (PLAN_QUEUE, *QueueName):
            labels, running = [str(name)], []
            stats = leader_loop.scheduler.stats[name] if leader_loop else QueueStats()
            if leader_loop and isinstance(name, QueueName):
                running = leader_loop.scheduler.running_seconds(name, now)
            depth.add_metric(labels, stats.depth)
            unfinished.add_metric(labels, sum(running))
            longest.add_metric(labels, max(running, default=0))
            adds.add_metric(labels, stats.adds)
            retries.add_metric(labels, stats.retries)
            waits.add_metric(labels, stats.waits.buckets(), stats.waits.seconds)
            work.add_metric(labels, stats.work.buckets(), stats.work.seconds)
        yield from (depth, unfinished, longest, adds, retries, waits, work)
        reconciles = CounterMetricFamily(
            "fma_populator_reconciles", "Writes for launchers.", labels=["result"]
        )
        for result, succeeded in (("success", True), ("error", False)):
            reconciles.add_metric([result], leader_loop.results[succeeded] if leader_loop else 0)
        yield reconciles
        dirtied = leader_loop.keys_dirtied if leader_loop else 0
        yield CounterMetricFamily(
            "fma_populator_keys_dirtied", "Keys that events dirtied.", dirtied
        )

    def pool(self, fleet: Cluster, index: CountIndex, now: float) -> Iterator[Metric]:
        """Only the leader exports these, so that a sum over replicas counts each launcher once."""
        labels = self._labels("namespace", "lcfg_name")
        pods = GaugeMetricFamily(
            "fma_launcher_pod_count", "Launcher Pods by phase.", labels=[*labels, "phase"]
        )
        gauges = {field: _gauge(*each, labels) for field, each in _POOL_GAUGES.items()}
        malformed = _gauge("config_malformed", "1 if a config cannot be used.", labels)
        memory = _gauge("idle_memory_bytes", "Memory that idle launchers reserve.", labels)
        asleep = _gauge("sleep_memory_bytes", "Host memory of the sleepers.", labels)
        mismatch = _gauge("hash_mismatch", "1 if FMA's binder computes another hash.", labels)
        for config in sorted({*fleet.configs, *index.configs()}):
            total, values = index.of_config(config), self._labels(*config)
            if config in fleet.configs or total.phases.total():
                for phase in Phase:
                    pods.add_metric([*values, phase.value], total.phases[phase])
            for field, family in gauges.items():
                family.add_metric(values, getattr(total, field))
            memory.add_metric(values, total.idle_memory // UNIT)
            asleep.add_metric(values, total.sleep_memory // UNIT)
            mismatch.add_metric(values, bool(hash_mismatch(fleet, config)))
            revision = fleet.revisions.get(config)
            malformed.add_metric(values, bool(revision and revision.malformed))
        yield from (pods, *gauges.values(), malformed, memory, asleep, mismatch)
        text = "1 for the FMA version whose hashes launchers get."
        followed = _gauge("fma_version", text, self._labels("namespace", "version"))
        for namespace, version in product(sorted({x.namespace for x in fleet.configs}), VERSIONS):
            is_followed = fleet.fma.of(namespace).name == version
            followed.add_metric(self._labels(namespace, version), is_followed)
        yield followed
        yield from self._policies(fleet)
        yield from self._rollouts(fleet, index)

        causes = Counter(each.cause for each in stranded_requesters(fleet, index, now))
        text = "Requesters that will never be served, or never end, unless someone acts."
        stranded = _gauge("requesters_stranded", text, ["cause"])
        for cause in StrandedBy:
            stranded.add_metric([cause.value], causes[cause])
        yield stranded

    def starts(self, fleet: Cluster, starts: Starts) -> Iterator[Metric]:
        """Every series starts at zero, or a rate would miss its first increase."""
        labels = [*self._labels("namespace", "lcfg_name"), "path"]
        counts = CounterMetricFamily(
            "fma_populator_starts", "Requesters that were bound.", labels=[*labels, "cause"]
        )
        waits = HistogramMetricFamily(
            "fma_populator_start_wait_seconds", "Time from scheduling until Ready.", labels=labels
        )
        starts.forget_deleted_configs()
        live = (ref for ref, config in fleet.configs.items() if not config.options.is_next)
        for config, path in product(live, Path):
            values = [*self._labels(*config), path.value]
            for miss in CAUSES[path]:
                counts.add_metric([*values, miss.value], starts.counts[config, path, miss])
            seen = starts.waits.get((config, path)) or Histogram(WAIT_BUCKETS)
            waits.add_metric(values, seen.buckets(), seen.seconds)
        yield from (counts, waits)

    def models(self, fleet: Cluster, starts: Starts, now: float) -> Iterator[Metric]:
        """No family names more than `MOST_MODELS`. The starts of the rest have an empty name."""
        labels = self._labels("namespace", "model")
        counts = CounterMetricFamily(
            "fma_populator_model_starts", "Requesters that were bound.", labels=[*labels, "path"]
        )
        # A counter that began at 1 would hide a model's first start from `increase`.
        unstarted = (x for x in fleet.inventory.server_configs if x not in starts.by_model)
        named = [*starts.by_model, *islice(unstarted, max(MOST_MODELS - len(starts.by_model), 0))]
        for model, path in product(named, Path):
            number = starts.by_model[model][path] if model in starts.by_model else 0
            counts.add_metric([*self._labels(*model), path.value], number)
        looping = _gauge("model_crash_looping", "1 for a model that keeps failing.", labels)
        failing = (ref for ref, usage in fleet.history.usage.items() if usage.is_crash_looping(now))
        values = dict.fromkeys(islice(failing, MOST_MODELS), 1)
        values = dict.fromkeys(named[: MOST_MODELS - len(values)], 0) | values
        for model, value in values.items():
            looping.add_metric(self._labels(*model), value)
        yield from (counts, looping)

    def spares(self, fleet: Cluster, leader_loop: LeaderLoop) -> Iterator[Metric]:
        labels = self._labels("namespace", "lcfg_name")
        index, results = (
            leader_loop.context.allocator.sleepers.index,
            leader_loop.preloaders.results,
        )
        wanted = _gauge("spares_wanted", "Spares that models should have.", [*labels, "kind"])
        missing = _gauge("spares_missing", "Those that they lack.", [*labels, "kind"])
        loads = CounterMetricFamily(
            "fma_populator_preloads", "Loads that preloaders tried.", labels=[*labels, "result"]
        )
        seconds = CounterMetricFamily(
            "fma_populator_preload_gpu_seconds", "GPU time that preloaders held.", labels=labels
        )
        results.forget_deleted_configs()
        for config in (ref for ref, each in fleet.configs.items() if not each.options.is_next):
            values = self._labels(*config)
            desired = [index.desired[x] for x in index.by_config.get(config, ()) if not x.staged]
            for kind, is_declared in (("declared", True), ("learnt", False)):
                own = [each for each in desired if each.declared == is_declared]
                lacking = (max(each.wanted - index.total(each.id).available, 0) for each in own)
                wanted.add_metric([*values, kind], sum(each.wanted for each in own))
                missing.add_metric([*values, kind], sum(lacking))
            for status in Status:
                loads.add_metric([*values, status.value], results.counts[config, status])
            seconds.add_metric(values, results.gpu_seconds.get(config, 0.0))
        yield from (wanted, missing, loads, seconds)
        yield from self._spares_by_model(leader_loop.context.allocator.sleepers)
        use = leader_loop.context.allocator.sleepers.totals.use
        for name, text, value in (
            ("instance_memory_bytes", "Host memory of all instances.", use.memory // UNIT),
            ("instance_memory_limit_bytes", "What the nodes allow.", use.memory_limit // UNIT),
            ("gpu_sleepers", "Sleepers, counted once for each of their GPUs.", use.gpu_sleepers),
            ("gpu_sleepers_limit", "What the GPUs allow.", use.gpu_sleepers_limit),
            ("gpus_full", "GPUs that have no room for another sleeper.", use.full_gpus),
        ):
            yield GaugeMetricFamily(f"fma_populator_{name}", text, value=value)

    def _spares_by_model(self, room: SleeperRoom) -> Iterator[Metric]:
        """Names the declared models first. Those past `MOST_MODELS` share an empty name."""
        wanted, missing, by_limit = Counter[Ref](), Counter[Ref](), Counter[Limit | None]()
        live = (each for each in room.index.desired.values() if not each.staged)
        for rank, each in enumerate(sorted(live, key=lambda x: (not x.declared, x.model.ref))):
            model = each.model.ref if rank < MOST_MODELS else Ref("", "")
            lacking = max(each.wanted - room.index.total(each.id).available, 0)
            verdict = room.queue.blocked.get(each.id)
            wanted[model] += each.wanted
            missing[model] += lacking
            by_limit[verdict.limit if verdict else None] += lacking
        labels = self._labels("namespace", "model")
        for name, counts in (("wanted", wanted), ("missing", missing)):
            family = _gauge(f"model_spares_{name}", f"Spares {name}, by model.", labels)
            for model, value in (counts or {Ref("", ""): 0}).items():
                family.add_metric(self._labels(*model), value)
            yield family
        blocked = _gauge("spares_blocked", "Missing spares that a limit keeps out.", ["limit"])
        for limit in Limit:
            blocked.add_metric([limit.value], by_limit[limit])
        yield blocked

    def _policies(self, fleet: Cluster) -> Iterator[Metric]:
        labels = self._labels("namespace", "lpp_name")
        invalid = _gauge("policy_invalid", "1 if a policy is invalid or refused.", labels)
        suspect = _gauge(
            "policy_suspect", "1 if a policy has a count but yields no launcher.", labels
        )
        lacking = _gauge(
            "total_unplaced", "Launchers of a total that no node has room for.", labels
        )
        for ref in fleet.policies:
            lacking.add_metric(self._labels(*ref), sum(unplaced(fleet, ref).values()))
            invalid.add_metric(self._labels(*ref), bool(fleet.policy_errors(ref)))
            suspect.add_metric(self._labels(*ref), bool(suspicions(fleet.types, ref)))
        yield from (invalid, suspect, lacking)

    def _rollouts(self, fleet: Cluster, index: CountIndex) -> Iterator[Metric]:
        labels = self._labels("namespace", "lcfg_name")
        nodes = _gauge("rollout_nodes", "Nodes in a staging or rollout.", [*labels, "state"])
        halted = _gauge("rollout_halted", "1 if a staging or rollout is halted.", labels)
        for ref in (ref for ref, config in fleet.configs.items() if not config.options.is_next):
            states = [*filter(None, (f(fleet, ref, index) for f in (staging_of, rollout_of)))]
            halted.add_metric(self._labels(*ref), any(state.halted for state in states))
            for each in NODE_STATES:
                nodes.add_metric(
                    [*self._labels(*ref), each.value], states[0].nodes[each] if states else 0
                )
        yield from (nodes, halted)

    def _labels(self, namespace: str, other: str) -> list[str]:
        return [namespace, other] if self._by_namespace else [other]


def _gauge(name: str, text: str, labels: list[str]) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"fma_populator_{name}", text, labels=labels)
