"""Decides which preloader goes next. Real requesters come first."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice

from controller.allocation.fit import closed_because
from controller.allocation.spares.carrying import Carrying
from controller.allocation.spares.sites import Order, Site
from controller.allocation.spares.stock import Stock
from controller.allocation.spares.wishes import Wish
from controller.model.duration import format_time
from controller.model.names import Key, Ref
from controller.model.preloaders import Preloader
from controller.state.cluster import Cluster, OptionalApi
from controller.state.gpus import HandOut
from controller.state.timers import Timers

LOADING = "a preloader is at work"
IN_LINE = "it waits for its turn"

_FEWEST_AT_ONCE, _MOST_AT_ONCE, _NODES_FOR_EACH = 4, 32, 16
_FREE_PART = 0.25
# A learnt model displaces sleepers only for twice their worth, and this many starts an hour.
_ADVANTAGE, _LEAST_RATE_TO_DISPLACE = 2.0, 0.25
# A requester that free GPUs have not helped for this long waits for something else.
_WAITING_SECONDS = 300.0
_MOST_TRIES, _AVOID_SECONDS = 24, 60.0
_SITES_PER_STEP = 64
# Searches that find nothing take only a small part of the time.
_PAUSE_PER_SITE = 0.002


class Dispatcher:
    def __init__(self, cluster: Cluster, stock: Stock, carrying: Carrying) -> None:
        self._cluster, self._stock, self._carrying = cluster, stock, carrying
        self._due: set[Ref] = set()
        self._parked: set[Ref] = set()
        """Those that found no place, until something changes."""
        self._timers: Timers[Ref | Key, int] = Timers()  # each with the stock's changes at the time
        self._changes_seen, self._paused_until = 0, -math.inf
        self._cursors: Counter[Ref] = Counter()  # by config
        self._searched: Counter[Ref] = Counter()  # by model: how many nodes, in vain
        self._tries: Counter[str] = Counter()  # by node
        self._avoided: Timers[str, None] = Timers()

    def wake_at(self) -> float | None:
        moments = [self._timers.first(), self._avoided.first()]
        if (self._due or self._has_carries()) and self._has_slot(self._stock.under_way()):
            moments.append(self._paused_until)
        return min((at for at in moments if at is not None), default=None)

    def next_order(self, now: float) -> Order | None:
        """Declared models come first, then what a staging carries, then learnt ones by rate."""
        stock, under_way = self._stock, self._stock.under_way()
        self._collect_due(now)
        if self._paused_until - 1 < now < self._paused_until or not self._has_slot(under_way):
            return None
        loading, rate = _loading(under_way), stock.rate
        wishes = (stock.wishes[ref] for ref in self._due if ref in stock.wishes)
        short = [x for x in wishes if stock.held[x.model.ref] + loading[x.model.ref] < x.spares]
        self._due = {each.model.ref for each in short}
        short.sort(
            key=lambda x: (
                not x.declared,
                stock.held[x.model.ref] + loading[x.model.ref],
                -rate(x.model.ref, now),
                x.model.ref,
            )
        )
        if not (short and short[0].declared) and (carry := self._next_carry(under_way, now)):
            return carry
        searched = 0
        for wish in short:
            ref, config = wish.model.ref, wish.model.config_ref
            if self._halt(wish, under_way, now):
                self._put_off(wish, now)
                continue
            nodes = self._nodes(wish, self._cursors[config])
            found, looked_at, sites = self._search(wish, nodes, under_way, now, _SITES_PER_STEP)
            self._cursors[config] += looked_at
            if isinstance(found, Order):
                del self._searched[ref]
                return found
            self._searched[ref] += looked_at
            if self._searched[ref] >= len(nodes):
                self._put_off(wish, now)
            if (searched := searched + sites + looked_at // 32) >= _SITES_PER_STEP:
                break
        self._paused_until = now + searched * _PAUSE_PER_SITE
        return None

    def why_short(self, wish: Wish, now: float) -> str:
        """Returns why the model lacks a spare. It may read every node."""
        under_way = self._stock.under_way()
        if _loading(under_way)[wish.model.ref]:
            return LOADING
        if why := self._halt(wish, under_way, now):
            return why
        found, _, _ = self._search(wish, self._nodes(wish, 0), under_way, now, math.inf)
        return IN_LINE if isinstance(found, Order) else found

    def why_held_up(self, config: Ref) -> str:
        """Returns why no preloader may start for the config's launchers, if none may."""
        return self._lack(config, 1, self._stock.under_way())

    def note_end(self, node: str, now: float, *, loaded: bool, unschedulable: bool = False) -> None:
        """Keeps away from a node where preloaders get nothing done."""
        self._tries[node] += 1
        if unschedulable or self._tries[node] > _MOST_TRIES:
            self._avoided.set(node, now + _AVOID_SECONDS, None)
        if loaded or self._tries[node] > _MOST_TRIES:
            del self._tries[node]

    def is_needed_by_requester(self, node: str, now: float) -> bool:
        """Whether a requester waits for GPUs that this node could give it."""
        cluster, known = self._cluster, self._cluster.types.nodes.get(node)
        return known is not None and any(
            each.waiting
            and now < each.since + _WAITING_SECONDS
            and each.pod.placement.gpus <= cluster.gpus.count(node)
            and each.pod.placement.selects(known)
            and not closed_because(known, each.pod.placement.tolerations)
            for each in cluster.pods.pending.values()
        )

    def is_out_of_quota(self, namespace: str, gpus: int) -> bool:
        """Whether a requester of this many GPUs would be refused. We would never see it."""
        quotas = self._cluster.quotas.get(namespace, {}).values()
        return any(
            x.hard - x.used < (gpus if x.counts_gpus else 1) for q in quotas for x in q.limits
        )

    def _collect_due(self, now: float) -> None:
        stock = self._stock
        stock.changes += len(list(self._avoided.due(now)))
        for item, changes in list(self._timers.due(now)):
            if isinstance(item, Ref):
                (self._parked if changes == stock.changes else self._due).add(item)
        if stock.changes != self._changes_seen:
            self._due, self._parked = self._due | self._parked, set()
        for ref in stock.changed:
            self._timers.cancel(ref)
        self._due |= stock.changed
        self._changes_seen, stock.changed = stock.changes, set()

    def _put_off(self, wish: Wish, now: float) -> None:
        ref, changes = wish.model.ref, self._stock.changes
        self._due.discard(ref)
        del self._searched[ref]
        # A model is worth a few searches between two of its starts.
        pause = 1.0 if wish.declared else min(max(900 / self._stock.rate(ref, now), 0.5), 300)
        if (failure := self._failure(wish)) and now < failure:
            pause, changes = failure - now, -1
        elif any(each.waiting for each in self._cluster.pods.pending.values()):
            pause, changes = max(pause, 5.0), -1
        self._timers.set(ref, now + pause, changes)

    def _has_slot(self, under_way: list[Preloader]) -> bool:
        most = min(len(self._cluster.types.nodes) // _NODES_FOR_EACH, _MOST_AT_ONCE)
        return sum(x.is_active and not x.terminating for x in under_way) < max(
            most, _FEWEST_AT_ONCE
        )

    def _has_carries(self) -> bool:
        return any(key not in self._timers for key in self._carrying.due)

    def _failure(self, wish: Wish, template_hash: str = "") -> float | None:
        """Returns when a model that failed to load may be tried again."""
        revision = self._cluster.revisions.get(wish.model.config_ref)
        digest = template_hash or (revision.hash if revision else "")
        failure = self._cluster.history.preload_failure(wish.model, digest)
        return failure.retry_at if failure else None

    def _halt(self, wish: Wish, under_way: list[Preloader], now: float) -> str:
        if wish.obstacle:
            return wish.obstacle
        config = wish.model.config_ref
        failure = self._cluster.history.preload_failure(
            wish.model, self._cluster.revisions[config].hash
        )
        if failure and (now < failure.retry_at or _loading(under_way)[wish.model.ref]):
            again = format_time(failure.retry_at)
            return f"its preload failed: {failure.message}; the next try is at {again}"
        return self._lack(config, wish.gpus, under_way)

    def _spare_gpus(self, config: Ref, under_way: list[Preloader]) -> float:
        """Returns how many GPUs are free beyond the part that is kept for requesters."""
        held = sum(each.job.gpus for each in _at_work(under_way, config))
        return self._stock.free_gpus[config] - held - self._stock.gpus[config] * _FREE_PART

    def _lack(self, config: Ref, gpus: int, under_way: list[Preloader]) -> str:
        cluster, spare = self._cluster, self._spare_gpus(config, under_way)
        # One alone may reach into that part, or a small fleet would have no preloads.
        if spare < (gpus if _at_work(under_way, config) else 0):
            return "less than a quarter of the GPUs is free"
        if (problem := cluster.problem_with(OptionalApi.QUOTAS, config.namespace)) is not None:
            return f"ResourceQuotas cannot be read: {problem or 'they are being listed'}"
        unseen = [
            x.job.gpus for x in under_way if x.namespace == config.namespace and not x.scheduled
        ]
        for quota in cluster.quotas.get(config.namespace, {}).values():
            for limit in quota.limits:
                # A requester may need a new launcher too.
                takes, kept = (
                    (gpus + sum(unseen), max(gpus, limit.hard * _FREE_PART))
                    if limit.counts_gpus
                    else (1 + len(unseen), 2)
                )
                if limit.hard - limit.used - takes < kept:
                    return f"what is left of ResourceQuota {quota.name} is kept for requesters"
        return ""

    def _nodes(self, wish: Wish, cursor: int) -> list[str]:
        cluster, config = self._cluster, wish.model.config_ref
        template_hash = cluster.revisions[config].hash
        for key, copies in cluster.inventory.best_covered(template_hash, wish.model.digest, 1):
            is_cover = cluster.gpus.hand_out(key.node) is HandOut.UNORDERED
            # A learnt model keeps to the node that it has mostly covered.
            if is_cover and not wish.declared and 2 * copies > cluster.gpus.count(key.node):
                return [key.node]
        nodes = list(cluster.occupancy.nodes_with(config, template_hash))
        start = cursor % len(nodes) if nodes else 0
        return nodes[start:] + nodes[:start]

    def _is_occupied(self, node: str, under_way: list[Preloader], now: float) -> str:
        cluster = self._cluster
        if node in self._avoided or any(
            x.key.node == node for x in cluster.history.strays.values()
        ):
            return (
                LOADING
                if cluster.preloads.on(node)
                else "a preloader there got nothing done just now"
            )
        if any(each.job.node == node for each in under_way):
            return IN_LINE
        if cluster.occupancy.has_waiting(node) or self.is_needed_by_requester(node, now):
            return "a requester is waiting"
        return ""

    def _search(
        self, wish: Wish, nodes: list[str], under_way: list[Preloader], now: float, most: float
    ) -> tuple[Order | str, int, int]:
        """Returns the best order or the commonest obstacle, and the nodes and sites it read."""
        cluster, config = self._cluster, wish.model.config_ref
        template, losing = cluster.revisions[config].template, _losing(under_way)
        assert template
        worth, best = partial(self._stock.worth, now, losing), None
        obstacles: Counter[str] = Counter()
        looked_at = 0
        for looked_at, name in enumerate(nodes, start=1):  # noqa: B007
            if not ((node := cluster.types.nodes.get(name)) and wish.allows(node)):
                continue
            found: Order | str = self._is_occupied(name, under_way, now)
            if not found:
                site = Site(cluster, Key(config.namespace, name, config.name), template, worth)
                found = site.spare(wish, self._most_loss(wish, site, now), self._tries[name])
            if isinstance(found, Order) and not (why := self._lack(config, found.gpus, under_way)):
                best = found if best is None or found.cost < best.cost else best
                obstacles[""] += 1
            else:
                obstacles[found if isinstance(found, str) else why] += 1
            if obstacles.total() >= most or (best and not any(best.cost)):
                break
        if best or not obstacles:
            none = f"no open node that it may use has a launcher of {config.name}"
            return best or none, looked_at, obstacles.total()
        commonest = IN_LINE if IN_LINE in obstacles else obstacles.most_common(1)[0][0]
        return commonest, looked_at, obstacles.total()

    def _most_loss(self, wish: Wish, site: Site, now: float) -> float | None:
        """Returns what the sleepers that it displaces may be worth, or None if none may go."""
        rate = self._stock.rate(wish.model.ref, now)
        if self._failure(wish) is not None:
            return None
        is_cover = site.free.hand_out is HandOut.UNORDERED
        if wish.declared or rate < _LEAST_RATE_TO_DISPLACE:
            return math.inf if wish.declared else 0.0 if is_cover else None
        revision = self._cluster.revisions[wish.model.config_ref]
        copies = self._cluster.inventory.copies(revision.hash, wish.model.digest)
        return rate / _ADVANTAGE / (1 if is_cover else copies + 1)

    def _next_carry(self, under_way: list[Preloader], now: float) -> Order | None:
        due: Iterator[Key] = (key for key in self._carrying.due if key not in self._timers)
        for key in list(islice(due, _SITES_PER_STEP // 4)):
            config, retry_at = key.config_ref, now + 1.0
            if not (
                self._is_occupied(key.node, under_way, now) or self._lack(config, 1, under_way)
            ):
                most = int(self._spare_gpus(config, under_way))
                order = self._carrying.order(key, most, self._tries[key.node], now)
                if not isinstance(order, Order):
                    del self._carrying.due[key]
                    self._carrying.to_revisit.add(key.node)
                    continue
                retry_at = max(self._failure(order.wish, order.template.hash) or now, now)
                if retry_at == now and not self._lack(config, order.gpus, under_way):
                    return order
            self._timers.set(key, max(retry_at, now + 1.0), 0)
        return None


def _at_work(under_way: list[Preloader], config: Ref) -> list[Preloader]:
    return [
        x for x in under_way if x.is_active and not x.terminating and x.key.config_ref == config
    ]


def _loading(under_way: list[Preloader]) -> Counter[Ref]:
    """On a node that has died, a Pod stays terminating for good."""
    jobs = ((each.namespace, each.job) for each in under_way if not each.terminating)
    return Counter(
        Ref(space, job.wanted_for) for space, job in jobs if not (job.staged or job.cleanup)
    )


def _losing(under_way: list[Preloader]) -> Counter[Ref]:
    return Counter(
        Ref(pod.namespace, model)
        for pod in under_way
        for model in {victim.model for load in pod.job.loads for victim in load.victims}
    )
