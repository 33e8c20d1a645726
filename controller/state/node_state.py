"""A snapshot of one node: its launchers by role, their instances, its GPUs and its memory."""

from collections import Counter
from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from controller.model import names
from controller.model.instances import Instance
from controller.model.names import Key, Ref
from controller.model.nodes import Node
from controller.model.occupants import NO_OTHER_PODS
from controller.model.pods import Launcher, Models
from controller.model.preloaders import Preloader
from controller.model.quantity import GIB, MIB
from controller.model.requesters import Requester
from controller.model.requests import MEMORY
from controller.state.cluster import Cluster
from controller.state.gpus import NodeGpus
from controller.state.node_faults import NodeFault
from controller.state.profiles import Size
from controller.state.roles import Role, current_hash, role_of

DEFAULT_GPU_MEMORY = 80 * GIB
_IDLE_ROLES = (Role.CURRENT, Role.OLD, Role.STAGED)


class InstanceState(Struct, frozen=True, gc=False):
    digest: str
    gpus: tuple[str, ...]
    """Empty for a load that a device plugin has yet to give its GPUs."""
    size: Size
    models: tuple[Ref, ...]
    """The InferenceServerConfigs whose requesters could use it."""
    asleep: bool = True
    last_used: int = 0
    wake_failed: bool = False
    """A wake of its model has failed on this node."""


class Generation(Enum):
    """Which of its config's templates a launcher was made from."""

    LIVE = auto()
    STAGED = auto()
    OLD = auto()


class LauncherState(Struct, frozen=True, gc=False, eq=False):
    pod: Launcher
    role: Role
    generation: Generation
    instances: tuple[InstanceState, ...] = ()
    memory: int = 0
    """The host memory that its instances take."""
    is_known: bool = True
    """Whether its signature matches exactly these instances."""
    is_broken: bool = False
    """It is empty but damaged: its instance died, or it ran out of memory."""
    may_go: bool = False
    """Whether it may be trimmed: it is idle, and its config is valid and steered."""
    may_be_unsigned: bool = False
    """It looks empty, but its signature may lag behind its last bind."""

    @property
    def is_empty(self) -> bool:
        """Whether the launcher has no instance. One without a signature yet counts as empty."""
        is_blank = self.is_known or self.pod.models is not Models.SOME
        return is_blank and not (self.instances or self.is_broken)

    @property
    def is_unused(self) -> bool:
        """Whether the launcher is empty, and no load has taken it."""
        return self.is_empty and self.role is not Role.LOADING

    @property
    def has_only_deleted_models(self) -> bool:
        """Whether it has instances, and no InferenceServerConfig is left for any of them."""
        return bool(self.instances) and all(x.digest and not x.models for x in self.instances)


class GpuSettings(Struct, frozen=True, gc=False):
    """What decides how many sleepers a GPU may have, for one namespace."""

    memory: int
    utilization: float
    """The highest --gpu-memory-utilization among the models of its configs on the node."""
    most_sleepers: int | None
    """The lowest `max-sleepers-per-gpu` among its configs on the node."""
    shares: int = 1
    """How many requesters one GPU may be given to at once."""


class NodeState(Struct, frozen=True, gc=False):
    node: Node
    launchers: tuple[LauncherState, ...]
    """The launchers of every namespace, with our unconfirmed writes applied."""
    gpus: NodeGpus
    preloaders: tuple[Preloader, ...]
    """Only those whose job names a launcher here, as any tenant can create a lookalike Pod."""
    requested: Mapping[str, int]
    """What requesters and other workloads request, by resource."""
    gpu_settings: Mapping[str, GpuSettings]
    """By namespace, for those that keep an inventory here."""
    idle_memory_budget: int | None
    shares_gpus: bool
    """A requester here has only a part of a GPU."""
    faults: Mapping[str, NodeFault] = {}
    """By namespace. A namespace with a fault here cannot count its sleepers here as spares."""
    awaited: frozenset[Ref] = frozenset()
    """The models whose requesters are on the node, and not bound yet."""

    def of_key(self, key: Key) -> list[LauncherState]:
        return [
            each
            for each in self.launchers
            if each.pod.config == key.config and each.pod.namespace == key.namespace
        ]


def node_state(cluster: Cluster, node: Node) -> NodeState:
    keys = sorted(cluster.keys_on(node.name))
    launchers = tuple(
        state
        for key in keys
        for state in map(_KeyReader(cluster, key).state_of, cluster.launchers(key))
    )
    own = {(each.pod.namespace, each.pod.uid) for each in launchers if each.pod.is_on_node}
    gpus = cluster.gpus.of(node.name)

    def is_alone(pod: Preloader | Requester) -> bool:
        return not cluster.gpus.has_neighbours(node.name, pod.namespace)

    preloaders = (
        pod
        for pod in cluster.preloads.on(node.name)
        if any((pod.namespace, each.uid) in own for each in pod.job.launchers)
        if _asks_for_its_gpus(pod, gpus) or is_alone(pod)
    )
    requested = Counter(cluster.history.other_pods.get(node.name, NO_OTHER_PODS).requests)
    requesters = list(cluster.occupancy.requesters_on(node.name))
    for requester in requesters:
        requested.update(dict(requester.requests))
    bound = {each.pod.requester_uid for each in launchers if each.pod.requester}
    return NodeState(
        node,
        launchers,
        gpus,
        tuple(preloaders),
        requested,
        _gpu_settings(cluster, node, keys),
        budget_of(cluster, node),
        any(each.placement.shares_gpus and is_alone(each) for each in requesters),
        cluster.history.node_faults.on(node.name),
        frozenset(each.model for each in requesters if each.uid not in bound),
    )


def budget_of(cluster: Cluster, node: Node) -> int | None:
    """Returns the node's budget for the memory of idle launchers, if it has one."""
    amount = node.memory_budget or cluster.options.idle_memory_budget
    if amount is None or (amount.percent and MEMORY not in node.allocatable):
        return None
    return amount.of(node.allocatable.get(MEMORY, 0))


def _asks_for_its_gpus(pod: Preloader, gpus: NodeGpus) -> bool:
    return {*pod.job.expected} <= {*gpus.uuids} if pod.job.expected else not pod.lacks_gpus


class _KeyReader:
    """Builds the states of one key's launchers, and looks up only once what they have in common."""

    def __init__(self, cluster: Cluster, key: Key) -> None:
        self._cluster, self._config = cluster, key.config_ref
        self._live = live = cluster.revisions.get(self._config)
        self._staging = cluster.templates.staging_of(self._config)
        self._current_hash = current_hash(live, key.node)
        self._staged_hashes = cluster.history.staged.get(self._config, ())
        self._is_trimmed = (
            live is not None
            and live.usable
            and live.options.is_steered
            and names.MAX_SLEEPERS_PER_GPU not in live.options.errors
        )

    def state_of(self, launcher: Launcher) -> LauncherState:
        inventory, profiles = self._cluster.inventory, self._cluster.profiles
        preloader = self._cluster.preloads.of(launcher)
        role = self._role(launcher, preloader)
        generation = self._generation(launcher, role)
        if launcher.finished:
            return LauncherState(launcher, role, generation, is_known=False, is_broken=True)
        if not launcher.is_on_node:  # Whatever its annotations say, it has no instance here.
            return LauncherState(launcher, role, generation, is_known=False)
        contents, held = inventory.contents.get(launcher.uid), inventory.instances(launcher)
        is_loading, awake = role is Role.LOADING, contents.awake if contents else None
        if is_loading and preloader and not held:
            model = preloader.job.model
            held = (Instance("", model.name, model.digest, preloader.job.expected, 0, 0),)
            memory = profiles.size(self._config, model.digest).amount
        else:
            memory = profiles.memory_of(launcher)
        instances = tuple(
            self._instance(launcher, each, asleep=not is_loading and each.id != awake)
            for each in held
        )
        is_known = inventory.sleepers(launcher) is not None
        has_died = launcher.out_of_memory or bool(contents and contents.has_stopped)
        return LauncherState(
            launcher,
            role,
            generation,
            instances,
            memory,
            is_known,
            is_broken=has_died and is_known and not instances,
            may_go=self._is_trimmed and role in _IDLE_ROLES,
            may_be_unsigned=not instances and inventory.may_be_unsigned(launcher),
        )

    def _role(self, launcher: Launcher, preloader: Preloader | None) -> Role:
        if launcher.uid in self._cluster.inventory.leaving:
            return Role.ENDING
        if preloader and preloader.is_active and launcher.idle:
            return Role.LOADING  # If it is not hidden yet, it is about to be.
        return role_of(launcher, self._current_hash, self._staged_hashes)

    def _generation(self, launcher: Launcher, role: Role) -> Generation:
        live, staging, template = self._live, self._staging, launcher.template_hash
        if role is Role.CURRENT or (role is not Role.OLD and live and live.hash == template):
            return Generation.LIVE
        return Generation.STAGED if staging and staging.hash == template else Generation.OLD

    def _instance(self, launcher: Launcher, instance: Instance, *, asleep: bool) -> InstanceState:
        inventory = self._cluster.inventory
        return InstanceState(
            instance.digest,
            instance.gpus,
            self._cluster.profiles.size(self._config, instance.digest),
            tuple(each.ref for each in inventory.models_of(launcher, instance)),
            asleep,
            instance.last_used,
            inventory.has_failed_wake(launcher, instance),
        )


def _gpu_settings(cluster: Cluster, node: Node, keys: list[Key]) -> dict[str, GpuSettings]:
    listed = cluster.gpu_memory.get(node.name, 0)
    settings: dict[str, GpuSettings] = {}
    for key in keys:
        revision = cluster.revisions.get(key.config_ref)
        if revision is None or not revision.options.is_steered:
            continue
        reported = cluster.history.gpu_mebibytes.get(key.config_ref)
        memory = listed or (reported.get(node.hardware, 0) * MIB if reported else 0)
        limits = [revision.options.max_sleepers_per_gpu]
        utilization = cluster.inventory.highest_utilization(key.config_ref)
        if earlier := settings.get(key.namespace):
            utilization = max(utilization, earlier.utilization)
            memory = min(memory or earlier.memory, earlier.memory)
            limits.append(earlier.most_sleepers)
        requesters = cluster.occupancy.requesters_on(node.name)
        parts = (x.placement.share_on(node) for x in requesters if x.namespace == key.namespace)
        settings[key.namespace] = GpuSettings(
            memory or DEFAULT_GPU_MEMORY,
            utilization,
            min(filter(None, limits), default=None),
            int(1.001 / max(min(parts, default=1 / node.shares_per_gpu), 0.01)),
        )
    return settings
