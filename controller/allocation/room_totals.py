"""Sums up how much of their limits the nodes use, so that a scrape need read no node."""

from typing import NamedTuple

from controller.allocation import capacity
from controller.state.counting import put, put_in
from controller.state.node_state import NodeState


class RoomUse(NamedTuple):
    """The sleepers and instance memory of one or more nodes, beside their limits."""

    memory: int = 0
    """The host memory of the instances, awake or asleep."""
    memory_limit: int = 0
    gpu_sleepers: int = 0
    """A sleeper counts once for each of its GPUs."""
    gpu_sleepers_limit: int = 0
    full_gpus: int = 0

    def plus(self, other: "RoomUse", sign: int = 1) -> "RoomUse":
        return RoomUse(*(a + sign * b for a, b in zip(self, other, strict=True)))


NO_USE = RoomUse()


def use_of(state: NodeState) -> RoomUse:
    launchers = capacity.staying(state)
    crowds = capacity.sleepers_by_gpu(launchers).values()
    most = capacity.lowest_sleepers_per_gpu(state)
    return RoomUse(
        sum(each.memory for each in launchers),
        capacity.memory_limit_of(state) or 0,
        sum(crowds),
        most * state.gpus.count,
        sum(crowd >= most for crowd in crowds) if most else state.gpus.count,
    )


def without_gpu_room(state: NodeState) -> dict[str, str]:
    """Returns, by namespace, why none of its sleepers fits a GPU of the node."""
    settings = state.gpu_settings.items() if state.gpus.count else ()
    return {space: why for space, each in settings if (why := capacity.why_no_sleeper_fits(each))}


class RoomTotals:
    def __init__(self) -> None:
        self.use = NO_USE
        self.no_room: dict[tuple[str, str], dict[str, bool]] = {}
        """The nodes on whose GPUs no sleeper fits, by namespace and explanation."""
        self._uses: dict[str, RoomUse] = {}  # by node

    def update(self, node: str, old: NodeState | None, new: NodeState | None) -> None:
        use = use_of(new) if new else NO_USE
        self.use = self.use.plus(use).plus(self._uses.get(node, NO_USE), -1)
        put(self._uses, node, use if new else None)
        before, after = (without_gpu_room(each) if each else {} for each in (old, new))
        for each in before.items() - after.items():
            put_in(self.no_room, each, node, None)
        for each in after.items() - before.items():
            put_in(self.no_room, each, node, True)
