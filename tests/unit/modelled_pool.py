"""A Pool in which kubelets, the scheduler, the binder and preloaders act by themselves."""

import math
from dataclasses import replace

from msgspec import structs

from controller.engine.context import Setup
from controller.model import names
from controller.model.names import Ref
from controller.model.occupants import Occupant
from controller.model.preloaders import Preloader
from controller.model.quantity import UNIT
from controller.model.server_configs import decode_server_config
from controller.sandbox import objects
from controller.simulation.loads import Arrival
from controller.simulation.scenario import Scenario, Traits
from controller.simulation.world import World
from tests.support.launchers import with_options
from tests.unit import builders
from tests.unit.pool import GIB, Pool


class ModelledPool(Pool):
    def __init__(self, scenario=None, *, gpu_order=None, now=builders.NOW, **options):
        given = scenario or Scenario([], [], [], [])
        given = replace(
            given, gpu_order=gpu_order or given.gpu_order, options=replace(given.options, **options)
        )
        self.world = World(given, Setup(release="test"), now)
        self._attach(self.world.store, self.world.api)
        self._held, self.jobs = {}, []
        self.store.watchers.append(self._note_job)

    def _note_job(self, old, new):
        if isinstance(new, Preloader) and not old:
            self.jobs.append(new.job)

    # Objects

    def set_node(self, name, labels=None, *, gpus=0, resources=None, drained=False, **spec):
        node = builders.node(name, {objects.GPU: gpus, **(resources or {})}, labels, **spec)
        self.world.put_node(structs.replace(node, draining=drained))

    def set_model(self, name, options=None, config="c", namespace="ns", port=8005, **annotations):
        """`sleep_memory="8Gi"` gives it our annotation `sleep-memory`."""
        options = options or f"--model {name} --enable-sleep-mode --gpu-memory-utilization 0.85"
        item = with_options(objects.server_config(name, config, port, options), **annotations)
        self.world.put_model(model := decode_server_config(builders.encoded(item, namespace)))
        return model

    def set_truth(self, model, namespace="ns", *, gibibytes=0, **traits):
        """For the instances that are loaded from now on. `load=math.inf` makes them hang."""
        self.world.hardware.traits[Ref(namespace, model)] = Traits(int(gibibytes * GIB), **traits)

    def set_times(self, **seconds):
        self.world.hardware.times = self.world.hardware.times._replace(**seconds)

    # Workloads

    def arrive(self, model, seconds=math.inf, *, namespace="ns", gpus=0):
        """Returns the Visit of a requester that serves so long, or else until `leave`."""
        return self.world.requesters.arrive(Arrival(self.now, Ref(namespace, model), seconds, gpus))

    def leave(self, visit):
        assert visit.wait is not None and visit.arrival.duration == math.inf
        self.world.requesters.leave(visit)

    def serve(self, model, **given):
        """A requester arrives, is served, and leaves. Returns its Visit."""
        visit = self.arrive(model, **given)
        self.until(lambda: visit.wait is not None)
        self.leave(visit)
        self.after(5)
        return visit

    def add_other_pod(self, node, gibibytes=0, *, cpus=0, gpus=0):
        """Returns a Pod of another workload. Under DRA, its GPUs show in a ResourceClaim."""
        amounts = {"cpu": cpus * UNIT, "memory": gibibytes * GIB, "pods": UNIT}
        if not self.world.has_dra:
            amounts[names.NVIDIA_GPU] = gpus * UNIT
        requests = tuple(sorted((name, amount) for name, amount in amounts.items() if amount))
        pod = Occupant(f"other{next(self._versions)}", "batch", requests, created=self.now)
        self._held[pod.uid] = node, self.world.scheduler.take(node, gpus, pod.uid)
        assert self._held[pod.uid][1] is not None, "too few GPUs are free"
        self.other_pods.setdefault(node, []).append(pod)
        self.world.launchers.weigh(node)
        return pod

    def remove_other_pod(self, pod):
        node, gpus = self._held.pop(pod.uid)
        self.other_pods[node].remove(pod)
        self.world.scheduler.release(node, gpus)
        self.world.launchers.schedule(node)

    # Faults

    def kill(self, launcher, instance):
        self.world.launchers.set_state(launcher, instance.id, "stopped")

    def break_nvidia_smi(self, node):
        self.world.preloaders.node_faults[node] = (
            "nvidia-smi failed: Driver/library version mismatch"
        )

    def repair(self, node):
        del self.world.preloaders.node_faults[node]

    def force_delete(self, preloader):
        """Its GPUs are free at once, and its instances stay."""
        self.remove(preloader)

    def preempt(self, preloader):
        """The scheduler deletes it with a grace period."""
        self.store.update(preloader, terminating=True)

    def lose_metrics_api(self):
        self.api.measure = None

    # Driving

    def after(self, seconds):
        seen = len(self.events)
        super().after(seconds)
        self.world.note(self.events[seen:])

    def until(self, condition, within=3600):
        """Lets time pass, a second at a time, and returns the condition's first true value."""
        deadline = self.now + within
        while not (value := condition()):
            assert self.now < deadline, "it did not happen"
            self.after(1)
        return value

    # Looking at the truth

    def instances(self, model=None, state=None):
        """Returns pairs of a LauncherPod and an Instance in it."""
        return [
            (pod, each)
            for pod in self.world.launchers.by_name.values()
            for each in pod.instances
            if model in (None, each.model) and state in (None, each.state)
        ]

    def preloaders(self):
        return [each.record for each in self.world.preloaders.pods.values()]

    def sleepers(self, model=None):
        return self.instances(model, "asleep")
