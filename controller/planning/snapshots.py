"""Everything that the plan for one key depends on."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from controller.allocation.key_view import KeyState
from controller.allocation.spares.carrying import CARRIED, Carry
from controller.allocation.targets import NO_TARGET, Target
from controller.model.instances import Instance
from controller.model.pod_groups import PodGroup
from controller.model.pods import Launcher
from controller.state.expectations import PendingCheck
from controller.state.history import FailureBackoff
from controller.state.refusals import Refusal
from controller.state.revisions import Revision


class Staging(Struct, frozen=True):
    """The next template of a key's config."""

    config: str
    revision: Revision
    refusal: Refusal | None = None
    denial: str = ""
    """Why the node may not start yet, if so."""
    backoff: FailureBackoff | None = None
    proven: bool = False
    """Its launchers are Ready on another node of this kind, so this one is no canary."""
    carry: Carry = CARRIED


class Steering(Struct, frozen=True):
    """What an idle launcher of a steered config should carry."""

    labels: Collection[str]
    inventory: tuple[Instance, ...]
    gpu_order: tuple[str, ...] = ()


class Snapshot(KeyState, frozen=True):
    groups: tuple[PodGroup, ...] = ()
    groups_problem: str | None = None
    """None if PodGroups can be used, and empty while that is still unknown."""
    refusal: Refusal | None = None
    backoff: FailureBackoff | None = None
    pending_checks: tuple[PendingCheck, ...] = ()
    orphans: tuple[Launcher, ...] = ()
    target: Target = NO_TARGET
    sleepers: int = 0
    sleep_memory: int = 0
    abandoned: Collection[str] = ()
    """The UIDs of the launchers that have a preloader's instance awake, which none could remove."""
    steering: Mapping[str, Steering] | None = None
    """By UID. None if the config is not steered."""
    rollout_denial: str = ""
    """Why the node may not start to replace its old launchers yet, if so."""
    replaced_elsewhere: int = 0
    """Replacements that other nodes have, or have made room for. Counted only for a refusal."""
    staging: Staging | None = None
