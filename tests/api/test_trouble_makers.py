"""The means by which other tests make trouble do what they say."""

import asyncio

import pytest

from cache.errors import ApiError
from controller.sandbox.admin import connect
from controller.sandbox.control_plane import control_plane
from controller.sandbox.objects import FMA, node, requester
from tests.support import webhook as hooks
from tests.support.waiting import eventually


def launcher(name, node_name="n1"):
    labels = {"app.kubernetes.io/component": "launcher", FMA + "node-name": node_name}
    return requester(name, node_name, "") | {"metadata": {"name": name, "labels": labels}}


async def test_the_webhook_denies_mutates_and_hangs_in_its_namespace_alone(world):
    other = await world.another_namespace()
    refusal = hooks.deny(429, "busy, request {id}", retry_after=30)
    webhook = await hooks.add_webhook(world, hooks.only_on({"n1"}, refusal))
    with pytest.raises(ApiError, match=r"busy, request \w{8}-") as refused:
        await world.admin.create(launcher("a"))
    assert (refused.value.status, refused.value.retry_after) == (429, 30)
    await world.admin.create(launcher("a", "n2"))
    await other.create(launcher("a"))

    webhook.behaviour = hooks.add_toleration("gpu")
    assert (await world.admin.create(launcher("b")))["spec"]["tolerations"][-1]["key"] == "gpu"

    webhook.behaviour = hooks.hang
    create = asyncio.create_task(world.admin.create(launcher("c")))
    await eventually(lambda: webhook.waiting)
    webhook.behaviour = hooks.strip_label(FMA + "node-name")
    assert FMA + "node-name" not in (await create)["metadata"]["labels"]


async def test_a_restore_takes_versions_back_and_extra_controllers_run_again():
    async with (
        control_plane(controllers=("taint-eviction-controller", "daemonset-controller")) as plane,
        connect(plane.api.kubeconfig(), "restored") as admin,
    ):
        await admin.create_namespace()
        await admin.create(node("n1"))
        await admin.create(requester("early", "n1", "chat"))
        snapshot = plane.snapshot()
        for number in range(100):
            last = await admin.create(requester(f"late-{number}", "n1", "chat"))
        await plane.restore(snapshot)

        assert [pod["metadata"]["name"] for pod in await admin.items("Pod")] == ["early"]
        taints = [{"key": "out", "effect": "NoExecute"}]
        tainted = await admin.patch("Node", "n1", {"spec": {"taints": taints}})
        assert int(tainted["metadata"]["resourceVersion"]) < int(
            last["metadata"]["resourceVersion"]
        )

        async def evicted():
            return "deletionTimestamp" in (await admin.get("Pod", "early"))["metadata"]

        await eventually(evicted)
