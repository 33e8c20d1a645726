"""Modelled preloader Pods. Each does to its launchers what the real program does."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from controller.engine.changes import Record
from controller.model.preloaders import Preloader
from controller.model.preloads import Job, Load, Report, Result, Status
from controller.sandbox.instances import Instance
from controller.simulation.agenda import Gauge
from controller.simulation.hardware import Hardware
from controller.simulation.launchers import LauncherPod, LauncherPods
from controller.simulation.requesters import Requesters
from controller.simulation.scheduler import Scheduler
from controller.simulation.store import Store


@dataclass(eq=False)
class _Pod:
    record: Preloader
    gpus: tuple[str, ...] | None = None
    """Those that it holds now."""
    results: dict[int, Status] = field(default_factory=dict)


class PreloaderPods:
    def __init__(
        self,
        store: Store,
        launchers: LauncherPods,
        scheduler: Scheduler,
        requesters: Requesters,
        hardware: Hardware,
    ) -> None:
        self.held, self.loaded = Gauge(store.agenda), 0
        self.pods: dict[str, _Pod] = {}
        self._store, self._agenda, self._hardware = store, store.agenda, hardware
        self._launchers, self._scheduler, self._requesters = launchers, scheduler, requesters
        store.watchers.append(self._watch)

    def _watch(self, old: Record | None, new: Record | None) -> None:
        if isinstance(new, Preloader) and not old:
            self.pods[new.name] = _Pod(new)
            self.create(new.namespace, new.job)
        elif isinstance(new, Preloader) and (pod := self.pods.get(new.name)):
            pod.record = new
            if new.terminating and pod.gpus is not None:
                self._stop(pod)
        elif isinstance(old, Preloader):
            self.pods.pop(old.name, None)

    def create(self, namespace: str, job: Job) -> None:
        pod = self.pods[job.name]
        pod.gpus = self._scheduler.take(job.node, job.gpus, job.name, exactly=job.expected)
        if pod.gpus is None:
            self._update(pod, unschedulable="Insufficient GPUs")
            return
        self.held.add(len(pod.gpus))
        self._update(pod, scheduled=True, running=True)
        self._agenda.after(self._hardware.times.preloader, partial(self._run, pod))

    def _stop(self, pod: _Pod) -> None:
        for number, load in enumerate(pod.record.job.loads):
            launcher = self._launchers.by_name.get(load.address)
            instance = launcher and launcher.instance(_instance_id(pod, load))
            if launcher and instance and instance.state != "asleep":
                self._launchers.drop(launcher, instance.id)
            pod.results.setdefault(number, Status.SKIPPED)
        self._report(pod)
        self._store.remove(pod.record)

    def _run(self, pod: _Pod) -> None:
        for number, load in enumerate(pod.record.job.loads if pod.gpus else ()):
            launcher = self._launchers.by_name.get(load.address)
            if launcher is None or not {*load.gpus} <= {*(pod.gpus or ())}:
                pod.results[number] = Status.SKIPPED
            elif launcher.instance(wanted := _instance_id(pod, load)):
                pod.results[number] = Status.LOADED
            elif self._make_room(launcher, load, pod):
                instance = Instance(wanted, load.model.port, model=load.model.name, gpus=load.gpus)
                then = partial(self._sleep, pod, number)
                self._launchers.load(launcher, instance, load.model.options, then)
            else:
                pod.results[number] = Status.SKIPPED
        self._report(pod)

    def _make_room(self, launcher: LauncherPod, load: Load, pod: _Pod) -> bool:
        victims = {each.id for each in load.victims if each.address == load.address}
        others = [each for each in launcher.instances if each.id not in victims]
        is_taken = any(x.state != "asleep" or x.port == load.model.port for x in others)
        if is_taken or len(others) >= pod.record.job.max_instances:
            return False
        holders = ((self._launchers.by_name.get(each.address), each.id) for each in load.victims)
        found = [(x, victim) for x, wanted in holders if x and (victim := x.instance(wanted))]
        if not all({*victim.gpus} <= {*(pod.gpus or ())} for _, victim in found):
            return False
        for holder, victim in found:
            self._launchers.drop(holder, victim.id)
        return True

    def _sleep(self, pod: _Pod, number: int) -> None:
        if pod.gpus is None:
            return
        load = pod.record.job.loads[number]
        launcher, wanted = self._launchers.by_name.get(load.address), _instance_id(pod, load)
        pod.results[number] = Status.SKIPPED
        instance = launcher and launcher.instance(wanted)
        if launcher and instance and instance.state == "stopped":
            self._launchers.drop(launcher, wanted)
            pod.results[number] = Status.FAILED
        elif launcher and instance:
            self._launchers.set_state(launcher, wanted, "asleep")
            pod.results[number] = Status.LOADED
            self.loaded += 1
        self._report(pod)

    def _report(self, pod: _Pod) -> None:
        job, gpus = pod.record.job, pod.gpus
        if gpus is None or len(pod.results) < len(job.loads):
            return
        results = tuple(Result(status) for _, status in sorted(pod.results.items()))
        pod.gpus = None
        self.held.add(-len(gpus))
        self._scheduler.release(job.node, gpus)
        self._update(pod, running=False, finished=True, report=Report(1, gpus, results))
        self._agenda.after(0, self._requesters.retry_pending)

    def _update(self, pod: _Pod, **fields: Any) -> None:
        self._store.update(pod.record, **fields)


def _instance_id(pod: _Pod, load: Load) -> str:
    return load.model.instance_id(gpu for gpu in pod.gpus or () if gpu in load.gpus)
