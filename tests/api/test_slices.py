"""GPUs that a DRA driver lists in ResourceSlices."""

import math

from controller.sandbox.objects import config, resource_slice
from tests.support.commands import report
from tests.support.proxy import refuse
from tests.support.waiting import eventually

PER_GPU = {"annotations": {"count-per": "accelerator.fma.llm-d.ai/gpu"}}


async def two_nodes(world):
    """`dra` has 4 GPUs only in a slice. `both` has the same 2 in a slice and in allocatable."""
    await world.add_nodes("dra")
    await world.add_nodes("both", resources={"nvidia.com/gpu": 2})
    await world.apply_until_the_end(resource_slice("dra", 4), resource_slice("both", 2))
    await world.apply(config("vllm"))
    await world.set_count(1, **PER_GPU)


async def test_count_per_counts_the_gpus_in_slices_and_no_card_twice(world):
    await two_nodes(world)
    assert (await report(world, "plan"))["create"] == 6
    await world.start()
    await eventually(world.ready, {"dra": 4, "both": 2})
    await world.apply(resource_slice("dra", 5))
    await eventually(world.ready, {"dra": 5, "both": 2})
    await world.restart()
    assert (len(world.stored("create")), world.calls("delete")) == (7, [])


async def test_without_permission_to_read_slices_only_allocatable_counts(world):
    await two_nodes(world)
    proxy = await world.proxy()
    proxy.inject(refuse(403, "Forbidden"), None, "resourceslices", times=math.inf)
    await world.start(proxy.kubeconfig)
    await eventually(world.ready, {"both": 2})
    assert proxy.seen("list", "resourceslices")
    assert (await world.errors(), world.controller.problems()) == ("", [])
