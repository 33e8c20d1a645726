"""The real preloader program, against launchers that speak FMA's API."""

import signal
from contextlib import asynccontextmanager
from functools import partial

import pytest

from controller.sandbox import objects
from controller.sandbox.instances import instance_notes
from controller.sandbox.objects import name_of
from tests.support.commands import report, says
from tests.support.launchers import binder_running, with_options
from tests.support.preloading import PRELOADERS, PRIORITY_CLASS, harm_done, left_awake, model
from tests.support.waiting import eventually

SETTINGS = {"preloader_image": "populator:1", "preloader_priority_class": "preloader"}
FOREVER = 3600


@asynccontextmanager
async def preloading(world, gpus=1, launchers=1, load_seconds=0.3, dra=False, **settings):
    """One node with Ready launchers. Any clash or harm to a bound instance fails the test."""
    await world.add_nodes("n1", resources={} if dra else {objects.GPU: gpus})
    await world.apply_until_the_end(PRIORITY_CLASS, *[objects.device_class()] * dra)
    if dra:
        await world.kubelet.publish_gpus("n1", gpus)
    await world.apply(objects.config("vllm"), model("other", 8101))
    await world.set_count(launchers)
    async with binder_running(world, serves_http=True) as binder:
        binder.load_seconds = load_seconds
        await world.start(**SETTINGS, **settings)
        await eventually(world.ready, {"n1": launchers})
        yield binder
        await world.stop()
        assert harm_done(binder) == []


def states(binder):
    return sorted((x.model, x.state) for held in binder.instances.values() for x in held)


async def preloaders(world):
    return await world.admin.items("Pod", PRELOADERS)


async def labelled(world, name="chat"):
    return await world.admin.items("Pod", objects.ASLEEP + name)


async def start(world, binder, name, wanted="chat", **given):
    await world.admin.create(objects.gpu_requester(name, wanted, steered=True, **given))
    return await eventually(lambda: next((x for x in binder.starts if x.requester == name), None))


async def loading(world, binder):
    binder.load_seconds = FOREVER
    await world.apply(model("chat", 8100, 1))
    await eventually(partial(states, binder), [("chat", "loading")])
    binder.load_seconds = 0.3
    ((pod,), (container,)) = await preloaders(world), world.kubelet.containers.values()
    return pod, container


async def test_a_first_start_is_hot_and_every_report_knows_of_the_spare(world):
    async with preloading(world, leader_elect=True) as binder:
        chat = model("chat", 8100, 1)
        chat["spec"]["modelServerConfig"]["env_vars"] = {"VLLM_SERVER_DEV_MODE": "1"}
        await eventually(lambda: world.admin.items("ConfigMap"))
        assert [x["wanted"] for x in (await report(world, "plan", files=[chat]))["spares"]] == [1]
        await world.apply(chat)
        await eventually(partial(labelled, world))
        await eventually(partial(preloaders, world), [])
        (created,) = binder.api.created
        assert created.config["env_vars"] == {"VLLM_SERVER_DEV_MODE": "1"}
        assert created.config["options"] == "--model chat --port 8100"
        status = await world.cli("status", "--wait", "--timeout=0s")
        assert (status.returncode, "1 of 1 spare held. Sleepers take 8Gi" in status.stdout) == (
            0,
            True,
        )
        assert "preloaded" in (await world.cli("models")).stdout
        assert world.metric("fma_populator_preloads_total", result="loaded") == 1
        assert world.metric("fma_populator_preload_gpu_seconds_total") > 0
        assert world.metric("fma_populator_sleep_memory_bytes") == 8 * 2**30
        assert (await start(world, binder, "first")).path == "hot"
        await eventually(partial(world.metric, "fma_populator_spares_missing", kind="declared"), 1)
        status = await world.cli("status", "--wait", "--timeout=0s")
        assert (status.returncode, "quarter of the GPUs" in status.stderr) == (1, True)


async def test_under_dra_it_aims_at_a_gpu_for_each_model(world):
    async with preloading(world, gpus=4, launchers=2, dra=True, steer_devices=True) as binder:
        await world.apply(model("chat", 8100, 1, "-tp 2"), model("code", 8102, 1))
        await eventually(partial(states, binder), [("chat", "asleep"), ("code", "asleep")])
        assert len({gpu for each in binder.api.created for gpu in each.gpus}) == 3
        await eventually(partial(world.admin.items, "ResourceClaim"), [])


async def test_its_pod_is_restricted_has_no_token_and_follows_the_models_requesters(world):
    async with preloading(world) as binder:
        await world.apply(model("chat", 8100))
        requester = objects.gpu_requester("r", "chat")
        requester["spec"]["tolerations"] = [{"key": "team", "operator": "Exists"}]
        await world.admin.create(requester)
        await eventually(lambda: binder.starts)
        await world.admin.delete("Pod", "r")
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        await world.admin.patch("Namespace", world.namespace, {"metadata": {"labels": labels}})
        await eventually(partial(labelled, world))
        binder.load_seconds = FOREVER
        await world.apply(model("chat", 8100, 1, "--edited"))
        (pod,) = await eventually(partial(preloaders, world))
    spec = pod["spec"]
    assert (spec["priority"], spec["automountServiceAccountToken"]) == (-100, False)
    assert spec["shareProcessNamespace"], "as PID 1 it would lose an early SIGTERM"
    assert requester["spec"]["tolerations"][0] in spec["tolerations"]


async def test_a_requester_that_needs_the_gpu_ends_the_load_before_it_gets_it(world):
    async with preloading(world) as binder:
        await loading(world, binder)
        await start(world, binder, "urgent", "other")
        assert states(binder) == [("other", "awake")]


async def test_a_requester_that_takes_the_launcher_and_the_port_in_mid_load_is_left_alone(world):
    async with preloading(world, gpus=2) as binder:
        await world.apply(model("other", 8100))
        await loading(world, binder)
        await start(world, binder, "same-port", "other")
        await eventually(lambda: world.kubelet.containers, {})
        assert states(binder) == [("other", "awake")]


async def test_one_that_crashes_restarts_in_place_and_finishes_under_a_new_leader(world):
    async with preloading(world) as binder:
        _, container = await loading(world, binder)
        await world.stop()
        container.process.signal(signal.SIGKILL)
        await eventually(lambda: container.restarts, 1)
        binder.set_state(*binder.instances, binder.api.created[0].id, "awake")
        await eventually(lambda: world.kubelet.containers, {})
        await world.start(**SETTINGS)
        await eventually(partial(labelled, world))
        assert (await start(world, binder, "first")).path == "hot"
        assert len(binder.api.created) == 1


async def test_what_a_vanished_one_left_awake_is_removed(world):
    async with preloading(world) as binder:
        pod, container = await loading(world, binder)
        before = await world.names()
        await eventually(lambda: world.controller.engine.cluster.history.strays)
        container.process.pause()
        await world.admin.delete("Pod", name_of(pod), gracePeriodSeconds=0)

        async def later():
            await world.clock.advance(1)
            return states(binder)

        await eventually(later, [("chat", "asleep")])
        assert (left_awake(binder), await world.names()) == ([], before)


async def test_the_launcher_goes_with_no_wait_if_the_cleanup_is_given_another_gpu(world):
    async with preloading(world, gpus=2) as binder:
        pod, container = await loading(world, binder)
        ((launcher, (instance,)),) = binder.instances.items()
        await eventually(lambda: world.controller.engine.cluster.history.strays)
        container.process.pause()
        elsewhere = instance.config | {"gpu_uuids": [objects.gpu_uuid("n1", 1)]}
        binder.instances[launcher] = [instance._replace(config=elsewhere)]
        await world.admin.delete("Pod", name_of(pod), gracePeriodSeconds=0)
        await eventually(lambda: launcher not in binder.instances)


async def test_what_it_left_goes_while_a_requester_loads_its_own_model_beside_it(world):
    async with preloading(world, gpus=2) as binder:
        pod, container = await loading(world, binder)
        await eventually(lambda: world.controller.engine.cluster.history.strays)
        container.process.pause()
        binder.load_seconds = FOREVER
        await world.admin.create(objects.gpu_requester("r", "other"))
        await eventually(lambda: len(states(binder)), 2)
        await world.admin.delete("Pod", name_of(pod), gracePeriodSeconds=0)

        async def later():
            await world.clock.advance(1)
            return [name for name, _ in states(binder)]

        await eventually(later, ["other"])


async def test_a_model_that_cannot_load_backs_off_with_the_launchers_error(world):
    async with preloading(world, leader_elect=True) as binder:
        binder.crashing.add("chat")
        await world.apply(model("chat", 8100, 1))
        (event,) = await eventually(partial(world.events, "PreloadFailed"))
        assert "CUDA out of memory" in event["message"]
        await eventually(partial(says, world, "CUDA out of memory", "explain", "isc/chat"))
        await world.restart(**SETTINGS, leader_elect=True)
        assert (len(binder.api.created), states(binder)) == (1, [])
        await world.apply(model("chat", 8100, 1, "--mended"))
        binder.crashing.clear()
        await eventually(partial(states, binder), [("chat", "asleep")])


async def test_quota_is_left_for_requesters_and_a_cordon_ends_a_preload(world):
    async with preloading(world, leader_elect=True) as binder:
        await world.set_quota(3)
        await world.settle()
        await world.apply(model("chat", 8100, 1))
        await eventually(partial(says, world, "kept for requesters", "status"))
        assert binder.api.created == []
        binder.load_seconds = FOREVER
        await world.set_quota(10)
        await eventually(partial(states, binder), [("chat", "loading")])
        await world.admin.patch("Node", "n1", {"spec": {"unschedulable": True}})
        await eventually(partial(preloaders, world), [])
        assert states(binder) == []


async def test_a_model_whose_id_the_binder_computes_otherwise_is_not_preloaded(world):
    async with preloading(world, gpus=2) as binder:
        (launcher,) = await world.launchers()
        notes = instance_notes(model("other", 8101), ["GPU-1"]) | {"instance-id": "Iotheri"}
        notes = {objects.FMA + k: v for k, v in (notes | {"requester": "1 r"}).items()}
        await world.binder.patch("Pod", name_of(launcher), {"metadata": {"annotations": notes}})
        await eventually(partial(world.events, "InstanceIdMismatch"))
        await world.apply(model("other", 8101, 1))
        await world.set_count(2)
        await eventually(world.ready, {"n1": 2})
        await world.after(5)
        assert (await preloaders(world), binder.api.created) == ([], [])


@pytest.mark.parametrize("loads", [True, False])
async def test_a_staging_is_complete_only_once_its_image_has_loaded_the_spares(world, loads):
    image = "example.test/launcher:2"
    async with preloading(world, leader_elect=True) as binder:
        binder.crashing = set() if loads else {image}
        await world.apply(model("chat", 8100, 1))
        await eventually(partial(labelled, world))
        await world.apply(with_options(objects.config("next", image), next_for="vllm"))
        words = '"phase": "Staged"' if loads else "chat cannot be loaded"
        await eventually(partial(says, world, words, "status"))
        assert states(binder) == [("chat", "asleep")] * (1 + loads)
        promoted = await world.cli("rollout", "promote", "vllm")
        assert (promoted.returncode == 0) == loads, promoted.stderr
        first = await start(world, binder, "first")
        served_by = (await world.admin.get("Pod", first.launcher))["spec"]["containers"][0]
        assert (first.path, served_by["image"] == image) == ("hot", loads)
