"""Picks the launchers to delete when a quota refuses a current launcher."""

from controller.allocation.fit import frees_each
from controller.allocation.preemption import OVERDUE_SECONDS
from controller.model.names import Key
from controller.model.pods import Launcher
from controller.state.cluster import Cluster
from controller.state.counting import put
from controller.state.refusals import QuotaLack


class QuotaVictims:
    """Tracks those victims.

    Only staged launchers qualify, and old ones in their rollback window.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._expendable: dict[str, dict[Key, tuple[Launcher, ...]]] = {}  # by namespace
        self._victims: dict[Key, dict[str, Key]] = {}  # by key and UID: the key that was refused
        self._victim_of: dict[Key, Launcher] = {}

    def victims_at(self, key: Key) -> dict[str, bool]:
        """Returns the UIDs of the key's victims, each with whether a requester needs its quota."""
        if key not in self._victims:
            return {}
        demand = self._cluster.occupancy.demand
        return {uid: bool(demand(refused).waiting) for uid, refused in self._victims[key].items()}

    def note(self, key: Key, expendable: tuple[Launcher, ...]) -> bool:
        """Records a plan's expendable launchers. Returns whether a victim has ceased to be one."""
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
        """Picks a victim and returns its key, unless the last victim is still terminating."""
        if earlier := self._victim_of.get(refused):
            pods = (x for x in self._cluster.launchers(earlier.key) if x.uid == earlier.uid)
            if any(now < (each.ends_at or now) + OVERDUE_SECONDS for each in pods):
                return None
        by_key = self._expendable.get(refused.namespace, {}) if quota.holds else {}
        candidates = (
            launcher
            for key, launchers in by_key.items()
            for launcher in launchers
            if frees_each([launcher], quota.resources)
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
