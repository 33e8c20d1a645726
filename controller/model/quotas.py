"""ResourceQuotas, and how much of them preloading may take from requesters."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from controller.model.charges import CLAIMED_GPUS, CLAIMS, OVERCOMMITTABLE
from controller.model.charges import Charge as Charge
from controller.model.charges import charge_of as charge_of
from controller.model.fields import InvalidError
from controller.model.label_selector import Expression
from controller.model.quantity import UNIT, format_nanos, parse_quantity
from controller.model.requests import PODS
from controller.model.wire import Encoded, Metadata, decode_as

_OF_CLAIMS = (CLAIMS, CLAIMED_GPUS)


class Limit(Struct, frozen=True):
    name: str
    """The resource, as the quota spells it."""
    resource: str
    """The same, as a Charge spells it."""
    hard: int
    used: int
    """Both are in billionths."""

    @property
    def reserve(self) -> int:
        """The part that preloading leaves unrequested."""
        return self.hard // 4


class Quota(Struct, frozen=True):
    namespace: str
    name: str
    resources: tuple[Limit, ...]
    scopes: tuple[Expression, ...] = ()
    """A Pod must match all of them."""

    def applies_to(self, pod: Charge) -> bool:
        traits = {
            "Terminating" if pod.has_deadline else "NotTerminating": "",
            "BestEffort" if pod.is_best_effort else "NotBestEffort": "",
        }
        if pod.priority_class:
            traits["PriorityClass"] = pod.priority_class
        if pod.has_cross_namespace_affinity:
            traits["CrossNamespacePodAffinity"] = ""
        return all(scope.matches(traits) for scope in self.scopes)

    def amounts(self, limit: Limit, pods: Iterable[Charge]) -> list[int]:
        """Returns what each of the Pods that it applies to takes of one of its limits."""
        return [pod.amount(limit.resource) for pod in pods if self.applies_to(pod)]


def why_no_preloader(
    quotas: Iterable[Quota],
    preloader: Charge,
    requesters: Collection[Charge],
    unseen: Sequence[Charge],
) -> str:
    """Names a quota of which the preloader would leave too little, or returns "".

    `unseen` are the Pods that we have created and that the quotas' status does not show yet.
    """
    for quota, limit, amount in _limits_on(quotas, preloader):
        left = limit.hard - limit.used - sum(quota.amounts(limit, unseen))
        needed = max(quota.amounts(limit, requesters), default=0)
        if limit.resource == PODS:
            # The requester may need a new launcher too.
            needed += UNIT
        kept = max(needed, limit.reserve)
        if left - amount < kept:
            return (
                f"ResourceQuota {quota.name} has {format_nanos(max(left, 0))} of {limit.name} "
                f"left; a preloader takes {format_nanos(amount)}, and {format_nanos(kept)} is "
                "kept for requesters"
            )
    return ""


def would_admit_without(
    quotas: Collection[Quota], requesters: Collection[Charge], preloaders: Sequence[Charge]
) -> bool:
    """Whether some requester would be refused now, and admitted without these preloaders."""

    def is_admitted(requester: Charge, gone: Sequence[Charge]) -> bool:
        return all(
            max(limit.used - sum(quota.amounts(limit, gone)), 0) + amount <= limit.hard
            for quota, limit, amount in _limits_on(quotas, requester)
        )

    return any(not is_admitted(each, ()) and is_admitted(each, preloaders) for each in requesters)


def launchers_within(quotas: Iterable[Quota], launcher: Charge) -> tuple[int, str] | None:
    """Returns how many more such Pods leave every quota its reserve, and the tightest's name.

    Returns None if no quota limits them.
    """
    counts = (
        (max((limit.hard - limit.reserve - limit.used) // amount, 0), quota.name)
        for quota, limit, amount in _limits_on(quotas, launcher)
    )
    return min(counts, default=None)


def _limits_on(quotas: Iterable[Quota], pod: Charge) -> Iterator[tuple[Quota, Limit, int]]:
    """Yields each limit that the Pod takes something of, and how much. No other can refuse it."""
    for quota in sorted(quotas, key=lambda each: each.name):
        if quota.applies_to(pod):
            for limit in quota.resources:
                if amount := pod.amount(limit.resource):
                    yield quota, limit, amount


class _Scope(Struct, rename="camel"):
    scope_name: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()


class _ScopeSelector(Struct, rename="camel"):
    match_expressions: tuple[_Scope, ...] = ()


class _Spec(Struct, rename="camel"):
    scopes: tuple[str, ...] = ()
    scope_selector: _ScopeSelector = field(default_factory=_ScopeSelector)


class _Status(Struct):
    hard: dict[str, str | int] = {}
    used: dict[str, str | int] = {}


class _Quota(Struct):
    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


_DECODER = msgspec.json.Decoder(_Quota)


def decode_quota(encoded: Encoded) -> Quota | None:
    """Returns None for one that limits nothing that a Pod or its claim takes."""
    quota, limits = decode_as(_DECODER, encoded), []
    selected = quota.spec.scope_selector.match_expressions
    scopes = (
        *(Expression(name, "Exists") for name in quota.spec.scopes),
        *(Expression(each.scope_name, each.operator, each.values) for each in selected),
    )
    for name, hard in sorted(quota.status.hard.items()):
        # No scope matches a ResourceClaim.
        if (resource := _charged_as(name)) and not (scopes and resource in _OF_CLAIMS):
            with suppress(InvalidError):
                amounts = hard, quota.status.used.get(name, 0)
                limits.append(Limit(name, resource, *(parse_quantity(x).nanos for x in amounts)))
    return Quota(*quota.metadata.ref, tuple(limits), scopes) if limits else None


def _charged_as(name: str) -> str:
    """Returns a Charge's name for a quota's resource, or "" if no Charge has it."""
    if name in OVERCOMMITTABLE or name.startswith("hugepages-"):
        return f"requests.{name}"
    if name in (PODS, "count/pods"):
        return PODS
    return name if name in _OF_CLAIMS or name.startswith(("requests.", "limits.")) else ""
