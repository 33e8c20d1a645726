"""Lets records share what they have in common, in a bounded amount of memory."""

import sys
from collections.abc import Callable
from typing import Generic, TypeVar

Text = TypeVar("Text", str, bytes)
T = TypeVar("T")

_MOST_BYTES = 2**20
_LARGEST_KEY = 2**15
_BYTES_PER_ENTRY = 128


class BoundedCache(Generic[Text, T]):
    """Caches a function of text that a tenant can write, and starts afresh when it is full.

    `lru_cache` bounds only the number of entries, each of which could be as large as an object.
    """

    def __init__(self, function: Callable[[Text], T]) -> None:
        self._function: Callable[[Text], T] = function
        self._results: dict[Text, T] = {}
        self._size = 0

    def __call__(self, key: Text) -> T:
        if key in self._results:
            return self._results[key]
        result = self._function(key)
        if len(key) <= _LARGEST_KEY:
            if self._size > _MOST_BYTES:
                self._results, self._size = {}, 0
            self._results[key] = result
            self._size += len(key) + _BYTES_PER_ENTRY
        return result


intern: Callable[[str], str] = sys.intern
if sys.version_info[:2] == (3, 12):
    # It never frees an interned string. Other versions free one with its last user.
    intern = BoundedCache[str, str](str)
