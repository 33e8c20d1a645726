"""A modelled kube-scheduler, with a device plugin or DRA."""

import re
from collections import Counter
from collections.abc import Callable
from random import Random

from controller.allocation.fit import is_being_emptied
from controller.engine.changes import Record
from controller.model import affinity
from controller.model.accelerators import CLASS_PREFIX
from controller.model.devices import DeviceClaim, DeviceClass
from controller.model.names import Ref
from controller.model.nodes import Node
from controller.model.pods import Launcher
from controller.model.quantity import UNIT
from controller.model.requests import HOST_PORT
from controller.sandbox.objects import gpu_uuid
from controller.simulation.scenario import Scenario
from controller.simulation.store import Store

NO_GPUS = "1 Insufficient nvidia.com/gpu."
_UUID = re.compile(r"GPU-[-\w]+")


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


def gpus_of(node: Node) -> int:
    return node.allocatable.get(CLASS_PREFIX + "gpu", 0) // UNIT


class Scheduler:
    def __init__(self, store: Store, scenario: Scenario) -> None:
        self.gpus: dict[str, list[str]] = {}
        self.free: dict[str, set[str]] = {}
        self.on_release: Callable[[], None] = lambda: None
        self._store, self._order = store, scenario.gpu_order
        self._random = Random(f"{scenario.seed} scheduler")
        self.is_open: dict[str, bool] = {}  # whether each node takes new Pods
        self._claims: dict[tuple[str, ...], DeviceClaim] = {}  # by their GPUs
        self._selected: dict[Ref | None, set[str]] = {}
        """The GPUs of each model's DeviceClass, and under None of the uncrowded one."""
        store.watchers.append(self._watch)

    def place(self, model: Ref, gpus: int) -> str | None:
        """Returns one of the nodes that a requester's affinity scores highest."""
        weights = affinity.weights(model.name)
        scores = {
            node: sum(
                weights.get(label, 0)
                for pod in self._store.launchers_on(node)
                if pod.namespace == model.namespace and not pod.requester
                for label in pod.steering_labels
            )
            for node, free in self.free.items()
            if len(free) >= gpus and self.is_open[node]
        }
        best = max(scores.values(), default=None)
        return self._random.choice([x for x in scores if scores[x] == best]) if scores else None

    def take(
        self,
        node: str,
        count: int,
        uid: str,
        model: Ref | None = None,
        exactly: tuple[str, ...] = (),
    ) -> tuple[str, ...] | None:
        """Gives a Pod GPUs, and returns them in the node's order, or None if it cannot have them.

        Under DRA, a requester's claim tries its `model`'s class, and a preloader's names GPUs.
        """
        free = [gpu for gpu in self.gpus[node] if gpu in self.free[node]]
        choices = [free]
        if self._order == "random":
            choices = [self._random.sample(free, len(free))]
        elif self._order == "dra" and exactly:
            choices = [[gpu for gpu in free if gpu in exactly]]
        elif self._order == "dra" and model:
            classes = (self._selected.get(each, ()) for each in (model, None))
            choices = [*([gpu for gpu in free if gpu in each] for each in classes), free]
        if (chosen := next((x[:count] for x in choices if len(x) >= count), None)) is None:
            return None
        self.free[node].difference_update(chosen)
        given = tuple(gpu for gpu in free if gpu in chosen)
        if self._order == "dra" and given:
            devices = tuple((node, f"gpu-{self.gpus[node].index(each)}") for each in given)
            self._claims[given] = self._store.put(DeviceClaim(devices, (uid,), bool(exactly)))
        return given

    def release(self, node: str, gpus: tuple[str, ...]) -> None:
        self.free[node].update(gpus)
        if claim := self._claims.pop(gpus, None):
            self._store.remove(claim)
        self._store.agenda.after(0, self.on_release)

    def _watch(self, old: Record | None, new: Record | None) -> None:
        if isinstance(new, DeviceClass):
            self._selected[new.asleep] = set(_UUID.findall(" ".join(new.expressions)))
        elif isinstance(new, Node):
            taken = set(self.gpus.get(new.name, ())) - self.free.get(new.name, set())
            self.gpus[new.name] = [gpu_uuid(new.name, index) for index in range(gpus_of(new))]
            self.free[new.name] = set(self.gpus[new.name]) - taken
            self.is_open[new.name] = not is_being_emptied(new)
            self._store.agenda.after(0, self.on_release)
        elif isinstance(old, Node):
            self.is_open[old.name] = False
