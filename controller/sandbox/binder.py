"""Stands in for FMA's binder, and for the requesters that it tells to become Ready."""

import asyncio
import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from random import Random
from typing import Literal, NamedTuple

import anyio
import msgspec

from cache.errors import ApiError
from cache.informer import Informer, Scope
from cache.store import Store
from controller.sandbox.admin import Admin, Json, resource_of
from controller.sandbox.hardware import Hardware
from controller.sandbox.instances import (
    Instance,
    choose,
    instance_id,
    instance_notes,
    pool_port,
)
from controller.sandbox.kubelet import gpus_of, ready_status
from controller.sandbox.launchers import RETRY_SECONDS, Launchers, Start
from controller.sandbox.objects import FMA, annotation, is_live, is_ready, label, name_of, uid_of

HOLDS_A_MODEL = hashlib.sha256(b'[["model","sleeping"]]').hexdigest()

_PROVIDER, _REQUESTER = FMA + "provider", FMA + "requester"
_BIND_NOTES = ("requester", "instance-id", "server-port", "vllm-config", "isc-routing-metadata")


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


class Binder(Launchers):
    def __init__(
        self,
        admin: Admin,
        build_launcher: Callable[[Json, str], Json],
        *,
        creates: bool = True,
        signature_lag: float = 0.1,
        serves_http: bool = False,
        random: Random | None = None,
        on_start: Callable[[Start], object] = lambda _: None,
        clears_managed_fields: bool = False,
        hardware: Hardware | None = None,
        port_pool: bool = False,
    ) -> None:
        """`build_launcher` gives the Pod for a stored LauncherConfig and a node's name.

        With `port_pool` it takes ports from the config's `inferencePorts`, as v0.8.0 is said to.
        FMA does not clear managed fields. A Pod without them costs the API server less to write.
        """
        super().__init__(
            admin,
            signature_lag=signature_lag,
            serves_http=serves_http,
            on_start=on_start,
            hardware=hardware,
        )
        self.build_launcher, self.port_pool, self._creates = build_launcher, port_pool, creates
        self.id_salt = ""
        """If set, its instance IDs differ from those of FMA v0.6."""
        self._random = random or Random()
        self._managed_fields: list[Json] = [{}] if clears_managed_fields else []
        self._node_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # All by the requester's UID.
        self._arrivals: dict[str, _Arrival] = {}
        self._paths: dict[str, Literal["warm", "cold"]] = {}
        self._awaited_hashes: dict[str, str] = {}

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
            stale = (x for x in own if x.id != instance_id(model, x.gpus, self.id_salt))
            self.drop(launcher, {each.id for each in stale})

    def notice(self, old: Json | None, new: Json | None) -> None:
        super().notice(old, new)
        pod = new or old or {}
        if label(pod, "launcher-config-name"):
            self.loaded(pod)
        elif annotation(pod, "inference-server-config") and pod["spec"].get("nodeName"):
            if new and not (old and old["spec"].get("nodeName")):
                ready = frozenset(uid for uid in self.instances if is_ready(self.pods[uid]))
                self._arrivals[uid_of(pod)] = _Arrival(time.monotonic(), ready)
            self._queue(self._sync, uid_of(pod))

    def loaded(self, launcher: Json) -> None:
        if requester := _requester_of(launcher):
            self._queue(self._sync, requester)
        for waiting, awaited in self._awaited_hashes.items():
            if awaited == annotation(launcher, "launcher-config-hash"):
                self._queue(self._sync, waiting)

    async def _sync(self, uid: str) -> None:
        try:
            await self._reconcile(uid)
        except ApiError as error:
            conflict = error.status == 409
            self.conflicts += conflict
            self._queue(self._sync, uid, 0.01 if conflict else RETRY_SECONDS)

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
                await self._refuse(requester, error.message)
            raise
        pool = config["spec"].get("inferencePorts", []) if self.port_pool else []
        own_port = model["spec"]["modelServerConfig"].get("port", 0)
        if not pool and not own_port:
            await self._refuse(requester, "the InferenceServerConfig has no port")
            self._queue(self._sync, uid_of(requester), RETRY_SECONDS)
            return None
        try:
            own = self.build_launcher(config, node)
        except ValueError:  # No launcher can be built from the config, until that is mended.
            self._queue(self._sync, uid_of(requester), RETRY_SECONDS)
            return None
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
        gpus = gpus_of(requester)
        # No instance has port 0, so under a pool none is a victim for its port.
        wanted = Instance(instance_id(model, gpus, self.id_salt), 0 if pool else own_port)
        choice = choose(ready, wanted, config["spec"]["maxInstances"])
        kept = [x for x in ready[choice.launcher] if x not in choice.victims] if choice else []
        notes = instance_notes(model, gpus, pool_port(pool, kept, wanted), self.id_salt)
        notes["requester"] = f"{uid_of(requester)} {name_of(requester)}"
        binding = _prefixed({"dual": name_of(requester)}), _prefixed(notes), {_PROVIDER: True}
        if choice:
            self.drop(choice.launcher, {victim.id for victim in choice.victims})
            return await self._update(self.pods[choice.launcher], *binding)
        if idle or not self._creates:
            if uid_of(requester) not in self._awaited_hashes:
                self._queue(self._look_again, uid_of(requester), RETRY_SECONDS)
            self._awaited_hashes[uid_of(requester)] = current
            return None
        self._paths[uid_of(requester)] = "cold"
        created = await admin.create(_edited(own, *binding))
        return self.pods.setdefault(uid_of(created), created)

    async def _refuse(self, requester: Json, error: str) -> None:
        await self._update(
            requester, {}, _prefixed({"status": json.dumps({"Errors": [error]})}), {}
        )

    async def _serve(self, requester: Json, launcher: Json) -> None:
        uid, wanted = uid_of(requester), annotation(launcher, "instance-id")
        labels = _prefixed({"dual": name_of(launcher), "instance": wanted})
        notes = _prefixed({"accelerators": ",".join(gpus_of(requester)), "status": "{}"})
        requester = await self._update(requester, labels, notes, {_REQUESTER: True})
        if not self._is_up(launcher) or not wanted:
            return
        if self.instance(uid_of(launcher), wanted) is None:
            self._paths.setdefault(uid, "warm")
            port, gpus = int(annotation(launcher, "server-port")), tuple(gpus_of(requester))
            options = json.loads(annotation(launcher, "vllm-config") or "{}").get("options", "")
            new = Instance(wanted, port, model=_model_of(requester), gpus=gpus, options=options)
            self.load(uid_of(launcher), new)
        instance = self.instance(uid_of(launcher), wanted)
        if instance is None or instance.state == "loading":
            return
        if instance.state == "stopped":
            await self._delete(requester)
            # Until the watch shows that deletion, another turn would load the model again.
            self.remember(await self.admin.get("Pod", name_of(requester)))
            self.drop(uid_of(launcher), {wanted})
            return
        if instance.state == "asleep" and not self.wake(uid_of(launcher), instance):
            self._queue(self._sync, uid, RETRY_SECONDS)
            return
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
            self.note_start(start)

    async def _part(self, uid: str, launcher: Json | None) -> None:
        self._arrivals.pop(uid, None)
        self._paths.pop(uid, None)
        if launcher and _is_deleted(launcher):
            await self._update(launcher, {}, {}, {_PROVIDER: False})
        elif launcher:
            instance = self.instance(uid_of(launcher), annotation(launcher, "instance-id"))
            if instance and instance.state in ("loading", "stopped"):
                return  # Its port is shut, so the binder keeps retrying `/sleep`.
            if instance:
                self.sleep(uid_of(launcher), instance.id)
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
                if instance_id(model, config.get("gpu_uuids", ()), self.id_salt) != bound:
                    self.drop(uid_of(launcher), {bound})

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
