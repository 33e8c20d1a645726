"""The preloaders that exist, and what they have loaded."""

from collections.abc import Collection, Iterator

from controller.model.instances import Instance
from controller.model.names import Ref
from controller.model.pods import Launcher
from controller.model.preloaders import Preloader
from controller.model.preloads import Load, Result, Status
from controller.state.counting import put, put_in


class Preloads:
    def __init__(self) -> None:
        self.pods: dict[Ref, Preloader] = {}
        """Those that we are creating too."""
        self._by_node: dict[str, dict[str, Preloader]] = {}

    def set(self, pod: Preloader, *, present: bool) -> None:
        put(self.pods, pod.ref, pod if present else None)
        put_in(self._by_node, pod.job.node, "/".join(pod.ref), pod if present else None)

    def on(self, node: str) -> Collection[Preloader]:
        return self._by_node[node].values() if node in self._by_node else ()

    def gpus_on(self, node: str) -> frozenset[str]:
        """Returns the GPUs that preloaders hold, as far as we can tell."""
        return frozenset(gpu for x in self.on(node) if x.is_active for gpu in x.job.expected)

    def is_loading_into(self, launcher: Launcher) -> bool:
        active = (each for each in self._beside(launcher) if each.is_active)
        return any(load.launcher == launcher.uid for each in active for load in each.job.loads)

    def loaded_into(self, launcher: Launcher) -> list[Instance]:
        loaded = (each for pod in self._beside(launcher) for each in instances_of(pod))
        return [instance for load, instance in loaded if load.launcher == launcher.uid]

    def _beside(self, launcher: Launcher) -> list[Preloader]:
        """Another namespace's Pod could claim anything."""
        return [each for each in self.on(launcher.node) if each.namespace == launcher.namespace]


def results_of(pod: Preloader) -> Iterator[tuple[Load, Result]]:
    return zip(pod.job.loads, pod.report.results if pod.report else (), strict=False)


def instances_of(pod: Preloader) -> Iterator[tuple[Load, Instance]]:
    """Returns the sleepers that the preloader reports."""
    for load, result in results_of(pod):
        if pod.report and result.status is Status.LOADED:
            gpus, model = tuple(x for x in pod.report.gpus if x in load.gpus), load.model
            used = min(max(int(pod.created), 0), 2**35)
            yield load, Instance(model.instance_id(gpus), model.name, model.digest, gpus, 0, used)
