"""The memory and stalls of a subject that takes over a fleet full of sleepers.

There are 1,000 models under `auto`, each with a steered DeviceClass. Each node has 8 GPUs under DRA
and 8 launchers, of which 6 hold a sleeper. No kubelet runs, so a load never ends.
"""

import asyncio
import json
import time
from functools import partial

from controller.launcher.additions import with_additions
from controller.launcher.template import launcher_pod
from controller.model import names
from controller.model.configs import decode_config
from controller.model.instances import Instance, encode_inventory
from controller.model.server_configs import decode_server_config
from controller.sandbox import objects
from controller.sandbox.admin import concurrently, our_crds, read_manifests
from controller.sandbox.instances import instance_id, signature
from controller.sandbox.kubelet import started_status
from controller.state.options import Options
from controller.state.revisions import revise
from tests.bench import fleet
from tests.bench.arrivals import PATH
from tests.bench.subject import STALL, Subject
from tests.support.waiting import eventually

MODELS, GPUS, SLEEPERS = 1000, 8, 6
CONFIG = "config-0"
FLAGS = "--steer-devices=true --preloader-image=example.test/preloader:1"
CALM_SECONDS, CALM_SHARE = 3, 0.15


async def build(admin, nodes):
    await admin.install_crds(read_manifests(our_crds()))
    await admin.create_namespace()
    config = fleet.config(0)
    config["metadata"]["annotations"] = {names.PRELOAD: "auto"}
    config["spec"]["maxInstances"] = 1
    stored = json.dumps(await admin.create(config)).encode()
    template = revise(decode_config(stored), None, Options()).template
    models = [_model(f"model-{number}") for number in range(MODELS)]
    items = (
        objects.policy("pool", {CONFIG: 1}),
        objects.device_class("uncrowded", {"uncrowded": "true"}),
        *models,
        *map(_device_class, map(objects.name_of, models)),
        *(objects.resource_slice(fleet.node_name(number), GPUS) for number in range(nodes)),
    )
    await concurrently(partial(admin.create, item) for item in items)
    await concurrently(partial(admin.create, fleet.node(number)) for number in range(nodes))

    async def start_launcher(number, rank):
        model = models[(number * SLEEPERS + rank) % MODELS] if rank < SLEEPERS else None
        pod = _launcher(template, fleet.node_name(number), rank, model)
        # No preloader runs, so nothing is ever sent to the address in this status.
        status = started_status(json.loads(await admin.client.request("POST", PATH, pod)))
        path = f"{PATH}/{objects.name_of(pod)}/status"
        await admin.client.request("PATCH", path, {"status": status})

    await concurrently(
        partial(start_launcher, number, rank)
        for number in range(nodes)
        for rank in range(fleet.PER_NODE)
    )


async def measure(command, plane, admin, nodes, say):
    """Covers a start, a new model, an edit of a policy and a relist."""
    started, subject = time.monotonic(), Subject(f"{command} {FLAGS}", plane)

    async def until_calm(after):
        async with asyncio.timeout(600):
            while True:
                before = subject.cpu_seconds()
                await asyncio.sleep(CALM_SECONDS)
                subject.check()
                if subject.cpu_seconds() - before < CALM_SECONDS * CALM_SHARE:
                    break
        stall, peak = await subject.metric(STALL), subject.mebibytes("VmHWM")
        say(f"  after {after}: longest stall {stall * 1000:.0f} ms, peak {peak:.0f} MiB")
        return {"sleepers_stall": stall, "sleepers_mib": peak}

    async def sleepers():
        await asyncio.sleep(1)
        return await subject.metric("fma_populator_sleepers")

    try:
        await eventually(sleepers, nodes * SLEEPERS, seconds=600)
        figures = {"sleepers_start": time.monotonic() - started}
        await until_calm("the start")
        await admin.create(_model("new"))
        await admin.apply(objects.policy("pool", {CONFIG: 2}))
        await eventually(lambda: admin.items("Pod", names.PRELOADER), seconds=300)
        await until_calm("a new model and an edit")
        lists = await subject.metric("fma_populator_watch_lists_total", resource="pods")
        plane.api.stop()
        await plane.api.start()
        relisted = partial(subject.metric, "fma_populator_watch_lists_total", resource="pods")
        await eventually(relisted, lists + 1, seconds=600)
        figures |= await until_calm("a relist")
        assert not await subject.metric("fma_populator_launchers_deleted_total")
        return figures
    finally:
        subject.kill()


def _model(name):
    options = f"--model {name} --enable-sleep-mode --gpu-memory-utilization 0.85"
    return objects.server_config(name, CONFIG, options=options)


def _device_class(model):
    return objects.device_class(model, {"asleep": f"{fleet.NAMESPACE}/{model}"})


def _launcher(template, node, rank, model):
    """Returns a scheduled launcher as we would have left it, with the model asleep if given."""
    pod = launcher_pod(template, node, node, f"launcher-{node}-{rank}")
    pod = with_additions(pod, controlled=True, allows_scale_down=False)
    labels, notes = {names.WARM: "true"} if rank == SLEEPERS else {}, {}
    notes[names.SIGNATURE] = signature([])
    if model:
        record = decode_server_config(json.dumps(model).encode())
        gpus = (objects.gpu_uuid(node, rank),)
        held = Instance(instance_id(model, gpus), record.name, record.digest, gpus, 1, 1)
        labels[names.asleep_label(record.name)] = "true"
        notes = {names.SIGNATURE: signature([held.id]), names.INVENTORY: encode_inventory((held,))}
    metadata = pod["metadata"]
    metadata |= {"labels": metadata["labels"] | labels}
    metadata |= {"annotations": metadata["annotations"] | notes}
    return pod | {"spec": pod["spec"] | {"nodeName": node}}
