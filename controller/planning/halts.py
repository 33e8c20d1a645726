"""Removes from a plan the writes that an internal error has made unsafe."""

from msgspec import structs

from controller.allocation.reasons import DeleteReason, ReasonCode
from controller.planning.actions import Action, Create, Delete, DeleteGroup
from controller.planning.plans import Plan, Reason
from controller.state.halts import EVERYWHERE, Halt


def restrained(plan: Plan, halts: list[Halt]) -> Plan:
    actions = (x for x in plan.actions if not any(_bars(halt, x) for halt in halts))
    shown = (each for each in halts if each.bars_deletes or each.place != EVERYWHERE)
    reasons = (Reason(ReasonCode.INTERNAL_ERROR, each.text) for each in shown)
    return structs.replace(plan, actions=tuple(actions), reasons=(*plan.reasons, *reasons))


def _bars(halt: Halt, action: Action) -> bool:
    if isinstance(action, Delete) and action.why is DeleteReason.LOAD_ENDED:
        return False  # It holds no sleeper, and its instance would fail the next start on its GPU.
    if isinstance(action, Delete | DeleteGroup):
        return halt.bars_deletes
    return isinstance(action, Create) and halt.bars_creates
