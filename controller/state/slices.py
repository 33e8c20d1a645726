"""The GPUs that DRA drivers list for each node."""

from collections import Counter
from collections.abc import Iterator

from msgspec import structs

from controller.model.accelerators import CLASS_PREFIX
from controller.model.devices import DeviceClaim, ResourceSlice
from controller.model.nodes import Node
from controller.model.quantity import UNIT
from controller.state.counting import count, put

_GPUS = CLASS_PREFIX + "gpu"


class Slices:
    def __init__(self) -> None:
        self.holders: Counter[str] = Counter()
        """The UIDs of the Pods whose claims keep a GPU from others."""
        self._all: dict[str, tuple[ResourceSlice, ...]] = {}  # by node
        self._whole: dict[str, tuple[ResourceSlice, ...]] = {}  # the last whole set of each pool
        self._claims: dict[str, Counter[tuple[str, bool]]] = {}
        """By pool, then by device and by whether the claim is a preloader's."""
        self._node_of: dict[str, str] = {}  # by NVIDIA's pool

    def claimed(self, node: str, *, by_preloaders: bool = False) -> set[str]:
        """Returns the UUIDs of the GPUs claimed by other Pods, or with the flag by preloaders."""
        return {
            uuid
            for each in self._whole.get(node, ())
            if (claimed := self._claims.get(each.pool[1]))
            for uuid, device in zip(each.uuids, each.devices, strict=False)
            if (device, by_preloaders) in claimed
        }

    def apply_claim(self, old: DeviceClaim | None, new: DeviceClaim | None) -> set[str]:
        """Indexes a ResourceClaim. Returns the nodes whose free GPUs may have changed."""
        pools = set()
        for claim, step in ((old, -1), (new, +1)):
            for uid in claim.holders if claim else ():
                count(self.holders, uid, step)
            for pool, device in claim.devices if claim else ():
                assert claim
                claimed = self._claims.get(pool, Counter())
                count(claimed, (device, claim.is_preloaders), step)
                put(self._claims, pool, claimed or None)
                pools.add(pool)
        return {self._node_of[pool] for pool in pools if pool in self._node_of}

    def uuids(self, node: str) -> Iterator[str]:
        return (uuid for each in self._whole.get(node, ()) for uuid in each.uuids)

    def gpu_memory(self, node: str) -> int:
        """Returns the memory of the node's smallest GPU, or 0 if no slice says."""
        return min((x.gpu_memory for x in self._whole.get(node, ()) if x.gpu_memory), default=0)

    def with_gpus(self, node: Node) -> Node:
        """Returns the node with its slices' GPUs in the `gpu` class, if it lacks them."""
        slices = self._whole.get(node.name, ())
        amount = UNIT * len({(each.pool, gpu) for each in slices for gpu in each.gpus})
        if amount <= node.allocatable.get(_GPUS, 0):
            return node
        return structs.replace(node, allocatable={**node.allocatable, _GPUS: amount})

    def apply(self, old: ResourceSlice | None, new: ResourceSlice | None) -> set[str]:
        """Indexes a ResourceSlice. Returns the nodes whose GPUs changed."""
        if old:
            put(self._all, old.node, tuple(s for s in self._all[old.node] if s != old) or None)
        if new:
            self._all[new.node] = (*self._all.get(new.node, ()), new)
        return {node for node in {s.node for s in (old, new) if s} if self._settle(node)}

    def _settle(self, node: str) -> bool:
        slices, before = self._all.get(node, ()), self._whole.get(node, ())
        whole: list[ResourceSlice] = []
        for pool in sorted({each.pool for each in slices}):
            generation = max(each.generation for each in slices if each.pool == pool)
            newest = [each for each in slices if (each.pool, each.generation) == (pool, generation)]
            # While a driver rewrites a pool, the pool counts as it last was.
            is_whole = len(newest) >= newest[0].slices_in_pool
            whole += newest if is_whole else [each for each in before if each.pool == pool]
        put(self._whole, node, tuple(whole) or None)
        for listed, owner in ((before, None), (whole, node)):
            for each in (x for x in listed if x.uuids):
                put(self._node_of, each.pool[1], owner)
        return tuple(whole) != before
