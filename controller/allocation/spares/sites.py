"""The preloader that would bring a model, or a staged template, closer to its spares on a node."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from controller.allocation.sleepers import Sleeper, reachable, spares_among
from controller.allocation.spares.room import Fit, Room
from controller.allocation.spares.wishes import Wish
from controller.launcher.template import Template
from controller.model.names import NVIDIA_GPU, Key, Ref
from controller.model.preloads import MOST_LOADS
from controller.model.server_configs import ServerConfig
from controller.state.cluster import Cluster
from controller.state.gpus import HandOut

NO_FREE_GPU = "too few GPUs are free there"
# It only orders sites, and is above any rate of starts.
_DECLARED_SPARE = 1e9
_TRIES_PER_GPU = 3


class Order(NamedTuple):
    """What one preloader is to do. With no loads, it finds out which GPUs the node hands out."""

    key: Key
    template: Template
    wish: Wish
    gpus: int
    loads: tuple[tuple[ServerConfig, Fit], ...] = ()
    expected: tuple[str, ...] = ()
    max_instances: int = 1
    cost: tuple[float, ...] = (0, 0, 0, 0)
    """The victims' worth and number, the GPUs that it holds idle, and its neighbours' worth."""


class Site:
    def __init__(
        self, cluster: Cluster, key: Key, template: Template, worth: Callable[[Sleeper], float]
    ) -> None:
        self._cluster, self._key, self._template, self._worth = cluster, key, template, worth
        self.room = Room(cluster, key, template, worth)
        self._taken = cluster.gpus.taken(key.node, by_preloaders=False)
        self.free = cluster.gpus.free(key.node, self._taken)

    def spare(self, wish: Wish, most_loss: float | None, tries: int) -> Order | str:
        """Returns why not if there is no way. `tries` preloaders here have loaded nothing."""
        free, count = self.free, wish.gpus
        if why := self.why_no_preloader(count):
            return why
        held_here = (x.instance for x in self.room.sleepers if x.launcher in self.room.own)
        if any(each.wake_failed and each.digest == wish.model.digest for each in held_here):
            return "a wake of it has failed there"
        found = reachable(self._cluster, self.room.own, self._taken).get(wish.model.ref, [])
        own = [each for each in found if len(each.instance.gpus) == count]
        spares = spares_among(own, free)
        held = {gpu for each in spares for gpu in each.instance.gpus}
        if free.hand_out is HandOut.AIMED:
            return self._aimed(wish, most_loss, {gpu for x in own for gpu in x.instance.gpus})
        if free.hand_out is HandOut.ORDERED or free.number == count:
            # The GPUs of its spares come first, so the preloader must take those too.
            if (asked := len(held) + count) > free.number:
                return NO_FREE_GPU
            if asked > len(free.known):
                return self._probe(wish, asked)
            fit = self.room.fit(wish.model, free.known[len(held) : asked], most_loss)
            return fit if isinstance(fit, str) else self._order(wish, asked, [(wish.model, fit)])
        if free.hand_out is HandOut.UNKNOWN:
            return self._probe(wish, 1)
        if spares or count > 1:
            return "the device plugin there hands out GPUs in no known order"
        return self._cover(wish, most_loss, {each.instance.gpus[0] for each in own}, tries)

    def carry(
        self, sleepers: list[tuple[Wish, Sleeper]], most_gpus: int, tries: int
    ) -> Order | None:
        """Loads what sleeps in the live launchers into this template's, on the same GPUs."""
        free, loads, used = self.free, list[tuple[ServerConfig, Fit]](), set[str]()
        has = {each.instance.id for each in self.room.sleepers if each.launcher in self.room.own}
        wishes = []
        for wish, (_, instance) in sleepers:
            gpus = instance.gpus
            if instance.id in has or not gpus or not (self._taken | used).isdisjoint(gpus):
                continue
            if self.why_no_preloader(len(gpus)) or len(loads) == MOST_LOADS:
                continue
            crowd = sum(gpus[0] in each.instance.gpus for _, each in sleepers)
            if isinstance(fit := self.room.fit(wish.model, gpus, None, crowd), str):
                continue
            if free.hand_out is HandOut.UNKNOWN and free.number > len(gpus):
                return self._probe(wish, 1)
            if loads and self._to_ask_for(used | {*gpus}, tries) > most_gpus:
                continue
            self.room.take(fit, wish.model)
            loads.append((wish.model, fit))
            wishes.append(wish)
            used.update(gpus)
        return self._order(wishes[0], self._to_ask_for(used, tries), loads) if loads else None

    def why_no_preloader(self, gpus: int) -> str:
        node, cluster = self.room.node, self._cluster
        if not (node.allocatable.get(NVIDIA_GPU) or any(cluster.slices.uuids(node.name))):
            return "the nodes have no NVIDIA GPU"
        shared = (each.placement.shares_gpus for each in cluster.occupancy.requesters_on(node.name))
        if node.shares_per_gpu > 1 or any(shared):
            return "the GPUs there are shared, so a preloader could not hold one alone"
        if not self.room.open:
            return "no launcher there is idle and Ready, with known contents"
        return NO_FREE_GPU if self.free.number < gpus else ""

    def _to_ask_for(self, gpus: set[str], tries: int) -> int:
        free = self.free
        if free.hand_out is HandOut.AIMED:
            return len(gpus)
        if free.hand_out is HandOut.ORDERED and gpus <= {*free.known}:
            return max(map(free.known.index, gpus)) + 1
        # It may be given others. A try is cheap, and asking for more bounds their number.
        return min(len(gpus) + tries // _TRIES_PER_GPU, free.number)

    def _aimed(self, wish: Wish, most_loss: float | None, own: set[str]) -> Order | str:
        orders, why = [], NO_FREE_GPU
        # A DeviceClass offers one set of several GPUs on a node.
        for gpus in () if own and wish.gpus > 1 else self._sets(wish.gpus, own):
            if isinstance(fit := self.room.fit(wish.model, gpus, most_loss), str):
                why = fit
                continue
            orders.append(self._order(wish, wish.gpus, [(wish.model, fit)]))
            if not any(orders[-1].cost):
                break
        return min(orders, key=lambda each: each.cost) if orders else why

    def _sets(self, count: int, own: set[str]) -> Iterator[tuple[str, ...]]:
        usable = [gpu for gpu in self.free.known if gpu not in own]
        return (tuple(usable[at : at + count]) for at in range(0, len(usable) - count + 1, count))

    def _cover(self, wish: Wish, most_loss: float | None, own: set[str], tries: int) -> Order | str:
        free, loads = self.free, list[tuple[ServerConfig, Fit]]()
        if free.number > min(len(self.room.open), MOST_LOADS):
            return (
                "the device plugin there hands out GPUs in no known order, and there are fewer "
                "idle launchers than free GPUs"
            )
        if len(free.known) < free.number:
            return self._probe(wish, free.number)
        why, share = NO_FREE_GPU, most_loss and most_loss / free.number
        for gpu in free.known:
            if isinstance(fit := self.room.fit_paired(wish.model, gpu, free.known, share), str):
                why = fit
            elif fit:
                self.room.take(fit, wish.model)
                loads.append((wish.model, fit))
        missing = {*free.known} - own
        lacking = missing - {gpu for _, fit in loads for gpu in fit.gpus}
        # Each GPU more raises the odds, but a few alone would draw requesters for nothing.
        if lacking == missing or 2 * len(lacking) >= free.number:
            return why
        victims = (each.instance for _, fit in loads for each in fit.victims)
        needed = {gpu for _, fit in loads for gpu in fit.gpus}.union(*(x.gpus for x in victims))
        order = self._order(wish, self._to_ask_for(needed, tries), loads)
        return order._replace(cost=(len(missing) // 2, len(lacking), order.cost[0], order.cost[3]))

    def _probe(self, wish: Wish, gpus: int) -> Order:
        crowd = len(self.room.sleepers)
        return Order(self._key, self._template, wish, gpus, cost=(0, 0, gpus - 1, crowd and 1e-9))

    def _order(self, wish: Wish, asked: int, loads: list[tuple[ServerConfig, Fit]]) -> Order:
        free, fits = self.free, [fit for _, fit in loads]
        gpus = tuple(gpu for fit in fits for gpu in fit.gpus)
        expected = gpus if free.hand_out is HandOut.AIMED else ()
        if not expected and free.are_next(free.known[:asked]) and asked <= len(free.known):
            expected = free.known[:asked]
        victims, targets = {x for fit in fits for x in fit.victims}, [x.launcher for x in fits]
        # Sleepers that share a GPU or a launcher with it cannot start when it does.
        neighbours = (
            min(self._worth(each), _DECLARED_SPARE) or math.ulp(1)
            for each in self.room.sleepers
            if each not in victims
            and (each.launcher in targets or not {*gpus}.isdisjoint(each.instance.gpus))
        )
        cost = sum(fit.loss for fit in fits), len(victims), asked - len(gpus), sum(neighbours)
        most = self.room.max_instances
        return Order(self._key, self._template, wish, asked, tuple(loads), expected, most, cost)


def spares_on(
    cluster: Cluster, node: str, wishes: Mapping[Ref, Wish]
) -> tuple[dict[Ref, int], int]:
    """Returns how many spares of each model the node has, and how many of its GPUs are free.

    A preloader soon gives its GPUs back, so the spares on those still count.
    """
    free = cluster.gpus.free(node, taken := cluster.gpus.taken(node, by_preloaders=False))
    spares, known = {}, cluster.types.nodes[node]
    for ref, sleepers in reachable(cluster, cluster.occupancy.launchers_on(node), taken).items():
        if (wish := wishes.get(ref)) and wish.allows(known):
            sized = [each for each in sleepers if len(each.instance.gpus) == wish.gpus]
            is_one_set = free.hand_out is HandOut.AIMED and wish.gpus > 1
            if found := spares_among(sized, free):
                spares[ref] = 1 if is_one_set else len(found)
    return spares, free.number
