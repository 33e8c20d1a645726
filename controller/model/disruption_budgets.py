"""PodDisruptionBudgets: the users' own, and the one with which we protect bound launchers."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct, field

from controller.model import names
from controller.model.fields import Json
from controller.model.label_selector import LabelSelector
from controller.model.wire import Encoded, Metadata, decode_as, version_number

OUR_BUDGET = f"{names.PROGRAM}-bound-launchers"


class _Spec(Struct, frozen=True, rename="camel"):
    selector: LabelSelector | None = None
    max_unavailable: int | str | None = None
    min_available: int | str | None = None


class _Status(Struct, rename="camel"):
    disruptions_allowed: int = 0


class _Budget(Struct):
    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


class DisruptionBudget(Struct, frozen=True):
    namespace: str
    name: str
    version: int
    spec: _Spec
    allows_eviction: bool

    def selects(self, labels: Iterable[tuple[str, str]]) -> bool:
        return self.spec.selector is not None and self.spec.selector.matches(dict(labels))

    def has_spec_of(self, body: Json) -> bool:
        return self.spec == msgspec.convert(body["spec"], _Spec)


_DECODER = msgspec.json.Decoder(_Budget)


def decode_budget(encoded: Encoded) -> DisruptionBudget:
    budget = decode_as(_DECODER, encoded)
    meta, allows = budget.metadata, budget.status.disruptions_allowed > 0
    version = version_number(meta.resource_version)
    return DisruptionBudget(meta.namespace, meta.name, version, budget.spec, allows)


def our_budget(left_out: Iterable[str]) -> Json:
    """Refuses to evict bound launchers, but for those whose `dual` label is `left_out`."""
    expressions: list[Json] = [{"key": names.DUAL, "operator": "Exists"}]
    if values := sorted(left_out):
        expressions.append({"key": names.DUAL, "operator": "NotIn", "values": values})
    selector = {"matchLabels": {names.COMPONENT: names.LAUNCHER}, "matchExpressions": expressions}
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {
            "name": OUR_BUDGET,
            "labels": {names.MANAGED_BY: names.PROGRAM},
            "annotations": {names.FORMAT: "1"},
        },
        # With neither number, Kubernetes allows no eviction. A maxUnavailable needs owners that
        # have a scale, and a minAvailable that is never met shows Pods as missing, so alerts fire.
        "spec": {"maxUnavailable": None, "minAvailable": None, "selector": selector},
    }
