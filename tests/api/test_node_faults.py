"""A kubelet that has lost a GPU, with the real scheduler."""

from controller.model.names import FAILED_PREFIX, asleep_label
from controller.sandbox import objects
from controller.sandbox.objects import GPU
from tests.api.test_sandbox import leave, serve
from tests.support.launchers import binder_running
from tests.support.waiting import eventually

NODES = ("n0", "n1", "n2", "n3")


async def test_one_refusal_turns_the_next_requesters_away_from_a_sleeper(world):
    async def nodes_with(label):
        return [pod["spec"]["nodeName"] for pod in await world.admin.items("Pod", label)]

    await world.add_nodes(*NODES, resources={GPU: 1})
    await world.apply(objects.config("vllm"), objects.server_config("a", "vllm"))
    await world.set_count(1)
    await world.start()
    await eventually(world.ready, dict.fromkeys(NODES, 1))
    async with binder_running(world) as binder:
        await serve(world, binder, "first", "a")
        await leave(world, "first")
        (broken,) = await eventually(lambda: nodes_with(asleep_label("a")))
        world.kubelet.lost_a_gpu.add(broken)
        await world.admin.create(objects.gpu_requester("refused", "a", steered=True))
        await eventually(lambda: nodes_with(asleep_label("a", FAILED_PREFIX)), [broken])
        await world.settle()
        await world.restart()
        for number in range(3):
            await serve(world, binder, f"r{number}", "a", steered=True)
    pods = await world.admin.items("Pod")
    failed = [objects.name_of(x) for x in pods if x["status"]["phase"] == "Failed"]
    assert failed == ["refused"]
    for command in (["status"], ["explain", broken]):
        said = " ".join((await world.cli(*command)).stdout.split())
        assert "the node failed a requester (UnexpectedAdmissionError" in said
    assert "NodeFault" in {each["reason"] for each in await world.admin.items("Event")}
