"""Finds the sleepers that a new requester could wake, and the labels that steer it to them."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from controller.model import names
from controller.model.instances import Instance
from controller.model.names import Key, Ref
from controller.model.pods import Launcher
from controller.state.cluster import Cluster
from controller.state.gpus import GpuAssignment
from controller.state.roles import Role, role_in

_MOST_MODELS_REPELLED = 200


class Sleeper(NamedTuple):
    launcher: Launcher
    instance: Instance


def is_warm(cluster: Cluster, launcher: Launcher) -> bool:
    """Whether the binder could take the launcher now."""
    return launcher.ready and role_in(cluster, launcher) is Role.CURRENT


def out_of_reach(
    cluster: Cluster, launcher: Launcher, sleeper: Instance, taken: Container[str]
) -> str:
    """Returns why no requester can wake this sleeper now, or nothing if one can."""
    if launcher.requester:
        return "its launcher is bound"
    if not (launcher.live and launcher.ready):
        return "its launcher is not Ready"
    if launcher.preloader:
        return "its load is ending"
    if not is_warm(cluster, launcher):
        return "its launcher is not of the current template"
    return _why_not_wakeable(cluster, launcher, sleeper, taken)


def _why_not_wakeable(
    cluster: Cluster, launcher: Launcher, sleeper: Instance, taken: Container[str]
) -> str:
    """Returns why no requester can wake this sleeper of a warm launcher, or nothing if one can."""
    if not cluster.inventory.models_of(launcher, sleeper):
        return "no InferenceServerConfig has its modelServerConfig any more"
    if fault := cluster.history.node_faults.of(launcher.node, launcher.namespace):
        return f"its node failed a requester ({fault.cause})"
    if cluster.inventory.has_failed_wake(launcher, sleeper):
        return "a wake of its model failed on this node"
    if any(gpu in taken for gpu in sleeper.gpus):
        return "another Pod has its GPU"
    return ""


def reachable(
    cluster: Cluster, warm: Iterable[Launcher], taken: Container[str]
) -> dict[Ref, list[Sleeper]]:
    """Returns the warm launchers' sleepers that a requester could wake, by model."""
    found: dict[Ref, list[Sleeper]] = {}
    for launcher in warm:
        for instance in cluster.inventory.sleepers(launcher) or ():
            if not _why_not_wakeable(cluster, launcher, instance, taken):
                for model in cluster.inventory.models_of(launcher, instance):
                    found.setdefault(model.ref, []).append(Sleeper(launcher, instance))
    return found


def steering_labels(
    cluster: Cluster, key: Key, launchers: Iterable[Launcher]
) -> dict[str, set[str]]:
    """Returns the labels of a key's idle launchers, by UID."""
    if (fault := cluster.history.node_faults.of(key.node, key.namespace)) and fault.is_avoided:
        return _repelling_labels(cluster, key, launchers)
    warm, inventory = [each for each in launchers if is_warm(cluster, each)], cluster.inventory
    labels: dict[str, set[str]] = {each.uid: set() for each in warm}
    if warm and (uid := _stands_for_node(cluster, key, warm)) in labels:
        labels[uid].add(names.WARM)
    if not any(map(inventory.sleepers, warm)):
        return labels
    gpus = cluster.gpus.of(key.node)
    for model, sleepers in reachable(cluster, warm, gpus.taken | gpus.preloading).items():
        asleep = names.asleep_label(model.name)
        for each in sleepers:
            labels[each.launcher.uid].add(asleep)
        # Under DRA, the DeviceClass leads to the GPU.
        is_plugin = gpus.assignment is GpuAssignment.DEVICE_PLUGIN
        if is_plugin and gpus.hot_starts([each.instance for each in sleepers]):
            label = names.asleep_label(model.name, names.NEXT_PREFIX)
            holders = (each.launcher for each in sleepers)
            # One launcher has the label, and keeps it while it can, as a move costs two patches.
            labels[min(holders, key=lambda x: (label not in x.steering_labels, x.name)).uid].add(
                label
            )
    for launcher in warm:
        for instance in (x for x in inventory.sleepers(launcher) or () if x.wake_failed):
            for each_model in inventory.models_of(launcher, instance):
                labels[launcher.uid].add(names.asleep_label(each_model.name, names.FAILED_PREFIX))
    return labels


def _repelling_labels(
    cluster: Cluster, key: Key, launchers: Iterable[Launcher]
) -> dict[str, set[str]]:
    """Gives one launcher every model's `failed.` label, to steer requesters off a faulty node."""
    models = sorted(cluster.inventory.models_by_config.get(key.config_ref, ()))
    labels = {
        names.asleep_label(each.name, names.FAILED_PREFIX)
        for each in models[:_MOST_MODELS_REPELLED]
    }
    idle = (x for x in launchers if x.idle and x.scheduled_at is not None and not x.preloader)
    bearer = min(idle, key=lambda x: (labels.isdisjoint(x.steering_labels), x.name), default=None)
    return {bearer.uid: labels} if bearer else {}


def _stands_for_node(cluster: Cluster, key: Key, warm: list[Launcher]) -> str:
    """Returns the UID of the launcher that should have the node's `warm` label.

    Only one may have it, as the scheduler adds an affinity's weight for each matching Pod.
    """
    others = [
        each
        for each in cluster.occupancy.launchers_on(key.node)
        if each.namespace == key.namespace and each.config != key.config and each.ready
    ]
    labelled = [x for x in (*warm, *others) if names.WARM in x.steering_labels]

    def last_used(launcher: Launcher) -> tuple[int, str]:
        """Sorts the least recently used launcher first, so that the `warm` label rarely moves."""
        sleepers = cluster.inventory.sleepers(launcher) or ()
        return max((each.last_used for each in sleepers), default=0), launcher.name

    for group in (labelled, (*warm, *others)):
        for each in sorted(group, key=last_used):
            if cluster.is_steered(each.key) and is_warm(cluster, each):
                return each.uid
    return ""
