"""Any Pod on a node, reduced to the room that it takes."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from controller.model import pod_wire
from controller.model.duration import epoch
from controller.model.label_selector import LabelSelector
from controller.model.names import NVIDIA_GPU, PRELOADER
from controller.model.preloaders import decode_preloader
from controller.model.quantity import UNIT
from controller.model.requests import MEMORY, PODS, Requests
from controller.model.wire import ANYTHING, Encoded, decode_as


class AntiAffinityTerm(Struct, frozen=True, rename="camel"):
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


class Occupant(Struct, frozen=True):
    uid: str
    namespace: str
    requests: Requests
    labels: Mapping[str, str] = {}
    anti_affinity: tuple[AntiAffinityTerm, ...] = ()
    """Only the required terms."""
    ends_at: float | None = None
    """Set while it is terminating."""
    created: float = 0.0
    is_watched: bool = False
    """It is a requester or a preloader, which our watch reports if we serve its namespace."""

    def repels(self, other: "Occupant") -> bool:
        """We do not read namespaces' labels, so a selector of them is taken to match."""
        return any(
            term.label_selector is not None
            and term.label_selector.matches(other.labels)
            and (
                term.namespace_selector or other.namespace in (term.namespaces or [self.namespace])
            )
            for term in self.anti_affinity
        )


class OtherPods(Struct, frozen=True, array_like=True, gc=False):
    """The sum of a node's Pods that are none of our launchers, requesters and preloaders."""

    gpus: Annotated[int, Meta(ge=0)] = 0
    """Those that a device plugin gave them."""
    gpus_since: float = 0.0
    """When the newest of them that has GPUs was created."""
    cpu: Annotated[int, Meta(ge=0)] = 0
    memory: Annotated[int, Meta(ge=0)] = 0
    pods: Annotated[int, Meta(ge=0)] = 0
    not_theirs: tuple[str, ...] = ()
    """The GPUs that a preloader has had since `gpus_since`."""

    @classmethod
    def of(cls, pods: Collection[Occupant]) -> "OtherPods":
        used: Counter[str] = Counter()
        for pod in pods:
            used.update(dict(pod.requests))
        with_gpus = (each.created for each in pods if NVIDIA_GPU in dict(each.requests))
        since = max(with_gpus, default=0.0)
        return cls(used[NVIDIA_GPU] // UNIT, since, used["cpu"], used[MEMORY], len(pods))

    @property
    def requests(self) -> dict[str, int]:
        return {"cpu": self.cpu, MEMORY: self.memory, PODS: self.pods * UNIT}


NO_OTHER_PODS = OtherPods()


class _Required(Struct):
    terms: tuple[AntiAffinityTerm, ...] = field(
        default=(), name="requiredDuringSchedulingIgnoredDuringExecution"
    )


class _Affinity(Struct):
    against: _Required = field(default_factory=_Required, name="podAntiAffinity")


def anti_affinity_in(affinity: Any) -> tuple[AntiAffinityTerm, ...]:
    return msgspec.convert(affinity, _Affinity).against.terms


def decode_occupant(encoded: Encoded) -> Occupant:
    pod = decode_as(pod_wire.DECODER, encoded)
    meta, terms = pod.metadata, anti_affinity_in(decode_as(ANYTHING, pod.spec.affinity))
    ends_at = meta.deletion_timestamp.timestamp() if meta.deletion_timestamp else None
    requests, created = pod.spec.requests(), epoch(meta.creation_timestamp, 0.0)
    is_watched = bool(
        decode_preloader(pod) if PRELOADER in meta.labels else meta.annotations.server_config
    )
    return Occupant(
        meta.uid, meta.namespace, requests, meta.labels, terms, ends_at, created, is_watched
    )
