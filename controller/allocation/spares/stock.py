"""The spares that each model should have and has, kept up node by node."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from controller.allocation.sleepers import Sleeper
from controller.allocation.spares.sites import spares_on
from controller.allocation.spares.wishes import Wish, wish_of
from controller.model.names import Ref
from controller.model.preloaders import Preloader
from controller.state.cluster import Cluster
from controller.state.counting import count, index, put
from controller.state.gpus import HandOut
from controller.state.preloads import instances_of
from controller.state.timers import Timers

# A launcher's signature follows within about 2 s. By then, the binder must have evicted it.
CONFIRMATION_SECONDS = 10.0
_MODELS_PER_STEP = 100


class _OnNode(NamedTuple):
    spares: dict[Ref, int]
    gpus: int
    free: int
    configs: frozenset[Ref]


class Stock:
    def __init__(self, cluster: Cluster) -> None:
        self.wishes: dict[Ref, Wish] = {}
        self.by_config: dict[Ref, set[Ref]] = {}
        self.held: Counter[Ref] = Counter()
        self.gpus: Counter[Ref] = Counter()
        """By config, on the nodes that have its launchers."""
        self.free_gpus: Counter[Ref] = Counter()
        self.changed: set[Ref] = set()
        """The models whose wish or spares have changed, until the dispatcher takes them."""
        self.changes = 0
        """Rises with each change that may make room for a preload."""
        self.timers: Timers[Ref, None] = Timers()
        self._cluster = cluster
        self._dirty: dict[Ref, None] = {}
        self._by_node: dict[str, _OnNode] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._dirty)

    def touch(self, models: Iterable[Ref]) -> None:
        self._dirty.update(dict.fromkeys(sorted(models)))

    def step(self, now: float) -> set[str]:
        """Brings some wishes up to date. Returns the nodes to count again."""
        cluster, nodes = self._cluster, set[str]()
        self.touch(ref for ref, _ in self.timers.due(now))
        for _ in range(min(len(self._dirty), _MODELS_PER_STEP)):
            model = cluster.inventory.server_configs.get(ref := self._dirty.popitem()[0])
            after, look_at = wish_of(cluster, model, now) if model else (None, None)
            if look_at is None:
                self.timers.cancel(ref)
            else:
                self.timers.set(ref, look_at, None)
            if (before := self.wishes.get(ref)) == after:
                continue
            for wish, present in ((before, False), (after, True)):
                if wish is None:
                    continue
                config, contents = wish.model.config_ref, cluster.inventory.contents
                index(self.by_config, config, ref, present)
                holders = cluster.inventory.holders(ref.namespace, wish.model.digest)
                nodes.update(contents[uid].key.node for uid in holders)
                if config not in self.gpus or cluster.templates.next_of(config):
                    nodes.update(cluster.occupancy.nodes_of(config))
            put(self.wishes, ref, after)
            self.changed.add(ref)
            self.changes += 1
        return nodes

    def update(self, node: str) -> None:
        cluster, before, after = self._cluster, self._by_node.get(node), None
        if self.wishes and node in cluster.types.nodes:
            spares, free = spares_on(cluster, node, self.wishes)
            configs = frozenset(x.key.config_ref for x in cluster.occupancy.launchers_on(node))
            after = _OnNode(spares, cluster.gpus.count(node), free, configs)
        self.changes += bool(after)
        if before == after:
            return
        for each, sign in ((before, -1), (after, +1)):
            for ref, number in each.spares.items() if each else ():
                count(self.held, ref, sign * number)
            for config in each.configs if each else ():
                assert each
                count(self.gpus, config, sign * each.gpus)
                count(self.free_gpus, config, sign * each.free)
        old, new = (each.spares.items() if each else {}.items() for each in (before, after))
        self.changed.update(ref for ref, _ in old ^ new)
        put(self._by_node, node, after)

    def is_under_way(self, pod: Preloader) -> bool:
        """Whether the preloader is at work, or has loaded a sleeper that no signature shows yet."""
        if pod.is_active or pod.terminating:
            return pod.is_active
        contents = self._cluster.inventory.contents
        return any(
            all(each.id != instance.id for each in contents[load.launcher].running or ())
            for load, instance in instances_of(pod)
            if load.launcher in contents
        )

    def under_way(self) -> list[Preloader]:
        return list(filter(self.is_under_way, self._cluster.preloads.pods.values()))

    def rate(self, model: Ref, now: float) -> float:
        usage = self._cluster.history.usage.get(model)
        return usage.rate(now) if usage else 0.0

    def worth(self, now: float, losing: Counter[Ref], sleeper: Sleeper) -> float:
        """Returns the starts an hour that the sleeper makes hot, or infinity if it must stay.

        `losing` counts the spares that preloaders are about to displace.
        """
        inventory, (launcher, instance), rate = self._cluster.inventory, sleeper, 0.0
        for model in () if instance.wake_failed else inventory.models_of(launcher, instance):
            wish, ref = self.wishes.get(model.ref), model.ref
            if wish and self._is_outside_cover(sleeper, wish):
                continue
            is_needed = wish and wish.declared and self.held[ref] - losing[ref] <= wish.spares
            if is_needed or model.preload.errors:
                return math.inf
            rate += self.rate(ref, now)
        return rate / max(inventory.copies(launcher.template_hash, instance.digest), 1)

    def _is_outside_cover(self, sleeper: Sleeper, wish: Wish) -> bool:
        """Where GPUs come in no order, requesters go to the nodes with the most copies."""
        cluster, (launcher, instance) = self._cluster, sleeper
        if wish.gpus > 1 or cluster.gpus.hand_out(launcher.node) is not HandOut.UNORDERED:
            return False
        inventory = cluster.inventory
        best = inventory.best_covered(launcher.template_hash, instance.digest, wish.spares)
        if len(best) == wish.spares and all(launcher.key != key for key, _ in best):
            return 2 * best[-1][1] > cluster.gpus.count(best[-1][0].node)
        # Of two on one GPU, the one that stays is with the most other sleepers of that GPU.
        twins = [
            (sum(x.gpus == instance.gpus for x in held), each.uid)
            for each in cluster.occupancy.launchers(launcher.key)
            if each.template_hash == launcher.template_hash
            for held in [inventory.sleepers(each) or ()]
            if any(x.id == instance.id for x in held)
        ]
        return bool(twins) and max(twins)[1] != launcher.uid
