"""The stand-ins for FMA's binder and the kubelet, on which every figure about starts rests."""

import hashlib
import json
from functools import partial

import pytest

from cache.errors import ApiError
from controller.cli.demo.command import launcher_for
from controller.sandbox import objects
from controller.sandbox.instances import Choice, Instance, choose, instance_id, signature
from controller.sandbox.kubelet import gpus_of
from controller.sandbox.objects import FMA, GPU, annotation, gpu_uuid, is_ready, label, name_of
from controller.sandbox.vllm import QWEN_7B
from tests.support.launchers import binder_running, controlled_launcher_for
from tests.support.preloading import PRELOADERS, inject_sidecars
from tests.support.waiting import eventually

WANTED = Instance("wanted", 1)
OLD, NEW, RIVAL = Instance("old", 2, 1.0), Instance("new", 3, 2.0), Instance("rival", 1, 3.0)


@pytest.mark.parametrize(
    ("ready", "most", "expected"),
    [
        ({}, 2, None),
        ({"a": [], "b": [OLD, WANTED]}, 2, Choice("b")),
        ({"a": [OLD, NEW], "b": [RIVAL], "c": [OLD], "d": []}, 2, Choice("c")),
        ({"a": [OLD, RIVAL]}, 4, Choice("a", (RIVAL,))),
        ({"a": [OLD, RIVAL]}, 2, Choice("a", (RIVAL,))),
        ({"a": [NEW, OLD]}, 2, Choice("a", (OLD,))),
        ({"a": [OLD], "b": [NEW, RIVAL]}, 1, Choice("b", (RIVAL, NEW))),
        ({"a": [NEW], "b": [OLD], "c": [RIVAL]}, 1, Choice("b", (OLD,))),
    ],
)
def test_the_order_of_choice(ready, most, expected):
    assert choose(ready, WANTED, most) == expected


def test_the_signature_is_of_the_sorted_pairs():
    pairs = b'[["Iai","running"],["Ibi","running"]]'
    assert signature(["Ibi", "Iai"]) == hashlib.sha256(pairs).hexdigest()
    assert signature([]) == hashlib.sha256(b"[]").hexdigest()


MODELS = {
    name: objects.server_config(name, "vllm", port, f"--model {name}")
    for name, port in {"a": 8001, "b": 8002, "c": 8003, "port-of-c": 8003}.items()
}
FIRST_GPU = gpu_uuid("n1", 0)


@pytest.fixture
async def binder(world):
    world.kubelet.lowest_gpu_first = True
    await world.add_nodes("n1", resources={GPU: 4})
    await world.apply(objects.config("vllm", max_instances=2), *MODELS.values())
    async with binder_running(world) as binder:
        yield binder


async def add_launcher(world):
    config = await world.admin.get("LauncherConfig", "vllm")
    return name_of(await world.admin.create(launcher_for(config, "n1")))


async def serve(world, binder, name, model, **options):
    await world.admin.create(objects.gpu_requester(name, model, **options))
    return await eventually(lambda: next((s for s in binder.starts if s.requester == name), None))


async def is_gone(world, name):
    return name not in map(name_of, await world.admin.items("Pod"))


async def leave(world, name):
    await world.admin.delete("Pod", name)
    await eventually(lambda: is_gone(world, name))


async def holds(world, launcher, *models):
    async def signed():
        return annotation(await world.admin.get("Pod", launcher), "vllm-instance-signature")

    await eventually(signed, signature(instance_id(MODELS[m], [FIRST_GPU]) for m in models))


async def test_sleepers_give_way_to_a_port_conflict_and_to_max_instances(world, binder):
    launcher = await add_launcher(world)
    await holds(world, launcher)
    visits = [
        ("a", "warm", ["a"]),
        ("b", "warm", ["a", "b"]),
        ("a", "hot", ["a", "b"]),
        ("c", "warm", ["b", "c"]),
        ("port-of-c", "warm", ["b", "port-of-c"]),
    ]
    for number, (model, path, held) in enumerate(visits):
        start = await serve(world, binder, f"r{number}", model)
        assert (start.launcher, start.path, start.waited_for_boot) == (launcher, path, False)
        await leave(world, f"r{number}")
        await holds(world, launcher, *held)


async def test_what_a_bind_and_an_unbind_write(world, binder):
    start = await serve(world, binder, "r1", "a")
    assert (start.path, start.waited_for_boot) == ("cold", True)
    launcher, requester = [await world.admin.get("Pod", name) for name in (start.launcher, "r1")]
    assert json.loads(annotation(launcher, "vllm-config")) == {
        "options": "--model a --port 8001",
        "gpu_uuids": [FIRST_GPU],
        "annotations": {"isc-name": "a", "inference-port": "8001"},
    }
    assert (label(launcher, "dual"), label(launcher, "sleeping")) == ("r1", "false")
    assert launcher["metadata"]["finalizers"] == [FMA + "provider"]
    assert requester["metadata"]["finalizers"] == [FMA + "requester"]
    assert annotation(requester, "accelerators") == FIRST_GPU
    assert label(requester, "dual") == start.launcher
    assert is_ready(requester)

    await holds(world, start.launcher, "a")
    await leave(world, "r1")
    idle = (await world.admin.get("Pod", start.launcher))["metadata"]
    fresh = launcher_for(await world.admin.get("LauncherConfig", "vllm"), "n1")["metadata"]
    assert idle["labels"] == fresh["labels"]
    assert set(idle["annotations"]) == {*fresh["annotations"], FMA + "vllm-instance-signature"}
    assert "finalizers" not in idle


async def test_a_requester_waits_unready_for_a_launcher_that_boots(world, binder):
    await world.apply(objects.config("vllm", "example.test/launcher:missing"))
    launcher = await add_launcher(world)
    await world.admin.create(objects.gpu_requester("unscheduled", "a", gpus=5))
    await world.admin.create(objects.gpu_requester("r1", "a"))

    async def started(name):
        return "startTime" in (await world.admin.get("Pod", name))["status"]

    await eventually(lambda: started("r1"))
    await eventually(lambda: started(launcher))
    assert not is_ready(await world.admin.get("Pod", "r1"))
    ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    await world.admin.patch("Pod", launcher, {"status": ready}, "status")
    (start,) = await eventually(lambda: binder.starts)
    assert (start.launcher, start.path, start.waited_for_boot) == (launcher, "warm", True)


async def test_a_requester_ends_with_its_launcher_or_on_a_cordoned_node(world, binder):
    await leave(world, (await serve(world, binder, "r1", "a")).launcher)
    await eventually(lambda: is_gone(world, "r1"))
    await world.admin.patch("Node", "n1", {"spec": {"unschedulable": True}})
    await world.request("r2", model="a")
    await eventually(lambda: is_gone(world, "r2"))
    assert not await world.names()


async def test_the_device_plugin_gives_each_gpu_to_one_requester(world, binder):
    world.kubelet.lowest_gpu_first = False
    given = []
    for name in ("r1", "r2"):
        await serve(world, binder, name, "a", gpus=2)
        given.append(set(gpus_of(await world.admin.get("Pod", name))))
    assert given[0] | given[1] == {gpu_uuid("n1", index) for index in range(4)}
    assert given[0] != {gpu_uuid("n1", index) for index in range(2)}


async def test_a_claim_gets_the_gpu_of_its_first_class_that_has_one(world, binder):
    await world.kubelet.publish_gpus("n1", 4)
    third = objects.device_class("third")
    uuid = f"device.attributes['{objects.GPU_DRIVER}'].uuid"
    third["spec"]["selectors"] = [{"cel": {"expression": f"{uuid} == '{gpu_uuid('n1', 2)}'"}}]
    steered = objects.device_class("steered", {"uncrowded": "true"})
    await world.apply_until_the_end(steered, third, objects.device_class())
    await world.apply(objects.claim_template("gpu", ["steered", "third", objects.GPU_DRIVER]))
    for name, index in (("r1", 2), ("r2", 0)):
        await serve(world, binder, name, "a", claim_template="gpu", steered=True)
        requester = await world.admin.get("Pod", name)
        assert annotation(requester, "accelerators") == gpu_uuid("n1", index)


async def sized(world, *, gpus=1, memory="512Gi", limit="512Gi", max_instances=4):
    """A node of H100s, a launcher on it, and models a to d of 7B parameters."""
    await world.add_gpu_node("n1", gpus, 81559, memory=memory)
    resources = {"resources": {"requests": {"memory": "1Gi"}, "limits": {"memory": limit}}}
    await world.apply(objects.config("vllm", container=resources, max_instances=max_instances))
    for port, name in enumerate("abcd", start=8005):
        world.hardware.sizes[name] = QWEN_7B
        await world.apply(objects.server_config(name, "vllm", port, "--enable-sleep-mode"))
    return await add_launcher(world)


async def visit(world, binder, *models):
    for model in models:
        name = f"r{len(binder.starts)}"
        await serve(world, binder, name, model)
        await leave(world, name)


def failures(world):
    return [each.kind for each in world.hardware.failures]


async def test_a_load_and_a_wake_fail_beside_too_many_sleepers(world):
    await sized(world)
    async with binder_running(world) as binder:
        await visit(world, binder, *"abc")
        assert (world.hardware.sleepers(), failures(world)) == ({FIRST_GPU: 3}, [])
        await world.admin.create(objects.gpu_requester("fourth", "d"))
        await eventually(lambda: is_gone(world, "fourth"))
        assert failures(world) == ["load"]

        ((uid, held),) = binder.instances.items()
        assert binder.wake(uid, held[0])
        assert world.hardware.awake() == {FIRST_GPU: 1}
        assert not binder.wake(uid, held[1])
        assert failures(world) == ["load", "wake"]
        assert world.hardware.node_memory("n1") == pytest.approx(0.6 + 3 * 30.7)

        await world.admin.delete("Pod", name_of(binder.pods[uid]))
        await eventually(lambda: world.hardware.sleepers() + world.hardware.awake(), {})


async def test_a_launcher_over_its_limit_is_killed_and_restarts_empty(world):
    launcher = await sized(world, limit="48Gi")
    async with binder_running(world) as binder:
        await visit(world, binder, "a", "b")

        async def restarted():
            server, _ = (await world.admin.get("Pod", launcher))["status"]["containerStatuses"]
            return server["restartCount"] == 1 and server["ready"] and server

        ended = (await eventually(restarted))["lastState"]["terminated"]
        assert (ended["reason"], ended["exitCode"]) == ("OOMKilled", 137)
        assert ended["finishedAt"]
        await holds(world, launcher)
        assert failures(world) == ["OOMKilled"]
        assert (await serve(world, binder, "again", "a")).path == "warm"


async def test_a_node_that_runs_out_of_memory_evicts_a_launcher(world):
    launcher = await sized(world, memory="48Gi")
    async with binder_running(world) as binder:
        await visit(world, binder, "a", "b")
        await eventually(partial(failures, world), ["Evicted"])
        assert (await world.admin.get("Pod", launcher))["status"]["reason"] == "Evicted"
        assert world.hardware.node_memory("n1") == 0


async def test_the_metrics_api_lags_by_a_scrape(world):
    launcher = await sized(world)
    path = f"/apis/metrics.k8s.io/v1beta1/namespaces/{world.namespace}/pods/{launcher}"

    async def gibibytes():
        server, _ = json.loads(await world.admin.client.request("GET", path))["containers"]
        return round(int(server["usage"]["memory"].removesuffix("Ki")) / 2**20, 1)

    api = await world.serve_metrics(resolution=3600)
    async with binder_running(world) as binder:
        await eventually(lambda: binder.instances)
        api.scrape()
        with pytest.raises(ApiError, match="not found"):
            await gibibytes()
        api.scrape()
        await visit(world, binder, "a")
        assert await gibibytes() == 0.6
        api.scrape()
        assert await gibibytes() == 31.3


async def test_a_binder_that_hashes_a_controlling_owner_passes_our_launcher_over(world, binder):
    ours = await add_launcher(world)
    await holds(world, ours)
    binder.build_launcher = controlled_launcher_for
    start = await serve(world, binder, "r1", "a")
    assert start.path == "cold"
    await leave(world, "r1")
    theirs = await world.admin.get("Pod", start.launcher)
    notes = {FMA + "launcher-config-hash": annotation(theirs, "launcher-config-hash")}
    await leave(world, start.launcher)
    await world.admin.patch("Pod", ours, {"metadata": {"annotations": notes}})
    assert (await serve(world, binder, "r2", "a")).launcher == ours


async def test_a_binder_with_a_port_pool_ignores_the_models_port(our_world):
    world, config = our_world, objects.config("vllm")
    config["spec"]["inferencePorts"] = [9000, 9001]
    portless = objects.server_config("portless", "vllm", options="--model portless")
    del portless["spec"]["modelServerConfig"]["port"]
    await world.add_nodes("n1", resources={GPU: 1})
    await world.apply(config, portless, MODELS["c"], MODELS["port-of-c"])
    async with binder_running(world, port_pool=True) as binder:
        await visit(world, binder, "portless", "c", "port-of-c", "c")
        (held,) = binder.instances.values()
        assert {each.model: each.port for each in held} == {"c": 9001, "port-of-c": 9000}
        assert binder.starts[-1].path == "hot"
        binder.id_salt = "newer"
        assert (await serve(world, binder, "salted", "c")).path == "warm"


async def test_a_kubelet_that_lost_a_gpu_refuses_only_gpu_pods(world, binder):
    world.kubelet.lost_a_gpu.add("n1")
    await holds(world, await add_launcher(world))
    await world.admin.create(objects.gpu_requester("r1", "a"))

    async def reason():
        return (await world.admin.get("Pod", "r1"))["status"].get("reason")

    await eventually(reason, "UnexpectedAdmissionError")


async def test_a_crashed_preloader_restarts_and_its_sidecar_outlives_it(world):
    await world.add_nodes("n1", resources={GPU: 1})
    await inject_sidecars(world)
    container = {"name": "preloader", "image": objects.IMAGE, "env": [{"name": "A"}]}
    container["command"] = ["launcher-populator", "--version"]
    pod = objects.requester("p", "n1", "")
    pod["metadata"]["labels"], pod["spec"]["containers"] = {PRELOADERS: "true"}, [container]

    class CrashingAtOnce(dict):
        def __setitem__(self, uid, started):
            super().__setitem__(uid, started)
            started.crash()

    world.kubelet.containers = CrashingAtOnce()
    await world.admin.create(pod)

    async def ended():
        status = (await world.admin.get("Pod", "p"))["status"]
        states = (each["state"] for each in status.get("containerStatuses", ()))
        return any("terminated" in state for state in states) and status

    status = await eventually(ended)
    sidecar, preloader = status["containerStatuses"]
    assert (status["phase"], list(sidecar["state"])) == ("Running", ["running"])
    assert (preloader["restartCount"], preloader["lastState"]["terminated"]["exitCode"]) == (1, 137)
    await leave(world, "p")
