"""Sends one write for a Pod, and reports what the API server answered."""

from contextlib import suppress

import msgspec
import structlog

from cache.clock import Clock
from cache.errors import ApiError
from cache.protocol import read_reply
from cache.resources import NODES, PODS
from controller.engine.writes import Failure, FailureKind, Outcome, TryPod, Write
from controller.model import names
from controller.model.fields import Json
from controller.model.nodes import decode_node
from controller.model.pods import Launcher
from controller.planning.actions import Create, Delete, MarkStuck, Patch, Verify
from controller.runtime.failures import failure_from
from controller.runtime.leader.client import LeaderClient
from controller.runtime.telemetry.metrics import Metrics
from controller.runtime.writers.replies import outcome_showing
from controller.state.options import Options

# Unlike a plain merge patch, it changes one owner reference and leaves the others.
_STRATEGIC = {"Content-Type": "application/strategic-merge-patch+json"}

log = structlog.get_logger()


class PodWriter:
    def __init__(
        self, client: LeaderClient, options: Options, metrics: Metrics, clock: Clock
    ) -> None:
        self._client, self._options, self._metrics, self._clock = client, options, metrics, clock

    async def send(
        self, write: Write, action: Create | Delete | MarkStuck | Patch | Verify | TryPod
    ) -> Outcome:
        name, started = write.name, self._clock.monotonic()
        if isinstance(action, Delete | MarkStuck | Patch):
            name = action.launcher.name
        try:
            match action:
                case Create() | TryPod():
                    return await self._create(write, started)
                case Delete():
                    return await self._delete(write, action)
                case MarkStuck():
                    labels = {names.STUCK: "true" if action.explanation else None}
                    return await self._patch(write, action.launcher, {"labels": labels})
                case Patch():
                    return await self._patch(write, action.launcher, action.metadata)
                case Verify():
                    return await self._read(write, action.name)
        except ApiError as error:
            failure = failure_from(error, name)
        outcome = Outcome(write, failure, self._clock.monotonic() - started)
        if isinstance(action, TryPod) and action.sample_pod and failure.quota:
            with suppress(ApiError):
                sample = await self._read(write, action.sample_pod)
                return msgspec.structs.replace(outcome, admitted=sample.admitted)
        # Admission comes before storage, so a quota refuses a repeat that was in fact stored.
        may_exist = write.repeated and failure.kind is FailureKind.DENIED
        if (failure.outdated or may_exist) and not isinstance(action, Verify | TryPod):
            try:
                return msgspec.structs.replace(await self._read(write, name), failure=failure)
            except ApiError as error:
                unsure = Failure(FailureKind.TRANSIENT, error.message, isinstance(action, Create))
                return Outcome(write, unsure)
        return outcome

    async def _create(self, write: Write, started: float) -> Outcome:
        key, is_real = write.key, isinstance(write.request, Create)
        reply = await self._client.send(
            "POST",
            PODS.path(key.namespace),
            write.body,
            query=None if is_real else {"dryRun": "All"},
            needed_for=f"creating Pods in {key.namespace}",
            outlasts_stop=is_real,
            may_be_slow=write.may_be_slow,
        )
        if is_real:
            self._metrics.created.inc()
            log.info("created a launcher", pod=write.name, key=str(key))
        return outcome_showing(write, reply, self._clock.monotonic() - started)

    async def _delete(self, write: Write, action: Delete) -> Outcome:
        launcher, key = action.launcher, write.key
        must_check = action.reads_node_first
        if must_check and (problem := await self._node_problem(write)):
            return Outcome(write, Failure(FailureKind.TRANSIENT, problem))
        # If the binder has touched the Pod since we saw it idle, the server refuses this.
        preconditions = {"uid": launcher.uid, "resourceVersion": str(launcher.version)}
        options: Json = {
            "apiVersion": "v1",
            "kind": "DeleteOptions",
            "preconditions": preconditions,
        }
        if action.is_urgent:
            options["gracePeriodSeconds"] = 1
        await self._client.send(
            "DELETE",
            PODS.path(key.namespace, launcher.name),
            options,
            needed_for=f"deleting Pods in {key.namespace}",
            outlasts_stop=True,
        )
        self._metrics.deleted.labels(action.why.name.lower()).inc()
        self._metrics.sleepers_deleted.labels(action.why.name.lower()).inc(len(write.sleepers))
        lost = {"sleepers": ",".join(write.sleepers)} if write.sleepers else {}
        log.info(
            "deleted a launcher", pod=launcher.name, key=str(key), why=action.why.value, **lost
        )
        return Outcome(write)

    async def _patch(self, write: Write, launcher: Launcher, metadata: Json) -> Outcome:
        reply = await self._client.send(
            "PATCH",
            PODS.path(launcher.namespace, launcher.name),
            # With the version, the server refuses the patch if the binder got there first.
            {"metadata": {"resourceVersion": str(launcher.version), **metadata}},
            headers=_STRATEGIC,
            needed_for=f"labelling Pods in {launcher.namespace}",
        )
        return outcome_showing(write, reply)

    async def _read(self, write: Write, name: str) -> Outcome:
        key = write.key
        reply = await self._get(PODS.path(key.namespace, name), f"reading Pods in {key.namespace}")
        return outcome_showing(write, reply) if reply else Outcome(write, seen=True)

    async def _node_problem(self, write: Write) -> str:
        """Returns nothing if the Node is as the write has it."""
        options, name = self._options, write.key.node
        try:
            reply = await self._get(NODES.path(name=name), "reading Nodes")
            node = reply and read_reply(
                lambda encoded: decode_node(encoded, options.accelerators, options.drain_labels),
                reply,
            )
        except ApiError as error:
            return error.message
        return "" if node == write.node else f"the Node watch has yet to report a change of {name}"

    async def _get(self, path: str, needed_for: str) -> bytes | None:
        try:
            return await self._client.send("GET", path, needed_for=needed_for)
        except ApiError as error:
            if error.status != 404:
                raise
        return None
