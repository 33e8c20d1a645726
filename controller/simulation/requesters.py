"""Modelled requesters, and FMA's binder, whose choice of a launcher is the sandbox's."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import Random

from msgspec import structs

from controller.engine.changes import Record
from controller.launcher.hashing import config_hash
from controller.launcher.model_specs import model_spec
from controller.launcher.template import Template, build_template, launcher_pod
from controller.launcher.versions import version_named
from controller.model.charges import Charge
from controller.model.configs import Config
from controller.model.fields import InvalidError
from controller.model.instances import Binding
from controller.model.names import Ref
from controller.model.placements import Placement
from controller.model.requesters import InactiveRequester, Requester
from controller.model.server_configs import ServerConfig
from controller.reporting.starts import Path
from controller.sandbox.instances import Instance, choose, pool_port
from controller.simulation.launchers import LauncherPod, LauncherPods
from controller.simulation.loads import Arrival
from controller.simulation.scenario import Scenario, Traits
from controller.simulation.scheduler import NO_GPUS, Scheduler, unselective
from controller.simulation.store import Store, gpu_requests

# Until the binder repeats a wake, or a Deployment replaces a requester.
_RETRY_SECONDS = 5.0


@dataclass(eq=False)
class Visit:
    """One replica, from its arrival to its end. After a failed load it has a new requester."""

    arrival: Arrival
    pod: Requester
    gpus: tuple[str, ...] = ()
    launcher: LauncherPod | None = None
    share: float = 1.0
    """The part of each GPU that it has."""
    gpu_wait: float | None = None
    """The seconds until it first had a node."""
    path: Path = Path.HOT
    wait: float | None = None
    failed: bool = False
    """Whether a load or a wake for it found too little of a GPU free."""
    cause: str = ""
    """Why the controller says that it was not hot."""


class Requesters:
    def __init__(
        self, store: Store, launchers: LauncherPods, scheduler: Scheduler, scenario: Scenario
    ) -> None:
        self.visits: dict[str, Visit] = {}  # by the UID of their latest requester
        self.unserved = self.misses = 0
        self.fma_version = version_named(scenario.options.fma_version)
        self._store, self._clock = store, store.clock
        self._launchers, self._scheduler, self._scenario = launchers, scheduler, scenario
        self._random = Random(f"{scenario.seed} binder")
        self._pending: dict[Placement, deque[Visit]] = {}
        self._on_node: dict[str, list[Visit]] = {}
        self._templates: dict[Ref, tuple[Template, Config]] = {}
        launchers.on_change = self._look_at
        store.watchers.append(self._watch)

    def arrive(self, arrival: Arrival) -> Visit:
        visit = Visit(arrival, self._new_pod(arrival))
        self.unserved += 1
        self._create(visit)
        return visit

    def leave(self, visit: Visit) -> None:
        """Deletes a requester that is on a node. Its instance sleeps, or goes if it has stopped."""
        node, pod = visit.pod.node, visit.launcher
        self._on_node[node].remove(visit)
        self._store.remove(visit.pod)
        if pod and pod.exists and pod.record.binding:
            instance = pod.instance(pod.record.binding.id)
            self._launchers.update(pod, requester="", binding=None, serving=False)
            if instance and instance.state == "stopped":
                self._launchers.drop(pod, instance.id)
            elif instance:
                self._launchers.set_state(pod, instance.id, "asleep")
        self._scheduler.release(node, visit.gpus, visit.share)
        visit.launcher = None
        self._look_at(node)
        self.retry_pending()

    def retry_pending(self) -> None:
        """Schedules the requesters that wait, once GPUs have been freed."""
        for line in sorted(filter(None, self._pending.values()), key=lambda x: x[0].arrival.time):
            while line and self._place(line[0]):
                line.popleft()

    def placement(self, model: Ref, gpus: int = 0) -> Placement:
        """Returns how a model's requesters are scheduled, by default as its launchers are."""
        stored = self._store.get(ServerConfig, *model)
        given = self._scenario.traits.get(model, Traits()).placement
        if given is None and stored and stored.config_ref in self._templates:
            own = self._launchers.placement(self._templates[stored.config_ref][0])
            given = structs.replace(own, gpus=0, fraction=0.0, gpu_mebibytes=0, pod_charge=Charge())
        given = given or Placement()
        given = structs.replace(given, gpus=gpus or given.gpus or (stored.gpus if stored else 1))
        return unselective(given) if self._scenario.selects_any_node else given

    def _new_pod(self, arrival: Arrival) -> Requester:
        name, (namespace, model) = f"requester-{self._clock.number()}", arrival.model
        placement = self.placement(arrival.model, arrival.gpus)
        has_claims = self._scenario.gpu_order == "dra"
        requests = gpu_requests(0 if has_claims or placement.shares_gpus else placement.gpus)
        pod = Requester(namespace, "", name, name, model, placement=placement)
        return structs.replace(pod, requests=requests, has_claims=has_claims)

    def _create(self, visit: Visit) -> None:
        self.visits[visit.pod.uid] = visit
        if not self._place(visit):
            now = self._clock.now
            self._store.put(InactiveRequester(visit.pod, now, waiting=NO_GPUS, unschedulable=True))
            self._pending.setdefault(visit.pod.placement, deque()).append(visit)

    def _recreate(self, visit: Visit) -> None:
        del self.visits[visit.pod.uid]
        visit.pod = self._new_pod(visit.arrival)
        self._create(visit)

    def _place(self, visit: Visit) -> bool:
        pod, now, gpus = visit.pod, self._clock.now, visit.pod.placement.gpus
        if (node := self._scheduler.place(pod.model, pod.placement)) is None:
            return False
        if visit.gpu_wait is None:
            visit.gpu_wait = now - visit.arrival.time
        visit.pod = self._store.put(structs.replace(pod, node=node.name, scheduled_at=now))
        visit.share = pod.placement.share_on(node)
        visit.gpus = (
            self._scheduler.take(node.name, gpus, pod.uid, pod.model, (), visit.share) or ()
        )
        self._on_node.setdefault(node.name, []).append(visit)
        self._bind(visit)
        return True

    def _watch(self, old: Record | None, new: Record | None) -> None:
        if isinstance(old, Config):
            self._templates.pop(old.meta.ref, None)
        if isinstance(new, Config):
            with suppress(InvalidError):
                template = build_template(new, self._scenario.options.accelerators)
                self._templates[new.meta.ref] = template, new
        if isinstance(new, ServerConfig) and isinstance(old, ServerConfig):
            self._drop_outdated(old, new)
        if isinstance(new, Config | ServerConfig):
            for node in self._on_node:
                self._clock.after(0, partial(self._look_at, node))

    def _drop_outdated(self, old: ServerConfig, new: ServerConfig) -> None:
        """Deletes a model's sleepers if its `modelServerConfig` was edited."""
        for pod in self._launchers.by_name.values() if old.digest != new.digest else ():
            for each in pod.instances if pod.record.config_hash else ():
                if (pod.record.namespace, each.model) == new.ref and each.state == "asleep":
                    self._launchers.drop(pod, each.id)

    def _look_at(self, node: str) -> None:
        for visit in list(self._on_node.get(node, ())):
            pod = visit.launcher
            if pod and not pod.exists:
                visit.launcher = pod = None
            if visit.wait is None and pod is None:
                self._bind(visit)
            elif visit.wait is None and pod and pod.record.ready:
                self._start(visit, pod)

    def _bind(self, visit: Visit) -> None:
        requester, launchers = visit.pod, self._launchers
        model = self._store.get(ServerConfig, *requester.model)
        if not (model and model.config_ref in self._templates):
            return
        (template, config), version = self._templates[model.config_ref], self.fma_version
        if (spec := model_spec(model, config.ports)) is None:
            return
        current = requester.namespace, config_hash(template.hashes[version.name], requester.node)
        idle = [
            each
            for each in launchers.on(requester.node)
            if each.record.idle and (each.record.namespace, each.record.config_hash) == current
        ]
        self._random.shuffle(idle)
        ready = {each.record.name: each.instances for each in idle if each.record.ready}
        # No instance has port 0, so under a pool none is a victim for its port.
        wanted = Instance(spec.instance_id(visit.gpus), 0 if config.ports else spec.port)
        choice = choose(ready, wanted, config.max_instances)
        kept = [x for x in ready[choice.launcher] if x not in choice.victims] if choice else []
        port = pool_port(config.ports, kept, wanted) or spec.port
        binding = Binding(wanted.id, model.name, visit.gpus, model.options_on(port))
        bind = {"requester": f"{requester.uid} {requester.name}", "binding": binding}
        if choice:
            visit.launcher = launchers.by_name[choice.launcher]
            for victim in choice.victims:
                launchers.drop(visit.launcher, victim.id)
            launchers.update(visit.launcher, **bind)
        elif idle:
            visit.path = Path.COLD
            return
        else:
            visit.path, name = Path.COLD, f"launcher-{self._clock.number()}"
            body = launcher_pod(template, requester.node, requester.node, name, version)
            record = self._store.new_launcher(body, requester.namespace, template)
            self._store.put(structs.replace(record, **bind))
            visit.launcher = launchers.by_name[name]
        visit.pod = self._store.update(requester, gpus=visit.gpus)
        if choice:
            self._start(visit, visit.launcher)

    def _start(self, visit: Visit, pod: LauncherPod) -> None:
        if pod is not visit.launcher or not (binding := pod.record.binding):
            return
        serve = partial(self._serve, visit, pod)
        if (instance := pod.instance(binding.id)) is None:
            visit.path = Path.WARM if visit.path is Path.HOT else visit.path
            new = Instance(binding.id, binding.port, model=binding.model, gpus=visit.gpus)
            self._launchers.load(pod, new, binding.options, serve)
        elif instance.state == "asleep" and self._launchers.fits(pod, instance):
            self._launchers.set_state(pod, binding.id, "awake")
            self._clock.after(pod.models[binding.id].wake, serve)
        elif instance.state == "asleep":
            visit.failed = True
            self._clock.after(self._retry_delay(visit), partial(self._start, visit, pod))
        elif instance.state == "stopped":
            self._launchers.drop(pod, instance.id)
            self._start(visit, pod)

    def _retry_delay(self, visit: Visit) -> float:
        """Returns a delay that grows with the wait, so that a hopeless start takes few events."""
        return max(_RETRY_SECONDS, (self._clock.now - visit.arrival.time) / 200)

    def _serve(self, visit: Visit, pod: LauncherPod) -> None:
        binding = pod.record.binding
        instance = pod.instance(binding.id) if binding and pod is visit.launcher else None
        if visit.wait is None and instance and instance.state == "stopped":
            visit.failed = True
            self.leave(visit)
            self._clock.after(self._retry_delay(visit), partial(self._recreate, visit))
        elif visit.wait is None and instance and instance.state == "awake":
            visit.wait = self._clock.now - visit.arrival.time
            self.unserved -= 1
            if visit.path is not Path.HOT:
                self.misses += 1
            self._launchers.update(pod, serving=True)
            visit.pod = self._store.update(visit.pod, ready_since=self._clock.now)
            self._clock.after(visit.arrival.duration, partial(self.leave, visit))
