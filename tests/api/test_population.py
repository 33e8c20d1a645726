"""How many launchers there are: the larger of policy and demand."""

from itertools import permutations

import pytest

from controller.cli.demo.command import launcher_for
from controller.sandbox.objects import (
    FMA,
    annotation,
    config,
    node,
    policy,
    requester,
    server_config,
)
from tests.support.proxy import first_do
from tests.support.waiting import eventually
from tests.support.world import CONFIG, POLICY, name_of


async def test_overlapping_policies_give_the_largest_count_for_each_config(world):
    await world.add_nodes("small", labels={"size": "small"})
    await world.add_nodes("big", labels={"size": "big"})
    await world.apply(
        config("a"),
        config("b"),
        policy("all", {"a": 2, "b": 1}),
        policy("big", {"a": 3}, {"size": "big"}),
        policy("fewer", {"a": 1}, expressions=[{"key": "size", "operator": "Exists"}]),
    )
    await world.start()
    await eventually(lambda: world.ready("a"), {"small": 2, "big": 3})
    await eventually(lambda: world.ready("b"), {"small": 1, "big": 1})
    await world.settle()
    assert len(world.stored("create")) == 7

    await world.admin.delete(POLICY, "all")
    await eventually(world.counts, {"small": 1, "big": 3})


async def test_ranges_compare_exactly_across_units(world):
    for name, memory, cpu in (
        ("at-min", "1536Mi", "2"),
        ("below-min", "1610612735", "2"),
        ("at-max", "2G", "4000m"),
        ("above-max", "2Gi", "2"),
        ("too-much-cpu", "1.75Gi", "4001m"),
    ):
        await world.add_nodes(name, resources={"memory": memory, "cpu": cpu})
    ranges = {"memory": {"min": "1.5Gi", "max": "2e9"}, "cpu": {"max": 4}}
    await world.apply(config("vllm"), policy("pool", {"vllm": 1}, ranges=ranges))
    await world.start()
    await world.settle()
    assert await world.counts() == {"at-min": 1, "at-max": 1}


async def test_nodes_that_join_get_launchers_and_nodes_that_leave_lose_them(world):
    await world.warm_pool(2)
    await world.add_nodes("n2")
    await eventually(world.ready, {"n1": 2, "n2": 2})
    await world.admin.delete("Node", "n1")
    await eventually(world.counts, {"n2": 2})


async def test_demand_raises_the_count_above_the_policy_and_lets_it_fall(world):
    await world.warm_pool(1, ("n1", "n2"))
    for name in ("r1", "r2", "r3"):
        await world.request(name)
    await eventually(world.ready, {"n1": 3, "n2": 1})
    await world.finish("r1", "Succeeded")
    await eventually(world.counts, {"n1": 2, "n2": 1})
    world.kubelet.reaping = False
    await world.admin.delete("Pod", "r2")
    await eventually(world.counts, {"n1": 1, "n2": 1})


async def test_a_bound_requester_counts_for_its_launchers_config(world):
    (launcher,) = await world.warm_pool(1)
    await world.apply(config("other"))
    await world.bind(launcher, await world.request("r1"))
    await world.settle()
    await world.apply(server_config("chat", "other"))
    await world.settle()
    assert await world.names() == {launcher}
    await world.request("r2")
    await eventually(lambda: world.counts("other"), {"n1": 1})


@pytest.mark.parametrize("order", list(permutations(range(5)))[::17])
async def test_objects_may_arrive_in_any_order(world, order):
    items = (
        node("n1"),
        config("vllm"),
        policy("pool", {"vllm": 1}),
        server_config("chat", "vllm"),
        None,
    )
    await world.start()
    for index in order:
        for item in [items[index]] if items[index] else [requester(r, "n1", "chat") for r in "ab"]:
            await world.admin.create(item)
        await world.settle()
    assert await world.counts() == {"n1": 2}
    assert (len(world.stored("create")), len(world.stored("delete"))) == (2, 0)
    await eventually(world.errors, "")


async def test_a_bind_that_races_a_delete_wins(world):
    proxy = await world.proxy()
    (launcher,) = await world.warm_pool(1, kubeconfig=proxy.kubeconfig)
    pod = {"metadata": {"uid": "some-uid", "name": "r1"}}
    proxy.inject(first_do(lambda _: world.bind(launcher, pod)), "delete", "pods")
    await world.set_count(0)
    await world.settle()
    assert [call.code for call in world.calls("delete")] == [409]
    assert await world.names() == {launcher}


async def test_an_irrelevant_update_still_refreshes_the_delete_precondition(world):
    (launcher,) = await world.warm_pool(1)
    updated = await world.admin.patch("Pod", launcher, {"metadata": {"labels": {"a": "b"}}})
    await world.settle()
    await world.set_count(0)
    await world.settle()
    (call,) = world.calls("delete")
    assert call.request["preconditions"] == {
        field: updated["metadata"][field] for field in ("uid", "resourceVersion")
    }


async def test_a_launcher_that_the_binder_created_makes_ours_surplus(world):
    await world.add_nodes("n1")
    await world.apply(config("vllm"), server_config("chat", "vllm"))
    await world.start()
    pod = await world.request("r1")
    await eventually(world.counts, {"n1": 1})
    own = launcher_for(await world.admin.get(CONFIG, "vllm"), "n1")
    own["metadata"]["annotations"][FMA + "requester"] = f"{pod['metadata']['uid']} r1"
    await eventually(world.names, {name_of(await world.admin.create(own))})


async def test_a_template_edit_alone_replaces_idle_launchers_and_leaves_bound_ones(world):
    old = await world.warm_pool(3)
    bound = min(old)
    await world.bind(bound, await world.request("r1"))
    await world.apply(config("vllm", "example.test/launcher:2"))

    async def images():
        return sorted(pod["spec"]["containers"][0]["image"][-1] for pod in await world.launchers())

    await eventually(images, ["1", "2", "2"])
    assert old & await world.names() == {bound}


async def test_launchers_carry_the_hashes_that_render_gives_for_the_stored_config(world):
    ports = {"ports": [{"containerPort": 8001}]}
    await world.warm_pool(1, config=config("vllm", container=ports))
    expected = launcher_for(await world.admin.get(CONFIG, "vllm"), "n1")
    (pod,) = await world.launchers()
    for name in ("launcher-config-hash", "launcher-populator-template-hash"):
        assert annotation(pod, name) == annotation(expected, name) != ""


async def test_a_missing_or_malformed_config_changes_nothing_and_is_reported(world):
    warm = await world.warm_pool(2)
    await world.apply(config("vllm", container={"name": "misnamed"}), policy("lost", {"gone": 1}))
    await world.settle()
    await world.set_count(1)
    assert 'none is named "inference-server"' in await world.errors(CONFIG, "vllm")
    assert 'LauncherConfig "vllm" is malformed' in await world.errors()
    assert await world.errors(POLICY, "lost") == 'LauncherConfig "gone" does not exist'
    assert await world.names() == warm

    await world.apply(config("vllm"))
    await eventually(world.errors, "")
    await eventually(world.counts, {"n1": 1})
    assert await world.names() < warm


async def test_a_restart_replaces_nothing_and_at_rest_nothing_is_written(world):
    warm = await world.warm_pool(2, ("n1", "n2"))
    await world.status()
    await world.status(CONFIG, "vllm")
    await eventually(lambda: world.metric("fma_populator_launchers_ready"), 4)
    await world.after(1)
    await world.after(1)
    before = len(world.writes())
    await world.restart()
    for _ in range(3):
        await world.after(600)
    assert [call.dry_run for call in world.writes()[before:]] == [True]
    assert await world.names() == warm


async def test_count_per_and_spare_size_the_pool(world):
    await world.add_nodes("big", resources={"nvidia.com/gpu": 4})
    await world.add_nodes("amd", resources={"amd.com/gpu": 2})
    await world.add_nodes("cpu")
    await world.apply(config("vllm"), server_config("chat", "vllm"))
    await world.set_count(1, annotations={"count-per": "accelerator.fma.llm-d.ai/gpu"})
    await world.start(max_launchers_per_node=3)
    await eventually(world.counts, {"big": 3, "amd": 2})
    assert "clamped to 3" in await eventually(world.errors)

    await world.set_count(0, annotations={"spare": "1"})
    await eventually(world.counts, {"big": 1, "amd": 1, "cpu": 1})
    await world.request("r1", "amd")
    await eventually(world.counts, {"big": 1, "amd": 2, "cpu": 1})
    await eventually(world.errors, "")

    warm = await world.names()
    await world.set_count(0, annotations={"spare": "one"})
    assert 'spare]: "one" is not a whole number' in await eventually(world.errors)
    assert await world.names() == warm


async def test_several_namespaces_share_one_node_cache_and_label_their_metrics(world):
    second, unserved = await world.another_namespace(), await world.another_namespace()
    await world.add_nodes("n1")
    for admin, count in ((world.admin, 1), (second, 2), (unserved, 3)):
        await admin.apply(config("vllm"))
        await admin.apply(policy("pool", {"vllm": count}))
    await world.start(namespaces=(world.namespace, second.namespace))
    await world.settle()
    assert [len(await each.items("Pod")) for each in (world.admin, second, unserved)] == [1, 2, 0]
    assert world.metric("fma_launcher_pod_count", namespace=second.namespace) == 2
    assert world.metric("fma_populator_watch_lists_total", resource="nodes") == 1

    await world.restart(namespaces=("",))
    assert len(await unserved.items("Pod")) == 3
    assert world.metric("fma_populator_launchers_wanted", namespace=unserved.namespace) == 3
    assert len(world.stored("create")) == 6
