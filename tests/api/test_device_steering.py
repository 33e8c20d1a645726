"""Steered DeviceClasses, as the real API server compiles them and the real scheduler runs them."""

import math

import pytest
from structlog.testing import capture_logs

from controller.allocation.device_offers import selecting
from controller.model.names import WRITER
from controller.sandbox import objects
from controller.sandbox.objects import GPU_DRIVER, annotation, gpu_uuid
from tests.api.test_hot_starts import binder, visit
from tests.api.test_sandbox import leave, serve
from tests.support.chart import install, the
from tests.support.proxy import refuse
from tests.support.waiting import eventually

__all__ = ["binder"]

GPUS = [gpu_uuid("n1", index) for index in range(3)]
UNCROWDED = {"uncrowded": "true"}


async def selects(world, name, *gpus):
    async def selectors():
        return (await world.admin.get("DeviceClass", name))["spec"]["selectors"]

    await eventually(selectors, [{"cel": {"expression": selecting(gpus)}}])


async def add_gpus(world):
    await world.add_nodes("n1")
    await world.apply_until_the_end(objects.resource_slice("n1", len(GPUS)))
    await world.apply(objects.config("vllm"))
    await world.set_count(1)


def odd_devices(driver, attributes):
    item = objects.resource_slice("n1", 0)
    item["metadata"]["name"] = item["spec"]["pool"]["name"] = f"a-{driver}"
    item["spec"] |= {"driver": driver, "devices": [{"name": "odd", "attributes": attributes}]}
    return item


async def test_with_the_charts_permissions_a_model_returns_to_its_gpu(world, binder):
    await add_gpus(world)
    foreign = objects.device_class("foreign", UNCROWDED | {"writer": "v1 other/release"})
    await world.apply_until_the_end(
        odd_devices("nic.example.test", {"uuid": {"string": GPUS[0]}}),
        odd_devices(GPU_DRIVER, {"type": {"string": "channel"}}),
        objects.device_class(),
        objects.device_class("uncrowded", UNCROWDED),
        foreign,
        *(objects.device_class(name, {"asleep": f"{world.namespace}/{name}"}) for name in "ab"),
    )
    await world.apply(*(objects.claim_template(m, [m, "uncrowded", GPU_DRIVER]) for m in "ab"))
    _, start = await install(world, settings={"steer-devices": True})
    replica = start()
    await eventually(world.ready, {"n1": 1})
    await selects(world, "uncrowded", *GPUS)

    await visit(world, binder, "r1", "a", claim_template="a", steered=True)
    await selects(world, "a", GPUS[0])
    await selects(world, "uncrowded", *GPUS[1:])
    await visit(world, binder, "r2", "b", claim_template="b", steered=True)
    await selects(world, "b", GPUS[1])
    assert (await serve(world, binder, "r3", "b", claim_template="b", steered=True)).path == "hot"
    assert annotation(await world.admin.get("Pod", "r3"), "accelerators") == GPUS[1]
    await selects(world, "a")
    await leave(world, "r3")
    await selects(world, "a", GPUS[0])

    await selects(world, "foreign")
    assert replica.log.read_text().count("DeviceClass foreign is left alone") == 1
    notes = (await world.admin.get("DeviceClass", "a"))["metadata"]["annotations"]
    assert notes[WRITER] == f"v1 {world.namespace}/launcher-populator"


async def test_the_server_takes_the_longest_selector(world):
    expression = selecting(gpu_uuid("n1", index) for index in range(1000))
    item = objects.device_class("longest")
    item["spec"]["selectors"] = [{"cel": {"expression": expression}}]
    assert (await world.admin.create(item, dryRun="All"))["spec"] == item["spec"]


@pytest.mark.parametrize(
    ("code", "resource", "cause"),
    [(404, "deviceclasses", "needs Kubernetes 1.34"), (403, "resourceslices", "403")],
)
async def test_a_missing_api_turns_off_device_steering_alone(world, code, resource, cause):
    await add_gpus(world)
    await world.apply_until_the_end(objects.device_class("uncrowded", UNCROWDED))
    proxy = await world.proxy()
    proxy.inject(refuse(code), None, resource, times=math.inf)
    replica = world.spawn("--steer-devices", kubeconfig=proxy.kubeconfig)
    await eventually(lambda: world.admin.items("Pod", f"{objects.OURS}warm"))
    await eventually(replica.ready)
    await eventually(lambda: len(proxy.seen("list", resource)) > 1)
    lines = replica.log.read_text().splitlines()
    (warning,) = (line for line in lines if '"warning"' in line or '"error"' in line)
    assert "device steering is off" in warning
    assert cause in warning
    assert not proxy.seen("patch", "deviceclasses")


async def test_without_the_permission_to_patch_there_is_one_warning_until_it_is_granted(world):
    await add_gpus(world)
    await world.apply_until_the_end(*(objects.device_class(name, UNCROWDED) for name in "ab"))
    items, _ = await install(world, settings={"steer-devices": True})
    role = the(items, "ClusterRole")
    rules = [rule | {"verbs": sorted({*rule["verbs"]} - {"patch"})} for rule in role["rules"]]
    await world.apply(role | {"rules": rules})
    token = await world.token_for(the(items, "ServiceAccount")["metadata"]["name"])
    with capture_logs() as logs:
        await world.start(world.plane.api.kubeconfig("chart", token=token), steer_devices=True)
        await eventually(world.ready, {"n1": 1})
        for _ in range(3):
            await world.after(10)
        await world.apply(role)
        await world.after(10)
        await selects(world, "b", *GPUS)
    (warning,) = (each["event"] for each in logs if each["log_level"] == "warning")
    assert "device steering is off: we may not patch deviceclasses" in warning


async def test_a_class_that_admission_refuses_holds_up_no_other(world):
    await add_gpus(world)
    await world.apply_until_the_end(*(objects.device_class(name, UNCROWDED) for name in "ab"))
    version = (await world.admin.get("DeviceClass", "a"))["metadata"]["resourceVersion"]
    proxy = await world.proxy()
    proxy.inject(
        refuse(422),
        "patch",
        "deviceclasses",
        times=math.inf,
        when=lambda request: f'"{version}"'.encode() in request.body,
    )
    await world.start(proxy.kubeconfig, steer_devices=True)
    await selects(world, "b", *GPUS)
    await selects(world, "a")
