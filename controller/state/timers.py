"""Keeps one timer for each of many items, in a heap."""

import heapq
from collections.abc import Hashable, Iterable, Iterator
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
V = TypeVar("V")

_OUTDATED_ENTRIES_ALLOWED = 64


def earliest(moments: Iterable[float | None]) -> float | None:
    """Returns the first of the moments that are not None."""
    return min((at for at in moments if at is not None), default=None)


class Timers(Generic[T, V]):
    def __init__(self) -> None:
        # The heap may hold outdated entries. `_entries` says which ones count.
        self._entries: dict[T, tuple[float, int, T, V]] = {}
        self._heap: list[tuple[float, int, T, V]] = []
        self._sequence = count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: T) -> bool:
        return item in self._entries

    def __iter__(self) -> Iterator[T]:
        return iter(self._entries)

    def set(self, item: T, moment: float, value: V) -> None:
        """Sets the item's timer, and replaces any earlier one."""
        earlier = self._entries.get(item)
        if earlier and (earlier[0], earlier[3]) == (moment, value):
            return
        self.cancel(item)
        entry = self._entries[item] = (moment, next(self._sequence), item, value)
        heapq.heappush(self._heap, entry)

    def cancel(self, item: T) -> None:
        if self._entries.pop(item, None) is None:
            return
        # Rebuild the heap at times, or outdated entries could keep deleted items alive for a day.
        if len(self._heap) > len(self._entries) * 1.25 + _OUTDATED_ENTRIES_ALLOWED:
            self._heap = list(self._entries.values())
            heapq.heapify(self._heap)

    def first(self) -> float | None:
        """Returns the earliest moment."""
        while self._heap and self._entries.get(self._heap[0][2]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def due(self, now: float) -> Iterator[tuple[T, V]]:
        """Yields and removes the items whose timer is due."""
        while (first := self.first()) is not None and first <= now:
            _, _, item, value = heapq.heappop(self._heap)
            del self._entries[item]
            yield item, value
