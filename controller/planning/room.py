"""Whether deleting an old launcher would make room for its replacement.

A mistyped node selector, claim, queue or size is unschedulable too. None of those may cost the
launchers that a revert would bring back into use, so a lack of room has to be proved.
"""

from controller.allocation.fit import hold_all, how_many_fit, lacked_on_node
from controller.planning.builder import PlanBuilder


def replacements_without_room(builder: PlanBuilder) -> int:
    snapshot = builder.snapshot
    assert snapshot.node and snapshot.revision
    if builder.staged and any(each.unschedulable for each in builder.current):
        return 0  # Staged launchers give way first.
    pending = [
        each
        for each in builder.current
        if hold_all(builder.stale, lacked_on_node(each.unschedulable))
    ]
    waiting = len(pending)
    if builder.refusal and builder.refusal.quota:
        lacking, holds = builder.refusal.quota
        if hold_all(builder.stale, lacking):
            left = holds - snapshot.replaced_elsewhere - len(builder.current)
            waiting += min(builder.missing, max(left, 0))
    if not waiting:
        return 0
    requests = pending[0].requests if pending else snapshot.revision.dry_run.requests
    return min(waiting, how_many_fit(requests, snapshot.node, (*builder.bound, *builder.current)))
