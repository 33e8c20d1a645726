"""Decides which load goes next. Namespaces take turns, and failures are retried with backoff."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from controller.allocation.preloading.desired import DesiredSpares, SpareId
from controller.allocation.preloading.loads import Blocked, Load, Until
from controller.allocation.preloading.pool import PoolId, Pools
from controller.allocation.preloading.reserve import IN_LINE
from controller.allocation.preloading.search import LoadSearch, SearchResult
from controller.allocation.preloading.spares import SpareIndex
from controller.model.names import Key, Ref
from controller.model.preloaders import Preloader
from controller.state.cluster import Cluster
from controller.state.counting import index
from controller.state.halts import Halt, Stage
from controller.state.timers import Timers, earliest

_FEWEST_AT_ONCE, _MOST_AT_ONCE, _NODES_FOR_EACH = 4, 32, 16
_NODES_PER_STEP = 64
# A search that finds nothing is followed by a pause, to bound the CPU that searches take.
_PAUSE_PER_NODE = 0.002
_RETRY_SECONDS = {Until.SOON: 1.0, Until.ROOM: 5.0, Until.FIXED: 5.0, Until.NEVER: 5.0}
_RETRY_SECONDS_PER_NODE = 0.01
# A model of `auto` that ran into a limit seldom finds room soon after.
_RETRY_SECONDS_OF_AUTO = 30.0


class _Waiting(NamedTuple):
    """A load that has its node, and waits for the pool there to grow."""

    load: Load
    until: float


class LoadQueue:
    def __init__(self, cluster: Cluster, spares: SpareIndex, pools: Pools) -> None:
        self.search = LoadSearch(cluster, spares, pools)
        self.reserve = self.search.reserve
        self.canaries: dict[Key, DesiredSpares] = {}
        """The nodes that should try a staged template, each with the model to load."""
        self.touched: set[str] = set()
        """The nodes whose pool must grow or shrink for a load, until the allocator takes them."""
        self.verdicts = 0
        """Counts the times that a model was found to be blocked."""
        self._cluster, self._index, self._pools = cluster, spares, pools
        # A model that lacks a spare is in `_due`, or else in `blocked` until it is tried again.
        self._due: dict[str, set[SpareId]] = {}  # by namespace
        self.blocked: dict[SpareId, Blocked] = {}
        self._retries: Timers[SpareId | Key, int] = Timers()  # each with `index.changes` by then
        self._unchanged: set[SpareId] = set()  # those whose retry found that nothing had changed
        self._waiting: dict[PoolId, _Waiting] = {}
        self._turns: dict[str, float] = {}  # by namespace: when it last got a load
        self._cursors: dict[Ref, int] = {}  # by config: where its next search begins
        self._searched: Counter[SpareId] = Counter()  # how many nodes were read in vain
        self._changes_seen, self._looked_at, self._paused_until = 0, -1, -math.inf

    @property
    def is_idle(self) -> bool:
        """Whether no spare is desired, and no change or waiting load is left to handle."""
        return not (self._index.desired or self._index.changed or self._waiting)

    @property
    def is_waiting(self) -> bool:
        """Whether a load waits for its launchers."""
        return bool(self._waiting)

    def wake_at(self) -> float | None:
        moments = [self._retries.first(), self.search.yielded.first()]
        moments += (each.until for each in self._waiting.values())
        if self._looked_at != self._index.changes:
            moments.append(self._paused_until)
        return earliest(moments)

    def next_load(self, now: float) -> Load | None:
        """Returns a load to start now. A load whose launchers are not Ready waits in the queue."""
        self._collect_due(now)
        if self._looked_at == self._index.changes or now < self._paused_until <= now + 1:
            return None
        running, self._looked_at = self.reserve.running(), self._index.changes
        if load := self._resume(running, now):
            return self._start(load, now)
        nodes_read = 0.0
        for turn in self._in_turn(running, now):
            search = self._take_turn(turn, running, now)
            if isinstance(search.found, Load):
                return self._start(search.found, now)
            if (nodes_read := nodes_read + max(search.nodes_read, 0.1)) >= _NODES_PER_STEP:
                self._looked_at = -1
                break
        self._paused_until = now + nodes_read * _PAUSE_PER_NODE
        return None

    def why_short(
        self, desired: DesiredSpares, now: float, most_nodes: float = math.inf
    ) -> Blocked:
        """Returns why the model lacks a spare. It may read every node."""
        running, total = self.reserve.running(), self._index.total(desired.id)
        if pod := next((x for x in running if _loads(x, desired)), None):
            delay = pod.unschedulable or ("" if pod.running else pod.waiting)
            text = f"preloader {pod.name} is loading it on {pod.job.node}"
            if delay:
                text = f"preloader {pod.name} cannot start on {pod.job.node}: {delay}"
            return Blocked(text, Until.SOON)
        if total.loaded >= desired.wanted:
            return Blocked("a preloader holds its GPU for now", Until.SOON)
        if total.loading and not self.search.failure(desired):
            return Blocked("its load is ending", Until.SOON)
        if blocked := self.search.why_halted(desired, running, now):
            return blocked
        waiting = (x.load for x in self._waiting.values() if x.load.desired.id == desired.id)
        found: Load | Blocked | None = next(waiting, None) or self.blocked.get(desired.id)
        found = found or self.search.best(desired, 0, running, now, most_nodes).found
        if isinstance(found, Blocked) and found.limit and (failure := self.search.failure(desired)):
            text = f"; no sleeper is trimmed for it, as its last load failed: {failure.message}"
            return found._replace(reason=found.reason + text)
        if isinstance(found, Blocked):
            return found
        if not found.launchers:
            return Blocked(f"it waits for empty launchers on {found.key.node}", Until.SOON)
        if not self._has_slot(desired.model.namespace, running):
            return IN_LINE
        text = "its preloader is yet to be created; if that lasts, no controller is serving it"
        return Blocked(text, Until.SOON)

    def _collect_due(self, now: float) -> None:
        """Collects the models to search for: those that changed, and those whose retry is due."""
        spares, due = self._index, set[SpareId]()
        spares.changes += len(list(self.search.yielded.due(now)))
        for item, changes in list(self._retries.due(now)):
            self._looked_at = -1
            if isinstance(item, SpareId):
                (self._unchanged if changes == spares.changes else due).add(item)
        if any(now >= each.until for each in self._waiting.values()):
            self._looked_at = -1
        if spares.changes != self._changes_seen:
            due, self._unchanged = due | self._unchanged, set()
            self._cursors = {x: at for x, at in self._cursors.items() if x in spares.nodes}
        for each in spares.changed:
            self._retries.cancel(each)
            self.blocked.pop(each, None)
            self._searched.pop(each, None)
        for each in due | spares.changed:
            is_short = each in spares.desired and spares.is_short(spares.desired[each])
            index(self._due, each.model.namespace, each, is_short)
        self._changes_seen, spares.changed = spares.changes, set()

    def _in_turn(self, running: list[Preloader], now: float) -> Iterator[DesiredSpares | Key]:
        """Yields the models and canaries to try, namespace by namespace.

        Within a namespace, declared spares come first, then canaries, then the rest by value.
        """
        spares, profiles = self._index, self._cluster.profiles
        awaited = {each.load.desired.id for each in self._waiting.values()}

        def order(desired: DesiredSpares) -> tuple[object, ...]:
            total, value = spares.total(desired.id), profiles.value(desired.model, now)
            return not desired.declared, total.loaded + total.loading, -value, desired.id

        loads = self._loads_by_namespace(running)
        waiting = {*self._due, *(key.namespace for key in self.canaries)}
        self._turns = {x: at for x, at in self._turns.items() if x in waiting or x in loads}
        for namespace in sorted(waiting, key=lambda x: (loads[x], self._turns.get(x, 0.0), x)):
            if self._has_slot(namespace, running):
                due = (spares.desired[each] for each in self._due.get(namespace, ()))
                line = sorted((each for each in due if each.id not in awaited), key=order)
                canaries = (x for x in sorted(self.canaries) if x.namespace == namespace)
                yield from (each for each in line if each.declared)
                yield from (key for key in canaries if key not in self._retries)
                yield from (each for each in line if not each.declared)

    def _take_turn(
        self, turn: DesiredSpares | Key, running: list[Preloader], now: float
    ) -> SearchResult:
        """Searches for one model's load. An error halts only this model, until its retry is due."""
        desired = self.canaries[turn] if isinstance(turn, Key) else turn
        halts, halt = self._cluster.halts, Halt.of_model(Stage.PRELOAD, desired.model)
        if not halts.is_paused(halt):
            with halts.containing(halt, now):
                if isinstance(turn, Key):
                    return self._try_canary(turn, running, now)
                return self._try(turn, running, now)
        return SearchResult(Blocked(halt.text, Until.FIXED), 0)

    def _try(self, desired: DesiredSpares, running: list[Preloader], now: float) -> SearchResult:
        spares, config = desired.id, desired.model.config_ref
        nodes = len(self._index.nodes.get(config, ()))
        if blocked := self.search.why_halted(desired, running, now):
            search = SearchResult(blocked, 0)
        else:
            cursor = self._cursors.get(config, 0)
            search = self.search.best(desired, cursor, running, now, _NODES_PER_STEP)
            self._cursors[config] = cursor + search.nodes_read
            self._searched[spares] += search.nodes_read
        if isinstance(search.found, Load):
            self._searched.pop(spares, None)
            self.blocked.pop(spares, None)
        elif blocked or self._searched[spares] >= nodes:
            index(self._due, config.namespace, spares, False)
            self._searched.pop(spares, None)
            self.blocked[spares] = search.found
            self.verdicts += 1
            self._retry(desired, search.found, nodes if search.nodes_read else 0, now)
        return search

    def _retry(self, desired: DesiredSpares, why: Blocked, nodes_read: int, now: float) -> None:
        """Sets a blocked model's retry: when its backoff ends, or after a pause and a change."""
        pause = _RETRY_SECONDS[why.until] + nodes_read * _RETRY_SECONDS_PER_NODE
        if why.limit and not desired.declared:
            pause = max(pause, _RETRY_SECONDS_OF_AUTO)
        if ends := [at for at in self.search.backoff_ends(desired) if at > now]:
            # A search may also succeed on another node before that.
            self._retries.set(desired.id, now + pause if nodes_read else min(ends), -1)
        else:
            self._retries.set(desired.id, now + pause, self._index.changes)

    def _try_canary(self, key: Key, running: list[Preloader], now: float) -> SearchResult:
        desired, states = self.canaries[key], self._index.states
        started = [x.job.node for x in running if x.job.template_hash == desired.template_hash]
        started += (x.key.node for x in self._waiting if x.staged and x.key.config == key.config)
        found: Load | Blocked = IN_LINE
        if all(states[node].node.hardware != states[key.node].node.hardware for node in started):
            found = self.search.load_on(desired, key.node, running, now, is_canary=True)
        if isinstance(found, Blocked):
            self._retries.set(key, now + _RETRY_SECONDS[found.until], -1)
        return SearchResult(found, 1)

    def _start(self, load: Load, now: float) -> Load | None:
        """Returns the load if its launchers are Ready. Otherwise adds it to the waiting loads."""
        self._turns[load.key.namespace], self._looked_at = now, -1
        if load.launchers:
            return load
        until = now + self._cluster.options.stuck_starting_threshold
        self._set_waiting(load.pool, _Waiting(load, until))
        return None

    def _resume(self, running: list[Preloader], now: float) -> Load | None:
        """Returns a waiting load whose launchers are Ready, and drops those that cannot go on."""
        for pool, (load, until) in list(self._waiting.items()):
            desired = self._index.desired.get(load.desired.id)
            found = self._place_again(load, desired, running, now) if desired else None
            if isinstance(found, Load) and found.launchers:
                self._set_waiting(pool, None)
                return found
            is_passing = isinstance(found, Blocked) and found.until is Until.SOON
            if now < until and (is_passing or isinstance(found, Load)):
                self._set_waiting(pool, _Waiting(found if isinstance(found, Load) else load, until))
                continue
            if isinstance(found, Load):
                why = "its empty launchers did not become Ready; `explain` of the node says why"
                self._cluster.history.place_failed(pool.key, why, now)
            elif desired and found:  # A pause keeps the pool from growing and shrinking in a loop.
                index(self._due, pool.key.namespace, desired.id, False)
                self._retries.set(desired.id, now + _RETRY_SECONDS_OF_AUTO, -1)
            self._set_waiting(pool, None)
        return None

    def _place_again(
        self, load: Load, desired: DesiredSpares, running: list[Preloader], now: float
    ) -> Load | Blocked | None:
        """Places a waiting load on its node again. Returns None if it is not needed, or fails."""
        key, is_canary = load.key, load.is_canary
        is_needed = key in self.canaries if is_canary else self._index.is_short(desired)
        if is_needed and key.node in self._index.nodes.get(key.config_ref, ()):
            with self._cluster.halts.containing(Halt.of_model(Stage.PRELOAD, desired.model), now):
                return self.search.load_on(desired, key.node, running, now, is_canary=is_canary)
        return None

    def _set_waiting(self, pool: PoolId, waiting: _Waiting | None) -> None:
        before = self._pools.reserved.pop(pool, 0)
        self._waiting.pop(pool, None)
        if waiting:
            self._waiting[pool] = waiting
            self._pools.reserved[pool] = waiting.load.empty_launchers
        if before != self._pools.reserved.get(pool, 0):
            self.touched.add(pool.key.node)

    def _loads_by_namespace(self, running: list[Preloader]) -> Counter[str]:
        waiting = (pool.key.namespace for pool in self._waiting)
        return Counter(chain(waiting, (pod.namespace for pod in running)))

    def _has_slot(self, namespace: str, running: list[Preloader]) -> bool:
        """Whether the namespace may start another load.

        Its first load is always allowed, so that hung loads do not block other namespaces.
        """
        loads = self._loads_by_namespace(running)
        most = min(len(self._cluster.types.nodes) // _NODES_FOR_EACH, _MOST_AT_ONCE)
        return not loads[namespace] or loads.total() < max(most, _FEWEST_AT_ONCE)


def _loads(pod: Preloader, desired: DesiredSpares) -> bool:
    job = pod.job
    return (job.template_hash, job.model.digest) == (desired.template_hash, desired.model.digest)
