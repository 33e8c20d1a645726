"""Loads models into idle launchers and puts them to sleep, while its Pod holds their GPUs.

The binder may take a launcher at any moment. So each call that could harm an instance follows a
fresh look at the launcher, and is made only on an instance that no requester can have.
"""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

from controller.model.preloads import (
    LOAD_SECONDS,
    Cleanup,
    Job,
    Load,
    Report,
    Result,
    Status,
    Victim,
)
from controller.preloader.launchers import Instance, Launcher, LauncherError

_LIST_GPUS = ("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader")
_POLL_SECONDS = 0.25
_MOST_ERRORS = 5
# All results share the 4 KiB of a termination message.
_MESSAGE_BYTES = 2400


def run(job: Job, stop: Event) -> Report:
    """Once `stop` is set, it deletes its unfinished instances and returns."""
    try:
        listed = subprocess.check_output(_LIST_GPUS, text=True, timeout=60) if job.gpus else ""
    except (OSError, subprocess.SubprocessError) as error:
        return Report(1, error=f"nvidia-smi cannot list the GPUs: {error}"[:500])
    gpus = listed.split()
    if len(gpus) != job.gpus:
        text = f"the preloader asked for {job.gpus} GPUs, and nvidia-smi lists {len(gpus)}"
        return Report(1, error=text)
    cleaned = False
    if job.cleanup:
        with suppress(LauncherError):  # The controller then deletes the launcher.
            cleaned = _clean_up(job.cleanup, gpus)
    with ThreadPoolExecutor(len(job.loads) or 1) as threads:
        results = list(threads.map(lambda load: _Loading(job, load, gpus, stop).run(), job.loads))
    most = min(_MESSAGE_BYTES // (len(results) or 1), 400)
    plain = (
        Result(x.status, ascii(x.message)[1:-1].replace('"', "'").replace("\\", "/")[:most])
        for x in results
    )
    return Report(1, tuple(gpus), tuple(plain), cleaned=cleaned)


class _Loading:
    def __init__(self, job: Job, load: Load, held: list[str], stop: Event) -> None:
        self._job, self._load, self._held, self._stop = job, load, held, stop
        self._gpus = [gpu for gpu in held if gpu in load.gpus]
        self._launcher, self._id = Launcher(load.address), load.model.instance_id(self._gpus)
        self._may_exist = False

    def run(self) -> Result:
        if len(self._gpus) != len(self._load.gpus):
            return Result(Status.SKIPPED, "it was given other GPUs")
        try:
            result = self._create() or self._wait()
        except LauncherError as error:
            result = Result(Status.FAILED, str(error))
        if result.status is Status.LOADED or not self._may_exist:
            return result
        for _ in range(2):
            with suppress(LauncherError):
                if self._ours():
                    self._launcher.delete(self._id)
                return result
        return Result(Status.LEFT, result.message)

    def _ours(self) -> Instance | None:
        instance = self._launcher.instances().get(self._id)
        return instance if instance and instance.owner == self._job.name else None

    def _create(self) -> Result | None:
        """Returns None once the instance exists. After a crash, it may already."""
        launcher, load = self._launcher, self._load
        instances = launcher.instances()
        if existing := instances.get(self._id):
            self._may_exist = existing.owner == self._job.name
            if self._may_exist:
                return None
            is_asleep = launcher.is_sleeping(existing)
            return Result(Status.LOADED) if is_asleep else Result(Status.SKIPPED, "another has it")
        victims = {each.id for each in load.victims if each.address == load.address}
        if why := self._no_room([x for x in instances.values() if x.instance_id not in victims]):
            return Result(Status.SKIPPED, why)
        # None goes in vain for another that cannot.
        if not (all(map(self._may_evict, load.victims)) and all(map(self._evict, load.victims))):
            return Result(Status.SKIPPED, "a sleeper that was to go is on a GPU of others")
        if load.victims and (why := self._no_room(list(launcher.instances().values()))):
            return Result(Status.SKIPPED, why)
        self._may_exist = True
        launcher.create(self._id, load.model, self._gpus, self._job.name)
        return None

    def _no_room(self, others: list[Instance]) -> str:
        if self._stop.is_set():
            return "it was stopped"
        is_full = len(others) >= self._job.max_instances
        has_port = any(each.port == str(self._load.model.port) for each in others)
        if is_full or has_port or not all(map(self._launcher.is_sleeping, others)):
            return "the binder has taken the launcher"
        return ""

    def _may_evict(self, victim: Victim) -> bool:
        launcher = Launcher(victim.address)
        if (instance := launcher.instances().get(victim.id)) is None:
            return True
        return _holds(self._held, instance) and bool(launcher.is_sleeping(instance))

    def _evict(self, victim: Victim) -> bool:
        if may_go := not self._stop.is_set() and self._may_evict(victim):
            Launcher(victim.address).delete(victim.id)
        return may_go

    def _wait(self) -> Result:
        deadline, errors = time.monotonic() + LOAD_SECONDS, 0
        while not self._stop.is_set():
            try:
                if result := self._advance():
                    return result
            except LauncherError:
                if (errors := errors + 1) == _MOST_ERRORS:
                    raise
            if time.monotonic() > deadline:
                return Result(Status.FAILED, f"it did not load in {LOAD_SECONDS / 60:g} minutes")
            self._stop.wait(_POLL_SECONDS)
        return Result(Status.SKIPPED, "it was stopped")

    def _advance(self) -> Result | None:
        launcher = self._launcher
        if (instance := self._ours()) is None:
            return Result(Status.SKIPPED, "the binder has evicted it")
        if instance.status == "stopped":
            return Result(Status.FAILED, f"vLLM stopped: {launcher.last_log_line(self._id)}")
        if (is_sleeping := launcher.is_sleeping(instance)) is None:
            return None
        # The answer came from whoever has the port, and a call to sleep would go there too.
        on_port = [x for x in launcher.instances().values() if x.port == instance.port]
        if [(each.instance_id, each.owner) for each in on_port] != [(self._id, self._job.name)]:
            return Result(Status.SKIPPED, "the binder has taken its port")
        if not is_sleeping and not self._stop.is_set():
            launcher.sleep(instance)
            is_sleeping = launcher.is_sleeping(instance)
        return Result(Status.LOADED) if is_sleeping else None


def _holds(held: list[str], instance: Instance) -> bool:
    return bool(instance.gpu_uuids) and {*(instance.gpu_uuids or ())} <= {*held}


def _is_in_use(launcher: Launcher, instance: Instance) -> bool:
    """Whether it is awake, or the binder is loading it."""
    is_sleeping = launcher.is_sleeping(instance)
    return is_sleeping is False or (is_sleeping is None and not instance.owner)


def _clean_up(cleanup: Cleanup, held: list[str]) -> bool:
    """Returns whether nothing is left."""
    launcher = Launcher(cleanup.address)
    instances = list(launcher.instances().values())
    for stray in (each for each in instances if each.owner == cleanup.preloader):
        # A launcher serves one requester. If it has another instance for that, this one is unused.
        others = (x for x in instances if x is not stray and x.status != "stopped")
        if _holds(held, stray) or any(_is_in_use(launcher, each) for each in others):
            launcher.delete(stray.instance_id)
    return all(each.owner != cleanup.preloader for each in launcher.instances().values())
