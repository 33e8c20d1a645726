"""Stands in for FMA's launchers and their sidecars. What they hold is kept in memory only.

Loads and wakes fail on a crowded GPU. A launcher dies over its memory limit, or on a full node.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Literal, NamedTuple, Self

import anyio

from cache.errors import ApiError
from controller.sandbox import vllm
from controller.sandbox.admin import Admin, Json
from controller.sandbox.hardware import Failure, Hardware, gibibytes, memory_of, node_of
from controller.sandbox.instances import Instance, State, signature
from controller.sandbox.kubelet import out_of_memory_status
from controller.sandbox.launcher_api import LauncherApi
from controller.sandbox.objects import FMA, annotation, is_live, is_ready, label, name_of, uid_of
from controller.sandbox.simulator import Job, Simulator

RETRY_SECONDS = 1.0
_FINALIZERS = (FMA + "provider", FMA + "requester")

Step = Callable[[str], Awaitable[None]]
"""Takes the UID of the Pod to see to, or the name of the node."""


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
        hardware: Hardware | None = None,
    ) -> None:
        """With `serves_http`, each launcher answers FMA's API at its Pod's loopback address.

        Given the kubelet's `hardware`, a preloader's nvidia-smi shows what the instances use.
        """
        super().__init__(admin)
        self.hardware = hardware or Hardware()
        self.starts: list[Start] = []
        self.instances: dict[str, list[Instance]] = {}
        """By the UID of each launcher that has been Ready, and still runs."""
        self.load_seconds = 0.0
        self.sleep_seconds = 0.0
        """How long an instance's first call of `/sleep` takes."""
        self.restart_seconds = 0.5
        self.misconfigured: set[str] = set()
        """The models whose options vLLM refuses."""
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
        self._killed: set[str] = set()
        self._restarts: Counter[str] = Counter()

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
        try:
            async with anyio.create_task_group() as tasks:
                if self.api:
                    tasks.start_soon(self.api.run)
                await super().run()
        finally:
            for uid in self.instances:
                self.hardware.update(uid, None)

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
        try:
            await step(uid)
        except ApiError:
            self._queue(step, uid, RETRY_SECONDS)
        if (step, uid) in self._due:
            self._changed.set()

    def notice(self, old: Json | None, new: Json | None) -> None:
        if old and not (new and is_live(new)):
            self._end(uid_of(old))
        is_up = new and label(new, "launcher-config-name") and is_ready(new)
        if new and is_up and uid_of(new) not in self.instances:
            self._hold(uid_of(new), [])

    def instance(self, launcher: str, wanted: str) -> Instance | None:
        return next((each for each in self.instances.get(launcher, ()) if each.id == wanted), None)

    def drop(self, launcher: str, ids: set[str]) -> None:
        held = self.instances.get(launcher, [])
        if held != (kept := [each for each in held if each.id not in ids]):
            self._hold(launcher, kept)

    def set_state(self, launcher: str, wanted: str, state: State, log: str = "") -> None:
        def changed(old: Instance) -> Instance:
            has_slept = old.has_slept or state == "asleep"
            return old._replace(state=state, has_slept=has_slept, log=old.log + log)

        held = self.instances.get(launcher, ())
        self._hold(launcher, [changed(each) if each.id == wanted else each for each in held])

    def sleep(self, launcher: str, wanted: str) -> None:
        instance = self.instance(launcher, wanted)
        if instance is None or instance.state != "awake":
            return
        size, node = self.hardware.size(instance), node_of(self.pods[launcher])
        others = (self.hardware.gpu_used(node, gpu, but=instance) for gpu in instance.gpus)
        log = "".join(vllm.sleep_log(size, used + size.gpu_asleep) for used in others)
        self.set_state(launcher, wanted, "asleep", log)

    def wake(self, launcher: str, instance: Instance) -> bool:
        """Returns whether it woke. A failure is recorded once, however often it is retried."""
        pod = self.pods[launcher]
        if cause := self.hardware.refusal(node_of(pod), instance):
            failure = Failure("wake", node_of(pod), name_of(pod), f"{instance.model}: {cause}")
            if failure not in self.hardware.failures:
                self.hardware.failures.append(failure)
        if cause or name_of(pod) in self.unwakeable:
            return False
        self.set_state(launcher, instance.id, "awake")
        return True

    def load(self, launcher: str, instance: Instance) -> None:
        instance = instance._replace(created=time.monotonic(), state="loading", log="Starting\n")

        def finish() -> None:
            if (held := self.instance(launcher, instance.id)) == instance:
                self._finish_load(launcher, held)

        self._hold(launcher, [*self.instances[launcher], instance])
        if self.load_seconds:
            asyncio.get_running_loop().call_later(self.load_seconds, finish)
        else:
            finish()

    def _finish_load(self, launcher: str, instance: Instance) -> None:
        pod = self.pods[launcher]
        if cause := self.hardware.refusal(node_of(pod), instance):
            self._record("load", pod, f"{instance.model}: {cause}")
        elif self.crashing & {instance.model, pod["spec"]["containers"][0]["image"]}:
            cause = vllm.OUT_OF_MEMORY
        if instance.model in self.misconfigured:
            self.set_state(launcher, instance.id, "stopped", vllm.BAD_OPTION)
        elif cause:
            self.set_state(launcher, instance.id, "stopped", vllm.failure_log(cause))
        else:
            log = vllm.load_log(self.hardware.size(instance))
            self.set_state(launcher, instance.id, "awake", log)
        self.loaded(pod)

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
        pod = self.pods.get(launcher)
        if not pod or not is_live(pod) or launcher in self._killed:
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
        self.hardware.update(launcher, (pod, instances))
        if self.api:
            self.api.changed(launcher)
        if any(self.hardware.size(each).host for each in instances):
            self._enforce_memory(launcher)

    def _end(self, launcher: str) -> None:
        """Ends a launcher's process, and its instances with it."""
        if self.instances.pop(launcher, None) is not None:
            self.hardware.update(launcher, None)
            if self.api:
                self.api.changed(launcher)

    def _record(self, kind: Literal["load", "OOMKilled", "Evicted"], pod: Json, text: str) -> None:
        self.hardware.failures.append(Failure(kind, node_of(pod), name_of(pod), text))

    def _enforce_memory(self, uid: str) -> None:
        used, limit = self.hardware.launcher_memory(uid), memory_of(self.pods[uid], "limits")
        if 0 < limit < used:
            self._record("OOMKilled", self.pods[uid], f"{used:.1f} GiB in a limit of {limit:g}")
            self._killed.add(uid)
            self._end(uid)
            self._queue(self._report_kill, uid)
        else:
            self._queue(self._relieve_node, node_of(self.pods[uid]))

    async def _report_kill(self, uid: str) -> None:
        if (pod := self.pods.get(uid)) and is_live(pod):
            status = out_of_memory_status(pod, self._restarts[uid], restarted=False)
            self.remember(await self.admin.patch("Pod", name_of(pod), {"status": status}, "status"))
            self._queue(self._restart, uid, self.restart_seconds)

    async def _restart(self, uid: str) -> None:
        if (pod := self.pods.get(uid)) and is_live(pod):
            status = out_of_memory_status(pod, self._restarts[uid] + 1, restarted=True)
            self.remember(await self.admin.patch("Pod", name_of(pod), {"status": status}, "status"))
            self._restarts[uid] += 1
            self._killed.remove(uid)
            self._hold(uid, [])
            self.loaded(self.pods.get(uid, pod))

    async def _relieve_node(self, node: str) -> None:
        """Evicts a launcher, bound or not, from a node whose launchers use more than it has."""
        has = gibibytes((await self.admin.get("Node", node))["status"]["allocatable"]["memory"])
        if (used := self.hardware.node_memory(node)) <= has:
            return
        pod, message = self.hardware.first_to_evict(node), "The node was low on resource: memory."
        unready = [{"type": "Ready", "status": "False"}]
        status = {"phase": "Failed", "reason": "Evicted", "message": message, "conditions": unready}
        admin = self.admin.within(pod["metadata"]["namespace"])
        self.remember(await admin.patch("Pod", name_of(pod), {"status": status}, "status"))
        self._record("Evicted", pod, f"{used:.1f} GiB on a node of {has:g}")
        self.hardware.update(uid_of(pod), None)
        self._queue(self._relieve_node, node)

    async def _sign(self, uid: str) -> None:
        launcher = self.pods.get(uid)
        held = self.instances.get(uid, ())
        digest = signature((x.id for x in held), {x.id for x in held if x.state == "stopped"})
        if not launcher or uid not in self.instances:
            return
        if annotation(launcher, "vllm-instance-signature") != digest:
            changes = {"uid": uid, "annotations": {FMA + "vllm-instance-signature": digest}}
            self.remember(await self.admin.patch("Pod", name_of(launcher), {"metadata": changes}))
