"""Everything that the plan for one key depends on."""

from collections.abc import Container, Mapping

from msgspec import Struct

from controller.allocation.allocator import NO_TARGET, Target
from controller.model.instances import Instance
from controller.model.names import Key
from controller.model.nodes import Node
from controller.model.pod_groups import PodGroup
from controller.model.pods import Launcher
from controller.model.population_policies import DesiredCount
from controller.state.expectations import PendingCheck
from controller.state.graces import Grace
from controller.state.history import FailureBackoff, StagedHash
from controller.state.occupancy import NO_DEMAND, Demand
from controller.state.refusals import Refusal
from controller.state.revisions import Revision


class Staging(Struct, frozen=True):
    """The next template of a key's config."""

    config: str
    revision: Revision
    refusal: Refusal | None = None
    denial: str = ""
    """Why the node may not start yet, if so."""


class Steering(Struct, frozen=True):
    """What an idle launcher of a steered config should carry."""

    labels: tuple[str, ...]
    inventory: tuple[Instance, ...]


class Snapshot(Struct, frozen=True):
    key: Key
    node: Node | None
    revision: Revision | None
    desired: tuple[DesiredCount, ...] = ()
    demand: Demand = NO_DEMAND
    launchers: tuple[Launcher, ...] = ()
    template_proven: bool = False
    """Plan as if the replacements of old launchers were Ready. Previews set it."""
    invalid_policies: tuple[str, ...] = ()
    graces: tuple[Grace, ...] = ()
    groups: tuple[PodGroup, ...] = ()
    groups_problem: str | None = None
    """None if PodGroups can be used, and empty while that is still unknown."""
    refusal: Refusal | None = None
    backoff: FailureBackoff | None = None
    pending_checks: tuple[PendingCheck, ...] = ()
    were_ready: Container[str] = frozenset()
    orphans: tuple[Launcher, ...] = ()
    target: Target = NO_TARGET
    values: Mapping[str, float] | None = None
    """By UID, for the launchers that hold models."""
    sleepers: int = 0
    steering: Mapping[str, Steering] | None = None
    """By UID. None if the config has not opted in."""
    rollout_since: float = 0.0
    rollout_denial: str = ""
    """Why the node may not start to replace its old launchers yet, if so."""
    replaced_elsewhere: int = 0
    """Replacements that other nodes have, or have made room for. Counted only for a refusal."""
    staged_hashes: Mapping[str, StagedHash] | None = None
    staging: Staging | None = None
