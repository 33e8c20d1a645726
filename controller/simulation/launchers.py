"""Modelled launcher Pods: they boot, hold instances, sign them, and run out of memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from controller.allocation.fit import memory_of
from controller.engine.changes import Record
from controller.launcher.template import Template, memory_limit
from controller.model.names import Ref
from controller.model.nodes import Node
from controller.model.placements import Placement
from controller.model.pods import Launcher, Models
from controller.model.quantity import GIB
from controller.sandbox.instances import Instance, State, signature
from controller.simulation.hardware import Hardware, Model
from controller.simulation.scheduler import keeps_off, placement_in, refusal, unselective
from controller.simulation.store import Store
from controller.simulation.virtual_clock import Gauge

_EMPTY_LAUNCHER = GIB * 6 // 10


@dataclass(eq=False)
class LauncherPod:
    record: Launcher
    memory_limit: float
    instances: list[Instance] = field(default_factory=list)
    models: dict[str, Model] = field(default_factory=dict)  # by instance ID
    pinned: dict[str, int] = field(default_factory=dict)
    """The host memory of each instance that has slept. It keeps that once it is awake again."""
    memory: int = 0
    """Its request, or what its instances take if that is more."""
    exists: bool = True

    def instance(self, wanted: str) -> Instance | None:
        return next((each for each in self.instances if each.id == wanted), None)


class LauncherPods:
    def __init__(self, store: Store, hardware: Hardware, *, any_node: bool) -> None:
        self.by_name: dict[str, LauncherPod] = {}
        self.number, self.memory = Gauge(store.clock), Gauge(store.clock)
        self.out_of_memory = 0
        self.on_change: Callable[[str], None] = lambda node: None
        """Is called with a node when a launcher there boots, restarts, hides, shows or goes."""
        self._store, self._clock, self._hardware = store, store.clock, hardware
        self._any_node = any_node
        self._placements: dict[str, Placement] = {}  # by template hash
        store.watchers.append(self._watch)

    def on(self, node: str) -> list[LauncherPod]:
        return [self.by_name[each.name] for each in self._store.launchers_on(node)]

    def placement(self, template: Template) -> Placement:
        """Returns the tolerations and selectors of a template's launchers."""
        if template.hash not in self._placements:
            found = placement_in(template.pod)
            self._placements[template.hash] = unselective(found) if self._any_node else found
        return self._placements[template.hash]

    def update(self, pod: LauncherPod, **fields: Any) -> None:
        self._store.update(pod.record, **fields)

    def load(
        self, pod: LauncherPod, instance: Instance, options: str, then: Callable[[], None]
    ) -> None:
        """Loads an instance, which stops if it does not fit. Calls `then` whatever became of it."""
        instance = instance._replace(created=self._clock.now, state="loading")
        model = self._hardware.model(Ref(pod.record.namespace, instance.model), options)

        def finish() -> None:
            if pod.exists and instance in pod.instances:
                works = self.fits(pod, instance) and not model.error
                self.set_state(pod, instance.id, "awake" if works else "stopped")
            then()

        pod.models[instance.id] = model
        self._hold(pod, [*pod.instances, instance])
        self._clock.after(model.load, finish)

    def fits(self, pod: LauncherPod, instance: Instance) -> bool:
        """Whether the other instances leave enough of each of its GPUs for it to be awake."""
        node = pod.record.node
        for gpu in instance.gpus:
            others = [
                (each.state, launcher.models[each.id])
                for launcher in self.on(node)
                for each in launcher.instances
                if gpu in each.gpus and each is not instance and each.state in ("awake", "asleep")
            ]
            awake = [x.utilization for state, x in others if state == "awake" or not x.frees_gpu]
            most = self._hardware.most_sleepers(node, pod.models[instance.id].utilization, *awake)
            if len(others) - len(awake) > most:
                return False
        return True

    def drop(self, pod: LauncherPod, instance: str) -> None:
        self._hold(pod, [each for each in pod.instances if each.id != instance])

    def set_state(self, pod: LauncherPod, instance: str, state: State) -> None:
        if state == "asleep" and pod.instance(instance) and pod.models[instance].frees_gpu:
            pod.pinned[instance] = pod.models[instance].size
        if sum(pod.pinned.values()) <= pod.memory_limit:
            self._hold(
                pod, [x._replace(state=state) if x.id == instance else x for x in pod.instances]
            )
            return
        # The kernel ends the whole container, which starts again empty.
        self.out_of_memory += 1
        self._hold(pod, [])
        unready = {"ready_since": None, "unready_since": self._clock.now, "serving": False}
        self.update(pod, restarts=pod.record.restarts + 1, out_of_memory=True, **unready)
        self._clock.after(self._hardware.times.boot, partial(self._boot, pod))
        self._clock.after(0, partial(self.on_change, pod.record.node))

    def measure(self, launcher: Launcher) -> int:
        """Returns the memory that the metrics API shows for a launcher."""
        return sum(self.by_name[launcher.name].pinned.values()) or _EMPTY_LAUNCHER

    def weigh(self, node: str) -> None:
        """Brings the account of a node's memory and GPUs up to date."""
        memory, sleepers = 0, list[tuple[str, str]]()
        for pod in self.on(node):
            memory += (used := sum(pod.pinned.values()))
            asleep = (gpu for x in pod.instances if x.state == "asleep" for gpu in x.gpus)
            sleepers += ((pod.record.namespace, gpu) for gpu in asleep)
            if pod.record.scheduled_at is not None:
                before, pod.memory = pod.memory, max(used, memory_of(pod.record.requests))
                self.memory.add(pod.memory - before)
        self._hardware.note(node, memory, sleepers)

    def schedule(self, node: str) -> None:
        """Starts those of a node's pending launchers that fit it."""
        for pod in [each for each in self.on(node) if each.record.scheduled_at is None]:
            if not (why := self._refusal(pod.record)):
                now, name = self._clock.now, pod.record.name
                self.update(pod, unschedulable="", scheduled_at=now, address=name)
                self._clock.after(self._hardware.times.boot, partial(self._boot, pod))
            elif why != pod.record.unschedulable:
                self.update(pod, unschedulable=why)
        self.weigh(node)

    def _refusal(self, pod: Launcher) -> str:
        node, template = self._store.get(Node, "", pod.node), self._store.templates.get(pod.uid)
        why = node and template and keeps_off(node, self.placement(template))
        return why or refusal(self._store, pod)

    def _watch(self, old: Record | None, new: Record | None) -> None:
        for record, sign in ((old, -1), (new, 1)):
            if isinstance(record, Launcher) and record.scheduled_at is not None:
                self.number.add(sign)
        if isinstance(new, Launcher) and isinstance(old, Launcher):
            self.by_name[new.name].record = new
            if old.config_hash != new.config_hash:
                self._clock.after(0, partial(self.on_change, new.node))
        elif isinstance(new, Launcher):
            template = self._store.templates.get(new.uid)
            limit = memory_limit(template) if template else math.inf
            self.by_name[new.name] = LauncherPod(new, limit)
            self.schedule(new.node)
        elif isinstance(old, Launcher):
            pod = self.by_name.pop(old.name)
            pod.exists = False
            self.memory.add(-pod.memory)
            self.schedule(old.node)
            self.on_change(old.node)

    def _hold(self, pod: LauncherPod, instances: list[Instance]) -> None:
        if pod.exists:
            alive = {each.id for each in instances if each.state != "stopped"}
            pod.instances = instances
            pod.pinned = {name: size for name, size in pod.pinned.items() if name in alive}
            self.weigh(pod.record.node)
            self._clock.after(self._hardware.times.signature_lag, partial(self._sign, pod))

    def _sign(self, pod: LauncherPod) -> None:
        stopped = [each.id for each in pod.instances if each.state == "stopped"]
        digest = signature((each.id for each in pod.instances), stopped) if pod.instances else ""
        models = Models.SOME if digest else Models.NONE
        if pod.exists and (pod.record.models, pod.record.signature) != (models, digest):
            self.update(pod, models=models, signature=digest)

    def _boot(self, pod: LauncherPod) -> None:
        if pod.exists:
            self.update(pod, ready_since=self._clock.now, unready_since=None)
            self._clock.after(self._hardware.times.signature_lag, partial(self._sign, pod))
            self.on_change(pod.record.node)
