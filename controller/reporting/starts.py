"""Counts each requester's start as hot, warm or cold, and finds why a start was not hot."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice

from controller.allocation.sleepers import is_warm
from controller.model.names import Ref
from controller.model.pods import Launcher, Requester
from controller.reporting.histogram import Histogram
from controller.state.cluster import Cluster

WAIT_BUCKETS = (1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0)


class Path(StrEnum):
    HOT = "hot"
    WARM = "warm"
    COLD = "cold"


class Miss(StrEnum):
    """Where the model was instead. When several hold, the first one here counts."""

    NONE = "none"
    OTHER_GPU = "other_gpu"
    OTHER_NODE = "other_node"
    BOUND_LAUNCHER = "bound_launcher"
    GPU_TAKEN = "gpu_taken"
    LAUNCHER_NOT_WARM = "launcher_not_warm"
    IN_USE = "in_use"
    UNKNOWN = "unknown"
    EVICTED = "evicted"
    NEVER_LOADED = "never_loaded"


_RANKS = {miss: rank for rank, miss in enumerate(Miss)}
_IN_REACH = (Miss.OTHER_GPU, Miss.OTHER_NODE)
_MOST_HOLDERS = 100


@dataclass
class _Start:
    scheduled_at: float
    miss: Miss | None = None
    """Where the model was when the requester was scheduled, if we saw that happen."""
    booted: set[str] = field(default_factory=set)
    """The launchers on its node that became Ready while it waited."""
    counted: tuple[Ref, Path] | None = None
    served: bool = False


class Starts:
    """It counts the binds that it sees happen, so a new leader counts none a second time."""

    def __init__(self, cluster: Cluster) -> None:
        self.counts: Counter[tuple[Ref, Path, Miss]] = Counter()
        self.waits: dict[tuple[Ref, Path], Histogram] = {}
        self._cluster = cluster
        self._starts: dict[str, _Start] = {}  # by the requester's UID

    def observe(self, old: object, new: object, now: float) -> None:
        """Call it before the change is applied, while the inventory is as the binder found it."""
        if isinstance(old, Requester) and not (isinstance(new, Requester) and new.uid == old.uid):
            self._starts.pop(old.uid, None)
            old = None
        if isinstance(new, Requester):
            self._requester(old if isinstance(old, Requester) else None, new, now)
        elif isinstance(new, Launcher):
            self._launcher(old if isinstance(old, Launcher) else None, new)

    def forget_deleted_configs(self) -> None:
        configs = self._cluster.configs
        self.counts = Counter({each: n for each, n in self.counts.items() if each[0] in configs})
        self.waits = {each: waits for each, waits in self.waits.items() if each[0] in configs}

    def _requester(self, old: Requester | None, new: Requester, now: float) -> None:
        if old is None and new.ready_since is None:
            # The API's times are in whole seconds, so ours is better if the watch is not behind.
            scheduled_at = min(max(now, new.scheduled_at), new.scheduled_at + 1)
            self._starts[new.uid] = _Start(scheduled_at, self._miss(new, unknown=False))
        start = self._starts.get(new.uid)
        if start and start.counted and new.ready_since and not start.served:
            waits = self.waits.setdefault(start.counted, Histogram(WAIT_BUCKETS))
            waits.observe(now - start.scheduled_at)
            start.served = True

    def _launcher(self, old: Launcher | None, new: Launcher) -> None:
        requesters = {each.uid: each for each in self._cluster.occupancy.requesters_on(new.node)}
        if old and new.ready and not old.ready:
            for each in requesters.values():
                self._start_of(each).booted.add(new.uid)
        is_bind = old.requester != new.requester if old else not new.ready
        if not is_bind or (requester := requesters.get(new.requester_uid)) is None:
            return
        start = self._start_of(requester)
        if start.counted or requester.ready_since is not None:
            return
        sleepers = self._cluster.inventory.sleepers(old) if old else ()
        booted = new.ready_since is None or new.uid in start.booted
        if new.binding and any(each.id == new.binding.id for each in sleepers or ()):
            path, miss = Path.HOT, Miss.NONE
        else:
            is_cold = booted or (new.ready_since or 0) > requester.scheduled_at
            path = Path.COLD if is_cold else Path.WARM
            miss = self._miss(requester, unknown=sleepers is None and not is_cold)
            if miss in _IN_REACH and start.miss and start.miss not in _IN_REACH:
                # The sleeper came into reach too late for the scheduler.
                miss = start.miss
        start.counted = (new.key.config_ref, path)
        self.counts[new.key.config_ref, path, miss] += 1

    def _start_of(self, requester: Requester) -> _Start:
        return self._starts.setdefault(requester.uid, _Start(requester.scheduled_at))

    def _miss(self, requester: Requester, *, unknown: bool) -> Miss:
        inventory, occupancy = self._cluster.inventory, self._cluster.occupancy
        model = inventory.server_configs.get((requester.namespace, requester.server_config))
        digest = model.digest if model else ""
        found = {Miss.NEVER_LOADED}
        if (requester.namespace, digest) in inventory.last_used:
            found.add(Miss.EVICTED)
        if unknown:
            found.add(Miss.UNKNOWN)
        holders = inventory.holders(requester.namespace, digest)
        here = [x.uid for x in occupancy.launchers_on(requester.node) if x.uid in holders]
        for uid in (*here, *islice(holders, _MOST_HOLDERS)):
            if Miss.OTHER_NODE in found:
                break
            contents = inventory.contents[uid]
            is_here = contents.key.node == requester.node
            in_use = occupancy.gpus_in_use(contents.key.node) - set(requester.gpus)
            launcher = next(each for each in occupancy.launchers(contents.key) if each.uid == uid)
            for instance in (each for each in contents.running or () if each.digest == digest):
                if instance.id == contents.awake:
                    found.add(Miss.IN_USE)
                elif contents.requester:
                    found.add(Miss.BOUND_LAUNCHER)
                elif not is_warm(self._cluster, launcher):
                    found.add(Miss.LAUNCHER_NOT_WARM)
                elif in_use.intersection(instance.gpus):
                    found.add(Miss.GPU_TAKEN)
                else:
                    found.add(Miss.OTHER_GPU if is_here else Miss.OTHER_NODE)
        return min(found, key=_RANKS.__getitem__)
