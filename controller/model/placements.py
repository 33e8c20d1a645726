"""How a model's requesters are scheduled, so that its preloaders can be scheduled alike."""

from typing import TypeVar

import msgspec
from msgspec import Raw, Struct, field

from controller.model import names, pod_wire
from controller.model.charges import Charge
from controller.model.label_selector import Expression
from controller.model.nodes import Node, Toleration
from controller.model.quantity import UNIT
from controller.model.sharing import BoundedCache
from controller.model.wire import decode_as

KAI_QUEUE, KUEUE_QUEUE = "kai.scheduler/queue", "kueue.x-k8s.io/queue-name"
QUEUE_LABELS = (KAI_QUEUE, "kai.scheduler/node-pool", KUEUE_QUEUE)

_MOST_BYTES_OF_A_PART = 4096
_FEW_TOLERATIONS = 8

Labels = tuple[tuple[str, str], ...]
T = TypeVar("T")


class NodeTerm(Struct, frozen=True, rename="camel", omit_defaults=True):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()

    def matches(self, node: Node) -> bool:
        return all(each.matches(node.labels) for each in self.match_expressions) and all(
            each.matches({"metadata.name": node.name}) for each in self.match_fields
        )


class Placement(Struct, frozen=True, omit_defaults=True):
    gpus: int = 0
    """0 until we know."""
    scheduler: str = ""
    runtime_class: str = ""
    queue: Labels = ()
    tolerations: tuple[Toleration, ...] = ()
    node_selector: Labels = ()
    node_terms: tuple[NodeTerm, ...] = ()
    """Of its required node affinity. Any one suffices."""
    fraction: float = 0.0
    """The part of a GPU that it asks KAI for."""
    gpu_mebibytes: int = 0
    """The same, given as memory."""
    pod_charge: Charge = Charge()
    """What its Pod costs a quota, without its claims."""

    @property
    def shares_gpus(self) -> bool:
        return bool(self.fraction or self.gpu_mebibytes)

    def charge(self, gpus: int, *, claims: bool) -> Charge:
        """Estimates what the next requester costs a quota, if it takes this many GPUs."""
        if self.shares_gpus:
            return self.pod_charge
        return self.pod_charge.with_gpus(gpus, claims=claims)

    def selects(self, node: Node) -> bool:
        return all(node.labels.get(key) == value for key, value in self.node_selector) and (
            not self.node_terms or any(term.matches(node) for term in self.node_terms)
        )

    def share_on(self, node: Node) -> float:
        """Returns the part of each of its GPUs that a requester takes on the node."""
        memory = node.number(f"{names.NVIDIA_GPU}.memory")
        by_memory = self.gpu_mebibytes / memory if memory else 0.0
        return self.fraction or by_memory or 1 / node.shares_per_gpu


class _Required(Struct):
    terms: tuple[NodeTerm, ...] = field(default=(), name="nodeSelectorTerms")


class _NodeAffinity(Struct):
    required: _Required = field(
        default_factory=_Required, name="requiredDuringSchedulingIgnoredDuringExecution"
    )


class _Affinity(Struct):
    nodes: _NodeAffinity = field(default_factory=_NodeAffinity, name="nodeAffinity")


_AFFINITY = msgspec.json.Decoder(_Affinity)
_LABELS = msgspec.json.Decoder(dict[str, str])


def placement_of(pod: pod_wire.Pod, gpus_given: int = 0) -> Placement:
    """Leaves out any part that is very large, as a Placement outlives its Pod and is saved."""
    spec, labels = pod.spec, pod.metadata.labels
    tolerations = pod_wire.shared_tolerations(bytes(spec.tolerations))
    placement = Placement(
        dict(spec.requests()).get(names.NVIDIA_GPU, 0) // UNIT or gpus_given,
        spec.scheduler_name[: pod_wire.MOST_NAME_LENGTH],
        spec.runtime_class_name,
        tuple((name, labels[name]) for name in QUEUE_LABELS if name in labels),
        _if_small(tolerations, tolerations[:_FEW_TOLERATIONS]),
        _if_small(_node_selector(spec.node_selector), ()),
        _if_small(decode_as(_AFFINITY, spec.affinity).nodes.required.terms, ()),
        *kai_share(pod),
        _if_small(spec.charge(), Charge()),
    )
    return _shared(msgspec.json.encode(placement))


def kai_share(pod: pod_wire.Pod) -> tuple[float, int]:
    """Returns the fraction of a GPU and the mebibytes that the Pod asks KAI for."""
    if pod.spec.scheduler_name in ("", "default-scheduler"):
        return 0.0, 0
    notes = pod.metadata.annotations
    return _number(notes.gpu_fraction, 1), int(_number(notes.gpu_memory, 2**31))


def _if_small(part: T, otherwise: T) -> T:
    return part if len(msgspec.json.encode(part)) <= _MOST_BYTES_OF_A_PART else otherwise


@BoundedCache
def _shared(encoded: bytes) -> Placement:
    """The replicas of a workload agree on it, so they share one copy."""
    return msgspec.json.decode(encoded, type=Placement)


def _node_selector(encoded: Raw) -> Labels:
    return tuple(sorted(decode_as(_LABELS, encoded).items()))


def _number(text: str, most: float) -> float:
    try:
        return float(text) if 0 < float(text) <= most else 0.0
    except ValueError:
        return 0.0
