"""Keeps GPUs and quota free for requesters: decides which preloaders may start or must stop."""

from collections import Counter
from collections.abc import Collection, Iterator

from controller.allocation.fit import closed_because
from controller.allocation.preloading.desired import placement_of_model
from controller.allocation.preloading.loads import Blocked, Limit, Load, Until
from controller.allocation.preloading.pods import job_of, manifests_of
from controller.allocation.preloading.spares import SpareIndex
from controller.model.charges import Charge
from controller.model.names import NVIDIA_GPU, Ref
from controller.model.preloaders import Preloader
from controller.model.quantity import UNIT
from controller.model.quotas import why_no_preloader, would_admit_without
from controller.model.requesters import Requester
from controller.state.cluster import Cluster
from controller.state.node_state import NodeState
from controller.state.roles import Role

IN_LINE = Blocked("it waits for its turn, as other loads are under way", Until.SOON)

_FREE_PART = 0.25
# Free a node's GPUs for one requester only this often. If that did not help, it lacks something
# else.
_TRY_AGAIN_SECONDS = 600.0


class Reserve:
    def __init__(self, cluster: Cluster, index: SpareIndex) -> None:
        self._cluster, self._index = cluster, index
        self._tried: dict[tuple[str, str], float] = {}
        """When we last freed a node's GPUs for a requester, by its UID and the node."""

    def running(self) -> list[Preloader]:
        """Returns the preloaders that have GPUs for a load, or are about to get them."""
        states, stopping = self._index.states, self._cluster.preloads.stopping
        return [
            pod
            for pod in self._cluster.preloads.pods.values()
            if pod.is_active and not pod.terminating and pod.ref not in stopping
            if pod.job.node in states and pod in states[pod.job.node].preloaders
        ]

    def lacks_gpus(self, config: Ref, gpus: int, running: list[Preloader]) -> Blocked | None:
        """Blocks a load that would leave less than a quarter of the config's GPUs free.

        A namespace's first preloader may use that quarter, or a small fleet could never preload.
        """
        index, nodes = self._index, self._index.nodes.get(config, ())
        total, free = index.gpus[config], index.free_gpus[config]
        if free < total * _FREE_PART:
            text = f"only {free} of {total} GPUs are free, and a quarter is kept for requesters"
            if of_others := index.gpus_of_others[config]:
                text += f"; other workloads hold {of_others}"
            return Blocked(text)
        held = sum(pod.job.gpus for pod in running if pod.job.node in nodes)
        has_one = any(pod.namespace == config.namespace for pod in running)
        return IN_LINE if has_one and free - held - gpus < total * _FREE_PART else None

    def lacks_quota(self, load: Load, running: list[Preloader]) -> Blocked | None:
        cluster, model = self._cluster, load.desired.model
        if why := cluster.why_quotas_are_unknown(model.namespace):
            return Blocked(why)
        if not (quotas := cluster.quotas.get(model.namespace)):
            return None
        manifests = manifests_of(cluster, model, job_of(cluster, load, "preloader"))
        unseen = [x for x in running if x.namespace == model.namespace and not x.running]
        requesters = self._requesters(model.namespace, claims=manifests.claim is not None)
        why = why_no_preloader(quotas.values(), manifests.charge, requesters, self._charges(unseen))
        return Blocked(why, limit=Limit.QUOTA) if why else None

    def to_stop(self, now: float) -> Iterator[tuple[Preloader, str]]:
        """Returns the preloaders whose GPUs, or whose share of a quota, a requester needs."""
        cluster, running = self._cluster, self.running()
        self._tried = {x: at for x, at in self._tried.items() if now < at + _TRY_AGAIN_SECONDS}
        nodes = {pod.job.node: self._index.states[pod.job.node] for pod in running}
        waiting = (each.pod for each in cluster.pods.pending.values() if each.unschedulable)
        for requester in waiting if running else ():
            for name, state in nodes.items():
                if (requester.uid, name) not in self._tried and (
                    pods := self._in_the_way(requester, state, running)
                ):
                    self._tried[requester.uid, name] = now
                    running = [each for each in running if each not in pods]
                    yield from ((pod, "a requester waits for its GPUs") for pod in pods)
                    break
        for namespace in sorted({pod.namespace for pod in running} & cluster.quotas.keys()):
            own = [pod for pod in running if pod.namespace == namespace and pod.uid]
            requesters = self._requesters(namespace, claims=any(x.job.expected for x in own))
            quotas = cluster.quotas[namespace].values()
            if would_admit_without(quotas, requesters, self._charges(own)):
                yield from ((pod, "a requester would exceed a quota") for pod in own)

    def _in_the_way(
        self, requester: Requester, state: NodeState, running: list[Preloader]
    ) -> list[Preloader]:
        """Returns the node's preloaders that must stop so that the requester can run there."""
        needs, placement = dict(requester.requests), requester.placement
        gpus = needs.pop(NVIDIA_GPU, 0) // UNIT
        if not gpus and (requester.has_claims or placement.shares_gpus):
            model = self._cluster.inventory.server_configs.get(requester.model)
            gpus = self._cluster.profiles.of(model).gpus if model else 1
        pods = sorted(
            (x for x in running if x.job.node == state.node.name), key=lambda x: x.created
        )
        unheld = state.gpus.free - sum(pod.job.gpus for pod in pods)
        if not unheld < gpus <= state.gpus.free or not _has_room(state, needs):
            return []
        if not placement.selects(state.node) or closed_because(state.node, placement.tolerations):
            return []
        stopped = []
        while pods and unheld < gpus:
            stopped.append(pods.pop())  # The newest has the least to lose.
            unheld += stopped[-1].job.gpus
        return stopped

    def _requesters(self, namespace: str, *, claims: bool) -> Collection[Charge]:
        """Returns what the next requester of each of the namespace's models would cost a quota."""
        cluster = self._cluster
        models = (x for x in cluster.inventory.server_configs.values() if x.namespace == namespace)
        shapes = {(placement_of_model(cluster, x), cluster.profiles.of(x).gpus) for x in models}
        return {placement.charge(gpus, claims=claims) for placement, gpus in shapes}

    def _charges(self, pods: list[Preloader]) -> list[Charge]:
        models = self._cluster.inventory.server_configs
        known = (pod for pod in pods if pod.model in models)
        return [manifests_of(self._cluster, models[x.model], x.job).charge for x in known]


def _has_room(state: NodeState, requests: dict[str, int]) -> bool:
    """Whether the node could meet the requests once the launchers of its loads were gone."""
    used = Counter(state.requested)
    for each in (x for x in state.launchers if x.pod.live and x.role is not Role.LOADING):
        used.update(dict(each.pod.requests))
    allocatable = state.node.allocatable
    known = (each for each in requests.items() if each[0] in allocatable or "." in each[0])
    return all(used[name] + amount <= allocatable.get(name, 0) for name, amount in known)
