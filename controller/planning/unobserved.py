"""What the API server has told us that the cache has not shown yet.

Each reply to a write is laid over the cache until the watch has passed its version. Nothing is
forgotten because time went by, so a lagging watch cannot make us repeat a write.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

from controller.model.groups import Group
from controller.model.names import Key
from controller.model.pods import Launcher

R = TypeVar("R", Launcher, Group)


@dataclass(slots=True)
class Write(Generic[R]):
    record: R | None
    """None for a create that may or may not have been stored."""
    at: float
    gone: bool = False
    """The object with this record's UID is deleted."""
    doubted: bool = False
    """A delete was sent and no answer came."""
    times_asked: int = 0


class Unobserved(Generic[R]):
    def __init__(self) -> None:
        self._writes: dict[Key, dict[str, Write[R]]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._writes.values()))

    def of(self, key: Key) -> dict[str, Write[R]]:
        """By the object's name."""
        return self._writes.get(key, {})

    def keys(self) -> list[Key]:
        return list(self._writes)

    def note(self, key: Key, name: str, write: Write[R]) -> None:
        self._writes.setdefault(key, {})[name] = write

    def forget(self, key: Key, name: str) -> None:
        writes = self.of(key)
        if writes.pop(name, None) and not writes:
            del self._writes[key]

    def overlay(self, key: Key, cached: tuple[R, ...], cache_version: int) -> tuple[R, ...]:
        """The key's objects as best we know them. Drops the writes that the cache now shows."""
        if key not in self._writes:
            return cached
        by_name = {record.name: record for record in cached}
        for name, write in list(self._writes[key].items()):
            in_cache = by_name.get(name)
            if _is_observed(write, in_cache, cache_version):
                self.forget(key, name)
            elif write.record and not write.gone:
                by_name[name] = write.record
            elif write.record:
                by_name.pop(name, None)
        return tuple(by_name.values())


def _is_observed(write: Write[R], in_cache: R | None, cache_version: int) -> bool:
    if write.record is None:
        return in_cache is not None
    if cache_version < write.record.version:
        return False
    lingers = in_cache and in_cache.uid == write.record.uid and not in_cache.terminating
    return not (write.gone and lingers)
