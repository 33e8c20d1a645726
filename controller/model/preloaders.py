"""Preloader Pods. Each carries its job and then its report, so any leader can follow it."""

from typing import TypeVar

import msgspec
from msgspec import Struct

from controller.model import pod_wire
from controller.model.duration import epoch
from controller.model.names import Key, Ref
from controller.model.preloads import Job, Report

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

    @property
    def ref(self) -> Ref:
        return Ref(self.namespace, self.name)

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.job.node, self.job.config)

    @property
    def is_active(self) -> bool:
        """Whether it holds GPUs, or is about to."""
        return not (self.finished or self.report)


def decode_preloader(pod: pod_wire.Pod) -> Preloader | None:
    """Returns None for one whose job is garbled, untrue, or of a version that we do not know."""
    meta, containers = pod.metadata, pod.status.container_statuses
    if (job := _decoded(meta.annotations.preload_job, Job)) is None or job.name != meta.name:
        return None
    if pod.spec.node_name and pod.spec.node_name != job.node:
        return None
    endings = (each.state.terminated for each in containers if each.state.terminated)
    return Preloader(
        meta.namespace,
        meta.name,
        job,
        epoch(meta.creation_timestamp, 0.0),
        meta.uid,
        scheduled=bool(pod.spec.node_name),
        running=pod.status.phase == "Running",
        waiting=pod.status.message[:300] or pod.waiting,
        unschedulable=pod.unschedulable,
        terminating=meta.deletion_timestamp is not None,
        finished=pod.has_finished,
        restarts=max((each.restart_count for each in containers), default=0),
        report=next(filter(None, (_decoded(each.message, Report) for each in endings)), None),
    )


def _decoded(text: str, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError):
        return None
