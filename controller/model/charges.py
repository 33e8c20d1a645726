"""What a Pod costs a ResourceQuota, by the arithmetic of the API server's admission."""

from msgspec import Struct, structs

from controller.model import names
from controller.model.devices import NVIDIA_DRIVER
from controller.model.fields import Json
from controller.model.quantity import UNIT
from controller.model.requests import HOST_PORT, PODS, Requests, limit_of, requests_of

GPUS = f"requests.{names.NVIDIA_GPU}"
CLAIMS = "count/resourceclaims.resource.k8s.io"
CLAIMED_GPUS = f"{NVIDIA_DRIVER}.deviceclass.resource.k8s.io/devices"
OVERCOMMITTABLE = ("cpu", "memory", "ephemeral-storage")


class Charge(Struct, frozen=True, omit_defaults=True):
    """What one Pod costs a quota, and the traits by which a quota's scopes select it."""

    amounts: Requests = ((PODS, UNIT),)
    """By a quota's names for them, such as `requests.cpu`."""
    priority_class: str = ""
    has_deadline: bool = False
    is_best_effort: bool = False
    has_cross_namespace_affinity: bool = False

    def amount(self, resource: str) -> int:
        return next((amount for name, amount in self.amounts if name == resource), 0)

    def with_gpus(self, gpus: int, *, claims: bool) -> "Charge":
        """Returns the charge with these GPUs instead of its own, from one claim or a plugin."""
        amounts = dict(self.amounts) | dict.fromkeys((GPUS, CLAIMS, CLAIMED_GPUS), 0)
        amounts[CLAIMED_GPUS if claims else GPUS] = gpus * UNIT
        if claims and gpus:
            amounts[CLAIMS] = UNIT
        return structs.replace(self, amounts=_sorted(amounts))


def charge_of(pod: Json, claimed_gpus: int = 0) -> Charge:
    """Returns what the Pod costs, with a ResourceClaim of its own for `claimed_gpus`."""
    spec = pod["spec"]
    amounts = {f"limits.{name}": limit_of(spec, name) for name in OVERCOMMITTABLE}
    for name, amount in requests_of(spec):
        if not name.startswith(HOST_PORT):
            amounts[name if name == PODS else f"requests.{name}"] = amount
    if claimed_gpus:
        amounts |= {CLAIMS: UNIT, CLAIMED_GPUS: claimed_gpus * UNIT}
    own = spec | {"overhead": {}}
    sized = {name for name, _ in requests_of(own)} | {
        x for x in ("cpu", "memory") if limit_of(own, x)
    }
    return Charge(
        _sorted(amounts),
        spec.get("priorityClassName", ""),
        has_deadline=spec.get("activeDeadlineSeconds") is not None,
        is_best_effort=sized.isdisjoint(("cpu", "memory")),
        has_cross_namespace_affinity=_crosses_namespaces(spec.get("affinity", {})),
    )


def _sorted(amounts: dict[str, int]) -> Requests:
    return tuple(sorted((name, amount) for name, amount in amounts.items() if amount > 0))


def _crosses_namespaces(affinity: Json) -> bool:
    terms = [
        term.get("podAffinityTerm", term)
        for kind in ("podAffinity", "podAntiAffinity")
        for listed in affinity.get(kind, {}).values()
        for term in listed
    ]
    return any(term.get("namespaces") or "namespaceSelector" in term for term in terms)
