"""The one place where launchers are classified. Allocation and planning both read it."""

from collections.abc import Container, Iterable, Mapping
from enum import IntEnum, auto
from operator import attrgetter
from typing import Any

from msgspec import Struct

from controller.launcher.hashing import config_hash
from controller.model.configs import NO_OPTIONS
from controller.model.names import Key
from controller.model.nodes import Node
from controller.model.pods import Launcher
from controller.model.population_policies import DesiredCount, wanted_by
from controller.state.cluster import Cluster
from controller.state.graces import Grace
from controller.state.history import FormerTemplate, StagedHash
from controller.state.occupancy import NO_DEMAND, Demand
from controller.state.revisions import Revision

_NEXT_CONFIG = Revision(None, error="it holds another config's next template; name that one")


class Role(IntEnum):
    BOUND = auto()
    CURRENT = auto()
    """Idle, and the binder would take it."""
    OLD = auto()
    STAGED = auto()
    """Finished ones too, which are kept to show why staging halted."""
    FINISHED = auto()
    ENDING = auto()
    """Terminating, or finished while it is bound."""


class KeyState(Struct, frozen=True):
    """What the cluster and the history hold of one key, with our own writes laid over it."""

    key: Key
    node: Node | None
    revision: Revision | None
    desired: tuple[DesiredCount, ...] = ()
    demand: Demand = NO_DEMAND
    launchers: tuple[Launcher, ...] = ()
    invalid_policies: tuple[str, ...] = ()
    graces: tuple[Grace, ...] = ()
    were_ready: Container[str] = frozenset()
    values: Mapping[str, float] | None = None
    """By UID, for the launchers that hold models."""
    staged_hashes: Mapping[str, StagedHash] | None = None
    former_templates: tuple[FormerTemplate, ...] = ()
    rollout_since: float = 0.0
    template_proven: bool = False
    """Plan as if the replacements of old launchers were Ready. Previews set it."""


def state_fields(cluster: Cluster, key: Key, desired: tuple[DesiredCount, ...]) -> tuple[Any, ...]:
    """Returns the first fields of a KeyState, or of a struct that extends it."""
    config, history = key.config_ref, cluster.history
    revision, demand = cluster.revisions.get(config), cluster.occupancy.demand(key)
    launchers, rollout = cluster.launchers(key), history.rollouts.get(config)
    return (
        key,
        cluster.types.nodes.get(key.node),
        _NEXT_CONFIG if revision and revision.options.is_next else revision,
        desired,
        demand,
        launchers,
        cluster.invalid_policies(config),
        history.graces.of(key, demand.requesters),
        history.were_ready,
        cluster.inventory.values(launchers),
        history.staged.get(config),
        history.former_templates.get(config, ()),
        rollout.since if rollout else 0.0,
    )


def current_hash(revision: Revision | None, node: str) -> str | None:
    """Returns the hash that the binder looks for on the node."""
    return config_hash(revision.template.hash, node) if revision and revision.template else None


def role_of(launcher: Launcher, current: str | None, staged_hashes: Container[str]) -> Role:
    if launcher.terminating or (launcher.requester and launcher.finished):
        return Role.ENDING
    if launcher.requester:
        return Role.BOUND
    if launcher.template_hash in staged_hashes:
        return Role.STAGED
    if launcher.finished:
        return Role.FINISHED
    return Role.CURRENT if launcher.config_hash == current else Role.OLD


def role_in(cluster: Cluster, launcher: Launcher) -> Role:
    config = launcher.key.config_ref
    current = current_hash(cluster.revisions.get(config), launcher.node)
    return role_of(launcher, current, cluster.history.staged.get(config, ()))


class KeyView:
    """A key's launchers by their role, and how many it asks for."""

    def __init__(self, state: KeyState) -> None:
        self.state, revision = state, state.revision
        self.template = revision.template if revision else None
        self.config_options = revision.options if revision else NO_OPTIONS
        self.current_hash = current_hash(revision, state.key.node) if state.launchers else None
        self.bound: list[Launcher] = []
        self.current: list[Launcher] = []
        self.old: list[Launcher] = []
        self.staged: list[Launcher] = []
        self.finished: list[Launcher] = []
        self.ending: list[Launcher] = []
        by_role = (self.bound, self.current, self.old, self.staged, self.finished, self.ending)
        for launcher in state.launchers:
            role = role_of(launcher, self.current_hash, state.staged_hashes or ())
            by_role[role - 1].append(launcher)

        usable_node = state.node is not None and not state.node.draining
        self.asked = wanted_by(state.desired, state.demand.requesters) if usable_node else 0
        self.in_demand = max(state.demand.requesters, len(self.bound))

    @classmethod
    def of(cls, cluster: Cluster, key: Key, desired: tuple[DesiredCount, ...]) -> "KeyView":
        return cls(KeyState(*state_fields(cluster, key, desired)))

    @property
    def bound_current(self) -> list[Launcher]:
        return [each for each in self.bound if each.config_hash == self.current_hash]

    def has_been_ready(self, launcher: Launcher) -> bool:
        return launcher.ready or launcher.was_ready or launcher.uid in self.state.were_ready

    def worth(self, launcher: Launcher) -> tuple[int, float, float]:
        """Orders launchers for every decision about which one goes first: the lowest does."""
        if launcher.ready:
            level = 3 + launcher.models
        else:
            level = (launcher.scheduled_at is not None) + self.has_been_ready(launcher)
        values = self.state.values
        return level, values.get(launcher.uid, 0.0) if values else 0.0, -launcher.created

    def ranked(self, launchers: Iterable[Launcher]) -> list[Launcher]:
        """Returns the most valuable first."""
        return sorted(sorted(launchers, key=attrgetter("name")), key=self.worth, reverse=True)
