"""A key's launchers of the next template. They boot before the edit that will make them current."""

from controller.allocation.fit import closed_because
from controller.model.duration import format_time
from controller.model.pods import Launcher
from controller.planning.actions import Create, DeleteReason
from controller.planning.builder import PlanBuilder
from controller.planning.gangs import tend_staged_group
from controller.planning.phases import failure_of
from controller.planning.plans import NOTHING_STAGED, Progress, ReasonCode, Staged
from controller.planning.snapshots import Staging
from controller.state.revisions import DryRunResult


def stage(builder: PlanBuilder) -> Staged:
    staging = builder.snapshot.staging
    _remove_abandoned(builder)
    if staging is None:
        return NOTHING_STAGED
    node, revision, limit = builder.snapshot.node, staging.revision, builder.snapshot.target.limit
    assert node
    own = [each for each in builder.staged if each.template_hash == revision.hash]
    # A short spell of demand must not cost a staged launcher, so only the wanted number trims.
    most = min(builder.wanted, builder.in_demand + limit.staged) if limit else builder.wanted
    wanted = max(most - len(builder.bound), 0)
    holds = (reason.until for reason in builder.reasons if reason.code is not ReasonCode.BACKOFF)
    if not builder.snapshot.invalid_policies and not any(holds):
        for launcher in builder.ranked(own)[most:]:
            builder.delete(launcher, DeleteReason.UNSTAGED)
    own = [each for each in own if each.name not in builder.leaving]
    ready, missing = sum(each.live and each.ready for each in own), max(wanted - len(own), 0)

    progress, problem = progress_of(own, builder), ""
    joining = 0
    if progress is Progress.HALTED:
        problem = next(filter(None, (failure_of(each, builder) for each in own)))
    elif missing and (closed := closed_because(node, revision.dry_run.tolerations)):
        # A node that only the next template cannot enter would be cold after the promotion.
        live = builder.snapshot.revision
        if live and not closed_because(node, live.dry_run.tolerations):
            progress, problem = Progress.WAITING, closed
        else:
            wanted, missing = len(own), 0
    elif missing:
        progress, problem, joining = _start(builder, staging, progress, missing)
    elif most < builder.wanted:
        progress, problem = Progress.WAITING, "the idle memory budget leaves no room for more"
    if progress is Progress.BOOTING and not problem:
        problem = next(filter(None, (each.unschedulable for each in own)), "")

    if tend_staged_group(builder, joining) and joining:
        builder.actions.append(Create(joining, staged=True))
    if progress is Progress.HALTED:
        builder.say(ReasonCode.STAGING_HALTED, f"staging of {staging.config} is halted: {problem}")
    elif progress is not Progress.NONE:
        detail = problem or (staging.denial if progress is Progress.WAITING else "")
        text = f"{min(ready, wanted)} of {wanted} staged launchers of {staging.config} are Ready"
        builder.say(ReasonCode.STAGING, f"{text}: {detail}" if detail else text, count=missing)
    return Staged(progress, wanted, min(ready, wanted), missing, problem)


def progress_of(launchers: list[Launcher], builder: PlanBuilder) -> Progress:
    """Judges by these Pods alone, so that a new leader comes to the same answer."""
    if any(failure_of(each, builder) for each in launchers):
        return Progress.HALTED
    if any(not each.ready for each in launchers):
        return Progress.BOOTING
    return Progress.READY if launchers else Progress.NONE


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


def _remove_abandoned(builder: PlanBuilder) -> None:
    """They wait for a grace, as a GitOps sync may delete the next config before the promotion."""
    for launcher in builder.staged:
        assert builder.snapshot.staged_hashes
        until = builder.snapshot.staged_hashes[launcher.template_hash].until
        if until is not None and builder.wait_until(until):
            text = f"launchers that are no longer staged stay until {format_time(until)}"
            builder.say(ReasonCode.STAGING, text)
        elif until is not None:
            builder.delete(launcher, DeleteReason.UNSTAGED)
