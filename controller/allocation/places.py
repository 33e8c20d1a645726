"""Describes a node to the totals: its free resources, and the launchers that a key has there."""

from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest

from controller.allocation.account import NodeAccount
from controller.allocation.fit import capacity, how_many_fit, lacked_on_node, memory_of
from controller.allocation.key_view import KeyView
from controller.allocation.memory_budget import Division
from controller.allocation.spread import Tier, Unit
from controller.model.nodes import Node
from controller.model.pods import Launcher, Models
from controller.model.requests import MEMORY, Requests
from controller.state.inventory import LAST_COPY

# Time for the scheduler to try again, and for other launchers to give way.
_NO_ROOM_SECONDS = 10.0


@dataclass(slots=True)
class Headroom:
    node: Node
    used: Counter[str]
    """The requests of all launchers, including those that are yet to be created."""
    free_budget: int | None

    @classmethod
    def of(cls, account: NodeAccount, division: Division | None) -> "Headroom":
        used: Counter[str] = Counter()
        for key, usage in account.usages.items():
            grant = division.grants.get(key) if division else None
            used.update(usage.reserved(grant.idle if grant else None))
        return cls(account.node, used, division.free if division else None)

    @property
    def load(self) -> float:
        return self.used[MEMORY] / (capacity(self.node, MEMORY) or 1)

    def fits(self, requests: Requests) -> bool:
        return how_many_fit(requests, self.node, self.used) > 0

    def is_within_budget(self, requests: Requests) -> bool:
        return self.free_budget is None or memory_of(requests) <= self.free_budget

    def take(self, requests: Requests) -> None:
        self.used.update(dict(requests))
        if self.free_budget is not None:
            self.free_budget -= memory_of(requests)


def units_of(view: KeyView, stuck_after: float, now: float) -> tuple[list[Unit], list[float]]:
    """Returns the key's idle launchers as units, the best first, and when a tier may change."""
    changes_at = []

    def unit(launcher: Launcher) -> Unit:
        value = view.value(launcher)[1]
        if launcher.preloader:
            return Unit(Tier.LAST_COPY, LAST_COPY, launcher.created)
        if view.has_been_ready(launcher):
            tier = Tier.LAST_COPY if value >= LAST_COPY else Tier.SLEEPER
            return Unit(
                tier if launcher.models is Models.SOME else Tier.WARM, value, launcher.created
            )
        # While another launcher is ending, room may be about to come free.
        if launcher.unschedulable and not (view.ending and now < launcher.created + stuck_after):
            lacks_room = lacked_on_node(launcher.unschedulable)
            moves_at = launcher.created + (_NO_ROOM_SECONDS if lacks_room else stuck_after)
            if now >= moves_at:
                return Unit(Tier.UNSCHEDULABLE, 0.0, launcher.created)
            changes_at.append(moves_at)
        return Unit(Tier.BOOTING, 0.0, launcher.created)

    by_template: dict[str, list[Unit]] = {}
    for launcher in (*view.current, *view.loading, *filter(view.has_been_ready, view.old)):
        by_template.setdefault(launcher.template_hash, []).append(unit(launcher))
    # In a rollout, an old launcher and its replacement take one unit.
    ranked = (sorted(units, reverse=True) for units in by_template.values())
    return [max(filter(None, units)) for units in zip_longest(*ranked)], changes_at
