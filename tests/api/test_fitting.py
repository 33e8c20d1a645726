"""Sleepers fit their launcher, node and GPU, on stand-ins that enforce real sizes."""

from functools import partial

import pytest
from structlog.testing import capture_logs

from controller.engine.reconcilers import measurements
from controller.model.names import Ref
from controller.model.quantity import GIB
from controller.sandbox import objects
from controller.state.profiles import SizeSource
from tests.support.chart import install, the
from tests.support.loads import (
    SETTINGS,
    add_node,
    model,
    preloading,
    spare_nodes,
    start,
    states,
    told,
)
from tests.support.trouble import plain_pod
from tests.support.waiting import eventually


def size(world):
    """Returns the GiB that the leader takes a sleeper of `chat` to need, and the source."""
    cluster = world.controller.engine.cluster
    found = cluster.profiles.of(cluster.inventory.server_configs[Ref(world.namespace, "chat")]).size
    return round(found.amount / GIB, 1), found.source


async def as_the_chart(world, **values):
    """Returns a kubeconfig with no more permissions than the chart grants."""
    items, _ = await install(world, **values)
    token = await world.token_for(the(items, "ServiceAccount")["metadata"]["name"])
    return world.plane.api.kubeconfig("chart", token=token)


async def test_a_size_is_bounded_by_the_log_until_the_metrics_api_measures_it(world, monkeypatch):
    monkeypatch.setattr(measurements, "_SETTLING_SECONDS", 0)
    async with preloading(world, gpus=2, kubeconfig=await as_the_chart(world)):
        await world.apply(model("chat", 1, sleep_memory="16Gi"))
        await eventually(partial(spare_nodes, world))
        await world.settle()
        assert size(world) == (32.9, SizeSource.BOUNDED)
        api = await world.serve_metrics()

        async def later():
            await world.clock.advance(1)
            return size(world)

        await eventually(later, (31.3, SizeSource.MEASURED))
        assert len(set(api.asked)) == 1
        asked = len(api.asked)
        await world.restart(**SETTINGS)
        assert (size(world), len(api.asked)) == ((31.3, SizeSource.MEASURED), asked)


async def test_sleepers_that_real_starts_leave_are_trimmed_so_that_the_next_start_fits(world):
    async with preloading(world) as binder:
        await world.set_count(5)
        names = [f"m{number}" for number in range(5)]
        await world.apply(*(model(name, options="--enable-sleep-mode") for name in names))
        await eventually(world.ready, {"n1": 5})
        for name in names:
            await start(world, binder, name, name)
            await world.admin.delete("Pod", name)
            await eventually(lambda name=name: (name, "awake") not in states(binder))
            await world.settle()
        assert (world.hardware.failures, len(states(binder))) == ([], 2)
        assert len(world.stored("delete")) == 3
        await eventually(world.ready, {"n1": 5})


@pytest.mark.parametrize("may_list", [True, False])
async def test_a_spare_moves_when_another_teams_pod_takes_its_gpu(world, may_list):
    kubeconfig = await as_the_chart(world, rbac={"nodePods": may_list})
    with capture_logs() as logs:
        async with preloading(world, kubeconfig=kubeconfig) as binder:
            await world.apply(model("chat", 1))
            await eventually(partial(spare_nodes, world), {"n1"})
            team = await world.another_namespace()
            await team.create(plain_pod("job", resources={"limits": {objects.GPU: "1"}}))
            for _ in range(9):
                await world.after(5)
            if may_list:
                await told(world, "chat", "other workloads hold 1")
                await add_node(world, "n2", 1)
                await eventually(partial(spare_nodes, world), {"n2"})
                assert (await start(world, binder, "first")).path == "hot"
            else:
                assert await spare_nodes(world) == {"n1"}
    warnings = [each for each in logs if "rbac.nodePods" in each["event"]]
    assert len(warnings) == (not may_list)
