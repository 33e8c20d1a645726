"""Carries a staged rollout's sleepers over: loads them into the staged launchers of their node."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from controller.allocation.sleepers import Sleeper
from controller.allocation.spares.sites import NO_FREE_GPU, Order, Site
from controller.allocation.spares.stock import CONFIRMATION_SECONDS, Stock
from controller.allocation.spares.wishes import Wish
from controller.launcher.template import Template
from controller.model.names import Key
from controller.model.pods import Models
from controller.model.server_configs import ServerConfig
from controller.state.cluster import Cluster
from controller.state.counting import index, put


class Carry(NamedTuple):
    """What keeps a node from being staged, though its staged launchers are Ready."""

    pending: bool = False
    failure: str = ""
    is_busy: bool = False
    """A canary must load a model, and this node has no free GPU for that."""


CARRIED = Carry()


class Carrying:
    def __init__(self, cluster: Cluster, stock: Stock) -> None:
        self.due: dict[Key, None] = {}
        """The keys that have something to load."""
        self.to_revisit: set[str] = set()
        self._cluster, self._stock = cluster, stock
        self._states: dict[str, dict[Key, Carry]] = {}  # by node
        self._proofs: dict[str, set[tuple[str, str]]] = {}  # by node: template and hardware
        self._proven: dict[tuple[str, str], set[str]] = {}  # the same, the other way round
        self._unsure: dict[str, dict[Key, float]] = {}  # by node: since when

    def state(self, key: Key) -> Carry:
        return self._states[key.node].get(key, CARRIED) if key.node in self._states else CARRIED

    def update(self, node: str, now: float) -> tuple[set[Key], list[float]]:
        """Returns the keys to plan again, and when time alone may change the answer."""
        cluster, before, moments = self._cluster, self._states.get(node, {}), list[float]()
        if not (self._stock.wishes or before or node in self._proofs or node in self._unsure):
            return set(), moments
        keys = cluster.occupancy.keys_on(node) if node in cluster.types.nodes else ()
        staging = {key: template for key in keys if (template := self._template(key))}
        self._note_proofs(node, staging)
        self._note_unsure(node, staging, now)
        states = {key: self._state(key, each, now, moments) for key, each in staging.items()}
        states = {key: each for key, each in states.items() if each != CARRIED}
        put(self._states, node, states or None)
        return {key for key, _ in before.items() ^ states.items()}, moments

    def order(self, key: Key, most_gpus: int, tries: int, now: float) -> Order | str | None:
        """Returns the next preloader, or why a canary can have none. None if nothing is left."""
        if key.node not in self._cluster.types.nodes or (template := self._template(key)) is None:
            return None
        cluster, stock, live = self._cluster, self._stock, self._cluster.revisions[key.config_ref]
        site = Site(cluster, key, template, partial(stock.worth, now, Counter()))
        usable = (stock.wishes[ref] for ref in sorted(stock.by_config[key.config_ref]))
        wishes = {x.model.ref: x for x in usable if not x.obstacle and x.allows(site.room.node)}
        sleepers = [
            (wishes[model.ref], Sleeper(launcher, instance))
            for launcher in cluster.occupancy.launchers(key)
            if launcher.template_hash == live.hash and launcher.live
            for instance in cluster.inventory.sleepers(launcher) or ()
            for model in cluster.inventory.models_of(launcher, instance)[:1]
            if model.ref in wishes and not instance.wake_failed
        ]

        def rank(wish: Wish) -> tuple[bool, bool, float]:
            has_failed = bool(cluster.history.preload_failure(wish.model, live.hash))
            return has_failed, not wish.declared, -stock.rate(wish.model.ref, now)

        sleepers.sort(key=lambda each: rank(each[0]))
        # The live sleepers on its GPUs are out of reach meanwhile.
        if order := site.carry(sleepers, min(most_gpus, math.ceil(site.free.number / 2)), tries):
            return order
        if (template.hash, site.room.node.hardware) in self._proven:
            return None
        # One that does not load in the live launchers either would prove nothing.
        best = min(wishes.values(), key=rank, default=None)
        return site.spare(best, None, tries) if best and not rank(best)[0] else None

    def _template(self, key: Key) -> Template | None:
        staging = self._cluster.templates.staging_of(key.config_ref)
        is_preloaded = key.config_ref in self._stock.by_config
        return staging.template if staging and staging.usable and is_preloaded else None

    def _note_proofs(self, node: str, staging: dict[Key, Template]) -> None:
        cluster, before = self._cluster, self._proofs.get(node, set())
        proofs = {
            (template.hash, cluster.types.nodes[node].hardware)
            for key, template in staging.items()
            for launcher in cluster.occupancy.launchers(key)
            if launcher.template_hash == template.hash and cluster.inventory.sleepers(launcher)
        }
        if proofs - self._proven.keys():
            self.to_revisit.update(self._states.keys() - {node})
        for proof in before ^ proofs:
            index(self._proven, proof, node, proof in proofs)
        put(self._proofs, node, proofs or None)

    def _note_unsure(self, node: str, staging: dict[Key, Template], now: float) -> None:
        """Finds the staged launchers whose signatures still show a load that was given up."""
        cluster, before = self._cluster, self._unsure.get(node, {})
        unsure = {
            key: before.get(key, now)
            for key, template in staging.items()
            if not any(x.is_active and x.key == key for x in cluster.preloads.on(node))
            for each in cluster.occupancy.launchers(key)
            if each.template_hash == template.hash and each.models is Models.SOME
            if cluster.inventory.sleepers(each) is None
        }
        put(self._unsure, node, unsure or None)

    def _failure(self, models: Iterable[ServerConfig], template: Template) -> tuple[str, float]:
        """Returns why one of the models does not load in the template, and its next try."""
        for model in models:
            if failure := self._cluster.history.preload_failure(model, template.hash):
                return f"{model.name} cannot be loaded: {failure.message}", failure.retry_at
        return "", 0.0

    def _state(self, key: Key, template: Template, now: float, moments: list[float]) -> Carry:
        cluster, history = self._cluster, self._cluster.history
        launchers = [each for each in cluster.occupancy.launchers(key) if each.live]
        own = [each for each in launchers if each.template_hash == template.hash]
        if not own or not all(each.ready for each in own):
            return CARRIED
        digest, done = history.carried.get(key.config_ref, ("", set()))
        # Sleepers that come later are carried too, but do not undo a staging that was complete.
        holds = digest != template.hash or key.node not in done
        # Where no sidecar ever signs, nothing can be preloaded.
        unsigned = [each for each in launchers if each.models is Models.UNKNOWN]
        is_early = any(each in unsigned for each in own) and all(each in own for each in unsigned)
        pods = cluster.preloads.on(key.node)
        if is_early or any(
            x.job.staged and x.key == key and self._stock.is_under_way(x) for x in pods
        ):
            return Carry(pending=holds)
        order = self.order(key, 1, 0, now)
        if isinstance(order, Order):
            self.due[key] = None
            failure, retry_at = self._failure([order.wish.model] if holds else [], template)
            moments.append(retry_at)
            return Carry(holds, failure)
        if holds and order == NO_FREE_GPU:
            return Carry(is_busy=True)
        if holds and order:
            # No canary can be loaded here just now, which undoes no earlier failure.
            refs = sorted(self._stock.by_config[key.config_ref])
            failure, _ = self._failure((self._stock.wishes[x].model for x in refs), template)
            if failure:
                return Carry(True, failure)
        since = self._unsure.get(key.node, {}).get(key, -math.inf)
        if holds and now < since + CONFIRMATION_SECONDS:
            moments.append(since + CONFIRMATION_SECONDS)
            return Carry(pending=True)
        if holds:
            nodes = done if digest == template.hash else set()
            nodes.add(key.node)
            history.carried[key.config_ref] = template.hash, nodes
            history.touch()
        return CARRIED
