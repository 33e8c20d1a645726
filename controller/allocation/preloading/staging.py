"""Works out what a staging must still load: a canary for each kind of hardware, then the spares."""

from typing import NamedTuple

from controller.allocation.preloading.desired import DesiredSpares, SpareId
from controller.allocation.preloading.loads import SIGNATURE_SECONDS, Blocked, Load, Until
from controller.allocation.preloading.pool import PoolId, launchers_of
from controller.allocation.preloading.queue import LoadQueue
from controller.allocation.preloading.spares import SpareIndex
from controller.model.names import Key, Ref
from controller.model.pods import Models
from controller.state.cluster import Cluster
from controller.state.counting import put
from controller.state.node_state import NodeState
from controller.state.roles import Role

_MODELS_TRIED_FOR_A_CANARY = 8
_NODES_READ_FOR_A_REASON = 64


class StagedLoads(NamedTuple):
    """The loads that a node or a config still needs before it counts as staged."""

    pending: str = ""
    failure: str = ""
    is_busy: bool = False
    """The node has no room for a canary, so another may go first."""


NOTHING_TO_LOAD = StagedLoads()


class Stagings:
    def __init__(self, cluster: Cluster, index: SpareIndex, queue: LoadQueue) -> None:
        self._cluster, self._index, self._queue = cluster, index, queue
        self._canaries: dict[str, dict[Key, StagedLoads]] = {}  # by node

    @property
    def unproven_nodes(self) -> list[str]:
        return list(self._canaries)

    def canary(self, key: Key) -> StagedLoads:
        on_node = self._canaries.get(key.node)
        return on_node.get(key, NOTHING_TO_LOAD) if on_node else NOTHING_TO_LOAD

    def note_proofs(self, state: NodeState) -> bool:
        """Records that a staged template has loaded a model on the node's kind of hardware.

        Returns whether that was not known before.
        """
        history, hardware, is_news = self._cluster.history, state.node.hardware, False
        for each in state.launchers:
            if each.role is Role.STAGED and each.is_known and each.instances:
                config, digest = each.pod.config_ref, each.pod.template_hash
                template, proven = history.canaries.get(config, ("", frozenset()))
                staging = self._cluster.templates.staging_of(config)
                if (
                    staging
                    and staging.hash == digest
                    and (template, hardware in proven) != (digest, True)
                ):
                    kept = proven if template == digest else frozenset()
                    history.canaries[config], is_news = (digest, kept | {hardware}), True
                    history.touch()
        return is_news

    def update(self, node: str, keys: list[Key], now: float) -> tuple[set[Key], float | None]:
        """Works out which of the node's preloading `keys` need a canary.

        Returns the keys to plan again, and when to check again.
        """
        before, after = self._canaries.get(node, {}), {}
        for key in before:
            self._queue.canaries.pop(key, None)
        for key in (each for each in keys if self._cluster.templates.staging_of(each.config_ref)):
            if (found := self._canary(key, now)) != NOTHING_TO_LOAD:
                after[key] = found
        put(self._canaries, node, after or None)
        changed = {key for key, _ in before.items() ^ after.items()}
        return changed, now + SIGNATURE_SECONDS if after else None

    def spares(self, config: Ref, now: float, most_searches: float) -> StagedLoads:
        """Returns which of the config's spares its staged launchers still lack.

        Staging waits for each declared spare that the live launchers have, and for a spare of
        `auto` only while it can be loaded. A staging that was complete stays complete.
        """
        cluster, index = self._cluster, self._index
        record = cluster.history.rollouts.get(cluster.templates.next_of(config) or config)
        if record and record.complete:
            return NOTHING_TO_LOAD
        pending, searches = "", 0
        for desired in self._candidates(config, now):
            live = index.total(SpareId(desired.model.ref))
            if index.total(desired.id).loaded >= min(desired.wanted, live.loaded + live.loading):
                continue
            if desired.declared and (failure := self._failure(desired)):
                return StagedLoads(failure=failure)
            if not pending and (searches := searches + 1) > most_searches:
                pending = "its spares are being preloaded"
            elif not pending:
                why = self._queue.why_short(desired, now, _NODES_READ_FOR_A_REASON)
                if desired.declared or why.until is Until.SOON:
                    pending = f"{desired.model.name} is not preloaded yet: {why.reason}"
            if pending and not desired.declared:
                break
        return StagedLoads(pending)

    def _canary(self, key: Key, now: float) -> StagedLoads:
        state = self._index.states[key.node]
        if not launchers_of(state, PoolId(key, staged=True)):
            return NOTHING_TO_LOAD
        some = next((x for x in self._index.by_config.get(key.config_ref, ()) if x.staged), None)
        if some is None or self._queue.search.is_proven(
            self._index.desired[some], state.node.hardware
        ):
            return NOTHING_TO_LOAD
        models = [x for x in self._candidates(key.config_ref, now) if x.allows(state.node)]
        fitting = sorted(
            (x for x in models if not x.too_large), key=lambda x: bool(self._failure(x))
        )
        failure = next(filter(None, map(self._failure, fitting or models)), "")
        found: Load | Blocked = Blocked("", Until.NEVER)
        for desired in fitting[:_MODELS_TRIED_FOR_A_CANARY]:
            placed = self._queue.search.place_on(desired, key.node, now, is_canary=True)
            if isinstance(placed, Load) or placed.until is Until.SOON:
                self._queue.canaries[key] = desired
                delay = self._queue.why_short(desired, now, 1)
                reason = f": {delay.reason}" if delay.until is Until.ROOM else ""
                return StagedLoads("a canary must load a model" + reason, failure)
            assert isinstance(found, Blocked)
            found = min(found, placed, key=lambda each: each.until.value)
        assert isinstance(found, Blocked)
        if found.until is Until.ROOM:
            return StagedLoads(f"a canary must load a model: {found.reason}", failure, is_busy=True)
        # Where the live launchers publish no signature either, nothing was ever preloaded.
        signs = any(each.pod.models is not Models.UNKNOWN for each in state.of_key(key))
        if found.until is Until.FIXED and signs:
            return StagedLoads(failure=found.reason)
        return StagedLoads(failure="" if fitting else failure)

    def _candidates(self, config: Ref, now: float) -> list[DesiredSpares]:
        """Returns the staged spares, the declared and the most valuable first.

        Skips models that fail in the live launchers too, as their failure says nothing about the
        new template.
        """
        index, profiles = self._index, self._cluster.profiles
        staged = (index.desired[each] for each in index.by_config.get(config, ()) if each.staged)

        def works(live: SpareId) -> bool:
            return index.total(live).sleepers > 0 or not self._failure(index.desired[live])

        working = (each for each in staged if works(SpareId(each.model.ref)))
        return sorted(working, key=lambda x: (not x.declared, -profiles.value(x.model, now), x.id))

    def _failure(self, desired: DesiredSpares) -> str:
        failure = self._queue.search.failure(desired)
        why = desired.too_large or (failure.message if failure else "")
        return f"{desired.model.name} cannot be loaded: {why}" if why else ""
