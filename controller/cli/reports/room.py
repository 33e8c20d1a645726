"""The nodes' memory and GPU room beside their limits, for `status` and `explain NODE`."""

from collections import defaultdict
from functools import reduce

from controller.allocation import capacity
from controller.allocation.preloading.loads import Blocked
from controller.allocation.room_totals import RoomUse, use_of
from controller.cli.inspector import Inspector
from controller.model.fields import Json
from controller.model.quantity import UNIT
from controller.state.gpus import GpuAssignment
from controller.state.node_state import NodeState


def room_rows(states: list[NodeState]) -> list[Json]:
    """Sums up the nodes that hand out GPUs in one way, and have the same limit for each GPU."""
    groups: dict[tuple[str, int], list[NodeState]] = defaultdict(list)
    for state in (each for each in states if each.gpus.count and each.gpu_settings):
        most = capacity.lowest_sleepers_per_gpu(state)
        groups[_assignment(state), most].append(state)
    rows = []
    for (assignment, most), nodes in sorted(groups.items()):
        use = reduce(RoomUse.plus, map(use_of, nodes))
        rows.append(
            {
                "gpusBy": assignment,
                "nodes": len(nodes),
                "gpus": sum(each.gpus.count for each in nodes),
                "freeGpus": sum(each.gpus.free for each in nodes),
                "fullGpus": use.full_gpus,
                "sleepersPerGpu": most,
                "gpuSleepers": use.gpu_sleepers,
                "gpuSleepersLimit": use.gpu_sleepers_limit,
                "memoryBytes": use.memory // UNIT,
                "memoryLimitBytes": use.memory_limit // UNIT,
            }
        )
    return rows


def kept_out_rows(inspector: Inspector, node: str) -> list[Json]:
    """Returns why each model that lacks a spare cannot get one on this node."""
    room, rows = inspector.room, []
    for spares, desired in sorted(room.index.desired.items()):
        is_here = node in room.index.nodes.get(desired.model.config_ref, ())
        if not (is_here and room.index.is_short(desired) and inspector.shows(spares.model[0])):
            continue
        why = room.queue.search.place_on(desired, node, inspector.clock.now())
        if fault := desired.obstacle or desired.too_large:
            why = Blocked(fault)
        if isinstance(why, Blocked):
            name: Json = {"namespace": spares.model.namespace, "model": spares.model.name}
            rows.append(name | {"staged": spares.staged, "limit": why.limit, "why": why.reason})
    return rows


def _assignment(state: NodeState) -> str:
    if state.gpus.uuids and state.gpus.assignment is not GpuAssignment.DRA:
        return "DRA, not steered"
    return state.gpus.assignment.value
