"""Answers the engine's writes as an API server would."""

from collections.abc import Callable
from functools import partial

import msgspec

from controller.engine.writes import (
    CreatePreloader,
    DeletePreloader,
    Failure,
    FailureKind,
    ListPods,
    Outcome,
    PatchSelector,
    PatchStatus,
    PutBudget,
    ReadColumns,
    ReadMemory,
    TryPod,
    Write,
)
from controller.launcher.template import tolerations_of
from controller.model import names
from controller.model.devices import DeviceClass
from controller.model.disruption_budgets import decode_budget
from controller.model.fields import Json
from controller.model.instances import decode_saved
from controller.model.pod_groups import PodGroup
from controller.model.pods import LOADING_FORMAT, Launcher, decode_as_launcher
from controller.model.preload_jobs import Job
from controller.model.preloaders import Preloader
from controller.planning.actions import (
    Create,
    Delete,
    DeleteGroup,
    MarkStuck,
    Patch,
    PutGroup,
    Verify,
)
from controller.simulation.store import Store, encode_pod
from controller.state.revisions import DryRun, DryRunResult

_FORBIDDEN = Failure(FailureKind.DENIED, "forbidden", lacks_permission=True)
_CONFLICT = Failure(FailureKind.TRANSIENT, "the object has changed or is gone", outdated=True)


class Api:
    def __init__(self, store: Store, patch_lag: float = 0.0) -> None:
        self.admit: Callable[[Write], Failure | None] = lambda write: None
        """The admission webhook, which may refuse the create or the dry run of a Pod."""
        self.mutate: Callable[[Launcher], Launcher] = lambda launcher: launcher
        """Changes a new launcher before it is stored."""
        self.may_list = True
        """Whether the engine may list a node's Pods."""
        self.measure: Callable[[Launcher], int] | None = None
        """The metrics API, if there is one."""
        self._store, self._clock, self._patch_lag = store, store.clock, patch_lag

    def send(self, write: Write) -> None:
        leader_loop = self._clock.engine.leader_loop

        def answer() -> None:
            outcome = self.outcome_of(write)
            if self._clock.engine.leader_loop is leader_loop:
                self._clock.engine.record(outcome, self._clock.now)

        if self._patch_lag and isinstance(write.request, Patch | PatchSelector):
            self._clock.after(self._patch_lag, answer)
        else:
            answer()

    def outcome_of(self, write: Write) -> Outcome:
        """Carries out a write."""
        store, request, body = self._store, write.request, write.body or {}
        namespace, showing = write.scope.namespace, partial(Outcome, write, seen=True)
        if isinstance(request, Create | TryPod | CreatePreloader) and (no := self.admit(write)):
            return Outcome(write, no)
        if isinstance(request, Delete | Patch | MarkStuck):
            stored = store.launchers.get(request.launcher.name)
            if stored is None or stored.version != request.launcher.version:
                return showing(_CONFLICT, pod=stored)
        match request:
            case Create() | TryPod():
                return self._create(write, body)
            case Delete(launcher):
                store.remove(launcher)
            case Patch(launcher, metadata):
                return showing(pod=store.update(launcher, **_patched(launcher, metadata)))
            case MarkStuck(launcher, explanation):
                return showing(pod=store.update(launcher, labelled_stuck=bool(explanation)))
            case Verify(name):
                return showing(pod=store.launchers.get(name))
            case PutGroup(existing, members):
                name = existing.name if existing else write.name
                group = PodGroup(write.key, name, "", self._clock.number(), members)
                return Outcome(write, group=store.put(group))
            case DeleteGroup(group):
                store.remove(group)
            case CreatePreloader():
                text = body["metadata"]["annotations"][names.PRELOAD_JOB]
                job = msgspec.json.decode(text, type=Job)
                store.put(Preloader(namespace, job.name, job, self._clock.now, job.name))
            case DeletePreloader():
                self._delete_preloader(store.get(Preloader, namespace, write.name))
            case PatchSelector():
                self._select(store.get(DeviceClass, "", write.name), body)
            case ListPods() if self.may_list:
                return Outcome(write, occupants=store.pods_on(write.name))
            case ReadMemory(launcher) if self.measure and launcher.name in store.launchers:
                return Outcome(write, memory=self.measure(launcher), sampled_at=self._clock.now)
            case ReadMemory() if self.measure:
                return Outcome(write, _CONFLICT)
            case ListPods() | ReadMemory():
                return Outcome(write, _FORBIDDEN)
            case PutBudget(existing) if existing and not body:
                store.remove(existing)
            case PutBudget():
                given = {"namespace": namespace, "resourceVersion": str(self._clock.number())}
                stamped = body | {"metadata": body["metadata"] | given}
                if budget := decode_budget(msgspec.json.encode(stamped)):
                    store.put(budget)
            case ReadColumns():
                return Outcome(write, columns=("Wanted",))
            case PatchStatus():
                return Outcome(write, status=body["status"], version=self._clock.number())
        return Outcome(write)

    def _create(self, write: Write, body: Json) -> Outcome:
        store, namespace = self._store, write.key.namespace
        if isinstance(write.request, Create):
            pod = store.put(self.mutate(store.new_launcher(body, namespace, write.template)))
        else:
            pod = decode_as_launcher(encode_pod(body, namespace), write.key)
        admitted = DryRun(DryRunResult.ACCEPTED, "", tolerations_of(body), (), pod.requests)
        return Outcome(write, seen=True, pod=pod, admitted=admitted)

    def _delete_preloader(self, pod: Preloader | None) -> None:
        if pod and pod.running:
            self._store.update(pod, terminating=True)
        elif pod:
            self._store.remove(pod)

    def _select(self, old: DeviceClass | None, body: Json) -> None:
        if old:
            expression = body["spec"]["selectors"][0]["cel"]["expression"]
            writer, version = body["metadata"]["annotations"][names.WRITER], self._clock.number()
            self._store.update(old, version=version, expressions=(expression,), writer=writer)


def _patched(launcher: Launcher, metadata: Json) -> Json:
    """Returns the fields of a launcher's record that a patch of its metadata sets."""
    labels = dict.fromkeys(launcher.steering_labels, "true") | metadata.get("labels", {})
    fields: Json = {"steering_labels": tuple(sorted(filter(labels.get, labels)))}
    for name, text in metadata.get("annotations", {}).items():
        match name:
            case names.INVENTORY:
                fields["inventory"] = decode_saved(text) if text else None
            case names.TEMPLATE_HASH:
                fields["template_hash"] = text
            case names.CONFIG_HASH:
                fields["config_hash"] = text or ""
            case names.LOADING:
                fields["preloader"] = (text or "").removeprefix(LOADING_FORMAT)
            case names.SCALE_DOWN_MARK:
                fields["allows_scale_down"] = bool(text)
    if "ownerReferences" in metadata:
        fields["uncontrolled_owner"] = ""
    return fields
