"""Counts each requester's start as hot, warm or cold, and finds why a start was not hot."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice

from controller.allocation.sleepers import is_warm
from controller.model import names
from controller.model.duration import format_duration
from controller.model.names import Key, Ref
from controller.model.pods import Launcher
from controller.model.requesters import Requester
from controller.planning.events import EventRecord
from controller.reporting.counts import CountIndex
from controller.reporting.histogram import Histogram
from controller.state.cluster import Cluster
from controller.state.refusals import REFUSED
from controller.state.roles import Role, role_in

WAIT_BUCKETS = (1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0)


class Path(StrEnum):
    HOT = "hot"
    WARM = "warm"
    COLD = "cold"


class Miss(StrEnum):
    """Why a start was not hot.

    For a warm start, it says where the model was instead. The first that applies is used.
    """

    NONE = "none"
    OTHER_GPU = "other_gpu"
    OTHER_NODE = "other_node"
    BOUND_LAUNCHER = "bound_launcher"
    GPU_TAKEN = "gpu_taken"
    LAUNCHER_NOT_WARM = "launcher_not_warm"
    WAKE_FAILED = "wake_failed"
    IN_USE = "in_use"
    UNKNOWN = "unknown"
    ROLLOUT = "rollout"
    EDITED = "edited"
    LAUNCHER_DELETED = "launcher_deleted"
    TRIMMED = "trimmed"
    EVICTED = "evicted"
    NEVER_LOADED = "never_loaded"
    # Why no launcher was Ready for a cold one:
    CREATE_REFUSED = "create_refused"
    HELD_BACK = "held_back"
    LAUNCHER_NOT_READY = "launcher_not_ready"
    POOL_TOO_SMALL = "pool_too_small"


EXPLANATIONS = {
    Miss.OTHER_GPU: "its model slept on this node, on another GPU",
    Miss.OTHER_NODE: "its model slept on another node",
    Miss.BOUND_LAUNCHER: "its model slept in a launcher that serves another requester",
    Miss.GPU_TAKEN: "its model slept on a GPU that another Pod had",
    Miss.LAUNCHER_NOT_WARM: "its model slept in a launcher that was not Ready",
    Miss.WAKE_FAILED: "its model's sleeper had failed to wake",
    Miss.IN_USE: "every instance of its model was serving",
    Miss.UNKNOWN: "we cannot tell what its launcher held",
    Miss.ROLLOUT: "its model's sleepers were in launchers of an earlier template",
    Miss.EDITED: "an edit of its model had ended that model's sleepers",
    Miss.LAUNCHER_DELETED: "the launcher in which its model slept had been deleted",
    Miss.TRIMMED: "its model's sleeper had been trimmed, as its GPU or its node was full",
    Miss.EVICTED: "its model had been evicted for another",
    Miss.NEVER_LOADED: "its model had not been loaded before",
    Miss.CREATE_REFUSED: "a quota or an admission rule kept launchers off its node",
    Miss.HELD_BACK: "the idle memory budget kept launchers off its node",
    Miss.LAUNCHER_NOT_READY: "a launcher that its node should have had was not Ready",
    Miss.POOL_TOO_SMALL: "the policies left its node no idle launcher",
}
_COLD = (Miss.CREATE_REFUSED, Miss.HELD_BACK, Miss.LAUNCHER_NOT_READY, Miss.POOL_TOO_SMALL)
CAUSES = {
    Path.HOT: (Miss.NONE,),
    Path.WARM: tuple(each for each in Miss if each not in (Miss.NONE, *_COLD)),
    Path.COLD: _COLD,
}
STARTED, ENDED = "a requester started", "a requester ended"
"""The log lines that make a trace for `simulate`."""
MISSED = "StartMissed"
PATH, CAUSE, MODEL = (names.OURS + each for each in ("path", "cause", "model"))
MOST_MODELS = 200
"""How many models the metrics name."""

_RANKS = {miss: rank for rank, miss in enumerate(Miss)}
_IN_REACH = (Miss.OTHER_GPU, Miss.OTHER_NODE)
_MOST_HOLDERS = 100


@dataclass
class _Start:
    scheduled_at: float
    miss: Miss | None = None
    """Where the model was when the requester was scheduled, if we saw that happen."""
    shortage: tuple[Miss, str] | None = None
    """Why its node would have had no Ready launcher then, with any details."""
    booted: set[str] = field(default_factory=set)
    """The launchers on its node that became Ready while it waited."""
    counted: tuple[Ref, Path] | None = None
    served: bool = False


class Starts:
    """Counts starts. It counts only the binds that it sees, so a new leader repeats none."""

    def __init__(self, cluster: Cluster, pool: CountIndex) -> None:
        self.counts: Counter[tuple[Ref, Path, Miss]] = Counter()
        self.waits: dict[tuple[Ref, Path], Histogram] = {}
        self.by_model: dict[Ref, Counter[Path]] = {}
        """The starts of each model. Models beyond `MOST_MODELS` share an empty name."""
        self.trace: list[tuple[str, dict[str, str]]] = []
        self.events: list[EventRecord] = []
        """The engine takes and clears `events` and `trace`."""
        self._cluster, self._pool = cluster, pool
        self._starts: dict[str, _Start] = {}  # by the requester's UID

    def observe(self, old: object, new: object, now: float) -> None:
        """Notes a Pod's change. Call it first, while the inventory is as the binder found it."""
        if isinstance(old, Requester) and not (isinstance(new, Requester) and new.uid == old.uid):
            self._starts.pop(old.uid, None)
            self.trace.append((ENDED, _traced(old)))
            old = None
        if isinstance(new, Requester):
            self._requester(old if isinstance(old, Requester) else None, new, now)
        elif isinstance(new, Launcher):
            self._launcher(old if isinstance(old, Launcher) else None, new)

    def forget_deleted_configs(self) -> None:
        configs = self._cluster.configs
        self.counts = Counter({each: n for each, n in self.counts.items() if each[0] in configs})
        self.waits = {each: waits for each, waits in self.waits.items() if each[0] in configs}
        models = self._cluster.inventory.server_configs
        self.by_model = {x: n for x, n in self.by_model.items() if x in models or not x.name}

    def _requester(self, old: Requester | None, new: Requester, now: float) -> None:
        if old is None and new.ready_since is None:
            # The API's times are in whole seconds, so ours is better if the watch is not behind.
            scheduled_at = min(max(now, new.scheduled_at), new.scheduled_at + 1)
            miss = self._miss(new, unknown=False)
            self._starts[new.uid] = _Start(scheduled_at, miss, self._shortage(new))
            gpus = {"gpus": str(new.placement.gpus)} if new.placement.gpus else {}
            self.trace.append((STARTED, _traced(new) | gpus))
        start = self._starts.get(new.uid)
        if start and start.counted and new.ready_since and not start.served:
            waits = self.waits.setdefault(start.counted, Histogram(WAIT_BUCKETS))
            waits.observe(now - start.scheduled_at)
            start.served = True
            if (path := start.counted[1]) is not Path.HOT and start.miss:
                wait = format_duration(round(max(now - start.scheduled_at, 0)))
                text = f"a {path} start, which took {wait}: {EXPLANATIONS[start.miss]}"
                if path is Path.COLD and start.shortage and start.shortage[1]:
                    text += f" ({start.shortage[1]})"
                labels = {
                    PATH: path.value,
                    CAUSE: start.miss.value,
                    MODEL: names.node_label(new.server_config),
                }
                self.events.append(EventRecord(new, MISSED, text, False, labels, identity=new.uid))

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
        elif booted or (new.ready_since or 0) > requester.scheduled_at:
            path, miss = Path.COLD, (start.shortage or self._shortage(requester))[0]
        else:
            path, miss = Path.WARM, self._miss(requester, unknown=sleepers is None)
            if miss in _IN_REACH and start.miss and start.miss not in _IN_REACH:
                # The sleeper came into reach too late for the scheduler.
                miss = start.miss
        start.counted, start.miss = (new.key.config_ref, path), miss
        is_named = requester.model in self.by_model or len(self.by_model) < MOST_MODELS
        self.by_model.setdefault(requester.model if is_named else Ref("", ""), Counter())[path] += 1
        self.counts[new.key.config_ref, path, miss] += 1

    def _start_of(self, requester: Requester) -> _Start:
        return self._starts.setdefault(requester.uid, _Start(requester.scheduled_at))

    def _shortage(self, requester: Requester) -> tuple[Miss, str]:
        """Returns why the requester's node has no Ready launcher to spare, by its last plan."""
        model = self._cluster.inventory.server_configs.get(requester.model)
        key = Key(requester.namespace, requester.node, model.config if model else "")
        counts = self._pool.of_key(key)
        if counts.refusal or counts.cause.startswith(REFUSED):
            return Miss.CREATE_REFUSED, counts.refusal or counts.cause
        if counts.ready < counts.wanted:
            return Miss.LAUNCHER_NOT_READY, counts.cause
        return Miss.HELD_BACK if counts.held_back else Miss.POOL_TOO_SMALL, ""

    def _miss(self, requester: Requester, *, unknown: bool) -> Miss:
        inventory, occupancy = self._cluster.inventory, self._cluster.occupancy
        model = inventory.server_configs.get(Ref(requester.namespace, requester.server_config))
        digest = model.digest if model else ""
        revision = self._cluster.revisions.get(model.config_ref) if model else None
        found, current = {Miss.NEVER_LOADED}, revision.hash if revision else ""
        if (usage := self._cluster.history.usage.get(requester.model)) and usage.last_loss:
            found.add(Miss(usage.last_loss))
        if unknown:
            found.add(Miss.UNKNOWN)
        holders = inventory.holders(requester.namespace, digest)
        here = [x.uid for x in occupancy.launchers_on(requester.node) if x.uid in holders]
        for uid in (*here, *islice(holders, _MOST_HOLDERS)):
            if Miss.OTHER_NODE in found:
                break
            contents = inventory.contents[uid]
            is_here = contents.key.node == requester.node
            in_use = self._cluster.gpus.taken(contents.key.node) - set(requester.gpus)
            launcher = occupancy.launcher(contents.key, uid)
            assert launcher
            for instance in (each for each in contents.running or () if each.digest == digest):
                if instance.id == contents.awake:
                    found.add(Miss.IN_USE)
                elif role_in(self._cluster, launcher) is Role.STAGED:
                    continue
                elif launcher.template_hash != current:
                    found.add(Miss.ROLLOUT)
                elif inventory.has_failed_wake(launcher, instance):
                    found.add(Miss.WAKE_FAILED)
                elif contents.requester:
                    found.add(Miss.BOUND_LAUNCHER)
                elif not is_warm(self._cluster, launcher):
                    found.add(Miss.LAUNCHER_NOT_WARM)
                elif in_use.intersection(instance.gpus):
                    found.add(Miss.GPU_TAKEN)
                else:
                    found.add(Miss.OTHER_GPU if is_here else Miss.OTHER_NODE)
        return min(found, key=_RANKS.__getitem__)


def _traced(requester: Requester) -> dict[str, str]:
    pod = names.title((requester.namespace, requester.name))
    return {"pod": pod, "model": requester.server_config, "node": requester.node}
