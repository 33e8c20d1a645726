"""Where launchers may go, as judged by the real scheduler."""

import pytest

from controller.cli.demo.command import launcher_for
from controller.sandbox.objects import HOSTNAME, OURS, annotation, config, policy
from tests.support.waiting import eventually
from tests.support.world import CONFIG

LONG_NAME = "gpu-" + "a" * 50 + "." + "b" * 26 + ".internal"


@pytest.mark.parametrize(
    ("name", "hostname"), [("n1.example.internal", "n1"), (LONG_NAME, "n1"), (LONG_NAME, None)]
)
async def test_launchers_reach_a_node_whose_hostname_label_is_not_its_name(world, name, hostname):
    assert len(LONG_NAME) == 90
    await world.add_nodes(name, labels={HOSTNAME: hostname, "pool": "yes"})
    await world.add_nodes("twin", resources={"cpu": 640}, labels={HOSTNAME: "n1"})
    terms = [{"matchExpressions": [{"key": k, "operator": "DoesNotExist"}]} for k in "ab"]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    await world.apply(config("vllm", affinity={"nodeAffinity": required}))
    await world.set_count(3, labels={"pool": "yes"})
    await world.start()
    await eventually(world.ready, {name: 3})
    await world.restart()

    creates = world.stored("create")
    assert len(creates) == 3
    assert all("nodeName" not in call.request["spec"] for call in creates)
    binders = launcher_for(await world.admin.get(CONFIG, "vllm"), name)
    hashes = {annotation(call.response, "launcher-config-hash") for call in creates}
    assert hashes == {annotation(binders, "launcher-config-hash")}


async def test_a_hostname_mismatch_is_warned_of(world):
    await world.add_nodes("n1.example.internal", labels={HOSTNAME: "n1"})
    await world.apply(config("vllm"))
    await world.set_count(2)
    await world.start()
    (event,) = await eventually(lambda: world.events("HostnameMismatch"))
    assert "binder creates will not schedule there" in event["message"]


@pytest.mark.parametrize(
    "spec",
    [
        {"unschedulable": True},
        {"taints": [{"key": "maintenance", "effect": "NoSchedule"}]},
        {"taints": [{"key": "maintenance", "value": "now", "effect": "NoExecute"}]},
    ],
)
async def test_a_closed_node_keeps_its_launchers_and_gets_no_more(world, spec):
    warm = await world.warm_pool(1)
    await world.admin.patch("Node", "n1", {"spec": spec})
    await world.settle()
    await world.set_count(3)
    await world.settle()
    assert await world.names() == warm
    assert world.metric("fma_populator_launchers_blocked") == 2
    await world.admin.patch("Node", "n1", {"spec": dict.fromkeys(spec)})
    await eventually(world.ready, {"n1": 3})


async def test_a_node_that_is_being_deleted_gets_no_more(world):
    warm = await world.warm_pool(1)
    await world.admin.patch("Node", "n1", {"metadata": {"finalizers": ["example.test/hold"]}})
    await world.admin.delete("Node", "n1")
    await world.settle()
    await world.set_count(2)
    await world.settle()
    names = await world.names()
    await world.admin.patch("Node", "n1", {"metadata": {"finalizers": None}})
    assert names == warm
    await eventually(world.counts, {})


async def test_a_deleted_node_leaves_only_bound_launchers_behind(world):
    bound = min(await world.warm_pool(2))
    await world.bind(bound, await world.request("r1"))
    await world.set_allocatable("n1", {"pods": 3})
    await world.set_count(4)
    await eventually(world.counts, {"n1": 4})
    await world.stop()
    await world.admin.delete("Node", "n1")
    await world.start()
    await eventually(world.names, {bound})


async def test_a_toleration_that_admission_adds_is_counted(world):
    await world.add_nodes("n1", resources={"nvidia.com/gpu": 8})
    taint = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
    await world.admin.patch("Node", "n1", {"spec": {"taints": [taint]}})
    limits = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
    await world.apply(config("vllm", container=limits), config("plain"))
    await world.apply(policy("pool", {"vllm": 2, "plain": 2}))
    await world.start()
    await eventually(lambda: world.ready("vllm"), {"n1": 2})
    await world.settle()
    assert await world.counts("plain") == {}


async def test_the_drain_annotation_removes_idle_launchers_until_it_is_lifted(world):
    bound = min(await world.warm_pool(3))
    await world.bind(bound, await world.request("r1"))
    await world.admin.patch("Node", "n1", {"metadata": {"annotations": {OURS + "drain": "true"}}})
    await world.request("r2")
    await world.settle()
    assert await world.names() == {bound}
    await world.admin.patch("Node", "n1", {"metadata": {"annotations": {OURS + "drain": None}}})
    await eventually(world.ready, {"n1": 3})
