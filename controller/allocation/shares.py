"""Each node's share of the policies that ask for a total."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec import structs

from controller.allocation.fit import closed_because
from controller.allocation.spread import Place, Spread
from controller.allocation.value import has_been_ready
from controller.model.names import Key, Ref
from controller.model.pods import Launcher, Models
from controller.model.population_policies import DesiredCount
from controller.state.cluster import Cluster

TotalRef = tuple[Ref, str]
"""A policy, and the name of one of its configs."""


class _Present(NamedTuple):
    """How large a node's share must be to keep each class of its launchers."""

    with_sleepers: int
    warm: int
    existing: int
    value: float


class Shares:
    def __init__(self, cluster: Cluster, most_by_budget: Callable[[Key], int | None]) -> None:
        self.spreads: dict[TotalRef, Spread] = {}
        self.follows_leader = False
        """For a command: take the saved shares as they are, where a new leader would check them."""
        self._cluster, self._most_by_budget = cluster, most_by_budget
        self._inputs: dict[TotalRef, object] = {}
        self._totals: set[Ref] = set()

    def is_total(self, namespace: str, ask: DesiredCount) -> bool:
        return (namespace, ask.policy) in self._totals

    def desired(self, key: Key) -> tuple[DesiredCount, ...]:
        """Returns what the policies ask for, with each total replaced by the node's share."""
        desired = self._cluster.desired(key)
        if not self._totals:
            return desired
        return tuple(
            structs.replace(ask, count=self._share(key, ask), clamped=False)
            if self.is_total(key.namespace, ask)
            else ask
            for ask in desired
        )

    def refresh(self, synced: Callable[[str], bool]) -> set[Key]:
        """Spreads afresh each total whose policy or config changed. Returns the keys affected."""
        cluster, history = self._cluster, self._cluster.history
        rules = {ref: rule for ref, rule in cluster.types.rules.items() if rule.total is not None}
        self._totals = set(rules)
        wanted = {
            (policy, config)
            for policy in rules.keys() - cluster.types.refused
            for config in cluster.types.existing_among(policy[0], rules[policy].counts)
        }
        dirty: set[Key] = set()
        for total in {*self._inputs, *self.spreads, *history.shares} - wanted:
            if synced(total[0][0]):
                dirty |= self._keys(total, self._selected(total))
                for each in (self.spreads, self._inputs, history.shares):
                    each.pop(total, None)
                history.touch()
        for total in sorted(wanted):
            revision = cluster.revisions.get((total[0][0], total[1]))
            tolerations = revision.dry_run.tolerations if revision and revision.usable else None
            inputs = (rules[total[0]], tolerations)
            if self._inputs.get(total) == inputs or not synced(total[0][0]):
                continue
            self._inputs[total] = inputs
            if tolerations is None:
                # We cannot tell which nodes are open, so each keeps what it has.
                self.spreads.pop(total, None)
                dirty |= self._keys(total, self._selected(total))
            else:
                dirty |= self._spread(total, rejoined=())
        return dirty

    def update(self, nodes: set[str], synced: Callable[[str], bool]) -> set[Key]:
        """Follows changes of these nodes. Returns the keys whose share changed."""
        dirty: set[Key] = set()
        for total, spread in list(self.spreads.items()):
            if not synced(total[0][0]):
                self._inputs.pop(total, None)
                continue
            places = {node: self._place(total, node) for node in nodes}
            changed = {node for node, place in places.items() if place != spread.places.get(node)}
            if rejoined := [node for node in changed if self._is_back(total, node, places[node])]:
                dirty |= self._spread(total, rejoined)
            elif changed:
                unplaced = spread.unplaced
                for node in changed:
                    spread.set_place(node, places[node])
                lowered, raised = spread.unplaced != unplaced, spread.fill()
                dirty |= self._keys(total, changed | raised)
                if lowered or raised:
                    self._cluster.history.touch()
        return dirty

    def _is_back(self, total: TotalRef, node: str, place: Place | None) -> bool:
        """Whether a node has room again for launchers that it kept while it had no share."""
        spread = self.spreads[total]
        before = spread.places.get(node)
        grew = place is not None and place.most > (before.most if before else 0)
        return grew and self._present(total, node).existing > spread.shares.get(node, 0)

    def _share(self, key: Key, ask: DesiredCount) -> int:
        policy = (key.namespace, ask.policy)
        spread = self.spreads.get((policy, key.config))
        if spread and key.node in spread.places:
            return spread.shares.get(key.node, 0)
        # A closed node keeps the launchers that it has, outside the total.
        existing = self._present((policy, key.config), key.node).existing
        return min(ask.count, existing, self._cluster.types.rules[policy].total or 0)

    def _spread(self, total: TotalRef, rejoined: Iterable[str]) -> set[Key]:
        """Starts from the launchers that exist, so that none is moved for balance or a restart."""
        history, selected = self._cluster.history, self._selected(total)
        places = {node: place for node in selected if (place := self._place(total, node))}
        present = {node: self._present(total, node) for node in places}
        before = history.shares.get(total, {})
        earlier = before | {node: present[node].existing for node in rejoined if node in present}
        earlier = {node: share for node, share in earlier.items() if node in places}
        spread = Spread(self._cluster.types.rules[total[0]].total or 0, places)
        own = {node: each for node, each in present.items() if self._needs(total, node, each)}
        is_leaders = self.follows_leader and total not in self.spreads
        for limits in (
            earlier if is_leaders else {},
            {node: min(share, present[node].with_sleepers) for node, share in earlier.items()},
            {node: min(share, present[node].warm) for node, share in earlier.items()},
            {node: each.with_sleepers for node, each in own.items()},
            {node: each.warm for node, each in own.items()},
            earlier,
            {node: each.existing for node, each in present.items()},
            None,
        ):
            spread.fill(limits, lambda node: present[node].value)
        old = self.spreads.get(total)
        self.spreads[total], history.shares[total] = spread, spread.shares
        if spread.shares != before:
            history.touch()
        if old is None:
            return self._keys(total, selected)
        moved = {node for node, _ in spread.shares.items() ^ before.items()}
        return self._keys(total, moved | (old.places.keys() ^ places.keys()))

    def _place(self, total: TotalRef, name: str) -> Place | None:
        cluster, (policy, config) = self._cluster, total
        node, revision = cluster.types.nodes.get(name), cluster.revisions.get((policy[0], config))
        ask = cluster.types.selections_of(name).get(policy, {}).get(config)
        if not (node and ask and revision) or node.draining:
            return None
        if closed_because(node, revision.dry_run.tolerations):
            return None
        most = self._most_by_budget(Key(policy[0], name, config))
        domain = node.labels.get(cluster.types.rules[policy].spread_by, "")
        return Place(ask.count if most is None else min(ask.count, most), domain)

    def _present(self, total: TotalRef, node: str) -> _Present:
        cluster, key = self._cluster, Key(total[0][0], node, total[1])
        staged = cluster.history.staged.get(key.config_ref, {})
        launchers = cluster.occupancy.launchers(key)
        idle = [each for each in launchers if each.idle and each.template_hash not in staged]
        bound = sum(each.live and bool(each.requester) for each in launchers)

        def needed(kept: list[Launcher]) -> int:
            # In a rollout, an old launcher and its replacement take one place.
            return bound + max(Counter(each.template_hash for each in kept).values(), default=0)

        warm = [each for each in idle if has_been_ready(each, cluster.history.were_ready)]
        with_sleepers = [each for each in warm if each.models is Models.SOME]
        value = max(map(cluster.inventory.value, with_sleepers), default=0.0)
        return _Present(needed(with_sleepers), needed(warm), needed(idle), value)

    def _needs(self, total: TotalRef, node: str, present: _Present) -> bool:
        """Whether some launcher on the node would be surplus without a share."""
        key = Key(total[0][0], node, total[1])
        others = (
            a.count for a in self._cluster.desired(key) if not self.is_total(key.namespace, a)
        )
        return present.existing > max([self._cluster.occupancy.demand(key).requesters, *others])

    def _selected(self, total: TotalRef) -> list[str]:
        return [node for each in self._cluster.types.types_of(total[0]) for node in each.nodes]

    def _keys(self, total: TotalRef, nodes: Iterable[str]) -> set[Key]:
        return {Key(total[0][0], node, total[1]) for node in nodes}
