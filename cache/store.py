"""The records of one informer, by name."""

from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec
import structlog

from cache.nesting import decode_at_any_depth
from cache.protocol import Identity
from cache.time_slice import TimeSlice

R = TypeVar("R")

_LONGEST_ERROR = 300

log = structlog.get_logger()


def store_name(identity: Identity) -> str:
    return f"{identity.namespace}/{identity.name}"


class Store(Generic[R]):
    """`decode` gives None for an object of no interest.

    `on_change(old, new)` hears of every difference, and of nothing else.

    An object for which `decode` raises still exists. It keeps its last record, unless
    `stand_in(encoded, old, error)` gives another.
    """

    def __init__(
        self,
        decode: Callable[[msgspec.Raw], R | None],
        on_change: Callable[[R | None, R | None], None],
        stand_in: Callable[[msgspec.Raw, R | None, str], R | None] = lambda _, old, __: old,
    ) -> None:
        self.records: dict[str, R] = {}
        self.undecodable = 0
        self.errors: dict[str, str] = {}
        """Why each object that cannot be decoded cannot, by name."""
        self.decode = decode
        self._stand_in = stand_in
        self._on_change = on_change

    def read(self, name: str, encoded: msgspec.Raw) -> R | None:
        """The record for an object, without storing it."""
        old = self.records.get(name)
        try:
            new = decode_at_any_depth(self.decode, encoded)
        except Exception as error:  # One object must not stop the watch of all others.
            new = self._contain(name, encoded, error)
        else:
            self.errors.pop(name, None)
        # Sharing the old record keeps a relist from doubling our memory.
        return old if new == old else new

    def put(self, name: str, new: R | None) -> None:
        old = self.records.get(name)
        if new is old:
            return
        if new is None:
            del self.records[name]
        else:
            self.records[name] = new
        self._on_change(old, new)

    def remove(self, name: str) -> None:
        self.errors.pop(name, None)
        self.put(name, None)

    async def replace(self, listed: dict[str, R]) -> None:
        """Swaps in a complete list. Until this returns, the store is a mix of old and new."""
        vanished = [name for name in self.records if name not in listed]
        time_slice = TimeSlice()
        for name in (*vanished, *listed):
            self.put(name, listed.get(name))
            if time_slice.used_up:
                await time_slice.renew()

    def _contain(self, name: str, encoded: msgspec.Raw, error: Exception) -> R | None:
        """Reports an object that cannot be decoded, and returns the record to use for it."""
        self.undecodable += 1
        text, old = f"{type(error).__name__}: {error}"[:_LONGEST_ERROR], self.records.get(name)
        if self.errors.get(name) != text:
            log.warning("an object cannot be read", object=name, error=text, exc_info=error)
        self.errors[name] = text
        try:
            return decode_at_any_depth(lambda raw: self._stand_in(raw, old, text), encoded)
        except Exception:
            return old
