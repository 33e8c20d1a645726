"""Counts up a finished plan, for status, metrics and the pace of rollouts."""

from controller.allocation.fit import closed_because, is_being_emptied, memory_of
from controller.allocation.reasons import ReasonCode
from controller.planning.builder import PlanBuilder
from controller.planning.plans import PHASES, KeyCounts, Phase, Progress, Reason, Staged

# The causes of a shortage, the most telling first.
_STALLING = (
    ReasonCode.CONFIG_MISSING,
    ReasonCode.CONFIG_MALFORMED,
    ReasonCode.NODE_CLOSED,
    ReasonCode.REFUSED,
    ReasonCode.NO_POD_GROUPS,
    ReasonCode.STUCK,
)
_TRANSIENT = (
    ReasonCode.BACKOFF,
    ReasonCode.ROLLOUT_HELD,
    ReasonCode.GIVING_WAY,
    ReasonCode.CONFIG_UNTRIED,
    ReasonCode.UNSCHEDULED,
    ReasonCode.STARTING,
    ReasonCode.MISSING,
    ReasonCode.LOADING,
)
_CAUSES = {code: rank for rank, code in enumerate((*_STALLING, *_TRANSIENT))}


def count_up(
    builder: PlanBuilder, phases: list[Phase], *, closed: bool, old: int, staged: Staged
) -> KeyCounts:
    snapshot = builder.snapshot
    ready = up_to_date = idle_memory = stranded = 0
    proven, shut_out = False, closed and _has_lost_toleration(builder)
    for launcher in builder.bound + builder.current:
        if launcher.ready:
            ready += 1
        if launcher.config_hash == builder.current_hash:
            up_to_date += 1
            proven |= launcher.ready
    for launcher in snapshot.launchers:
        if launcher.scheduled_at is not None and launcher.idle:
            idle_memory += max(
                memory_of(launcher.requests), snapshot.instance_memory.get(launcher.uid, 0)
            )
    cause, rank = None, len(_CAUSES)
    for reason in builder.reasons:
        if reason.code is ReasonCode.BOUND_LAUNCHER_FAILED:
            stranded += 1
        if ready < builder.wanted and _CAUSES.get(reason.code, rank) < rank:
            cause, rank = reason, _CAUSES[reason.code]
    blocked, refusal = builder.missing if closed else 0, builder.refusal
    return KeyCounts(
        desired=snapshot.desired if builder.wanted else (),
        demand=snapshot.demand.requesters,
        waiting=snapshot.demand.waiting,
        wanted=builder.wanted,
        ready=ready,
        bound=len(builder.bound),
        up_to_date=up_to_date,
        missing=builder.missing,
        blocked=blocked,
        phases=tuple(map(phases.count, PHASES)),
        refusal=refusal.message if refusal and not blocked else "",
        lacks_quota=bool(refusal and refusal.quota and not blocked),
        cordoned=bool(ready < builder.wanted and snapshot.node and is_being_emptied(snapshot.node)),
        cause=cause.text if cause else "",
        stalled=bool(cause and cause.code in _STALLING),
        held_back=builder.asked - builder.wanted,
        stranded=stranded,
        old=0 if closed and not shut_out else old,
        progress=Progress.HALTED
        if shut_out
        else _progress(builder, cause, ready + builder.hidden >= builder.wanted - blocked),
        staged=staged,
        sleepers=snapshot.sleepers,
        idle_memory=idle_memory,
        sleep_memory=snapshot.sleep_memory,
        warnings=snapshot.target.warnings,
        proven=proven,
        preloading=_not_ready_for_preloading(builder, ready, cause),
    )


def _not_ready_for_preloading(builder: PlanBuilder, ready: int, cause: Reason | None) -> int:
    """Counts the launchers that are not Ready only because of preloading, and so are no shortage.

    A launcher that a requester needs, or that is stalled, is still a shortage.
    """
    if cause and (cause.code in _STALLING or cause.code is ReasonCode.BACKOFF):
        return 0
    needed = max(builder.asked_by_policy - builder.hidden, builder.snapshot.demand.requesters)
    return max(builder.wanted - max(ready, needed), 0)


def _has_lost_toleration(builder: PlanBuilder) -> bool:
    """Whether the node, which is closed to new launchers, is open to those of an old template."""
    node, old = builder.snapshot.node, (*builder.old, *builder.bound)
    return bool(node and builder.missing) and any(
        each.config_hash != builder.current_hash
        and node
        and not closed_because(node, each.tolerations)
        for each in old
    )


def _progress(builder: PlanBuilder, cause: Reason | None, whole: bool) -> Progress:
    if whole:
        return Progress.READY if builder.wanted else Progress.NONE
    if cause is None or cause.code is ReasonCode.NODE_CLOSED:
        return Progress.BOOTING
    if cause.code in _STALLING or cause.code is ReasonCode.BACKOFF:
        return Progress.HALTED
    is_held = cause.code in (ReasonCode.ROLLOUT_HELD, ReasonCode.CONFIG_UNTRIED)
    is_waiting = is_held and all(each.ready for each in builder.current)
    return Progress.WAITING if is_waiting else Progress.BOOTING
