"""Server-requesting Pods."""

import re

import msgspec
from msgspec import Struct

from controller.model import names, pod_wire
from controller.model.accelerators import Accelerators
from controller.model.duration import epoch
from controller.model.names import Ref
from controller.model.placements import Labels, Placement, kai_share, placement_of
from controller.model.quantity import UNIT
from controller.model.requests import Requests
from controller.model.sharing import intern

_MOST_GPUS = 64
_ACCELERATORS = Accelerators()
# How a container runtime says that it could not give a container its GPUs.
_GPU_RUNTIME_ERROR = re.compile(r"nvidia-container|NVML|CDI dev", re.IGNORECASE)
_ASLEEP_LABEL = re.compile(rf'"({re.escape(names.ASLEEP_PREFIX)}[-\w.]+)"'.encode())


class Requester(Struct, frozen=True, gc=False):
    """A server-requesting Pod that is on a node and has not ended."""

    namespace: str
    node: str
    name: str
    uid: str
    server_config: str
    scheduled_at: float = 0.0
    ready_since: float | None = None
    gpus: tuple[str, ...] = ()
    steered_by: tuple[str, ...] = ()
    """The `asleep` labels that its affinity names."""
    labels: Labels = ()
    placement: Placement = Placement()
    workload: str = ""
    """Its controller as KIND/NAME, or else the Pod itself."""
    opts_out: bool = False
    error: str = ""
    """What the binder has written on it."""
    requests: Requests = ()
    has_claims: bool = False
    """Its Pod has ResourceClaims."""
    node_fault: str = ""
    """How its node has failed it, in the kubelet's words."""

    @property
    def model(self) -> Ref:
        return Ref(self.namespace, self.server_config)


class InactiveRequester(Struct, frozen=True, gc=False):
    """One that has no node yet, is terminating, or was ended by its node. It makes no demand."""

    pod: Requester
    since: float
    """When it was created, or else deleted."""
    ending: bool = False
    waiting: str = ""
    """Why it is not scheduled, once someone has said so."""
    unschedulable: bool = False
    """The scheduler has tried to place it, and failed. That is never so while it is gated."""

    @property
    def namespace(self) -> str:
        return self.pod.namespace


class _BinderStatus(Struct):
    errors: tuple[str, ...] | None = msgspec.field(default=None, name="Errors")


def decode_requester(pod: pod_wire.Pod) -> Requester | InactiveRequester:
    meta, notes = pod.metadata, pod.metadata.annotations
    created = epoch(meta.creation_timestamp, 0.0)
    # A kubelet that refuses a Pod drops its conditions.
    started = epoch(pod.status.start_time, created) if pod.has_finished else created
    listed = notes.accelerators.split(",", _MOST_GPUS)[:_MOST_GPUS]
    gpus = tuple(intern(uuid[:80]) for uuid in listed if uuid)[: _most_gpus(pod)]
    steered_by = {intern(x.decode()) for x in _ASLEEP_LABEL.findall(bytes(pod.spec.affinity))}
    requester = Requester(
        intern(meta.namespace),
        intern(pod.spec.node_name),
        meta.name,
        meta.uid,
        intern(notes.server_config),
        scheduled_at=pod.true_since("PodScheduled", created) or started,
        ready_since=pod.true_since("Ready", created),
        gpus=gpus,
        steered_by=tuple(sorted(steered_by)),
        labels=shared_labels(meta.labels),
        placement=placement_of(pod, len(gpus)),
        workload=intern(_workload(meta)),
        opts_out=notes.steer.lower() == "false",
        error=_binder_error(notes.binder_status),
        requests=pod.spec.requests(),
        has_claims=bool(pod.spec.resource_claims),
        node_fault=node_fault_of(pod),
    )
    if meta.deletion_timestamp:
        deleted_at = meta.deletion_timestamp.timestamp() - meta.deletion_grace_period_seconds
        return InactiveRequester(requester, deleted_at, ending=True)
    if pod.has_finished:
        return InactiveRequester(requester, created)
    if not requester.node:
        failed = bool(pod.unschedulable) and not pod.spec.scheduling_gates
        waiting = pod.unschedulable if failed else pod.waiting
        return InactiveRequester(requester, created, waiting=waiting, unschedulable=failed)
    return requester


def node_fault_of(pod: pod_wire.Pod) -> str:
    """Returns why the kubelet refused or ended the Pod, or could not give it its GPUs."""
    status = pod.status
    if not pod.spec.node_name:
        return ""
    # A Pod whose own containers have failed has no reason.
    if status.phase == "Failed" and status.reason not in ("", "DeadlineExceeded"):
        return intern(f"{status.reason}: {status.message}".removesuffix(": ")[:200])
    for each in (x for x in status.container_statuses if not x.ready):
        for detail in (each.state.waiting, each.state.terminated, each.last_state.terminated):
            if detail and (found := _GPU_RUNTIME_ERROR.search(detail.message)):
                return intern(f"{detail.reason}: {detail.message[found.start() :]}"[:200])
    return ""


def shared_labels(labels: dict[str, str]) -> Labels:
    return tuple((intern(name), intern(value)) for name, value in labels.items())


def _most_gpus(pod: pod_wire.Pod) -> int:
    """Returns how many GPUs the Pod can hold. Its author could list any in its annotation."""
    if pod.spec.resource_claims or any(kai_share(pod)):
        return _MOST_GPUS
    amounts = {name: x // UNIT for name, x in pod.spec.requests() if _ACCELERATORS.row_for(name)}
    return amounts.get(names.NVIDIA_GPU) or sum(amounts.values())


def _workload(meta: pod_wire.Metadata) -> str:
    owner = next((each for each in meta.owner_references if each.controller), None)
    if owner is None:
        return f"Pod/{meta.name}"
    suffix = "-" + meta.labels.get("pod-template-hash", "/")
    if owner.kind == "ReplicaSet" and owner.name.endswith(suffix):
        return f"Deployment/{owner.name.removesuffix(suffix)}"
    return f"{owner.kind}/{owner.name}"


def _binder_error(status: str) -> str:
    try:
        errors = msgspec.json.decode(status or "{}", type=_BinderStatus).errors
    except (msgspec.DecodeError, RecursionError):
        return ""
    return "; ".join(errors or ())[:500]
