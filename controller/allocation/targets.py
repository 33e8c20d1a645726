"""Turns the decisions across one node's keys into a `Target` for each key."""

from collections.abc import Mapping

from msgspec import Struct, structs

from controller.allocation.account import KeyUsage, NodeAccount
from controller.allocation.memory_budget import Division, Grant
from controller.allocation.preemption import Preemption
from controller.allocation.reasons import DeleteReason, ReasonCode
from controller.launcher.fixed_parts import SIDECAR_MEMORY
from controller.model.duration import format_time
from controller.model.names import Key, title
from controller.model.pods import Launcher
from controller.model.quantity import format_memory, parse_quantity

_UNPROVEN = (
    "idle launchers are deleted to make room only when a requester waits, as we may not list "
    "the node's Pods; grant `list` on Pods with a ClusterRole, as the chart's rbac.nodePods does"
)
_GUESSING = (
    "idle launchers are deleted one at a time, which may not make room, as we may not list the "
    "node's Pods; grant `list` on Pods with a ClusterRole, as the chart's rbac.nodePods does"
)


class Target(Struct, frozen=True):
    grant: Grant = Grant()
    budget: int = 0
    victims: Mapping[str, DeleteReason] = {}
    """By UID, the launchers that must be deleted, even if they have a hold."""
    yields_to: str = ""
    """The launcher that room is being made for."""
    for_requester: bool = False
    """A requester waits for that launcher."""
    pauses_refill: bool = False
    warnings: tuple[tuple[ReasonCode, str], ...] = ()


NO_TARGET = Target()


def targets_of(
    account: NodeAccount,
    division: Division | None,
    preemption: Preemption,
    suspect_until: float | None,
    *,
    across_namespaces: bool,
) -> dict[Key, Target]:
    """Returns the targets of the node's keys. Leaves out the keys that nothing restricts."""
    over_budget = dict.fromkeys(division.victims if division else (), DeleteReason.OVER_BUDGET)
    victims, preemptor, targets = over_budget | preemption.victims, preemption.preemptor, {}
    for key, usage in account.usages.items():
        yields = preemptor and (across_namespaces or preemptor.namespace == key.namespace)
        yields_to, for_requester = "", bool(yields and preemption.for_requester)
        if preemptor and yields:
            yields_to = f"launcher {title((preemptor.namespace, preemptor.name), (key.namespace,))}"
            yields_to += ", which a requester waits for" if for_requester else ""
        warnings = _budget_warnings(account, usage, division, suspect_until) if division else []
        if preemptor and preemptor.key == key and (preemption.unproven or preemption.guess):
            warnings.append((ReasonCode.ROOM_UNKNOWN, _GUESSING if preemption.guess else _UNPROVEN))
        grant = division.grants.get(key) if division else None
        own = {launcher.uid: why for launcher, why in victims.items() if launcher.key == key}
        if grant or own or yields_to or warnings:
            budget, limits = account.budget or 0, grant or Grant()
            targets[key] = Target(
                limits, budget, own, yields_to, for_requester, for_requester, tuple(warnings)
            )
    return targets


def with_trims(targets: dict[Key, Target], trims: Mapping[Launcher, DeleteReason]) -> None:
    """Adds the launchers that a node's limits trim to their keys' victims."""
    for launcher, why in trims.items():
        target = targets.get(launcher.key, NO_TARGET)
        targets[launcher.key] = structs.replace(
            target, victims={**target.victims, launcher.uid: why}
        )


def _budget_warnings(
    account: NodeAccount, usage: KeyUsage, division: Division, suspect_until: float | None
) -> list[tuple[ReasonCode, str]]:
    texts, budget = [], f"the idle memory budget of {format_memory(account.budget or 0)}"
    has_idle = usage.current or usage.old or usage.replaced
    if suspect_until and has_idle:
        texts.append(
            f"{budget} is smaller than one launcher, and may be a typo, so launchers stay until "
            f"{format_time(suspect_until)}"
        )
    elif division.free < 0 and has_idle:
        texts.append(
            f"idle launchers exceed {budget} by {format_memory(-division.free)}, and stay while a "
            "policy, a config or an annotation is invalid"
        )
    if usage.can_grow and usage.wanted and usage.size <= parse_quantity(SIDECAR_MEMORY).nanos:
        texts.append(
            "the idle memory budget cannot count these launchers, as their template requests no "
            "memory; give its inference-server container a request"
        )
    return [(ReasonCode.OVER_BUDGET, text) for text in texts]
