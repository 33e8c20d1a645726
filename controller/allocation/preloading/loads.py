"""The inputs of a search for a load, and its two answers: `Load` and `Blocked`."""

from collections.abc import Callable, Collection
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from controller.allocation.preloading.desired import DesiredSpares
from controller.allocation.preloading.pool import PoolDemand, PoolId
from controller.allocation.preloading.spares import Ranking
from controller.model.names import Key
from controller.model.pods import Launcher
from controller.state.node_state import NodeState

SIGNATURE_SECONDS = 60.0
"""How long a launcher's signature may take to show a change of its instances."""


class Until(Enum):
    """What must happen before a load that is blocked can go ahead."""

    SOON = auto()
    """Something that is under way must end."""
    ROOM = auto()
    """GPUs, memory or quota must come free."""
    FIXED = auto()
    """Someone must fix the model or the launchers' template."""
    NEVER = auto()
    """The node can never have a spare of this model."""


class Limit(StrEnum):
    """The limit that keeps a spare out, as the commands and the metrics name it."""

    GPU_MEMORY = "gpu_memory"
    NODE_MEMORY = "node_memory"
    AUTO_SHARE = "auto_share"
    IDLE_BUDGET = "idle_budget"
    QUOTA = "quota"


class Blocked(NamedTuple):
    reason: str
    until: Until = Until.ROOM
    limit: Limit | None = None


class Load(NamedTuple):
    """The work of one preloader: which model to load, on which node, into which launchers."""

    desired: DesiredSpares
    key: Key
    gpus: int
    """How many GPUs the preloader asks for."""
    instances: int
    launchers: tuple[Launcher, ...]
    """One for each instance. Empty while the pool has yet to grow to `empty_launchers`."""
    empty_launchers: int
    expected: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    cost: tuple[float, ...] = ()
    is_canary: bool = False

    @property
    def pool(self) -> PoolId:
        return PoolId(self.key, self.desired.staged)


class Candidate(NamedTuple):
    """A node, with the other facts that decide whether a load can go there."""

    state: NodeState
    pool: PoolDemand
    ranking: Callable[[], Ranking]
    """Ranks the node's sleepers. It is called only where the cheaper checks have passed."""
    suspect_gpus: Collection[str]
    may_trim: bool
    is_canary: bool


class GpuChoice(NamedTuple):
    """The GPUs for a load."""

    asked: int
    sets: tuple[tuple[str, ...], ...]
    """The GPUs of each instance. Empty with a device plugin, which picks them later."""
    may_get: Collection[str]
    """The known GPUs on which an instance may land."""
    skip: tuple[str, ...] = ()
