"""Pods, reduced to launchers and requesters. All other Pods decode to nothing."""

import hashlib
from datetime import datetime
from enum import IntEnum
from sys import intern

import msgspec
from msgspec import Struct, field

from controller.model import names
from controller.model.names import Key
from controller.model.wire import Encoded, decode_as, version_number

_NO_MODELS_SIGNATURE = hashlib.sha256(b"[]").hexdigest()
_FINISHED_PHASES = ("Failed", "Succeeded")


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
    """The kubelet's reason for not running a container."""
    models: Models = Models.UNKNOWN
    labelled_stuck: bool = False
    group: str = ""

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.node, self.config)

    @property
    def live(self) -> bool:
        return not (self.terminating or self.finished)

    @property
    def ready(self) -> bool:
        return self.ready_since is not None


class Requester(Struct, frozen=True, gc=False):
    """A server-requesting Pod that is on a node and has not ended."""

    namespace: str
    node: str
    name: str
    uid: str
    server_config: str


class _Labels(Struct, gc=False):
    component: str = field(default="", name=names.COMPONENT)
    config: str = field(default="", name=names.CONFIG_NAME)
    node: str = field(default="", name=names.NODE_NAME)
    stuck: str = field(default="", name=names.STUCK)


class _Annotations(Struct, gc=False):
    requester: str = field(default="", name=names.REQUESTER)
    server_config: str = field(default="", name=names.SERVER_CONFIG)
    signature: str | None = field(default=None, name=names.SIGNATURE)
    template_hash: str = field(default="", name=names.TEMPLATE_HASH)
    config_hash: str = field(default="", name=names.CONFIG_HASH)
    full_node_name: str = field(default="", name=names.FULL_NODE_NAME)
    group: str = field(default="", name=names.POD_GROUP)


class _Metadata(Struct, rename="camel", gc=False):
    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: str | None = None
    labels: _Labels = field(default_factory=_Labels)
    annotations: _Annotations = field(default_factory=_Annotations)


class _Condition(Struct, rename="camel", gc=False):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class _Waiting(Struct, gc=False):
    reason: str = ""


class _State(Struct, gc=False):
    waiting: _Waiting | None = None


class _Container(Struct, gc=False):
    state: _State = field(default_factory=_State)


class _Status(Struct, rename="camel", gc=False):
    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: tuple[_Condition, ...] = ()
    container_statuses: tuple[_Container, ...] = ()


class _Spec(Struct, rename="camel", gc=False):
    node_name: str = ""


class _Pod(Struct, gc=False):
    metadata: _Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


_DECODER = msgspec.json.Decoder(_Pod)


def decode_pod(encoded: Encoded) -> Launcher | Requester | None:
    pod = decode_as(_DECODER, encoded)
    meta = pod.metadata
    if meta.labels.component == names.LAUNCHER and meta.labels.config and meta.labels.node:
        return _launcher(pod)
    if (
        meta.annotations.server_config
        and pod.spec.node_name
        and meta.deletion_timestamp is None
        and pod.status.phase not in _FINISHED_PHASES
    ):
        return Requester(
            intern(meta.namespace),
            intern(pod.spec.node_name),
            meta.name,
            meta.uid,
            intern(meta.annotations.server_config),
        )
    return None


def _launcher(pod: _Pod) -> Launcher:
    meta, notes, status = pod.metadata, pod.metadata.annotations, pod.status
    created = _epoch(meta.creation_timestamp, 0.0)
    scheduled_at = created if pod.spec.node_name else None
    ready_since, unready_since, unschedulable = None, None, ""
    for condition in status.conditions:
        if condition.type == "Ready" and condition.status == "True":
            ready_since = _epoch(condition.last_transition_time, created)
        elif condition.type == "Ready":
            unready_since = _epoch(condition.last_transition_time, created)
        elif condition.type == "PodScheduled" and pod.spec.node_name:
            scheduled_at = _epoch(condition.last_transition_time, created)
        elif condition.type == "PodScheduled" and condition.reason == "Unschedulable":
            unschedulable = condition.message or condition.reason
    waiting = next((c.state.waiting for c in status.container_statuses if c.state.waiting), None)

    node = meta.labels.node
    if notes.full_node_name and names.node_label(notes.full_node_name) == node:
        node = notes.full_node_name
    return Launcher(
        namespace=intern(meta.namespace),
        node=intern(node),
        config=intern(meta.labels.config),
        name=meta.name,
        uid=meta.uid,
        version=version_number(meta.resource_version),
        created=created,
        template_hash=intern(notes.template_hash),
        config_hash=intern(notes.config_hash),
        requester=notes.requester,
        terminating=meta.deletion_timestamp is not None,
        finished=_ending(status),
        scheduled_at=scheduled_at,
        ready_since=ready_since,
        unready_since=unready_since,
        unschedulable=intern(unschedulable),
        waiting=intern(waiting.reason) if waiting else "",
        models=_models(notes.signature),
        labelled_stuck=meta.labels.stuck == "true",
        group=intern(notes.group),
    )


def _epoch(moment: datetime | None, default: float) -> float:
    return moment.timestamp() if moment and moment.tzinfo else default


def _ending(status: _Status) -> str:
    if status.phase not in _FINISHED_PHASES:
        return ""
    return ": ".join(filter(None, (status.phase, status.reason, status.message[:300])))


def _models(signature: str | None) -> Models:
    if signature is None:
        return Models.UNKNOWN
    return Models.NONE if signature == _NO_MODELS_SIGNATURE else Models.SOME
