"""Limits the requests in flight, so that no namespace or failing key can take every slot."""

from collections.abc import Iterator
from typing import NamedTuple

from controller.engine.writes import Priority, Scope

# A request this old waits on a webhook, and is no load on the API server. It then counts only
# against its own namespace.
_PROMPT_SECONDS = 2.0


class Slot(NamedTuple):
    priority: Priority
    since: float


class Slots:
    def __init__(self, limit: int, per_namespace: int) -> None:
        self.taken: dict[Scope, Slot] = {}
        self._limit, self._per_namespace = limit, per_namespace
        self._pauses: dict[str, tuple[float, float]] = {}  # by namespace: from, and until

    @classmethod
    def shared_by(cls, limit: int, *, several_namespaces: bool) -> "Slots":
        """Returns slots of which one namespace, if there are several, may take three quarters."""
        return cls(limit, max(limit - _quarter(limit), 1) if several_namespaces else limit)

    def allows(self, namespace: str, priority: Priority, now: float) -> bool:
        if (pause := self._pauses.get(namespace)) and pause[0] <= now < pause[1]:
            return False
        own = prompt = retries = 0
        for scope, slot in self.taken.items():
            if now < slot.since + _PROMPT_SECONDS:
                prompt += 1
            if scope.namespace == namespace:
                own += 1
                if slot.priority is Priority.RETRY:
                    retries += 1
        if priority is Priority.RETRY and retries >= _quarter(self._limit):
            return False
        # An eighth of the slots is kept for requesters and repairs.
        reserved = 0 if priority <= Priority.REPAIR else self._limit // 8
        return prompt < self._limit - reserved and own < self._per_namespace - reserved

    def pause(self, namespace: str, now: float, seconds: float) -> None:
        self._pauses = {name: pause for name, pause in self._pauses.items() if pause[1] > now}
        self._pauses[namespace] = (now, max(now + seconds, *self._pauses.get(namespace, (now,))))

    def changes_after(self, now: float) -> Iterator[float]:
        """Returns the moments at which time alone may make `allows` true."""
        ends = [slot.since + _PROMPT_SECONDS for slot in self.taken.values()]
        return (at for at in (*ends, *(pause[1] for pause in self._pauses.values())) if at > now)


def _quarter(limit: int) -> int:
    return max(limit // 4, 1)
