"""Preloaders work wherever launchers and requesters do. Elsewhere, the user is told the cause."""

from functools import partial

from structlog.testing import capture_logs

from controller.sandbox import objects
from controller.sandbox.objects import GPU, name_of
from tests.support.commands import says
from tests.support.loads import (
    FOREVER,
    OPTIONS,
    SETTINGS,
    add_node,
    all_told,
    config,
    finish_load,
    hidden,
    model,
    preloaders,
    preloading,
    spare_nodes,
    start,
    states,
    told,
    until_states,
)
from tests.support.preloading import inject_sidecars, mutate_preloaders
from tests.support.trouble import namespaced, refusal_of
from tests.support.waiting import eventually

GATE = "kueue.x-k8s.io/admission"


async def set_quota(world, name, hard, **spec):
    await world.apply(namespaced("ResourceQuota", name, spec={"hard": hard, **spec}))

    async def enforced():
        status = (await world.admin.get("ResourceQuota", name))["status"]
        return status.get("hard") == hard and status.get("used", {}).keys() == hard.keys()

    await eventually(enforced)


async def test_it_loads_under_a_mesh_a_limit_range_and_the_launchers_admission_rules(world):
    launchers = config(imagePullSecrets=[{"name": "theirs"}])
    launchers["spec"]["podTemplate"]["metadata"] = {"labels": {"team": "search", "app": "vllm"}}
    async with preloading(world, launchers=launchers) as binder:
        requester = objects.gpu_requester("r", "chat")
        requester["spec"]["tolerations"] = [{"key": "team", "operator": "Exists"}]
        await world.apply(model("chat"), requester)
        await eventually(lambda: binder.starts)
        await world.admin.delete("Pod", "r")
        await until_states(binder, ("chat", "asleep"))
        await inject_sidecars(world)
        least = {"type": "Container", "min": {"memory": "64Mi"}, "max": {"memory": "48Gi"}}
        whole = {"type": "Pod", "min": {"cpu": "50m"}}
        limits = [least | {"default": {"memory": "64Mi"}}, whole]
        await world.apply(namespaced("LimitRange", "r", spec={"limits": limits}))
        await world.settle()
        binder.api.set_reachable(False)
        await world.apply(model("chat", 1, f"{OPTIONS} --edited"))
        (container,) = (await eventually(lambda: world.kubelet.containers)).values()
        (pod,) = await preloaders(world)
        await eventually(partial(says, world, "is loading it on n1", "explain", "isc/chat"))
        binder.api.set_reachable(True)
        await eventually(partial(preloaders, world), [])
        assert (states(binder), container.restarts) == ([("chat", "asleep")], 0)
        await world.admin.delete("LimitRange", "r")
        await eventually(lambda: refusal_of(world.admin, requester), "")
        assert (await start(world, binder, "first")).path == "hot"
    spec, labels = pod["spec"], pod["metadata"]["labels"]
    assert (labels["team"], labels["app"]) == ("search", "preloader")
    assert (spec["priority"], spec["automountServiceAccountToken"]) == (-100, False)
    assert spec["imagePullSecrets"] == [{"name": "theirs"}]
    assert spec["shareProcessNamespace"], "as PID 1 it would lose an early SIGTERM"
    assert requester["spec"]["tolerations"][0] in spec["tolerations"]


async def test_a_quota_that_applies_is_respected_and_named(world):
    async with preloading(world, gpus=4) as binder:
        scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["batch"]}
        await set_quota(world, "batch", {"pods": "0"}, scopeSelector={"matchExpressions": [scope]})
        await set_quota(world, "gpus", {f"requests.{GPU}": "4"})
        await world.apply(model("large", options=f"{OPTIONS} -tp 4"))
        await world.settle()
        await world.apply(model("chat", 1))
        await told(world, "chat", "ResourceQuota gpus")
        await set_quota(world, "cpus", {"limits.cpu": "1100m"})
        await world.admin.delete("ResourceQuota", "gpus")
        await told(world, "chat", "ResourceQuota cpus")
        assert (await preloaders(world), binder.api.created) == ([], [])
        await world.admin.delete("ResourceQuota", "cpus")
        await eventually(partial(spare_nodes, world))


async def test_a_preloader_that_admission_refuses_costs_no_launcher(world):
    async with preloading(world, preloader_priority_class="absent"):
        with capture_logs() as logs:
            await world.apply(model("chat", 1))
            await told(world, "chat", "no PriorityClass with name absent")
            await eventually(partial(hidden, world), [])
            await world.settle()
        whys = {each["why"] for each in logs if each["event"] == "deleted a launcher"}
        assert whys <= {"surplus"}, "only the one that was added for the load may go"


async def test_under_kueue_a_gated_preloader_is_named_and_a_gated_requester_stops_none(world):
    launchers = config()
    queue = {"kueue.x-k8s.io/queue-name": "team"}
    launchers["spec"]["podTemplate"]["metadata"] = {"labels": queue}
    async with preloading(world, launchers=launchers) as binder:
        await mutate_preloaders(world, "/spec/schedulingGates", f'[{{"name": "{GATE}"}}]', GATE)
        binder.load_seconds = FOREVER
        await world.apply(model("chat", 1))
        await told(world, "chat", f"held by the scheduling gate {GATE}")
        (pod,) = await preloaders(world)
        assert pod["spec"]["nodeSelector"][objects.HOSTNAME] == "n1"
        assert pod["metadata"]["labels"].items() >= queue.items()
        await world.admin.patch("Pod", name_of(pod), {"spec": {"schedulingGates": None}})
        await until_states(binder, ("chat", "loading"))
        requester = objects.gpu_requester("gated", "other")
        requester["spec"]["schedulingGates"] = [{"name": GATE}]
        await world.admin.create(requester)
        await world.settle()
        finish_load(binder, *await hidden(world))
        await eventually(partial(spare_nodes, world))
        assert len(binder.api.created) == 1


async def test_an_image_that_cannot_be_pulled_is_named(world):
    async with preloading(world, preloader_image="populator:missing"):
        await world.apply(model("chat", 1))
        await told(world, "chat", "ImagePullBackOff")


async def test_a_model_that_is_refused_beforehand_gets_no_preloader(world):
    async with preloading(world) as binder:
        mig = {"nvidia.com/mig.strategy": "single", "nvidia.com/gpu.product": "H100-MIG-1g.10gb"}
        await world.add_nodes("sliced", resources={GPU: 7}, labels=mig)
        await world.apply(
            model("awake", 1, ""),
            model("huge", 1, sleep_memory="100Gi"),
            model("wide", 1, f"{OPTIONS} -tp 2", preload_nodes=f"{objects.HOSTNAME}=n1"),
            model("shared", 1, preload_nodes=f"{objects.HOSTNAME}=sliced"),
        )
        await all_told(
            world,
            awake="lack --enable-sleep-mode",
            huge="raise that limit to 100Gi",
            wide="it takes 2 GPUs",
            shared="GPUs there are shared",
        )
        assert (await preloaders(world), binder.api.created) == ([], [])


async def test_a_model_that_fails_to_load_backs_off_with_its_cause_and_costs_no_sleeper(world):
    async with preloading(world, gpus=4, dra=True, launchers=config(limit="40Gi")) as binder:
        await world.apply(model("chat", 1))
        await until_states(binder, ("chat", "asleep"))
        binder.crashing, binder.misconfigured = {"crashes"}, {"typo"}
        world.hardware.sizes["heavy"] = world.hardware.sizes["chat"]._replace(host=50)
        await world.apply(
            model("crashes", 1),
            model("typo", 1),
            model("heavy", 1),
            model("deaf", 1, env={"VLLM_SERVER_DEV_MODE": "0"}),
        )
        crashed, *_ = await all_told(
            world,
            crashes="CUDA out of memory",
            typo="max_model_len is too large",
            heavy="raise the memory limit of its inference-server container, which is 40Gi",
            deaf="VLLM_SERVER_DEV_MODE",
        )
        assert "(in launcher-" in crashed["message"]
        await world.restart(**SETTINGS, steer_devices=True)
        await until_states(binder, ("chat", "asleep"))
        assert len(binder.api.created) == 5
        await world.apply(model("typo", 1, f"{OPTIONS} --mended"))
        binder.misconfigured.clear()
        await until_states(binder, ("chat", "asleep"), ("typo", "asleep"))


async def test_a_node_whose_launchers_see_no_gpu_is_named_and_another_is_used(world):
    world.hardware.hidden_gpus.add("n1")
    async with preloading(world) as binder:
        await world.apply(model("chat", 1))
        await told(world, "chat", "runtimeClassName")
        await add_node(world, "n2", 1)
        await eventually(partial(spare_nodes, world), {"n2"})
        assert (len(await world.events("PreloadFailed")), len(binder.api.created)) == (1, 1)
