"""A modelled kube-scheduler, with a device plugin or DRA."""

from random import Random

from controller.allocation.fit import is_being_emptied
from controller.model import affinity
from controller.model.devices import DeviceClaim
from controller.model.names import Ref
from controller.sandbox.objects import gpu_uuid
from controller.simulation.agenda import Agenda
from controller.simulation.launchers import LauncherPods
from controller.simulation.scenario import Scenario


class Scheduler:
    def __init__(
        self, agenda: Agenda, launchers: LauncherPods, gpus: dict[str, int], scenario: Scenario
    ) -> None:
        self.selected: dict[Ref | None, set[str]] = {}
        """The GPUs of each model's DeviceClass, and under None of the uncrowded one."""
        self.gpus = {node: [gpu_uuid(node, x) for x in range(n)] for node, n in gpus.items()}
        self._agenda, self._launchers, self._order = agenda, launchers, scenario.gpu_order
        self._random = Random(f"{scenario.seed} scheduler")
        self._claims: dict[tuple[str, ...], DeviceClaim] = {}  # by their GPUs
        self._free = {node: set(uuids) for node, uuids in self.gpus.items()}

    def place(self, model: Ref, gpus: int) -> str | None:
        """Returns one of the nodes that a requester's affinity scores highest."""
        weights, nodes = affinity.weights(model.name), self._agenda.engine.cluster.types.nodes
        scores = {
            node: sum(
                weights.get(label, 0)
                for pod in self._launchers.on(node)
                if pod.record.namespace == model.namespace and not pod.record.requester
                for label in pod.record.steering_labels
            )
            for node, free in self._free.items()
            if len(free) >= gpus and not is_being_emptied(nodes[node])
        }
        best = max(scores.values(), default=None)
        return self._random.choice([x for x in scores if scores[x] == best]) if scores else None

    def take(
        self, node: str, count: int, model: Ref | None = None, exactly: tuple[str, ...] = ()
    ) -> tuple[str, ...] | None:
        """Returns the GPUs in the node's order, or None if it cannot give them.

        Under DRA, a requester's claim tries its `model`'s class, and a preloader's names GPUs.
        """
        free = [gpu for gpu in self.gpus[node] if gpu in self._free[node]]
        choices = [free]
        if self._order == "random":
            choices = [self._random.sample(free, len(free))]
        elif self._order == "dra" and exactly:
            choices = [[gpu for gpu in free if gpu in exactly]]
        elif self._order == "dra" and model:
            classes = (self.selected.get(each, ()) for each in (model, None))
            choices = [*([gpu for gpu in free if gpu in each] for each in classes), free]
        if (chosen := next((x[:count] for x in choices if len(x) >= count), None)) is None:
            return None
        self._free[node].difference_update(chosen)
        self._claim(node, given := tuple(gpu for gpu in free if gpu in chosen), model is None)
        return given

    def release(self, node: str, gpus: tuple[str, ...]) -> None:
        self._free[node].update(gpus)
        if claim := self._claims.pop(gpus, None):
            self._agenda.change(claim, None)

    def _claim(self, node: str, gpus: tuple[str, ...], is_preloaders: bool) -> None:
        if self._order == "dra" and gpus:
            devices = tuple((node, f"gpu-{self.gpus[node].index(each)}") for each in gpus)
            self._claims[gpus] = DeviceClaim(devices, is_preloaders=is_preloaders)
            self._agenda.change(None, self._claims[gpus])
