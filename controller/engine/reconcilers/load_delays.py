"""Records an Event for each model whose load cannot begin, once the cause has lasted a while."""

import re
from collections.abc import Iterator

from controller.allocation.preloading.loads import Until
from controller.engine.context import Context
from controller.model.server_configs import ServerConfig
from controller.planning.events import EventRecord

# A cause is announced once two checks in a row have found it, well within a minute.
LOOK_SECONDS = 15.0

_BLOCKED = "PreloadBlocked"
# Counts and times change while the cause stays the same.
_NUMBER = re.compile(r"\d+")


class LoadDelays:
    def __init__(self, context: Context) -> None:
        self.wake_at: float | None = None
        self._context, self._cluster = context, context.cluster
        self._sleepers = context.allocator.sleepers
        self._versions = (0, 0)
        self._seen: set[tuple[str, str]] = set()  # each a model's UID and a cause
        self._announced: set[tuple[str, str]] = set()

    def refresh(self, now: float) -> None:
        versions = self._sleepers.index.changes, self._sleepers.queue.verdicts
        if self.wake_at is not None and now >= self.wake_at:
            self.wake_at, self._versions = None, versions
            self._look()
        has_news = versions != self._versions or self._seen != self._announced
        if self.wake_at is None and has_news and self._sleepers.index.desired:
            self.wake_at = now + LOOK_SECONDS

    def _look(self) -> None:
        found = {
            (model.uid, _NUMBER.sub("", text)): EventRecord(model, _BLOCKED, text, is_fault)
            for model, text, is_fault in self._delays()
        }
        lasting = found.keys() & self._seen
        for cause in sorted(lasting - self._announced):
            self._context.events.append(found[cause]._replace(once_per=(_BLOCKED, cause)))
        self._seen, self._announced = set(found), lasting

    def _delays(self) -> Iterator[tuple[ServerConfig, str, bool]]:
        """Yields each delayed model, with the cause and whether that is a warning."""
        index, queue = self._sleepers.index, self._sleepers.queue
        for desired in filter(index.is_short, index.desired.values()):
            blocked = queue.blocked.get(desired.id)
            if why := desired.obstacle or desired.too_large:
                yield desired.model, f"it cannot be preloaded: {why}", True
            elif blocked and blocked.until is not Until.SOON:
                # `auto` only fills free room, so running out of room is no fault.
                is_fault = desired.declared or blocked.until is not Until.ROOM
                yield desired.model, f"a spare is missing: {blocked.reason}", is_fault
        for pod in queue.reserve.running():
            model = self._cluster.inventory.server_configs.get(pod.model)
            if model and pod.waiting and not pod.running:
                text = f"preloader {pod.name} cannot start on {pod.job.node}: {pod.waiting}"
                yield model, text, True
