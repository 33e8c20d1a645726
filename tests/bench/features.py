"""Turns on a total, ResourceSlices and a staged rollout in a filled fleet."""

import asyncio
from functools import partial

from controller.model import names
from controller.sandbox import objects
from controller.sandbox.admin import concurrently
from controller.sandbox.kubelet import started_status
from tests.bench import fleet
from tests.bench.arrivals import PATH, arrivals, start_launchers
from tests.support.waiting import eventually

STAGED, TOTALLED = 2, 3
"""The numbers of two configs."""


async def turn_on(admin, nodes):
    """Returns the number of staged Pods, once all are made and each node is labelled as warm."""
    slices = (objects.resource_slice(fleet.node_name(number), 8) for number in range(nodes))
    await concurrently(partial(admin.create, each) for each in slices)
    pools = [f"pool-{pool}" for pool in fleet.pools_of(TOTALLED)]
    selected = [{"key": "example.test/pool", "operator": "In", "values": pools}]
    counts, total = {f"config-{TOTALLED}": fleet.PER_KEY}, {"total": str(nodes // 2)}
    await admin.create(objects.policy("total", counts, expressions=selected, annotations=total))
    # The replacements of earlier steps have no status yet.
    await start_launchers(admin, "status.phase=Pending")
    staged = await _stage(admin, nodes)

    async def warm_nodes():
        await asyncio.sleep(1)
        return len(await admin.items("Pod", f"{objects.LAUNCHERS},{names.WARM}"))

    await eventually(warm_nodes, nodes, seconds=300)
    await asyncio.sleep(6)
    return staged


async def _stage(admin, nodes):
    live = f"config-{STAGED}"
    count = fleet.PER_KEY * sum(config == live for _, config in fleet.keys(nodes))
    item = fleet.config(STAGED)
    item["spec"]["podTemplate"]["spec"]["containers"][0]["image"] += "-next"
    options = {names.NEXT_FOR: live, names.MAX_SURGE: "100%"}
    item["metadata"] = {"name": "next", "annotations": options}
    selector = f"{names.CONFIG_NAME}={live}"
    # Nothing is staged beside a launcher that is not scheduled.
    await concurrently(partial(_schedule, admin, x) for x in await admin.items("Pod", selector))
    async with arrivals(admin, selector) as found:
        await admin.create(item)
        for _ in range(count):
            _, (pod,) = await found.next()
            await _schedule(admin, pod)
            path = f"{PATH}/{objects.name_of(pod)}/status"
            await admin.client.request("PATCH", path, {"status": started_status(pod)})
    return count


async def _schedule(admin, pod):
    name = objects.name_of(pod)
    binding = {"metadata": {"name": name}, "target": {"name": objects.label(pod, "node-name")}}
    await admin.client.request("POST", f"{PATH}/{name}/binding", binding)
