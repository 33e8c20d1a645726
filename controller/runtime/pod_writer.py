"""Carries out a plan's actions on Pods, and notes each outcome before the watch reports it."""

from collections.abc import Callable

import structlog

from cache.clock import Clock
from cache.errors import ApiError
from cache.protocol import read_reply
from cache.resources import NODES, PODS
from controller.launcher.template import hostname_warning, is_built_from, launcher_pod
from controller.model import names
from controller.model.names import Key
from controller.model.pods import Launcher, decode_pod
from controller.planning.fleet import Fleet
from controller.planning.memory import Memory
from controller.planning.node_types import Ref
from controller.planning.outcome import Delete, MarkStuck, Why
from controller.planning.revisions import ALTERED, Trial, Verdict, is_over_quota
from controller.planning.snapshot import Snapshot
from controller.planning.unobserved import Write
from controller.runtime.events import Note, Recorder
from controller.runtime.gate import Gate
from controller.runtime.metrics import Metrics
from controller.runtime.pod_names import new_name
from controller.runtime.refusals import is_refusal, refusal_text

# A quota covers a namespace, so for this long one refusal answers for a config's other nodes.
_QUOTA_ANSWER_SECONDS = 1.0
# A create that is not found may still be on its way. By the fourth look it has timed out.
_LOOKS_FOR_A_LOST_CREATE = 4

log = structlog.get_logger()


class PodWriter:
    def __init__(
        self,
        fleet: Fleet,
        memory: Memory,
        gate: Gate,
        recorder: Recorder,
        metrics: Metrics,
        clock: Clock,
        on_verdict: Callable[[Ref, Trial], None],
    ) -> None:
        self._fleet, self._memory, self._gate = fleet, memory, gate
        self._recorder, self._metrics, self._clock = recorder, metrics, clock
        self._on_verdict = on_verdict
        self._quota_answers: dict[Ref, tuple[str, str, float]] = {}

    async def create(self, snapshot: Snapshot) -> None:
        key, node, revision = snapshot.key, snapshot.node, snapshot.revision
        assert node and revision and revision.template
        template, config = revision.template, (key.namespace, key.config)
        repeated = self._memory.uncertain_name(key)
        if not repeated and (message := self._recent_quota_answer(snapshot, template.hash)):
            self._memory.refused(key, template.hash, message, self._clock.now())
            return

        name = repeated or new_name(template)
        hostname = node.labels.get(names.HOSTNAME)
        if warning := hostname_warning(node.name, hostname):
            note = Note(self._fleet.configs[config], "HostnameMismatch", warning)
            self._recorder.record(note, once_per=(config, warning))
        self._memory.pods.note(key, name, Write(None, self._clock.now()))
        try:
            reply = await self._gate.send(
                "POST",
                PODS.path(key.namespace),
                launcher_pod(template, node.name, hostname, name),
                needed_for=f"creating Pods in {key.namespace}",
                outlasts_stop=True,
            )
        except ApiError as error:
            # Admission comes before storage, so a quota refuses a repeat that was in fact stored.
            may_exist = error.reason == "AlreadyExists" or (repeated and is_refusal(error))
            if may_exist and await self.verify(key, name):
                self._memory.created(key, name)
                return
            if not error.uncertain and not repeated:
                self._memory.pods.forget(key, name)
            if not is_refusal(error):
                raise
            message, now = refusal_text(error, name), self._clock.now()
            self._memory.refused(key, template.hash, message, now)
            if is_over_quota(message):
                self._quota_answers[config] = (template.hash, message, now)
            return

        self._quota_answers.pop(config, None)
        self._metrics.created.inc()
        log.info("created a launcher", pod=name, key=str(key))
        launcher = read_reply(decode_pod, reply)
        if is_built_from(launcher, template, key):
            self._memory.pods.note(key, name, Write(launcher, self._clock.now()))
            self._memory.created(key, name)
        else:
            # We would never count this Pod, and so would create its like without end.
            self._memory.pods.forget(key, name)
            if self._fleet.revisions.get(config) is revision:
                self._on_verdict(config, Trial(Verdict.REJECTED, ALTERED))

    async def delete(self, action: Delete) -> None:
        launcher, key = action.launcher, action.launcher.key
        if action.why is Why.NODE_GONE:
            await self._confirm_node_is_gone(launcher.node)
        # If the binder has touched the Pod since we saw it idle, the server refuses this.
        preconditions = {"uid": launcher.uid, "resourceVersion": str(launcher.version)}
        try:
            await self._gate.send(
                "DELETE",
                PODS.path(key.namespace, launcher.name),
                {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": preconditions},
                needed_for=f"deleting Pods in {key.namespace}",
                outlasts_stop=True,
            )
        except ApiError as error:
            if error.status in (404, 409):
                current = await self.verify(key, launcher.name, launcher)
                if current == launcher:
                    raise
                if current is None or current.terminating:
                    # It may have been our own delete, repeated after a dead connection.
                    self._note_failure(action)
                return
            if error.uncertain:
                self._note_deleted(action, doubted=True)
            raise
        self._note_deleted(action, doubted=False)
        self._metrics.deleted.labels(action.why.name.lower()).inc()
        log.info("deleted a launcher", pod=launcher.name, key=str(key), why=action.why.value)

    async def mark_stuck(self, action: MarkStuck) -> None:
        launcher = action.launcher
        labels = {names.STUCK: "true" if action.explanation else None}
        try:
            reply = await self._gate.send(
                "PATCH",
                PODS.path(launcher.namespace, launcher.name),
                {"metadata": {"resourceVersion": str(launcher.version), "labels": labels}},
                needed_for=f"labelling Pods in {launcher.namespace}",
            )
        except ApiError as error:
            outdated = error.status in (404, 409)
            if not outdated or await self.verify(launcher.key, launcher.name, launcher) == launcher:
                raise
            return
        patched = read_reply(decode_pod, reply)
        if not isinstance(patched, Launcher) or patched.labelled_stuck == launcher.labelled_stuck:
            raise ApiError(422, f"admission undoes changes to the label {names.STUCK}")
        self._memory.pods.note(launcher.key, launcher.name, Write(patched, self._clock.now()))
        if action.explanation:
            self._recorder.record(Note(launcher, "LauncherStuck", action.explanation))

    async def verify(
        self, key: Key, name: str, last_known: Launcher | None = None
    ) -> Launcher | None:
        """Asks the API server about one Pod, and lays the answer over the cache."""
        earlier = self._memory.pods.of(key).get(name)
        last_known = last_known or (earlier.record if earlier else None)
        asked = earlier.times_asked + 1 if earlier else 0
        try:
            reply = await self._gate.send(
                "GET", PODS.path(key.namespace, name), needed_for=f"reading Pods in {key.namespace}"
            )
        except ApiError as error:
            if error.status != 404:
                raise
            reply = None
        pod, now = read_reply(decode_pod, reply) if reply else None, self._clock.now()
        if isinstance(pod, Launcher) and pod.key == key:
            self._memory.pods.note(key, name, Write(pod, now, times_asked=asked))
            return pod
        if last_known:
            self._memory.pods.note(key, name, Write(last_known, now, gone=True))
        elif reply is None and asked < _LOOKS_FOR_A_LOST_CREATE:
            self._memory.pods.note(key, name, Write(None, now, times_asked=asked))
        else:
            self._memory.pods.forget(key, name)
        return None

    def _note_deleted(self, action: Delete, *, doubted: bool) -> None:
        launcher = action.launcher
        write = Write(launcher, self._clock.now(), gone=True, doubted=doubted)
        self._memory.pods.note(launcher.key, launcher.name, write)
        self._note_failure(action)

    def _note_failure(self, action: Delete) -> None:
        launcher = action.launcher
        if action.why in (Why.FINISHED, Why.STUCK):
            self._memory.failed(launcher, self._clock.now())
            reason = "LauncherFinished" if launcher.finished else "LauncherReplaced"
            cause = launcher.finished or launcher.unschedulable or launcher.waiting or "not Ready"
            message = f"deleted launcher {launcher.name} on {launcher.node}: {cause}"
            self._recorder.record(Note(launcher, reason, message), once_per=launcher.uid)

    def _recent_quota_answer(self, snapshot: Snapshot, template_hash: str) -> str:
        """Nothing for a key that must know first-hand: a requester waits, or a rollout does."""
        answer = self._quota_answers.get((snapshot.key.namespace, snapshot.key.config))
        if answer is None or snapshot.demand.waiting:
            return ""
        refused_hash, message, at = answer
        is_recent = refused_hash == template_hash and self._clock.now() - at < _QUOTA_ANSWER_SECONDS
        in_rollout = any(each.template_hash != template_hash for each in snapshot.launchers)
        return message if is_recent and not in_rollout else ""

    async def _confirm_node_is_gone(self, node: str) -> None:
        """The Pod watch can be ahead of the Node watch."""
        try:
            await self._gate.send("GET", NODES.path(name=node), needed_for="reading Nodes")
        except ApiError as error:
            if error.status == 404:
                return
            raise
        raise ApiError(409, f"node {node} exists, and the Node watch has yet to report it")
