"""The sum of all keys' counts, kept up as each key is planned."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.allocation.preloading.staging import StagedLoads
from controller.allocation.reasons import ReasonCode
from controller.model.names import Key, Ref
from controller.planning.plans import PHASES, KeyCounts, Phase, Progress
from controller.state.counting import count, put

_NOTHING = KeyCounts()


class Example(NamedTuple):
    """One node that shows why a pool is short."""

    transient: bool
    node: str
    cause: str


@dataclass
class Counts:
    nodes: int = 0
    wanted: int = 0
    ready: int = 0
    short: int = 0
    """Wanted and not Ready. A surplus on one node does not make up for a gap on another."""
    preloading: int = 0
    """Wanted launchers that are being loaded, or are starting for a load. They are not short."""
    bound: int = 0
    up_to_date: int = 0
    demand: int = 0
    waiting: int = 0
    missing: int = 0
    blocked: int = 0
    phases: Counter[Phase] = field(default_factory=Counter)
    refusals: set[str] = field(default_factory=set)
    clamped: bool = False
    cordoned: int = 0
    """The part of `short` that is on cordoned nodes."""
    example: Example | None = None
    held_back: int = 0
    sleepers: int = 0
    idle_memory: int = 0
    sleep_memory: int = 0
    old: int = 0
    progress: Counter[Progress] = field(default_factory=Counter)
    """How many nodes are in each state of a rollout."""
    staging: Counter[Progress] = field(default_factory=Counter)
    staged_wanted: int = 0
    staged_ready: int = 0
    proven: bool = False
    over_budget: int = 0
    """Nodes whose idle memory budget is exceeded, or cannot count these launchers."""

    def add(self, counts: KeyCounts, keys: int = 1) -> None:
        self.nodes += keys if counts.wanted else 0
        self.add_share(counts, counts.wanted, keys)
        self.ready += keys * counts.ready
        self.preloading += keys * counts.preloading
        self.bound += keys * counts.bound
        self.up_to_date += keys * counts.up_to_date
        self.demand += keys * counts.demand
        self.waiting += keys * counts.waiting
        self.missing += keys * counts.missing
        self.blocked += keys * counts.blocked
        self.held_back += keys * counts.held_back
        self.sleepers += keys * counts.sleepers
        self.idle_memory += keys * counts.idle_memory
        self.sleep_memory += keys * counts.sleep_memory
        self.proven |= counts.proven
        self.over_budget += keys * any(x is ReasonCode.OVER_BUDGET for x, _ in counts.warnings)
        self.old += keys * counts.old
        self.progress[counts.progress] += keys
        self.staging[counts.staged.progress] += keys
        self.staged_wanted += keys * counts.staged.wanted
        self.staged_ready += keys * counts.staged.ready
        for phase, launchers in zip(PHASES, counts.phases, strict=True):
            self.phases[phase] += keys * launchers

    def add_share(
        self, counts: KeyCounts, wanted: int, keys: int, nodes: Iterable[str] = ()
    ) -> None:
        """Adds what is wanted and short. `nodes` are those with these counts."""
        short = keys * min(max(wanted - counts.ready, 0), counts.short)
        self.wanted += keys * wanted
        self.short += short
        self.cordoned += short if counts.cordoned else 0
        if counts.refusal:
            self.refusals.add(counts.refusal)
        if short:
            self.note_example(counts, nodes)

    def note_example(self, counts: KeyCounts, nodes: Iterable[str]) -> None:
        if counts.short and not counts.cordoned and (node := next(iter(nodes), "")):
            example = Example(not counts.stalled, node, counts.cause)
            self.example = min(example, self.example or example)


class CountIndex:
    def __init__(self) -> None:
        self.staged_loads: dict[Ref, StagedLoads] = {}
        """By live config, what its staged launchers lack of its spares."""
        self._by_key: dict[Key, KeyCounts] = {}
        self._by_config: dict[Ref, Counter[KeyCounts]] = {}
        self._shared: dict[KeyCounts, KeyCounts] = {}
        self._troubled: dict[tuple[Ref, KeyCounts], dict[str, None]] = {}  # their nodes, in order
        self._sums: dict[Ref, Counts] = {}

    def configs(self) -> list[Ref]:
        return list(self._by_config)

    def of_key(self, key: Key) -> KeyCounts:
        return self._by_key.get(key, _NOTHING)

    def set(self, key: Key, counts: KeyCounts) -> bool:
        """Stores a key's counts, and returns whether they changed."""
        old = self._by_key.get(key, _NOTHING)
        if old == counts:
            return False
        config = key.config_ref
        self._sums.pop(config, None)
        tallies = self._by_config.get(config) or self._by_config.setdefault(config, Counter())
        if old is not _NOTHING and count(tallies, old, -1):
            self._shared.pop(old, None)
        if _is_troubled(old):
            nodes = self._troubled[config, old]
            del nodes[key.node]
            put(self._troubled, (config, old), nodes or None)
        if counts == _NOTHING:
            del self._by_key[key]
        else:
            counts = self._by_key[key] = self._shared.setdefault(counts, counts)
            count(tallies, counts, +1)
        if _is_troubled(counts):
            self._troubled.setdefault((config, counts), {})[key.node] = None
        if not tallies:
            del self._by_config[config]
        return True

    def troubled(self, config: Ref) -> Iterator[tuple[KeyCounts, Collection[str]]]:
        """Yields the counts that show a shortage or a warning, each with its nodes."""
        for counts in filter(_is_troubled, self._by_config.get(config, ())):
            yield counts, self._troubled[config, counts]

    def of_config(self, config: Ref) -> Counts:
        """Returns a config's sums. They are cached, so the caller must not change them."""
        if config not in self._by_config:
            return Counts()
        if config in self._sums:
            return self._sums[config]
        total = self._sums[config] = Counts()
        for counts, keys in self._by_config[config].items():
            total.add(counts, keys)
        for counts, nodes in self.troubled(config):
            total.note_example(counts, nodes)
        return total

    def of_policies(self, configs: Iterable[Ref]) -> dict[Ref, Counts]:
        """Returns each policy's sums. On each key, it counts no more launchers than it asks for."""
        totals: dict[Ref, Counts] = {}
        for config in configs:
            for counts, keys in self._by_config.get(config, Counter()).items():
                nodes = self._troubled[config, counts] if _is_troubled(counts) else ()
                for ask in counts.desired:
                    policy = Ref(config[0], ask.policy)
                    total = totals.get(policy) or totals.setdefault(policy, Counts())
                    wanted = min(ask.wanted(counts.demand), counts.wanted)
                    total.add_share(counts, wanted, keys, nodes)
                    total.ready += keys * min(counts.ready, wanted)
                    total.bound += keys * min(counts.bound, wanted)
                    total.up_to_date += keys * min(counts.up_to_date, wanted)
                    total.clamped |= ask.clamped
        return totals


def _is_troubled(counts: KeyCounts) -> bool:
    return bool(counts.short or counts.stranded or counts.staged.problem or counts.warnings)
