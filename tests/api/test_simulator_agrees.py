"""The simulator beside the real scheduler, on the objects of `make bench-starts`.

Both sides take one event at a time and come to rest after it, so the machine's speed decides
nothing. Where the simulator would draw lots, it gets the real draw if that is among its choices.
"""

import re
from collections import Counter
from random import Random

import pytest

from controller.model.devices import DeviceClass
from controller.sandbox import objects
from controller.sandbox.objects import annotation, label
from tests.starts.cases import STEADY, Case, Fleet, Scene
from tests.starts.loads import LOADS
from tests.support.launchers import binder_running
from tests.support.waiting import eventually
from tests.unit.modelled_pool import ModelledPool

STARTS, SERVING_AT_ONCE = 24, 3
_NODE, _ASLEEP = objects.FMA + "node-name", objects.OURS + "asleep"


class RealDraws(Random):
    node, gpu = "", ""

    def choice(self, best_nodes):
        assert self.node in best_nodes, "the scheduler took a node that the simulator never would"
        return self.node

    def sample(self, free_gpus, k):
        return sorted(free_gpus, key=lambda gpu: gpu != self.gpu)


class Simulated:
    def __init__(self, scene):
        self._pool, self._draws, self._visits = ModelledPool(scene.scenario()), RealDraws(), {}
        self._pool.world.scheduler._random = self._draws
        self._pool.start()
        self._pool.after(60)

    def arrive(self, name, model, node, gpu):
        self._draws.node, self._draws.gpu = node, gpu
        visit = self._visits[name] = self._pool.arrive(model)
        self._pool.after(5)
        return visit.path.value, visit.pod.node, *visit.gpus

    def leave(self, name):
        self._pool.leave(self._visits.pop(name))
        self._pool.after(5)

    def steering(self):
        idle = [each for each in self._pool.launchers.values() if not each.requester]
        classes = [x for x in self._pool.records.values() if isinstance(x, DeviceClass)]
        return (
            Counter(each.node for each in idle),
            Counter((each.node, name) for each in idle for name in each.steering_labels),
            {
                (x.asleep.name if x.asleep else "", gpu)
                for x in classes
                for gpu in _gpus(x.expressions)
            },
        )


class Real:
    def __init__(self, world, binder, scene):
        self._world, self._binder, self._scene = world, binder, scene

    async def set_up(self):
        world, scene = self._world, self._scene
        scene.limit(world.hardware)
        await world.apply(*scene.nodes())
        for item in scene.manifests():
            await (world.apply_until_the_end if item["kind"] == "DeviceClass" else world.apply)(
                item
            )
        if scene.fleet.dra:
            slices = (objects.resource_slice(node, scene.fleet.gpus) for node in scene.node_names)
            await world.apply_until_the_end(*slices)
        await world.start(steer_devices=scene.fleet.dra)

    async def arrive(self, name, model):
        admin = self._world.admin
        await admin.create(self._scene.requester(name, model))
        (start,) = await eventually(lambda: [x for x in self._binder.starts if x.requester == name])
        return start.path, start.node, annotation(await admin.get("Pod", name), "accelerators")

    async def leave(self, name):
        admin = self._world.admin

        async def is_gone():
            items = [*await admin.items("Pod", "!" + _NODE), *await admin.items("ResourceClaim")]
            return not any(re.match(f"{name}(-|$)", objects.name_of(each)) for each in items)

        await admin.delete("Pod", name, gracePeriodSeconds=0)
        await eventually(is_gone)

    async def steering(self):
        """Returns the idle launchers, their labels, and the GPUs of each steered DeviceClass."""
        pods = self._binder.pods.values()
        launchers = (x for x in pods if label(x, "node-name") and objects.is_ready(x))
        idle = [each for each in launchers if not annotation(each, "requester")]
        labels = ((label(x, "node-name"), name) for x in idle for name in x["metadata"]["labels"])
        return (
            Counter(label(each, "node-name") for each in idle),
            Counter((node, name) for node, name in labels if objects.OURS in name),
            {
                (x["metadata"].get("annotations", {}).get(_ASLEEP, "").partition("/")[2], gpu)
                for x in await self._world.admin.items("DeviceClass")
                for gpu in _gpus(each["cel"]["expression"] for each in x["spec"]["selectors"])
            },
        )


def _gpus(expressions):
    return re.findall(r"GPU-[-\w]+", " ".join(expressions))


@pytest.mark.parametrize("fleet", ["random", "dra"])
async def test_the_simulator_gives_each_start_the_same_path_node_and_gpu(world, fleet):
    """With one instance in a launcher, it does not matter which empty one the binder draws."""
    case, small = Case(STEADY, fleet, "zipf", "on", 1), Fleet("", 3, 3, dra=fleet == "dra")
    scene, paths = Scene(case, world.namespace, small, max_instances=1), Counter()
    simulated = Simulated(scene)
    world.kubelet.poll_seconds = 0.02
    async with binder_running(world, signature_lag=0) as binder:
        real = Real(world, binder, scene)
        await real.set_up()

        async def both_steer_alike():
            await world.clock.advance(5)
            await eventually(real.steering, simulated.steering())

        for number, (_, model) in enumerate(LOADS[case.load].arrivals(case.seed, STARTS)):
            await both_steer_alike()
            path, node, gpu = await real.arrive(f"r{number}", model)
            assert simulated.arrive(f"r{number}", model, node, gpu) == (path, node, gpu)
            paths[path] += 1
            if number >= SERVING_AT_ONCE - 1:
                await both_steer_alike()
                await real.leave(oldest := f"r{number - SERVING_AT_ONCE + 1}")
                simulated.leave(oldest)
    assert paths["hot"] and paths["warm"]
