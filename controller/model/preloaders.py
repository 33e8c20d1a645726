"""Preloader Pods. Each carries its job and then its report, so any leader can follow it."""

from typing import TypeVar

import msgspec
from msgspec import Struct

from controller.model import pod_wire, preload_jobs_v1
from controller.model.duration import epoch
from controller.model.instances import Instance
from controller.model.names import NVIDIA_GPU, Key, Ref
from controller.model.preload_jobs import Job, Report, Status
from controller.model.quantity import UNIT

T = TypeVar("T")


class Preloader(Struct, frozen=True, gc=False):
    namespace: str
    name: str
    job: Job
    created: float
    uid: str = ""
    """Empty until the watch shows a Pod that we are creating."""
    scheduled: bool = False
    running: bool = False
    waiting: str = ""
    unschedulable: str = ""
    terminating: bool = False
    finished: bool = False
    restarts: int = 0
    report: Report | None = None
    reported_at: float = 0.0
    v1_loads: tuple[preload_jobs_v1.Load, ...] = ()
    """Set if its job has version 1, whose launchers were not hidden and need not be empty."""
    lacks_gpus: bool = False
    """Its Pod requests fewer GPUs of a device plugin than its job says."""

    @property
    def ref(self) -> Ref:
        return Ref(self.namespace, self.name)

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.job.node, self.job.config)

    @property
    def model(self) -> Ref:
        return Ref(self.namespace, self.job.model.name)

    @property
    def is_active(self) -> bool:
        """Whether it is loading its model, or is about to."""
        return not (self.finished or self.report)

    def loads_into(self, launcher_uid: str) -> bool:
        return any(each.uid == launcher_uid for each in self.job.launchers)

    def was_not_needed(self, launcher_uid: str) -> bool:
        """Whether the launcher was left alone, as too few of the GPUs lacked the model."""
        if self.report is None or self.v1_loads or len(self.report.gpus) != self.job.gpus:
            return False
        assigned = zip(self.job.launchers, self.job.assign([*self.report.gpus]), strict=True)
        return any(each.uid == launcher_uid and not gpus for each, gpus in assigned)

    def sleepers(self) -> dict[str, Instance]:
        """Returns the instances that it reports as asleep, by the UID of their launcher."""
        job, report = self.job, self.report
        if report is None:
            return {}
        held = list(report.gpus)
        loads = [(job.model, gpus) for gpus in job.assign(held)]
        if self.v1_loads:
            loads = [(x.model, tuple(gpu for gpu in held if gpu in x.gpus)) for x in self.v1_loads]
        at = min(max(int(self.reported_at), 0), 2**35)
        return {
            launcher.uid: Instance(model.instance_id(gpus), model.name, model.digest, gpus, 0, at)
            for launcher, (model, gpus), result in zip(
                job.launchers, loads, report.results, strict=False
            )
            if gpus and result.status is Status.LOADED
        }


def decode_preloader(pod: pod_wire.Pod) -> Preloader | None:
    """Returns None for one whose job is garbled, untrue, or of a version that we do not know."""
    meta, containers = pod.metadata, pod.status.container_statuses
    endings = [each.state.terminated for each in containers if each.state.terminated]
    messages = [each.message for each in endings]
    job, report = _first([meta.annotations.preload_job], Job), _first(messages, Report)
    if v1_job := None if job else _first([meta.annotations.preload_job], preload_jobs_v1.Job):
        v1_report = _first(messages, preload_jobs_v1.Report)
        job, report = v1_job.upgraded(), v1_report.upgraded() if v1_report else None
    if job is None or job.name != meta.name or pod.spec.node_name not in ("", job.node):
        return None
    created = epoch(meta.creation_timestamp, 0.0)
    return Preloader(
        meta.namespace,
        meta.name,
        job,
        created,
        meta.uid,
        scheduled=bool(pod.spec.node_name),
        running=pod.status.phase == "Running",
        waiting=pod.status.message[:300] or pod.waiting,
        unschedulable=pod.unschedulable,
        terminating=meta.deletion_timestamp is not None,
        finished=pod.has_finished,
        restarts=max((each.restart_count for each in containers), default=0),
        report=report,
        reported_at=max((epoch(each.finished_at, created) for each in endings), default=0.0),
        v1_loads=v1_job.loads if v1_job else (),
        lacks_gpus=dict(pod.spec.requests()).get(NVIDIA_GPU, 0) < job.gpus * UNIT,
    )


def _first(texts: list[str], kind: type[T]) -> T | None:
    """Decodes the first of the texts that is JSON of this kind."""
    for text in texts:
        try:
            return msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, RecursionError):
            continue
    return None
