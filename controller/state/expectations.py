"""Tracks the writes that the API server has confirmed and the cache does not show yet.

Each reply to a write is laid over the cache until the watch has passed its version. Nothing expires
with time, so a lagging watch cannot make us repeat a write.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Struct

from cache.backoff import doubling
from controller.model.names import Key
from controller.model.pod_groups import PodGroup
from controller.model.pods import Launcher

R = TypeVar("R", Launcher, PodGroup)

_LONGEST_CHECK_DELAY = 60.0


@dataclass(slots=True)
class Expectation(Generic[R]):
    record: R | None
    """None for a create that may or may not have been stored."""
    at: float
    gone: bool = False
    """The object with this record's UID is deleted."""
    doubted: bool = False
    """A delete was sent and no answer came."""
    times_asked: int = 0
    template_hash: str = ""
    """The template of a create, so that it is repeated only with the same Pod."""


class PendingCheck(Struct, frozen=True):
    """When to ask the API server about a write that the cache has not shown."""

    name: str
    ask_at: float
    urgent: bool = False
    """We do not know whether the Pod still exists, so no other decision is sound."""


class Expectations(Generic[R]):
    def __init__(self) -> None:
        self._writes: dict[Key, dict[str, Expectation[R]]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._writes.values()))

    def of(self, key: Key) -> dict[str, Expectation[R]]:
        """Returns the key's unconfirmed writes, by the object's name."""
        return self._writes.get(key, {})

    def keys(self) -> list[Key]:
        return list(self._writes)

    def note(self, key: Key, name: str, write: Expectation[R]) -> None:
        self._writes.setdefault(key, {})[name] = write

    def forget(self, key: Key, name: str) -> None:
        writes = self.of(key)
        if writes.pop(name, None) and not writes:
            del self._writes[key]

    def clear(self) -> None:
        self._writes.clear()

    def drop_observed(self, key: Key, cached: tuple[R, ...], cache_version: int) -> bool:
        """Forgets the key's writes that the cache shows. Returns whether there were any."""
        by_name = {record.name: record for record in cached}
        writes = self.of(key).items()
        observed = [x for x, write in writes if _is_observed(write, by_name.get(x), cache_version)]
        for name in observed:
            self.forget(key, name)
        return bool(observed)

    def laid_over(self, key: Key, cached: tuple[R, ...]) -> tuple[R, ...]:
        """Returns the key's cached objects, with our unconfirmed writes applied."""
        if key not in self._writes:
            return cached
        by_name = {record.name: record for record in cached}
        for name, write in self._writes[key].items():
            if write.record and write.gone:
                by_name.pop(name, None)
            elif write.record:
                by_name[name] = write.record
        return tuple(by_name.values())

    def checks(self, key: Key, timeout: float) -> tuple[PendingCheck, ...]:
        if key not in self._writes:
            return ()
        longest = max(timeout, _LONGEST_CHECK_DELAY)
        return tuple(
            PendingCheck(name, w.at + doubling(w.times_asked + 1, timeout, longest), w.doubted)
            for name, w in self._writes[key].items()
            if w.doubted or not w.gone
        )

    def uncertain_name(self, key: Key, template_hash: str = "") -> str | None:
        """Returns the name of a create that may have been stored. The next one must reuse it."""
        for name, write in self.of(key).items():
            if write.record is None and template_hash in ("", write.template_hash or template_hash):
                return name
        return None


def _is_observed(write: Expectation[R], in_cache: R | None, cache_version: int) -> bool:
    if write.record is None:
        return in_cache is not None
    if cache_version < write.record.version:
        return False
    lingers = in_cache and in_cache.uid == write.record.uid and not in_cache.terminating
    return not (write.gone and lingers)
