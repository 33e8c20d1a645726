"""Works out where the missing spares would be loaded, and which launchers that would trim.

It is for commands. It puts made-up sleepers into the index, and takes them out again.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice

from msgspec import structs

from controller.allocation import capacity
from controller.allocation.preloading.desired import DesiredSpares, SpareId
from controller.allocation.preloading.loads import Candidate, Load
from controller.allocation.preloading.placement import place
from controller.allocation.preloading.pool import PoolId, launchers_of
from controller.allocation.reasons import DeleteReason
from controller.allocation.sleeper_room import SleeperRoom
from controller.model.names import Ref
from controller.model.pods import Launcher
from controller.state.cluster import Cluster
from controller.state.gpus import GpuAssignment
from controller.state.node_state import Generation, InstanceState, LauncherState, NodeState
from controller.state.roles import Role

_NODES_COMPARED = 16
# A search that finds nothing reads every node, so later ones read fewer.
_MOST_VAIN_SEARCHES, _NODES_READ_AFTER_THOSE = 50, 16
# With a device plugin, it can take a trial and several loads to make one spare.
_MOST_LOADS_FOR_A_SPARE = 4


@dataclass
class LoadForecast:
    memory: Counter[tuple[SpareId, str]] = field(default_factory=Counter)
    """What the new sleepers take, by model and node."""
    trims: dict[Launcher, DeleteReason] = field(default_factory=dict)


def forecast_loads(cluster: Cluster, room: SleeperRoom, now: float) -> LoadForecast:
    index, loads, vain = room.index, _Loads(cluster, room, now), 0
    loadable = (x for x in index.desired.values() if not (x.obstacle or x.too_large))
    for desired in sorted(
        loadable,
        key=lambda x: (not x.declared, x.staged, -cluster.profiles.value(x.model, now), x.id),
    ):
        for _ in range(desired.wanted * _MOST_LOADS_FOR_A_SPARE):
            if not index.is_short(desired):
                break
            most_nodes = None if vain < _MOST_VAIN_SEARCHES else _NODES_READ_AFTER_THOSE
            if (load := loads.best(desired, most_nodes)) is None:
                vain += 1
                break
            loads.carry_out(load)
    return loads.undo()


class _Loads:
    def __init__(self, cluster: Cluster, room: SleeperRoom, now: float) -> None:
        self._inventory = cluster.inventory
        self._room, self._index, self._now = room, room.index, now
        self._forecast, self._real = LoadForecast(), dict(room.index.states)
        self._made_up: dict[LauncherState, SpareId] = {}
        self._empties_used: Counter[PoolId] = Counter()
        self._configs: dict[str, list[Ref]] = {}  # by node
        self._nodes: dict[Ref, dict[str, None]] = {}  # by config, the least recently read first
        for config, nodes in room.index.nodes.items():
            self._nodes[config] = dict.fromkeys(sorted(nodes))
            for node in nodes:
                self._configs.setdefault(node, []).append(config)
        for node, configs in self._configs.items():
            self._index.update(node, _at_rest(self._real[node]), configs)

    def best(self, desired: DesiredSpares, most_nodes: int | None) -> Load | None:
        config, found = desired.model.config_ref, []
        if self._room.queue.reserve.lacks_gpus(config, desired.profile.gpus, []):
            return None
        nodes = self._nodes.get(config, {})
        for node in list(islice(nodes, most_nodes)):
            nodes[node] = nodes.pop(node)
            state, pool = self._index.states[node], PoolId(desired.key(node), desired.staged)
            demand = self._room.pools.demand(pool.key, staged=pool.staged)
            candidate = Candidate(
                state,
                demand._replace(most_empty=demand.most_empty - self._empties_used[pool]),
                cache(partial(self._index.rank, state, self._now)),
                may_trim=desired.declared or desired.staged,
            )
            load = place(desired, candidate, self._now) if desired.allows(state.node) else None
            if isinstance(load, Load):
                found.append(load)
            if len(found) == _NODES_COMPARED:
                break
        return min(found, key=lambda each: each.cost, default=None)

    def carry_out(self, load: Load) -> None:
        """Turns empty launchers into ones with a sleeper, and trims the node."""
        state = self._index.states[load.key.node]
        empties = [each for each in launchers_of(state, load.pool) if each.is_empty]
        self._empties_used[load.pool] += load.instances
        kept = [each for each in state.launchers if each not in empties[: load.instances]]
        added = [self._sleeper(load, gpus) for gpus in _gpus_of(load, state)]
        state = structs.replace(state, launchers=(*kept, *added))
        scores = self._index.rank(state, self._now).scores
        victims = capacity.trim(state, capacity.staying(state), scores)
        self._forecast.trims |= {x.pod: why for x, why in victims.items() if x not in self._made_up}
        left = tuple(each for each in state.launchers if each not in victims)
        node = state.node.name
        self._index.update(node, structs.replace(state, launchers=left), self._configs[node])

    def undo(self) -> LoadForecast:
        for node, configs in self._configs.items():
            for each in (x for x in self._index.states[node].launchers if x in self._made_up):
                self._forecast.memory[self._made_up[each], node] += each.memory
            self._index.update(node, self._real[node], configs)
        return self._forecast

    def _sleeper(self, load: Load, gpus: tuple[str, ...]) -> LauncherState:
        desired, now, name = load.desired, self._now, f"new {len(self._made_up)}"
        size, model = desired.profile.size, desired.model
        models = tuple(x.ref for x in self._inventory.models_with(model.config_ref, model.digest))
        launcher = LauncherState(
            Launcher(*load.key, name, name, 0, now, ready_since=now),
            Role.STAGED if desired.staged else Role.CURRENT,
            Generation.STAGED if desired.staged else Generation.LIVE,
            (InstanceState(model.digest, gpus, size, models, last_used=int(now)),),
            size.amount,
            may_go=True,
        )
        self._made_up[launcher] = desired.id
        return launcher


def _at_rest(state: NodeState) -> NodeState:
    """Returns the node without what is under way. A load that is running is placed anew."""
    launchers = (x for x in state.launchers if x.role not in (Role.LOADING, Role.ENDING))
    gpus = structs.replace(state.gpus, preloading=frozenset(), starting=0)
    return structs.replace(state, launchers=tuple(launchers), gpus=gpus, preloaders=())


def _gpus_of(load: Load, state: NodeState) -> list[tuple[str, ...]]:
    """Returns the GPUs of each instance. Those whose UUIDs we have not seen get made-up ones."""
    if state.gpus.assignment is GpuAssignment.DRA:
        return [load.expected]
    seen = sorted(capacity.sleepers_by_gpu(state.launchers).keys() - state.gpus.taken)
    unseen = (name for i in range(state.gpus.count) if (name := f"GPU {i}") not in seen)
    free = [gpu for gpu in (*seen, *unseen) if gpu not in load.skip]
    size = load.desired.profile.gpus
    return [tuple(free[i * size : (i + 1) * size]) for i in range(load.instances)]
