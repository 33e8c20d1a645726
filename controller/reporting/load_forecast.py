"""Works out where the missing spares would be loaded, and which launchers that would trim.

It runs the leader's search for `plan`, on a copy of the index to which it adds made-up sleepers.
"""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from msgspec import structs

from controller.allocation import capacity
from controller.allocation.preloading.desired import SpareId
from controller.allocation.preloading.loads import Load
from controller.allocation.preloading.pool import PoolDemand, PoolId, Pools, launchers_of
from controller.allocation.preloading.search import LoadSearch
from controller.allocation.preloading.spares import SpareIndex
from controller.allocation.reasons import DeleteReason
from controller.allocation.sleeper_room import SleeperRoom
from controller.model.names import Key, Ref
from controller.model.pods import Launcher
from controller.state.cluster import Cluster
from controller.state.gpus import GpuAssignment
from controller.state.node_state import Generation, InstanceState, LauncherState, NodeState
from controller.state.roles import Role

# A search that finds nothing reads every node, so later ones read fewer.
_MOST_VAIN_SEARCHES, _NODES_READ_AFTER_THOSE = 50, 16
# With a device plugin, it can take a trial and several loads to make one spare.
_MOST_LOADS_FOR_A_SPARE = 4


class LoadForecast(NamedTuple):
    memory: Counter[tuple[SpareId, str]]
    """What the new sleepers take, by model and node."""
    trims: dict[Launcher, DeleteReason]


def forecast_loads(cluster: Cluster, room: SleeperRoom, now: float) -> LoadForecast:
    fleet, cursor, vain = _Fleet(cluster, room, now), 0, 0
    search = LoadSearch(cluster, fleet.index, fleet.pools, is_forecast=True)
    for desired in sorted(
        fleet.index.desired.values(),
        key=lambda x: (not x.declared, x.staged, -cluster.profiles.value(x.model, now), x.id),
    ):
        for _ in range(desired.wanted * _MOST_LOADS_FOR_A_SPARE):
            if not fleet.index.is_short(desired) or search.why_halted(desired, [], now):
                break
            most_nodes = math.inf if vain < _MOST_VAIN_SEARCHES else _NODES_READ_AFTER_THOSE
            found, nodes_read = search.best(desired, cursor, [], now, most_nodes)
            cursor += nodes_read
            if not isinstance(found, Load):
                vain += 1
                break
            fleet.carry_out(found)
    return LoadForecast(+fleet.memory, fleet.trims)


class _PoolsLeft(Pools):
    """The leader's pools, less the empty launchers that the forecast's loads have used."""

    def __init__(self, cluster: Cluster, real: Pools) -> None:
        super().__init__(cluster)
        self.used: Counter[PoolId] = Counter()
        self._real = real

    def demand(self, key: Key, *, staged: bool = False) -> PoolDemand:
        demand = self._real.demand(key, staged=staged)
        return demand._replace(most_empty=demand.most_empty - self.used[PoolId(key, staged)])


class _Fleet:
    """A copy of the leader's nodes, on which loads are carried out at once."""

    def __init__(self, cluster: Cluster, room: SleeperRoom, now: float) -> None:
        self.index, self.pools = SpareIndex(cluster), _PoolsLeft(cluster, room.pools)
        self.index.desired = room.index.desired
        self.memory: Counter[tuple[SpareId, str]] = Counter()
        self.trims: dict[Launcher, DeleteReason] = {}
        self._inventory, self._now = cluster.inventory, now
        self._made_up: dict[LauncherState, SpareId] = {}
        self._configs: dict[str, list[Ref]] = defaultdict(list)  # by node
        for config, nodes in room.index.nodes.items():
            for node in nodes:
                self._configs[node].append(config)
        for node, state in sorted(room.index.states.items()):
            self.index.update(node, _at_rest(state), self._configs[node])

    def carry_out(self, load: Load) -> None:
        """Turns empty launchers into ones with a sleeper, and trims the node."""
        node, state = load.key.node, self.index.states[load.key.node]
        empties = [each for each in launchers_of(state, load.pool) if each.is_empty]
        self.pools.used[load.pool] += load.instances
        kept = [each for each in state.launchers if each not in empties[: load.instances]]
        added = [self._sleeper(load, gpus) for gpus in _gpus_of(load, state)]
        self.memory[load.desired.id, node] += sum(each.memory for each in added)
        state = structs.replace(state, launchers=(*kept, *added))
        scores = self.index.rank(state, self._now).scores
        victims = capacity.trim(state, capacity.staying(state), scores)
        victims |= dict.fromkeys(capacity.may_crowd_a_gpu(state), DeleteReason.GPU_FULL)
        for victim, why in victims.items():
            if victim in self._made_up:
                self.memory[self._made_up[victim], node] -= victim.memory
            else:
                self.trims[victim.pod] = why
        left = tuple(each for each in state.launchers if each not in victims)
        self.index.update(node, structs.replace(state, launchers=left), self._configs[node])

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
