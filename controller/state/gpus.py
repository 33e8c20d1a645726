"""Works out which of a node's GPUs are free, and how many starts a model's sleepers make hot."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Protocol

from msgspec import Struct

from controller.model.accelerators import CLASS_PREFIX
from controller.model.names import NVIDIA_GPU
from controller.model.nodes import Node
from controller.model.occupants import NO_OTHER_PODS
from controller.model.quantity import UNIT
from controller.model.requesters import InactiveRequester, Requester
from controller.state.history import History
from controller.state.occupancy import Occupancy
from controller.state.preloads import Preloads
from controller.state.slices import Slices


class GpuAssignment(StrEnum):
    """How a node chooses which of its free GPUs a requester gets."""

    DRA = "DRA"
    """A steered DeviceClass selects the GPU."""
    DEVICE_PLUGIN = "device plugin"
    """The Pod gets any free GPU, in no order. So does a DRA claim that is not steered."""


class OnGpus(Protocol):
    @property
    def gpus(self) -> tuple[str, ...]: ...

    @property
    def last_used(self) -> int: ...


class NodeGpus(Struct, frozen=True, gc=False):
    """A node's GPUs. A preloader's GPUs count as free, as it is stopped for a requester."""

    assignment: GpuAssignment
    count: int
    free: int
    uuids: tuple[str, ...] = ()
    """As its ResourceSlices list them."""
    taken: frozenset[str] = frozenset()
    """The GPUs that requesters and other workloads use, as far as we know their UUIDs."""
    starting: int = 0
    """How many GPUs belong to requesters that have not reported their UUIDs yet."""
    of_others: int = 0
    """How many GPUs other workloads got from a device plugin, which does not publish UUIDs."""
    others_since: float = 0.0
    """When the newest of those workloads was created."""
    preloading: frozenset[str] = frozenset()
    """The GPUs that preloaders have claimed by UUID."""
    cards: int | None = None
    """If GPUs are shared, `count` counts shares and this the physical GPUs. 0 for MIG."""
    not_theirs: tuple[str, ...] = ()
    """The GPUs that a preloader has had since the other workloads began, which are not theirs."""

    def is_surely_free(self, instance: OnGpus) -> bool:
        """Whether it is certain that no Pod uses the instance's GPUs.

        A GPU that one of our Pods has had since the other workloads began is not theirs.
        """
        may_be_theirs = self.of_others and instance.last_used < self.others_since
        if may_be_theirs and not all(gpu in self.not_theirs for gpu in instance.gpus):
            return False
        return bool(instance.gpus) and self.taken.isdisjoint(instance.gpus)

    def hot_starts(self, sleepers: Collection[OnGpus]) -> int:
        """Returns how many starts of one model are sure to be hot, given its sleepers here."""
        in_reach = {x.gpus for x in sleepers if x.gpus and self.taken.isdisjoint(x.gpus)}
        singles = sum(len(gpus) == 1 for gpus in in_reach)
        if self.assignment is GpuAssignment.DRA:
            # A DeviceClass offers only one set of several GPUs on a node.
            return singles or min(len(in_reach), 1)
        if self.cards is not None:
            # A share may be of any GPU that is not full, and a sleeper serves only one requester.
            return int(
                not self.starting and self.free > 0 and singles >= self.cards - len(self.taken) > 0
            )
        sure = {each.gpus for each in sleepers if self.is_surely_free(each)}
        covered = max(sum(len(gpus) == 1 for gpus in sure), singles - self.of_others)
        if covered - self.starting >= self.free:
            return self.free
        whole = in_reach if self.free + len(self.taken) == self.count else sure
        return int(not self.starting and any(len(gpus) == self.free for gpus in whole))


class Gpus:
    def __init__(
        self,
        nodes: Mapping[str, Node],
        occupancy: Occupancy,
        slices: Slices,
        preloads: Preloads,
        history: History,
        ending: Mapping[str, InactiveRequester],
        *,
        steers_devices: bool,
    ) -> None:
        self._nodes, self._occupancy, self._slices = nodes, occupancy, slices
        self._preloads, self._history, self._steers_devices = preloads, history, steers_devices
        self._ending = ending

    def of(self, name: str) -> NodeGpus:
        if (node := self._nodes.get(name)) is None:
            return NodeGpus(GpuAssignment.DEVICE_PLUGIN, 0, 0)
        uuids, count = tuple(self._slices.uuids(name)), gpu_count(node)
        is_steered = self._steers_devices and uuids
        taken, starting = self._held_by_requesters(node)
        taken |= self._slices.claimed(name)
        others = self._history.other_pods.get(name, NO_OTHER_PODS)
        cards = (
            0 if node.is_partitioned or node.shares_per_gpu == 1 else count // node.shares_per_gpu
        )
        return NodeGpus(
            GpuAssignment.DRA if is_steered else GpuAssignment.DEVICE_PLUGIN,
            count,
            max(count - len(taken) - starting - others.gpus, 0),
            uuids,
            frozenset(taken),
            starting,
            others.gpus,
            others.gpus_since,
            frozenset(self._held_by_preloaders(name)),
            None if node.has_whole_gpus else cards,
            others.not_theirs,
        )

    def taken(self, name: str) -> frozenset[str]:
        """Returns the GPUs that a new requester could not be given now, as far as we know them."""
        gpus = self.of(name)
        return gpus.taken | gpus.preloading

    def has_neighbours(self, node: str, namespace: str) -> bool:
        """Whether another namespace has launchers, or demand for some, on the node.

        If so, this namespace's annotations are trusted only as far as its Pods' requests and claims
        back them.
        """
        return any(each.namespace != namespace for each in self._occupancy.keys_on(node))

    def _held_by_preloaders(self, node: str) -> set[str]:
        held: set[str] = set()
        for pod in (each for each in self._preloads.on(node) if each.is_active):
            gpus = set(pod.job.expected)
            # A preloader with no UID is one that we are creating, so it is trusted.
            if gpus and pod.uid and self.has_neighbours(node, pod.namespace):
                gpus &= self._slices.claimed(node, by_preloaders=True)
            held |= gpus
        return held

    def _held_by_requesters(self, node: Node) -> tuple[set[str], int]:
        """Returns the GPUs that requesters fill, and how many more they have with unknown UUIDs.

        A terminating requester has its GPUs until its unbind.
        """
        requesters = {each.uid: each for each in self._occupancy.requesters_on(node.name)}
        holders = {(each.namespace, uid): each.gpus for uid, each in requesters.items()}
        for launcher in self._occupancy.launchers_on(node.name):
            if launcher.binding:
                holders[launcher.namespace, launcher.requester_uid] = launcher.binding.gpus
        shares: dict[str, list[float]] = {}
        starting = 0
        for (namespace, uid), named in holders.items():
            requester, gpus = requesters.get(uid), named
            if requester and not named:
                starting += dict(requester.requests).get(NVIDIA_GPU, 0) // UNIT
            if named and self.has_neighbours(node.name, namespace):
                pod = self._ending[uid].pod if uid in self._ending else requester
                is_its = pod and (pod.namespace, pod.node) == (namespace, node.name)
                gpus = named[: _from_device_plugin(pod) if pod and is_its else 0]
            share = requester.placement.share_on(node) if requester else 1 / node.shares_per_gpu
            for gpu in gpus:
                shares.setdefault(gpu, []).append(share)
        return {gpu for gpu, parts in shares.items() if sum(parts) + min(parts) > 1.001}, starting


def _from_device_plugin(requester: Requester) -> int:
    """Returns how many GPUs the kubelet has counted against the requester.

    A claim's GPUs are counted in the ResourceClaim, and a KAI share's in KAI's reservation Pod.
    """
    is_unchecked = requester.has_claims or requester.placement.shares_gpus
    requested = dict(requester.requests).get(NVIDIA_GPU, 0) // UNIT
    return requested or (0 if is_unchecked else len(requester.gpus))


def gpu_count(node: Node) -> int:
    return node.allocatable.get(CLASS_PREFIX + "gpu", 0) // UNIT
