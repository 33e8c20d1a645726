"""Which sleeping models a new requester could wake, and the labels that lead it to them."""

from collections.abc import Container

from controller.allocation.key_view import Role, role_in
from controller.model import names
from controller.model.instances import Instance
from controller.model.pods import Launcher
from controller.state.cluster import Cluster


def is_warm(cluster: Cluster, launcher: Launcher) -> bool:
    """Whether the binder could take the launcher now."""
    return launcher.ready and role_in(cluster, launcher) is Role.CURRENT


def out_of_reach(
    cluster: Cluster, launcher: Launcher, sleeper: Instance, gpus_in_use: Container[str]
) -> str:
    """Returns why no requester can wake this sleeper now, or nothing if one can."""
    if launcher.requester:
        return "its launcher is bound"
    if not (launcher.live and launcher.ready):
        return "its launcher is not Ready"
    if not is_warm(cluster, launcher):
        return "its launcher is not of the current template"
    if not cluster.inventory.models_of(launcher, sleeper):
        return "no InferenceServerConfig has its modelServerConfig any more"
    if any(gpu in gpus_in_use for gpu in sleeper.gpus):
        return "a requester has its GPU"
    return ""


def reachable(
    cluster: Cluster, launcher: Launcher, gpus_in_use: Container[str]
) -> list[tuple[str, Instance]]:
    """Returns each sleeper in reach, once for each InferenceServerConfig that it counts for."""
    return [
        (model, sleeper)
        for sleeper in cluster.inventory.sleepers(launcher) or ()
        if not out_of_reach(cluster, launcher, sleeper, gpus_in_use)
        for model in cluster.inventory.models_of(launcher, sleeper)
    ]


def steering_labels(
    cluster: Cluster, launcher: Launcher, gpus_in_use: Container[str]
) -> tuple[str, ...]:
    if not is_warm(cluster, launcher):
        return ()
    asleep = {names.asleep_label(model) for model, _ in reachable(cluster, launcher, gpus_in_use)}
    return tuple(sorted({names.WARM, *asleep}))
