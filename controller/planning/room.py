"""Whether deleting an old launcher could make room for its replacement.

A mistyped node selector, claim, queue or memory size is unschedulable too. None of those may cost
the launchers that a revert would bring back into use.
"""

from controller.launcher.footprint import requested
from controller.planning.draft import Draft
from controller.planning.revisions import is_over_quota

# How kube-scheduler and KAI begin a list of reasons, and the reasons that concern room.
_ITEMISED = ("nodes are available", "nodes with enough resources were found")
_ROOM = (
    "Insufficient",
    "Too many pods",
    "have enough resources",
    "free ports",
    "anti-affinity",
    "volume count",
    "no available disk",
    "ReadWriteOncePod",
    "allocate all claims",
    "topology spread",
)
_SOMETHING_IS_MISSING = ("does not exist", "not found")


def replacements_without_room(draft: Draft) -> int:
    over_quota = draft.refusal is not None and is_over_quota(draft.refusal.message)
    pending = sum(_lacks_room(launcher.unschedulable) for launcher in draft.current)
    waiting = pending + (draft.missing if over_quota else 0)
    return waiting if waiting and _fits_the_empty_node(draft) else 0


def _lacks_room(scheduler_says: str) -> bool:
    if any(words in scheduler_says for words in _ITEMISED):
        return any(words in scheduler_says for words in _ROOM)
    return bool(scheduler_says) and not any(w in scheduler_says for w in _SOMETHING_IS_MISSING)


def _fits_the_empty_node(draft: Draft) -> bool:
    node, template = draft.snapshot.node, draft.template
    assert node and template
    return all(
        requested(template.pod["spec"], resource) <= node.allocatable[resource]
        for resource in ("cpu", "memory")
        if resource in node.allocatable
    )
