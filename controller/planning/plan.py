"""The one place where rules meet a key's state. The controller and the commands both call it."""

from controller.model.duration import format_time
from controller.model.nodes import CORDON, Node, Toleration
from controller.planning import retention, stuck
from controller.planning.draft import Draft
from controller.planning.gangs import tend_groups
from controller.planning.options import Options
from controller.planning.outcome import Code, Create, Phase, Plan, Tally, Verify, Why
from controller.planning.revisions import Revision, Verdict
from controller.planning.snapshot import Snapshot

_PHASES = tuple(Phase)


def plan(snapshot: Snapshot, now: float, options: Options) -> Plan:
    draft = Draft(snapshot, now, options)
    phases = [stuck.phase_of(launcher, draft) for launcher in snapshot.launchers]
    streak_over = _streak_is_over(draft)
    blocked = 0

    revision = _usable_revision(draft)
    if revision is None:
        # A template that waits for its dry run may be about to fill its group.
        if not any(reason.code is Code.CONFIG_UNTRIED for reason in draft.reasons):
            tend_groups(draft, joining=None)
    elif snapshot.node is None or snapshot.node.draining:
        _vacate(draft)
    else:
        closed = _closed_because(snapshot.node, revision.trial.tolerations)
        admissible = revision.trial.verdict is not Verdict.REFUSED
        _remove(draft, phases, replaceable=admissible and not closed, admissible=admissible)
        if draft.missing and closed:
            blocked = draft.missing
            draft.say(Code.NODE_CLOSED, closed)
        elif draft.missing and not admissible:
            draft.say(Code.REFUSED, revision.trial.message)
        _refill(draft, draft.missing if admissible and not closed else 0, streak_over)

    for launcher, phase in zip(snapshot.launchers, phases, strict=True):
        stuck.report_progress(launcher, phase, draft)
    _ask_questions(draft)
    tally = _tally(draft, phases, blocked)
    return Plan(tuple(draft.actions), tuple(draft.reasons), tally, draft.wake_at, streak_over)


def _usable_revision(draft: Draft) -> Revision | None:
    revision, config = draft.snapshot.revision, draft.snapshot.key.config
    if revision is None:
        draft.say(Code.CONFIG_MISSING, config_missing(config))
    elif revision.malformed:
        draft.say(Code.CONFIG_MALFORMED, config_malformed(config, revision))
    elif revision.trial.verdict is Verdict.UNTRIED:
        draft.say(Code.CONFIG_UNTRIED, "the template is waiting for its dry run")
    else:
        return revision
    return None


def config_missing(config: str) -> str:
    return f'LauncherConfig "{config}" does not exist'


def config_malformed(config: str, revision: Revision) -> str:
    return f'LauncherConfig "{config}" is malformed: {revision.malformed}'


def _closed_because(node: Node, tolerations: tuple[Toleration, ...]) -> str:
    if node.deleting:
        return "the node is being deleted"
    for taint in node.taints:
        if not any(toleration.tolerates(taint) for toleration in tolerations):
            if taint == CORDON:
                return "the node is cordoned"
            return f"the node has the taint {taint}, which the launcher does not tolerate"
    return ""


def _vacate(draft: Draft) -> None:
    if draft.snapshot.node is None:
        why = Why.NODE_GONE
        draft.say(Code.NODE_GONE, "the node does not exist")
    else:
        why = Why.DRAINED
        draft.say(Code.NODE_DRAINED, "the node has the drain annotation")
    for launcher in (*draft.finished, *draft.stale, *draft.current):
        draft.delete(launcher, why)
    tend_groups(draft, joining=None)


def _remove(draft: Draft, phases: list[Phase], *, replaceable: bool, admissible: bool) -> None:
    for launcher in draft.finished:
        draft.delete(launcher, Why.FINISHED)
    retention.trim_current(draft)
    if draft.stale and admissible:
        retention.retire_stale(draft)
    if draft.options.replace_stuck and replaceable and len(draft.current) <= draft.idle_wanted:
        for launcher, phase in zip(draft.snapshot.launchers, phases, strict=True):
            if phase in stuck.STUCK_PHASES and stuck.is_past_hope(launcher, draft):
                draft.delete(launcher, Why.STUCK)


def _refill(draft: Draft, count: int, streak_over: bool) -> None:
    group_is_ready = tend_groups(draft, joining=count)
    if not count:
        return
    streak, refusal = draft.snapshot.streak, draft.refusal
    if refusal:
        draft.say(Code.REFUSED, refusal.message)
    if streak and not streak_over and draft.before(streak.retry_at):
        text = (
            f"launchers failed {streak.failures} times in a row, so the next one is in backoff "
            f"until {format_time(streak.retry_at)}"
        )
        draft.say(Code.BACKOFF, text, streak.retry_at, streak.failures)
    elif not (refusal and draft.before(refusal.retry_at)):
        if not refusal:
            text = "launchers are yet to be created; if that lasts, no controller is serving them"
            draft.say(Code.MISSING, text, count=count)
        if group_is_ready:
            draft.actions.append(Create(count))


def _streak_is_over(draft: Draft) -> bool:
    """Readiness counts from the last failure. A healthy sibling must not cancel every delay."""
    streak = draft.snapshot.streak
    if streak is None:
        return False
    if draft.template and draft.template.hash != streak.template_hash:
        return True
    ready = [x.ready_since for x in (*draft.bound, *draft.current) if x.ready_since is not None]
    if ready or not draft.wanted:
        since = max(min(ready, default=streak.retry_at), streak.failed_at)
        return not draft.before(since + draft.options.replace_backoff_reset)
    return False


def _ask_questions(draft: Draft) -> None:
    for question in draft.snapshot.questions:
        if question.urgent:
            draft.actions = [Verify(question.name)]
            return
        if not draft.before(question.ask_at):
            draft.actions.append(Verify(question.name))


def _tally(draft: Draft, phases: list[Phase], blocked: int) -> Tally:
    snapshot = draft.snapshot
    current_bound = sum(launcher.config_hash == draft.current_hash for launcher in draft.bound)
    return Tally(
        asks=snapshot.asks if draft.wanted else (),
        demand=snapshot.demand.requesters,
        waiting=snapshot.demand.waiting,
        wanted=draft.wanted,
        ready=sum(launcher.ready for launcher in (*draft.bound, *draft.current)),
        bound=len(draft.bound),
        up_to_date=len(draft.current) + current_bound,
        missing=draft.missing,
        blocked=blocked,
        phases=tuple(map(phases.count, _PHASES)),
        refusal=draft.refusal.message if draft.refusal and not blocked else "",
    )
