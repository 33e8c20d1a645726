"""Carries out a plan's actions on KAI PodGroups."""

from cache.clock import Clock
from cache.errors import ApiError
from cache.protocol import read_reply
from controller.launcher.kai import pod_group
from controller.model.fields import Json
from controller.model.groups import Group, decode_group, group_name
from controller.model.names import Key
from controller.planning.memory import Memory
from controller.planning.outcome import PutGroup
from controller.planning.snapshot import Snapshot
from controller.planning.unobserved import Write
from controller.runtime.gate import Gate
from controller.runtime.kinds import POD_GROUPS
from controller.runtime.refusals import is_refusal, refusal_text


class GroupWriter:
    def __init__(self, memory: Memory, gate: Gate, clock: Clock) -> None:
        self._memory, self._gate, self._clock = memory, gate, clock

    async def put(self, snapshot: Snapshot, action: PutGroup) -> None:
        key, existing = snapshot.key, action.existing
        template = snapshot.revision.template if snapshot.revision else None
        try:
            if existing:
                resize = {"spec": {"minMember": action.min_member}}
                self._note(action, key, await self._patch(key, existing.name, resize))
            else:
                assert template and template.gang
                body = pod_group(template.gang, key, action.min_member)
                self._note(action, key, await self._create(key, body))
        except ApiError as error:
            if existing and error.status == 404:
                self._note_gone(existing)
                return
            if template and template.gang and is_refusal(error):
                message = refusal_text(error, group_name(key, template.gang.fingerprint))
                self._memory.refused(key, template.hash, message, self._clock.now())
            raise

    async def delete(self, group: Group) -> None:
        try:
            await self._gate.send(
                "DELETE",
                POD_GROUPS.path(group.key.namespace, group.name),
                {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": {"uid": group.uid}},
            )
        except ApiError as error:
            if error.status not in (404, 409):
                raise
        self._note_gone(group)

    async def _create(self, key: Key, body: Json) -> bytes:
        try:
            return await self._gate.send(
                "POST", POD_GROUPS.path(key.namespace), body, outlasts_stop=True
            )
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise
        # Either a reply was lost, or the group has lost the label that we watch by.
        return await self._patch(key, body["metadata"]["name"], body)

    async def _patch(self, key: Key, name: str, body: Json) -> bytes:
        return await self._gate.send(
            "PATCH", POD_GROUPS.path(key.namespace, name), body, outlasts_stop=True
        )

    def _note(self, action: PutGroup, key: Key, reply: bytes) -> None:
        group = read_reply(decode_group, reply)
        if group is None or group.min_member != action.min_member:
            raise ApiError(422, "admission alters the labels or the minMember of our PodGroups")
        self._memory.groups.note(key, group.name, Write(group, self._clock.now()))

    def _note_gone(self, group: Group) -> None:
        self._memory.groups.note(group.key, group.name, Write(group, self._clock.now(), gone=True))
