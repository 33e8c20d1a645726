"""Stands in for FMA's binder, as far as its contract with a populator goes."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial

from controller.sandbox.admin import Admin, Json
from controller.sandbox.objects import FMA, annotation, is_live, is_ready, label
from controller.sandbox.simulator import Job, Simulator

HOLDS_A_MODEL = hashlib.sha256(b'[["model","sleeping"]]').hexdigest()


async def bind(admin: Admin, launcher: Json, requester: Json | None) -> Json:
    """With no requester it unbinds. It fails if the launcher has changed since it was read."""
    meta = requester["metadata"] if requester else None
    notes = {
        FMA + "requester": f"{meta['uid']} {meta['name']}" if meta else None,
        FMA + "vllm-instance-signature": HOLDS_A_MODEL,
    }
    changes = {"resourceVersion": launcher["metadata"]["resourceVersion"], "annotations": notes}
    return await admin.patch("Pod", launcher["metadata"]["name"], {"metadata": changes})


class Binder(Simulator):
    def __init__(
        self, admin: Admin, build_launcher: Callable[[Json, str], Json], *, creates: bool = True
    ) -> None:
        """`build_launcher` gives the Pod for a stored LauncherConfig and a node's name."""
        super().__init__(admin)
        self._build_launcher, self._creates = build_launcher, creates

    def jobs(self, pods: list[Json]) -> Iterator[Job]:
        requesters = {
            pod["metadata"]["uid"]: pod
            for pod in pods
            if annotation(pod, "inference-server-config") and is_live(pod)
        }
        launchers = [pod for pod in pods if label(pod, "launcher-config-name")]
        waiting = dict(requesters)
        for launcher in launchers:
            if uid := annotation(launcher, "requester").partition(" ")[0]:
                waiting.pop(uid, None)
                if uid not in requesters:
                    yield partial(bind, self.admin, launcher, None)
                elif not is_live(launcher):
                    yield partial(self.admin.delete, "Pod", requesters[uid]["metadata"]["name"])
        # One requester per node at a time, as two would pick the same launcher.
        for requester in {pod["spec"]["nodeName"]: pod for pod in waiting.values()}.values():
            yield partial(self._serve, requester)

    async def _serve(self, requester: Json) -> None:
        admin, node, meta = self.admin, requester["spec"]["nodeName"], requester["metadata"]
        model = annotation(requester, "inference-server-config")
        name = (await admin.get("InferenceServerConfig", model))["spec"]["launcherConfigName"]
        own = self._build_launcher(await admin.get("LauncherConfig", name), node)
        launchers = await admin.items("Pod", f"{FMA}node-name={node}")
        if any(annotation(each, "requester").startswith(meta["uid"]) for each in launchers):
            return
        idle = [
            each
            for each in launchers
            if annotation(each, "launcher-config-hash") == annotation(own, "launcher-config-hash")
            and is_live(each)
            and not annotation(each, "requester")
        ]
        if ready := next(filter(is_ready, idle), None):
            await bind(admin, ready, requester)
        elif self._creates and not idle:
            own["metadata"]["annotations"][FMA + "requester"] = f"{meta['uid']} {meta['name']}"
            await admin.create(own)
