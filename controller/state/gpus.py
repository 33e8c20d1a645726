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
from controller.state.history import History
from controller.state.occupancy import Occupancy
from controller.state.preloads import Preloads
from controller.state.slices import Slices


class GpuAssignment(StrEnum):
    """How a node chooses which of its free GPUs a requester gets."""

    DRA = "DRA"
    """A steered DeviceClass selects the GPU."""
    DEVICE_PLUGIN = "device plugin"
    """The Pod gets any of them, in no order. So does a DRA claim that is not steered."""


class OnGpus(Protocol):
    @property
    def gpus(self) -> tuple[str, ...]: ...

    @property
    def last_used(self) -> int: ...


class NodeGpus(Struct, frozen=True):
    """A node's GPUs. Those of preloaders count as free, as a requester would get them."""

    assignment: GpuAssignment
    count: int
    free: int
    uuids: tuple[str, ...] = ()
    """As its ResourceSlices list them."""
    taken: frozenset[str] = frozenset()
    """Those that requesters and other workloads hold, as far as we know their UUIDs."""
    starting: int = 0
    """How many are held by requesters that have yet to show their UUIDs."""
    of_others: int = 0
    """How many other workloads got from a device plugin, which tells nobody their UUIDs."""
    others_since: float = 0.0
    """When the newest of those workloads was created."""
    preloading: frozenset[str] = frozenset()
    """Those that preloaders have claimed by UUID."""

    def is_surely_free(self, instance: OnGpus) -> bool:
        """Whether no Pod holds the instance's GPUs.

        A GPU that one of our Pods has had since the other workloads began is not theirs.
        """
        may_be_theirs = self.of_others and instance.last_used < self.others_since
        return bool(instance.gpus) and self.taken.isdisjoint(instance.gpus) and not may_be_theirs

    def hot_starts(self, sleepers: Collection[OnGpus]) -> int:
        """Returns how many starts of one model are sure to be hot, given its sleepers here."""
        in_reach = {x.gpus for x in sleepers if x.gpus and self.taken.isdisjoint(x.gpus)}
        singles = sum(len(gpus) == 1 for gpus in in_reach)
        if self.assignment is GpuAssignment.DRA:
            # A DeviceClass offers only one set of several GPUs on a node.
            return singles or min(len(in_reach), 1)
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
        *,
        steers_devices: bool,
    ) -> None:
        self._nodes, self._occupancy, self._slices = nodes, occupancy, slices
        self._preloads, self._history, self._steers_devices = preloads, history, steers_devices

    def of(self, name: str) -> NodeGpus:
        if (node := self._nodes.get(name)) is None:
            return NodeGpus(GpuAssignment.DEVICE_PLUGIN, 0, 0)
        uuids, count = tuple(self._slices.uuids(name)), gpu_count(node)
        is_steered = self._steers_devices and uuids
        taken, starting = self._held_by_requesters(node)
        taken |= self._slices.claimed(name)
        others = self._history.other_pods.get(name, NO_OTHER_PODS)
        active = (each for each in self._preloads.on(name) if each.is_active)
        return NodeGpus(
            GpuAssignment.DRA if is_steered else GpuAssignment.DEVICE_PLUGIN,
            count,
            max(count - len(taken) - starting - others.gpus, 0),
            uuids,
            frozenset(taken),
            starting,
            others.gpus,
            others.gpus_since,
            frozenset(gpu for each in active for gpu in each.job.expected),
        )

    def taken(self, name: str) -> frozenset[str]:
        """Returns the GPUs that a new requester could not be given now, as far as we know them."""
        gpus = self.of(name)
        return gpus.taken | gpus.preloading

    def _held_by_requesters(self, node: Node) -> tuple[set[str], int]:
        """Returns the GPUs that are full, and how many more are held under unknown UUIDs.

        A requester that is ending has its GPUs until its unbind.
        """
        requesters = {each.uid: each for each in self._occupancy.requesters_on(node.name)}
        holders = {uid: each.gpus for uid, each in requesters.items()}
        for launcher in self._occupancy.launchers_on(node.name):
            if launcher.binding:
                holders[launcher.requester_uid] = launcher.binding.gpus
        shares: dict[str, list[float]] = {}
        starting = 0
        for uid, gpus in holders.items():
            requester = requesters.get(uid)
            if requester and not gpus:
                starting += dict(requester.requests).get(NVIDIA_GPU, 0) // UNIT
            share = requester.placement.share_on(node) if requester else 1 / node.shares_per_gpu
            for gpu in gpus:
                shares.setdefault(gpu, []).append(share)
        return {gpu for gpu, parts in shares.items() if sum(parts) + min(parts) > 1.001}, starting


def gpu_count(node: Node) -> int:
    return node.allocatable.get(CLASS_PREFIX + "gpu", 0) // UNIT
