"""Reports the spares that each model should have and has, and why one is missing."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from controller.allocation.preloading.desired import DesiredSpares, SpareId
from controller.allocation.preloading.placement import Until
from controller.allocation.sleeper_room import SleeperRoom
from controller.model.names import Ref
from controller.state.gpus import GpuAssignment

# The search for a cause may read every node.
_MOST_SEARCHES, _NODES_READ_AFTER_THOSE = 50, 8


class Spares(NamedTuple):
    wanted: int
    available: int
    declared: bool
    why_missing: str = ""
    is_coming: bool = False
    """What is missing will be loaded, with no change to the cluster."""


def survey_spares(
    room: SleeperRoom, models: Iterable[Ref], now: float, *, staged: bool = False
) -> dict[Ref, Spares]:
    """Returns those of the models that are preloaded, the declared ones first."""
    index, found, searches = room.index, {}, 0
    wanted = filter(None, (index.desired.get(SpareId(ref, staged)) for ref in sorted(models)))
    for desired in sorted(wanted, key=lambda each: not each.declared):
        available = min(index.total(desired.id).available, desired.wanted)
        spares = Spares(desired.wanted, available, desired.declared)
        if available < desired.wanted:
            searches += 1
            most_nodes = math.inf if searches <= _MOST_SEARCHES else _NODES_READ_AFTER_THOSE
            why = room.queue.why_short(desired, now, most_nodes)
            spares = spares._replace(why_missing=why.reason, is_coming=why.until is Until.SOON)
        found[desired.model.ref] = spares
    return found


def memory_to_load(room: SleeperRoom, desired: DesiredSpares) -> int:
    """Returns the host memory that the model's missing spares will take.

    With a device plugin, a model of one GPU needs a sleeper on every GPU of a node.
    """
    index, size = room.index, desired.profile.size.amount
    missing = max(desired.wanted - index.total(desired.id).held, 0)
    states = (index.states[node] for node in index.nodes.get(desired.model.config_ref, ()))
    gpus = next(
        (each.gpus for each in states if each.gpus.count and desired.allows(each.node)), None
    )
    if gpus is None or gpus.assignment is GpuAssignment.DRA or desired.profile.gpus > 1:
        return missing * size
    return -(-missing // gpus.count) * gpus.count * size
