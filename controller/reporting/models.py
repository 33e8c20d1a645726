"""Where each model is awake or asleep, and whether a requester can reach it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from controller.allocation.fit import is_being_emptied
from controller.allocation.sleepers import out_of_reach
from controller.model.instances import Instance
from controller.model.names import Ref
from controller.model.pods import Launcher
from controller.state.cluster import Cluster


class Sleeper(NamedTuple):
    launcher: Launcher
    instance: Instance
    obstacle: str
    """Why no requester can wake it now, if none can."""


@dataclass
class Model:
    config: str
    digest: str
    exists: bool = True
    """False if only sleepers are left of its InferenceServerConfig."""
    serving: list[Launcher] = field(default_factory=list)
    sleepers: list[Sleeper] = field(default_factory=list)

    @property
    def reachable(self) -> bool:
        return any(not each.obstacle for each in self.sleepers)

    @property
    def last_used(self) -> int | None:
        """When one of its sleepers last served."""
        return max((each.instance.last_used for each in self.sleepers), default=None)


def survey_models(cluster: Cluster) -> tuple[dict[Ref, Model], list[Launcher]]:
    """Returns the models by InferenceServerConfig, and the launchers of unknown contents."""
    inventory, unknown = cluster.inventory, []
    models = {
        ref: Model(each.config, each.digest) for ref, each in inventory.server_configs.items()
    }

    def model(launcher: Launcher, name: str, digest: str = "") -> Model:
        return models.setdefault(
            Ref(launcher.namespace, name), Model(launcher.config, digest, exists=False)
        )

    for node in sorted(cluster.occupancy.nodes()):
        in_use = cluster.gpus.taken(node)
        for launcher in sorted(cluster.occupancy.launchers_on(node), key=lambda each: each.name):
            if launcher.finished:
                continue
            if launcher.binding:
                model(launcher, launcher.binding.model).serving.append(launcher)
            sleepers = inventory.sleepers(launcher)
            is_booting = not (launcher.ready or launcher.was_ready or launcher.signature)
            if sleepers is None and not (launcher.preloader or is_booting):
                unknown.append(launcher)
            for instance in sleepers or ():
                obstacle = out_of_reach(cluster, launcher, instance, in_use)
                sleeper = Sleeper(launcher, instance, obstacle or _node_obstacle(cluster, node))
                for name in [x.name for x in inventory.models_of(launcher, instance)] or [
                    instance.model
                ]:
                    model(launcher, name, instance.digest).sleepers.append(sleeper)
    return dict(sorted(models.items())), unknown


def _node_obstacle(cluster: Cluster, name: str) -> str:
    node = cluster.types.nodes.get(name)
    if node is None:
        return "its node is gone"
    return "its node is cordoned or being drained" if is_being_emptied(node) else ""
