"""The phase of each launcher, and the label that marks a stuck one."""

from controller.model.duration import format_duration
from controller.model.pods import Launcher
from controller.planning.draft import Draft
from controller.planning.outcome import Code, MarkStuck, Phase

STUCK_PHASES = (Phase.STUCK_SCHEDULING, Phase.STUCK_STARTING)


def phase_of(launcher: Launcher, draft: Draft) -> Phase:
    if launcher.requester:
        return Phase.BOUND
    if launcher.config_hash != draft.current_hash:
        return Phase.STALE
    if launcher.ready:
        return Phase.UNBOUND
    if launcher.scheduled_at is None:
        overdue_at = launcher.created + draft.options.stuck_scheduling_threshold
        return Phase.UNBOUND if draft.before(overdue_at) else Phase.STUCK_SCHEDULING
    overdue_at = launcher.scheduled_at + draft.options.stuck_starting_threshold
    return Phase.UNBOUND if draft.before(overdue_at) else Phase.STUCK_STARTING


def is_past_hope(launcher: Launcher, draft: Draft) -> bool:
    """FMA's clock runs from scheduling, so by it one failed probe makes an old launcher stuck."""
    since = launcher.unready_since
    return launcher.live and (
        since is None or not draft.before(since + draft.options.stuck_starting_threshold)
    )


def report_progress(launcher: Launcher, phase: Phase, draft: Draft) -> None:
    """Says what a launcher is waiting for, and keeps its label true."""
    if not launcher.live or launcher.name in draft.leaving:
        return
    explanation = stuck_explanation(launcher, draft) if phase in STUCK_PHASES else ""
    if explanation:
        draft.say(Code.STUCK, explanation)
    elif not launcher.ready and phase is not Phase.STALE:
        if launcher.scheduled_at is None:
            draft.say(Code.UNSCHEDULED, _with_cause("a launcher is not scheduled yet", launcher))
        else:
            draft.say(Code.STARTING, _with_cause("a launcher is starting", launcher))
    if launcher.labelled_stuck != bool(explanation):
        draft.actions.append(MarkStuck(launcher, explanation))


def stuck_explanation(launcher: Launcher, draft: Draft) -> str:
    if launcher.scheduled_at is None:
        state, seconds = "not scheduled", draft.options.stuck_scheduling_threshold
    else:
        state, seconds = "not Ready", draft.options.stuck_starting_threshold
    return _with_cause(f"a launcher is stuck, {state} after {format_duration(seconds)}", launcher)


def _with_cause(text: str, launcher: Launcher) -> str:
    cause = launcher.unschedulable or launcher.waiting
    return f"{text}: {cause}" if cause else text
