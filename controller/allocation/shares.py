"""Spreads the policies that ask for a total over the least loaded nodes where they fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from msgspec import structs

from controller.allocation.account import NodeAccount
from controller.allocation.fit import closed_because, memory_of
from controller.allocation.key_view import KeyView
from controller.allocation.memory_budget import Division, divide
from controller.allocation.places import Headroom, units_of
from controller.allocation.sleeper_room import SleeperRoom
from controller.allocation.spread import Place, Spread, Tier, Unit
from controller.model.names import Key, Ref
from controller.model.population_policies import DesiredCount, Rule, wanted_by
from controller.state.cluster import Cluster
from controller.state.counting import put
from controller.state.revisions import Revision

TotalRef = tuple[Ref, str]
"""A policy, and the name of one of its configs."""


@dataclass(eq=False)
class _Total:
    ref: TotalRef
    rule: Rule
    revision: Revision | None
    spread: Spread
    trusts_shares: bool
    """Whether the shares were restored from saved ones.

    If so, launchers beyond them are surplus.
    """
    offered: dict[str, int] = field(default_factory=dict)
    """The most that each selected node could take when it was last looked at: 0 if closed."""
    outside: dict[str, int] = field(default_factory=dict)
    """How many launchers each closed node keeps. They do not count toward the total."""
    ceilings: dict[str, int] = field(default_factory=dict)
    """The shares that a node's memory budget has cut. Each cut lasts until its node changes."""

    def key(self, node: str) -> Key:
        return Key(self.ref[0][0], node, self.ref[1])


class Shares:
    def __init__(self, cluster: Cluster, sleepers: SleeperRoom) -> None:
        self.totals: dict[TotalRef, _Total] = {}
        self.moved: set[Key] = set()
        """The keys whose share has changed, until the allocator takes them."""
        self._cluster, self._history, self._sleepers = cluster, cluster.history, sleepers
        self._policies: set[Ref] = set()
        self._rooms: dict[str, Headroom] = {}

    def desired(self, key: Key) -> tuple[DesiredCount, ...]:
        """Returns what the policies ask for, with each total replaced by the node's share."""
        desired = self._cluster.desired(key)
        if not self._policies:
            return desired
        return tuple(
            structs.replace(each, count=self._share(key, each), clamped=False)
            if Ref(key.namespace, each.policy) in self._policies
            else each
            for each in desired
        )

    def refresh(self, synced: Callable[[str], bool]) -> set[str]:
        """Updates the totals after a policy, config or dry run changed.

        Returns nodes to refresh.
        """
        types, history, nodes = self._cluster.types, self._history, set[str]()
        rules = {ref: rule for ref, rule in types.rules.items() if rule.total is not None}
        self._policies = set(rules)
        wanted = {
            (policy, config)
            for policy in rules.keys() - types.refused
            for config in types.existing_among(policy[0], rules[policy].counts)
        }
        for ref in {*self.totals, *history.shares}:
            if ref not in wanted and synced(ref[0][0]):
                history.shares.pop(ref, None)
                history.touch()
            if ref not in wanted or not synced(ref[0][0]):
                gone = self.totals.pop(ref, None)
                nodes.update(gone.spread.shares if gone else ())
        for ref in sorted(each for each in wanted if synced(each[0][0])):
            rule, revision = rules[ref[0]], self._cluster.revisions.get(Ref(ref[0][0], ref[1]))
            if (total := self.totals.get(ref)) is None:
                is_saved = ref in history.shares
                spread = Spread(0, history.shares.setdefault(ref, {}))
                total = self.totals[ref] = _Total(ref, rule, revision, spread, is_saved)
            elif (total.rule, total.revision) == (rule, revision):
                continue
            elif _tolerations(total.revision) != _tolerations(revision):
                # Other nodes may be open now, and a share without a launcher costs nothing to move.
                for node in list(total.spread.lowest.get(Tier.NOTHING, ())):
                    while node in total.spread.lowest.get(Tier.NOTHING, ()):
                        self._add(total, node, -1)
            total.rule, total.revision, total.spread.total = rule, revision, rule.total or 0
            nodes.update(total.offered, total.spread.shares)
            nodes.update(node for each in types.types_of(ref[0]) for node in each.nodes)
        if not self.totals:
            self._rooms.clear()
        return nodes

    def observe(self, node: str, now: float, *, has_changed: bool) -> list[float]:
        """Records what the node has and offers for each total. Returns when to check again."""
        moments: list[float] = []
        selections = self._cluster.types.selections_of(node)
        for total in self.totals.values():
            desired = selections.get(total.ref[0], {}).get(total.ref[1])
            if desired or node in total.offered or node in total.spread.shares:
                if has_changed:
                    total.ceilings.pop(node, None)
                self._observe(total, node, desired, now, moments)
        return moments

    def note_room(self, node: str, account: NodeAccount | None, division: Division | None) -> bool:
        """Cuts the node's shares to what its budget grants. Returns whether any was cut."""
        put(self._rooms, node, Headroom.of(account, division) if account and self.totals else None)
        was_cut = False
        for total in self.totals.values() if account and division and division.grants else ():
            assert account and division
            key, spread = total.key(node), total.spread
            grant = division.grants.get(key)
            if grant and grant.idle is not None and node in spread.places:
                most = account.usages[key].view.in_demand + max(grant.idle, grant.old)
                if most < spread.shares.get(node, 0):
                    total.ceilings[node], was_cut = most, True
                    self._set(total, node, spread.places[node]._replace(most=most), most)
        return was_cut

    def is_balanced(self) -> bool:
        """Whether no total needs balancing. Call it only after observing every changed node."""
        for total in self.totals.values():
            total.trusts_shares = False
        return not any(map(_needs_balancing, self.totals.values()))

    def balance(self, now: float) -> Iterator[object]:
        """Brings the shares to their totals. It yields often, so that its caller can pause."""
        totals = list(filter(_needs_balancing, self.totals.values()))
        young_since = now - self._cluster.options.suspect_grace
        for total in totals:
            for node in chain(total.spread.adopt(), total.spread.trim(young_since)):
                self._history.touch()
                self.moved.add(total.key(node))
                yield None
        if self.moved:
            return  # Those nodes' room is known again only once they have been looked at.
        # The largest go first in each round, as they are the hardest to place.
        totals.sort(
            key=lambda each: -memory_of(each.revision.dry_run.requests if each.revision else ())
        )
        filling = [self._fill(total, now) for total in totals]
        while filling:
            for each in list(filling):
                if next(each, None) is None:
                    filling.remove(each)
                yield None

    def _fill(self, total: _Total, now: float) -> Iterator[bool]:
        """Hands out a total's units one by one: into free room first, then by displacing others."""
        spread, crowded = total.spread, set[str]()
        assert total.revision
        requests = total.revision.dry_run.requests

        def order(node: str) -> tuple[float, tuple[float, ...]] | None:
            if node not in eligible or node not in self._rooms:
                return None
            share = spread.shares.get(node, 0)
            return share >= spread.places[node].covered, (share, self._rooms[node].load)

        for eligible in (spread.candidates, crowded):
            for node in spread.in_turns(eligible, order, 1):
                stuck = spread.lowest.get(Tier.UNSCHEDULABLE, set())
                if spread.placed >= spread.total and not stuck:
                    break
                room, is_covered = (
                    self._rooms[node],
                    spread.shares.get(node, 0) < spread.places[node].covered,
                )
                takes = node not in stuck and (is_covered or room.fits(requests))
                if takes and not is_covered and not room.is_within_budget(requests):
                    takes = eligible is crowded and self._displaces(total, node, now)
                    crowded.add(node)
                if takes:
                    room.take(() if is_covered else requests)
                    self._add(total, node, 1)
                    if spread.placed > spread.total:
                        self._move_from(total, min(stuck), now)
                if not takes or eligible is crowded:
                    eligible.discard(node)
                yield takes
        # Crowded nodes stay candidates for a later round.
        spread.candidates |= crowded

    def _displaces(self, total: _Total, node: str, now: float) -> bool:
        """Whether the node's budget would grant one more launcher, by shrinking a larger share."""
        key, share = total.key(node), total.spread.shares.get(node, 0)
        if (known := self._cluster.types.nodes.get(node)) is None:
            return False

        def desired_of(other: Key) -> tuple[DesiredCount, ...]:
            more = (DesiredCount("", share + 1),) if other == key else ()
            return (*self.desired(other), *more)

        account = NodeAccount(self._cluster, known, desired_of, self._sleepers.room(node), now)
        if account.budget is None or key not in account.usages:
            return False
        grant = divide(account, frozen=known.bad_memory_budget).grants.get(key)
        return account.usages[key].can_grow and (grant is None or grant.idle is None)

    def _move_from(self, total: _Total, node: str, now: float) -> None:
        self._history.avoid(total.key(node), now)
        self._add(total, node, -1)
        total.spread.candidates.discard(node)

    def _observe(
        self,
        total: _Total,
        name: str,
        desired: DesiredCount | None,
        now: float,
        moments: list[float],
    ) -> None:
        cluster, spread, key = self._cluster, total.spread, total.key(name)
        node, share = cluster.types.nodes.get(name), spread.shares.get(name, 0)
        offered = total.offered.get(name)
        put(total.offered, name, 0 if desired else None)
        if not (desired and node) or node.draining:
            self._keep_outside(total, name, 0)
            self._set(total, name, None, 0)
            return
        others = [
            structs.replace(each, count=0)
            if Ref(key.namespace, each.policy) in self._policies
            else each
            for each in cluster.desired(key)
        ]
        covered, existing = wanted_by(others, cluster.occupancy.demand(key).requesters), 0
        units: list[Unit] = []
        if cluster.launchers(key):
            view = KeyView.of(cluster, key, ())
            units, changes_at = units_of(view, cluster.options.stuck_scheduling_threshold, now)
            moments += changes_at
            covered, existing = max(covered, len(view.bound)), len(view.bound) + len(units)
            units = units[covered - len(view.bound) :]
        most, revision = min(desired.count, spread.total), total.revision
        # Until the config's dry run, we cannot tell which nodes are open, so each keeps its share.
        is_sure = (revision and revision.usable) or not share
        if is_sure and closed_because(node, revision.dry_run.tolerations if revision else ()):
            self._keep_outside(total, name, min(most, existing))
            self._set(total, name, None, 0)
            return

        self._keep_outside(total, name, 0)
        ceiling = min(most, total.ceilings.get(name, most))
        domain = node.labels.get(total.rule.spread_by, "")
        place = Place(ceiling, domain, covered, tuple(units[: max(ceiling - covered, 0)]))
        total.offered[name] = most
        has_opened = not total.trusts_shares if offered is None else most > offered
        if has_opened and place.adoptable_tier(share):
            # The launchers that the node kept while closed compete with those created elsewhere.
            share = covered + sum(each.tier > Tier.NOTHING for each in place.beyond)
        self._set(total, name, place, share)
        if now < (until := self._history.avoided.get(key, 0.0)):
            spread.candidates.discard(name)
            moments.append(until)

    def _share(self, key: Key, desired: DesiredCount) -> int:
        ref = (Ref(key.namespace, desired.policy), key.config)
        if total := self.totals.get(ref):
            return total.spread.shares.get(key.node) or total.outside.get(key.node, 0)
        return min(self._history.shares.get(ref, {}).get(key.node, 0), desired.count)

    def _add(self, total: _Total, node: str, units: int) -> None:
        self._set(total, node, total.spread.places[node], total.spread.shares.get(node, 0) + units)

    def _set(self, total: _Total, node: str, place: Place | None, share: int) -> None:
        before = total.spread.shares.get(node)
        total.spread.set(node, place, share)
        if total.spread.shares.get(node) != before:
            self.moved.add(total.key(node))
            self._history.touch()

    def _keep_outside(self, total: _Total, node: str, launchers: int) -> None:
        if total.outside.get(node, 0) != launchers:
            put(total.outside, node, launchers or None)
            self.moved.add(total.key(node))


def _needs_balancing(total: _Total) -> bool:
    spread = total.spread
    if not total.revision or total.revision.malformed:
        return False
    is_short, worst = spread.placed < spread.total, min(spread.lowest, default=Tier.LAST_COPY)
    if spread.adoptable and (is_short or max(spread.adoptable) > worst):
        return True
    must_move = is_short or worst is Tier.UNSCHEDULABLE
    return spread.placed > spread.total or (must_move and bool(spread.candidates))


def _tolerations(revision: Revision | None) -> object:
    return revision and revision.dry_run.tolerations
