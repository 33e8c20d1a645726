"""Index updates that leave no empty entries behind, so that memory stays flat under churn."""

from collections import Counter
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


def count(counter: Counter[T], item: T, step: int) -> bool:
    """Adds `step` to an item's count. Returns whether the item appeared or vanished."""
    before = counter.get(item, 0)
    if before + step:
        counter[item] = before + step
    else:
        counter.pop(item, None)
    return bool(before) != bool(before + step)


def put(mapping: dict[K, T], key: K, value: T | None) -> None:
    """Sets the value, or with None removes the key."""
    if value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def index(sets: dict[K, set[T]], key: K, item: T, present: bool) -> None:
    """Adds the item to the key's set, or removes it."""
    if present:
        sets.setdefault(key, set()).add(item)
    elif members := sets.get(key):
        members.discard(item)
        if not members:
            del sets[key]


def either(old: T | None, new: T | None) -> T:
    """Returns the new record of a changed object, or the old one if it was deleted."""
    record = old if new is None else new
    assert record is not None
    return record


def put_in(groups: dict[K, dict[str, T]], key: K, name: str, value: T | None) -> None:
    """Like `put`, one level down. A group that becomes empty is dropped."""
    put(group := groups.get(key, {}), name, value)
    put(groups, key, group or None)
