"""Everything that the plan for one key depends on."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from controller.allocation.key_view import KeyState
from controller.allocation.preloading.staging import NOTHING_TO_LOAD, StagedLoads
from controller.allocation.targets import NO_TARGET, Target
from controller.model.fields import Json
from controller.model.instances import Instance
from controller.model.pod_groups import PodGroup
from controller.model.pods import Launcher
from controller.model.preloaders import Preloader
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
    """Why the node may not start staging yet. Empty if it may."""
    backoff: FailureBackoff | None = None
    proven: bool = False
    """Its launchers are Ready on another node of this kind, so this one is no canary."""
    canary: StagedLoads = NOTHING_TO_LOAD
    for_preloading: int = 0
    """How many staged launchers its staged sleepers and loads call for."""


class Steering(Struct, frozen=True):
    """The steering labels and inventory that an idle launcher should have."""

    labels: Collection[str]
    inventory: tuple[Instance, ...]


class LoadState(Struct, frozen=True):
    """The load of one launcher that is hidden, or that a preloader's job names."""

    preloader: Preloader | None
    is_stopping: bool = False
    is_signed: bool = False
    """The launcher's signature shows the sleeper that the preloader reports."""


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
    instance_memory: Mapping[str, int] = {}
    """The memory of each launcher's instances, by UID."""
    loads: Mapping[str, LoadState] = {}
    """By the launcher's UID."""
    steering: Mapping[str, Steering] | None = None
    """By UID. None if the config is not steered."""
    rollout_denial: str = ""
    """Why the node may not start to replace its old launchers yet, if so."""
    replaced_elsewhere: int = 0
    """Replacements that other nodes have, or have made room for. Counted only for a refusal."""
    staging: Staging | None = None
    hashes: Mapping[str, Json] = {}
    """By UID, the hash annotations to give a launcher that is hidden, or of another FMA version."""
