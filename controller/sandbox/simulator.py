"""What the simulated kubelet and binder share: watch the Pods, and act on them over and over."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

import anyio
import msgspec

from cache.errors import ApiError
from cache.informer import Informer, Scope
from cache.resources import PODS
from cache.store import Store
from controller.sandbox.admin import Admin, Json, concurrently

Job = Callable[[], Awaitable[object]]


class Simulator(ABC):
    def __init__(self, admin: Admin) -> None:
        self.admin = admin
        self._changed = asyncio.Event()
        self._store: Store[Json] = Store(msgspec.json.decode, lambda *_: self._changed.set())

    @abstractmethod
    def jobs(self, pods: list[Json]) -> Iterator[Job]:
        """What to do now. A job that fails is simply found again."""

    async def run(self) -> None:
        informer = Informer(self.admin.client, Scope(PODS, self.admin.namespace), self._store)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(informer.run)
            while True:
                with anyio.move_on_after(0.2):
                    await self._changed.wait()
                self._changed.clear()
                if jobs := list(self.jobs(list(self._store.records.values()))):
                    await concurrently(map(_forgiving, jobs), width=8)
                await anyio.sleep(0.02)


def _forgiving(job: Job) -> Job:
    async def attempt() -> None:
        with suppress(ApiError):
            await job()

    return attempt
