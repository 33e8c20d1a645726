"""A deduplicating queue with priorities, in which groups take turns."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

from controller.engine.writes import Priority

T = TypeVar("T", bound=Hashable)
G = TypeVar("G", bound=Hashable)

_PRIORITIES = tuple(Priority)


class PriorityQueue(Generic[T, G]):
    def __init__(self, group_of: Callable[[T], G]) -> None:
        self._group_of = group_of
        # `_lines` holds the items of `_queued` again, by priority and group, in order of turns.
        self._queued: dict[T, tuple[Priority, float]] = {}
        self._lines: list[OrderedDict[G, OrderedDict[T, None]]] = [OrderedDict() for _ in Priority]

    def __len__(self) -> int:
        return len(self._queued)

    def __contains__(self, item: T) -> bool:
        return item in self._queued

    def __iter__(self) -> Iterator[T]:
        return iter(self._queued)

    def add(self, item: T, priority: Priority, now: float) -> bool:
        """Adds an item, and returns whether it is new. A queued item keeps the higher priority."""
        queued = self._queued.get(item)
        if queued and queued[0] <= priority:
            return False
        self.discard(item)
        self._queued[item] = (priority, queued[1] if queued else now)
        line, group = self._lines[priority], self._group_of(item)
        if group not in line:
            line[group] = OrderedDict()
        line[group][item] = None
        return queued is None

    def discard(self, item: T) -> bool:
        """Removes an item, and returns whether it was queued."""
        if (queued := self._queued.pop(item, None)) is None:
            return False
        line, group = self._lines[queued[0]], self._group_of(item)
        del line[group][item]
        if not line[group]:
            del line[group]
        return True

    def pop(
        self, allows: Callable[[G, Priority], bool] | None = None
    ) -> tuple[T, Priority, float] | None:
        """Removes the first item that `allows` permits.

        Also returns its priority and queue time.
        """
        if not self._queued:
            return None
        for priority, line in zip(_PRIORITIES, self._lines, strict=True):
            for group, items in line.items():
                if allows is None or allows(group, priority):
                    item = next(iter(items))
                    added = self._queued[item][1]
                    line.move_to_end(group)
                    self.discard(item)
                    return item, priority, added
        return None
