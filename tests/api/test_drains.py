"""The tools that empty nodes: the real kubectl drain, eviction and disruption controllers."""

import json
import re

import pytest

from controller.cli.demo.command import launcher_for
from controller.sandbox.objects import annotation, config
from tests.support.commands import report, says
from tests.support.evictions import evict
from tests.support.launchers import deleted, with_options
from tests.support.waiting import eventually
from tests.support.world import CONFIG, name_of, world_on

UPGRADE = "nvidia.com/gpu-driver-upgrade-state"
LEAVING_STATES = (
    *("cordon-required", "wait-for-jobs-required", "pod-deletion-required"),
    *("drain-required", "pod-restart-required", "validation-required"),
)
TOLERATES_ALL = [{"operator": "Exists"}]


@pytest.fixture
async def world(evicting_plane):
    async with world_on(evicting_plane) as world:
        yield world


async def drain(world, *flags, timeout="50s"):
    return await world.kubectl("drain", "n1", "--ignore-daemonsets", f"--timeout={timeout}", *flags)


async def set_labels(world, node, labels):
    await world.admin.patch("Node", node, {"metadata": {"labels": labels}})


async def set_taint(world, node, key, effect="NoSchedule"):
    await world.admin.patch("Node", node, {"spec": {"taints": [{"key": key, "effect": effect}]}})


async def owner_flags(world):
    return {
        name_of(pod): [owner.get("controller") for owner in pod["metadata"]["ownerReferences"]]
        for pod in await world.launchers()
        if "ownerReferences" in pod["metadata"]
    }


async def hashes(world):
    names = ("launcher-config-hash", "launcher-populator-template-hash")
    return {name_of(p): [annotation(p, name) for name in names] for p in await world.launchers()}


# kubectl drain


async def test_a_plain_drain_empties_the_node_until_it_is_uncordoned(world):
    await world.warm_pool(2, ("n1", "n2"))
    drained = await drain(world)
    assert drained.returncode == 0, drained.stderr
    await world.after(600)
    assert await world.counts() == {"n2": 2}
    await world.kubectl("uncordon", "n1")
    await eventually(world.ready, {"n1": 2, "n2": 2})


async def test_a_drained_node_stays_empty_though_the_template_tolerates_everything(world):
    await world.warm_pool(2, config=config("vllm", tolerations=TOLERATES_ALL))
    drained = await drain(world, "--force")
    assert drained.returncode == 0, drained.stderr
    await world.after(600)
    assert (await world.counts(), len(world.stored("create"))) == ({}, 2)
    assert await says(world, "cordoned", "explain", "n1")


# Taints and evictions


async def test_only_a_toleration_that_names_a_cordon_or_a_removal_taint_opens_the_node(world):
    keys = {
        "cordoned": "node.kubernetes.io/unschedulable",
        "autoscaler": "ToBeDeletedByClusterAutoscaler",
        "karpenter": "karpenter.sh/disrupted",
    }
    await world.add_nodes(*keys, "other")
    await world.kubectl("cordon", "cordoned")
    await set_taint(world, "autoscaler", keys["autoscaler"])
    await set_taint(world, "karpenter", keys["karpenter"])
    await set_taint(world, "other", "example.test/dedicated")
    await world.apply(config("vllm", tolerations=TOLERATES_ALL))
    await world.set_count(1)
    await world.restart()
    assert await world.counts() == {"other": 1}

    named = [{"key": key, "operator": "Exists"} for key in keys.values()]
    await world.apply(config("vllm", tolerations=TOLERATES_ALL + named))
    await eventually(world.ready, dict.fromkeys((*keys, "other"), 1))


async def test_no_launcher_is_put_back_under_a_taint_that_it_tolerates_only_for_a_while(world):
    key = "example.test/unhealthy"
    toleration = {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 2}
    warm = await world.warm_pool(2, config=config("vllm", tolerations=[toleration]))
    await set_taint(world, "n1", key, "NoExecute")

    async def left():
        return warm & await world.names()

    await eventually(left, set())
    await world.after(600)
    assert len(world.stored("create")) == 2
    for command in (("status",), ("explain", "n1"), ("plan",)):
        assert await says(world, key, *command), command


async def test_evictions_feed_the_backoff(world):
    await world.warm_pool(1, replace_backoff=1000, replace_backoff_max=1000)

    async def evict_one():
        await eventually(world.ready, {"n1": 1})
        (name,) = await world.names()
        await evict(world.admin, name)
        await world.settle()
        return await world.counts()

    assert await evict_one() == {"n1": 1}
    assert await evict_one() == {}
    await world.after(1000)
    await eventually(world.ready, {"n1": 1})


# Driver upgrades and other labels


async def test_idle_launchers_leave_for_a_driver_upgrade_and_return(world):
    """Each node is named for the state that it gets."""
    staying = ("upgrade-required", "upgrade-done")
    nodes = (*LEAVING_STATES, *staying)
    await world.warm_pool(2, nodes)
    busy = "pod-deletion-required"
    serving = min(await world.names(busy))
    await world.bind(serving, await world.request("r1", busy))
    for state in nodes:
        await set_labels(world, state, {UPGRADE: state})
    await eventually(world.counts, dict.fromkeys(staying, 2) | {busy: 1})
    await world.after(600)
    assert (await world.names(busy), len(world.stored("create"))) == ({serving}, 16)

    for state in LEAVING_STATES:
        await set_labels(world, state, {UPGRADE: "upgrade-done"})
    await eventually(world.ready, dict.fromkeys(nodes, 2))


async def test_explain_and_plan_name_a_driver_upgrade(world):
    await world.warm_pool(2)
    await world.stop()
    await set_labels(world, "n1", {UPGRADE: "pod-deletion-required"})
    planned, explained = await report(world, "plan"), await report(world, "explain", "n1")
    assert planned["delete"] == 2
    for found in (planned, explained):
        assert re.search("driver.upgrade", json.dumps(found))


async def test_users_add_drain_labels_of_their_own(world):
    await world.warm_pool(1, ("now", "later", "retired", "upgrading"))
    await world.stop()
    await set_labels(world, "now", {"example.test/repair": "now"})
    await set_labels(world, "later", {"example.test/repair": "later"})
    await set_labels(world, "retired", {"example.test/retired": "anything"})
    await set_labels(world, "upgrading", {UPGRADE: "drain-required"})
    kept = await world.names("later")
    flag = "--drain-labels=example.test/repair=now,example.test/retired"
    assert await says(world, "example.test/repair", "explain", "now", flag)
    world.spawn(flag)
    await eventually(world.names, kept)


@pytest.mark.parametrize(
    ("flag", "value", "example"),
    [("--drain-labels", "not a label", r"\w=\w"), ("--idle-memory-budget", "lots", r"\d(%|Gi)")],
)
async def test_a_bad_setting_exits_2_with_its_name_and_an_example(world, flag, value, example):
    replica = world.spawn(f"{flag}={value}")
    await eventually(lambda: replica.exit_code, 2)
    said = replica.log.read_text()
    assert flag in said
    assert value in said
    assert re.search(example, said)


# Autoscalers


async def test_allow_scale_down_marks_old_and_new_launchers_and_replaces_none(world):
    async def marked():
        found = set()
        for pod in await world.launchers():
            notes = pod["metadata"]["annotations"]
            cost = int(notes.get("controller.kubernetes.io/pod-deletion-cost", 0))
            daemon = notes.get("cluster-autoscaler.kubernetes.io/daemonset-pod")
            if daemon == "true" and cost <= -(2**27):
                found.add(name_of(pod))
        return found

    warm = await world.warm_pool(2)
    assert await marked() == set()
    await world.apply(with_options(config("vllm"), allow_scale_down="true"))
    await eventually(marked, warm)
    await world.set_count(3)
    await eventually(world.ready, {"n1": 3})
    await eventually(marked, await world.names())
    assert len(set(map(tuple, (await hashes(world)).values()))) == 1

    # The autoscaler would take one that serves for a DaemonSet's, and disregard its budget.
    serving, everyone = min(warm), await world.names()
    await world.bind(serving, await world.request("r1"))
    awake = {"metadata": {"labels": {"dual-pods.llm-d.ai/sleeping": "false"}}}
    await world.admin.patch("Pod", serving, awake)
    await eventually(marked, everyone - {serving})
    await world.bind(serving, None)
    await eventually(marked, everyone)
    assert deleted(world) == []


# The owner flag

UNSTEERED = with_options(config("vllm"), steer="false")


async def test_a_new_launcher_has_a_controller_and_still_the_binders_hash(world):
    (name,) = await world.warm_pool(1, config=UNSTEERED)
    assert await owner_flags(world) == {name: [True]}
    assert world.calls("patch") == []
    theirs = launcher_for(await world.admin.get(CONFIG, "vllm"), "n1")
    assert theirs["metadata"]["ownerReferences"][0]["controller"] is False
    assert (await hashes(world))[name][0] == annotation(theirs, "launcher-config-hash")


async def test_the_flag_is_flipped_once_on_existing_launchers_and_no_owner_is_put_back(world):
    orphan, serving, idle = sorted(
        await world.warm_pool(3, config=UNSTEERED, controller_owner=False)
    )
    assert await owner_flags(world) == {name: [False] for name in (orphan, serving, idle)}
    await world.bind(serving, await world.request("r1"))
    await world.admin.patch("Pod", orphan, {"metadata": {"ownerReferences": None}})
    before = await hashes(world)

    await world.restart()
    await eventually(lambda: owner_flags(world), {serving: [True], idle: [True]})
    await world.after(600)
    await world.restart()
    patches = world.stored("patch")
    assert sorted(call.name for call in patches) == [serving, idle]
    assert all("resourceVersion" in json.dumps(call.request) for call in patches)
    assert (await hashes(world), deleted(world)) == (before, [])


async def test_flipping_the_flag_delays_no_repair(world):
    await world.warm_pool(5, [f"n{number}" for number in range(8)], controller_owner=False)
    await world.stop()
    proxy = await world.proxy()

    async def lose_a_launcher(request, forward):
        """While the only writer is busy with the first patch."""
        reply = await forward()
        await world.admin.delete("Pod", min(await world.names()), gracePeriodSeconds=0)
        await eventually(lambda: world.metric("fma_populator_launchers_ready"), 39)
        return reply

    async def flipped():
        return list((await owner_flags(world)).values()).count([True])

    proxy.inject(lose_a_launcher, "patch", "pods")
    await world.start(proxy.kubeconfig, max_in_flight=1)
    await eventually(flipped, 40)
    (repair,) = proxy.seen("create", "pods")
    assert sum(patch.at < repair.at for patch in proxy.seen("patch", "pods")) == 1
