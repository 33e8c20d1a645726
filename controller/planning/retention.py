"""Which idle launchers go. Warmth is expensive, so every doubt is settled by keeping."""

import math

from controller.model import names
from controller.model.duration import format_time
from controller.model.pods import Launcher, Models
from controller.planning.actions import DeleteReason
from controller.planning.builder import PlanBuilder
from controller.planning.plans import ReasonCode
from controller.planning.room import replacements_without_room
from controller.state.graces import Grace, GraceKind

_GRACE_TEXTS = {
    GraceKind.NODE: "the node changed, so its Ready launchers stay",
    GraceKind.DEMAND: "demand fell, so launchers that hold models stay",
    GraceKind.POLICY: "policy {} no longer applies, so its Ready launchers stay",
    GraceKind.SUSPECT: "an edit made policy {} suspect, so its Ready launchers stay",
}


def trim_current(builder: PlanBuilder) -> None:
    if len(builder.current) > builder.idle_wanted:
        staying = (each for each in builder.current if each.name not in builder.leaving)
        _trim_surplus(builder, builder.ranked(staying), builder.idle_wanted, DeleteReason.SURPLUS)


def retire_stale(builder: PlanBuilder) -> int:
    """Warm ones are the way back from a bad template. Returns how many are not replaced yet."""
    warm = builder.ranked(filter(builder.has_been_ready, builder.stale))
    for launcher in reversed(builder.ranked(builder.stale)):
        if launcher not in warm:
            builder.delete(launcher, DeleteReason.STALE)

    # A replacement that is bound takes an old launcher's place too.
    bound = [each for each in builder.bound if each.config_hash == builder.current_hash]
    places = builder.idle_wanted + len(bound)
    ready = [each for each in builder.current if each.ready and each.name not in builder.leaving]
    ready += filter(builder.has_been_ready, bound)
    replaced_at = sorted(each.ready_since or each.created for each in ready)[:places]
    if builder.snapshot.template_proven:
        replaced_at = [-math.inf] * places
    unreplaced = places - len(replaced_at)
    if len(warm) > places and _held_by_invalid_policy(builder):
        return unreplaced
    beyond = 0 if places and not unreplaced else _beyond_the_new_budget(builder)
    _trim_surplus(builder, warm, places + beyond, DeleteReason.STALE)
    if beyond and len(warm) > places:
        text = "old launchers stay, as the idle memory budget has room for fewer new ones"
        builder.say(ReasonCode.MEMORY_BUDGET, text)

    # Counted from the wanted number, so that planning again does not delete more.
    without_room = replacements_without_room(builder)
    for rank, launcher in reversed(list(enumerate(warm[:places]))):
        if rank >= unreplaced:
            if without_room or not _in_rollback_window(builder, replaced_at[places - 1 - rank]):
                builder.delete(launcher, DeleteReason.STALE)
        elif rank >= unreplaced - without_room:
            builder.delete(launcher, DeleteReason.NO_ROOM)
        else:
            builder.say(ReasonCode.ROLLOUT, "old launchers stay until their replacements are Ready")
    return min(unreplaced, len(warm))


def _beyond_the_new_budget(builder: PlanBuilder) -> int:
    """Returns how many more launchers the memory budget has room for at their old size."""
    limit = builder.snapshot.target.limit
    return (
        max(min(builder.asked, builder.in_demand + limit.old) - builder.wanted, 0) if limit else 0
    )


def _in_rollback_window(builder: PlanBuilder, replaced_at: float) -> bool:
    if _held_by_invalid_option(builder, names.ROLLBACK_WINDOW):
        return True
    window = builder.config_options.rollback_window
    until = max(replaced_at, builder.snapshot.rollout_since) + (window or 0)
    if not window or builder.snapshot.template_proven or not builder.wait_until(until):
        return False
    text = f"old launchers stay for the rollback window, until {format_time(until)}"
    builder.say(ReasonCode.ROLLBACK_WINDOW, text)
    return True


def _trim_surplus(
    builder: PlanBuilder, ranked: list[Launcher], keep: int, why: DeleteReason
) -> None:
    if len(ranked) <= keep or _held_by_invalid_policy(builder):
        return
    limit, occupied = builder.snapshot.target.limit, len(builder.bound)
    if why is DeleteReason.STALE:
        occupied -= sum(each.config_hash == builder.current_hash for each in builder.bound)
    for rank in reversed(range(keep, len(ranked))):
        launcher, position = ranked[rank], occupied + rank
        over_budget = limit is not None and position >= builder.in_demand + limit.current
        if over_budget or not _in_grace(builder, launcher, position):
            asked_for = over_budget and position < builder.asked
            reason = DeleteReason.OVER_BUDGET if asked_for else why
            builder.delete(launcher, reason, checks_node=builder.has_been_ready(launcher))


def _held_by_invalid_policy(builder: PlanBuilder) -> bool:
    if policies := builder.snapshot.invalid_policies:
        text = f"surplus launchers stay while policy {', '.join(policies)} is invalid"
        builder.say(ReasonCode.POLICY_INVALID, text)
    return bool(policies)


def _held_by_invalid_option(builder: PlanBuilder, option: str) -> bool:
    if invalid := option in builder.config_options.errors:
        builder.say(
            ReasonCode.OPTION_INVALID, f"launchers stay while the config's {option} is invalid"
        )
    return invalid


def _in_grace(builder: PlanBuilder, launcher: Launcher, position: int) -> bool:
    for grace in sorted(builder.snapshot.graces, key=lambda grace: -grace.until):
        if (
            position < grace.count
            and _protects(builder, grace, launcher)
            and builder.wait_until(grace.until)
        ):
            why = _GRACE_TEXTS[grace.cause].format(grace.policy)
            text = f"{why} for a grace period, until {format_time(grace.until)}"
            builder.say(ReasonCode(grace.cause.value), text, grace.until, grace.count)
            return True
    return launcher.models is Models.SOME and _held_by_invalid_option(builder, names.KEEP_ALIVE)


def _protects(builder: PlanBuilder, grace: Grace, launcher: Launcher) -> bool:
    if grace.cause is GraceKind.DEMAND:
        return launcher.models is Models.SOME
    # Once a policy applies again, its count acts at once.
    overruled = grace.cause is GraceKind.POLICY and builder.snapshot.desired
    return builder.has_been_ready(launcher) and not overruled
