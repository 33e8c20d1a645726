"""How a model's requesters are scheduled, so that its preloaders can be scheduled alike."""

from functools import lru_cache

import msgspec
from msgspec import Raw, Struct, field

from controller.model import names, pod_wire
from controller.model.charges import Charge
from controller.model.label_selector import Expression
from controller.model.nodes import Node, Toleration
from controller.model.quantity import UNIT
from controller.model.wire import decode_as

KAI_QUEUE, KUEUE_QUEUE = "kai.scheduler/queue", "kueue.x-k8s.io/queue-name"
QUEUE_LABELS = (KAI_QUEUE, "kai.scheduler/node-pool", KUEUE_QUEUE)

Labels = tuple[tuple[str, str], ...]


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
    spec, notes, labels = pod.spec, pod.metadata.annotations, pod.metadata.labels
    return _shared(
        Placement(
            gpus_given or dict(spec.requests()).get(names.NVIDIA_GPU, 0) // UNIT,
            spec.scheduler_name,
            spec.runtime_class_name,
            tuple((name, labels[name]) for name in QUEUE_LABELS if name in labels),
            pod_wire.shared_tolerations(bytes(spec.tolerations)),
            _node_selector(spec.node_selector),
            decode_as(_AFFINITY, spec.affinity).nodes.required.terms,
            _number(notes.gpu_fraction, 1),
            int(_number(notes.gpu_memory, 2**31)),
            spec.charge(),
        )
    )


@lru_cache(maxsize=1024)
def _shared(placement: Placement) -> Placement:
    """The replicas of a workload agree on it, so they share one copy."""
    return placement


def _node_selector(encoded: Raw) -> Labels:
    return tuple(sorted(decode_as(_LABELS, encoded).items()))


def _number(text: str, most: float) -> float:
    try:
        return float(text) if 0 < float(text) <= most else 0.0
    except ValueError:
        return 0.0
