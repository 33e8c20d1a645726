"""Modelled preloader Pods. Each does to its launchers what the real program does."""

from dataclasses import dataclass, field
from functools import partial

from controller.engine.changes import Record
from controller.model.preload_jobs import Report, Result, Status
from controller.model.preloaders import Preloader
from controller.model.preloads import LOAD_SECONDS
from controller.model.quantity import GIB
from controller.sandbox.instances import Instance
from controller.simulation.hardware import Hardware, Model
from controller.simulation.launchers import LauncherPod, LauncherPods
from controller.simulation.requesters import Requesters
from controller.simulation.scheduler import NO_GPUS, Scheduler
from controller.simulation.store import Store
from controller.simulation.virtual_clock import Gauge

# For each GPU, a measured sleeper took 3 GiB and this many times what its log says was backed up.
_PINNED_PER_BACKED_UP = 1.87


@dataclass(eq=False)
class _Pod:
    record: Preloader
    gpus: tuple[str, ...] = ()
    """The GPUs that the Pod has now."""
    loads: dict[int, tuple[LauncherPod, str]] = field(default_factory=dict)
    """The launcher and the instance ID of each unfinished load, by its place in the job."""
    results: dict[int, Result] = field(default_factory=dict)
    slept: Model | None = None

    @property
    def is_working(self) -> bool:
        return bool(self.gpus) and not self.record.terminating


class PreloaderPods:
    def __init__(
        self,
        store: Store,
        launchers: LauncherPods,
        scheduler: Scheduler,
        requesters: Requesters,
        hardware: Hardware,
    ) -> None:
        self.held, self.loaded = Gauge(store.clock), 0
        self.pods: dict[str, _Pod] = {}  # by UID
        self.node_faults: dict[str, str] = {}
        """What nvidia-smi says on each node on which it fails."""
        self._store, self._clock, self._hardware = store, store.clock, hardware
        self._launchers, self._scheduler, self._requesters = launchers, scheduler, requesters
        scheduler.on_release = self._schedule
        store.watchers.append(self._watch)

    def _watch(self, old: Record | None, new: Record | None) -> None:
        if isinstance(new, Preloader) and not old:
            self.pods[new.uid] = _Pod(new)
            self._clock.after(0, self._schedule)
        elif isinstance(new, Preloader):
            pod = self.pods[new.uid]
            if new.terminating and not pod.record.terminating:
                self._clock.after(self._hardware.times.stop, partial(self._stop, pod))
            pod.record = new
        elif isinstance(old, Preloader):
            # If it was force-deleted, its instances stay as they are.
            self._release(self.pods.pop(old.uid))

    def _schedule(self) -> None:
        """Gives free GPUs to the requesters that wait, and then to the preloaders."""
        self._requesters.retry_pending()
        for pod in [each for each in self.pods.values() if not each.record.scheduled]:
            job, uid = pod.record.job, pod.record.uid
            if self._scheduler.is_open.get(job.node):
                pod.gpus = self._scheduler.take(job.node, job.gpus, uid, None, job.expected) or ()
            if pod.gpus:
                self.held.add(len(pod.gpus))
                self._store.update(pod.record, scheduled=True, running=True, unschedulable="")
                self._clock.after(self._hardware.times.preloader, partial(self._run, pod))
            elif not pod.record.unschedulable:
                self._store.update(pod.record, unschedulable=NO_GPUS)

    def _run(self, pod: _Pod) -> None:
        job = pod.record.job
        if not pod.is_working:
            return
        launchers = [self._launchers.by_name.get(each.address) for each in job.launchers]
        fault = self.node_faults.get(job.node, "")
        if not (fault or all(each and each.record.ready for each in launchers)):
            fault = "a launcher is out of reach"
        if fault:
            pod.results = dict.fromkeys(range(len(launchers)), Result(Status.FAILED, fault))
            self._report(pod, fault)
            return
        for number, gpus in enumerate(job.assign(list(pod.gpus))):
            if gpus and (launcher := launchers[number]) and not launcher.instances:
                wanted, then = job.model.instance_id(gpus), partial(self._loaded, pod, number)
                pod.loads[number] = launcher, wanted
                instance = Instance(wanted, job.model.port, model=job.model.name, gpus=gpus)
                self._launchers.load(launcher, instance, job.model.options, then)
        self._clock.after(LOAD_SECONDS, partial(self._give_up, pod))
        if not pod.loads:
            self._report(pod)

    def _loaded(self, pod: _Pod, number: int) -> None:
        self._clock.after(self._hardware.times.sleep, partial(self._sleep, pod, number))

    def _sleep(self, pod: _Pod, number: int) -> None:
        if not pod.is_working:
            return
        launcher, wanted = pod.loads.pop(number)
        model, instance = launcher.models[wanted], launcher.instance(wanted)
        if launcher.exists and instance and instance.state == "awake":
            self._launchers.set_state(launcher, wanted, "asleep")
        if not (launcher.exists and (instance := launcher.instance(wanted))):
            pod.results[number] = Result(Status.FAILED, "the launcher has lost the instance")
        elif instance.state == "stopped":
            self._launchers.drop(launcher, wanted)
            pod.results[number] = Result(Status.FAILED, model.error or "CUDA out of memory")
        else:
            pod.results[number], pod.slept = Result(Status.LOADED), model
            self.loaded += 1
        if not pod.loads:
            self._report(pod)

    def _give_up(self, pod: _Pod) -> None:
        if pod.is_working:
            pod.results |= dict.fromkeys(pod.loads, Result(Status.FAILED, "the load timed out"))
            self._report(pod)

    def _stop(self, pod: _Pod) -> None:
        if pod.gpus:
            self._report(pod)
        if pod.record.uid in self.pods:
            self._store.remove(pod.record)

    def _report(self, pod: _Pod, node_fault: str = "") -> None:
        """Deletes the unfinished instances, and ends the Pod."""
        job, model = pod.record.job, pod.slept
        for launcher, instance in pod.loads.values():
            self._launchers.drop(launcher, instance)
        sees_gpus = job.node not in self.node_faults
        pinned_gib = max(model.size / GIB / job.gpus_each - 3, 0) if model else 0
        report = Report(
            2,
            pod.gpus if sees_gpus else (),
            tuple(pod.results.get(x, Result(Status.SKIPPED)) for x in range(len(job.launchers))),
            node_fault,
            gpu_mebibytes=self._hardware.gpu_mebibytes(job.node) if sees_gpus else 0,
            backed_up_mebibytes=round(pinned_gib * 1024 / _PINNED_PER_BACKED_UP),
            seconds=model.load if model else 0.0,
        )
        self._release(pod)
        now = self._clock.now
        self._store.update(pod.record, running=False, finished=True, report=report, reported_at=now)

    def _release(self, pod: _Pod) -> None:
        if gpus := pod.gpus:
            pod.gpus = ()
            self.held.add(-len(gpus))
            self._scheduler.release(pod.record.job.node, gpus)
