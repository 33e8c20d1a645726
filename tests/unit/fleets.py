"""Small modelled fleets for the tests of preloading, and what they ask of the engine."""

from controller.allocation.preloading.desired import SpareId
from controller.model import names
from controller.model.names import Ref
from controller.reporting.rollouts import staging_of
from controller.reporting.spares import survey_spares
from controller.sandbox import objects
from tests.unit import builders
from tests.unit.modelled_pool import ModelledPool

BOTH = ("dra", "random")


def options(model, utilization=0.85, more=""):
    return f"--model {model} --enable-sleep-mode --gpu-memory-utilization {utilization} {more}"


class Fleet(ModelledPool):
    """Nodes n0, n1, ... with config `c` in namespace `ns`, and one launcher on each by policy."""

    def __init__(self, nodes=1, gpus=2, order="dra", *, memory="1Ti", labels=None, **given):
        config = {name: given.pop(name) for name in ("limit", "instances") if name in given}
        notes = given.pop("notes", {})
        super().__init__(gpu_order=order, **given)
        for number in range(nodes):
            self.set_node(f"n{number}", labels, gpus=gpus, resources={"memory": memory})
        self.tenant("ns", **config, **notes)
        self.start()

    def tenant(self, namespace, config="c", launchers=1, match=None, **given):
        self.config(config, namespace, **given)
        self.put(builders.policy(f"p-{config}", {config: launchers}, match, namespace=namespace))

    def config(
        self, name="c", namespace="ns", *, image="one", limit="48Gi", instances=1, cpu=0, **notes
    ):
        requests = {"memory": "1Gi"} | ({"cpu": cpu} if cpu else {})
        self.set_config(
            {names.OURS + key.replace("_", "-"): str(value) for key, value in notes.items()},
            name=name,
            namespace=namespace,
            image=image,
            container={"resources": {"requests": requests, "limits": {"memory": limit}}},
            max_instances=instances,
        )

    @property
    def room(self):
        return self.engine.leader_loop.context.allocator.sleepers

    def spares(self, model, namespace="ns"):
        ref = Ref(namespace, model)
        return survey_spares(self.room, [ref], self.now)[ref]

    def available(self, model, namespace="ns", staged=False):
        return self.room.index.total(SpareId(Ref(namespace, model), staged)).available

    def why(self, model, namespace="ns"):
        return self.spares(model, namespace).why_missing

    def size(self, model):
        return self.cluster.profiles.of(self.cluster.inventory.server_configs["ns", model]).size

    def staging(self):
        return staging_of(self.cluster, Ref("ns", "c"), self.engine.leader_loop.context.counts)

    def asleep(self, namespace="ns"):
        """The sorted names of the models that really sleep, one for each sleeper."""
        return sorted(x.model for pod, x in self.sleepers() if pod.record.namespace == namespace)

    def nodes_of(self, model):
        return sorted({pod.record.node for pod, _ in self.sleepers(model)})

    def in_mid_load(self, model=None):
        """Waits until a preloader has created its instance, and returns the preloader."""
        self.until(lambda: self.instances(model, "loading"))
        return next(x for x in self.preloaders() if model in (None, x.job.model.name))

    def reasons_of_deletes(self):
        return [why.name for _, why in self.deleted]

    def hostname(self, *nodes):
        return f"{objects.HOSTNAME} in ({','.join(nodes)})"
