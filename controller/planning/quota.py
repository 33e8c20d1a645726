"""Works out whether deleting an old launcher would free enough quota for its replacement.

A quota also refuses a mistyped size. That must not cost the launchers that a revert would bring
back, so the replacement must fit both the whole quota and its node.
"""

from controller.allocation.fit import frees_each, how_many_fit, used_by
from controller.planning.builder import PlanBuilder


def replacements_without_quota(builder: PlanBuilder) -> int:
    snapshot, quota = builder.snapshot, builder.refusal and builder.refusal.quota
    assert snapshot.node and snapshot.revision
    if not (quota and frees_each(builder.old, quota.resources)):
        return 0
    left = quota.holds - snapshot.replaced_elsewhere - len(builder.current)
    staying = (x.requests for x in (*builder.bound, *builder.current) if x.scheduled_at is not None)
    fitting = how_many_fit(snapshot.revision.dry_run.requests, snapshot.node, used_by(staying))
    return max(min(builder.missing, left, fitting), 0)
