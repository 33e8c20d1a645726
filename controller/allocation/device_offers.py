"""Works out which GPUs each steered DeviceClass should select."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from controller.allocation.sleepers import is_warm, reachable
from controller.launcher.preloader_pod import selecting_uuids
from controller.model.names import Ref
from controller.state.cluster import Cluster
from controller.state.counting import put

MOST_EXPRESSION_BYTES = 10 * 1024
_PLAIN_UUID = re.compile(r"[-\w]{1,64}", re.ASCII)

_Rank = tuple[bool, int]
"""Whether a node lacks a warm launcher, and the sleepers on its least crowded free GPUs."""


class _Offer(NamedTuple):
    asleep: dict[Ref, tuple[str, ...]]
    rank: _Rank
    uncrowded: tuple[str, ...]


class DeviceOffers:
    """Indexes the GPUs on offer by node, so that a bind costs the same in a fleet of any size."""

    def __init__(self, cluster: Cluster) -> None:
        self.changed: set[Ref | None] = set()
        """The models (None: the uncrowded class) whose `expression` may have changed."""
        self._cluster = cluster
        self._by_node: dict[str, _Offer] = {}
        self._asleep: dict[Ref, dict[str, tuple[str, ...]]] = {}  # by model, then by node
        self._uncrowded: dict[_Rank, dict[str, tuple[str, ...]]] = {}

    def expression(self, model: Ref | None) -> str:
        """Returns the selector for a model's sleepers, or with None for the uncrowded GPUs."""
        if model:
            # The nodes that changed last come first: their sleepers were used most recently.
            by_node = self._asleep.get(model, {})
            return selecting(chain.from_iterable(reversed(by_node.values())))
        return selecting(self._least_crowded_first())

    def update(self, node: str) -> None:
        before, after = self._by_node.get(node), self._offer(node)
        if before == after:
            return
        put(self._by_node, node, after)
        old, new = (each.asleep if each else {} for each in (before, after))
        for model in {*old, *new}:
            if old.get(model) != new.get(model):
                self.changed.add(model)
                by_node = self._asleep.setdefault(model, {})
                by_node.pop(node, None)
                put(by_node, node, new.get(model))
                put(self._asleep, model, by_node or None)
        self.changed.add(None)
        if before and before.uncrowded:
            del self._uncrowded[before.rank][node]
            put(self._uncrowded, before.rank, self._uncrowded[before.rank] or None)
        if after and after.uncrowded:
            self._uncrowded.setdefault(after.rank, {})[node] = after.uncrowded

    def _least_crowded_first(self) -> Iterator[str]:
        """Yields the uncrowded GPUs, the best nodes first: one of each node, and then the rest."""
        nodes = [self._uncrowded[rank].values() for rank in sorted(self._uncrowded)]
        yield from (gpus[0] for gpus in chain.from_iterable(nodes))
        yield from (gpu for gpus in chain.from_iterable(nodes) for gpu in gpus[1:])

    def _offer(self, node: str) -> _Offer | None:
        cluster = self._cluster
        # Tenants can write any UUID into an annotation. Only the driver writes a ResourceSlice.
        listed = list(filter(_PLAIN_UUID.fullmatch, cluster.slices.uuids(node)))
        if not listed or node not in cluster.types.nodes:
            return None
        in_use, launchers = cluster.gpus.taken(node), list(cluster.occupancy.launchers_on(node))
        sleepers = (x for each in launchers for x in cluster.inventory.sleepers(each) or ())
        crowd = Counter(gpu for each in sleepers for gpu in each.gpus)
        keys = list(filter(cluster.is_steered, cluster.occupancy.keys_on(node)))
        steered = [each for key in keys for each in cluster.occupancy.launchers(key)]
        # All namespaces share the uncrowded class, so a node leaves it only if it failed them all.
        faults = [cluster.history.node_faults.of(node, each.namespace) for each in steered]
        if faults and all(each and each.is_avoided for each in faults):
            return None
        warm, asleep = [each for each in steered if is_warm(cluster, each)], {}
        for model, found in reachable(cluster, warm, in_use).items():
            sets = [x.instance.gpus for x in found if {*x.instance.gpus} <= {*listed}]
            # A claim may mix any GPUs of a class, so offer only one multi-GPU sleeper's set.
            exact = max(sets, key=len, default=())
            if gpus := exact if len(exact) > 1 else {gpu for each in sets for gpu in each}:
                asleep[model] = tuple(sorted(gpus))
        free = [gpu for gpu in listed if gpu not in in_use]
        fewest = min((crowd[gpu] for gpu in free), default=0)
        return _Offer(
            asleep,
            (not warm, fewest),
            tuple(gpu for gpu in free if crowd[gpu] == fewest),
        )


def selecting(uuids: Iterable[str]) -> str:
    """Returns a CEL expression for as many of the first UUIDs as fit."""
    room, chosen = MOST_EXPRESSION_BYTES - len(selecting_uuids(())), set()
    for uuid in uuids:
        if (room := room - len(json.dumps(uuid)) - 1) < 0:
            break
        chosen.add(uuid)
    # A class with no selector would match every device.
    return selecting_uuids(chosen) if chosen else "false"
