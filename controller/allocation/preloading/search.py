"""Searches the nodes for a model's next load, and respects the backoff after each failure."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from cache.backoff import doubling
from controller.allocation.preloading.desired import DesiredSpares
from controller.allocation.preloading.loads import Blocked, Candidate, Load, Until
from controller.allocation.preloading.placement import place
from controller.allocation.preloading.pool import PoolId, Pools
from controller.allocation.preloading.reserve import Reserve
from controller.allocation.preloading.spares import SpareIndex, instances_of
from controller.model.duration import format_time
from controller.model.preloaders import Preloader
from controller.state.cluster import Cluster
from controller.state.halts import Halt, Stage
from controller.state.history import (
    FIRST_PRELOAD_DELAY,
    LONGEST_PRELOAD_DELAY,
    PreloadFailure,
    config_of,
)
from controller.state.timers import Timers

# A search takes the best of this many nodes that could take the load.
_NODES_COMPARED = 16
# The scheduler retries a pending Pod within 10 s of another's leaving.
_SCHEDULER_SECONDS = 20.0


class SearchResult(NamedTuple):
    found: Load | Blocked
    nodes_read: int


class LoadSearch:
    def __init__(
        self, cluster: Cluster, spares: SpareIndex, pools: Pools, *, is_forecast: bool = False
    ) -> None:
        """A forecast does not wait for requesters or canaries, and ignores unclear quotas."""
        self.reserve = Reserve(cluster, spares)
        self.yielded: Timers[str, None] = Timers()
        """The nodes that are kept for a waiting requester, and until when they take no load."""
        self._cluster, self._index, self._pools = cluster, spares, pools
        self._is_forecast = is_forecast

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
            # A load may test a node that is on trial, but must not duplicate a sleeper there.
            return Blocked(f"on {node}, {fault.text}")
        if (failure := history.place_failures.get(key)) and now < failure.retry_at:
            return _in_backoff(f"a preload failed on {node}", failure)
        has_waiting = self._cluster.occupancy.has_waiting(node, key.namespace)
        if (has_waiting or node in self.yielded) and not self._is_forecast:
            return Blocked("a requester is waiting there", Until.SOON)
        is_unproven = desired.staged and not self.is_proven(desired, state.node.hardware)
        if is_unproven and not (is_canary or self._is_forecast):
            return Blocked("a canary must load a model first", Until.SOON)
        suspects = history.suspect_gpus.get(key, {})
        candidate = Candidate(
            state,
            self._pools.demand(key, staged=desired.staged),
            partial(self._index.ranking_of, node, now),
            [gpu for gpu, until in suspects.items() if now < until],
            may_trim=(desired.declared or desired.staged) and not self.failure(desired),
            is_canary=is_canary,
        )
        return place(desired, candidate, now)

    def load_on(
        self,
        desired: DesiredSpares,
        node: str,
        running: list[Preloader],
        now: float,
        *,
        is_canary: bool,
    ) -> Load | Blocked:
        """Returns the best load on one node, if the model's backoff and the reserve allow it."""
        if blocked := self.why_halted(desired, running, now):
            return blocked
        return self._allowed(self.place_on(desired, node, now, is_canary=is_canary), running)

    def is_proven(self, desired: DesiredSpares, hardware: str) -> bool:
        """Whether the staged template has loaded a model on this kind of hardware."""
        template, proven = self._cluster.history.canaries.get(desired.model.config_ref, ("", ()))
        return template == desired.template_hash and hardware in proven

    def yield_node(self, node: str, now: float) -> None:
        """Keeps loads off a node until the scheduler has had time to put a requester there."""
        self.yielded.set(node, now + _SCHEDULER_SECONDS, None)

    def best(
        self, desired: DesiredSpares, cursor: int, running: list[Preloader], now: float, most: float
    ) -> SearchResult:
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
            found: Load | Blocked = Blocked("another load waits for launchers there", Until.SOON)
            if PoolId(desired.key(node), desired.staged) not in self._pools.reserved:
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
            return SearchResult(self._allowed(min(loads, key=lambda x: x.cost), running), len(read))
        if not obstacles:
            none = f"no policy puts launchers of {desired.model.config} on an open node"
            return SearchResult(Blocked(none, Until.NEVER), 0)
        return SearchResult(
            min(obstacles, key=lambda x: (x.until.value, -obstacles[x], x.reason)), len(read)
        )

    def _allowed(self, found: Load | Blocked, running: list[Preloader]) -> Load | Blocked:
        """Returns the load, or `Blocked` if it would take GPUs or quota kept for requesters."""
        if isinstance(found, Blocked):
            return found
        if self._is_forecast and self._has_unclear_quota(found.key.namespace):
            return found
        lacks_gpus = self.reserve.lacks_gpus(found.key.config_ref, found.gpus, running)
        return lacks_gpus or self.reserve.lacks_quota(found, running) or found

    def _has_unclear_quota(self, namespace: str) -> bool:
        """Whether a forecast cannot tell what the namespace's quotas will allow.

        Its user may not read them, or they count preloaders that will have ended.
        """
        pods = self._cluster.preloads.pods.values()
        is_loading = any(each.is_active and each.namespace == namespace for each in pods)
        return is_loading or bool(self._cluster.why_quotas_are_unknown(namespace))

    def why_halted(
        self, desired: DesiredSpares, running: list[Preloader], now: float
    ) -> Blocked | None:
        """Returns what keeps the model from being loaded on any node."""
        config = desired.model.config_ref
        if self._cluster.halts.is_paused(halt := Halt.of_model(Stage.PRELOAD, desired.model)):
            return Blocked(halt.text, Until.FIXED)
        if why := desired.obstacle or desired.too_large:
            return Blocked(why, Until.FIXED)
        failure = self.failure(desired)
        # After a failure, only one load at a time tests whether the model works again.
        if failure and (now < failure.retry_at or self._index.total(desired.id).loading):
            return _in_backoff("its preload failed", failure, Until.FIXED)
        if now < (until := self._after_deaths(desired)):
            text = f"its sleepers keep dying; the next load is at {format_time(until)}"
            return Blocked(text, Until.FIXED)
        if (refusal := self._cluster.history.place_failures.get(config)) and now < refusal.retry_at:
            return _in_backoff("a preloader cannot be created", refusal)
        return self.reserve.lacks_gpus(config, desired.profile.gpus, running)

    def failure(self, desired: DesiredSpares) -> PreloadFailure | None:
        return self._cluster.history.preload_failure(desired.model, desired.template_hash)

    def _after_deaths(self, desired: DesiredSpares) -> float:
        """Returns when the model may be loaded again after its sleepers died. One death is free."""
        if (usage := self._cluster.history.usage.get(desired.model.ref)) is None:
            return 0.0
        return usage.died_at + doubling(
            usage.deaths - 1, FIRST_PRELOAD_DELAY, LONGEST_PRELOAD_DELAY
        )

    def backoff_ends(self, desired: DesiredSpares) -> Iterator[float]:
        """Returns the end of each backoff that could be what blocks the model."""
        yield self._after_deaths(desired)
        if failure := self.failure(desired):
            yield failure.retry_at
        for scope, each in self._cluster.history.place_failures.items():
            if config_of(scope) == desired.model.config_ref:
                yield each.retry_at


def _in_backoff(what: str, failure: PreloadFailure, until: Until = Until.ROOM) -> Blocked:
    again = format_time(failure.retry_at)
    return Blocked(f"{what}: {failure.message}; the next try is at {again}", until)
