"""The PodGroup of a key."""

from controller.model.groups import group_name
from controller.planning.draft import Draft
from controller.planning.outcome import Code, DeleteGroup, PutGroup


def tend_group(draft: Draft, joining: int) -> bool:
    """Plans for a group with this many more members. Returns whether they can be created now."""
    snapshot = draft.snapshot
    gang = draft.template.gang if draft.template else None
    group = snapshot.group
    if gang is None and group is None:
        return True
    if snapshot.groups_problem is not None:
        if gang:
            draft.say(Code.NO_POD_GROUPS, snapshot.groups_problem or "PodGroups are being listed")
        return gang is None
    if group and group.terminating:
        return gang is None

    name = group_name(snapshot.key)
    in_group = [launcher for launcher in snapshot.launchers if launcher.group == name]
    members = [each for each in in_group if each.live and each.name not in draft.leaving]
    size = len(members) + (joining if gang else 0)
    if size == 0:
        # A member that is still shutting down keeps it in use.
        if group and not in_group:
            draft.actions.append(DeleteGroup(group))
        return gang is None

    # KAI places no member until `minMember` fit. After that, only 1 is safe for the survivors.
    placed = any(member.scheduled_at is not None for member in members)
    min_member = 1 if placed else size
    outdated = group and gang and group.settings != gang.fingerprint
    if group and group.min_member == min_member and not outdated:
        return True
    if group or gang:
        draft.actions.append(PutGroup(group, min_member))
    return gang is None
