"""Everything that the plan for one key depends on."""

from msgspec import Struct

from controller.model.groups import Group
from controller.model.names import Key
from controller.model.nodes import Node
from controller.model.pods import Launcher
from controller.model.policies import Ask
from controller.planning.graces import Grace
from controller.planning.occupancy import NO_DEMAND, Demand
from controller.planning.revisions import Revision


class Refusal(Struct, frozen=True):
    """The API server's last answer to a create for this key, if it was no."""

    template_hash: str
    message: str
    attempts: int
    retry_at: float


class Streak(Struct, frozen=True):
    """Launchers of this key that failed one after another."""

    template_hash: str
    failures: int
    failed_at: float
    retry_at: float
    replacements: frozenset[str] = frozenset()
    """Created since. Only their failure lengthens the streak: one eviction may end many Pods."""


class Question(Struct, frozen=True):
    """A write of ours that the cache has not shown yet."""

    name: str
    ask_at: float
    urgent: bool = False
    """We do not know whether the Pod still exists, so no other decision is sound."""


class Snapshot(Struct, frozen=True):
    key: Key
    node: Node | None
    revision: Revision | None
    asks: tuple[Ask, ...] = ()
    demand: Demand = NO_DEMAND
    launchers: tuple[Launcher, ...] = ()
    template_proven: bool = False
    """Whether a launcher of the current template is Ready, on any node."""
    invalid_policies: tuple[str, ...] = ()
    graces: tuple[Grace, ...] = ()
    groups: tuple[Group, ...] = ()
    groups_problem: str | None = None
    """None if PodGroups can be used, and empty while that is still unknown."""
    # The rest is the leader's own memory.
    refusal: Refusal | None = None
    streak: Streak | None = None
    questions: tuple[Question, ...] = ()
