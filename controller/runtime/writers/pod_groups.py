"""Sends one write for a KAI PodGroup, and reports what the API server answered."""

from cache.errors import ApiError
from cache.protocol import read_reply
from controller.engine.writes import Outcome, Write
from controller.model.fields import Json
from controller.model.pod_groups import decode_group
from controller.planning.actions import DeleteGroup, PutGroup
from controller.runtime.failures import failure_from
from controller.runtime.kinds import POD_GROUPS
from controller.runtime.leader.client import LeaderClient


class PodGroupWriter:
    def __init__(self, client: LeaderClient) -> None:
        self._client = client

    async def send(self, write: Write, action: PutGroup | DeleteGroup) -> Outcome:
        namespace = write.key.namespace
        existing = action.existing if isinstance(action, PutGroup) else action.group
        name = existing.name if existing else write.name
        try:
            if isinstance(action, DeleteGroup):
                uid = {"uid": action.group.uid}
                options = {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": uid}
                await self._client.send("DELETE", POD_GROUPS.path(namespace, name), options)
                return Outcome(write)
            if write.body:
                reply = await self._create(namespace, name, write.body)
            else:
                reply = await self._patch(
                    namespace, name, {"spec": {"minMember": action.min_member}}
                )
            group = read_reply(decode_group, reply)
            if group is None or group.min_member != action.min_member:
                raise ApiError(422, "admission alters the labels or the minMember of our PodGroups")
        except ApiError as error:
            return Outcome(write, failure_from(error, name))
        return Outcome(write, group=group)

    async def _create(self, namespace: str, name: str, body: Json) -> bytes:
        try:
            path = POD_GROUPS.path(namespace)
            return await self._client.send("POST", path, body, outlasts_stop=True)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise
        # Either a reply was lost, or the group has lost the label that we watch by.
        return await self._patch(namespace, name, body)

    async def _patch(self, namespace: str, name: str, body: Json) -> bytes:
        path = POD_GROUPS.path(namespace, name)
        return await self._client.send("PATCH", path, body, outlasts_stop=True)
