"""Plans one key from its snapshot. The controller and the commands both call `plan`."""

from controller.allocation.fit import closed_because
from controller.allocation.reasons import DeleteReason, ReasonCode
from controller.model.duration import format_time
from controller.model.halted import UNREADABLE
from controller.model.pods import Launcher
from controller.model.quantity import format_memory
from controller.planning import loads, phases, retention
from controller.planning.actions import Action, Create, Patch, Verify, is_housekeeping, is_staging
from controller.planning.builder import PlanBuilder
from controller.planning.counting import count_up
from controller.planning.gangs import tend_groups
from controller.planning.patches import patch_launchers
from controller.planning.plans import NOTHING_STAGED, Plan
from controller.planning.snapshots import Snapshot
from controller.planning.staging import stage
from controller.state.options import Options
from controller.state.revisions import DryRunResult, Revision
from controller.state.suspects import config_missing


def plan(snapshot: Snapshot, now: float, options: Options) -> Plan:
    builder = PlanBuilder(snapshot, now, options)
    in_phase = [phases.phase_of(launcher, builder) for launcher in snapshot.launchers]
    backoff_over = _backoff_is_over(builder)
    closed, old, staged = "", 0, NOTHING_STAGED

    for orphan in snapshot.orphans:
        builder.delete(orphan, DeleteReason.ORPHANED)
    visibility = loads.follow_loads(builder)
    revision = _usable_revision(builder)
    if snapshot.node is None or snapshot.node.draining:
        _vacate(builder)
    elif revision is None:
        # A template that waits for its dry run may be about to fill its group.
        if not (snapshot.revision and snapshot.revision.untried):
            tend_groups(builder, joining=None)
    else:
        closed = closed_because(snapshot.node, revision.dry_run.tolerations)
        admissible = revision.dry_run.verdict is not DryRunResult.DENIED
        for launcher in builder.finished:
            builder.delete(launcher, DeleteReason.FINISHED)
        retention.remove_victims(builder)
        if admissible and not closed:
            _replace_stuck(builder, phases.stuck_ones(builder, in_phase))
        old = retention.trim(builder)
        if builder.missing and closed:
            builder.say(ReasonCode.NODE_CLOSED, closed)
        elif builder.missing and not admissible:
            builder.say(ReasonCode.REFUSED, revision.dry_run.message)
        _refill(builder, _not_held(builder) if admissible and not closed else 0, backoff_over)
        _report_budget(builder)
        staged = stage(builder)

    for code, text in snapshot.target.warnings:
        builder.say(code, text)
    for launcher, phase in zip(snapshot.launchers, in_phase, strict=True):
        phases.report_progress(launcher, phase, builder)
    patch_launchers(builder, visibility, is_usable=revision is not None)
    _check_expectations(builder)
    counts = count_up(builder, in_phase, closed=bool(closed), old=old, staged=staged)
    if len(builder.actions) > 1:
        builder.actions.sort(key=_turn)
    return Plan(
        tuple(builder.actions),
        tuple(builder.reasons),
        counts,
        builder.wake_at,
        backoff_over,
        tuple(builder.expendable),
    )


def config_malformed(config: str, revision: Revision) -> str:
    return f'LauncherConfig "{config}" is malformed: {revision.malformed}'


def _turn(action: Action) -> tuple[bool, bool, bool]:
    return is_housekeeping(action), is_staging(action), isinstance(action, Patch)


def _usable_revision(builder: PlanBuilder) -> Revision | None:
    revision, config = builder.snapshot.revision, builder.snapshot.key.config
    if (node := builder.snapshot.node) and UNREADABLE in node.taints:
        builder.say(ReasonCode.NODE_CLOSED, "the node cannot be read")
    elif revision is None:
        builder.say(ReasonCode.CONFIG_MISSING, config_missing(config))
    elif revision.malformed:
        builder.say(ReasonCode.CONFIG_MALFORMED, config_malformed(config, revision))
    elif revision.untried:
        builder.say(ReasonCode.CONFIG_UNTRIED, "the template is waiting for its dry run")
    else:
        return revision
    return None


def _vacate(builder: PlanBuilder) -> None:
    node = builder.snapshot.node
    if node is None:
        why = DeleteReason.NODE_GONE
        builder.say(ReasonCode.NODE_GONE, "the node does not exist")
    else:
        why = DeleteReason.DRAINED
        has = f"the label {node.drain_label}" if node.drain_label else "the drain annotation"
        builder.say(ReasonCode.NODE_DRAINED, f"the node has {has}")
    for launcher in (*builder.finished, *builder.staged, *builder.old, *builder.current):
        builder.delete(launcher, why)
    tend_groups(builder, joining=None)


def _replace_stuck(builder: PlanBuilder, stuck: list[Launcher]) -> None:
    """Replaces stuck launchers. Where a requester waits, it creates the replacement first.

    The binder would wait on a stuck launcher forever, and with no launcher would create its own.
    """
    if not stuck:
        return
    waiting, surplus = builder.snapshot.demand.waiting, len(builder.current) - builder.idle_wanted
    unserved = min(waiting - (len(builder.current) - len(stuck)), len(stuck))
    if waiting and surplus > 0:
        stuck = stuck[:surplus]
    elif unserved > 0:
        builder.missing = max(builder.missing, unserved)
        return
    elif not builder.options.replace_stuck or surplus > 0:
        return
    for launcher in stuck:
        builder.delete(launcher, DeleteReason.STUCK)


def _not_held(builder: PlanBuilder) -> int:
    """Returns how many missing launchers may be created now. A requester's never has to wait."""
    snapshot, waiting = builder.snapshot, builder.snapshot.demand.waiting
    if builder.missing and builder.old and snapshot.rollout_denial and not waiting:
        builder.say(ReasonCode.ROLLOUT_HELD, snapshot.rollout_denial)
        return 0
    if builder.missing and snapshot.target.pauses_refill:
        needed = min(
            max(waiting - sum(x.name not in builder.leaving for x in builder.current), 0),
            builder.missing,
        )
        if needed < builder.missing:
            text = (
                f"idle launchers are not refilled until {snapshot.target.yields_to}, is scheduled"
            )
            builder.say(ReasonCode.GIVING_WAY, text)
        return needed
    return builder.missing


def _refill(builder: PlanBuilder, count: int, backoff_over: bool) -> None:
    group_is_ready = tend_groups(builder, joining=count)
    if not count:
        return
    backoff, refusal = builder.snapshot.backoff, builder.refusal
    if refusal:
        builder.say(ReasonCode.REFUSED, refusal.message)
    if backoff and not backoff_over and builder.wait_until(backoff.retry_at):
        text = (
            f"launchers failed {backoff.failures} times in a row, so the next one is in backoff "
            f"until {format_time(backoff.retry_at)}"
        )
        builder.say(ReasonCode.BACKOFF, text, backoff.retry_at, backoff.failures)
    elif not (refusal and builder.wait_until(refusal.retry_at)):
        lacks_groups = any(reason.code is ReasonCode.NO_POD_GROUPS for reason in builder.reasons)
        if not refusal and not lacks_groups:
            text = "launchers are yet to be created; if that lasts, no controller is serving them"
            builder.say(ReasonCode.MISSING, text, count=count)
        if group_is_ready:
            builder.actions.append(Create(count))


def _report_budget(builder: PlanBuilder) -> None:
    if held_back := builder.asked - builder.wanted:
        budget = format_memory(builder.snapshot.target.budget)
        asked = builder.asked
        text = f"the idle memory budget of {budget} holds back {held_back} of {asked} launchers"
        builder.say(ReasonCode.MEMORY_BUDGET, text, count=held_back)


def _backoff_is_over(builder: PlanBuilder) -> bool:
    """Whether a launcher has been Ready long enough to end the key's failure backoff.

    The time counts from the last failure, so that a healthy sibling does not cancel every delay.
    """
    backoff = builder.snapshot.backoff
    if backoff is None:
        return False
    if builder.snapshot.revision is None or builder.snapshot.node is None:
        return True
    if builder.template and builder.template.hash != backoff.template_hash:
        return True
    current = (
        x for x in (*builder.bound, *builder.current) if x.config_hash == builder.current_hash
    )
    ready = [each.ready_since for each in current if each.ready_since is not None]
    if ready or not builder.wanted:
        since = max(min(ready, default=backoff.retry_at), backoff.failed_at)
        return not builder.wait_until(since + builder.options.replace_backoff_reset)
    return False


def _check_expectations(builder: PlanBuilder) -> None:
    for check in builder.snapshot.pending_checks:
        if check.urgent:
            builder.actions = [Verify(check.name)]
            return
        if not builder.wait_until(check.ask_at):
            builder.actions.append(Verify(check.name))
