"""Modelled requesters, and FMA's binder, whose choice of a launcher is the sandbox's."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from random import Random

from msgspec import structs

from controller.launcher.model_specs import model_spec
from controller.launcher.template import launcher_pod, memory_limit
from controller.model.instances import Binding
from controller.model.placements import Placement
from controller.model.requesters import InactiveRequester, Requester
from controller.reporting.starts import Path
from controller.sandbox.instances import Instance, choose
from controller.simulation.agenda import Agenda
from controller.simulation.launchers import LauncherPod, LauncherPods, launcher_record
from controller.simulation.loads import Arrival
from controller.simulation.scenario import Scenario
from controller.simulation.scheduler import Scheduler


@dataclass(eq=False)
class Visit:
    """One requester, from its arrival to its end."""

    arrival: Arrival
    record: Requester | InactiveRequester | None = None
    gpus: tuple[str, ...] = ()
    launcher: LauncherPod | None = None
    path: Path = Path.HOT
    wait: float | None = None
    cause: str = ""
    """Why the controller says that it was not hot."""


class Requesters:
    def __init__(
        self, agenda: Agenda, launchers: LauncherPods, scheduler: Scheduler, scenario: Scenario
    ) -> None:
        self.visits: dict[str, Visit] = {}  # by UID
        self.unserved = 0
        self._agenda, self._launchers, self._scheduler = agenda, launchers, scheduler
        self._cluster, self._times = agenda.engine.cluster, scenario.times
        self._random = Random(f"{scenario.seed} binder")
        self._pending: dict[int, deque[Visit]] = {}  # by number of GPUs
        self._on_node: dict[str, list[Visit]] = {}
        launchers.on_change = self._look_at

    def arrive(self, arrival: Arrival) -> None:
        name, (namespace, model) = f"requester-{self._agenda.number()}", arrival.model
        gpus = arrival.gpus or self._cluster.inventory.server_configs[arrival.model].gpus
        pod = Requester(namespace, "", name, name, model, placement=Placement(gpus))
        self.visits[name] = visit = Visit(arrival)
        self.unserved += 1
        if not self._place(visit, pod):
            self._show(visit, InactiveRequester(pod, self._agenda.now, waiting="Insufficient GPUs"))
            self._pending.setdefault(gpus, deque()).append(visit)

    def retry_pending(self) -> None:
        """For when GPUs have been freed."""
        for line in sorted(filter(None, self._pending.values()), key=lambda x: x[0].arrival.time):
            while line and self._place(line[0], _pod(line[0])):
                line.popleft()

    def _place(self, visit: Visit, pod: Requester) -> bool:
        if (node := self._scheduler.place(pod.model, pod.placement.gpus)) is None:
            return False
        self._show(visit, structs.replace(pod, node=node, scheduled_at=self._agenda.now))
        visit.gpus = self._scheduler.take(node, pod.placement.gpus, pod.model) or ()
        self._on_node.setdefault(node, []).append(visit)
        self._bind(visit)
        return True

    def _show(self, visit: Visit, record: Requester | InactiveRequester | None) -> None:
        old, visit.record = visit.record, record
        self._agenda.change(old, record)

    def _look_at(self, node: str) -> None:
        for visit in list(self._on_node.get(node, ())):
            pod = visit.launcher
            if pod and not pod.exists:
                visit.launcher = pod = None
            if visit.wait is None and pod is None:
                self._bind(visit)
            elif visit.wait is None and pod and pod.record.ready:
                self._start(visit)

    def _bind(self, visit: Visit) -> None:
        requester, launchers = _pod(visit), self._launchers
        model = self._cluster.inventory.server_configs[requester.model]
        template, spec = self._cluster.revisions[model.config_ref].template, model_spec(model)
        assert template and spec
        idle = [
            each.record
            for each in launchers.on(requester.node)
            if each.record.idle and each.record.template_hash == template.hash
        ]
        self._random.shuffle(idle)
        ready = {x.name: launchers.by_name[x.name].instances for x in idle if x.ready}
        wanted = Instance(spec.instance_id(visit.gpus), spec.port)
        binding = Binding(wanted.id, model.name, visit.gpus, model.options)
        bind = {"requester": f"{requester.uid} {requester.name}", "binding": binding}
        if choice := choose(ready, wanted, self._cluster.configs[model.config_ref].max_instances):
            visit.launcher = launchers.by_name[choice.launcher]
            for victim in choice.victims:
                launchers.drop(visit.launcher, victim.id)
            launchers.update(visit.launcher, **bind)
        elif idle:
            visit.path = Path.COLD
            return
        else:
            visit.path, name = Path.COLD, f"launcher-{self._agenda.number()}"
            body = launcher_pod(template, requester.node, requester.node, name)
            record = structs.replace(launcher_record(body, requester.namespace), **bind)
            visit.launcher = launchers.create(record, memory_limit(template))
        self._show(visit, structs.replace(requester, gpus=visit.gpus))
        if choice:
            self._start(visit)

    def _start(self, visit: Visit) -> None:
        pod, model = visit.launcher, self._cluster.inventory.server_configs[visit.arrival.model]
        assert pod and pod.record.binding
        wanted, serve = pod.record.binding.id, partial(self._serve, visit, pod)
        if (instance := pod.instance(wanted)) is None:
            visit.path = Path.WARM if visit.path is Path.HOT else visit.path
            new = Instance(wanted, model.port, model=model.name, gpus=visit.gpus)
            self._launchers.load(pod, new, serve)
        elif instance.state == "asleep":
            self._launchers.set_state(pod, wanted, "awake")
            self._agenda.after(self._times.wake, serve)

    def _serve(self, visit: Visit, pod: LauncherPod) -> None:
        binding = pod.record.binding
        instance = pod.instance(binding.id) if binding and pod is visit.launcher else None
        if visit.wait is None and instance and instance.state == "awake":
            visit.wait = self._agenda.now - visit.arrival.time
            self.unserved -= 1
            self._launchers.update(pod, serving=True)
            self._show(visit, structs.replace(_pod(visit), ready_since=self._agenda.now))
            self._agenda.after(visit.arrival.duration, partial(self._leave, visit))

    def _leave(self, visit: Visit) -> None:
        node, pod = _pod(visit).node, visit.launcher
        self._on_node[node].remove(visit)
        self._show(visit, None)
        if pod and pod.record.binding:
            instance = pod.record.binding.id
            self._launchers.update(pod, requester="", binding=None, serving=False)
            self._launchers.set_state(pod, instance, "asleep")
        self._scheduler.release(node, visit.gpus)
        visit.launcher = None
        self._look_at(node)
        self.retry_pending()


def _pod(visit: Visit) -> Requester:
    assert visit.record
    return visit.record.pod if isinstance(visit.record, InactiveRequester) else visit.record
