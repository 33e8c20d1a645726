"""Which idle launchers go. Warmth is expensive, so every doubt is settled by keeping."""

import math

from controller.model import names
from controller.model.duration import format_time
from controller.model.pods import Launcher, Models
from controller.planning.actions import DeleteReason
from controller.planning.draft import Draft
from controller.planning.plans import ReasonCode
from controller.planning.room import replacements_without_room
from controller.state.graces import Grace, GraceKind

_GRACE_TEXTS = {
    GraceKind.NODE: "the node changed, so its Ready launchers stay",
    GraceKind.DEMAND: "demand fell, so launchers that hold models stay",
    GraceKind.POLICY: "policy {} no longer applies, so its Ready launchers stay",
    GraceKind.SUSPECT: "an edit made policy {} suspect, so its Ready launchers stay",
}


def trim_current(draft: Draft) -> None:
    if len(draft.current) > draft.idle_wanted:
        staying = (each for each in draft.current if each.name not in draft.leaving)
        _trim_surplus(draft, draft.ranked(staying), draft.idle_wanted, DeleteReason.SURPLUS)


def retire_stale(draft: Draft) -> int:
    """Warm ones are the way back from a bad template. Returns how many are not replaced yet."""
    warm = draft.ranked(filter(draft.has_been_ready, draft.stale))
    for launcher in reversed(draft.ranked(draft.stale)):
        if launcher not in warm:
            draft.delete(launcher, DeleteReason.STALE)

    # A replacement that is bound takes an old launcher's place too.
    bound = [each for each in draft.bound if each.config_hash == draft.current_hash]
    places = draft.idle_wanted + len(bound)
    ready = [each for each in draft.current if each.ready and each.name not in draft.leaving]
    ready += filter(draft.has_been_ready, bound)
    replaced_at = sorted(each.ready_since or each.created for each in ready)[:places]
    if draft.snapshot.template_proven:
        replaced_at = [-math.inf] * places
    unreplaced = places - len(replaced_at)
    if len(warm) > places and _held_by_invalid_policy(draft):
        return unreplaced
    beyond = 0 if places and not unreplaced else _beyond_the_new_budget(draft)
    _trim_surplus(draft, warm, places + beyond, DeleteReason.STALE)
    if beyond and len(warm) > places:
        text = "old launchers stay, as the idle memory budget has room for fewer new ones"
        draft.say(ReasonCode.MEMORY_BUDGET, text)

    # Counted from the wanted number, so that planning again does not delete more.
    without_room = replacements_without_room(draft)
    for rank, launcher in reversed(list(enumerate(warm[:places]))):
        if rank >= unreplaced:
            if without_room or not _in_rollback_window(draft, replaced_at[places - 1 - rank]):
                draft.delete(launcher, DeleteReason.STALE)
        elif rank >= unreplaced - without_room:
            draft.delete(launcher, DeleteReason.NO_ROOM)
        else:
            draft.say(ReasonCode.ROLLOUT, "old launchers stay until their replacements are Ready")
    return min(unreplaced, len(warm))


def _beyond_the_new_budget(draft: Draft) -> int:
    """Returns how many more launchers the memory budget has room for at their old size."""
    limit = draft.snapshot.target.limit
    return max(min(draft.asked, draft.in_demand + limit.old) - draft.wanted, 0) if limit else 0


def _in_rollback_window(draft: Draft, replaced_at: float) -> bool:
    if _held_by_invalid_option(draft, names.ROLLBACK_WINDOW):
        return True
    window = draft.config_options.rollback_window
    until = max(replaced_at, draft.snapshot.rollout_since) + (window or 0)
    if not window or draft.snapshot.template_proven or not draft.before(until):
        return False
    text = f"old launchers stay for the rollback window, until {format_time(until)}"
    draft.say(ReasonCode.ROLLBACK_WINDOW, text)
    return True


def _trim_surplus(draft: Draft, ranked: list[Launcher], keep: int, why: DeleteReason) -> None:
    if len(ranked) <= keep or _held_by_invalid_policy(draft):
        return
    limit, occupied = draft.snapshot.target.limit, len(draft.bound)
    if why is DeleteReason.STALE:
        occupied -= sum(each.config_hash == draft.current_hash for each in draft.bound)
    for rank in reversed(range(keep, len(ranked))):
        launcher, position = ranked[rank], occupied + rank
        over_budget = limit is not None and position >= draft.in_demand + limit.current
        if over_budget or not _in_grace(draft, launcher, position):
            asked_for = over_budget and position < draft.asked
            reason = DeleteReason.OVER_BUDGET if asked_for else why
            draft.delete(launcher, reason, checks_node=draft.has_been_ready(launcher))


def _held_by_invalid_policy(draft: Draft) -> bool:
    if policies := draft.snapshot.invalid_policies:
        text = f"surplus launchers stay while policy {', '.join(policies)} is invalid"
        draft.say(ReasonCode.POLICY_INVALID, text)
    return bool(policies)


def _held_by_invalid_option(draft: Draft, option: str) -> bool:
    if invalid := option in draft.config_options.errors:
        draft.say(
            ReasonCode.OPTION_INVALID, f"launchers stay while the config's {option} is invalid"
        )
    return invalid


def _in_grace(draft: Draft, launcher: Launcher, position: int) -> bool:
    for grace in sorted(draft.snapshot.graces, key=lambda grace: -grace.until):
        if (
            position < grace.count
            and _protects(draft, grace, launcher)
            and draft.before(grace.until)
        ):
            why = _GRACE_TEXTS[grace.cause].format(grace.policy)
            text = f"{why} for a grace period, until {format_time(grace.until)}"
            draft.say(ReasonCode(grace.cause.value), text, grace.until, grace.count)
            return True
    return launcher.models is Models.SOME and _held_by_invalid_option(draft, names.KEEP_ALIVE)


def _protects(draft: Draft, grace: Grace, launcher: Launcher) -> bool:
    if grace.cause is GraceKind.DEMAND:
        return launcher.models is Models.SOME
    # Once a policy applies again, its count acts at once.
    overruled = grace.cause is GraceKind.POLICY and draft.snapshot.asks
    return draft.has_been_ready(launcher) and not overruled
