"""Picks the launchers that give way to a current one that a quota refused."""

from controller.allocation.fit import hold_all
from controller.allocation.giving_way import OVERDUE_SECONDS
from controller.model.names import Key
from controller.model.pods import Launcher
from controller.state.cluster import Cluster
from controller.state.counting import put
from controller.state.refusals import QuotaLack


class QuotaVictims:
    """Only staged launchers give way, and old ones in their rollback window."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._expendable: dict[str, dict[Key, tuple[Launcher, ...]]] = {}  # by namespace
        self._victims: dict[Key, dict[str, Key]] = {}  # by key and UID: the key that was refused
        self._victim_of: dict[Key, Launcher] = {}

    def victims_at(self, key: Key) -> dict[str, bool]:
        """Returns their UIDs, each with whether a requester waits for its quota."""
        if key not in self._victims:
            return {}
        demand = self._cluster.occupancy.demand
        return {uid: bool(demand(refused).waiting) for uid, refused in self._victims[key].items()}

    def note(self, key: Key, expendable: tuple[Launcher, ...]) -> bool:
        """Takes a plan's expendable launchers. Returns whether a victim is no longer one."""
        if expendable or key.namespace in self._expendable:
            by_key = self._expendable.setdefault(key.namespace, {})
            put(by_key, key, expendable or None)
            put(self._expendable, key.namespace, by_key or None)
        if key not in self._victims:
            return False
        ending = (each for each in self._cluster.launchers(key) if each.terminating)
        valid = {each.uid for each in (*expendable, *ending)}
        spared = self._victims[key].keys() - valid
        for uid in spared:
            self._victim_of.pop(self._victims[key].pop(uid), None)
        put(self._victims, key, self._victims[key] or None)
        return bool(spared)

    def make_room(self, refused: Key, quota: QuotaLack, now: float) -> Key | None:
        """Returns the key of a new victim, unless the last one for this key is still ending."""
        if earlier := self._victim_of.get(refused):
            pods = (x for x in self._cluster.launchers(earlier.key) if x.uid == earlier.uid)
            if any(now < (each.ends_at or now) + OVERDUE_SECONDS for each in pods):
                return None
        by_key = self._expendable.get(refused.namespace, {}) if quota.holds else {}
        candidates = (
            launcher
            for key, launchers in by_key.items()
            for launcher in launchers
            if hold_all([launcher], quota.resources)
            and launcher.uid not in self._victims.get(key, ())
        )
        victim = min(
            candidates,
            key=lambda x: (x.models, x.key != refused, x.ready, -x.created),
            default=None,
        )
        if victim is None:
            return None
        self._victim_of[refused] = victim
        self._victims.setdefault(victim.key, {})[victim.uid] = refused
        return victim.key
