"""When a start is slow or fails, the commands, the Events and the metrics name the cause."""

import json
from datetime import UTC, datetime, timedelta
from functools import partial

from controller.cli.demo.command import launcher_for
from controller.cli.files.traces import read_trace
from controller.sandbox import objects
from controller.sandbox.objects import FMA, name_of
from tests.support.commands import report, says
from tests.support.launchers import binder_running, requesting, with_options
from tests.support.preloading import model
from tests.support.waiting import eventually


async def visit(world, binder, name, wanted="chat", *, stays=False):
    await world.admin.create(objects.gpu_requester(name, wanted, steered=True))
    await eventually(lambda: any(each.requester == name for each in binder.starts))
    if not stays:
        await world.admin.delete("Pod", name)
        await eventually(partial(world.admin.items, "Pod", objects.ASLEEP + wanted))


async def test_a_crash_loop_is_named_and_so_is_the_launcher_that_it_strands(world):
    world.kubelet.lowest_gpu_first = True
    await world.warm_pool(1, leader_elect=True)

    async def is_gone(name):
        return name not in map(name_of, await world.admin.items("Pod"))

    async with binder_running(world) as binder:
        binder.crashing.add("chat")
        for name in ("a", "b", "c"):
            await world.admin.create(objects.gpu_requester(name, "chat"))
            await eventually(partial(is_gone, name))
        await eventually(partial(world.events, "ModelCrashLooping"))
        assert world.metric("fma_populator_model_crash_looping", model="chat") == 1
        binder.load_seconds = 3600
        await world.admin.create(objects.gpu_requester("d", "chat"))
        await eventually(partial(says, world, "is in a crash loop", "explain", "pod/d"))
        assert "crash loop" in (await world.cli("models")).stdout.splitlines()[1]

        await world.admin.delete("Pod", "d")
        ((uid, instance),) = binder.awake()
        binder.set_state(uid, instance.id, "stopped")
        await eventually(partial(says, world, "LauncherStranded", "explain", "pod/d"))
        (launcher,) = await world.names()
        assert "1 launcher stranded" in (await world.cli("status")).stdout
        assert world.metric("fma_populator_requesters_stranded", cause="not_released") == 1
        advice = (await report(world, "explain", f"pod/{launcher}"))["advice"]
        await world.kubectl(*advice.split()[1:])
        await eventually(partial(is_gone, "d"))


async def test_each_miss_has_an_event_that_explain_shows_and_the_log_is_a_trace(world):
    await world.add_nodes("n1", resources={objects.GPU: 1})
    await world.apply(objects.config("vllm"), model("chat", 8100), model("code", 8100))
    await world.set_count(1)
    replica = world.spawn()
    await eventually(world.ready, {"n1": 1})

    async def causes():
        events = await world.events("StartMissed")
        labels = ((x["involvedObject"]["name"], x["metadata"]["labels"]) for x in events)
        return {name: each[objects.OURS + "cause"] for name, each in labels}

    async with binder_running(world) as binder:
        await eventually(partial(world.admin.items, "Pod", objects.OURS + "warm"))
        (launcher,) = await eventually(lambda: list(binder.pods))
        await eventually(
            lambda: objects.annotation(binder.pods[launcher], "vllm-instance-signature")
        )
        for name, wanted in (("first", "chat"), ("hot", "chat"), ("rival", "code")):
            await visit(world, binder, name, wanted)
        await eventually(partial(says, world, '"lastLoss": "evicted"', "models"))
        assert "gone (evicted)" in (await world.cli("explain", "isc/chat")).stdout
        await world.apply(model("code", 8100, options="--edited"))
        await visit(world, binder, "edited", "code", stays=True)
        expected = {"first": "never_loaded", "rival": "never_loaded", "edited": "edited"}
        await eventually(causes, expected)
        start = (await report(world, "explain", "pod/edited"))["start"]
        found = await report(world, "explain", "isc/code")
    assert (start["path"], start["cause"]) == ("warm", "edited")
    assert [(x["requester"], x["path"]) for x in found["starts"]] == [("edited", "warm")]
    assert {each["requester"] for each in found["misses"]} == {"rival", "edited"}
    assert "chat, code share port 8100" in json.dumps(found["warnings"])
    assert await replica.metric("fma_populator_model_starts_total", model="chat", path="hot") == 1
    models = [each.model.partition("/")[2] for each in read_trace(str(replica.log))]
    assert models == ["chat", "chat", "code", "code"]


async def test_status_lists_a_pending_requester_and_the_binders_error(world):
    await world.warm_pool(1)
    await world.admin.create(objects.gpu_requester("large", "chat", gpus=9))
    await world.request("broken")
    notes = {FMA + "status": json.dumps({"Errors": ["port 0 is invalid"]})}
    await world.binder.patch("Pod", "broken", {"metadata": {"annotations": notes}})
    await eventually(partial(says, world, "Insufficient nvidia.com/gpu", "status"))
    waiting = {each["requester"]: each for each in (await report(world, "status"))["waiting"]}
    assert waiting["large"]["reason"] == "RequesterUnscheduled"
    assert waiting["broken"]["message"] == "FMA's binder reports: port 0 is invalid"


async def test_a_silent_sidecar_and_sleepers_that_cannot_fit_are_warned_of(world):
    config = objects.config("vllm", container=requesting(memory="12Gi"))
    (name,) = await world.warm_pool(1, config=config)
    await world.apply(model("chat", 8100), with_options(model("code", 8101), prelaod=1))
    since = (datetime.now(UTC) - timedelta(minutes=3)).strftime("%Y-%m-%dT%H:%M:%SZ")
    ready = [{"type": "Ready", "status": "True", "lastTransitionTime": since}]
    await world.admin.patch("Pod", name, {"status": {"conditions": ready}}, "status")
    text = " ".join((await report(world, "status"))["warnings"])
    assert "service account default must be allowed to get and patch Pods" in text
    assert "they take 16Gi of its limit of 12Gi" in text
    assert 'the nearest is "populator.fma.llm-d.ai/preload"' in text
    await eventually(partial(world.events, "SleepersExceedMemory"))


async def test_a_launchers_claim_is_warned_of_only_if_it_takes_a_gpu(world):
    labels = {"resource.kubernetes.io/admin-access": "true"}
    await world.admin.patch("Namespace", world.namespace, {"metadata": {"labels": labels}})
    await world.add_nodes("n1")
    await world.kubelet.publish_gpus("n1", 2)
    await world.apply_until_the_end(objects.device_class())
    for name, is_admin in (("admin", True), ("plain", False)):
        claim = objects.claim_template(name)
        request = {"deviceClassName": objects.GPU_DRIVER, "adminAccess": is_admin}
        claim["spec"]["spec"]["devices"]["requests"] = [{"name": "gpu", "exactly": request}]
        claims = [{"name": "gpu", "resourceClaimTemplateName": name}]
        await world.apply(claim, objects.config(name, resourceClaims=claims))
    await world.apply(objects.policy("pool", {"admin": 1, "plain": 1}))
    await world.start()
    await eventually(world.ready, {"n1": 2})
    warnings = (await report(world, "status"))["warnings"]
    assert [x.partition(":")[0] for x in warnings if "resourceClaims" in x] == ["config plain"]


async def test_a_binder_that_computes_another_hash_is_an_error(world):
    await world.warm_pool(1)
    pod = launcher_for(await world.admin.get("LauncherConfig", "vllm"), "n1")
    pod["metadata"]["annotations"] |= {
        FMA + "launcher-config-hash": "new",
        FMA + "requester": "1 r",
    }
    await world.binder.create(pod)

    async def is_reported():
        return "uses none of ours" in await world.errors("LauncherConfig", "vllm")

    await eventually(is_reported)
    assert world.metric("fma_populator_hash_mismatch") == 1
