"""Scarce memory: who gives way to a requester, and what idle launchers may reserve."""

import pytest

from controller.sandbox.objects import OURS, config, policy, server_config
from tests.support.commands import report, says
from tests.support.launchers import binder_running, bound, deleted, give_a_sleeper, requesting
from tests.support.waiting import eventually
from tests.support.world import CONFIG

BUDGET = OURS + "idle-memory-budget"
HELD_BACK = "fma_populator_launchers_held_back"


def sized(name, memory):
    return config(name, container=requesting(memory=memory))


async def crowded_node(world, launchers, memory, needed, **settings):
    """A 32Gi node with idle launchers of `small`. The model `chat` needs one of `big`."""
    await world.add_nodes("n1", resources={"memory": "32Gi"})
    await world.apply(sized("small", memory), sized("big", needed), server_config("chat", "big"))
    await world.apply(policy("pool", {"small": launchers}))
    await world.start(**settings)
    await eventually(world.ready, {"n1": launchers})
    await world.settle()
    return sorted(await world.names())


async def turned_down(world, name="big"):
    """Until the scheduler has said so, and the controller has acted on it."""

    async def unschedulable():
        pods = await world.launchers(config=name)
        conditions = [each for pod in pods for each in pod["status"].get("conditions", ())]
        return any(each.get("reason") == "Unschedulable" for each in conditions)

    await eventually(unschedulable)
    await world.settle()


# A waiting requester outranks idle launchers


@pytest.mark.parametrize("made_by", ["us", "the binder"])
async def test_an_idle_launcher_gives_way_to_a_requester_and_does_not_fight_back(world, made_by):
    idle = await crowded_node(world, 1, "16Gi", "20Gi")
    await world.stop()
    await world.request("r1")
    if made_by == "the binder":
        async with binder_running(world):
            await eventually(lambda: bound(world))
    await world.start()
    await eventually(lambda: world.ready("big"), {"n1": 1})
    big = await world.names(config="big")
    for _ in range(3):
        await world.after(60)
    assert (await world.names(config="big"), deleted(world)) == (big, idle)


async def test_none_gives_way_until_another_pod_has_left_room_enough(world):
    idle = await crowded_node(world, 1, "16Gi", "20Gi")
    hog = {"name": "hog", "image": "example.test/hog:1"} | requesting(memory="14Gi")
    spec = {"nodeName": "n1", "containers": [hog]}
    other = await world.another_namespace()
    await other.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "hog"}, "spec": spec}
    )
    await world.request("r1")
    await turned_down(world)
    await world.after(60)
    assert deleted(world) == []

    await other.delete("Pod", "hog", gracePeriodSeconds=0)
    await world.after(31)
    await eventually(lambda: world.ready("big"), {"n1": 1})
    assert deleted(world) == idle
    await world.admin.delete("Pod", "r1")
    await eventually(lambda: world.ready("small"), {"n1": 1})


async def test_the_least_valuable_give_way_together_and_no_more_than_needed(world):
    valued, *empty = await crowded_node(world, 3, "8Gi", "20Gi")
    await give_a_sleeper(world, valued)
    await world.settle()
    world.kubelet.reaping = False
    await world.request("r1")
    await eventually(lambda: sorted(deleted(world)), empty)
    await world.restart()
    await world.after(20)
    world.kubelet.reaping = True
    await eventually(lambda: world.ready("big"), {"n1": 1})
    await world.after(60)
    assert sorted(deleted(world)) == empty


async def test_only_a_launcher_that_holds_what_is_lacking_gives_way(world):
    card = {"resources": {"limits": {"example.test/card": 1}}}
    await world.add_nodes("n1", resources={"example.test/card": 1})
    await world.apply(config("holder", container=card), config("big", container=card))
    await world.apply(config("bystander"), server_config("chat", "big"))
    await world.apply(policy("pool", {"holder": 1, "bystander": 1}))
    await world.start()
    await eventually(world.ready, {"n1": 2})
    (holder,) = await world.names(config="holder")
    await give_a_sleeper(world, holder)
    await world.request("r1")
    await eventually(lambda: world.ready("big"), {"n1": 1})
    assert deleted(world) == [holder]


@pytest.mark.parametrize(("needed", "one_is_bound"), [("40Gi", False), ("24Gi", True)])
async def test_none_gives_way_if_that_could_not_make_room(world, needed, one_is_bound):
    launchers = await crowded_node(world, 2, "12Gi", needed)
    if one_is_bound:
        await world.apply(server_config("other", "small"))
        await world.bind(launchers[0], await world.request("r0", model="other"))
    await world.request("r1")
    await turned_down(world)
    await world.after(60)
    assert deleted(world) == []


@pytest.mark.parametrize("allowed", [False, True])
async def test_another_namespace_gives_way_only_if_that_is_allowed(world, allowed):
    other = await world.another_namespace()
    settings = {"reclaim_across_namespaces": True} if allowed else {}
    idle = await crowded_node(
        world, 1, "16Gi", "20Gi", namespaces=tuple(world.namespaces), **settings
    )
    for item in (sized("big", "20Gi"), server_config("chat", "big")):
        await other.apply(item)
    # The helpers of `world` now act and look in the other namespace.
    world.admin = other
    await world.request("r1")
    if allowed:
        await eventually(world.ready, {"n1": 1})
    else:
        await turned_down(world)
    await world.after(60)
    assert deleted(world) == (idle if allowed else [])


async def test_another_launcher_is_created_beside_a_stuck_one_that_a_requester_waits_on(world):
    world.kubelet.starting = False
    await world.add_nodes("n1")
    await world.apply(config("vllm"), server_config("chat", "vllm"))
    await world.set_count(1)
    await world.start(replace_backoff=1000, replace_backoff_max=1000)

    async def scheduled():
        return [pod for pod in await world.launchers() if "nodeName" in pod["spec"]]

    await eventually(scheduled)
    await world.after(451)
    assert len(world.stored("create")) == 1
    await world.request("r1")
    await eventually(lambda: len(world.stored("create")) > 1)
    await world.settle()
    writes = [call.verb for call in world.calls() if call.stored and call.verb != "patch"]
    assert writes[:2] == ["create", "create"]
    # Our clock runs ahead of the server's, so each new one is overdue too. The backoff ends that.
    assert writes.count("create") <= 3


# The idle memory budget


async def two_configs_of_4gi(world, *nodes):
    await world.add_nodes(*nodes, resources={"memory": "32Gi"})
    await world.apply(sized("a", "4Gi"), sized("b", "4Gi"), policy("pool", {"a": 4, "b": 4}))


async def set_budget(world, budget, node="n1"):
    await world.admin.patch("Node", node, {"metadata": {"annotations": {BUDGET: budget}}})


async def shares(world):
    return await world.counts("a"), await world.counts("b")


async def test_configs_share_the_budget_and_a_nodes_annotation_overrides_it(our_world):
    world = our_world
    await two_configs_of_4gi(world, "n1", "own")
    await set_budget(world, "9Gi", "own")
    replica = world.spawn("--idle-memory-budget=55%")
    await eventually(lambda: shares(world), ({"n1": 2, "own": 1},) * 2)
    await eventually(lambda: replica.metric(HELD_BACK), 10)

    async def verdict():
        status = await world.status(CONFIG, "a")
        warned = "idle memory budget" in " | ".join(status.get("warnings", ()))
        return status["wanted"], status["ready"], status["conditions"][0]["status"], warned

    await eventually(verdict, (3, 3, "True", True))
    assert (len(world.stored("create")), deleted(world)) == (6, [])


async def test_the_commands_say_what_the_budget_holds_back(world):
    await two_configs_of_4gi(world, "n1")
    await set_budget(world, "55%")
    assert (await report(world, "plan"))["create"] == 4
    await world.start()
    await eventually(world.ready, {"n1": 4})
    found = await report(world, "status")
    assert (found["ready"], [pool["wanted"] for pool in found["pools"]]) == (True, [2, 2])
    for command in (("status",), ("explain", "n1"), ("plan",)):
        assert await says(world, "idle memory budget", *command), command


async def test_namespaces_share_the_budget_before_their_configs_do(world):
    other = await world.another_namespace()
    await two_configs_of_4gi(world, "n1")
    await set_budget(world, "17Gi")
    for item in (sized("c", "4Gi"), policy("pool", {"c": 4})):
        await other.apply(item)
    await world.restart(namespaces=tuple(world.namespaces))
    assert await shares(world) == ({"n1": 1}, {"n1": 1})
    assert len(await other.items("Pod")) == 2


async def test_a_lowered_budget_keeps_the_launchers_with_sleepers(world):
    *_, first, second = await crowded_node(world, 4, "4Gi", "4Gi")
    await give_a_sleeper(world, first, second)
    await world.settle()
    await set_budget(world, "9Gi")
    await eventually(world.names, {first, second})
    await eventually(lambda: world.metric(HELD_BACK), 2)
    await set_budget(world, None)
    await eventually(world.ready, {"n1": 4})


async def test_the_budget_caps_neither_demand_nor_bound_launchers(world):
    await crowded_node(world, 2, "4Gi", "20Gi")
    await set_budget(world, "5Gi")
    await eventually(world.counts, {"n1": 1})
    waiting = await world.request("r1")
    await eventually(lambda: world.ready("big"), {"n1": 1})
    await world.bind(*await world.names(config="big"), waiting)
    await world.after(60)
    assert await world.counts("small") == await world.counts("big") == {"n1": 1}


async def test_a_bad_budget_on_a_node_is_reported_and_deletes_nothing(world):
    await crowded_node(world, 2, "4Gi", "4Gi")
    await set_budget(world, "plenty")

    async def events():
        found = await world.admin.within("").items("Event")
        return [each for each in found if each["reason"] == "InvalidNodeAnnotation"]

    assert BUDGET in (await eventually(events))[0]["message"]
    assert BUDGET in " | ".join((await report(world, "explain", "n1"))["warnings"])
    await world.after(3600)
    assert deleted(world) == []
