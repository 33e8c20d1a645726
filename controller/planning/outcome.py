"""What `plan` returns: actions for the writer, reasons for people, and counts for status."""

from enum import Enum, StrEnum

from msgspec import Struct

from controller.model.groups import Group
from controller.model.pods import Launcher
from controller.model.policies import Ask


class Phase(StrEnum):
    """The phases of FMA's gauge, in the order in which they are tried."""

    BOUND = "bound"
    STALE = "stale"
    STUCK_SCHEDULING = "stuck_scheduling"
    STUCK_STARTING = "stuck_starting"
    UNBOUND = "unbound"


class Why(Enum):
    """Why a launcher is deleted."""

    SURPLUS = "surplus"
    STALE = "old template"
    NO_ROOM = "old template, and its replacement has no room"
    FINISHED = "finished"
    STUCK = "stuck"
    DRAINED = "node drained"
    NODE_GONE = "node gone"


class Create(Struct, frozen=True):
    count: int


class Delete(Struct, frozen=True):
    launcher: Launcher
    why: Why


class MarkStuck(Struct, frozen=True):
    launcher: Launcher
    explanation: str
    """Empty to take the label off."""


class Verify(Struct, frozen=True):
    name: str


class PutGroup(Struct, frozen=True):
    existing: Group | None
    min_member: int


class DeleteGroup(Struct, frozen=True):
    group: Group


Action = Create | Delete | MarkStuck | Verify | PutGroup | DeleteGroup


class Code(StrEnum):
    CONFIG_MISSING = "ConfigMissing"
    CONFIG_MALFORMED = "ConfigMalformed"
    CONFIG_UNTRIED = "ConfigUntried"
    POLICY_INVALID = "PolicyInvalid"
    NODE_GONE = "NodeGone"
    NODE_DRAINED = "NodeDrained"
    NODE_CLOSED = "NodeClosed"
    NODE_GRACE = "NodeGrace"
    DEMAND_GRACE = "DemandGrace"
    ROLLOUT = "Rollout"
    BACKOFF = "ReplacementBackoff"
    REFUSED = "CreateRefused"
    NO_POD_GROUPS = "PodGroupsUnavailable"
    MISSING = "Missing"
    UNSCHEDULED = "Unscheduled"
    STARTING = "Starting"
    STUCK = "Stuck"


class Reason(Struct, frozen=True):
    code: Code
    text: str
    until: float | None = None
    """Set for a hold that only the running controller knows of."""
    count: int = 0


class Tally(Struct, frozen=True):
    """Hashable, and the same for most keys, so totals are kept as a count of each distinct one."""

    asks: tuple[Ask, ...] = ()
    demand: int = 0
    waiting: int = 0
    wanted: int = 0
    ready: int = 0
    bound: int = 0
    up_to_date: int = 0
    missing: int = 0
    blocked: int = 0
    """Those of the missing that the node will not take."""
    phases: tuple[int, ...] = (0,) * len(Phase)
    refusal: str = ""


class Plan(Struct, frozen=True):
    actions: tuple[Action, ...]
    """Any one of them is safe to carry out alone. The best comes first."""
    reasons: tuple[Reason, ...]
    tally: Tally
    wake_at: float | None
    streak_over: bool = False
