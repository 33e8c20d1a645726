"""Reports the spares that each model should have and has, and why one is missing."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from controller.allocation.preloading.desired import SpareId
from controller.allocation.preloading.loads import Limit, Until
from controller.allocation.sleeper_room import SleeperRoom
from controller.model.names import Ref

# The search for a cause may read every node.
_MOST_SEARCHES, _NODES_READ_AFTER_THOSE = 50, 8


class Spares(NamedTuple):
    wanted: int
    available: int
    declared: bool
    why_missing: str = ""
    is_coming: bool = False
    """What is missing will be loaded, with no change to the cluster."""
    limit: Limit | None = None


def survey_spares(
    room: SleeperRoom, models: Iterable[Ref], now: float, *, staged: bool = False
) -> dict[Ref, Spares]:
    """Returns the spares of each of these models that is preloaded, the declared ones first."""
    index, found, searches = room.index, {}, 0
    wanted = filter(None, (index.desired.get(SpareId(ref, staged)) for ref in sorted(models)))
    for desired in sorted(wanted, key=lambda each: not each.declared):
        available = min(index.total(desired.id).available, desired.wanted)
        spares = Spares(desired.wanted, available, desired.declared)
        if available < desired.wanted:
            searches += 1
            most_nodes = math.inf if searches <= _MOST_SEARCHES else _NODES_READ_AFTER_THOSE
            why = room.queue.why_short(desired, now, most_nodes)
            spares = Spares(*spares[:3], why.reason, why.until is Until.SOON, why.limit)
        found[desired.model.ref] = spares
    return found
