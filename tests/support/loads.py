"""A world in which the real preloader program loads models, and the ways to look at it."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import pytest

from controller.engine.reconcilers import load_delays
from controller.sandbox import objects, vllm
from controller.sandbox.hardware import H100_MEBIBYTES
from tests.support.commands import says
from tests.support.launchers import binder_running
from tests.support.preloading import PRELOADERS, PRIORITY_CLASS, harm_done
from tests.support.waiting import eventually

SETTINGS = {
    "preloader_image": "populator:1",
    "preloader_priority_class": "preloader",
    "leader_elect": True,
}
FOREVER = 3600
OPTIONS = "--enable-sleep-mode --gpu-memory-utilization 0.85"
HASH, LOADING = objects.FMA + "launcher-config-hash", objects.OURS + "loading"


def model(name, spares=None, options=OPTIONS, env=None, **notes):
    notes = {name.replace("_", "-"): value for name, value in notes.items()}
    notes |= {} if spares is None else {"preload": str(spares)}
    item = objects.server_config(name, "vllm", 8005, f"--model {name} {options}".strip(), notes)
    item["spec"]["modelServerConfig"] |= {"env_vars": env} if env else {}
    return item


def config(name="vllm", image=objects.IMAGE, limit="48Gi", **given):
    resources = {"requests": {"cpu": "1", "memory": "4Gi"}, "limits": {"cpu": "1", "memory": limit}}
    return objects.config(name, image, {"resources": resources}, max_instances=1, **given)


async def add_node(world, name, gpus, *, dra=False):
    """Adds a node of H100s whose memory is enforced."""
    if dra:
        world.hardware.gpu_mebibytes[name] = H100_MEBIBYTES
        await world.add_nodes(name)
        await world.kubelet.publish_gpus(name, gpus)
    else:
        await world.add_gpu_node(name, gpus, H100_MEBIBYTES)


@asynccontextmanager
async def preloading(world, gpus=1, *, nodes=("n1",), dra=False, launchers=None, **settings):
    """Yields the binder. A clash on a GPU, or harm to a bound instance, fails the test."""
    world.hardware.sizes |= dict.fromkeys(("chat", "code", "other"), vllm.QWEN_7B)
    await world.apply_until_the_end(PRIORITY_CLASS, *[objects.device_class()] * dra)
    for name in nodes:
        await add_node(world, name, gpus, dra=dra)
    await world.apply(launchers or config(), model("other"))
    await world.set_count(1)
    async with binder_running(world, serves_http=True) as binder:
        with pytest.MonkeyPatch.context() as patch:
            # Preloaders carry the API server's times, so the controller's clock must not jump.
            patch.setattr(load_delays, "LOOK_SECONDS", 0.2)
            await world.start(**SETTINGS | {"steer_devices": dra} | settings)
            await eventually(world.ready, dict.fromkeys(nodes, 1))
            yield binder
            await world.stop()
    assert harm_done(binder) == []


def states(binder):
    return sorted((x.model, x.state) for held in binder.instances.values() for x in held)


async def until_states(binder, *expected):
    await eventually(partial(states, binder), list(expected))


async def preloaders(world):
    return await world.admin.items("Pod", PRELOADERS)


async def hidden(world):
    pods = await world.launchers()
    return [each for each in pods if HASH not in each["metadata"]["annotations"]]


async def spare_nodes(world, name="chat"):
    """Returns the nodes on which a start of the model is sure to be hot."""
    pods = await world.admin.items("Pod", f"next.{objects.OURS}{name}")
    return {pod["spec"]["nodeName"] for pod in pods}


async def start(world, binder, name, wanted="chat", **given):
    await world.admin.create(objects.gpu_requester(name, wanted, steered=True, **given))
    return await eventually(lambda: next((x for x in binder.starts if x.requester == name), None))


async def begin_load(world, binder, name="chat"):
    """Returns the Pod, the container and the launcher of a load that does not end by itself."""
    binder.load_seconds = FOREVER
    await world.apply(model(name, 1))
    await eventually(lambda: (name, "loading") in states(binder))
    binder.load_seconds = 0
    (pod,), (launcher,) = await preloaders(world), await hidden(world)
    return pod, world.kubelet.containers[objects.uid_of(pod)], launcher


def finish_load(binder, launcher):
    (instance,) = binder.instances[objects.uid_of(launcher)]
    binder.set_state(objects.uid_of(launcher), instance.id, "awake", vllm.load_log(vllm.QWEN_7B))


async def told(world, name, words):
    """Waits until both an Event of the model and `explain` give the cause. Returns the Event."""

    async def event():
        own = (x for x in await world.admin.items("Event") if x["involvedObject"]["name"] == name)
        return next((each for each in own if words in each["message"]), None)

    found = await eventually(event)
    await eventually(partial(says, world, words, "explain", f"isc/{name}"))
    return found


async def all_told(world, **causes):
    return await asyncio.gather(*(told(world, name, words) for name, words in causes.items()))
