"""Which of a node's GPUs are free, and which one the next Pod will be given."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from controller.model.accelerators import CLASS_PREFIX
from controller.model.nodes import Node
from controller.model.quantity import UNIT
from controller.state.counting import put
from controller.state.history import History
from controller.state.occupancy import Occupancy
from controller.state.preloads import Preloads
from controller.state.slices import Slices

# A right guess of the next GPU scores 1, and a wrong one costs 2. Chance alone then loses points,
# even on nodes of two GPUs.
_RIGHT, _WRONG = 1, -2
_ENOUGH, MOST_ORDER_SCORE = 3, 8
_MOST_GPUS = 64


class HandOut(Enum):
    """How a node chooses among its free GPUs."""

    AIMED = auto()
    """DRA gives the one that a steered DeviceClass selects."""
    ORDERED = auto()
    UNORDERED = auto()
    UNKNOWN = auto()


class FreeGpus(NamedTuple):
    hand_out: HandOut
    known: tuple[str, ...]
    """Those whose UUID we have seen, in the order in which they are handed out."""
    number: int

    def are_next(self, gpus: Collection[str]) -> bool:
        """Whether a Pod that asks for this many is sure to be given these."""
        is_ordered = self.hand_out is HandOut.ORDERED and {*gpus} == {*self.known[: len(gpus)]}
        return is_ordered or len(gpus) == self.number

    def without(self, gpus: Collection[str]) -> "FreeGpus":
        known = tuple(gpu for gpu in self.known if gpu not in gpus)
        return FreeGpus(self.hand_out, known, self.number - len(gpus))


class Gpus:
    def __init__(
        self,
        nodes: Mapping[str, Node],
        occupancy: Occupancy,
        slices: Slices,
        preloads: Preloads,
        history: History,
        *,
        aims: bool,
    ) -> None:
        self._nodes, self._occupancy, self._slices = nodes, occupancy, slices
        self._preloads, self._history, self._aims = preloads, history, aims
        self._orders: dict[str, tuple[str, ...]] = {}  # by node
        self._taken_before: dict[str, set[str]] = {}  # by the UID of a Pod that awaits its GPUs

    def order(self, node: str) -> tuple[str, ...]:
        return self._orders.get(node, ())

    def count(self, name: str) -> int:
        node = self._nodes.get(name)
        return node.allocatable.get(CLASS_PREFIX + "gpu", 0) // UNIT if node else 0

    def taken(self, name: str, *, by_preloaders: bool = True) -> set[str]:
        """Returns the GPUs that a new requester could not be given.

        A requester that is ending has its GPUs until its unbind.
        """
        node, requesters = (
            self._nodes.get(name),
            {x.uid: x for x in self._occupancy.requesters_on(name)},
        )
        holders = {uid: each.gpus for uid, each in requesters.items()}
        holders |= {
            x.requester_uid: x.binding.gpus for x in self._occupancy.launchers_on(name) if x.binding
        }
        used: dict[str, list[float]] = {}
        for uid, gpus in holders.items() if node else ():
            assert node
            share = (
                requesters[uid].placement.share_on(node)
                if uid in requesters
                else 1 / node.shares_per_gpu
            )
            for gpu in gpus:
                used.setdefault(gpu, []).append(share)
        taken = {gpu for gpu, shares in used.items() if sum(shares) + min(shares) > 1.001}
        taken |= self._slices.claimed(name, by_preloaders=by_preloaders)
        return taken | self._preloads.gpus_on(name) if by_preloaders else taken

    def free(self, name: str, taken: Collection[str]) -> FreeGpus:
        hand_out, listed = self.hand_out(name), self._slices.uuids(name)
        known = listed if hand_out is HandOut.AIMED else self.order(name)
        number = max(self.count(name) - len(taken), 0)
        return FreeGpus(hand_out, tuple(gpu for gpu in known if gpu not in taken)[:number], number)

    def hand_out(self, name: str) -> HandOut:
        if self._aims and any(self._slices.uuids(name)):
            return HandOut.AIMED
        node = self._nodes.get(name)
        return _verdict(self._history.gpu_orders.get(node.hardware, 0) if node else 0)

    def adopt_order(self, node: str, saved: tuple[str, ...]) -> bool:
        """Takes an order that was saved on a launcher, if it says more. Returns whether it did."""
        if len(saved) <= len(self.order(node)):
            return False
        self._orders[node] = saved
        return True

    def forget(self, node: str) -> None:
        self._orders.pop(node, None)

    def await_gpus(self, uid: str, node: str, *, is_alone: bool) -> None:
        """For a Pod that was just scheduled. With `is_alone`, no other is starting or ending."""
        put(self._taken_before, uid, self.taken(node, by_preloaders=False) if is_alone else None)

    def stop_awaiting(self, uid: str) -> None:
        self._taken_before.pop(uid, None)

    def learn(self, uid: str, name: str, given: tuple[str, ...]) -> bool:
        """Notes the GPUs that a Pod got. Returns whether its hardware now counts otherwise."""
        taken, node, order = (
            self._taken_before.pop(uid, None),
            self._nodes.get(name),
            self.order(name),
        )
        if node is None or not given or self.hand_out(name) is HandOut.AIMED:
            return False
        if taken is None or taken.intersection(given):
            if self.hand_out(name) is HandOut.UNORDERED:
                self._set_order(name, (*order, *given))
            return False
        expected = [gpu for gpu in order if gpu not in taken][: len(given)]
        is_right = {*expected} <= {*given}
        ahead = (
            order
            if is_right
            else order[: order.index(min({*expected} - {*given}, key=order.index))]
        )
        # Those that were taken already must have been handed out earlier.
        self._set_order(name, (*ahead, *sorted(taken - {*order}), *given, *order))
        had_choice = self.count(name) - len(taken) > len(given) and node.shares_per_gpu == 1
        if not had_choice or (is_right and len(expected) < len(given)):
            return False
        scores: Counter[str] = self._history.gpu_orders
        before = scores[node.hardware]
        after = before + (_RIGHT if is_right else _WRONG)
        scores[node.hardware] = max(min(after, MOST_ORDER_SCORE), -MOST_ORDER_SCORE)
        if _verdict(before) is not _verdict(after):
            self._history.touch()
        return _verdict(before) is not _verdict(after)

    def _set_order(self, node: str, gpus: Iterable[str]) -> None:
        self._orders[node] = tuple(dict.fromkeys(gpus))[:_MOST_GPUS]


def _verdict(score: int) -> HandOut:
    if abs(score) < _ENOUGH:
        return HandOut.UNKNOWN
    return HandOut.ORDERED if score > 0 else HandOut.UNORDERED
