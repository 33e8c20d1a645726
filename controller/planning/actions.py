"""The writes that a plan can call for."""

from msgspec import Struct

from controller.allocation.reasons import DeleteReason
from controller.model.fields import Json
from controller.model.pod_groups import PodGroup
from controller.model.pods import Launcher


class Create(Struct, frozen=True):
    count: int
    staged: bool = False


class Delete(Struct, frozen=True):
    launcher: Launcher
    why: DeleteReason
    checks_node: bool = False
    """Read the Node first, and delete only if the cache agrees, as the watch may lag.

    A delete because the node is gone is always checked.
    """

    @property
    def reads_node_first(self) -> bool:
        return self.checks_node or self.why is DeleteReason.NODE_GONE

    @property
    def is_urgent(self) -> bool:
        """Whether the next start on the launcher's GPU would fail while the launcher runs."""
        return self.why in (DeleteReason.LOAD_ENDED, DeleteReason.GPU_FULL)


class MarkStuck(Struct, frozen=True):
    launcher: Launcher
    explanation: str
    """Why the launcher is stuck. Empty to remove the label."""


class Patch(Struct, frozen=True):
    launcher: Launcher
    metadata: Json
    """A strategic merge patch."""
    steers: bool = False
    """It changes a steering label or the inventory, so the next requester depends on it."""

    def __hash__(self) -> int:
        return hash(self.launcher)


class Verify(Struct, frozen=True):
    """Read a Pod that we wrote, and that the watch has not shown."""

    name: str


class PutGroup(Struct, frozen=True):
    existing: PodGroup | None
    min_member: int
    staged: bool = False


class DeleteGroup(Struct, frozen=True):
    group: PodGroup


Action = Create | Delete | MarkStuck | Patch | Verify | PutGroup | DeleteGroup


def is_staging(action: Action) -> bool:
    return isinstance(action, Create | PutGroup) and action.staged


def is_housekeeping(action: Action) -> bool:
    """Whether no launcher and no requester waits for the action."""
    if isinstance(action, Patch):
        return not action.steers
    return isinstance(action, MarkStuck | Verify | DeleteGroup)
