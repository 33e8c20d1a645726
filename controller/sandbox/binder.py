"""Stands in for FMA's binder, and for the launchers, sidecars and requesters that it drives.

A model wakes and falls asleep in no time. What launchers hold is kept in memory only.
"""

import asyncio
import hashlib
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from random import Random
from typing import Literal, NamedTuple

import anyio
import msgspec

from cache.errors import ApiError
from cache.informer import Informer, Scope
from cache.store import Store
from controller.sandbox.admin import Admin, Json, resource_of
from controller.sandbox.instances import (
    Instance,
    State,
    choose,
    instance_id,
    instance_notes,
    signature,
)
from controller.sandbox.kubelet import gpus_of, ready_status
from controller.sandbox.objects import FMA, annotation, is_live, is_ready, label, name_of, uid_of
from controller.sandbox.simulator import Job, Simulator

HOLDS_A_MODEL = hashlib.sha256(b'[["model","sleeping"]]').hexdigest()

_PROVIDER, _REQUESTER = FMA + "provider", FMA + "requester"
_BIND_NOTES = ("requester", "instance-id", "server-port", "vllm-config", "isc-routing-metadata")
_RETRY_SECONDS = 1.0

_Step = Callable[[str], Awaitable[None]]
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


class _Arrival(NamedTuple):
    at: float
    ready_launchers: frozenset[str]


async def bind(admin: Admin, launcher: Json, requester: Json | None) -> Json:
    """With no requester it unbinds. It fails if the launcher has changed since it was read."""
    meta = requester["metadata"] if requester else None
    notes = {
        FMA + "requester": f"{meta['uid']} {meta['name']}" if meta else None,
        FMA + "vllm-instance-signature": HOLDS_A_MODEL,
    }
    changes = {"resourceVersion": launcher["metadata"]["resourceVersion"], "annotations": notes}
    return await admin.patch("Pod", launcher["metadata"]["name"], {"metadata": changes})


class Binder(Simulator):
    poll_seconds = None

    def __init__(
        self,
        admin: Admin,
        build_launcher: Callable[[Json, str], Json],
        *,
        creates: bool = True,
        signature_lag: float = 0.1,
        random: Random | None = None,
        on_start: Callable[[Start], object] = lambda _: None,
        clears_managed_fields: bool = False,
    ) -> None:
        """`build_launcher` gives the Pod for a stored LauncherConfig and a node's name.

        FMA does not clear managed fields. A Pod without them costs the API server less to write.
        """
        super().__init__(admin)
        self.starts: list[Start] = []
        self.instances: dict[str, list[Instance]] = {}
        """By the UID of each launcher that has been Ready."""
        self.load_seconds = 0.0
        self.crashing: set[str] = set()
        """The models whose instances stop at the end of their load."""
        self.unwakeable: set[str] = set()
        """The names of the launchers whose sleepers refuse to wake."""
        self.conflicts = 0
        """How many of its updates were refused as the Pod had changed."""
        self._build_launcher, self._creates = build_launcher, creates
        self._signature_lag, self._random = signature_lag, random or Random()
        self._on_start = on_start
        self._managed_fields: list[Json] = [{}] if clears_managed_fields else []
        self._due: dict[tuple[_Step, str], None] = {}
        self._node_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # All by the requester's UID.
        self._arrivals: dict[str, _Arrival] = {}
        self._paths: dict[str, Literal["warm", "cold"]] = {}
        self._awaited_hashes: dict[str, str] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Binder"]:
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
        models = Scope(resource_of("InferenceServerConfig"), self.admin.namespace)
        informer = Informer(
            self.admin.client, models, Store[Json](msgspec.json.decode, self._on_model)
        )
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(informer.run)
            await super().run()

    def _on_model(self, _: Json | None, model: Json | None) -> None:
        """An edit of a model ends its sleepers at once. An instance that serves goes later."""
        for launcher, held in list(self.instances.items()) if model else ():
            assert model
            own = (x for x in held if x.model == name_of(model) and x.state == "asleep")
            self._drop(launcher, {x.id for x in own if x.id != instance_id(model, x.gpus)})

    async def remove_finalizers(self) -> None:
        """Lets the Pods be deleted once the binder has stopped."""
        for pod in await self.admin.items("Pod"):
            held = pod["metadata"].get("finalizers", [])
            if held != (kept := [each for each in held if each not in (_PROVIDER, _REQUESTER)]):
                await self.admin.patch("Pod", name_of(pod), {"metadata": {"finalizers": kept}})

    def jobs(self, pods: list[Json]) -> Iterator[Job]:
        for key in list(self._due):
            for job in self.exclusive(key, partial(self._take, *key)):
                del self._due[key]
                yield job

    async def _take(self, step: _Step, uid: str) -> None:
        await step(uid)
        if (step, uid) in self._due:
            self._changed.set()

    def notice(self, old: Json | None, new: Json | None) -> None:
        pod = new or old or {}
        if not new:
            self.instances.pop(uid_of(pod), None)
        if label(pod, "launcher-config-name"):
            self._notice_launcher(pod)
        elif annotation(pod, "inference-server-config") and pod["spec"].get("nodeName"):
            if new and not (old and old["spec"].get("nodeName")):
                ready = frozenset(uid for uid in self.instances if is_ready(self.pods[uid]))
                self._arrivals[uid_of(pod)] = _Arrival(time.monotonic(), ready)
            self._queue(self._sync, uid_of(pod))

    def _notice_launcher(self, launcher: Json) -> None:
        if is_ready(launcher) and uid_of(launcher) not in self.instances:
            self._hold(uid_of(launcher), [])
        if requester := _requester_of(launcher):
            self._queue(self._sync, requester)
        for waiting, awaited in self._awaited_hashes.items():
            if awaited == annotation(launcher, "launcher-config-hash"):
                self._queue(self._sync, waiting)

    def _queue(self, step: _Step, uid: str, delay: float = 0.0) -> None:
        if delay:
            asyncio.get_running_loop().call_later(delay, self._queue, step, uid)
        else:
            self._due[step, uid] = None
            self._changed.set()

    # The launcher and its sidecar

    def _hold(self, launcher: str, instances: list[Instance]) -> None:
        if launcher in self.pods:
            self.instances[launcher] = instances
            self._queue(self._sign, launcher, self._signature_lag)

    def _drop(self, launcher: str, ids: set[str]) -> None:
        held = self.instances.get(launcher, [])
        if held != (kept := [each for each in held if each.id not in ids]):
            self._hold(launcher, kept)

    def _instance(self, launcher: str, wanted: str) -> Instance | None:
        return next((each for each in self.instances.get(launcher, ()) if each.id == wanted), None)

    def _set_state(self, launcher: str, wanted: str, state: State) -> None:
        held = self.instances.get(launcher, ())
        self._hold(launcher, [x._replace(state=state) if x.id == wanted else x for x in held])

    def _load(self, launcher: str, instance: Instance) -> None:
        def finish() -> None:
            if self._instance(launcher, instance.id) == instance:
                crashes = instance.model in self.crashing
                self._set_state(launcher, instance.id, "stopped" if crashes else "awake")
                self._notice_launcher(self.pods[launcher])

        self._hold(launcher, [*self.instances[launcher], instance])
        if self.load_seconds:
            asyncio.get_running_loop().call_later(self.load_seconds, finish)
        else:
            finish()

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
                self._queue(self._sign, uid, _RETRY_SECONDS)

    # The binder

    async def _sync(self, uid: str) -> None:
        try:
            await self._reconcile(uid)
        except ApiError as error:
            conflict = error.status == 409
            self.conflicts += conflict
            self._queue(self._sync, uid, 0.01 if conflict else _RETRY_SECONDS)

    async def _reconcile(self, uid: str) -> None:
        requester = self.pods.get(uid)
        launcher = next((pod for pod in self.pods.values() if _requester_of(pod) == uid), None)
        if not requester or _is_deleted(requester):
            await self._part(uid, launcher)
        elif launcher and _is_deleted(launcher):
            await self._delete(requester)
            await self._part(uid, launcher)
        elif launcher:
            await self._serve(requester, launcher)
        elif is_live(requester) and requester["status"].get("podIP"):
            # Two requesters on one node would pick the same launcher.
            async with self._node_locks[requester["spec"]["nodeName"]]:
                launcher = await self._find_launcher(requester)
            if launcher:
                await self._serve(requester, launcher)

    async def _look_again(self, uid: str) -> None:
        """A cordon or an edit of the config ends a wait too, and no Pod shows those."""
        if self._awaited_hashes.pop(uid, None):
            self._queue(self._sync, uid)

    async def _find_launcher(self, requester: Json) -> Json | None:
        """Binds or creates one, or else leaves the requester waiting."""
        admin, node = self.admin, requester["spec"]["nodeName"]
        if (await admin.get("Node", node))["spec"].get("unschedulable"):
            await self._delete(requester)
            return None
        try:
            model = await admin.get("InferenceServerConfig", _model_of(requester))
            config = await admin.get("LauncherConfig", model["spec"]["launcherConfigName"])
        except ApiError as error:
            if error.status == 404:
                status = json.dumps({"Errors": [error.message]})
                await self._update(requester, {}, _prefixed({"status": status}), {})
            raise
        own = self._build_launcher(config, node)
        current = annotation(own, "launcher-config-hash")
        idle = [
            pod
            for pod in self.pods.values()
            if annotation(pod, "launcher-config-hash") == current
            and is_live(pod)
            and not _requester_of(pod)
        ]
        self._random.shuffle(idle)
        ready = {uid_of(pod): self.instances[uid_of(pod)] for pod in idle if self._is_up(pod)}
        notes = instance_notes(model, gpus_of(requester))
        wanted = Instance(notes["instance-id"], int(notes["server-port"]))
        notes["requester"] = f"{uid_of(requester)} {name_of(requester)}"
        binding = _prefixed({"dual": name_of(requester)}), _prefixed(notes), {_PROVIDER: True}
        if choice := choose(ready, wanted, config["spec"]["maxInstances"]):
            self._drop(choice.launcher, {victim.id for victim in choice.victims})
            return await self._update(self.pods[choice.launcher], *binding)
        if idle or not self._creates:
            if uid_of(requester) not in self._awaited_hashes:
                self._queue(self._look_again, uid_of(requester), _RETRY_SECONDS)
            self._awaited_hashes[uid_of(requester)] = current
            return None
        self._paths[uid_of(requester)] = "cold"
        created = await admin.create(_edited(own, *binding))
        return self.pods.setdefault(uid_of(created), created)

    async def _serve(self, requester: Json, launcher: Json) -> None:
        uid, wanted = uid_of(requester), annotation(launcher, "instance-id")
        labels = _prefixed({"dual": name_of(launcher), "instance": wanted})
        notes = _prefixed({"accelerators": ",".join(gpus_of(requester)), "status": "{}"})
        requester = await self._update(requester, labels, notes, {_REQUESTER: True})
        if not self._is_up(launcher) or not wanted:
            return
        if self._instance(uid_of(launcher), wanted) is None:
            self._paths.setdefault(uid, "warm")
            port, gpus = int(annotation(launcher, "server-port")), tuple(gpus_of(requester))
            new = Instance(wanted, port, time.monotonic(), _model_of(requester), gpus, "loading")
            self._load(uid_of(launcher), new)
        instance = self._instance(uid_of(launcher), wanted)
        if instance is None or instance.state == "loading":
            return
        if instance.state == "stopped":
            self._drop(uid_of(launcher), {wanted})
            await self._delete(requester)
            return
        if instance.state == "asleep" and name_of(launcher) in self.unwakeable:
            self._queue(self._sync, uid, _RETRY_SECONDS)
            return
        if instance.state == "asleep":
            self._set_state(uid_of(launcher), wanted, "awake")
        labels, notes = _routing(launcher)
        await self._update(launcher, labels | _prefixed({"sleeping": "false"}), notes, {})
        if not is_ready(requester) and is_live(requester) and requester["status"].get("podIP"):
            changes = {"metadata": {"uid": uid}, "status": ready_status(requester)}
            self.remember(await self.admin.patch("Pod", name_of(requester), changes, "status"))
        if arrival := self._arrivals.pop(uid, None):
            start = Start(
                name_of(requester),
                _model_of(requester),
                requester["spec"]["nodeName"],
                name_of(launcher),
                self._paths.get(uid, "hot"),
                uid_of(launcher) not in arrival.ready_launchers,
                time.monotonic() - arrival.at,
            )
            self.starts.append(start)
            self._on_start(start)

    async def _part(self, uid: str, launcher: Json | None) -> None:
        self._arrivals.pop(uid, None)
        self._paths.pop(uid, None)
        if launcher and _is_deleted(launcher):
            await self._update(launcher, {}, {}, {_PROVIDER: False})
        elif launcher:
            instance = self._instance(uid_of(launcher), annotation(launcher, "instance-id"))
            if instance and instance.state in ("loading", "stopped"):
                return  # Its port is shut, so the binder keeps retrying `/sleep`.
            if instance:
                self._set_state(uid_of(launcher), instance.id, "asleep")
            await self._drop_if_obsolete(launcher)
            labels, notes = _routing(launcher)
            await self._update(
                launcher,
                dict.fromkeys(labels) | _prefixed({"dual": None, "sleeping": "true"}),
                dict.fromkeys(notes) | _prefixed(dict.fromkeys(_BIND_NOTES)),
                {_PROVIDER: False},
            )
        if requester := self.pods.get(uid):
            await self._update(requester, {}, {}, {_REQUESTER: False})

    async def _drop_if_obsolete(self, launcher: Json) -> None:
        """An instance whose InferenceServerConfig was edited while it served is not kept."""
        if text := annotation(launcher, "vllm-config"):
            with suppress(ApiError, ValueError, LookupError, TypeError):
                config, bound = json.loads(text), annotation(launcher, "instance-id")
                name = config["annotations"]["isc-name"]
                model = await self.admin.get("InferenceServerConfig", name)
                if instance_id(model, config.get("gpu_uuids", ())) != bound:
                    self._drop(uid_of(launcher), {bound})

    def _is_up(self, launcher: Json) -> bool:
        return is_ready(launcher) and uid_of(launcher) in self.instances

    async def _update(
        self,
        pod: Json,
        labels: Mapping[str, str | None],
        notes: Mapping[str, str | None],
        finalizers: Mapping[str, bool],
    ) -> Json:
        """A full update, so it conflicts with any write since `pod` was read."""
        edited = _edited(pod, labels, notes, finalizers)
        if edited["metadata"] == _edited(pod, {}, {}, {})["metadata"]:
            return pod
        # The server reads an empty list as "keep them", and one empty entry as "clear them".
        edited["metadata"]["managedFields"] = self._managed_fields
        return self.remember(await self.admin.update("Pod", edited))

    async def _delete(self, requester: Json) -> None:
        await self.admin.delete("Pod", name_of(requester), preconditions={"uid": uid_of(requester)})


def _edited(
    pod: Json,
    labels: Mapping[str, str | None],
    notes: Mapping[str, str | None],
    finalizers: Mapping[str, bool],
) -> Json:
    """None removes a label or an annotation, and False a finalizer."""
    meta = dict(pod["metadata"])
    for field, changes in (("labels", labels), ("annotations", notes)):
        merged = {**meta.get(field, {}), **changes}
        meta[field] = {name: value for name, value in merged.items() if value is not None}
    wanted = {**dict.fromkeys(meta.get("finalizers", ()), True), **finalizers}
    meta["finalizers"] = [name for name, stays in wanted.items() if stays]
    return pod | {"metadata": meta}


def _prefixed(values: Mapping[str, str | None]) -> dict[str, str | None]:
    return {FMA + name: value for name, value in values.items()}


def _routing(launcher: Json) -> tuple[dict[str, str | None], dict[str, str | None]]:
    """The labels and annotations that the InferenceServerConfig lends a launcher that serves it."""
    given = json.loads(annotation(launcher, "isc-routing-metadata") or "{}")
    return given.get("labels", {}), given.get("annotations", {})


def _requester_of(launcher: Json) -> str:
    return annotation(launcher, "requester").partition(" ")[0]


def _model_of(requester: Json) -> str:
    return annotation(requester, "inference-server-config")


def _is_deleted(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]
