"""Groups a key's launchers by role, and works out how many launchers the key asks for."""

from collections.abc import Container, Iterable, Mapping
from operator import attrgetter
from typing import Any

from msgspec import Struct

from controller.model.configs import NO_OPTIONS
from controller.model.names import Key
from controller.model.nodes import Node
from controller.model.pods import Launcher, Models
from controller.model.population_policies import DesiredCount, wanted_by
from controller.state.cluster import Cluster
from controller.state.graces import Grace
from controller.state.history import FormerTemplate, StagedHash
from controller.state.occupancy import NO_DEMAND, Demand
from controller.state.revisions import Revision
from controller.state.roles import current_hash, role_of

_NEXT_CONFIG = Revision(None, error="it holds another config's next template; name that one")


class KeyState(Struct, frozen=True):
    """A snapshot of one key, from the cluster, the history and our own unconfirmed writes."""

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
    """By UID, for the launchers that hold models, or whose signature may lag behind one."""
    staged_hashes: Mapping[str, StagedHash] | None = None
    former_templates: tuple[FormerTemplate, ...] = ()
    rollout_since: float = 0.0
    for_preloading: int = 0
    """How many launchers preloading needs in all, including bound and empty ones."""
    template_proven: bool = False
    """Plan as if the replacements of old launchers were Ready. Previews set it."""


def state_fields(
    cluster: Cluster, key: Key, desired: tuple[DesiredCount, ...], for_preloading: int = 0
) -> tuple[Any, ...]:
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
        for_preloading,
    )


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
        self.loading: list[Launcher] = []
        by_role = (
            self.bound,
            self.current,
            self.old,
            self.staged,
            self.finished,
            self.ending,
            self.loading,
        )
        for launcher in state.launchers:
            role = role_of(launcher, self.current_hash, state.staged_hashes or ())
            by_role[role - 1].append(launcher)

        self.in_demand = max(state.demand.requesters, len(self.bound))
        self.hidden = 0
        """How many launchers of the current template are being loaded."""
        if self.loading and revision:
            self.hidden = sum(each.template_hash == revision.hash for each in self.loading)
        self.asked = self.asked_by_policy = 0
        if state.node is not None and not state.node.draining:
            self.asked_by_policy = wanted_by(state.desired, state.demand.requesters)
            # The binder cannot use a hidden launcher, so each requester needs one besides.
            needed = state.demand.requesters + self.hidden
            self.asked = max(self.asked_by_policy, state.for_preloading, needed)

    @classmethod
    def of(
        cls, cluster: Cluster, key: Key, desired: tuple[DesiredCount, ...], for_preloading: int = 0
    ) -> "KeyView":
        return cls(KeyState(*state_fields(cluster, key, desired, for_preloading)))

    @property
    def occupied(self) -> int:
        """How many of its launchers are bound or being loaded, and so are not idle."""
        return len(self.bound) + self.hidden

    @property
    def bound_current(self) -> list[Launcher]:
        return [each for each in self.bound if each.config_hash == self.current_hash]

    def has_been_ready(self, launcher: Launcher) -> bool:
        return launcher.ready or launcher.was_ready or launcher.uid in self.state.were_ready

    def value(self, launcher: Launcher) -> tuple[int, float, float]:
        """Returns the sort key for every choice of a launcher to delete: the lowest goes first."""
        value = self.state.values.get(launcher.uid) if self.state.values else None
        if launcher.ready:
            level = 3 + (launcher.models if value is None else Models.SOME)
        else:
            level = (launcher.scheduled_at is not None) + self.has_been_ready(launcher)
        return level, value or 0.0, -launcher.created

    def ranked(self, launchers: Iterable[Launcher]) -> list[Launcher]:
        """Sorts launchers with the most valuable first."""
        return sorted(sorted(launchers, key=attrgetter("name")), key=self.value, reverse=True)
