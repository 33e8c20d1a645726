"""Stands in for FMA's launchers and their sidecars. What they hold is kept in memory only.

A model wakes and falls asleep in no time.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Literal, NamedTuple, Self

import anyio

from cache.errors import ApiError
from controller.sandbox.admin import Admin, Json
from controller.sandbox.instances import Instance, State, signature
from controller.sandbox.launcher_api import LauncherApi
from controller.sandbox.objects import FMA, annotation, is_live, is_ready, label, name_of, uid_of
from controller.sandbox.simulator import Job, Simulator

RETRY_SECONDS = 1.0
_FINALIZERS = (FMA + "provider", FMA + "requester")

Step = Callable[[str], Awaitable[None]]
"""Takes the UID of the Pod to see to."""


class Start(NamedTuple):
    requester: str
    model: str
    node: str
    launcher: str
    path: Literal["hot", "warm", "cold"]
    """As FMA counts: cold only if the binder created the launcher."""
    waited_for_boot: bool
    """Whether its launcher was not Ready yet when the requester was scheduled."""
    seconds: float
    """From being scheduled to being Ready."""


class Launchers(Simulator):
    poll_seconds = None

    def __init__(
        self,
        admin: Admin,
        *,
        signature_lag: float = 0.1,
        serves_http: bool = False,
        on_start: Callable[[Start], object] = lambda _: None,
    ) -> None:
        """With `serves_http`, each launcher answers FMA's API at its Pod's loopback address."""
        super().__init__(admin)
        self.starts: list[Start] = []
        self.instances: dict[str, list[Instance]] = {}
        """By the UID of each launcher that has been Ready."""
        self.load_seconds = 0.0
        self.crashing: set[str] = set()
        """The models, and the launcher images, whose instances stop at the end of their load."""
        self.unwakeable: set[str] = set()
        """The names of the launchers whose sleepers refuse to wake."""
        self.clashes: list[str] = []
        """Each time that two instances were awake on one GPU."""
        self.conflicts = 0
        """How many of the binder's updates were refused as the Pod had changed, if we can tell."""
        self.api = LauncherApi(self) if serves_http else None
        self._signature_lag, self._on_start = signature_lag, on_start
        self._due: dict[tuple[Step, str], None] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Runs in the background, and leaves no finalizer behind."""
        task = asyncio.create_task(self.run())
        try:
            yield self
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
            await self.remove_finalizers()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            if self.api:
                tasks.start_soon(self.api.run)
            await super().run()

    async def remove_finalizers(self) -> None:
        """Lets the Pods be deleted once the binder has stopped."""
        for pod in await self.admin.items("Pod"):
            held = pod["metadata"].get("finalizers", [])
            if held != (kept := [each for each in held if each not in _FINALIZERS]):
                await self.admin.patch("Pod", name_of(pod), {"metadata": {"finalizers": kept}})

    def jobs(self, pods: list[Json]) -> Iterator[Job]:
        for key in list(self._due):
            for job in self.exclusive(key, partial(self._take, *key)):
                del self._due[key]
                yield job

    async def _take(self, step: Step, uid: str) -> None:
        await step(uid)
        if (step, uid) in self._due:
            self._changed.set()

    def notice(self, old: Json | None, new: Json | None) -> None:
        if old and not new and self.instances.pop(uid_of(old), None) is not None and self.api:
            self.api.changed(uid_of(old))
        is_up = new and label(new, "launcher-config-name") and is_ready(new)
        if new and is_up and uid_of(new) not in self.instances:
            self._hold(uid_of(new), [])

    def instance(self, launcher: str, wanted: str) -> Instance | None:
        return next((each for each in self.instances.get(launcher, ()) if each.id == wanted), None)

    def drop(self, launcher: str, ids: set[str]) -> None:
        held = self.instances.get(launcher, [])
        if held != (kept := [each for each in held if each.id not in ids]):
            self._hold(launcher, kept)

    def set_state(self, launcher: str, wanted: str, state: State) -> None:
        held = self.instances.get(launcher, ())
        self._hold(launcher, [x._replace(state=state) if x.id == wanted else x for x in held])

    def load(self, launcher: str, instance: Instance) -> None:
        instance = instance._replace(created=time.monotonic(), state="loading")

        def finish() -> None:
            if self.instance(launcher, instance.id) == instance:
                image = self.pods[launcher]["spec"]["containers"][0]["image"]
                crashes = self.crashing & {instance.model, image}
                self.set_state(launcher, instance.id, "stopped" if crashes else "awake")
                self.loaded(self.pods[launcher])

        self._hold(launcher, [*self.instances[launcher], instance])
        if self.load_seconds:
            asyncio.get_running_loop().call_later(self.load_seconds, finish)
        else:
            finish()

    def loaded(self, launcher: Json) -> None:
        """Told when a load has ended, well or not."""

    def note_start(self, start: Start) -> None:
        self.starts.append(start)
        self._on_start(start)

    def awake(self) -> list[tuple[str, Instance]]:
        """Returns the instances that use their GPUs, each with its launcher's UID."""
        return [
            (uid, each)
            for uid, held in self.instances.items()
            for each in held
            if each.state in ("loading", "awake") and is_live(self.pods[uid])
        ]

    def _queue(self, step: Step, uid: str, delay: float = 0.0) -> None:
        if delay:
            asyncio.get_running_loop().call_later(delay, self._queue, step, uid)
        else:
            self._due[step, uid] = None
            self._changed.set()

    def _hold(self, launcher: str, instances: list[Instance]) -> None:
        if launcher not in self.pods:
            return
        was_awake = {x.id for x in self.instances.get(launcher, ()) if x.state != "asleep"}
        self.instances[launcher] = instances
        for new in (x for x in instances if x.state != "asleep" and x.id not in was_awake):
            self.clashes += (
                f"{new.model} and {other.model} are awake on {', '.join(shared)}"
                for _, other in self.awake()
                if other is not new and (shared := {*new.gpus} & {*other.gpus})
            )
        self._queue(self._sign, launcher, self._signature_lag)
        if self.api:
            self.api.changed(launcher)

    async def _sign(self, uid: str) -> None:
        launcher = self.pods.get(uid)
        held = self.instances.get(uid, ())
        digest = signature((x.id for x in held), {x.id for x in held if x.state == "stopped"})
        if launcher and annotation(launcher, "vllm-instance-signature") != digest:
            changes = {"uid": uid, "annotations": {FMA + "vllm-instance-signature": digest}}
            try:
                reply = await self.admin.patch("Pod", name_of(launcher), {"metadata": changes})
                self.remember(reply)
            except ApiError:
                self._queue(self._sign, uid, RETRY_SECONDS)
