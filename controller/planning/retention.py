"""Which idle launchers go. Warmth is expensive, so every doubt is settled by keeping."""

from collections.abc import Iterable

from controller.model.duration import format_time
from controller.model.pods import Launcher, Models
from controller.planning.draft import Draft
from controller.planning.graces import Cause
from controller.planning.outcome import Code, Why
from controller.planning.room import replacements_without_room

_GRACE_TEXTS = {
    Cause.NODE: "the node changed, so its Ready launchers stay",
    Cause.DEMAND: "demand fell, so launchers that hold models stay",
}


def most_valuable_first(launchers: Iterable[Launcher]) -> list[Launcher]:
    def expendability(launcher: Launcher) -> tuple[int, float, str]:
        worth = 2 + launcher.models if launcher.ready else launcher.scheduled_at is not None
        return -worth, launcher.created, launcher.name

    return sorted(launchers, key=expendability)


def trim_current(draft: Draft) -> None:
    if len(draft.current) > draft.idle_wanted:
        _trim_surplus(draft, most_valuable_first(draft.current), Why.SURPLUS)


def retire_stale(draft: Draft) -> None:
    """Ready ones are the way back from a bad template, so they outlast the doubt about it."""
    ranked = most_valuable_first(draft.stale)
    warm = [launcher for launcher in ranked if launcher.ready]
    for launcher in ranked[len(warm) :]:
        draft.delete(launcher, Why.STALE)

    if len(warm) > draft.idle_wanted and _held_by_invalid_policy(draft):
        return
    if draft.snapshot.template_proven:
        for launcher in reversed(warm):
            draft.delete(launcher, Why.STALE)
        return

    _trim_surplus(draft, warm, Why.STALE)
    standing_in = warm[: draft.idle_wanted]
    # Counted from the wanted number, so that planning again does not delete more.
    keep = max(draft.idle_wanted - replacements_without_room(draft), 0)
    for launcher in reversed(standing_in[keep:]):
        draft.delete(launcher, Why.NO_ROOM)
    if standing_in[:keep]:
        draft.say(Code.ROLLOUT, "old launchers stay until one of the new template is Ready")


def _trim_surplus(draft: Draft, ranked: list[Launcher], why: Why) -> None:
    if len(ranked) <= draft.idle_wanted or _held_by_invalid_policy(draft):
        return
    for rank in reversed(range(draft.idle_wanted, len(ranked))):
        if not _in_grace(draft, ranked[rank], len(draft.bound) + rank):
            draft.delete(ranked[rank], why)


def _held_by_invalid_policy(draft: Draft) -> bool:
    if policies := draft.snapshot.invalid_policies:
        text = f"surplus launchers stay while policy {', '.join(policies)} is invalid"
        draft.say(Code.POLICY_INVALID, text)
    return bool(policies)


def _in_grace(draft: Draft, launcher: Launcher, position: int) -> bool:
    for grace in sorted(draft.snapshot.graces, key=lambda grace: -grace.until):
        worth_it = launcher.ready if grace.cause is Cause.NODE else launcher.models is Models.SOME
        if worth_it and position < grace.count and draft.before(grace.until):
            text = (
                f"{_GRACE_TEXTS[grace.cause]} for a grace period, until {format_time(grace.until)}"
            )
            draft.say(Code(grace.cause.value), text, grace.until, grace.count)
            return True
    return False
