"""Paces rollouts: how many nodes may boot a template's launchers at once, and which go first.

A node takes its place when it is planned, before any write, and keeps it until a later plan shows
its launchers Ready. So writes that the cache has not shown yet are counted.
"""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from controller.allocation.reasons import DeleteReason
from controller.model import names
from controller.model.annotations import Amount
from controller.model.configs import ConfigOptions
from controller.model.names import Key, Ref
from controller.planning.actions import Delete
from controller.planning.plans import KeyCounts, Plan, Progress
from controller.state.cluster import Cluster
from controller.state.counting import index, put

_STAGING_SURGE = Amount(10, percent=True)
_TAKING_A_PLACE = (Progress.BOOTING, Progress.HALTED)

Judge = Callable[[Key, str, bool], Progress]
"""Returns a key's progress with a template hash, staged or not, from its Pods alone."""


class _Pace(NamedTuple):
    surge: Amount | None
    paused: str
    """Why no more nodes may start. Empty if the rollout is not paused."""


class _Rollout:
    """Tracks each node's progress with one template. Only staging groups nodes by hardware."""

    def __init__(self, template_hash: str, pace: _Pace, *, staged: bool) -> None:
        self.template_hash, self.pace, self.staged = template_hash, pace, staged
        self.progress: dict[str, tuple[str, Progress]] = {}  # by node, with its kind
        self._nodes: dict[tuple[str, Progress], dict[str, None]] = {}

    def set(self, node: str, kind: str, progress: Progress) -> None:
        if before := self.progress.pop(node, None):
            del self._nodes[before][node]
            put(self._nodes, before, self._nodes[before] or None)
        if progress is not Progress.NONE:
            self.progress[node] = (kind, progress)
            self._nodes.setdefault((kind, progress), {})[node] = None

    def denial(self, node: str, kind: str, fleet: int) -> str:
        if self.progress.get(node, ("", None))[1] in _TAKING_A_PLACE:
            return ""
        return self._vacancies(kind, fleet)[1]

    def is_proven_for(self, node: str, kind: str) -> bool:
        ready = self._nodes.get((kind, Progress.READY), ())
        return len(ready) > (node in ready)

    def next_in_line(self, fleet: int) -> list[str]:
        """Returns as many waiting nodes as may start now."""
        return [
            node
            for (kind, progress), nodes in self._nodes.items()
            if progress is Progress.WAITING
            for node in islice(nodes, self._vacancies(kind, fleet)[0])
        ]

    def _vacancies(self, kind: str, fleet: int) -> tuple[int, str]:
        """Returns how many more nodes of this kind may start, and why if none may."""
        if self.pace.paused:
            return 0, self.pace.paused
        if self.staged and (kind, Progress.HALTED) in self._nodes:
            return 0, f"staging is halted on another node with {kind}"
        surge, most = self.pace.surge, fleet + 1
        if self.staged and (kind, Progress.READY) not in self._nodes:
            if (kind, Progress.BOOTING) in self._nodes:
                return 0, f"a canary goes first on another node with {kind}"
            most = 1
        elif self.staged:
            surge = surge or _STAGING_SURGE
        if surge is None:
            return most, ""
        # In a direct edit, a node whose launchers fail keeps its place, so the rollout stops.
        taken = (Progress.BOOTING,) if self.staged else _TAKING_A_PLACE
        booting = sum(
            len(nodes)
            for (of_kind, progress), nodes in self._nodes.items()
            if progress in taken and (self.pace.surge or (of_kind, Progress.READY) in self._nodes)
        )
        limit = max(surge.of(fleet), 1)
        if booting >= limit:
            return 0, f"it waits its turn, as max-surge lets {limit} nodes boot at once"
        return min(limit - booting, most), ""


class RolloutPacer:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._rollouts: dict[tuple[Ref, bool], _Rollout] = {}  # by live config, and if staged
        self._over_quota: dict[str, set[Key]] = {}  # by namespace
        self._making_room: dict[Ref, dict[str, int]] = {}  # by config, then by node

    def refresh(self, judge: Judge, synced: Callable[[str], bool]) -> None:
        """Updates the rollouts after a config changed. A new one starts from the existing Pods."""
        cluster, earlier, self._rollouts = self._cluster, self._rollouts, {}
        for ref, live in cluster.revisions.items():
            if live.options.is_next or not synced(ref[0]):
                continue
            next_config = cluster.templates.next_of(ref)
            staging = cluster.revisions.get(next_config) if next_config else None
            for revision, staged in ((live, False), (staging, True)):
                if revision is None or (staged and revision.hash == live.hash):
                    continue
                pace = _pace(revision.options, live.options)
                if not (staged or pace.surge or pace.paused):
                    continue
                rollout = earlier.get((ref, staged))
                if rollout is None or rollout.template_hash != revision.hash:
                    rollout = _Rollout(revision.hash, pace, staged=staged)
                    for node in cluster.occupancy.nodes_of(ref):
                        progress = judge(Key(ref[0], node, ref[1]), revision.hash, staged)
                        rollout.set(node, self._kind(node, staged), progress)
                rollout.pace = pace
                self._rollouts[ref, staged] = rollout

    def denial(self, key: Key, *, staged: bool) -> str:
        """Returns why the key may not create launchers of the new or the next template yet."""
        if (rollout := self._rollouts.get((key.config_ref, staged))) is None:
            return ""
        if staged and key.namespace in self._over_quota:
            return "current launchers lack quota"
        return rollout.denial(key.node, self._kind(key.node, staged), self._fleet(key.config_ref))

    def is_proven_for(self, key: Key) -> bool:
        """Whether the next template is Ready on another node of the same kind."""
        rollout = self._rollouts.get((key.config_ref, True))
        return bool(rollout and rollout.is_proven_for(key.node, self._kind(key.node, True)))

    def settle(self, key: Key, plan: Plan) -> set[Key]:
        """Updates the key's place in its rollouts from its plan.

        Returns the keys that may start.
        """
        counts, moved = plan.counts, []
        if counts.refusal or self._making_room:
            self._note_room(key, plan)
        lacks_quota = counts.lacks_quota
        if lacks_quota or key.namespace in self._over_quota:
            index(self._over_quota, key.namespace, key, lacks_quota)
            if key.namespace not in self._over_quota:
                moved = [each for each in self._rollouts if each[0][0] == key.namespace]
        for staged in (False, True):
            if rollout := self._rollouts.get((key.config_ref, staged)):
                kind, before = self._kind(key.node, staged), rollout.progress.get(key.node)
                progress = self._place_of(key, counts, staged=staged)
                if before != (None if progress is Progress.NONE else (kind, progress)):
                    rollout.set(key.node, kind, progress)
                    # Taking a place, or joining the line, lets no other node start.
                    took = progress is Progress.BOOTING and (
                        not before or before[1] is Progress.WAITING
                    )
                    if not took and (before or progress is Progress.READY):
                        moved.append((key.config_ref, staged))
        return {
            Key(config[0], node, config[1])
            for config, staged in moved
            for node in self._rollouts[config, staged].next_in_line(self._fleet(config))
        }

    def making_room_elsewhere(self, key: Key) -> int:
        """Counts the replacements for which the config's other nodes have freed quota."""
        by_node = self._making_room.get(key.config_ref, {})
        return sum(by_node.values()) - by_node.get(key.node, 0)

    def _note_room(self, key: Key, plan: Plan) -> None:
        by_node = self._making_room.get(key.config_ref, {})
        gives_way = (
            x for x in plan.actions if isinstance(x, Delete) and x.why is DeleteReason.NO_ROOM
        )
        holds = plan.counts.lacks_quota and (key.node in by_node or any(gives_way))
        put(by_node, key.node, plan.counts.missing if holds else None)
        put(self._making_room, key.config_ref, by_node or None)

    def _place_of(self, key: Key, counts: KeyCounts, *, staged: bool) -> Progress:
        progress = counts.staged.progress if staged else counts.progress
        is_denied = bool(self.denial(key, staged=staged))
        if progress is Progress.WAITING and (
            not is_denied or (staged and counts.staged.node_fault)
        ):
            # The node waits for something else, and must not block the nodes behind it.
            return Progress.NONE
        # A refused dry run halts every node, and gives none of them a place.
        has_booting = counts.missing < counts.wanted - counts.ready
        if not staged and is_denied and not has_booting and progress in _TAKING_A_PLACE:
            return Progress.WAITING
        return progress

    def _kind(self, name: str, staged: bool) -> str:
        node = self._cluster.types.nodes.get(name)
        return node.hardware if staged and node else ""

    def _fleet(self, config: Ref) -> int:
        return len(self._cluster.occupancy.nodes_of(config))


def _pace(own: ConfigOptions, live: ConfigOptions) -> _Pace:
    """Returns a rollout's pace. A next config's own options override its live config's."""
    paused = "the rollout is paused" if (live.paused if own.paused is None else own.paused) else ""
    for option in (names.MAX_SURGE, names.PAUSED):
        if option in own.errors or option in live.errors:
            paused = f"the rollout is halted while {option} is invalid"
    return _Pace(own.max_surge or live.max_surge, paused)
