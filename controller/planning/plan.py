"""The one place where rules meet a key's state. The controller and the commands both call it."""

from controller.allocation.fit import closed_because
from controller.model.duration import format_time
from controller.model.pods import Launcher
from controller.model.quantity import format_memory
from controller.planning import phases, retention
from controller.planning.actions import (
    Action,
    Create,
    DeleteReason,
    Patch,
    Verify,
    is_housekeeping,
    is_staging,
)
from controller.planning.draft import Draft
from controller.planning.gangs import tend_groups
from controller.planning.patches import patch_launchers
from controller.planning.plans import NOTHING_STAGED, Plan, ReasonCode
from controller.planning.snapshots import Snapshot
from controller.planning.staging import stage
from controller.planning.tally import tally
from controller.state.options import Options
from controller.state.revisions import DryRunResult, Revision
from controller.state.suspects import config_missing


def plan(snapshot: Snapshot, now: float, options: Options) -> Plan:
    draft = Draft(snapshot, now, options)
    in_phase = [phases.phase_of(launcher, draft) for launcher in snapshot.launchers]
    backoff_over = _backoff_is_over(draft)
    closed, old, staged = "", 0, NOTHING_STAGED

    for orphan in snapshot.orphans:
        draft.delete(orphan, DeleteReason.ORPHANED)
    revision = _usable_revision(draft)
    if revision is None:
        # A template that waits for its dry run may be about to fill its group.
        if not (snapshot.revision and snapshot.revision.untried):
            tend_groups(draft, joining=None)
    elif snapshot.node is None or snapshot.node.draining:
        _vacate(draft)
    else:
        closed = closed_because(snapshot.node, revision.trial.tolerations)
        admissible = revision.trial.verdict is not DryRunResult.DENIED
        _remove_unfit(draft)
        if admissible and not closed:
            _replace_stuck(draft, phases.stuck_ones(draft, in_phase))
        retention.trim_current(draft)
        if draft.stale:
            old = retention.retire_stale(draft) if admissible else len(draft.stale)
        if draft.missing and closed:
            draft.say(ReasonCode.NODE_CLOSED, closed)
        elif draft.missing and not admissible:
            draft.say(ReasonCode.REFUSED, revision.trial.message)
        _refill(draft, _not_held(draft) if admissible and not closed else 0, backoff_over)
        _report_budget(draft)
        staged = stage(draft)

    for launcher, phase in zip(snapshot.launchers, in_phase, strict=True):
        phases.report_progress(launcher, phase, draft)
    if revision:
        patch_launchers(draft)
    _check_expectations(draft)
    counts = tally(draft, in_phase, closed=bool(closed), old=old, staged=staged)
    if len(draft.actions) > 1:
        draft.actions.sort(key=_turn)
    return Plan(tuple(draft.actions), tuple(draft.reasons), counts, draft.wake_at, backoff_over)


def config_malformed(config: str, revision: Revision) -> str:
    return f'LauncherConfig "{config}" is malformed: {revision.malformed}'


def _turn(action: Action) -> tuple[bool, bool, bool]:
    return is_housekeeping(action), is_staging(action), isinstance(action, Patch)


def _usable_revision(draft: Draft) -> Revision | None:
    revision, config = draft.snapshot.revision, draft.snapshot.key.config
    if revision is None:
        draft.say(ReasonCode.CONFIG_MISSING, config_missing(config))
    elif revision.malformed:
        draft.say(ReasonCode.CONFIG_MALFORMED, config_malformed(config, revision))
    elif revision.untried:
        draft.say(ReasonCode.CONFIG_UNTRIED, "the template is waiting for its dry run")
    else:
        return revision
    return None


def _vacate(draft: Draft) -> None:
    node = draft.snapshot.node
    if node is None:
        why = DeleteReason.NODE_GONE
        draft.say(ReasonCode.NODE_GONE, "the node does not exist")
    else:
        why = DeleteReason.DRAINED
        has = f"the label {node.drain_label}" if node.drain_label else "the drain annotation"
        draft.say(ReasonCode.NODE_DRAINED, f"the node has {has}")
    for launcher in (*draft.finished, *draft.staged, *draft.stale, *draft.current):
        draft.delete(launcher, why)
    tend_groups(draft, joining=None)


def _remove_unfit(draft: Draft) -> None:
    for launcher in draft.finished:
        draft.delete(launcher, DeleteReason.FINISHED)
    if (target := draft.snapshot.target).victim:
        for launcher in (*draft.current, *draft.stale, *draft.staged):
            if launcher.uid == target.victim:
                draft.delete(launcher, DeleteReason.GAVE_WAY)
                draft.say(ReasonCode.GIVING_WAY, f"a launcher gives way to {target.yields_to}")


def _replace_stuck(draft: Draft, stuck: list[Launcher]) -> None:
    """The binder waits on a stuck launcher for good, and without one it would make its own.

    So where a requester waits, the replacement is created first.
    """
    if not stuck:
        return
    waiting, surplus = draft.snapshot.demand.waiting, len(draft.current) - draft.idle_wanted
    unserved = min(waiting - (len(draft.current) - len(stuck)), len(stuck))
    if waiting and surplus > 0:
        stuck = stuck[:surplus]
    elif unserved > 0:
        draft.missing = max(draft.missing, unserved)
        return
    elif not draft.options.replace_stuck or surplus > 0:
        return
    for launcher in stuck:
        draft.delete(launcher, DeleteReason.STUCK)


def _not_held(draft: Draft) -> int:
    """Returns how many of the missing may be created now. What a requester needs always may."""
    snapshot, waiting = draft.snapshot, draft.snapshot.demand.waiting
    if draft.missing and draft.stale and snapshot.rollout_denial and not waiting:
        draft.say(ReasonCode.ROLLOUT_HELD, snapshot.rollout_denial)
        return 0
    if draft.missing and snapshot.target.holds_refill:
        needed = min(
            max(waiting - sum(x.name not in draft.leaving for x in draft.current), 0), draft.missing
        )
        if needed < draft.missing:
            text = (
                f"idle launchers are not refilled until {snapshot.target.yields_to}, is scheduled"
            )
            draft.say(ReasonCode.GIVING_WAY, text)
        return needed
    return draft.missing


def _refill(draft: Draft, count: int, backoff_over: bool) -> None:
    group_is_ready = tend_groups(draft, joining=count)
    if not count:
        return
    backoff, refusal = draft.snapshot.streak, draft.refusal
    if refusal:
        draft.say(ReasonCode.REFUSED, refusal.message)
    if backoff and not backoff_over and draft.before(backoff.retry_at):
        text = (
            f"launchers failed {backoff.failures} times in a row, so the next one is in backoff "
            f"until {format_time(backoff.retry_at)}"
        )
        draft.say(ReasonCode.BACKOFF, text, backoff.retry_at, backoff.failures)
    elif not (refusal and draft.before(refusal.retry_at)):
        lacks_groups = any(reason.code is ReasonCode.NO_POD_GROUPS for reason in draft.reasons)
        if not refusal and not lacks_groups:
            text = "launchers are yet to be created; if that lasts, no controller is serving them"
            draft.say(ReasonCode.MISSING, text, count=count)
        if group_is_ready:
            draft.actions.append(Create(count))


def _report_budget(draft: Draft) -> None:
    if (limit := draft.snapshot.target.limit) and (held_back := draft.asked - draft.wanted):
        budget = format_memory(limit.budget)
        text = (
            f"the idle memory budget of {budget} holds back {held_back} of {draft.asked} launchers"
        )
        draft.say(ReasonCode.MEMORY_BUDGET, text, count=held_back)


def _backoff_is_over(draft: Draft) -> bool:
    """Readiness counts from the last failure. A healthy sibling must not cancel every delay."""
    backoff = draft.snapshot.streak
    if backoff is None:
        return False
    if draft.snapshot.revision is None or draft.snapshot.node is None:
        return True
    if draft.template and draft.template.hash != backoff.template_hash:
        return True
    current = (x for x in (*draft.bound, *draft.current) if x.config_hash == draft.current_hash)
    ready = [each.ready_since for each in current if each.ready_since is not None]
    if ready or not draft.wanted:
        since = max(min(ready, default=backoff.retry_at), backoff.failed_at)
        return not draft.before(since + draft.options.replace_backoff_reset)
    return False


def _check_expectations(draft: Draft) -> None:
    for check in draft.snapshot.questions:
        if check.urgent:
            draft.actions = [Verify(check.name)]
            return
        if not draft.before(check.ask_at):
            draft.actions.append(Verify(check.name))
