"""The workers that turn plans into writes: one action per turn, each from a fresh plan.

Short turns mean that an urgent key never waits behind another key's many creates.
"""

import asyncio
from typing import assert_never

import anyio
import structlog

from cache.errors import ApiError
from controller.model.names import Key
from controller.planning.outcome import (
    Action,
    Create,
    Delete,
    DeleteGroup,
    MarkStuck,
    PutGroup,
    Verify,
)
from controller.planning.snapshot import Snapshot
from controller.runtime.assessor import Assessor
from controller.runtime.gate import Gate
from controller.runtime.group_writer import GroupWriter
from controller.runtime.metrics import Metrics
from controller.runtime.pod_writer import PodWriter
from controller.runtime.queue import Priority, WorkQueue

log = structlog.get_logger()


def worker_limits(workers: int) -> list[Priority]:
    """The lowest priority that each worker takes. Slow failures then cannot occupy them all."""
    urgent, anything = workers // 8, max(workers // 4, 1)
    bulk = workers - urgent - anything
    return [Priority.REPAIR] * urgent + [Priority.BULK] * bulk + [Priority.RETRY] * anything


def _next_to_try(actions: tuple[Action, ...], failures: int) -> Action:
    """An action that keeps failing gives way to other kinds first, and then to its own."""
    if not failures:
        return actions[0]
    leaders = {type(action): action for action in reversed(actions)}.values()
    in_turn = sorted(actions, key=lambda action: action not in leaders)
    return in_turn[failures % len(in_turn)]


class Reconciler:
    def __init__(
        self,
        queue: WorkQueue[Key],
        assessor: Assessor,
        gate: Gate,
        pods: PodWriter,
        groups: GroupWriter,
        metrics: Metrics,
    ) -> None:
        self._queue, self._assessor, self._gate = queue, assessor, gate
        self._pods, self._groups = pods, groups
        self._succeeded = metrics.reconciles.labels("success")
        self._failed = metrics.reconciles.labels("error")
        self._turns = {priority: asyncio.Lock() for priority in Priority}

    async def work(self, lowest: Priority) -> None:
        while True:
            # The key is chosen once a token is there, so the rate limit never reorders work.
            async with self._turns[lowest]:
                await self._queue.wait(lowest)
                await self._gate.throttle.wait()
            if not self._queue.has(lowest):
                continue
            if self._gate.closed:
                await anyio.sleep_forever()
            key, priority = self._queue.pop()
            await self._take_turn(key, priority)
            self._assessor.mark([key], priority)

    async def _take_turn(self, key: Key, priority: Priority) -> None:
        failures = self._queue.failures(key)
        try:
            view = self._assessor.view(key, priority)
            if view and (actions := view[1].actions):
                await self._perform(view[0], _next_to_try(actions, failures))
        except Exception as error:  # A fault in one key must not stop the others.
            self._failed.inc()
            if isinstance(error, ApiError):
                say = log.warning if failures == 3 and error.status else log.debug
                say("a request failed and will be retried", key=str(key), error=error.message)
            else:
                log.exception("cannot reconcile a key", key=str(key))
            at_least = error.retry_after if isinstance(error, ApiError) else 0.0
            self._queue.failed(key, Priority.RETRY if failures else priority, at_least)
        else:
            self._succeeded.inc()
            self._queue.done(key)

    async def _perform(self, snapshot: Snapshot, action: Action) -> None:
        match action:
            case Create():
                await self._pods.create(snapshot)
            case Delete():
                await self._pods.delete(action)
            case MarkStuck():
                await self._pods.mark_stuck(action)
            case Verify():
                await self._pods.verify(snapshot.key, action.name)
            case PutGroup():
                await self._groups.put(snapshot, action)
            case DeleteGroup():
                await self._groups.delete(action.group)
            case _:
                assert_never(action)
