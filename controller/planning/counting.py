"""Reference counts that leave no zeros behind, so that memory stays flat under churn."""

from collections import Counter
from typing import TypeVar

T = TypeVar("T")


def count(counter: Counter[T], item: T, step: int) -> bool:
    """Returns whether the item appeared or vanished."""
    was_present = item in counter
    counter[item] += step
    if not counter[item]:
        del counter[item]
    return was_present != (item in counter)
