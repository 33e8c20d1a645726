"""Tracks one total's share of each node, and the order in which nodes gain or lose a unit."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from controller.state.counting import count, index, put


class Tier(IntEnum):
    """The kind of launcher that one unit of a share keeps. The lowest tier is given up first."""

    UNSCHEDULABLE = 0
    NOTHING = 1
    BOOTING = 2
    WARM = 3
    COVERED = 4
    """A launcher that demand or another policy keeps anyway."""
    SLEEPER = 5
    LAST_COPY = 6


class Unit(NamedTuple):
    tier: Tier
    value: float = 0.0
    created: float = 0.0


_EMPTY_UNIT = Unit(Tier.NOTHING)


class Place(NamedTuple):
    """An open node that a total's policy selects."""

    most: int
    domain: str
    """Its value of the `spread-by` label."""
    covered: int = 0
    """How many launchers demand or another policy keeps there anyway."""
    beyond: tuple[Unit, ...] = ()
    """The launchers that only a share would keep, the most valuable first."""

    def unit(self, number: int) -> Unit:
        """Returns what the nth unit of its share keeps."""
        if number > self.covered:
            rest = self.beyond[number - self.covered - 1 :]
            return rest[0] if rest else _EMPTY_UNIT
        return max(Unit(Tier.COVERED), *self.beyond[:1], _EMPTY_UNIT)

    def adoptable_tier(self, share: int) -> Tier | None:
        """Returns the tier of the best launcher that is outside this share, and could be in it."""
        position = max(share, self.covered) + 1
        tier = self.unit(position).tier if position <= self.most else Tier.NOTHING
        return tier if tier > Tier.NOTHING else None


class Spread:
    """One total's shares. A unit moves only to keep a better launcher, or if it cannot stay."""

    def __init__(self, total: int, shares: dict[str, int]) -> None:
        self.total, self.shares = total, shares
        """A node with a share and no `Place` yet has the share that the last leader saved."""
        self.placed = sum(shares.values())
        self.places: dict[str, Place] = {}
        self.candidates: set[str] = set()
        """The nodes that are below their most, and not known to lack room."""
        self.lowest: dict[Tier, set[str]] = {}  # nodes by the tier of their share's last unit
        self.adoptable: dict[Tier, set[str]] = {}  # nodes by `Place.adoptable_tier`
        self._by_domain: Counter[str] = Counter()

    def set(self, node: str, place: Place | None, share: int) -> None:
        """Sets a node's place and share, and cuts the share to what the place allows."""
        before, share = self.shares.get(node, 0), min(share, place.most if place else 0)
        for each, units, present in ((self.places.get(node), before, False), (place, share, True)):
            if each and units:
                count(self._by_domain, each.domain, units if present else -units)
                index(self.lowest, each.unit(units).tier, node, present)
            if each and (tier := each.adoptable_tier(units)):
                index(self.adoptable, tier, node, present)
        put(self.places, node, place)
        put(self.shares, node, share or None)
        self.placed += share - before
        (self.candidates.add if place and share < place.most else self.candidates.discard)(node)

    def add(self, node: str, units: int) -> None:
        self.set(node, self.places[node], self.shares.get(node, 0) + units)

    def adopt(self) -> Iterator[str]:
        """Grows shares to include launchers that beat the worst one in a share.

        Yields the nodes.
        """
        worst = min(self.lowest, default=Tier.LAST_COPY)
        floor = Tier.NOTHING if self.placed < self.total else worst
        for node in [
            node for tier, nodes in self.adoptable.items() if tier > floor for node in nodes
        ]:
            while (self.places[node].adoptable_tier(self.shares.get(node, 0)) or floor) > floor:
                self.add(node, 1)
            yield node

    def trim(self, young_since: float) -> Iterator[str]:
        """Removes the units beyond the total. Young launchers go first, which undoes a mistake."""

        def order(node: str) -> tuple[float, tuple[float, ...]] | None:
            if node not in self.lowest.get(tier, ()):
                return None
            unit = self.places[node].unit(share := self.shares[node])
            lead = unit.value if tier >= Tier.SLEEPER else unit.created < young_since
            return lead, (-share, -unit.created)

        while self.placed > self.total and self.lowest:
            tier = min(self.lowest)
            for node in self.in_turns(self.lowest[tier], order, -1):
                self.add(node, -1)
                yield node
                if self.placed <= self.total:
                    return

    def in_turns(
        self,
        nodes: Iterable[str],
        order: Callable[[str], tuple[float, tuple[float, ...]] | None],
        sign: int,
    ) -> Iterator[str]:
        """Returns each node as often as it comes first, until `order` gives None for it.

        Nodes are compared by the first part of `order`, then by their domain's launchers times
        `sign`, and then by the second part. A node's order may get worse at any time.
        """
        queues: dict[str, list[tuple[float, tuple[float, ...], str]]] = {}
        for node in nodes:
            if rank := order(node):
                queues.setdefault(self.places[node].domain, []).append((*rank, node))

        def turn(domain: str) -> tuple[float, int, tuple[float, ...], str, str]:
            lead, rest, node = queues[domain][0]
            return lead, sign * self._by_domain[domain], rest, node, domain

        for queue in queues.values():
            heapq.heapify(queue)
        domains = sorted(map(turn, queues))
        while domains:
            queue = queues[domain := heapq.heappop(domains)[-1]]
            lead, rest, node = heapq.heappop(queue)
            if (rank := order(node)) == (lead, rest):
                yield node
                rank = order(node)
            if rank:
                heapq.heappush(queue, (*rank, node))
            if queue:
                heapq.heappush(domains, turn(domain))
