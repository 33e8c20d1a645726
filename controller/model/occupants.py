"""Any Pod on a node, reduced to the room that it takes."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct, field

from controller.model import pod_wire
from controller.model.label_selector import LabelSelector
from controller.model.requests import Requests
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
    return Occupant(meta.uid, meta.namespace, pod.spec.requests(), meta.labels, terms, ends_at)
