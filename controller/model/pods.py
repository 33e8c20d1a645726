"""Pods, reduced to launchers, requesters and preloaders. All other Pods decode to nothing."""

import hashlib
from enum import IntEnum

from msgspec import Struct

from controller.model import names, pod_wire
from controller.model.duration import epoch
from controller.model.instances import Binding, Instance, decode_binding, decode_saved
from controller.model.names import Key, Ref
from controller.model.nodes import Toleration
from controller.model.placements import Labels
from controller.model.preloaders import Preloader, decode_preloader
from controller.model.requesters import (
    InactiveRequester,
    Requester,
    decode_requester,
    node_fault_of,
    shared_labels,
)
from controller.model.requests import Requests
from controller.model.sharing import intern
from controller.model.wire import Encoded, decode_as, version_number

LOADING_FORMAT = "v1 "
"""How the annotation of a hidden launcher begins. The name of its preloader follows."""

_NO_MODELS_SIGNATURE = hashlib.sha256(b"[]").hexdigest()
# The kubelet first reports Ready=False as it starts a Pod. A later time is a fall from Ready.
_FIRST_REPORT_SECONDS = 5.0
_IDENTITY = frozenset((names.COMPONENT, names.CONFIG_NAME, names.NODE_NAME))


class Models(IntEnum):
    """Whether a launcher holds sleeping models, in rising order of what deleting it may cost."""

    NONE = 0
    UNKNOWN = 1
    SOME = 2


class Launcher(Struct, frozen=True, gc=False):
    namespace: str
    node: str
    config: str
    name: str
    uid: str
    version: int
    created: float
    template_hash: str = ""
    config_hash: str = ""
    requester: str = ""
    """The binder's annotation. Any value at all means that the launcher is bound."""
    terminating: bool = False
    finished: str = ""
    """The phase and its reason, once the Pod has ended."""
    scheduled_at: float | None = None
    ready_since: float | None = None
    unready_since: float | None = None
    unschedulable: str = ""
    """The scheduler's reason for leaving the Pod pending."""
    waiting: str = ""
    """The scheduling gate or the container that the Pod waits for, and why."""
    models: Models = Models.UNKNOWN
    labelled_stuck: bool = False
    group: str = ""
    was_ready: bool = False
    """The Pod's own status shows that it was Ready before. The history may know of more."""
    evicted: str = ""
    """The reason of its DisruptionTarget condition."""
    requests: Requests = ()
    signature: str = ""
    binding: Binding | None = None
    inventory: tuple[Instance, ...] | None = None
    """As we last saved it on the Pod. None if it has no such annotation."""
    steering_labels: tuple[str, ...] = ()
    allows_scale_down: bool = False
    uncontrolled_owner: str = ""
    """The UID of its LauncherConfig, while the Pod has no owner marked as its controller."""
    ends_at: float | None = None
    """When its grace period ends, while it is terminating."""
    restarts: int = 0
    tolerations: tuple[Toleration, ...] = ()
    labels: Labels = ()
    """Only while it is bound."""
    serving: bool = False
    """The binder has its instance awake."""
    address: str = ""
    preloader: str = ""
    """The preloader for whose load it is hidden from the binder."""
    out_of_memory: bool = False
    """Its last restart came of passing its memory limit."""
    is_elsewhere: bool = False
    """It runs on another node than its label says."""
    fma_version: str = "v0.6"
    """Whose hashes the Pod has. The engine sets it as it translates another version's to v0.6's."""

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.node, self.config)

    @property
    def config_ref(self) -> Ref:
        return Ref(self.namespace, self.config)

    @property
    def live(self) -> bool:
        return not (self.terminating or self.finished)

    @property
    def is_on_node(self) -> bool:
        """Whether it is scheduled to its node. If not, it holds nothing there."""
        return self.scheduled_at is not None and not self.is_elsewhere

    @property
    def ready(self) -> bool:
        return self.ready_since is not None

    @property
    def idle(self) -> bool:
        return not (self.requester or self.terminating or self.finished)

    @property
    def requester_uid(self) -> str:
        return self.requester.partition(" ")[0]

    @property
    def requester_name(self) -> str:
        return self.requester.rpartition(" ")[2]


class GoPopulator(Struct, frozen=True):
    """A running Pod of FMA's own populator, which must not serve a namespace beside us."""

    namespace: str
    name: str


class Orphan(Struct, frozen=True):
    """An unbound Pod of ours that admission stripped of a label that makes it a launcher."""

    pod: Launcher


WatchedPod = Launcher | Requester | InactiveRequester | Preloader | GoPopulator | Orphan


def decode_pod(encoded: Encoded) -> Launcher | Requester | None:
    record = decode_watched_pod(encoded)
    return record if isinstance(record, Launcher | Requester) else None


def decode_watched_pod(encoded: Encoded) -> WatchedPod | None:
    pod = decode_as(pod_wire.DECODER, encoded)
    meta, labels = pod.metadata, pod.metadata.labels
    component, node = labels.get(names.COMPONENT), labels.get(names.NODE_NAME)
    if component == names.LAUNCHER and node and (config := labels.get(names.CONFIG_NAME)):
        full_name = meta.annotations.full_node_name
        is_shortened = full_name and names.node_label(full_name) == node
        return _launcher(pod, full_name if is_shortened else node, config)
    if meta.owner_references and (orphan := _orphan(pod, encoded)):
        return orphan
    if names.PRELOADER in labels:
        return decode_preloader(pod)
    # The binder's finalizer keeps a deleted requester after its containers have ended.
    if meta.annotations.server_config and (
        meta.deletion_timestamp or not pod.has_finished or node_fault_of(pod)
    ):
        return decode_requester(pod)
    if meta.deletion_timestamp is not None or pod.has_finished:
        return None
    if component == names.PROGRAM and labels.get(names.APP_NAME) == "fma-controllers":
        return GoPopulator(meta.namespace, meta.name)
    return None


def decode_as_launcher(encoded: Encoded, key: Key) -> Launcher:
    """Reads a Pod that we created for this key, whatever admission did to its labels."""
    return _launcher(decode_as(pod_wire.DECODER, encoded), key.node, key.config)


def _orphan(pod: pod_wire.Pod, encoded: Encoded) -> Orphan | None:
    meta = pod.metadata
    config = next((x.name for x in meta.owner_references if x.kind == "LauncherConfig"), "")
    if not config or meta.annotations.requester or meta.deletion_timestamp is not None:
        return None
    if _IDENTITY.isdisjoint(pod_wire.labels_we_sent(encoded) - meta.labels.keys()):
        return None
    # The node only says which key deletes it, so an unscheduled one may have none.
    node = meta.annotations.full_node_name or meta.labels.get(names.NODE_NAME)
    return Orphan(_launcher(pod, node or pod.spec.node_name, config))


def _launcher(pod: pod_wire.Pod, node: str, config: str) -> Launcher:
    meta, notes, status = pod.metadata, pod.metadata.annotations, pod.status
    created = epoch(meta.creation_timestamp, 0.0)
    scheduled_at = created if pod.spec.node_name else None
    ready_since, unready_since, evicted = None, None, ""
    for condition in status.conditions:
        if condition.type == "Ready" and condition.status == "True":
            ready_since = epoch(condition.last_transition_time, created)
        elif condition.type == "Ready":
            unready_since = epoch(condition.last_transition_time, created)
        elif condition.type == "PodScheduled" and pod.spec.node_name:
            scheduled_at = epoch(condition.last_transition_time, created)
        elif condition.type == "DisruptionTarget" and condition.status == "True":
            evicted = condition.reason or "evicted"

    models = _models(notes.signature)
    fell = (unready_since or 0) > epoch(status.start_time, float("inf")) + _FIRST_REPORT_SECONDS
    return Launcher(
        namespace=intern(meta.namespace),
        node=intern(node),
        config=intern(config),
        name=meta.name,
        uid=meta.uid,
        version=version_number(meta.resource_version),
        created=created,
        template_hash=intern(notes.template_hash),
        config_hash=intern(notes.config_hash),
        requester=notes.requester,
        terminating=meta.deletion_timestamp is not None,
        finished=_ending(status) if pod.has_finished else "",
        scheduled_at=scheduled_at,
        ready_since=ready_since,
        unready_since=unready_since,
        unschedulable=intern(pod.unschedulable),
        waiting="" if ready_since is not None else intern(pod.waiting),
        models=models,
        labelled_stuck=meta.labels.get(names.STUCK) == "true",
        group=intern(notes.group),
        was_ready=ready_since is None and (fell or models is Models.SOME),
        evicted=evicted,
        requests=pod.spec.requests(),
        signature=notes.signature[:65] if notes.signature and models is Models.SOME else "",
        binding=decode_binding(notes.instance_id, notes.vllm_config) if notes.requester else None,
        inventory=None if notes.inventory is None else decode_saved(notes.inventory),
        steering_labels=tuple(sorted(intern(x) for x in meta.labels if names.is_steering_label(x))),
        allows_scale_down=bool(notes.scale_down),
        uncontrolled_owner=_uncontrolled_owner(meta.owner_references),
        ends_at=meta.deletion_timestamp.timestamp() if meta.deletion_timestamp else None,
        restarts=max((each.restart_count for each in status.container_statuses), default=0),
        tolerations=pod_wire.shared_tolerations(bytes(pod.spec.tolerations)),
        labels=shared_labels(meta.labels) if notes.requester else (),
        serving=meta.labels.get(names.SLEEPING) == "false",
        address=status.pod_ip,
        # With the binder's hash it is not hidden, whatever annotations its template has.
        preloader="" if notes.config_hash else notes.loading.removeprefix(LOADING_FORMAT),
        out_of_memory=any(map(_ran_out_of_memory, status.container_statuses)),
        is_elsewhere=pod.spec.node_name not in ("", node),
    )


def _uncontrolled_owner(owners: tuple[pod_wire.Owner, ...]) -> str:
    uid = ""
    for owner in owners:
        if owner.controller:
            return ""
        if owner.kind == "LauncherConfig":
            uid = owner.uid
    return intern(uid)


def _ran_out_of_memory(container: pod_wire.ContainerStatus) -> bool:
    ending = container.state.terminated or container.last_state.terminated
    return ending is not None and ending.reason == "OOMKilled"


def _ending(status: pod_wire.Status) -> str:
    return ": ".join(filter(None, (status.phase, status.reason, status.message[:300])))


def _models(signature: str | None) -> Models:
    if signature is None:
        return Models.UNKNOWN
    return Models.NONE if signature == _NO_MODELS_SIGNATURE else Models.SOME
