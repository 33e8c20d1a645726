"""What `plan` returns: actions for the writers, reasons for people, and counts for status."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from controller.allocation.reasons import ReasonCode
from controller.model.pods import Launcher
from controller.model.population_policies import DesiredCount
from controller.planning.actions import Action
from controller.planning.snapshots import Snapshot


class Phase(StrEnum):
    """The phases of FMA's gauge, in the order in which they are tried."""

    BOUND = "bound"
    STALE = "stale"
    STUCK_SCHEDULING = "stuck_scheduling"
    STUCK_STARTING = "stuck_starting"
    UNBOUND = "unbound"


PHASES = tuple(Phase)
"""The order of `KeyCounts.phases`."""


class Progress(StrEnum):
    """How far one node is with the launchers of one template."""

    NONE = "none"
    """It wants none, or is closed to them."""
    WAITING = "waiting"
    BOOTING = "booting"
    HALTED = "halted"
    READY = "ready"


class Reason(Struct, frozen=True):
    code: ReasonCode
    text: str
    until: float | None = None
    """Set for a grace or a backoff."""
    count: int = 0


class Staged(Struct, frozen=True):
    """A key's launchers of the next template."""

    progress: Progress = Progress.NONE
    wanted: int = 0
    ready: int = 0
    missing: int = 0
    problem: str = ""
    """What halts it, or what it lacks."""
    node_fault: bool = False
    """The node is to blame for that, so another may go first."""
    canary: str = ""
    """Why it has yet to load a model, if it must."""


NOTHING_STAGED = Staged()


class KeyCounts(Struct, frozen=True):
    """Hashable, and the same for most keys, so totals are kept as a count of each distinct one."""

    desired: tuple[DesiredCount, ...] = ()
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
    lacks_quota: bool = False
    cordoned: bool = False
    """Someone is emptying the node, so its gaps do not count against readiness."""
    cause: str = ""
    """Why the key is short, if it is."""
    stalled: bool = False
    """That cause will not mend itself."""
    held_back: int = 0
    """Asked for, and left out of `wanted` by the idle memory budget."""
    stranded: int = 0
    """Requesters whose bound launcher has failed."""
    old: int = 0
    """Idle launchers of an earlier template that are not replaced yet."""
    progress: Progress = Progress.NONE
    staged: Staged = NOTHING_STAGED
    sleepers: int = 0
    idle_memory: int = 0
    sleep_memory: int = 0
    warnings: tuple[tuple[ReasonCode, str], ...] = ()
    proven: bool = False
    """A launcher of the current template is Ready."""
    preloading: int = 0
    """Wanted and not Ready, but no shortage: being loaded, or added for preloading and starting."""

    @property
    def short(self) -> int:
        return max(self.wanted - self.ready - self.preloading, 0)


class Plan(Struct, frozen=True):
    actions: tuple[Action, ...]
    """Any one of them is safe to carry out alone. The best comes first."""
    reasons: tuple[Reason, ...]
    counts: KeyCounts
    wake_at: float | None
    backoff_over: bool = False
    """The key's failure backoff has ended."""
    expendable: tuple[Launcher, ...] = ()
    """Those that give way to any current launcher: staged, or old and replaced."""


class Decision(NamedTuple):
    snapshot: Snapshot
    plan: Plan
