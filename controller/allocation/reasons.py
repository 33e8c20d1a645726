"""The reasons for deleting a launcher, and the codes that explain a key's state."""

from enum import Enum, StrEnum


class DeleteReason(Enum):
    SURPLUS = "surplus"
    STALE = "old template"
    NO_ROOM = "old template, and its replacement has no room"
    FINISHED = "finished"
    STUCK = "stuck"
    DRAINED = "node drained"
    NODE_GONE = "node gone"
    ORPHANED = "admission stripped its identity"
    UNSTAGED = "no longer staged"
    GAVE_WAY = "gave way to another launcher"
    LOAD_ENDED = "its preload ended without a sleeper"
    GPU_FULL = "its GPU had too many sleepers"
    NODE_FULL = "the node's instances took too much memory"
    MODEL_DELETED = "its model no longer exists"
    SLEEPER_DIED = "its instance died"
    OVER_BUDGET = "over the idle memory budget"

    @property
    def is_trim(self) -> bool:
        """Whether the launcher goes to keep a GPU or a node within its limit."""
        return self in (DeleteReason.GPU_FULL, DeleteReason.NODE_FULL)


class ReasonCode(StrEnum):
    CONFIG_MISSING = "ConfigMissing"
    CONFIG_MALFORMED = "ConfigMalformed"
    CONFIG_UNTRIED = "ConfigUntried"
    POLICY_INVALID = "PolicyInvalid"
    NODE_GONE = "NodeGone"
    NODE_DRAINED = "NodeDrained"
    NODE_CLOSED = "NodeClosed"
    NODE_FAULT = "NodeFault"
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
    LOADING = "Loading"
    POLICY_GRACE = "PolicyGrace"
    SUSPECT_GRACE = "SuspectGrace"
    OPTION_INVALID = "OptionInvalid"
    ROLLOUT_HELD = "RolloutHeld"
    ROLLBACK_WINDOW = "RollbackWindow"
    STAGING = "Staging"
    STAGING_HALTED = "StagingHalted"
    MEMORY_BUDGET = "MemoryBudget"
    GIVING_WAY = "GivingWay"
    BOUND_LAUNCHER_FAILED = "BoundLauncherFailed"
    ROOM_UNKNOWN = "RoomUnknown"
    OVER_BUDGET = "OverBudget"
    INTERNAL_ERROR = "InternalError"
