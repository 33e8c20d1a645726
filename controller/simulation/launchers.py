"""Modelled launcher Pods: they boot, hold instances, sign them, and run out of memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from msgspec import structs

from controller.allocation.fit import memory_of
from controller.model.fields import Json
from controller.model.names import Ref
from controller.model.pods import Launcher, Models, decode_pod
from controller.model.requests import MEMORY
from controller.sandbox.instances import Instance, State, signature
from controller.simulation.agenda import Agenda, Gauge
from controller.simulation.scenario import Times


@dataclass(eq=False)
class LauncherPod:
    record: Launcher
    memory_limit: float
    instances: list[Instance] = field(default_factory=list)
    memory: int = 0
    """Its request, or what its sleepers take if that is more."""
    exists: bool = True

    def instance(self, wanted: str) -> Instance | None:
        return next((each for each in self.instances if each.id == wanted), None)


class LauncherPods:
    def __init__(self, agenda: Agenda, times: Times) -> None:
        self.by_node: dict[str, dict[str, LauncherPod]] = {}
        self.by_name: dict[str, LauncherPod] = {}
        self.number, self.memory = Gauge(agenda), Gauge(agenda)
        self.out_of_memory = 0
        self.on_change: Callable[[str], None] = lambda node: None
        """Told the node of a launcher that becomes Ready, restarts or goes."""
        self._agenda, self._times = agenda, times
        self._cluster = agenda.engine.cluster

    def on(self, node: str) -> list[LauncherPod]:
        return list(self.by_node.get(node, {}).values())

    def create(self, record: Launcher, memory_limit: float) -> LauncherPod:
        agenda, name = self._agenda, record.name
        given = {"uid": name, "address": name, "uncontrolled_owner": "", "created": agenda.now}
        record = structs.replace(record, version=agenda.number(), **given)
        pod = self.by_name[name] = LauncherPod(record, memory_limit)
        self.by_node.setdefault(record.node, {})[name] = pod
        agenda.change(None, record)
        self._schedule(pod)
        return pod

    def delete(self, pod: LauncherPod) -> None:
        node, pod.exists = pod.record.node, False
        del self.by_name[pod.record.name], self.by_node[node][pod.record.name]
        self.number.add(-(pod.record.scheduled_at is not None))
        self.memory.add(-pod.memory)
        self._agenda.change(pod.record, None)
        for other in self.on(node):
            if other.record.unschedulable:
                self._schedule(other)
        self.on_change(node)

    def update(self, pod: LauncherPod, **fields: Any) -> Launcher:
        old = pod.record
        pod.record = structs.replace(old, version=self._agenda.number(), **fields)
        self._agenda.change(old, pod.record)
        return pod.record

    def load(self, pod: LauncherPod, instance: Instance, then: Callable[[], None]) -> None:
        """Calls `then` when the time of a load has passed, whatever became of the instance."""
        instance = instance._replace(created=self._agenda.now, state="loading")

        def finish() -> None:
            if pod.exists and instance in pod.instances:
                self.set_state(pod, instance.id, "awake")
            then()

        self._hold(pod, [*pod.instances, instance])
        self._agenda.after(self._times.load, finish)

    def drop(self, pod: LauncherPod, instance: str) -> None:
        self._hold(pod, [each for each in pod.instances if each.id != instance])

    def set_state(self, pod: LauncherPod, instance: str, state: State) -> None:
        pod.instances = [x._replace(state=state) if x.id == instance else x for x in pod.instances]
        if self._weigh(pod) > pod.memory_limit:
            # The kernel ends the whole container, which starts again empty.
            self.out_of_memory += 1
            self._hold(pod, [])
            self.update(pod, ready_since=None, unready_since=self._agenda.now, serving=False)
            self._agenda.after(self._times.boot, partial(self._boot, pod))
            self._agenda.after(0, partial(self.on_change, pod.record.node))

    def _hold(self, pod: LauncherPod, instances: list[Instance]) -> None:
        if pod.exists:
            pod.instances = instances
            self._weigh(pod)
            self._agenda.after(self._times.signature_lag, partial(self._sign, pod))

    def _weigh(self, pod: LauncherPod) -> int:
        """Returns the memory that its sleepers take."""
        models, namespace = self._cluster.inventory.server_configs, pod.record.namespace
        asleep = (models[Ref(namespace, x.model)] for x in pod.instances if x.state == "asleep")
        used = sum(each.preload.sleep_memory or 0 for each in asleep)
        before, pod.memory = pod.memory, max(int(min(used, pod.memory_limit)), _request(pod))
        self.memory.add(pod.memory - before)
        return used

    def _sign(self, pod: LauncherPod) -> None:
        digest = signature(each.id for each in pod.instances) if pod.instances else ""
        models = Models.SOME if digest else Models.NONE
        if pod.exists and (pod.record.models, pod.record.signature) != (models, digest):
            self.update(pod, models=models, signature=digest)

    def _schedule(self, pod: LauncherPod) -> None:
        node = self._cluster.types.nodes[pod.record.node]
        placed = (x for x in self.on(node.name) if x.record.scheduled_at is not None)
        if _request(pod) + sum(map(_request, placed)) > node.allocatable.get(MEMORY, math.inf):
            self.update(pod, unschedulable="1 Insufficient memory.")
            return
        self.update(pod, unschedulable="", scheduled_at=self._agenda.now)
        self.number.add(1)
        self._weigh(pod)
        self._agenda.after(self._times.boot, partial(self._boot, pod))

    def _boot(self, pod: LauncherPod) -> None:
        if pod.exists:
            self.update(pod, ready_since=self._agenda.now, unready_since=None)
            self._agenda.after(self._times.signature_lag, partial(self._sign, pod))
            self.on_change(pod.record.node)


def _request(pod: LauncherPod) -> int:
    return memory_of(pod.record.requests)


def launcher_record(body: Json, namespace: str) -> Launcher:
    metadata = body["metadata"] | {"namespace": namespace}
    record = decode_pod(msgspec.json.encode(body | {"metadata": metadata}))
    assert isinstance(record, Launcher)
    return record
