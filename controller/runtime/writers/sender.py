"""Sends any write of the engine, and reports what the API server answered."""

import msgspec

from cache.clock import Clock
from cache.errors import ApiError
from cache.protocol import Page, identify, read_reply
from cache.resources import PODS, Resource
from controller.engine.writes import (
    CreatePreloader,
    DeletePreloader,
    ListPods,
    Outcome,
    PatchSelector,
    PatchStatus,
    PutBudget,
    ReadColumns,
    ReadMemory,
    Write,
)
from controller.model.fields import Json
from controller.model.occupants import decode_occupant
from controller.model.pod_metrics import decode_pod_memory
from controller.model.wire import split_custom, version_number
from controller.planning.actions import DeleteGroup, PutGroup
from controller.runtime.failures import failure_from
from controller.runtime.kinds import BUDGETS, CONFIGS, DEVICE_CLASSES, POLICIES, RESOURCE_CLAIMS
from controller.runtime.leader.client import LeaderClient
from controller.runtime.telemetry.metrics import Metrics
from controller.runtime.writers.pod_groups import PodGroupWriter
from controller.runtime.writers.pods import PodWriter
from controller.state.options import Options

_AS_TABLE = {"Accept": "application/json;as=Table;v=v1;g=meta.k8s.io"}
_POD_METRICS = Resource("metrics.k8s.io/v1beta1", "pods")
_RESOURCES = {"config": CONFIGS, "policy": POLICIES}


class _Table(msgspec.Struct, rename="camel"):
    column_definitions: list[Json] | None = None


_PAGE = msgspec.json.Decoder(Page, strict=False)
_TABLE = msgspec.json.Decoder(_Table)


class Sender:
    def __init__(
        self, client: LeaderClient, options: Options, metrics: Metrics, clock: Clock
    ) -> None:
        self._client = client
        self._pods, self._groups = (
            PodWriter(client, options, metrics, clock),
            PodGroupWriter(client),
        )

    async def send(self, write: Write) -> Outcome:
        try:
            match request := write.request:
                case PutGroup() | DeleteGroup():
                    return await self._groups.send(write, request)
                case PatchStatus():
                    return await self._patch_status(write, request)
                case ReadColumns():
                    return await self._read_columns(write, request)
                case PutBudget():
                    return await self._put_budget(write, request)
                case CreatePreloader():
                    return await self._create_preloader(write, request)
                case DeletePreloader(uid):
                    path = PODS.path(write.scope.namespace, write.name)
                    await self._client.send("DELETE", path, {"preconditions": {"uid": uid}})
                    return Outcome(write)
                case ListPods():
                    return await self._list_pods(write)
                case ReadMemory():
                    return await self._read_memory(write, request)
                case PatchSelector():
                    path = DEVICE_CLASSES.path(name=write.name)
                    identify(await self._client.send("PATCH", path, write.body))
                    return Outcome(write)
                case _:
                    return await self._pods.send(write, request)
        except ApiError as error:
            return Outcome(write, failure_from(error))

    async def _create_preloader(self, write: Write, request: CreatePreloader) -> Outcome:
        namespace = write.scope.namespace
        try:
            reply = await self._client.send(
                "POST", PODS.path(namespace), write.body, outlasts_stop=True
            )
            if request.claim:
                uid = read_reply(split_custom, reply)[0].uid
                owner = {"apiVersion": "v1", "kind": "Pod", "name": write.name, "uid": uid}
                claim = request.claim | {
                    "metadata": request.claim["metadata"] | {"ownerReferences": [owner]}
                }
                await self._client.send(
                    "POST", RESOURCE_CLAIMS.path(namespace), claim, outlasts_stop=True
                )
        except ApiError as error:
            return Outcome(write, failure_from(error, write.name))
        return Outcome(write)

    async def _put_budget(self, write: Write, request: PutBudget) -> Outcome:
        method = "DELETE" if write.body is None else "PATCH" if request.existing else "POST"
        path = BUDGETS.path(write.scope.namespace, "" if method == "POST" else write.name)
        try:
            await self._client.send(method, path, write.body)
        except ApiError as error:
            if error.reason not in ("AlreadyExists", "NotFound"):  # The watch will show either.
                raise
        return Outcome(write)

    async def _list_pods(self, write: Write) -> Outcome:
        """The server's cache answers, as it has an index by node where etcd would read all Pods."""
        selector = f"spec.nodeName={write.name},status.phase!=Failed,status.phase!=Succeeded"
        query = {"fieldSelector": selector, "resourceVersion": "0"}
        page = read_reply(_PAGE.decode, await self._client.send("GET", PODS.path(), query=query))
        occupants = tuple(read_reply(decode_occupant, each) for each in page.items or ())
        return Outcome(write, occupants=occupants)

    async def _read_memory(self, write: Write, request: ReadMemory) -> Outcome:
        path = _POD_METRICS.path(request.launcher.namespace, request.launcher.name)
        memory, at = read_reply(decode_pod_memory, await self._client.send("GET", path))
        return Outcome(write, memory=memory, sampled_at=at)

    async def _patch_status(self, write: Write, request: PatchStatus) -> Outcome:
        resource, namespace = _RESOURCES[request.kind], write.scope.namespace
        reply = await self._client.send(
            "PATCH",
            resource.path(namespace, write.name, "status"),
            write.body,
            needed_for=f"writing the status of {resource} in {namespace}",
        )
        meta, _, status = read_reply(split_custom, reply)
        return Outcome(write, status=status, version=version_number(meta.resource_version))

    async def _read_columns(self, write: Write, request: ReadColumns) -> Outcome:
        path = _RESOURCES[request.kind].path(write.scope.namespace)
        query = {"limit": "1", "includeObject": "None"}
        reply = await self._client.send("GET", path, query=query, headers=_AS_TABLE)
        columns = read_reply(_TABLE.decode, reply).column_definitions or ()
        return Outcome(write, columns=tuple(str(each.get("name")) for each in columns))
