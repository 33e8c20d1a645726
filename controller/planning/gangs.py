"""Plans the PodGroups of a key.

A group's settings never change. A template with another queue or priority gets another group, so
that a typo there cannot move running launchers, or make bound ones preemptible.
"""

from controller.allocation.reasons import ReasonCode
from controller.model.pod_groups import PodGroup, group_name
from controller.planning.actions import DeleteGroup, PutGroup
from controller.planning.builder import PlanBuilder


def tend_groups(builder: PlanBuilder, joining: int | None) -> bool:
    """Plans the key's groups for `joining` new members. Returns whether those can be created now.

    With None, groups are only shrunk and removed.
    """
    snapshot = builder.snapshot
    gang = builder.template.gang if builder.template and joining is not None else None
    if gang is None and not snapshot.groups:
        return True
    if snapshot.groups_problem is not None:
        if gang:
            builder.say(
                ReasonCode.NO_POD_GROUPS, snapshot.groups_problem or "PodGroups are being listed"
            )
        return gang is None

    groups = {group.name: group for group in snapshot.groups}
    current = group_name(snapshot.key, gang.fingerprint) if gang else None
    staged = None if joining is None else _staged_group(builder)
    for name in sorted(groups.keys() - {current, staged}):
        _tend(builder, name, groups[name], joining=0)
    return current is None or _tend(builder, current, groups.get(current), joining or 0)


def tend_staged_group(builder: PlanBuilder, joining: int) -> bool:
    """Plans the staged launchers' own group. Returns whether new members can be created now."""
    if (name := _staged_group(builder)) is None or builder.snapshot.groups_problem is not None:
        return name is None
    group = next((each for each in builder.snapshot.groups if each.name == name), None)
    return _tend(builder, name, group, joining, staged=True)


def _staged_group(builder: PlanBuilder) -> str | None:
    staging = builder.snapshot.staging
    gang = staging.revision.template.gang if staging and staging.revision.template else None
    return group_name(builder.snapshot.key, gang.fingerprint) if gang else None


def _tend(
    builder: PlanBuilder, name: str, group: PodGroup | None, joining: int, *, staged: bool = False
) -> bool:
    """Plans the write that one group needs. Returns whether it is ready for new members."""
    if group and group.terminating:
        return False
    in_group = [launcher for launcher in builder.snapshot.launchers if launcher.group == name]
    members = [each for each in in_group if each.live and each.name not in builder.leaving]
    if not members and not joining:
        # A member that is still shutting down keeps it in use.
        if group and not in_group:
            builder.actions.append(DeleteGroup(group))
        return False

    # KAI places no member until `minMember` fit. After that, only 1 is safe for the survivors.
    placed = any(member.scheduled_at is not None for member in members)
    min_member = 1 if placed else len(members) + joining
    if group and group.min_member == min_member:
        return True
    staging = builder.snapshot.staging
    backoff = staging.backoff if staging and staged else builder.snapshot.backoff
    if group is None and backoff and builder.wait_until(backoff.retry_at):
        return False
    builder.actions.append(PutGroup(group, min_member, staged))
    return False
