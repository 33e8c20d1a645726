"""A modelled kube-scheduler, with a device plugin or DRA."""

import re
from collections import Counter
from collections.abc import Callable
from random import Random

import msgspec
from msgspec import structs

from controller.allocation.fit import is_being_emptied
from controller.engine.changes import Record
from controller.model import affinity, pod_wire
from controller.model.devices import DeviceClaim, DeviceClass
from controller.model.fields import Json
from controller.model.names import Ref
from controller.model.nodes import Node
from controller.model.placements import Placement, placement_of
from controller.model.pods import Launcher
from controller.model.requests import HOST_PORT
from controller.model.wire import decode_as
from controller.sandbox.objects import gpu_uuid
from controller.simulation.scenario import Scenario
from controller.simulation.store import Store
from controller.state.gpus import gpu_count

NO_GPUS = "1 Insufficient nvidia.com/gpu."
_ROUNDING = 0.001
_UUID = re.compile(r"GPU-[-\w]+")


def placement_in(template: Json) -> Placement:
    """Returns how the Pods of a template are scheduled."""
    named = template | {"metadata": (template.get("metadata") or {}) | {"name": ""}}
    return placement_of(decode_as(pod_wire.DECODER, msgspec.json.encode(named)))


def unselective(placement: Placement) -> Placement:
    return structs.replace(placement, node_selector=(), node_terms=())


def keeps_off(node: Node, placement: Placement) -> str:
    """Returns which of a node's taints or labels keeps such a Pod off it, or nothing."""
    for taint in node.taints:
        if not any(each.tolerates(taint) for each in placement.tolerations):
            return f"1 node(s) had untolerated taint {taint}."
    if not placement.selects(node):
        return "1 node(s) didn't match Pod's node affinity/selector."
    return ""


def refusal(store: Store, pod: Launcher) -> str:
    """Returns what kube-scheduler says of a launcher that does not fit its node, or nothing."""
    if (node := store.get(Node, "", pod.node)) is None:
        return "no node matches the Pod's node selector"
    present, new, used = store.pods_on(pod.node), store.occupant(pod), Counter[str]()
    for each in present:
        used.update(dict(each.requests))
    for resource, amount in pod.requests:
        if resource.startswith(HOST_PORT) and used[resource]:
            return "1 node(s) didn't have free ports for the requested pod ports."
        if resource in node.allocatable and used[resource] + amount > node.allocatable[resource]:
            return f"1 Insufficient {resource}."
    if any(new.repels(each) or each.repels(new) for each in present):
        return "1 node(s) didn't match pod anti-affinity rules."
    return ""


def cards_of(node: Node) -> int:
    """Returns the node's physical GPUs, however many shares of each it offers."""
    return gpu_count(node) // node.shares_per_gpu


class Scheduler:
    def __init__(self, store: Store, scenario: Scenario) -> None:
        self.gpus: dict[str, list[str]] = {}
        self.free: dict[str, set[str]] = {}
        """The GPUs of which at least a share is left."""
        self.on_release: Callable[[], None] = lambda: None
        self._store, self._order = store, scenario.gpu_order
        self._random = Random(f"{scenario.seed} scheduler")
        self.is_open: dict[str, bool] = {}  # whether each node takes new Pods
        self._nodes: dict[str, Node] = {}
        self._used: dict[str, float] = {}  # the part of each GPU
        self._claims: dict[tuple[str, ...], DeviceClaim] = {}  # by their GPUs
        self._selected: dict[Ref | None, set[str]] = {}
        """The GPUs of each model's DeviceClass, and under None of the uncrowded one."""
        store.watchers.append(self._watch)

    def place(self, model: Ref, placement: Placement) -> Node | None:
        """Returns one of the nodes that a requester fits, and that its affinity scores highest."""
        weights = affinity.weights(model.name)
        scores = {
            name: sum(
                weights.get(label, 0)
                for pod in self._store.launchers_on(name)
                if pod.namespace == model.namespace and not pod.requester
                for label in pod.steering_labels
            )
            for name, node in self._nodes.items()
            if len(self.free[name]) >= placement.gpus and self.is_open[name]
            if not keeps_off(node, placement)
            and len(self._with_room(name, placement.share_on(node))) >= placement.gpus
        }
        best = max(scores.values(), default=None)
        tied = [name for name, score in scores.items() if score == best]
        return self._nodes[self._random.choice(tied)] if tied else None

    def take(
        self,
        node: str,
        count: int,
        uid: str,
        model: Ref | None = None,
        exactly: tuple[str, ...] = (),
        share: float = 1.0,
    ) -> tuple[str, ...] | None:
        """Gives a Pod GPUs, and returns them in the node's order, or None if it cannot have them.

        Under DRA, a requester's claim tries its `model`'s class, and a preloader's names GPUs.
        """
        free = self._with_room(node, share)
        choices = [free]
        if self._order == "random":
            # NVIDIA's plugin spreads shares over the GPUs.
            choices = [sorted(self._random.sample(free, len(free)), key=self._used.__getitem__)]
        elif exactly:
            choices = [[gpu for gpu in free if gpu in exactly]]
        elif model:
            classes = (self._selected.get(each, ()) for each in (model, None))
            choices = [*([gpu for gpu in free if gpu in each] for each in classes), free]
        if (chosen := next((x[:count] for x in choices if len(x) >= count), None)) is None:
            return None
        for gpu in chosen:
            self._used[gpu] += share
        self.free[node].difference_update(gpu for gpu in chosen if self._used[gpu] > 1 - _ROUNDING)
        given = tuple(gpu for gpu in free if gpu in chosen)
        if self._order == "dra" and given:
            devices = tuple((node, f"gpu-{self.gpus[node].index(each)}") for each in given)
            self._claims[given] = self._store.put(DeviceClaim(devices, (uid,), bool(exactly)))
        return given

    def release(self, node: str, gpus: tuple[str, ...], share: float = 1.0) -> None:
        for gpu in gpus:
            self._used[gpu] -= share
        self.free[node].update(gpus)
        if claim := self._claims.pop(gpus, None):
            self._store.remove(claim)
        self._store.clock.after(0, self.on_release)

    def _with_room(self, node: str, share: float) -> list[str]:
        return [gpu for gpu in self.gpus[node] if self._used[gpu] + share < 1 + _ROUNDING]

    def _watch(self, old: Record | None, new: Record | None) -> None:
        if isinstance(new, DeviceClass):
            self._selected[new.asleep] = set(_UUID.findall(" ".join(new.expressions)))
        elif isinstance(new, Node):
            self._nodes[new.name] = new
            self.gpus[new.name] = [gpu_uuid(new.name, index) for index in range(cards_of(new))]
            self.free[new.name] = {
                gpu for gpu in self.gpus[new.name] if self._used.setdefault(gpu, 0) < 1 - _ROUNDING
            }
            self.is_open[new.name] = not is_being_emptied(new)
            self._store.clock.after(0, self.on_release)
        elif isinstance(old, Node):
            self.is_open[old.name] = False
