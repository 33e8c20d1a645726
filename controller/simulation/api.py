"""Answers the engine's writes as an API server would. Nothing is refused."""

import re
from functools import partial

import msgspec
from msgspec import structs

from controller.engine.writes import (
    CreatePreloader,
    DeletePreloader,
    ListPods,
    Outcome,
    PatchSelector,
    PatchStatus,
    TryPod,
    Write,
)
from controller.launcher.template import memory_limit, tolerations_of
from controller.model import names
from controller.model.fields import Json
from controller.model.instances import decode_saved
from controller.model.occupants import Occupant
from controller.model.pods import Launcher
from controller.model.preloads import Job
from controller.planning.actions import Create, Delete, MarkStuck, Patch, Verify
from controller.simulation.agenda import Agenda
from controller.simulation.launchers import LauncherPod, LauncherPods, launcher_record
from controller.simulation.preloaders import PreloaderPods
from controller.simulation.scenario import Times
from controller.simulation.scheduler import Scheduler
from controller.state.revisions import DryRun, DryRunResult

_UUID = re.compile(r"GPU-[-\w]+")


class Api:
    def __init__(
        self,
        agenda: Agenda,
        launchers: LauncherPods,
        preloaders: PreloaderPods,
        scheduler: Scheduler,
        times: Times,
    ) -> None:
        self._agenda, self._launchers, self._preloaders = agenda, launchers, preloaders
        self._scheduler, self._times = scheduler, times

    def send(self, write: Write) -> None:
        if isinstance(write.request, Patch | PatchSelector):
            self._agenda.after(self._times.label_lag, partial(self._answer, write))
        else:
            self._answer(write)

    def _answer(self, write: Write) -> None:
        outcome = self._carry_out(write) or Outcome(write)
        self._agenda.engine.record(outcome, self._agenda.now)

    def _carry_out(self, write: Write) -> Outcome | None:
        agenda, launchers, body = self._agenda, self._launchers, write.body or {}
        match write.request:
            case Create() | TryPod():
                return self._create(write, body)
            case Delete(launcher):
                launchers.delete(launchers.by_name[launcher.name])
            case Patch(launcher, metadata):
                pod = launchers.by_name.get(launcher.name)
                return Outcome(write, seen=True, pod=self._patch(pod, metadata) if pod else None)
            case MarkStuck(launcher, explanation):
                pod = launchers.by_name[launcher.name]
                marked = launchers.update(pod, labelled_stuck=bool(explanation))
                return Outcome(write, seen=True, pod=marked)
            case Verify(name):
                pod = launchers.by_name.get(name)
                return Outcome(write, seen=True, pod=pod.record if pod else None)
            case CreatePreloader():
                job = body["metadata"]["annotations"][names.PRELOAD_JOB]
                self._preloaders.create(write.scope.namespace, msgspec.json.decode(job, type=Job))
            case DeletePreloader():
                self._preloaders.delete(write.name)
            case PatchSelector():
                self._select(write.name, body)
            case ListPods():
                placed = (x.record for x in launchers.on(write.name) if x.record.scheduled_at)
                pods = tuple(Occupant(x.uid, x.namespace, x.requests) for x in placed)
                return Outcome(write, occupants=pods)
            case PatchStatus():
                return Outcome(write, status=body["status"], version=agenda.number())
        return None

    def _create(self, write: Write, body: Json) -> Outcome:
        pod = launcher_record(body, write.key.namespace)
        admitted = DryRun(DryRunResult.ACCEPTED, "", tolerations_of(body), (), pod.requests)
        if isinstance(write.request, Create) and write.template:
            pod = self._launchers.create(pod, memory_limit(write.template)).record
        return Outcome(write, seen=True, pod=pod, admitted=admitted)

    def _patch(self, pod: LauncherPod, metadata: Json) -> Launcher:
        labels = dict.fromkeys(pod.record.steering_labels, "true") | metadata.get("labels", {})
        fields: Json = {"steering_labels": tuple(sorted(filter(labels.get, labels)))}
        if text := metadata.get("annotations", {}).get(names.INVENTORY):
            saved = decode_saved(text)
            fields |= {"inventory": saved.instances, "gpu_order": saved.order}
        return self._launchers.update(pod, **fields)

    def _select(self, name: str, body: Json) -> None:
        old = self._agenda.engine.cluster.device_classes[name]
        expression = body["spec"]["selectors"][0]["cel"]["expression"]
        writer, version = body["metadata"]["annotations"][names.WRITER], self._agenda.number()
        self._scheduler.selected[old.asleep] = set(_UUID.findall(expression))
        new = structs.replace(old, version=version, expressions=(expression,), writer=writer)
        self._agenda.change(old, new)
