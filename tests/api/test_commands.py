"""`status`, `explain` and `plan`, which only read."""

import asyncio
import json

import pytest

from controller.sandbox.objects import config, policy
from tests.support.audit import WRITES
from tests.support.commands import report
from tests.support.waiting import eventually
from tests.support.world import name_of

GPU = "nvidia.com/gpu"


@pytest.fixture
async def world(world):
    yield world
    assert not [c for c in world.audit.calls() if c.user == "populator-b" and c.verb in WRITES]


async def reasons(world, node):
    configs = (await report(world, "explain", node))["configs"]
    return " | ".join(reason["message"] for each in configs for reason in each["reasons"])


async def test_status_groups_by_node_type_and_says_what_is_short(world):
    await world.warm_pool(2, ("n1", "n2"))
    await world.set_count(2, ranges={GPU: {"min": 1}})
    await world.apply(policy("big", {"vllm": 2}, ranges={GPU: {"min": 8}}))
    await world.add_nodes("small", resources={GPU: 1, "pods": 1})

    async def shortages():
        return (await report(world, "status"))["shortages"]

    await eventually(lambda: _mentions(shortages, "Too many pods"))
    await eventually(world.ready, {"n1": 2, "n2": 2, "small": 1})
    await world.stop()
    found = await report(world, "status")
    assert [(p["nodeType"], p["nodes"], p["wanted"], p["ready"]) for p in found["pools"]] == [
        (f"{GPU}>=1", 1, 2, 1),
        (f"{GPU}>=8", 2, 4, 4),
    ]
    assert [each["nodes"] for each in found["shortages"]] == [["small"]]
    waited = await world.cli("status", "--wait", "--timeout=1s")
    assert waited.returncode == 1
    assert "5 of 6 wanted launchers Ready." in waited.stdout
    assert "not ready after 1s: it lacks 1 Ready launcher" in waited.stderr


async def test_status_waits_until_the_pool_is_ready(world):
    await world.add_nodes("n1")
    await world.apply(config("vllm"))
    await world.set_count(2)
    waiting = asyncio.create_task(world.cli("status", "--wait"))
    await eventually(lambda: [c for c in world.calls("list") if c.user == "populator-b"])
    assert not waiting.done()
    await world.start()
    assert (await waiting).returncode == 0

    await world.set_count(-1)
    invalid = await world.cli("status", "--wait", "--timeout=0s")
    assert invalid.returncode == 1
    assert "policy pool is invalid" in invalid.stdout


async def test_explain_names_the_clause_that_fails_with_no_controller_running(world):
    await world.add_nodes("n1", resources={GPU: 4}, labels={"zone": "a"})
    await world.admin.patch(
        "Node", "n1", {"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}}
    )
    await world.apply(
        config("vllm"),
        policy("big", {"vllm": 4}, ranges={GPU: {"min": 8}}),
        policy("elsewhere", {"vllm": 4}, {"zone": "b"}),
        policy("all", {"vllm": 1}),
    )
    await world.request("r1", model="absent")
    text = (await world.cli("explain", "n1")).stdout
    for expected in (
        "nvidia.com/gpu is 4, needs at least 8",
        "label zone is a, needs b",
        "asks for 1 of vllm",
        "vllm: 1 wanted (policy 1, demand 0",
        "the node has the taint k:NoSchedule",
        '"absent", which does not exist',
    ):
        assert expected in text
    unknown = await world.cli("explain", "n11")
    assert (unknown.returncode, 'did you mean "n1"' in unknown.stderr) == (2, True)


async def test_explain_shows_the_leaders_graces_and_backoffs(world):
    await world.warm_pool(1, ("flapping", "failing"), replace_backoff=200)
    await world.set_count(1, ranges={GPU: {"min": 8}})
    for _ in range(2):
        await eventually(world.ready, {"flapping": 1, "failing": 1})
        await world.finish(*await world.names("failing"))
        await world.settle()
    await world.set_allocatable("flapping", {GPU: 0})
    await eventually(lambda: world.events("NodeGrace"))
    await eventually(lambda: world.events("ReplacementBackoff"))
    assert "stay for a grace period" in await reasons(world, "flapping")
    assert "failed 2 times in a row" in await reasons(world, "failing")


async def test_explain_shows_a_quota_refusal(world):
    await world.set_quota(1)
    await world.warm_pool(1)
    await world.set_count(2)
    await eventually(lambda: world.errors("LauncherConfig", "vllm"))
    assert "exceeded quota: q" in await reasons(world, "n1")
    assert "exceeded quota: q" in (await report(world, "plan"))["warnings"][0]


async def test_text_from_the_cluster_is_printed_as_text(world):
    await world.add_nodes("n1")
    await world.apply(config("vllm", schedulerName="none"))
    await world.set_count(1)
    await world.start()
    (pod,) = await eventually(world.launchers)
    said = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    said["message"] = "[bold]no[/] room :smile: \x1b[2J\x07"
    await world.admin.patch("Pod", name_of(pod), {"status": {"conditions": [said]}}, "status")
    for command in (("explain", "n1"), ("status",)):
        assert "[bold]no[/] room :smile: \\x1b[2J\\x07" in (await world.cli(*command)).stdout


async def test_plan_without_a_file_predicts_what_starting_the_controller_does(world):
    await world.warm_pool(3, ("n1", "n2"))
    await world.stop()
    adopted = await report(world, "plan")
    assert (adopted["keep"], adopted["changes"], adopted["warnings"]) == (6, [], [])
    await world.set_count(1)
    await world.add_nodes("n3")
    before = await world.names()
    planned = await report(world, "plan")
    await world.restart()
    await world.after(91)  # No leader saw the edit, so the surplus gets a grace.
    doomed = {each["name"] for change in planned["changes"] for each in change["delete"]}
    assert doomed == before - await world.names()
    assert (planned["create"], planned["delete"], planned["warmLost"]) == (1, 4, 4)
    assert await world.counts() == {"n1": 1, "n2": 1, "n3": 1}


async def test_plan_sees_no_change_in_a_file_that_the_server_has_defaulted(world):
    ported = config("vllm", container={"ports": [{"containerPort": 8001}]})
    await world.warm_pool(2, config=ported)
    assert (await report(world, "plan", files=[ported]))["changes"] == []
    exported = (await world.kubectl("get", "lcfg,lpp,isc,pods", "-o", "yaml")).stdout
    result = await world.cli("plan", "-f", "-", stdin=exported)
    assert "0 to create, 0 to delete" in result.stdout


async def test_plan_counts_the_warmth_that_a_rollout_costs_and_warns_of_what_cannot_fit(world):
    bound = min(await world.warm_pool(3))
    await world.bind(bound, await world.request("r1"))
    hungry = config("vllm", container={"resources": {"limits": {"memory": "200Gi", "cpu": 30}}})
    planned = await report(world, "plan", files=[hungry, policy("typo", {"vlm": 1})])
    assert (planned["create"], planned["delete"], planned["warmLost"]) == (2, 2, 2)
    assert {each["when"] for each in planned["changes"][0]["delete"]} == {
        "once a launcher of the new template is Ready"
    }
    missing, memory, cpu = planned["warnings"]
    assert missing == 'policy typo: LauncherConfig "vlm" does not exist'
    assert "cannot fit on n1" in memory
    assert "they request 90.03 of cpu, and 64 is allocatable" in cpu


async def test_plan_refuses_an_invalid_policy_or_another_namespace(world):
    elsewhere = policy("p", {"vllm": 1})
    elsewhere["metadata"]["namespace"] = "elsewhere"
    for item, message in (
        (policy("p", {"vllm": 300}), "launcherCount: 300"),
        (elsewhere, "metadata.namespace"),
    ):
        result = await world.cli("plan", "-n", world.namespace, "-f", "-", stdin=json.dumps(item))
        assert result.returncode == 2
        assert "standard input, document 1" in result.stderr
        assert message in result.stderr


@pytest.mark.parametrize("command", ["status", "plan"])
async def test_a_wrong_namespace_an_idle_policy_and_the_go_populator_are_warned_of(world, command):
    await world.apply(config("vllm"), policy("typo", {"vllm": 1}, {"presnt": "true"}))
    labels = "app.kubernetes.io/name=fma-controllers,app.kubernetes.io/component=launcher-populator"
    await world.kubectl("run", "go-populator", "--image=x", f"--labels={labels}")
    found = await report(world, command, "-n", "mgi", "-n", world.namespace)
    empty, idle, rival = found["warnings"][:3]
    assert "namespace mgi has no LauncherConfig or policy" in empty
    assert "it selects no node" in idle
    assert "Go populator runs as Pod" in rival


async def _mentions(probe, words):
    return words in json.dumps(await probe())
