"""Stands in for every node's kubelet: runs, readies and reaps Pods. Only preloaders really run.

An image tagged `missing` never pulls, and one tagged `crashes` makes its Pod fail. A requester
is given GPUs. If it has a readiness probe, it stays unready until the binder has served it.
"""

import hashlib
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import count, islice
from random import Random

from controller.sandbox.admin import Admin, Json
from controller.sandbox.containers import PRELOADER, Container, is_preloader
from controller.sandbox.hardware import Hardware, node_of
from controller.sandbox.objects import (
    GPU,
    SERVER,
    annotation,
    gpu_uuid,
    name_of,
    resource_slice,
    uid_of,
)
from controller.sandbox.simulator import Job, Simulator

# FMA asks the requester itself for its GPUs. With no container to ask, they are in its ID.
_RUNTIME = "sandbox://"
_ENDED = ("Failed", "Succeeded")


class Kubelet(Simulator):
    def __init__(
        self,
        admin: Admin,
        start_seconds: float = 0.0,
        *,
        requester_seconds: float | None = None,
        random_gpus: Random | None = None,
    ) -> None:
        """Requesters take `start_seconds` too, unless they have a time of their own.

        The device plugin gives free GPUs in no order, as NVIDIA's does: `random_gpus` draws them.
        """
        super().__init__(admin)
        self.hardware = Hardware()
        self.lost_a_gpu: set[str] = set()
        """The nodes that stay Ready, and yet refuse every Pod that asks for a GPU."""
        self.starting = True
        self.reaping = True
        self.start_seconds = start_seconds
        self.lowest_gpu_first = False
        """Lets a test know which GPUs a Pod will get. No real kubelet keeps this order."""
        self._random_gpus = random_gpus or Random(0)
        self._requester_seconds = requester_seconds
        self._pending_since: dict[str, float] = {}
        self._given: dict[str, list[str]] = {}
        self.programs: dict[str, Sequence[str]] = {}
        """By image: the command of another release's preloader."""
        self.containers: dict[str, Container] = {}
        """Those of the preloaders that have not ended, by UID."""

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            for container in self.containers.values():
                container.remove()
            self.containers.clear()

    async def publish_gpus(self, node: str, gpus: int) -> Json:
        """Offers the GPUs through DRA, in a ResourceSlice that goes when the Node does."""
        owner = {"apiVersion": "v1", "kind": "Node", "name": node, "controller": True}
        owner["uid"] = uid_of(await self.admin.get("Node", node))
        mebibytes = self.hardware.gpu_mebibytes.get(node, 80 * 1024)
        item = resource_slice(node, gpus, memory=f"{mebibytes}Mi")
        item["metadata"]["ownerReferences"] = [owner]
        return await self.admin.apply(item)

    def jobs(self, pods: list[Json]) -> Iterator[Job]:
        now, earlier, self._pending_since = time.monotonic(), self._pending_since, {}
        for pod in pods:
            meta = pod["metadata"]
            if container := self.containers.get(meta["uid"]):
                if "deletionTimestamp" in meta:
                    container.stop(meta["deletionGracePeriodSeconds"])
                if container.process.exit_code is not None:
                    yield from self.exclusive(meta["uid"], partial(self._exited, pod, container))
            elif "deletionTimestamp" in meta:
                # Also with no grace and no node: a delete whose client dies can stop halfway,
                # and in a cluster the kubelet or the Pod garbage collector finishes it.
                if self.reaping and not meta.get("finalizers"):
                    options = {"gracePeriodSeconds": 0, "preconditions": {"uid": meta["uid"]}}
                    admin = self.admin.within(meta["namespace"])
                    reap = partial(admin.delete, "Pod", meta["name"], **options)
                    yield from self.exclusive(meta["uid"], reap)
            elif is_preloader(pod) and pod["status"]["phase"] == "Running":
                if not _has_exited(pod):
                    container = Container(pod, gpus_of(pod), self.hardware, self.programs)
                    self.containers[meta["uid"]] = container
            elif _waits_to_start(pod):
                since = self._pending_since[meta["uid"]] = earlier.get(meta["uid"], now)
                if self.starting and now - since >= self._seconds_to_start(pod):
                    yield from self.exclusive(meta["uid"], partial(self._start, pod))

    def notice(self, old: Json | None, new: Json | None) -> None:
        if old and (not new or new["status"]["phase"] in _ENDED):
            self._given.pop(uid_of(old), None)
            if container := self.containers.pop(uid_of(old), None):
                container.remove()
        elif new and new["status"]["phase"] not in _ENDED and (gpus := gpus_of(new)):
            self._given[uid_of(new)] = gpus
        if new and (
            "deletionTimestamp" in new["metadata"] or _waits_to_start(new) or is_preloader(new)
        ):
            super().notice(old, new)

    def _seconds_to_start(self, pod: Json) -> float:
        own = self._requester_seconds if _is_requester(pod) or is_preloader(pod) else None
        return self.start_seconds if own is None else own

    async def _start(self, pod: Json) -> None:
        admin = self.admin.within(pod["metadata"]["namespace"])
        if node_of(pod) in self.lost_a_gpu and _gpu_limit(pod):
            message = f"Pod was rejected: Allocate failed due to unhealthy devices {GPU}"
            status = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message}
        elif _is_requester(pod) or is_preloader(pod):
            gpus = sorted(await _claimed_gpus(admin, pod)) or await self._plugin_gpus(pod)
            status = started_status(pod, gpus)
        else:
            status = started_status(pod)
        version = {"resourceVersion": pod["metadata"]["resourceVersion"]}
        changes = {"metadata": version, "status": status}
        self.remember(await admin.patch("Pod", name_of(pod), changes, "status"))

    async def _exited(self, pod: Json, container: Container) -> None:
        """Its restartPolicy is OnFailure. A sidecar keeps the Pod running until it is deleted."""
        if uid_of(pod) not in self.containers:
            # The Pod went while this job waited for its turn.
            return
        code, is_deleted = container.process.exit_code or 0, "deletionTimestamp" in pod["metadata"]
        ending = terminated(128 - code if code < 0 else code, message=container.message())
        if code and not is_deleted:
            container.restart()
            changes = with_status(pod, PRELOADER, restartCount=container.restarts, lastState=ending)
        else:
            changes = with_status(pod, PRELOADER, ready=False, state=ending)
            if is_deleted or len(pod["spec"]["containers"]) == 1:
                changes["phase"] = "Failed" if code else "Succeeded"
                # The GPUs are free before the scheduler can hear of it.
                self._given.pop(uid_of(pod), None)
        admin = self.admin.within(pod["metadata"]["namespace"])
        self.remember(await admin.patch("Pod", name_of(pod), {"status": changes}, "status"))
        if not code and uid_of(pod) in self.containers:
            self.containers.pop(uid_of(pod)).remove()

    async def _plugin_gpus(self, pod: Json) -> list[str]:
        """A requester that asks for none gets one all the same, past the node's last if need be."""
        node, uid = pod["spec"]["nodeName"], uid_of(pod)
        order: list[int] = []
        if not self.lowest_gpu_first:
            allocatable = (await self.admin.get("Node", node))["status"]["allocatable"]
            order = list(range(int(allocatable.get(GPU, 0))))
            self._random_gpus.shuffle(order)
        taken = {gpu for holder, gpus in self._given.items() if holder != uid for gpu in gpus}
        uuids = (gpu_uuid(node, index) for part in (order, count(len(order))) for index in part)
        free = (each for each in uuids if each not in taken)
        gpus = sorted(islice(free, _gpu_limit(pod) or _is_requester(pod)))
        if uid in self.pods:
            self._given[uid] = gpus
        return gpus


async def _claimed_gpus(admin: Admin, pod: Json) -> list[str]:
    entries = (
        *pod["spec"].get("resourceClaims", ()),
        *pod["status"].get("resourceClaimStatuses", ()),
    )
    names = [each["resourceClaimName"] for each in entries if "resourceClaimName" in each]
    claims = [await admin.get("ResourceClaim", name) for name in names]
    return [
        gpu_uuid(result["pool"], int(result["device"].rpartition("-")[2]))
        for claim in claims
        for result in claim["status"].get("allocation", {}).get("devices", {}).get("results", ())
    ]


def _gpu_limit(pod: Json) -> int:
    limits = (each.get("resources", {}).get("limits", {}) for each in pod["spec"]["containers"])
    return sum(int(each.get(GPU, 0)) for each in limits)


def _is_requester(pod: Json) -> bool:
    return bool(annotation(pod, "inference-server-config"))


def _waits_to_start(pod: Json) -> bool:
    status = pod["status"]
    return "nodeName" in pod["spec"] and status["phase"] == "Pending" and "startTime" not in status


def gpus_of(requester: Json) -> list[str]:
    """The UUIDs that it was given when it started."""
    first = (requester["status"].get("containerStatuses") or [{}])[0]
    return [each for each in first.get("containerID", "").removeprefix(_RUNTIME).split(",") if each]


def started_status(pod: Json, gpus: Sequence[str] = ()) -> Json:
    server = pod["spec"]["containers"][0]
    tag = server["image"].rpartition(":")[2]
    if tag == "crashes":
        return {"phase": "Failed", "reason": "Error", "message": "exit code 1", "startTime": _now()}
    runs = tag != "missing"
    probed = "readinessProbe" in server and _is_requester(pod)
    return _status(pod, gpus, runs=runs, ready=runs and not probed)


def ready_status(requester: Json) -> Json:
    """Once its readiness probe passes."""
    return _status(requester, gpus_of(requester), runs=True, ready=True)


def terminated(code: int, reason: str = "", message: str = "") -> Json:
    """Returns the state of a container that has just exited."""
    reason = reason or ("Error" if code else "Completed")
    state = {"exitCode": code, "reason": reason, "message": message, "finishedAt": _now()}
    return {"terminated": state}


def with_status(pod: Json, container: str, **fields: object) -> Json:
    """Returns a patch of the Pod's status that sets these fields of one container."""
    statuses = pod["status"].get("containerStatuses", ())
    return {"containerStatuses": [x | fields if x["name"] == container else x for x in statuses]}


def out_of_memory_status(launcher: Json, restarts: int, *, restarted: bool) -> Json:
    """Returns the status of a launcher whose inference server was killed at its memory limit."""
    killed = terminated(137, "OOMKilled")
    status = _status(launcher, (), runs=True, ready=restarted)
    fields = {"lastState": killed} if restarted else {"state": killed}
    return status | with_status({"status": status}, SERVER, restartCount=restarts, **fields)


def _has_exited(preloader: Json) -> bool:
    statuses = preloader["status"].get("containerStatuses", ())
    return any(x["name"] == PRELOADER and "terminated" in x["state"] for x in statuses)


def _status(pod: Json, gpus: Sequence[str], *, runs: bool, ready: bool) -> Json:
    now = _now()
    since = pod.get("status", {}).get("startTime", now)
    state = (
        {"running": {"startedAt": since}} if runs else {"waiting": {"reason": "ImagePullBackOff"}}
    )
    conditions = {
        "PodScheduled": (True, since),
        "Initialized": (True, since),
        "ContainersReady": (ready, now),
        "Ready": (ready, now),
    }
    return {
        "phase": "Running" if runs else "Pending",
        "startTime": since,
        **({"podIP": _address(pod)} if runs else {}),
        "conditions": [
            {"type": kind, "status": str(holds), "lastTransitionTime": changed}
            for kind, (holds, changed) in conditions.items()
        ],
        "containerStatuses": [
            {"name": each["name"], "image": each["image"], "imageID": "", "restartCount": 0}
            | {"ready": ready, "state": state}
            | ({"containerID": _RUNTIME + ",".join(gpus)} if gpus else {})
            for each in pod["spec"]["containers"]
        ],
    }


def _address(pod: Json) -> str:
    """Each Pod has a loopback address of its own, as all launchers listen on one port."""
    first, second, third = hashlib.sha256(uid_of(pod).encode()).digest()[:3]
    return f"127.{1 + first % 254}.{second}.{1 + third % 254}"


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
