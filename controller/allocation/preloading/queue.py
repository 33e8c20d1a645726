"""Decides which load goes next: namespaces take turns, and a failure is retried ever later."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from cache.backoff import doubling
from controller.allocation.preloading.desired import DesiredSpares, SpareId
from controller.allocation.preloading.placement import Blocked, Candidate, Load, Until, place
from controller.allocation.preloading.pool import PoolId, Pools
from controller.allocation.preloading.reserve import IN_LINE, Reserve
from controller.allocation.preloading.spares import SpareIndex, instances_of
from controller.model.duration import format_time
from controller.model.names import Key, Ref
from controller.model.preloaders import Preloader
from controller.state.cluster import Cluster
from controller.state.counting import index
from controller.state.halts import Halt, Stage
from controller.state.history import (
    FIRST_PRELOAD_DELAY,
    LONGEST_PRELOAD_DELAY,
    PreloadFailure,
    config_of,
)
from controller.state.timers import Timers

_FEWEST_AT_ONCE, _MOST_AT_ONCE, _NODES_FOR_EACH = 4, 32, 16
# A search takes the best of this many nodes that could take the load.
_NODES_COMPARED = 16
_NODES_PER_STEP = 64
# Searches that find nothing may take only a small part of the time.
_PAUSE_PER_NODE = 0.002
_RETRY_SECONDS = {Until.SOON: 1.0, Until.ROOM: 5.0, Until.FIXED: 5.0, Until.NEVER: 5.0}
_RETRY_SECONDS_PER_NODE = 0.01
# A model of `auto` that has met a limit seldom finds room soon after.
_RETRY_SECONDS_OF_AUTO = 30.0
# The scheduler retries a pending Pod within 10 s of another's leaving.
_SCHEDULER_SECONDS = 20.0


class _Waiting(NamedTuple):
    """A load that has its node, and waits for the pool there to grow."""

    load: Load
    until: float


class _Search(NamedTuple):
    found: Load | Blocked
    nodes_read: int


class LoadQueue:
    def __init__(self, cluster: Cluster, spares: SpareIndex, pools: Pools) -> None:
        self.reserve = Reserve(cluster, spares)
        self.canaries: dict[Key, DesiredSpares] = {}
        """The nodes that should try a staged template, each with the model to load."""
        self.touched: set[str] = set()
        """The nodes whose pool must grow or shrink for a load, until the allocator takes them."""
        self.verdicts = 0
        """Rises each time that a model is found to be blocked."""
        self._cluster, self._index, self._pools = cluster, spares, pools
        # A model that lacks a spare is in `_due`, or else in `blocked` until it is tried again.
        self._due: dict[str, set[SpareId]] = {}  # by namespace
        self.blocked: dict[SpareId, Blocked] = {}
        self._retries: Timers[SpareId | Key, int] = Timers()  # each with `index.changes` by then
        self._unchanged: set[SpareId] = set()  # those whose retry found that nothing had changed
        self._waiting: dict[PoolId, _Waiting] = {}
        self._yielded: Timers[str, None] = Timers()  # the nodes that a requester is to get
        self._turns: dict[str, float] = {}  # by namespace: when it last got a load
        self._cursors: dict[Ref, int] = {}  # by config: where its next search begins
        self._searched: Counter[SpareId] = Counter()  # how many nodes were read in vain
        self._changes_seen, self._looked_at, self._paused_until = 0, -1, -math.inf

    @property
    def is_idle(self) -> bool:
        """Whether no spare is desired, and nothing is left of any that was."""
        return not (self._index.desired or self._index.changed or self._waiting)

    @property
    def is_waiting(self) -> bool:
        """Whether a load waits for its launchers."""
        return bool(self._waiting)

    def wake_at(self) -> float | None:
        moments = [self._retries.first(), self._yielded.first()]
        moments += (each.until for each in self._waiting.values())
        if self._looked_at != self._index.changes:
            moments.append(self._paused_until)
        return min((at for at in moments if at is not None), default=None)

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
        if total.held >= desired.wanted:
            return Blocked("a preloader holds its GPU for now", Until.SOON)
        if total.loading and not self._failure(desired):
            return Blocked("its load is ending", Until.SOON)
        if blocked := self._halt(desired, running, now):
            return blocked
        found: Load | Blocked | None = self.blocked.get(desired.id)
        found = found or self._search(desired, 0, running, now, most_nodes).found
        if isinstance(found, Blocked) and found.limit and (failure := self._failure(desired)):
            text = f"; it may make no room, as its last load failed: {failure.message}"
            return found._replace(reason=found.reason + text)
        if isinstance(found, Blocked):
            return found
        if not found.launchers:
            return Blocked(f"it waits for empty launchers on {found.key.node}", Until.SOON)
        if not self._has_slot(desired.model.namespace, running):
            return IN_LINE
        text = "its preloader is yet to be created; if that lasts, no controller is serving it"
        return Blocked(text, Until.SOON)

    def place_on(
        self, desired: DesiredSpares, node: str, now: float, *, is_canary: bool = False
    ) -> Load | Blocked:
        """Returns the best load on one node, whatever other nodes could offer."""
        history, state, key = self._cluster.history, self._index.states[node], desired.key(node)
        if not desired.allows(state.node):
            return Blocked("the model's requesters could not run there", Until.NEVER)
        if halt := next((x for x in self._cluster.halts.of(key) if x.bars_deletes), None):
            return Blocked(halt.text, Until.FIXED)  # Nothing could be trimmed to make room.
        fault = state.faults.get(key.namespace)
        if fault and (fault.is_avoided or instances_of(state, desired.id)):
            # On trial, a load may test the node, but not by making a second copy of a sleeper.
            return Blocked(f"on {node}, {fault.text}")
        if (failure := history.place_failures.get(key)) and now < failure.retry_at:
            return _in_backoff(f"a preload failed on {node}", failure)
        if node in self._yielded or self._cluster.occupancy.has_waiting(node, key.namespace):
            return Blocked("a requester is waiting there", Until.SOON)
        if desired.staged and not is_canary and not self.is_proven(desired, state.node.hardware):
            return Blocked("a canary must load a model first", Until.SOON)
        suspects = history.suspect_gpus.get(key, {})
        candidate = Candidate(
            state,
            self._pools.demand(key, staged=desired.staged),
            partial(self._index.ranking_of, node, now),
            [gpu for gpu, until in suspects.items() if now < until],
            may_trim=(desired.declared or desired.staged) and not self._failure(desired),
            is_canary=is_canary,
        )
        return place(desired, candidate, now)

    def is_proven(self, desired: DesiredSpares, hardware: str) -> bool:
        """Whether the staged template has loaded a model on this kind of hardware."""
        template, proven = self._cluster.history.canaries.get(desired.model.config_ref, ("", ()))
        return template == desired.template_hash and hardware in proven

    def yield_node(self, node: str, now: float) -> None:
        """Keeps loads off a node until the scheduler has had time to put a requester there."""
        self._yielded.set(node, now + _SCHEDULER_SECONDS, None)

    def _collect_due(self, now: float) -> None:
        """Finds the models that are worth a search: those that changed, and due retries."""
        spares, due = self._index, set[SpareId]()
        spares.changes += len(list(self._yielded.due(now)))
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
        """Returns what may be loaded, namespace by namespace.

        Within one, declared spares come first, then canaries, then the most valuable of the rest.
        """
        spares, profiles = self._index, self._cluster.profiles
        awaited = {each.load.desired.id for each in self._waiting.values()}

        def order(desired: DesiredSpares) -> tuple[object, ...]:
            total, value = spares.total(desired.id), profiles.value(desired.model, now)
            return not desired.declared, total.held + total.loading, -value, desired.id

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
    ) -> _Search:
        """Looks for a load. An error costs only this model its turns, until its retry is due."""
        desired = self.canaries[turn] if isinstance(turn, Key) else turn
        halts, halt = self._cluster.halts, Halt.of_model(Stage.PRELOAD, desired.model)
        if not halts.is_paused(halt):
            with halts.containing(halt, now):
                if isinstance(turn, Key):
                    return self._try_canary(turn, running, now)
                return self._try(turn, running, now)
        return _Search(Blocked(halt.text, Until.FIXED), 0)

    def _try(self, desired: DesiredSpares, running: list[Preloader], now: float) -> _Search:
        spares, config = desired.id, desired.model.config_ref
        nodes = len(self._index.nodes.get(config, ()))
        if blocked := self._halt(desired, running, now):
            search = _Search(blocked, 0)
        else:
            cursor = self._cursors.get(config, 0)
            search = self._search(desired, cursor, running, now, _NODES_PER_STEP)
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
        """Has a blocked model tried again: when a backoff ends, or after a pause and a change."""
        pause = _RETRY_SECONDS[why.until] + nodes_read * _RETRY_SECONDS_PER_NODE
        if why.limit and not desired.declared:
            pause = max(pause, _RETRY_SECONDS_OF_AUTO)
        if ends := [at for at in self._backoff_ends(desired) if at > now]:
            # A search may also succeed on another node before that.
            self._retries.set(desired.id, now + pause if nodes_read else min(ends), -1)
        else:
            self._retries.set(desired.id, now + pause, self._index.changes)

    def _try_canary(self, key: Key, running: list[Preloader], now: float) -> _Search:
        desired, states = self.canaries[key], self._index.states
        started = [x.job.node for x in running if x.job.template_hash == desired.template_hash]
        started += (x.key.node for x in self._waiting if x.staged and x.key.config == key.config)
        found: Load | Blocked | None = self._halt(desired, running, now)
        if any(states[node].node.hardware == states[key.node].node.hardware for node in started):
            found = IN_LINE
        found = found or self._allowed(
            self.place_on(desired, key.node, now, is_canary=True), running
        )
        if isinstance(found, Blocked):
            self._retries.set(key, now + _RETRY_SECONDS[found.until], -1)
        return _Search(found, 1)

    def _search(
        self, desired: DesiredSpares, cursor: int, running: list[Preloader], now: float, most: float
    ) -> _Search:
        """Returns the best load among some of the config's nodes, or what blocks most of them."""
        nodes = self._index.nodes.get(desired.model.config_ref, {})
        start = cursor % len(nodes) if nodes else 0
        begun = sorted(islice(self._index.begun.get(desired.id, ()), _NODES_COMPARED))
        in_order = chain(begun, islice(nodes, start, None), islice(nodes, start))
        loads: list[Load] = []
        obstacles: Counter[Blocked] = Counter()
        read: set[str] = set()
        for node in (each for each in in_order if each in nodes and each not in read):
            read.add(node)
            found: Load | Blocked = IN_LINE
            if PoolId(desired.key(node), desired.staged) not in self._waiting:
                found = self.place_on(desired, node, now)
            if isinstance(found, Load):
                found = self.reserve.lacks_gpus(found.key.config_ref, found.gpus, running) or found
            if isinstance(found, Load):
                loads.append(found)
            else:
                obstacles[found] += 1
            if len(loads) >= _NODES_COMPARED or len(read) >= most:
                break
        if loads:
            return _Search(self._allowed(min(loads, key=lambda x: x.cost), running), len(read))
        if not obstacles:
            none = f"no policy puts launchers of {desired.model.config} on an open node"
            return _Search(Blocked(none, Until.NEVER), 0)
        return _Search(
            min(obstacles, key=lambda x: (x.until.value, -obstacles[x], x.reason)), len(read)
        )

    def _allowed(self, found: Load | Blocked, running: list[Preloader]) -> Load | Blocked:
        if isinstance(found, Blocked):
            return found
        lacks_gpus = self.reserve.lacks_gpus(found.key.config_ref, found.gpus, running)
        return lacks_gpus or self.reserve.lacks_quota(found, running) or found

    def _start(self, load: Load, now: float) -> Load | None:
        """Returns the load, or keeps it until its launchers are Ready."""
        self._turns[load.key.namespace], self._looked_at = now, -1
        if load.launchers:
            return load
        until = now + self._cluster.options.stuck_starting_threshold
        self._set_waiting(load.pool, _Waiting(load, until))
        return None

    def _resume(self, running: list[Preloader], now: float) -> Load | None:
        """Returns a waiting load whose launchers are Ready, and drops those that cannot go on."""
        for pool, (load, until) in list(self._waiting.items()):
            desired, node = self._index.desired.get(load.desired.id), pool.key.node
            found: Load | Blocked | None = None
            if desired and node in self._index.nodes.get(pool.key.config_ref, ()):
                is_needed = (
                    pool.key in self.canaries if load.is_canary else self._index.is_short(desired)
                )
                if is_needed:
                    halt = Halt.of_model(Stage.PRELOAD, desired.model)
                    with self._cluster.halts.containing(halt, now):
                        found = self._halt(desired, running, now) or self._allowed(
                            self.place_on(desired, node, now, is_canary=load.is_canary), running
                        )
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
            self._set_waiting(pool, None)
        return None

    def _set_waiting(self, pool: PoolId, waiting: _Waiting | None) -> None:
        before = self._pools.reserved.pop(pool, 0)
        self._waiting.pop(pool, None)
        if waiting:
            self._waiting[pool] = waiting
            self._pools.reserved[pool] = waiting.load.empty_launchers
        if before != self._pools.reserved.get(pool, 0):
            self.touched.add(pool.key.node)

    def _halt(self, desired: DesiredSpares, running: list[Preloader], now: float) -> Blocked | None:
        """Returns what keeps the model from being loaded on any node."""
        config = desired.model.config_ref
        if self._cluster.halts.is_paused(halt := Halt.of_model(Stage.PRELOAD, desired.model)):
            return Blocked(halt.text, Until.FIXED)
        if why := desired.obstacle or desired.too_large:
            return Blocked(why, Until.FIXED)
        failure = self._failure(desired)
        # After a failure, one load at a time shows whether the model is mended.
        if failure and (now < failure.retry_at or self._index.total(desired.id).loading):
            return _in_backoff("its preload failed", failure, Until.FIXED)
        if now < (until := self._after_deaths(desired)):
            text = f"its sleepers keep dying; the next load is at {format_time(until)}"
            return Blocked(text, Until.FIXED)
        if (refusal := self._cluster.history.place_failures.get(config)) and now < refusal.retry_at:
            return _in_backoff("a preloader cannot be created", refusal)
        return self.reserve.lacks_gpus(config, desired.profile.gpus, running)

    def _failure(self, desired: DesiredSpares) -> PreloadFailure | None:
        return self._cluster.history.preload_failure(desired.model, desired.template_hash)

    def _after_deaths(self, desired: DesiredSpares) -> float:
        """Returns when the model may be loaded again. One death alone delays nothing."""
        if (usage := self._cluster.history.usage.get(desired.model.ref)) is None:
            return 0.0
        return usage.died_at + doubling(
            usage.deaths - 1, FIRST_PRELOAD_DELAY, LONGEST_PRELOAD_DELAY
        )

    def _backoff_ends(self, desired: DesiredSpares) -> Iterator[float]:
        yield self._after_deaths(desired)
        if failure := self._failure(desired):
            yield failure.retry_at
        for scope, each in self._cluster.history.place_failures.items():
            if config_of(scope) == desired.model.config_ref:
                yield each.retry_at

    def _loads_by_namespace(self, running: list[Preloader]) -> Counter[str]:
        waiting = (pool.key.namespace for pool in self._waiting)
        return Counter(chain(waiting, (pod.namespace for pod in running)))

    def _has_slot(self, namespace: str, running: list[Preloader]) -> bool:
        """A namespace with no load always has a slot, so loads that hang hold up only their own."""
        loads = self._loads_by_namespace(running)
        most = min(len(self._cluster.types.nodes) // _NODES_FOR_EACH, _MOST_AT_ONCE)
        return not loads[namespace] or loads.total() < max(most, _FEWEST_AT_ONCE)


def _loads(pod: Preloader, desired: DesiredSpares) -> bool:
    job = pod.job
    return (job.template_hash, job.model.digest) == (desired.template_hash, desired.model.digest)


def _in_backoff(what: str, failure: PreloadFailure, until: Until = Until.ROOM) -> Blocked:
    again = format_time(failure.retry_at)
    return Blocked(f"{what}: {failure.message}; the next try is at {again}", until)
