"""Sums up the fleet's spares node by node, and ranks one node's sleepers against those sums."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct, structs

from controller.allocation.capacity import NO_SCORE, Score, Tier
from controller.allocation.fit import is_being_emptied
from controller.allocation.preloading.desired import DesiredSpares, SpareId, desired_spares
from controller.model.names import Ref
from controller.state.cluster import Cluster
from controller.state.counting import count, index, put
from controller.state.gpus import GpuAssignment
from controller.state.halts import Halt, Stage
from controller.state.node_state import Generation, InstanceState, LauncherState, NodeState
from controller.state.roles import Role
from controller.state.timers import Timers

HostedInstance = tuple[LauncherState, InstanceState]


class Tally(Struct, frozen=True, gc=False):
    """Counts one model's spares and sleepers, on one node or in the whole fleet."""

    available: int = 0
    """How many starts would be hot now."""
    loaded: int = 0
    """How many starts will be hot once the running preloaders have released their GPUs."""
    loading: int = 0
    """The spares that running loads will add."""
    sleepers: int = 0
    covered_nodes: int = 0
    """How many nodes with a device plugin have the model on most of their GPUs."""

    def plus(self, other: "Tally", sign: int = 1) -> "Tally":
        pairs = zip(structs.astuple(self), structs.astuple(other), strict=True)
        return Tally(*(a + sign * b for a, b in pairs))


NO_TALLY = Tally()


class Ranking(NamedTuple):
    scores: dict[str, Score]
    """By the launcher's UID."""
    auto_memory: int
    """The memory that the node's spares of `auto` take."""


class SpareIndex:
    def __init__(self, cluster: Cluster) -> None:
        self.desired: dict[SpareId, DesiredSpares] = {}
        self.by_config: dict[Ref, set[SpareId]] = {}
        self.states: dict[str, NodeState] = {}
        """The nodes that have instances or preload, as they will be after their trims."""
        self.nodes: dict[Ref, dict[str, None]] = {}
        """By config, its nodes that are not being emptied."""
        self.gpus: Counter[Ref] = Counter()
        """By config, on those nodes."""
        self.free_gpus: Counter[Ref] = Counter()
        self.gpus_of_others: Counter[Ref] = Counter()
        self.begun: dict[SpareId, set[str]] = {}
        """The nodes with a device plugin where the model has some sleepers, but too few for a
        spare.
        """
        self.changed: set[SpareId] = set()
        """Those whose desired spares or tally have changed, until the queue takes them."""
        self.changes = 0
        """Rises with each change that may make room for a load."""
        self.windows: Timers[Ref, None] = Timers()
        """For each model with a schedule: when a window may next open or close."""
        self._cluster = cluster
        self._dirty: set[Ref] = set()
        self._rankings: dict[str, Ranking] = {}  # by node, until any sum changes
        self._totals: dict[SpareId, Tally] = {}
        self._tallies: dict[str, dict[SpareId, Tally]] = {}  # by node
        self._configs: dict[str, tuple[Ref, ...]] = {}  # by node, as `nodes` has them

    @property
    def has_work(self) -> bool:
        return bool(self._dirty)

    def total(self, spares: SpareId) -> Tally:
        return self._totals.get(spares, NO_TALLY)

    def is_short(self, desired: DesiredSpares) -> bool:
        """Whether the model needs another load, beyond those that are running."""
        total = self.total(desired.id)
        return total.loaded + total.loading < desired.wanted

    def touch(self, models: Iterable[Ref]) -> None:
        self._dirty.update(models)

    def refresh_desired(self, now: float) -> set[str]:
        """Brings the desired spares up to date. Returns the nodes to count again."""
        cluster, nodes = self._cluster, set[str]()
        self.touch(ref for ref, _ in self.windows.due(now))
        while self._dirty:
            model = cluster.inventory.server_configs.get(ref := self._dirty.pop())
            self.windows.cancel(ref)
            try:
                if model and model.preload.schedule:
                    self.windows.set(ref, model.preload.schedule.next_change(now), None)
                found = {x.id: x for x in desired_spares(cluster, model, now)} if model else {}
            except Exception as error:  # Without its tiers, a trim would take its spares first.
                assert model
                cluster.halts.note(Halt.of_model(Stage.ALLOCATE, model), error, now)
                continue
            for spares in (SpareId(ref), SpareId(ref, staged=True)):
                if self.desired.get(spares) != found.get(spares):
                    nodes.update(self._set_desired(spares, found.get(spares)))
        return nodes

    def update(self, node: str, state: NodeState | None, configs: Iterable[Ref]) -> None:
        """Replaces the node's part of the fleet's sums. `configs` are those that preload there."""
        old, before = self.states.get(node), self._tallies.get(node, {})
        after = dict(self._tally(state)) if state else {}
        for spares in before.keys() | after.keys():
            was, tally = before.get(spares, NO_TALLY), after.get(spares, NO_TALLY)
            if was != tally:
                total = self.total(spares).plus(tally).plus(was, -1)
                put(self._totals, spares, None if total == NO_TALLY else total)
                self.changed.add(spares)
                is_plugin = state is not None and state.gpus.assignment is not GpuAssignment.DRA
                has_begun = is_plugin and tally.sleepers > 0 and not tally.loaded
                index(self.begun, spares, node, has_begun)
        is_open = state and not (state.node.draining or is_being_emptied(state.node))
        old_configs, new_configs = self._configs.get(node, ()), tuple(configs) if is_open else ()
        for each, of_each, sign in ((old, old_configs, -1), (state, new_configs, +1)):
            for config in of_each if each else ():
                assert each
                count(self.gpus, config, sign * each.gpus.count)
                count(self.free_gpus, config, sign * each.gpus.free)
                count(self.gpus_of_others, config, sign * each.gpus.of_others)
        for config in {*old_configs} ^ {*new_configs}:
            nodes = self.nodes.get(config, {})
            if config in new_configs:
                nodes[node] = None
            else:
                del nodes[node]
            put(self.nodes, config, nodes or None)
        put(self._tallies, node, after or None)
        put(self._configs, node, new_configs or None)
        put(self.states, node, state)
        self._rankings.clear()
        self.changes += 1

    def ranking_of(self, node: str, now: float) -> Ranking:
        """Returns a node's ranking from a cache, which the searches of all models share."""
        if node not in self._rankings:
            self._rankings[node] = self.rank(self.states[node], now)
        return self._rankings[node]

    def rank(self, state: NodeState, now: float) -> Ranking:
        """Scores each launcher's sleepers, given the sleepers on other nodes.

        A model's k-th sleeper has 1/k of the model's value. Where one spare needs a sleeper on each
        of a node's GPUs, those sleepers share one k.
        """
        scores, auto_memory = dict[str, Score](), 0
        is_dra = state.gpus.assignment is GpuAssignment.DRA
        for spares, instances in _by_spares(state).items():
            if (model := self._cluster.inventory.server_configs.get(spares.model)) is None:
                continue
            own = self._tallies.get(state.node.name, {}).get(spares, NO_TALLY)
            elsewhere, desired = self.total(spares).plus(own, -1), self.desired.get(spares)
            usable = _spare_sleepers(state, desired, instances)
            lacking = desired.wanted - elsewhere.loaded if desired else 0
            is_covered = not is_dra and is_on_most_gpus(state, instances)
            is_one_spare = is_covered or (not is_dra and state.gpus.hot_starts(usable) > 0)
            value, seen = self._cluster.profiles.value(model, now), set[tuple[str, ...]]()
            for launcher, instance in sorted(instances, key=lambda x: _best_first(state, x)):
                if not instance.asleep or instance.wake_failed or instance.gpus in seen:
                    continue
                seen.add(instance.gpus)
                is_free = is_dra and state.gpus.is_surely_free(instance)
                tier = Tier.DECLARED if model.preload.errors else Tier.OTHER
                if desired and lacking > 0 and instance in usable and (is_free or is_one_spare):
                    tier = self._tier(desired)
                    if is_free:
                        lacking -= 1
                    if not (desired.declared or desired.staged or is_covered):
                        auto_memory += instance.size.amount
                if spares.model in state.awaited and not spares.staged:
                    tier = Tier.AWAITED
                k = elsewhere.covered_nodes + 1 if is_covered else elsewhere.sleepers + len(seen)
                before = scores.get(launcher.pod.uid, NO_SCORE)
                scores[launcher.pod.uid] = Score(max(tier, before.tier), before.value + value / k)
            if desired and not (desired.declared or desired.staged):
                # A model on most GPUs counts as on all, so that its spare can be completed.
                loads = sum(launcher.role is Role.LOADING for launcher, _ in instances)
                auto_memory += (
                    state.gpus.count if is_covered else loads
                ) * desired.profile.size.amount
        return Ranking(scores, auto_memory)

    def _tier(self, desired: DesiredSpares) -> Tier:
        if desired.declared:
            return Tier.STAGED_DECLARED if desired.staged else Tier.DECLARED
        if desired.staged:
            return Tier.STAGED_AUTO
        return Tier.AUTO if SpareId(desired.model.ref, staged=True) in self.desired else Tier.OTHER

    def _set_desired(self, spares: SpareId, desired: DesiredSpares | None) -> Iterator[str]:
        """Stores or removes a model's desired spares. Yields the nodes whose tallies may change."""
        inventory = self._cluster.inventory
        for each, present in ((self.desired.get(spares), False), (desired, True)):
            if each:
                index(self.by_config, each.model.config_ref, spares, present)
                holders = inventory.holders(each.model.namespace, each.model.digest)
                yield from (inventory.contents[uid].key.node for uid in holders)
                pods = self._cluster.preloads.pods.values()
                yield from (x.job.node for x in pods if x.job.model.digest == each.model.digest)
        put(self.desired, spares, desired)
        self.changed.add(spares)
        self._rankings.clear()
        self.changes += 1

    def _tally(self, state: NodeState) -> Iterator[tuple[SpareId, Tally]]:
        gpus, loading = state.gpus, self._loading(state)
        is_dra, by_spares = gpus.assignment is GpuAssignment.DRA, _by_spares(state)
        unused = gpus.free - sum(pod.job.gpus for pod in state.preloaders if pod.is_active)
        for spares in by_spares.keys() | loading.keys():
            desired, instances = self.desired.get(spares), by_spares.get(spares, [])
            usable = _spare_sleepers(state, desired, instances)
            loaded = available = gpus.hot_starts(usable) if usable else 0
            if loaded and state.preloaders:
                clear = [each for each in usable if gpus.preloading.isdisjoint(each.gpus)]
                needs = len(usable[0].gpus)
                available = (
                    gpus.hot_starts(clear) if is_dra else min(loaded, max(unused, 0) // needs)
                )
            sleepers = len({each.gpus for _, each in instances if each.asleep})
            is_covered = not is_dra and is_on_most_gpus(state, instances)
            yield spares, Tally(available, loaded, loading[spares], sleepers, int(is_covered))

    def _loading(self, state: NodeState) -> Counter[SpareId]:
        """Counts the spares being loaded. Skips terminating Pods, which linger on a dead node."""
        loading: Counter[SpareId] = Counter()
        for pod in (each for each in state.preloaders if not each.terminating):
            job, config = pod.job, pod.key.config_ref
            for model in self._cluster.inventory.models_with(config, job.model.digest):
                for spares in (SpareId(model.ref), SpareId(model.ref, staged=True)):
                    desired = self.desired.get(spares)
                    if desired and desired.template_hash == job.template_hash:
                        loading[spares] += job.gpus // job.gpus_each
        return loading


def usable_sleepers(
    state: NodeState, desired: DesiredSpares, instances: Iterable[HostedInstance]
) -> list[InstanceState]:
    """Returns the model's sleepers that a requester could wake, if it were given their GPUs."""
    if not desired.allows(state.node):
        return []
    return [
        instance
        for launcher, instance in instances
        if launcher.role in (Role.CURRENT, Role.STAGED) and launcher.pod.ready and launcher.is_known
        if instance.asleep and not instance.wake_failed
        if len(instance.gpus) == desired.profile.gpus
    ]


def _spare_sleepers(
    state: NodeState, desired: DesiredSpares | None, instances: Iterable[HostedInstance]
) -> list[InstanceState]:
    """Returns the usable sleepers, unless a fault of the node keeps requesters from them."""
    if desired is None or desired.model.namespace in state.faults:
        return []
    return usable_sleepers(state, desired, instances)


def instances_of(state: NodeState, spares: SpareId) -> list[HostedInstance]:
    generation = Generation.STAGED if spares.staged else Generation.LIVE
    return [
        (launcher, instance)
        for launcher in state.launchers
        if launcher.generation is generation and launcher.role is not Role.ENDING
        for instance in launcher.instances
        if spares.model in instance.models
    ]


def _by_spares(state: NodeState) -> dict[SpareId, list[HostedInstance]]:
    found: dict[SpareId, list[HostedInstance]] = {}
    for launcher in state.launchers:
        if launcher.generation is not Generation.OLD and launcher.role is not Role.ENDING:
            staged = launcher.generation is Generation.STAGED
            for instance in launcher.instances:
                for model in instance.models:
                    found.setdefault(SpareId(model, staged), []).append((launcher, instance))
    return found


def is_on_most_gpus(state: NodeState, instances: list[HostedInstance]) -> bool:
    """Whether the model is loaded, or being loaded, on more than half of the node's GPUs."""
    singles = {each.gpus for _, each in instances if len(each.gpus) == 1}
    unplaced = sum(not each.gpus for _, each in instances)
    return 2 * (len(singles) + unplaced) > state.gpus.count


def _best_first(state: NodeState, hosted: HostedInstance) -> tuple[bool, bool, int, str]:
    launcher, instance = hosted
    is_in_reach = launcher.pod.idle and launcher.pod.ready
    is_free = state.gpus.is_surely_free(instance)
    return not is_in_reach, not is_free, -instance.last_used, launcher.pod.name
