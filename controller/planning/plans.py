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
    """The node wants no launchers, or is closed to them."""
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
    """What halts the staging, or what it lacks."""
    node_fault: bool = False
    """The node caused the problem, so another node may go first."""
    canary: str = ""
    """Why the node has yet to load a model as a canary. Empty if it need not."""


NOTHING_STAGED = Staged()


class KeyCounts(Struct, frozen=True):
    """One key's counts. Most keys have equal ones, so totals count each distinct value."""

    desired: tuple[DesiredCount, ...] = ()
    demand: int = 0
    waiting: int = 0
    wanted: int = 0
    ready: int = 0
    bound: int = 0
    up_to_date: int = 0
    missing: int = 0
    blocked: int = 0
    """How many of the missing launchers the node will not take."""
    phases: tuple[int, ...] = (0,) * len(Phase)
    refusal: str = ""
    lacks_quota: bool = False
    cordoned: bool = False
    """Someone is emptying the node, so its gaps do not count against readiness."""
    cause: str = ""
    """Why the key is short, if it is."""
    stalled: bool = False
    """The cause will not go away by itself."""
    held_back: int = 0
    """How many launchers the idle memory budget has taken out of `wanted`."""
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
    """The most important first. Each one is safe to carry out alone."""
    reasons: tuple[Reason, ...]
    counts: KeyCounts
    wake_at: float | None
    backoff_over: bool = False
    """The key's failure backoff has ended."""
    expendable: tuple[Launcher, ...] = ()
    """The launchers that any current one may preempt: staged, or old and already replaced."""


class Decision(NamedTuple):
    snapshot: Snapshot
    plan: Plan
