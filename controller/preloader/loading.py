"""Loads a model into one empty launcher and puts it to sleep, or deletes what it began."""

import time
from typing import NamedTuple

import anyio

from controller.model.preload_jobs import Job, Result, Status
from controller.model.preloads import LOAD_SECONDS
from controller.preloader.errors import Dropped, LauncherError, LoadFailed, NoAnswer, NodeFault
from controller.preloader.gpus import Memory, read_gpus, was_freed
from controller.preloader.launchers import Instance, Launcher
from controller.preloader.logs import backed_up_mebibytes, cause_of_failure

_POLL_SECONDS = 0.25


class Timeouts(NamedTuple):
    """In seconds."""

    network: float = 40.0
    """A network policy or a mesh can let a new Pod through late."""
    errors: float = 15.0
    """If the launcher ran out of memory, the kubelet's status reaches the controller meanwhile."""
    load: float = LOAD_SECONDS


class Loading:
    def __init__(self, job: Job, launcher: Launcher, timeouts: Timeouts) -> None:
        self.result = Result(Status.SKIPPED, "the preloader was stopped")
        self.node_fault = ""
        self.seconds = 0.0
        """How long the load took. It is unknown if the load began before a restart."""
        self.backed_up_mebibytes = 0
        self._job, self._launcher, self._timeouts = job, launcher, timeouts
        self._created_at: float | None = None
        self._exists = False
        self._before: dict[str, Memory] = {}
        self._awake: dict[str, Memory] = {}

    async def run(self, gpus: dict[str, Memory]) -> None:
        """Does the load, and sets `result`. `gpus` has their memory from before the load."""
        self._before = gpus
        try:
            if gpus:
                await self._reach_launcher()
                self.result = await self._load()
            else:
                self.result = Result(Status.SKIPPED, "the launcher was not needed")
        except LoadFailed as error:
            self.result = Result(Status.FAILED, str(error))
        except NodeFault as error:
            self.result, self.node_fault = Result(Status.FAILED), str(error)

    async def delete_unfinished(self) -> None:
        """Deletes its instance unless that is a good sleeper, even one from before a restart."""
        if self.result.status is Status.LOADED:
            return
        deadline = time.monotonic() + self._timeouts.errors
        while time.monotonic() < deadline:
            try:
                for each in await self._launcher.instances():
                    if each.owner == self._job.name:
                        await self._launcher.delete(each.instance_id)
                return
            except NoAnswer:
                return  # The controller deletes the launcher before it stops a preloader.
            except LauncherError:
                await anyio.sleep(_POLL_SECONDS)

    async def _reach_launcher(self) -> None:
        cause = "it does not answer"
        with anyio.move_on_after(self._timeouts.network):
            while True:
                try:
                    await self._launcher.instances()
                    return
                except LauncherError as error:
                    cause = str(error)
                await anyio.sleep(_POLL_SECONDS)
        raise NodeFault(f"the launcher was out of reach for {self._timeouts.network:g} s: {cause}")

    async def _load(self) -> Result:
        failing_since = None
        with anyio.move_on_after(self._timeouts.load):
            while True:
                try:
                    if result := await self._advance():
                        return result
                    failing_since = None
                except LauncherError as error:
                    failing_since = failing_since or time.monotonic()
                    self._give_up_if_due(error, time.monotonic() - failing_since)
                await anyio.sleep(_POLL_SECONDS)
        raise LoadFailed(f"it did not load in {self._timeouts.load / 60:g} minutes")

    def _give_up_if_due(self, error: LauncherError, seconds: float) -> None:
        if seconds < self._timeouts.errors:
            return
        if isinstance(error, NoAnswer) and not isinstance(error, Dropped):
            raise LoadFailed(f"the launcher stopped answering, and may be out of memory: {error}")
        raise LoadFailed(str(error))

    async def _advance(self) -> Result | None:
        """Takes the next step that a fresh look at the launcher calls for."""
        instances = await self._launcher.instances()
        if any(each.owner != self._job.name for each in instances):
            return Result(Status.SKIPPED, "the launcher holds another instance")
        if instances:
            self._exists = True
            return await self._put_to_sleep(instances[0])
        if self._exists:
            raise LauncherError("the launcher lost the instance, and may have run out of memory")
        model, gpus = self._job.model, tuple(self._before)
        self._created_at = time.monotonic()
        # If a stop cut this call short, the instance could appear after we had looked for it.
        with anyio.CancelScope(shield=True):
            await self._launcher.create(model.instance_id(gpus), model, gpus, self._job.name)
        self._exists = True
        return None

    async def _put_to_sleep(self, instance: Instance) -> Result | None:
        launcher = self._launcher
        if instance.status == "stopped":
            cause = cause_of_failure(await launcher.log(instance.instance_id))
            raise LoadFailed(f"vLLM stopped: {cause}")
        if (is_sleeping := await launcher.is_sleeping()) is None:
            return None
        if not self._awake:
            if self._created_at:
                self.seconds = time.monotonic() - self._created_at
            if is_sleeping:
                # It fell asleep before a restart. Only another sleep shows what a sleep frees.
                await launcher.wake()
            self._awake = await read_gpus()
            return await self._advance()
        if not is_sleeping:
            await launcher.sleep()
            if not await launcher.is_sleeping():
                raise LauncherError("vLLM accepted /sleep, and did not fall asleep")
        self._check_freed(await read_gpus())
        self.backed_up_mebibytes = backed_up_mebibytes(await launcher.log(instance.instance_id))
        return Result(Status.LOADED)

    def _check_freed(self, asleep: dict[str, Memory]) -> None:
        for gpu, before in self._before.items():
            if gpu not in asleep or gpu not in self._awake:
                raise NodeFault(f"nvidia-smi no longer lists {gpu}")
            if not was_freed(before.used, self._awake[gpu].used, asleep[gpu].used):
                raise LoadFailed(
                    f"its sleep left {asleep[gpu].used / 1024:.1f} GiB of the GPU's memory in "
                    "use: check that its options have --enable-sleep-mode"
                )
