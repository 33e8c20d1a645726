"""What models really take, and whether they fit their GPUs and nodes.

It shares no rule with the controller, so that it can show the controller's mistakes.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from controller.allocation.fit import memory_of
from controller.engine.changes import Record
from controller.model.names import Ref
from controller.model.nodes import Node
from controller.model.quantity import GIB
from controller.model.requests import MEMORY
from controller.model.server_configs import ServerConfig
from controller.model.vllm_options import parse_vllm_options
from controller.simulation.scenario import GPU_MEMORY, Scenario, Traits
from controller.simulation.store import Store

# Measured with a 7B model on an H100: its host memory, and what it takes of the GPU in GiB
# while it sleeps, and beyond its share while it is awake.
USUAL_SIZE, _SLEEPER_GIB, _OVERHEAD_GIB = 31 * GIB, 1.9, 1.3


class Model(NamedTuple):
    size: int
    load: float
    wake: float
    utilization: float
    error: str
    frees_gpu: bool
    """Without --enable-sleep-mode, a sleep succeeds and yet the GPU's memory stays in use."""


def size_of(model: ServerConfig | None, traits: Traits) -> int:
    return traits.size or (model and model.preload.sleep_memory) or USUAL_SIZE


def gpu_mebibytes(node: Node | None) -> int:
    return (node and node.number(GPU_MEMORY)) or 80 * 1024


def utilization_for(mebibytes: int, sleepers: int) -> float:
    """Returns the highest --gpu-memory-utilization that leaves room for so many sleepers."""
    taken = (_OVERHEAD_GIB + sleepers * _SLEEPER_GIB) * 1024 / mebibytes
    return math.floor(100 * (1 - taken)) / 100


class Hardware:
    def __init__(self, store: Store, scenario: Scenario) -> None:
        self.times, self.traits = scenario.times, dict(scenario.traits)
        self.peak_memory = 0
        """The most that any node has held."""
        self.overfull: set[str] = set()
        """The nodes that have held more than all of their memory."""
        self._store, self._longest_excess = store, 0.0
        self._excess_since: dict[str, dict[str, float]] = {}  # by node, then by GPU or "memory"
        self._utilizations: dict[str, dict[str, float]] = {}  # by namespace and model
        store.watchers.append(self._watch)

    def model(self, ref: Ref, options: str) -> Model:
        given, vllm = self.traits.get(ref, Traits()), parse_vllm_options(options)
        return Model(
            size_of(self._store.get(ServerConfig, *ref), given),
            self.times.load if given.load is None else given.load,
            self.times.wake if given.wake is None else given.wake,
            vllm.gpu_memory_utilization,
            given.error,
            vllm.has_sleep_mode,
        )

    def gpu_mebibytes(self, name: str) -> int:
        return gpu_mebibytes(self._store.get(Node, "", name))

    def most_sleepers(self, node: str, *utilizations: float) -> int:
        """Returns how many fit on a GPU beside these awake instances, or -1 if those do not."""
        unused = self.gpu_mebibytes(node) / 1024 * (1 - sum(utilizations))
        most = math.floor((unused - len(utilizations) * _OVERHEAD_GIB) / _SLEEPER_GIB)
        return max(most, 0 if len(utilizations) == 1 else -1)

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
        allocatable = node.allocatable.get(MEMORY, math.inf) if node else math.inf
        if memory + others > allocatable:
            self.overfull.add(name)
        if memory > max(0.9 * allocatable - others, 0):
            passed.append(MEMORY)
        before, now = self._excess_since.get(name, {}), self._store.clock.now
        self._longest_excess = max(self._longest_excess, now - min(before.values(), default=now))
        self._excess_since[name] = {limit: before.get(limit, now) for limit in passed}

    def longest_excess(self) -> float:
        """Returns the most seconds for which a GPU or a node has stayed past its limit."""
        lasting = (since for each in self._excess_since.values() for since in each.values())
        return max(self._longest_excess, self._store.clock.now - min(lasting, default=math.inf))

    def _watch(self, old: Record | None, new: Record | None) -> None:
        if isinstance(new, ServerConfig):
            self._utilizations.setdefault(new.namespace, {})[new.name] = new.gpu_memory_utilization
        elif isinstance(old, ServerConfig):
            del self._utilizations[old.namespace][old.name]
