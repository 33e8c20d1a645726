"""Deletes the idle launchers that nothing keeps, and says what keeps the others."""

from controller.allocation.holds import Hold, retention
from controller.allocation.reasons import DeleteReason, ReasonCode
from controller.planning.builder import PlanBuilder
from controller.planning.quota import replacements_without_quota


def remove_victims(builder: PlanBuilder) -> None:
    """Deletes the launchers that the allocation has picked as victims."""
    target = builder.snapshot.target
    for launcher in (*builder.staged, *builder.old, *builder.current) if target.victims else ():
        if why := target.victims.get(launcher.uid):
            # A budget may be a share of the node's memory, whose watch may lag.
            checks_node = why is DeleteReason.OVER_BUDGET and builder.has_been_ready(launcher)
            builder.delete(launcher, why, checks_node=checks_node)
            if why is DeleteReason.GAVE_WAY:
                builder.say(ReasonCode.GIVING_WAY, f"a launcher gives way to {target.yields_to}")


def trim(builder: PlanBuilder) -> int:
    """Deletes surplus and old launchers that have no hold. Returns how many old ones remain.

    Only old launchers whose replacement is not Ready are counted.
    """
    if not builder.old and len(builder.current) <= builder.asked - builder.occupied:
        return 0
    granted = builder.wanted if builder.wanted < builder.asked else None
    kept = retention(builder, builder.now, granted)
    # Wanted launchers that go for another reason are replaced by as many surplus ones.
    going = sum(each.name in builder.leaving for each in kept.wanted)
    for launcher, hold in reversed(kept.surplus[going:]):
        if hold is None:
            builder.delete(
                launcher, DeleteReason.SURPLUS, checks_node=builder.has_been_ready(launcher)
            )
        elif launcher.name not in builder.leaving:
            _explain(builder, hold)

    without_quota = replacements_without_quota(builder) if kept.old else 0
    for rank, (launcher, hold) in reversed(list(enumerate(kept.old))):
        in_window = hold and hold.reason is ReasonCode.ROLLBACK_WINDOW
        if hold is None or (in_window and without_quota):
            is_surplus = rank >= builder.asked and builder.has_been_ready(launcher)
            builder.delete(launcher, DeleteReason.STALE, checks_node=is_surplus)
        elif hold.reason is ReasonCode.ROLLOUT and rank >= kept.places_open - without_quota:
            builder.delete(launcher, DeleteReason.NO_ROOM)
        elif launcher.name not in builder.leaving:
            _explain(builder, hold)
        builder.expendable += [launcher] if in_window else []
    if granted is not None and kept.places_open and len(kept.old) > builder.idle_wanted:
        text = "old launchers stay, as the idle memory budget has room for fewer new ones"
        builder.say(ReasonCode.MEMORY_BUDGET, text)
    return min(kept.places_open, sum(hold is not None for _, hold in kept.old))


def _explain(builder: PlanBuilder, hold: Hold) -> None:
    if hold.until:
        builder.wait_until(hold.until)
    if grace := hold.grace:
        builder.say(hold.reason, hold.text, grace.until, grace.count)
    elif hold.text:
        builder.say(hold.reason, hold.text)
