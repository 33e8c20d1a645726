"""The spares that each model should have and has, and why one is missing."""

from collections.abc import Iterable
from typing import NamedTuple

from controller.allocation.allocator import Allocator
from controller.allocation.spares.wishes import Wish
from controller.model.names import Ref

# The search for a cause may read every node.
_MOST_SEARCHES = 50


class Spares(NamedTuple):
    wanted: int
    held: int
    declared: bool
    why_missing: str


def survey_spares(allocator: Allocator, models: Iterable[Ref], now: float) -> dict[Ref, Spares]:
    """Returns those of the models that are preloaded, the declared ones first."""
    stock, found, searches = allocator.stock, {}, 0
    wishes = (stock.wishes[ref] for ref in sorted(models) if ref in stock.wishes)
    for wish in sorted(wishes, key=lambda each: not each.declared):
        held, why = min(stock.held[wish.model.ref], wish.spares), ""
        if held < wish.spares:
            searches += 1
            is_searched = searches <= _MOST_SEARCHES
            why = allocator.dispatcher.why_short(wish, now) if is_searched else _ask(wish)
        found[wish.model.ref] = Spares(wish.spares, held, wish.declared, why)
    return found


def _ask(wish: Wish) -> str:
    return wish.obstacle or f"see `explain isc/{wish.model.name}`"
