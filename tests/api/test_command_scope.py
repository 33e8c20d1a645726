"""The commands agree with the controller about namespaces, histories and unknown fields."""

import json
from functools import partial

import pytest

from cache.client import Client
from cache.credentials import Credentials, Source
from controller.cli.inspector import Inspector
from controller.model.annotations import Amount
from controller.model.quantity import UNIT
from controller.sandbox import objects
from tests.support.commands import planned, report, says
from tests.support.launchers import requesting
from tests.support.waiting import eventually


async def test_one_namespace_is_ready_under_a_budget_that_it_shares(world):
    other = await world.another_namespace()
    await world.add_nodes("n1")
    for admin in (world.admin, other):
        await admin.apply(objects.config("vllm", container=requesting(memory="4Gi")))
        await admin.apply(objects.policy("pool", {"vllm": 4}))
    budget = Amount(16 * 2**30 * UNIT)
    await world.start(
        namespaces=tuple(world.namespaces), idle_memory_budget=budget, leader_elect=True
    )
    await eventually(world.ready, {"n1": 2})
    await eventually(partial(world.admin.items, "ConfigMap"))
    for command in (("status",), ("rollout", "status", "vllm")):
        result = await world.cli(*command, "-n", world.namespace, "--wait", "--timeout=20s")
        assert result.returncode == 0, result.stderr
        assert other.namespace not in result.stdout
    assert await planned(world) == (2, 0, 0)
    for flags in (("--delete=lpp/pool",), ("--prune", "-f", "-")):
        assert other.namespace not in await stdout_of_plan(world, *flags)


async def stdout_of_plan(world, *flags):
    result = await world.cli("plan", *flags, stdin=json.dumps(objects.config("vllm")))
    assert result.returncode == 0, result.stderr
    return result.stdout


async def test_a_copy_of_the_history_that_no_lease_stands_for_is_not_used(world):
    await world.warm_pool(2, leader_elect=True, max_launchers_per_node=2)
    (history,) = await eventually(partial(world.admin.items, "ConfigMap"))
    await world.set_count(3)
    await world.restart(leader_elect=True)
    await eventually(world.ready, {"n1": 3})

    async def is_rewritten():
        (current,) = await world.admin.items("ConfigMap")
        return current["binaryData"] != history["binaryData"]

    await eventually(is_rewritten)
    history["metadata"] = {field: history["metadata"][field] for field in ("name", "labels")}
    copy = history | {"apiVersion": "v1", "kind": "ConfigMap"}
    await (await world.another_namespace()).create(copy)
    assert (await report(world, "status"))["errors"] == []


async def test_plan_decides_for_each_namespace_by_the_settings_of_its_own_release(world):
    other = await world.another_namespace()
    await other.apply(objects.config("vllm"))
    await other.apply(objects.policy("pool", {"vllm": 1}))
    await world.warm_pool(3, leader_elect=True)
    await eventually(partial(world.admin.items, "ConfigMap"))
    theirs = {"namespaces": (other.namespace,), "lease_namespace": other.namespace}
    await world.restart(leader_elect=True, max_launchers_per_node=2, **theirs)
    await eventually(partial(other.items, "ConfigMap"))

    both = ("-n", world.namespace, "-n", other.namespace)
    for scope in (both, ("-A",)):
        found = await report(world, "plan", *scope, files=[objects.policy("pool", {"vllm": 4})])
        assert (found["keep"], found["create"], found["delete"]) == (4, 1, 0)
    assert await says(world, "another release", "status", *both)


async def test_plan_of_all_namespaces_does_not_list_each_that_has_only_models(world):
    other = await world.another_namespace()
    await other.apply(objects.server_config("orphan", "vllm"))
    await world.warm_pool(1, leader_elect=True)
    await eventually(partial(world.admin.items, "ConfigMap"))
    found = await report(world, "plan", "-A")
    assert [each for each in found["warnings"] if "has no LauncherConfig or" in each] == []
    read = {each.namespace for each in world.audit.calls() if each.user == "populator-b"}
    assert ("" in read, other.namespace in read) == (True, False)

    found = await report(world, "plan", "-A", "--delete=isc/orphan")
    assert [each["namespace"] for each in found["deletedObjects"]] == [other.namespace]


async def test_a_command_has_few_lists_under_way_however_many_namespaces_it_reads(world):
    credentials = await Credentials.load(Source(str(world.plane.api.kubeconfig())))
    under_way = [0]

    class CountingClient(Client):
        async def request(self, *arguments, **options):
            under_way.append(under_way[-1] + 1)
            try:
                return await super().request(*arguments, **options)
            finally:
                under_way.append(under_way[-1] - 1)

    async with CountingClient(credentials, "test") as client:
        inspector = Inspector(client, tuple(f"team-{x}" for x in range(20)), "default", {})
        await inspector.read()
    assert inspector.is_whole()
    assert max(under_way) == 16


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"image"', '"imagePullPolicey": "Always", "image"', 'did you mean "imagePullPolicy"'),
        ('"name": "vllm"', '"name": "vllm", "anotations": {}', '"metadata.anotations"'),
        ('"maxInstances": 2', '"maxInstances": "2"', "spec.maxInstances"),
    ],
)
async def test_plan_refuses_a_field_that_the_api_server_would(world, old, new, words):
    text = json.dumps(objects.config("vllm")).replace(old, new)
    assert (await world.kubectl("apply", "-f", "-", "--dry-run=server", stdin=text)).returncode == 1
    result = await world.cli("plan", "-f", "-", stdin=text)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
