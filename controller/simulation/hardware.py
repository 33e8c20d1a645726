"""What models really take, and whether they fit their GPUs and nodes.

It shares no rule with the controller, so that it can show the controller's mistakes.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from controller.allocation.fit import memory_of
from controller.engine.changes import Record
from controller.model import names
from controller.model.names import Ref
from controller.model.nodes import Node
from controller.model.quantity import UNIT
from controller.model.requests import MEMORY
from controller.model.server_configs import ServerConfig
from controller.simulation.scenario import Scenario, Traits
from controller.simulation.store import Store

GIB = 2**30 * UNIT
# Measured with a 7B model on an H100: its host memory, and what it takes of the GPU in GiB
# while it sleeps, and beyond its share while it is awake.
_USUAL_SIZE, _SLEEPER_GIB, _OVERHEAD_GIB = 31 * GIB, 1.9, 1.3
_UTILIZATION = re.compile(r"--gpu[-_]memory[-_]utilization[=\s]+(\d*\.?\d+)")


class Model(NamedTuple):
    size: int
    load: float
    wake: float
    utilization: float
    error: str


class Hardware:
    def __init__(self, store: Store, scenario: Scenario) -> None:
        self.times, self.traits = scenario.times, dict(scenario.traits)
        self.peak_memory = 0
        """The most that any node has held."""
        self._store, self._longest_excess = store, 0.0
        self._excess_since: dict[str, dict[str, float]] = {}  # by node, then by GPU or "memory"
        self._utilizations: dict[str, dict[str, float]] = {}  # by namespace and model
        store.watchers.append(self._watch)

    def model(self, ref: Ref, options: str) -> Model:
        given, stored = self.traits.get(ref, Traits()), self._store.get(ServerConfig, *ref)
        size = given.size or (stored and stored.preload.sleep_memory) or _USUAL_SIZE
        load, wake = given.load or self.times.load, given.wake or self.times.wake
        return Model(size, load, wake, _utilization(options), given.error)

    def gpu_mebibytes(self, name: str) -> int:
        node = self._store.get(Node, "", name)
        return (node and node.number(f"{names.NVIDIA_GPU}.memory")) or 80 * 1024

    def most_sleepers(self, node: str, utilization: float) -> int:
        """Returns how many fit on a GPU beside an instance that is awake."""
        rest = self.gpu_mebibytes(node) / 1024 * (1 - utilization) - _OVERHEAD_GIB
        return max(math.floor(rest / _SLEEPER_GIB), 0)

    def note(self, name: str, memory: int, sleepers: Iterable[tuple[str, str]]) -> None:
        """Notes the memory of a node's instances, and the namespace and GPU of its sleepers.

        Instances may take what other Pods do not request, less a tenth of the node. A GPU may
        hold one sleeper, or as many as let the most demanding model of their namespaces start.
        """
        others = sum(memory_of(each.requests) for each in self._store.other_pods.get(name, ()))
        self.peak_memory = max(self.peak_memory, memory + others)
        counts, allowed = Counter[str](), dict[str, int]()
        for namespace, gpu in sleepers:
            utilization = max(self._utilizations.get(namespace, {}).values(), default=0)
            counts[gpu] += 1
            allowed[gpu] = max(allowed.get(gpu, 1), self.most_sleepers(name, utilization))
        passed = [gpu for gpu in counts if counts[gpu] > allowed[gpu]]
        node = self._store.get(Node, "", name)
        if node and memory > max(0.9 * node.allocatable.get(MEMORY, math.inf) - others, 0):
            passed.append(MEMORY)
        before, now = self._excess_since.get(name, {}), self._store.agenda.now
        self._longest_excess = max(self._longest_excess, now - min(before.values(), default=now))
        self._excess_since[name] = {limit: before.get(limit, now) for limit in passed}

    def longest_excess(self) -> float:
        """Returns the most seconds for which a GPU or a node has stayed past its limit."""
        lasting = (since for each in self._excess_since.values() for since in each.values())
        return max(self._longest_excess, self._store.agenda.now - min(lasting, default=math.inf))

    def _watch(self, old: Record | None, new: Record | None) -> None:
        if isinstance(new, ServerConfig):
            self._utilizations.setdefault(new.namespace, {})[new.name] = _utilization(new.options)
        elif isinstance(old, ServerConfig):
            del self._utilizations[old.namespace][old.name]


def _utilization(options: str) -> float:
    return float((_UTILIZATION.findall(options) or [0.92])[-1])
