"""The objects of an in-memory cluster. They outlast any engine that watches them."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from controller.engine.changes import Record
from controller.engine.engine import Engine
from controller.launcher.template import Template
from controller.model import names
from controller.model.devices import DeviceClaim
from controller.model.fields import Json
from controller.model.occupants import Occupant, decode_occupant
from controller.model.pods import Launcher, decode_pod
from controller.model.preloaders import Preloader
from controller.model.quantity import UNIT
from controller.model.requesters import InactiveRequester, Requester
from controller.model.requests import PODS, Requests
from controller.simulation.virtual_clock import VirtualClock

R = TypeVar("R", bound=Record)


def identity(record: Record) -> tuple[str, str, str]:
    """Returns a record's kind, namespace and name. Pods of all kinds share their names."""
    if isinstance(record, DeviceClaim):
        return "DeviceClaim", "", str(record.devices)
    named: Any = getattr(record, "meta", None) or getattr(record, "pod", record)
    if isinstance(named, Launcher | Requester | Preloader):
        return "Pod", named.namespace, named.name
    return type(record).__name__, getattr(getattr(named, "key", named), "namespace", ""), named.name


class Store:
    def __init__(self, clock: VirtualClock) -> None:
        self.clock = clock
        self.records: dict[tuple[str, str, str], Any] = {}
        self.launchers: dict[str, Launcher] = {}
        self.templates: dict[str, Template | None] = {}
        """Each launcher's template, by the launcher's UID."""
        self.other_pods: dict[str, list[Occupant]] = {}
        """Other workloads' Pods by node. Only a list of the node's Pods shows them."""
        self.watchers: list[Callable[[Record | None, Record | None], None]] = []
        """Each is told of every change, after the engine."""
        self._on_node: dict[str, dict[str, Launcher]] = {}
        self._occupants: dict[str, Occupant] = {}
        self._gpu_pods: dict[str, dict[str, Occupant]] = {}
        """Requesters and preloaders, by node and UID."""

    def get(self, kind: type[R], namespace: str, name: str) -> R | None:
        is_pod = kind in (Launcher, Requester, InactiveRequester, Preloader)
        found = self.records.get(("Pod" if is_pod else kind.__name__, namespace, name))
        return found if isinstance(found, kind) else None

    def put(self, record: R) -> R:
        """Creates or replaces an object, and returns it as it was stored."""
        if isinstance(record, Launcher):
            record = structs.replace(record, version=self.clock.number())
        old, self.records[name] = self.records.get(name := identity(record)), record
        self._changed(old, record)
        return record

    def update(self, record: R, **fields: Any) -> R:
        return self.put(structs.replace(self.records[identity(record)], **fields))  # type: ignore[no-any-return]

    def remove(self, record: Record) -> None:
        old = self.records.pop(identity(record))
        if isinstance(old, Launcher):
            self._occupants.pop(old.uid, None)
            self.templates.pop(old.uid, None)
        self._changed(old, None)

    def new_launcher(self, body: Json, namespace: str, template: Template | None) -> Launcher:
        """Returns a pending launcher for `put`, and remembers its template and its affinities."""
        encoded = encode_pod(body, namespace)
        record = decode_pod(encoded)
        assert isinstance(record, Launcher)
        self._occupants[record.uid] = structs.replace(
            decode_occupant(encoded), created=self.clock.now
        )
        self.templates[record.uid] = template
        return structs.replace(record, created=self.clock.now, uncontrolled_owner="")

    def launchers_on(self, node: str) -> list[Launcher]:
        return list(self._on_node.get(node, {}).values())

    def occupant(self, pod: Launcher) -> Occupant:
        return self._occupants.get(pod.uid) or Occupant(
            pod.uid, pod.namespace, pod.requests, created=pod.created
        )

    def pods_on(self, node: str) -> tuple[Occupant, ...]:
        placed = (each for each in self.launchers_on(node) if each.scheduled_at is not None)
        gpu_pods = self._gpu_pods.get(node, {}).values()
        return (*map(self.occupant, placed), *gpu_pods, *self.other_pods.get(node, ()))

    def replace_engine(self) -> None:
        """Crashes the engine. The new one has seen every object, and does not lead yet."""
        crashed = self.clock.engine
        self.clock.engine = Engine(crashed.cluster.options, crashed.setup)
        for record in self.records.values():
            self.clock.change(None, record)

    def _changed(self, old: Record | None, new: Record | None) -> None:
        if isinstance(old, Launcher) and not (isinstance(new, Launcher) and new.node == old.node):
            del self.launchers[old.name], self._on_node[old.node][old.name]
        if isinstance(new, Launcher):
            self.launchers[new.name] = self._on_node.setdefault(new.node, {})[new.name] = new
        if before := _gpu_pod(old):
            self._gpu_pods[before[0]].pop(before[1].uid, None)
        if after := _gpu_pod(new):
            self._gpu_pods.setdefault(after[0], {})[after[1].uid] = after[1]
        self.clock.change(old, new)
        for watcher in self.watchers:
            watcher(old, new)


def gpu_requests(gpus: int) -> Requests:
    """Returns the requests of a Pod that takes only its slot, and GPUs from a device plugin."""
    return ((names.NVIDIA_GPU, gpus * UNIT), (PODS, UNIT)) if gpus else ((PODS, UNIT),)


def _gpu_pod(pod: Record | None) -> tuple[str, Occupant] | None:
    """Returns the node of a requester or a preloader that is on one, and what a list shows."""
    if isinstance(pod, Requester) and pod.node:
        return pod.node, Occupant(pod.uid, pod.namespace, pod.requests, created=pod.scheduled_at)
    if isinstance(pod, Preloader) and pod.scheduled and not pod.finished:
        requests = gpu_requests(0 if pod.job.expected else pod.job.gpus)
        labels = {names.PRELOADER: "true"}
        return pod.job.node, Occupant(pod.uid, pod.namespace, requests, labels, created=pod.created)
    return None


def encode_pod(body: Json, namespace: str) -> bytes:
    """Encodes a Pod as it would be stored. Its UID is its name."""
    metadata = body["metadata"] | {"namespace": namespace, "uid": body["metadata"].get("name", "")}
    return msgspec.json.encode(body | {"metadata": metadata})
