"""The fields of a Pod that we read, as the API server sends them."""

from datetime import datetime

import msgspec
from msgspec import Raw, Struct, field

from controller.model import names
from controller.model.charges import Charge, charge_of
from controller.model.duration import epoch
from controller.model.fields import InvalidError
from controller.model.nodes import Toleration
from controller.model.requests import Requests, requests_of
from controller.model.sharing import BoundedCache
from controller.model.wire import Encoded, decode_as

MOST_NAME_LENGTH = 253
_ABSENT = Raw(b"{}")
_HARMLESS = ("PodInitializing", "Completed")


class Annotations(Struct, gc=False):
    requester: str = field(default="", name=names.REQUESTER)
    server_config: str = field(default="", name=names.SERVER_CONFIG)
    accelerators: str = field(default="", name=names.ACCELERATORS)
    instance_id: str = field(default="", name=names.INSTANCE_ID)
    vllm_config: str = field(default="", name=names.VLLM_CONFIG)
    signature: str | None = field(default=None, name=names.SIGNATURE)
    template_hash: str = field(default="", name=names.TEMPLATE_HASH)
    config_hash: str = field(default="", name=names.CONFIG_HASH)
    full_node_name: str = field(default="", name=names.FULL_NODE_NAME)
    group: str = field(default="", name=names.POD_GROUP)
    inventory: str | None = field(default=None, name=names.INVENTORY)
    scale_down: str = field(default="", name=names.SCALE_DOWN_MARK)
    steer: str = field(default="", name=names.STEER)
    binder_status: str = field(default="", name=names.BINDER_STATUS)
    preload_job: str = field(default="", name=names.PRELOAD_JOB)
    loading: str = field(default="", name=names.LOADING)
    gpu_fraction: str = field(default="", name="gpu-fraction")
    gpu_memory: str = field(default="", name="gpu-memory")

    def __post_init__(self) -> None:
        """Cuts overlong names, which would stay in caches. They remain too long to be valid."""
        self.server_config = self.server_config[: MOST_NAME_LENGTH + 1]
        self.full_node_name = self.full_node_name[: MOST_NAME_LENGTH + 1]


class Owner(Struct, gc=False):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool | None = None


class Metadata(Struct, rename="camel", gc=False):
    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int = 0
    labels: dict[str, str] = {}
    annotations: Annotations = field(default_factory=Annotations)
    owner_references: tuple[Owner, ...] = ()


class Condition(Struct, rename="camel", gc=False):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class _Detail(Struct, rename="camel", gc=False):
    reason: str = ""
    message: str = ""
    finished_at: datetime | None = None


class _State(Struct, gc=False):
    waiting: _Detail | None = None
    terminated: _Detail | None = None


class ContainerStatus(Struct, rename="camel", gc=False):
    name: str = ""
    ready: bool = False
    restart_count: int = 0
    state: _State = field(default_factory=_State)
    last_state: _State = field(default_factory=_State)

    @property
    def trouble(self) -> str:
        detail, last = self.state.waiting or self.state.terminated, self.last_state.terminated
        # PodInitializing only says that an init container has yet to finish.
        now = detail.reason if detail and detail.reason not in _HARMLESS else ""
        if last and last.reason not in ("", now):
            return f"{now or 'restarted'} after {last.reason}"
        return now


class Status(Struct, rename="camel", gc=False):
    phase: str = ""
    reason: str = ""
    message: str = ""
    start_time: datetime | None = None
    pod_ip: str = field(default="", name="podIP")
    conditions: tuple[Condition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class _Container(Struct, rename="camel", gc=False):
    resources: Raw = _ABSENT
    ports: Raw = Raw(b"[]")
    restart_policy: str = ""


class _Named(Struct, gc=False):
    name: str = ""


class Spec(Struct, rename="camel", gc=False):
    node_name: str = ""
    scheduling_gates: tuple[_Named, ...] = ()
    affinity: Raw = _ABSENT
    containers: tuple[_Container, ...] | None = None
    init_containers: tuple[_Container, ...] = ()
    resources: Raw = _ABSENT
    overhead: Raw = _ABSENT
    tolerations: Raw = Raw(b"[]")
    node_selector: Raw = _ABSENT
    scheduler_name: str = ""
    runtime_class_name: str = ""
    resource_claims: tuple[_Named, ...] = ()
    priority_class_name: str = ""
    active_deadline_seconds: int | None = None

    def requests(self) -> Requests:
        """Launchers of one template agree on these fields, so they share one computation."""
        return _requests(msgspec.json.encode(self._sized()))

    def charge(self) -> Charge:
        """Returns what the Pod costs a quota, without its claims."""
        sized = self._sized()
        sized.priority_class_name = self.priority_class_name
        sized.active_deadline_seconds = self.active_deadline_seconds
        # Steering gives each model an affinity of its own, which would defeat the cache.
        if b'"namespace' in bytes(self.affinity):
            sized.affinity = self.affinity
        return _charge(msgspec.json.encode(sized))

    def _sized(self) -> "Spec":
        sized = Spec("", (), _ABSENT, self.containers, self.init_containers, self.resources)
        sized.overhead = self.overhead
        return sized


class Pod(Struct, gc=False):
    metadata: Metadata
    spec: Spec = field(default_factory=Spec)
    status: Status = field(default_factory=Status)

    @property
    def has_finished(self) -> bool:
        return self.status.phase in ("Failed", "Succeeded")

    @property
    def unschedulable(self) -> str:
        """The scheduler's reason for leaving the Pod pending."""
        for each in () if self.spec.node_name else self.status.conditions:
            if (each.type, each.reason) == ("PodScheduled", "Unschedulable"):
                return each.message or each.reason
        return ""

    @property
    def waiting(self) -> str:
        """The scheduling gate or the container that the Pod waits for, and why."""
        if gates := self.spec.scheduling_gates:
            return f"held by the scheduling gate {', '.join(gate.name for gate in gates)}"
        for kind, containers in (
            ("init container", self.status.init_container_statuses),
            ("container", self.status.container_statuses),
        ):
            for container in containers:
                if not container.ready and (trouble := container.trouble):
                    return f"{trouble} ({kind} {container.name})"
        return ""

    def true_since(self, condition: str, default: float) -> float | None:
        for each in self.status.conditions:
            if (each.type, each.status) == (condition, "True"):
                return epoch(each.last_transition_time, default)
        return None


class _ManagedMetadata(Struct, gc=False):
    labels: dict[str, Raw] = field(default_factory=dict, name="f:labels")


class _Fields(Struct, gc=False):
    metadata: _ManagedMetadata = field(default_factory=_ManagedMetadata, name="f:metadata")


class _Manager(Struct, gc=False):
    manager: str = ""
    fields: _Fields = field(default_factory=_Fields, name="fieldsV1")


class _Managers(Struct, rename="camel", gc=False):
    managed_fields: tuple[_Manager, ...] = ()


class _ManagedPod(Struct, gc=False):
    metadata: _Managers


DECODER = msgspec.json.Decoder(Pod)
_TOLERATIONS = msgspec.json.Decoder(tuple[Toleration, ...])
_MANAGED = msgspec.json.Decoder(_ManagedPod)


def labels_we_sent(encoded: Encoded) -> set[str]:
    """Reads them from managedFields.

    Those are recorded before admission, so a label that it strips stays listed. One that a user
    removes does not.
    """
    managers = decode_as(_MANAGED, encoded).metadata.managed_fields
    ours = (each.fields.metadata for each in managers if each.manager == names.PROGRAM)
    return {label.removeprefix("f:") for metadata in ours for label in metadata.labels}


@BoundedCache
def shared_tolerations(encoded: bytes) -> tuple[Toleration, ...]:
    """Launchers of one template agree on them, so they share one copy."""
    return decode_as(_TOLERATIONS, encoded)


@BoundedCache
def _requests(sized: bytes) -> Requests:
    try:
        return requests_of(msgspec.json.decode(sized))
    except (InvalidError, AttributeError, TypeError):
        # An absurd amount must not make the launcher itself unreadable.
        return requests_of({})


@BoundedCache
def _charge(sized: bytes) -> Charge:
    try:
        return charge_of({"spec": msgspec.json.decode(sized)})
    except (InvalidError, AttributeError, TypeError):
        return Charge()
