"""Works out the phase of each launcher, and plans the label that marks a stuck one."""

from controller.allocation.reasons import ReasonCode
from controller.model.duration import format_duration
from controller.model.pods import Launcher
from controller.planning.actions import MarkStuck
from controller.planning.builder import PlanBuilder
from controller.planning.plans import Phase

STUCK_PHASES = (Phase.STUCK_SCHEDULING, Phase.STUCK_STARTING)


def phase_of(launcher: Launcher, builder: PlanBuilder) -> Phase:
    if launcher.requester:
        return Phase.BOUND
    if launcher.preloader:
        return Phase.UNBOUND
    if launcher.config_hash != builder.current_hash:
        return Phase.STALE
    return _startup_phase(launcher, builder)


def _startup_phase(launcher: Launcher, builder: PlanBuilder) -> Phase:
    if launcher.ready:
        return Phase.UNBOUND
    if launcher.scheduled_at is None:
        overdue_at = launcher.created + builder.options.stuck_scheduling_threshold
        return Phase.UNBOUND if builder.wait_until(overdue_at) else Phase.STUCK_SCHEDULING
    overdue_at = launcher.scheduled_at + builder.options.stuck_starting_threshold
    return Phase.UNBOUND if builder.wait_until(overdue_at) else Phase.STUCK_STARTING


def should_replace(launcher: Launcher, builder: PlanBuilder) -> bool:
    """Whether a stuck launcher has been unready for the whole threshold.

    FMA counts from scheduling, so by its rule one failed probe makes an old launcher stuck.
    """
    since = launcher.unready_since
    return launcher.live and (
        since is None or not builder.wait_until(since + builder.options.stuck_starting_threshold)
    )


def stuck_ones(builder: PlanBuilder, phases: list[Phase]) -> list[Launcher]:
    """Returns the current launchers that should be replaced as stuck, the oldest first."""
    if set(phases).isdisjoint(STUCK_PHASES):
        return []
    in_phase = zip(builder.snapshot.launchers, phases, strict=True)
    stuck = (launcher for launcher, phase in in_phase if phase in STUCK_PHASES)
    return sorted(
        (x for x in stuck if should_replace(x, builder)), key=lambda x: (x.created, x.name)
    )


def failure_of(launcher: Launcher, builder: PlanBuilder) -> str:
    """Returns why a launcher of any template has failed or is stuck, or nothing."""
    if launcher.finished:
        return f"a launcher has ended: {launcher.finished}"
    is_stuck = _startup_phase(launcher, builder) in STUCK_PHASES
    # FMA's rule is enough for a launcher that was never Ready. Others get the whole threshold.
    if is_stuck and (not builder.has_been_ready(launcher) or should_replace(launcher, builder)):
        return stuck_explanation(launcher, builder)
    return ""


def report_progress(launcher: Launcher, phase: Phase, builder: PlanBuilder) -> None:
    """Adds the reason that a launcher is not Ready, and plans a change of its stuck label."""
    if launcher.requester and launcher.finished and not launcher.terminating:
        builder.say(ReasonCode.BOUND_LAUNCHER_FAILED, stranded(launcher))
    if not launcher.live or launcher.name in builder.leaving or launcher in builder.loading:
        return
    explanation = stuck_explanation(launcher, builder) if phase in STUCK_PHASES else ""
    if explanation:
        builder.say(ReasonCode.STUCK, explanation)
    elif not launcher.ready and phase is not Phase.STALE:
        if launcher.scheduled_at is None:
            builder.say(
                ReasonCode.UNSCHEDULED, _with_cause("a launcher is not scheduled yet", launcher)
            )
        else:
            builder.say(ReasonCode.STARTING, _with_cause("a launcher is starting", launcher))
    if launcher.labelled_stuck != bool(explanation):
        builder.actions.append(MarkStuck(launcher, explanation))


def stranded(launcher: Launcher) -> str:
    """Returns the message for a bound launcher that has ended. Neither we nor FMA replace it."""
    return (
        f"launcher {launcher.name} has ended ({launcher.finished}) while bound, so requester "
        f"{launcher.requester_name} will never be served; delete the requester"
    )


def stuck_explanation(launcher: Launcher, builder: PlanBuilder) -> str:
    if launcher.scheduled_at is None:
        state, seconds = "not scheduled", builder.options.stuck_scheduling_threshold
    else:
        state, seconds = "not Ready", builder.options.stuck_starting_threshold
    return _with_cause(f"a launcher is stuck, {state} after {format_duration(seconds)}", launcher)


def _with_cause(text: str, launcher: Launcher) -> str:
    cause = launcher.unschedulable or launcher.waiting
    return f"{text}: {cause}" if cause else text
