"""Configs with options, and acting on launchers as a kubelet, a sidecar or the binder would."""

import base64
import copy
import hashlib
import json
from contextlib import asynccontextmanager

from controller.cli.demo.command import launcher_for
from controller.launcher.hashing import canonical_pod, hashed_bytes
from controller.model.configs import decode_config
from controller.sandbox.admin import connect
from controller.sandbox.binder import Binder
from controller.sandbox.kubelet import started_status
from controller.sandbox.objects import FMA, OURS, annotation
from tests.support.waiting import eventually


def with_options(item, **options):
    """`max_surge=2` gives it our annotation `max-surge: "2"`."""
    notes = {OURS + name.replace("_", "-"): str(value) for name, value in options.items()}
    metadata = item["metadata"]
    return item | {"metadata": metadata | {"annotations": metadata.get("annotations", {}) | notes}}


def requesting(**amounts):
    """The `container` of a config."""
    return {"resources": {"requests": amounts, "limits": amounts}}


async def boot(world, *names):
    """For a test that has turned the kubelet's `starting` off."""
    for name in names:

        async def scheduled(name=name):
            pod = await world.admin.get("Pod", name)
            return "nodeName" in pod["spec"] and pod

        status = started_status(await eventually(scheduled))
        await world.admin.patch("Pod", name, {"status": status}, "status")


async def give_a_sleeper(world, *names):
    notes = {FMA + "vllm-instance-signature": "ab" * 32}
    for name in names:
        await world.admin.patch("Pod", name, {"metadata": {"annotations": notes}})


async def bound(world):
    """The name of each requester's launcher."""
    return {
        annotation(pod, "requester").partition(" ")[2]: pod["metadata"]["name"]
        for pod in await world.launchers()
        if annotation(pod, "requester")
    }


def deleted(world):
    """By the controller, in order."""
    return [call.name for call in world.stored("delete")]


def controlled_launcher_for(config, node):
    """The Pod of a binder that hashes its owner with `controller: true`, as v0.8.0 may."""

    def digest(data):
        return base64.b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")

    hashed = hashed_bytes(canonical_pod(decode_config(json.dumps(config).encode())))
    template = digest(hashed.replace(b'"controller":false', b'"controller":true', 1))
    pod = copy.deepcopy(launcher_for(config, node))
    pod["metadata"]["ownerReferences"][0]["controller"] = True
    pod["metadata"]["annotations"] |= {
        FMA + "launcher-populator-template-hash": template,
        FMA + "launcher-config-hash": digest(f"{template};node={node}".encode()),
    }
    return pod


@asynccontextmanager
async def binder_running(world, *, controlling_owner=False, **options):
    build = controlled_launcher_for if controlling_owner else launcher_for
    async with (
        connect(world.plane.api.kubeconfig("binder"), world.namespace) as admin,
        Binder(admin, build, hardware=world.hardware, **options).running() as binder,
    ):
        yield binder
