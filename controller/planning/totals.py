"""The sum of all keys' tallies, kept up as each key is planned."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from controller.model.names import Key
from controller.planning.counting import count
from controller.planning.node_types import Ref
from controller.planning.outcome import Phase, Tally

_NOTHING = Tally()


@dataclass
class Total:
    nodes: int = 0
    wanted: int = 0
    ready: int = 0
    short: int = 0
    """Wanted and not Ready. A surplus on one node does not make up for a gap on another."""
    bound: int = 0
    up_to_date: int = 0
    demand: int = 0
    waiting: int = 0
    missing: int = 0
    blocked: int = 0
    phases: Counter[Phase] = field(default_factory=Counter)
    refusals: set[str] = field(default_factory=set)
    clamped: bool = False

    def add(self, tally: Tally, keys: int = 1) -> None:
        self.nodes += keys if tally.wanted else 0
        self.wanted += keys * tally.wanted
        self.ready += keys * tally.ready
        self.short += keys * max(tally.wanted - tally.ready, 0)
        self.bound += keys * tally.bound
        self.up_to_date += keys * tally.up_to_date
        self.demand += keys * tally.demand
        self.waiting += keys * tally.waiting
        self.missing += keys * tally.missing
        self.blocked += keys * tally.blocked
        for phase, launchers in zip(Phase, tally.phases, strict=True):
            self.phases[phase] += keys * launchers
        if tally.refusal:
            self.refusals.add(tally.refusal)


class Totals:
    def __init__(self) -> None:
        self._by_key: dict[Key, Tally] = {}
        self._by_config: dict[Ref, Counter[Tally]] = {}
        self._shared: dict[Tally, Tally] = {}

    def configs(self) -> list[Ref]:
        return list(self._by_config)

    def set(self, key: Key, tally: Tally) -> bool:
        """Returns whether anything changed."""
        old = self._by_key.get(key, _NOTHING)
        if old == tally:
            return False
        config = (key.namespace, key.config)
        tallies = self._by_config.setdefault(config, Counter())
        if old is not _NOTHING and count(tallies, old, -1):
            self._shared.pop(old, None)
        if tally == _NOTHING:
            del self._by_key[key]
        else:
            self._by_key[key] = self._shared.setdefault(tally, tally)
            count(tallies, tally, +1)
        if not tallies:
            del self._by_config[config]
        return True

    def of_config(self, config: Ref) -> Total:
        total = Total()
        for tally, keys in self._by_config.get(config, Counter()).items():
            total.add(tally, keys)
        return total

    def of_policies(self, configs: Iterable[Ref]) -> dict[Ref, Total]:
        """Each policy's share: on each key, launchers count up to the number that it asks for."""
        totals: dict[Ref, Total] = {}
        for config in configs:
            for tally, keys in self._by_config.get(config, Counter()).items():
                for ask in tally.asks:
                    policy = (config[0], ask.policy)
                    total = totals.get(policy) or totals.setdefault(policy, Total())
                    wanted = ask.wanted(tally.demand)
                    total.wanted += keys * wanted
                    total.ready += keys * min(tally.ready, wanted)
                    total.bound += keys * min(tally.bound, wanted)
                    total.up_to_date += keys * min(tally.up_to_date, wanted)
                    total.short += keys * max(wanted - tally.ready, 0)
                    total.clamped |= ask.clamped
                    if tally.refusal:
                        total.refusals.add(tally.refusal)
        return totals
