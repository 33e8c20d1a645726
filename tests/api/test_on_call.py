"""Why is my model not starting? What the commands, Events, metrics and conditions answer."""

import asyncio
import time
from functools import partial

from controller.model.annotations import MEMORY
from controller.model.duration import format_time
from controller.sandbox.objects import OURS, config, device_class, gpu_requester, policy, requester
from tests.support.commands import report, says
from tests.support.launchers import binder_running, bound, requesting, with_options
from tests.support.replica import COMMAND
from tests.support.waiting import eventually
from tests.support.world import CONFIG, POLICY, name_of, run_program

STRANDED = "fma_populator_requesters_stranded"


async def warnings(world, *arguments):
    return " | ".join((await report(world, "status", *arguments))["warnings"])


async def conditions(world, kind=POLICY, name="pool"):
    listed = (await world.status(kind, name))["conditions"]
    return [(each["type"], each["status"]) for each in listed]


async def test_each_waiting_requester_is_named_with_its_cause(world):
    failed, serving, _ = sorted(await world.warm_pool(3))
    for launcher, name in ((failed, "stranded"), (serving, "served")):
        await world.bind(launcher, await world.request(name))
    await world.finish(failed)
    await world.request("typo", model="caht")
    await world.request("ignored")
    await eventually(lambda: world.metric(STRANDED, cause="launcher_failed"), 1)
    await eventually(lambda: world.metric(STRANDED, cause="server_config_missing"), 1)

    async def announced():
        events = await world.events("RequesterStranded")
        said = {each["involvedObject"]["name"]: each["message"] for each in events}
        return len(said) == 2 and said

    said = await eventually(announced)
    assert failed in said["stranded"]
    assert 'did you mean "chat"' in said["typo"]
    await eventually(lambda: says(world, '"Served"', "explain", "pod/served"))
    waiting = {each["requester"]: each for each in (await report(world, "status"))["waiting"]}
    assert {name: (x["reason"], x["launcher"]) for name, x in waiting.items()} == {
        "stranded": ("BoundLauncherFailed", failed),
        "typo": ("ServerConfigMissing", None),
        "ignored": ("NotBound", None),
    }
    assert 0 <= waiting["typo"]["waitingSeconds"] < 3600
    text = (await world.cli("status")).stdout
    assert "Is FMA's dual-pods controller running?" in text
    assert 'did you mean "chat"' in text

    for pod in ("stranded", failed):
        lines = (await world.cli("explain", "-A", f"pod/{pod}")).stdout.splitlines()
        assert [x.split()[-1] for x in lines[:5]] == ["stranded", "chat", "vllm", "n1", failed]
        assert lines[-2].startswith(f"Cause: launcher {failed} has ended (Failed: Evicted)")
        assert lines[-1] == f"What to do: kubectl delete pod -n {world.namespace} stranded"
    await world.after(3600)
    assert world.stored("delete") == []


async def test_explain_takes_a_requester_with_no_node_and_refuses_other_pods(world):
    gated, plain = gpu_requester("gated", "chat"), requester("plain", "n1", "")
    gated["spec"]["schedulingGates"] = [{"name": "example.test/queue"}]
    await world.apply(gated, plain, requester("chat-1", "n1", "chat"))
    found = await report(world, "explain", "pod/gated")
    assert (found["reason"], found["node"]) == ("RequesterUnscheduled", None)
    assert "scheduling gate example.test/queue" in found["message"]
    for name, words in (("plain", "neither a launcher"), ("chat-2", 'did you mean "chat-1"')):
        result = await world.cli("explain", f"pod/{name}")
        assert (result.returncode, words in result.stderr) == (2, True)


async def test_a_launcher_gives_its_own_reason(world):
    world.kubelet.starting = False
    await world.add_nodes("n1")
    await world.apply(config("vllm", initContainers=[{"name": "fetch", "image": "x"}]))
    await world.set_count(2)
    await world.start()

    async def scheduled():
        names = [name_of(x) for x in await world.launchers() if "nodeName" in x["spec"]]
        return len(names) == 2 and names

    def container(name, reason, **rest):
        fixed = {"image": "x", "imageID": "", "ready": False, "restartCount": 0}
        return [{"name": name, "state": {"waiting": {"reason": reason}}, **fixed, **rest}]

    pulling, looping = await eventually(scheduled)
    killed = {"terminated": {"reason": "OOMKilled", "exitCode": 137}}
    statuses = {
        pulling: {
            "initContainerStatuses": container("fetch", "ImagePullBackOff"),
            "containerStatuses": container("inference-server", "PodInitializing"),
        },
        looping: {
            "containerStatuses": container("inference-server", "CrashLoopBackOff", lastState=killed)
        },
    }
    for name, status in statuses.items():
        await world.admin.patch("Pod", name, {"status": status}, "status")
    text = (await world.cli("status")).stdout
    assert "ImagePullBackOff (init container fetch)" in text
    assert "CrashLoopBackOff after OOMKilled (container inference-server)" in text
    assert "OOMKilled" in (await report(world, "explain", f"pod/{looping}"))["message"]


async def test_a_scheduling_gate_is_named_during_a_rollout(world):
    await world.warm_pool(1)
    await world.apply(config("vllm", schedulingGates=[{"name": "example.test/queue"}]))
    await eventually(world.counts, {"n1": 2})
    await world.request("r1")
    found = await report(world, "status")
    assert [(x["phase"], x["ready"], x["wanted"]) for x in found["rollouts"]] == [
        ("RollingOut", 0, 1)
    ]
    assert "scheduling gate example.test/queue" in found["waiting"][0]["message"]


async def test_the_lease_tells_whether_a_controller_runs(world):
    await world.apply(config("vllm"))
    assert "either no controller runs, or it runs with --leader-elect=false" in await warnings(
        world
    )
    await world.start(leader_elect=True, lease_name="other")
    await eventually(lambda: warnings(world), "")
    await world.stop()
    assert "/other has no holder, so no controller runs" in await warnings(world)
    crashed = {
        "holderIdentity": "gone",
        "leaseDurationSeconds": 15,
        "renewTime": format_time(time.time() - 7200, microseconds=True),
    }
    await world.admin.patch("Lease", "other", {"spec": crashed})
    assert await says(world, "/other was last renewed 2h", "status")


async def test_the_controller_warns_of_the_go_populator(world):
    await world.warm_pool(1)
    labels = "app.kubernetes.io/name=fma-controllers,app.kubernetes.io/component=launcher-populator"
    await world.kubectl("run", "rival", "--image=x", f"--labels={labels}")
    (event,) = await eventually(lambda: world.events("GoPopulator"))
    assert f"{world.namespace}/rival" in event["message"]


async def test_wait_fails_for_a_namespace_that_does_not_exist(world):
    missing = await world.cli("status", "-n", "modles", "--wait")
    assert (missing.returncode, "no such namespace: modles" in missing.stderr) == (1, True)
    assert (await world.cli("status", "--wait")).returncode == 0


async def test_wait_takes_the_options_of_a_controller_that_starts_later(world):
    await world.add_nodes("n1")
    await world.apply(config("vllm", container=requesting(memory="1Gi")))
    await world.set_count(3)
    waiting = asyncio.create_task(world.cli("status", "--wait", "--timeout=1m"))
    await eventually(lambda: [c for c in world.calls("list") if c.user == "populator-b"])
    await world.start(idle_memory_budget=MEMORY.parse("2Gi"))
    result = await waiting
    assert result.returncode == 0, result.stderr
    assert "the idle memory budget of 2Gi holds back 2 of 3 launchers" in result.stdout


async def test_a_user_who_may_only_list_is_told_what_is_missing(world):
    await world.warm_pool(1)
    await world.stop()
    kinds = ["nodes", "pods", "launcherconfigs", "launcherpopulationpolicies"]
    rule = {"apiGroups": ["", "fma.llm-d.ai"], "resources": [*kinds, "inferenceserverconfigs"]}
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": world.namespace}}
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": world.namespace},
        "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": world.namespace}],
    }
    await world.apply_until_the_end(
        rbac | {"kind": "ClusterRole", "rules": [rule | {"verbs": ["list"]}]},
        rbac | {"kind": "ClusterRoleBinding"} | binding,
    )
    kubeconfig = world.plane.api.kubeconfig("lister", token=await world.token_for("default"))
    flags = (f"--kubeconfig={kubeconfig}", f"-n={world.namespace},modles")
    ready = await run_program(*COMMAND, "status", "--wait", *flags)
    assert ready.returncode == 0, ready.stderr
    for words in ("are not shown", "whether a controller runs", "whether namespace modles exists"):
        assert words in ready.stdout
    await world.set_count(2)
    short = await run_program(*COMMAND, "status", "--wait", "--timeout=1h", *flags)
    assert short.returncode == 1
    assert "cannot tell whether the pool is ready" in short.stderr
    assert "cannot watch resource" in short.stderr


async def test_conditions_follow_kstatus_and_a_cordoned_node_holds_nothing_up(our_world):
    world = our_world
    await world.warm_pool(1, ("n1", "n2"))
    await eventually(lambda: conditions(world), [("Ready", "True")])
    world.kubelet.starting = False
    await world.set_count(2)
    await eventually(lambda: conditions(world), [("Ready", "False"), ("Reconciling", "True")])
    world.kubelet.starting = True
    await eventually(lambda: conditions(world), [("Ready", "True")])

    taints = [{"key": "repair", "effect": "NoSchedule"}]
    await world.admin.patch("Node", "n2", {"spec": {"taints": taints}})
    await world.settle()
    await world.set_count(3)
    await eventually(lambda: conditions(world), [("Ready", "False"), ("Stalled", "True")])
    message = (await world.status())["conditions"][0]["message"]
    assert "On n2, the node has the taint repair" in message
    await world.admin.patch("Node", "n2", {"spec": {"taints": None, "unschedulable": True}})
    await eventually(lambda: conditions(world), [("Ready", "True")])
    waited = await world.cli("status", "--wait")
    assert waited.returncode == 0
    assert "n2  the node is cordoned" in waited.stdout

    await world.apply(with_options(config("vllm"), keep_alive="5m"))

    async def observed():
        status = await world.status(CONFIG, "vllm")
        return status["observedGeneration"], status.get("observedOptions")

    await eventually(observed, (1, [f"{OURS}keep-alive=5m"]))


async def test_the_leaders_options_hold_unless_a_flag_is_given(world):
    await world.warm_pool(1, max_launchers_per_node=500)
    large = policy("large", {"vllm": 300})
    await eventually(lambda: world.admin.items("ConfigMap"))
    assert (await report(world, "plan", files=[large]))["create"] == 299
    await world.stop()
    await world.apply(large)
    (error,) = (await report(world, "status", "--max-launchers-per-node=256"))["errors"]
    assert "launcherCount: 300" in error


async def test_explain_shows_shares_missing_configs_and_refused_policies(world):
    await world.add_nodes("n1", "n2")
    await world.apply(
        config("vllm"),
        config("other"),
        policy("a-total", {"vllm": 8}, annotations={"total": "4"}),
        policy("b-typo", {"vlm": 1}),
        policy("c-large", {"vllm": 1, "other": 1}),
    )
    total, typo, large = (await report(world, "explain", "n1", "--max-keys=3"))["policies"]
    assert total["message"] == "asks for 2 of vllm, as the node's share of a total of 4"
    assert typo["message"] == 'asks for 1 of vlm; LauncherConfig "vlm" does not exist'
    assert (large["matches"], large["message"][:9]) == (False, "refused: ")


async def test_status_warns_of_steering_that_cannot_work_and_of_bad_node_annotations(world):
    await world.apply_until_the_end(device_class("broken", {"uncrowded": "maybe"}))
    await world.warm_pool(1, config=with_options(config("vllm"), steer="true"), steer_devices=True)
    notes = {OURS + "idle-memory-budget": "lots"}
    await world.admin.patch("Node", "n1", {"metadata": {"annotations": notes}})
    await world.request("plain")
    await eventually(lambda: world.admin.items("ConfigMap"))
    text = await warnings(world)
    assert "is not steered to its model's sleepers" in text
    assert "DeviceClass broken is left alone" in text
    assert f"node n1: metadata.annotations[{OURS}idle-memory-budget]" in text
    steered = gpu_requester("steered", "chat", steered=True)
    steered["spec"]["nodeName"] = "n1"
    await world.apply(steered)
    await world.admin.delete("Pod", "plain")
    await eventually(partial(says, world, "is not steered", "status"), False)


async def test_sleepers_are_shown_and_counted_before_a_promotion(world):
    (holder,) = await world.warm_pool(1, config=with_options(config("vllm"), steer="true"))
    async with binder_running(world):
        await world.apply(gpu_requester("r1", "chat"))
        await eventually(lambda: bound(world))
        await eventually(lambda: says(world, '"Served"', "explain", "pod/r1"))
        await world.admin.delete("Pod", "r1")
        await eventually(lambda: bound(world), {})
        await eventually(lambda: says(world, '"model": "chat"', "explain", "n1"))
    image = "example.test/launcher:2"
    staged = with_options(config("next", image), next_for="vllm")
    found = await report(world, "plan", files=[staged])
    assert (found["sleepersLost"], found["sleepersLostAtPromotion"]) == ({}, {"chat": 1})
    assert found["withModelsLostAtPromotion"] == 1

    await world.apply(staged)
    await eventually(world.ready, {"n1": 2})
    text = (await world.cli("explain", "n1")).stdout
    assert "Ready, staged from next" in text
    assert "old template" not in text
    assert "chat sleeps on GPU-" in text
    assert "vllm (from next)  Staged  1/1" in (await world.cli("status")).stdout
    found = await report(world, "plan", "--delete=lcfg/next", files=[config("vllm", image)])
    assert (found["keep"], found["create"], found["sleepersLost"]) == (1, 0, {"chat": 1})
    assert [(x["name"], x["when"]) for x in found["changes"][0]["delete"]] == [
        (holder, "after the rollback window")
    ]
    (abandoned,) = (await report(world, "plan", "--delete=lcfg/next"))["changes"][0]["delete"]
    assert (abandoned["why"], abandoned["when"]) == ("no longer staged", "after a grace period")
