"""Requesters that will never be served, or never end, unless someone acts."""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from controller.model.fields import show
from controller.model.names import Key
from controller.model.pods import Launcher
from controller.model.requesters import Requester
from controller.planning.phases import stranded
from controller.reporting.counts import CountIndex
from controller.reporting.spelling import did_you_mean
from controller.state.cluster import Cluster

# An unbind takes seconds. One that waits for a load to end takes as long as that load.
_UNBIND_SECONDS, _LOAD_SECONDS = 10.0, 300.0


class StrandedBy(StrEnum):
    LAUNCHER_FAILED = "launcher_failed"
    SERVER_CONFIG_MISSING = "server_config_missing"
    NOT_RELEASED = "not_released"


class Stranded(NamedTuple):
    requester: Requester
    cause: StrandedBy
    launcher: Launcher | None = None

    def text(self, cluster: Cluster) -> str:
        """Returns the message. It is built on demand, as suggesting a name is slow."""
        if self.launcher and self.cause is StrandedBy.NOT_RELEASED:
            return (
                f"launcher {self.launcher.name} is stranded: it stays bound to the Terminating "
                f"requester {self.requester.name}, as FMA cannot put that one's instance to sleep"
            )
        if self.launcher:
            return stranded(self.launcher)
        model = self.requester.namespace, self.requester.server_config
        return f"requester {self.requester.name} {server_config_missing(cluster, *model)}"


def not_released(cluster: Cluster, now: float) -> Iterator[Stranded]:
    """Returns the requesters that have been deleted, and whose launcher FMA does not unbind."""
    for uid, ending in cluster.pods.ending.items():
        pod, since = ending.pod, ending.since
        for launcher in cluster.occupancy.launchers_on(pod.node):
            if launcher.requester_uid == uid and launcher.live:
                contents = cluster.inventory.contents.get(launcher.uid)
                is_dead = contents and contents.is_awake_gone
                if now >= since + (_UNBIND_SECONDS if is_dead else _LOAD_SECONDS):
                    yield Stranded(pod, StrandedBy.NOT_RELEASED, launcher)


def stranded_requesters(cluster: Cluster, index: CountIndex, now: float) -> Iterator[Stranded]:
    occupancy = cluster.occupancy
    yield from not_released(cluster, now)
    for config in index.configs():
        nodes = (n for counts, nodes in index.troubled(config) if counts.stranded for n in nodes)
        for node in nodes:
            launchers = occupancy.launchers(Key(config[0], node, config[1]))
            failed = {each.requester_uid: each for each in launchers if each.finished}
            for requester in occupancy.requesters_on(node):
                if launcher := failed.get(requester.uid):
                    yield Stranded(requester, StrandedBy.LAUNCHER_FAILED, launcher)
    for model, on_nodes in occupancy.requesting_nodes().items():
        if model in cluster.inventory.server_configs:
            continue
        for node in on_nodes:
            served = {launcher.requester_uid for launcher in occupancy.launchers_on(node)}
            for requester in occupancy.requesters_on(node):
                is_its = (requester.namespace, requester.server_config) == model
                if is_its and requester.uid not in served:
                    yield Stranded(requester, StrandedBy.SERVER_CONFIG_MISSING)


def server_config_missing(cluster: Cluster, namespace: str, name: str) -> str:
    known = [each[1] for each in cluster.inventory.server_configs if each[0] == namespace]
    hint = did_you_mean(name, known)
    return f"names the InferenceServerConfig {show(name)}, which does not exist{hint}"
