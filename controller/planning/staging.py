"""Plans a key's staged launchers, which boot before the edit that makes their template current."""

import re

from controller.allocation.fit import closed_because, how_many_fit, lacked_on_node
from controller.allocation.preloading.staging import NOTHING_TO_LOAD
from controller.allocation.reasons import DeleteReason, ReasonCode
from controller.model.duration import format_duration, format_time
from controller.model.nodes import Node
from controller.model.pods import Launcher
from controller.planning.actions import Create
from controller.planning.builder import PlanBuilder
from controller.planning.gangs import tend_staged_group
from controller.planning.phases import failure_of
from controller.planning.plans import NOTHING_STAGED, Progress, Staged
from controller.planning.snapshots import Staging
from controller.state.revisions import DryRunResult

_MOST_RESTARTS = 2
# The reasons with which a kubelet or a node controller ends a Pod that did nothing wrong.
_NODE_FAULTS = re.compile(
    r"Failed: (Evicted|NodeLost|NodeShutdown|Shutdown|Terminated|Preempting|OutOf\w+"
    r"|UnexpectedAdmissionError)\b"
)


def stage(builder: PlanBuilder) -> Staged:
    staging, node = builder.snapshot.staging, builder.snapshot.node
    _remove_abandoned(builder)
    if staging is None:
        return NOTHING_STAGED
    assert node
    revision, granted = staging.revision, builder.snapshot.target.grant.staged
    own = [each for each in builder.staged if each.template_hash == revision.hash]
    builder.expendable += (each for each in own if each.live)
    hidden = [each for each in builder.loading if each.template_hash == revision.hash]
    # Stage a launcher for each bound one too, or the node would be cold after the unbind.
    asked = max(min(builder.asked_by_policy, builder.wanted), min(staging.for_preloading, 1))
    most = max(asked, staging.for_preloading)
    wanted = asked if granted is None else min(asked, granted)
    holds = (reason.until for reason in builder.reasons if reason.code is not ReasonCode.BACKOFF)
    if not builder.snapshot.invalid_policies and not any(holds):
        for launcher in builder.ranked(own)[max(most - len(hidden), 0) :]:
            builder.delete(launcher, DeleteReason.UNSTAGED)
    ended_by_node = [x for x in own if x.finished and (x.evicted or _NODE_FAULTS.match(x.finished))]
    for launcher in ended_by_node:
        builder.delete(launcher, DeleteReason.FINISHED)
    own = [each for each in (*hidden, *own) if each.name not in builder.leaving]
    more = (most if granted is None else min(most, granted)) - len(own)
    if most > asked:
        # Launchers that are added for loads do not delay the staging while they boot.
        added = builder.ranked(own)[asked:]
        own = [each for each in own if each not in added or _failure_of(each, builder)]
    closed, live = closed_because(node, revision.dry_run.tolerations), builder.snapshot.revision
    if closed and live and closed_because(node, live.dry_run.tolerations):
        # Whatever has closed the node may be why its launchers are not Ready.
        own = [each for each in own if each.live and each.ready]
        wanted, closed = len(own), ""
    ready, missing = sum(each.live and each.ready for each in own), max(wanted - len(own), 0)

    lacking = next((each.unschedulable for each in own if _lacks_room(each, node)), "")
    judged = [each for each in own if not _lacks_room(each, node)]
    progress, problem, joining = progress_of(judged, builder, proven=staging.proven), "", 0
    node_fault = False
    if progress is Progress.HALTED:
        problem = next(filter(None, (_failure_of(each, builder) for each in judged)))
    elif lacking or ended_by_node:
        progress, problem, node_fault = Progress.WAITING, lacking, True
    elif missing and closed:
        # A node that only the next template cannot enter would be cold after the promotion.
        progress, problem = Progress.WAITING, closed
    elif missing and (backoff := staging.backoff) and builder.wait_until(backoff.retry_at):
        progress, node_fault = Progress.WAITING, True
        if backoff.failures > _MOST_RESTARTS:
            problem = "staged launchers keep being evicted or deleted"
    elif missing:
        progress, problem, joining = _start(builder, staging, progress, missing)
    elif granted is not None and granted < asked:
        progress, problem = Progress.WAITING, "the idle memory budget leaves no room for more"
    elif more > 0 and progress is Progress.READY and not closed:
        joining = _added_for_loads(builder, staging, more)
    canary = staging.canary if progress is Progress.READY else NOTHING_TO_LOAD
    if canary.failure:
        progress, problem = Progress.HALTED, canary.failure
    elif canary.is_busy:
        progress, node_fault = Progress.WAITING, True
    elif canary.pending:
        progress = Progress.BOOTING
    if progress is Progress.BOOTING and not problem:
        problem = next(filter(None, (each.unschedulable for each in own)), "")

    if tend_staged_group(builder, joining) and joining:
        builder.actions.append(Create(joining, staged=True))
    if progress is Progress.HALTED:
        builder.say(ReasonCode.STAGING_HALTED, f"staging of {staging.config} is halted: {problem}")
    elif progress is not Progress.NONE:
        detail = problem or (staging.denial if progress is Progress.WAITING else "")
        if progress is Progress.BOOTING and ready >= wanted:
            detail = f"a canary must stay Ready for {format_duration(builder.options.min_ready)}"
        detail = detail if problem or ready < wanted else canary.pending or detail
        text = f"{min(ready, wanted)} of {wanted} staged launchers of {staging.config} are Ready"
        builder.say(ReasonCode.STAGING, f"{text}: {detail}" if detail else text, count=missing)
    return Staged(
        progress, wanted, min(ready, wanted), missing, problem, node_fault, canary.pending
    )


def progress_of(launchers: list[Launcher], builder: PlanBuilder, *, proven: bool) -> Progress:
    """Returns a node's progress from these Pods alone, so that a new leader agrees.

    Unless the template is `proven`, a launcher must have stayed Ready for a while.
    """
    if any(_failure_of(each, builder) for each in launchers):
        return Progress.HALTED
    steady = [x.ready if proven and not x.restarts else _is_steady(x, builder) for x in launchers]
    if not all(steady):
        return Progress.BOOTING
    return Progress.READY if launchers else Progress.NONE


def _is_steady(launcher: Launcher, builder: PlanBuilder) -> bool:
    """Whether the launcher has been Ready for `min_ready`, and that again for each restart."""
    seconds, since = builder.options.min_ready * (1 + launcher.restarts), launcher.ready_since
    return since is not None and not (seconds and builder.wait_until(since + seconds))


def _failure_of(launcher: Launcher, builder: PlanBuilder) -> str:
    if launcher.restarts >= _MOST_RESTARTS and not _is_steady(launcher, builder):
        return "a launcher keeps crashing" + (f": {launcher.waiting}" if launcher.waiting else "")
    return failure_of(launcher, builder)


def _lacks_room(launcher: Launcher, node: Node) -> bool:
    """Whether it waits for room that other Pods have, and would fit the node without them."""
    is_lack = launcher.unschedulable and lacked_on_node(launcher.unschedulable)
    return bool(is_lack and how_many_fit(launcher.requests, node, {}))


def _start(
    builder: PlanBuilder, staging: Staging, progress: Progress, missing: int
) -> tuple[Progress, str, int]:
    """Returns the node's progress, what it lacks, and how many launchers to create now."""
    held = Progress.BOOTING if progress is Progress.BOOTING else Progress.WAITING
    dry_run, refusal = staging.revision.dry_run, staging.refusal
    if dry_run.verdict is DryRunResult.DENIED:
        return held, dry_run.message, 0
    template = staging.revision.template
    if builder.snapshot.groups_problem and template and template.gang:
        return held, builder.snapshot.groups_problem, 0
    # A staged launcher never takes the room that a current one needs.
    unplaced = builder.missing or any(each.scheduled_at is None for each in builder.current)
    if staging.denial or unplaced or builder.snapshot.target.yields_to:
        return held, "", 0
    if refusal and builder.wait_until(refusal.retry_at):
        return Progress.BOOTING, refusal.message, 0
    return Progress.BOOTING, refusal.message if refusal else "", missing


def _added_for_loads(builder: PlanBuilder, staging: Staging, more: int) -> int:
    """Returns how many launchers to create now beyond those that the policies ask for."""
    for retry in (staging.refusal, staging.backoff):
        if retry and builder.wait_until(retry.retry_at):
            return 0
    is_denied = staging.revision.dry_run.verdict is DryRunResult.DENIED
    return 0 if is_denied or builder.missing or builder.snapshot.target.yields_to else more


def _remove_abandoned(builder: PlanBuilder) -> None:
    """Deletes the launchers that are no longer staged, after a grace.

    A GitOps sync may delete the next config just before it promotes the template.
    """
    for launcher in builder.staged:
        assert builder.snapshot.staged_hashes
        until = builder.snapshot.staged_hashes[launcher.template_hash].until
        if until is not None and builder.wait_until(until):
            text = f"launchers that are no longer staged stay until {format_time(until)}"
            builder.say(ReasonCode.STAGING, text)
        elif until is not None:
            builder.delete(launcher, DeleteReason.UNSTAGED)
