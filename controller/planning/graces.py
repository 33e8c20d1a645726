"""Remembers what a key wanted a moment ago, when the drop may be a passing one."""

from collections.abc import Callable, Iterable
from enum import Enum

from msgspec import Struct, structs

from controller.model.names import Key
from controller.model.nodes import Node
from controller.model.policies import Ask
from controller.planning.node_types import Asks


class Cause(Enum):
    NODE = "NodeGrace"
    DEMAND = "DemandGrace"


class Grace(Struct, frozen=True):
    cause: Cause
    count: int
    until: float


class _Former(Struct, frozen=True):
    """The whole node is kept, so that a policy edit during the grace still acts at once."""

    node: Node
    asks: Asks
    until: float


def wanted_by(asks: Iterable[Ask], demand: int) -> int:
    return max([demand, *(ask.wanted(demand) for ask in asks)])


class Graces:
    def __init__(self) -> None:
        # Both are in order of their latest entry, so the expired ones are at the front.
        self._formers: dict[str, tuple[_Former, ...]] = {}
        self._demands: dict[Key, tuple[Grace, ...]] = {}

    def of(self, key: Key, demand: int) -> tuple[Grace, ...]:
        """Expired ones may be among them."""
        graces = self._demands.get(key, ())
        for former in self._formers.get(key.node, ()):
            if asks := former.asks.get((key.namespace, key.config)):
                graces += (Grace(Cause.NODE, wanted_by(asks, demand), former.until),)
        return graces

    def node_changed(self, old: Node, asks: Asks, now: float, seconds: float) -> None:
        kept = (f for f in self._formers.pop(old.name, ()) if f.until > now and f.node != old)
        self._formers[old.name] = (*kept, _Former(old, asks, now + seconds))
        self._expire(now)

    def node_removed(self, name: str) -> None:
        self._formers.pop(name, None)

    def demand_fell(self, key: Key, wanted: int, now: float, seconds: float) -> None:
        kept = (g for g in self._demands.pop(key, ()) if g.until > now and g.count > wanted)
        self._demands[key] = (*kept, Grace(Cause.DEMAND, wanted, now + seconds))
        self._expire(now)

    def policies_changed(self, asks_if: Callable[[Node], Asks], now: float) -> list[str]:
        """Returns the nodes whose graces changed."""
        self._expire(now)
        changed = []
        for name, formers in self._formers.items():
            updated = tuple(structs.replace(each, asks=asks_if(each.node)) for each in formers)
            if updated != formers:
                self._formers[name] = updated
                changed.append(name)
        return changed

    def _expire(self, now: float) -> None:
        while self._formers and self._formers[node := next(iter(self._formers))][-1].until <= now:
            del self._formers[node]
        while self._demands and self._demands[key := next(iter(self._demands))][-1].until <= now:
            del self._demands[key]
