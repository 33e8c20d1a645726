"""Stands in for every node's kubelet: runs, readies and reaps Pods, with no containers.

An image tagged `missing` never pulls, and one tagged `crashes` makes its Pod fail.
"""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

from controller.sandbox.admin import Admin, Json
from controller.sandbox.simulator import Job, Simulator


class Kubelet(Simulator):
    def __init__(self, admin: Admin, start_seconds: float = 0.0) -> None:
        super().__init__(admin)
        self.starting = True
        self.reaping = True
        self._start_seconds = start_seconds
        self._pending_since: dict[str, float] = {}

    def jobs(self, pods: list[Json]) -> Iterator[Job]:
        now, earlier, self._pending_since = time.monotonic(), self._pending_since, {}
        for pod in pods:
            meta = pod["metadata"]
            admin = self.admin.within(meta["namespace"])
            if "deletionTimestamp" in meta:
                # Also with no grace and no node: a delete whose client dies can stop halfway,
                # and in a cluster the kubelet or the Pod garbage collector finishes it.
                if self.reaping and not meta.get("finalizers"):
                    options = {"gracePeriodSeconds": 0, "preconditions": {"uid": meta["uid"]}}
                    yield partial(admin.delete, "Pod", meta["name"], **options)
            elif _waits_to_start(pod):
                since = self._pending_since[meta["uid"]] = earlier.get(meta["uid"], now)
                if self.starting and now - since >= self._start_seconds:
                    version = {"resourceVersion": meta["resourceVersion"]}
                    changes = {"metadata": version, "status": started_status(pod)}
                    yield partial(admin.patch, "Pod", meta["name"], changes, "status")


def _waits_to_start(pod: Json) -> bool:
    status = pod["status"]
    return "nodeName" in pod["spec"] and status["phase"] == "Pending" and "startTime" not in status


def started_status(pod: Json) -> Json:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    containers = pod["spec"]["containers"]
    tag = containers[0]["image"].rpartition(":")[2]
    if tag == "crashes":
        return {"phase": "Failed", "reason": "Error", "message": "exit code 1", "startTime": now}
    runs = tag != "missing"
    state = {"running": {"startedAt": now}} if runs else {"waiting": {"reason": "ImagePullBackOff"}}
    conditions = {"PodScheduled": True, "Initialized": True, "ContainersReady": runs, "Ready": runs}
    return {
        "phase": "Running" if runs else "Pending",
        "startTime": now,
        "conditions": [
            {"type": kind, "status": str(holds), "lastTransitionTime": now}
            for kind, holds in conditions.items()
        ],
        "containerStatuses": [
            {"name": each["name"], "image": each["image"], "imageID": "", "restartCount": 0}
            | {"ready": runs, "state": state}
            for each in containers
        ],
    }
