"""A load has a launcher of its own. The real preloader program runs against FMA's launcher API."""

from functools import partial

import pytest

from controller.sandbox import objects
from controller.sandbox.instances import instance_notes
from controller.sandbox.objects import name_of, uid_of
from tests.support.commands import report, says
from tests.support.loads import (
    FOREVER,
    HASH,
    LOADING,
    OPTIONS,
    SETTINGS,
    begin_load,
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
from tests.support.waiting import eventually


async def test_a_first_start_is_hot_and_every_report_knows_of_the_spare(world):
    async with preloading(world, gpus=2) as binder:
        chat = model("chat", 1, env={"VLLM_SERVER_DEV_MODE": "1"})
        await eventually(lambda: world.admin.items("ConfigMap"))
        assert [x["wanted"] for x in (await report(world, "plan", files=[chat]))["spares"]] == [1]
        await world.apply(chat)
        await eventually(partial(spare_nodes, world))
        await eventually(partial(preloaders, world), [])
        assert states(binder) == [("chat", "asleep")] * 2, "a device plugin may give either GPU"
        assert binder.api.created[0].config["env_vars"] == {"VLLM_SERVER_DEV_MODE": "1"}
        assert binder.api.created[0].config["options"] == f"--model chat {OPTIONS} --port 8005"
        status = await world.cli("status", "--wait", "--timeout=30s")
        assert status.returncode == 0, status
        assert world.metric("fma_populator_preloads_total", result="loaded") == 2
        assert world.metric("fma_populator_preload_gpu_seconds_total") > 0
        assert [(await start(world, binder, name)).path for name in "ab"] == ["hot", "hot"]
        await eventually(partial(world.metric, "fma_populator_spares_missing", kind="declared"), 1)
        await eventually(partial(says, world, "only 0 of 2 GPUs are free", "explain", "isc/chat"))


async def test_under_dra_each_model_gets_all_the_gpus_that_vllm_would_use(world):
    async with preloading(world, gpus=4, dra=True) as binder:
        await world.apply(model("chat", 1, f"{OPTIONS} --data-parallel-size 2"), model("code", 1))
        await until_states(binder, ("chat", "asleep"), ("code", "asleep"))
        assert len({gpu for each in binder.api.created for gpu in each.gpus}) == 3
        await eventually(partial(world.admin.items, "ResourceClaim"), [])


async def test_a_requester_cannot_get_a_loading_launcher_and_a_failover_loses_no_load(world):
    async with preloading(world, gpus=2, dra=True) as binder:
        await world.apply(objects.claim_template("any"))
        pod, container, launcher = await begin_load(world, binder)
        assert launcher["metadata"]["annotations"][LOADING].endswith(name_of(pod))
        await world.stop()
        for name in await world.names() - {name_of(launcher)}:
            await world.admin.delete("Pod", name)
        served = await start(world, binder, "r", "other", claim_template="any")
        assert (served.path, states(binder)) == ("cold", [("chat", "loading"), ("other", "awake")])

        await world.start(**SETTINGS)
        await world.settle()
        container.crash()
        await eventually(lambda: container.restarts, 1)
        await world.stop()
        finish_load(binder, launcher)
        await eventually(lambda: world.kubelet.containers, {})
        await world.admin.delete("ConfigMap", "launcher-populator-history")
        await world.start(**SETTINGS)
        await eventually(partial(hidden, world), [])
        served = await start(world, binder, "first", claim_template="any")
        assert (served.path, served.launcher) == ("hot", name_of(launcher))
        assert len(binder.api.created) == 1


@pytest.mark.parametrize("leads", [True, False])
async def test_a_load_that_is_in_a_long_sleep_call_ends_before_a_requester_gets_its_gpu(
    world, leads
):
    """With no leader, the scheduler preempts the preloader, which must free the GPU by itself."""
    async with preloading(world) as binder:
        binder.sleep_seconds = FOREVER
        await world.apply(model("chat", 1))
        await until_states(binder, ("chat", "awake"))
        (launcher,) = await hidden(world)
        if not leads:
            await world.stop()
        await start(world, binder, "urgent", "other")
        assert states(binder) == [("other", "awake")]
        if not leads:
            await world.start(**SETTINGS)
        await eventually(lambda: uid_of(launcher) not in binder.pods)
        assert await world.events("PreloadFailed") == []


async def test_the_launcher_of_a_preloader_that_is_force_deleted_or_vanishes_is_deleted(world):
    async with preloading(world) as binder:
        pod, container, launcher = await begin_load(world, binder)
        container.process.pause()
        binder.load_seconds = FOREVER
        await world.stop()
        await world.admin.delete("Pod", name_of(pod), gracePeriodSeconds=0)
        await world.admin.delete("ConfigMap", "launcher-populator-history")
        await world.start(**SETTINGS)
        await eventually(lambda: uid_of(launcher) not in binder.pods)

        pod, container, launcher = await begin_load(world, binder)
        container.process.pause()
        # Nothing holds the GPU once the Pod is gone, so our delete races the requester's start.
        world.kubelet.start_seconds = 1
        await world.admin.create(objects.gpu_requester("urgent", "other"))
        await world.admin.delete("Pod", name_of(pod), gracePeriodSeconds=0)
        await until_states(binder, ("other", "awake"))
        assert name_of(launcher) not in await world.names()


async def test_a_cordon_ends_a_load_and_its_launcher(world):
    async with preloading(world) as binder:
        await begin_load(world, binder)
        await world.admin.patch("Node", "n1", {"spec": {"unschedulable": True}})
        await eventually(partial(preloaders, world), [])
        assert (states(binder), await hidden(world)) == ([], [])


async def test_pods_that_only_look_like_preloaders_take_no_slot_and_no_launcher(world):
    other = await world.another_namespace()
    async with preloading(world, namespaces=(world.namespace, other.namespace)) as binder:
        pod, _, launcher = await begin_load(world, binder)
        for number in range(4):
            name, meta = f"copy-{number}", pod["metadata"]
            notes = {k: v.replace(name_of(pod), name) for k, v in meta["annotations"].items()}
            metadata = {"name": name, "labels": meta["labels"], "annotations": notes}
            spec = pod["spec"] | {"nodeName": "", "schedulerName": "nobody"}
            await other.create(
                {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
            )
        await world.settle()
        await world.apply(model("code", 1))
        finish_load(binder, launcher)
        await until_states(binder, ("chat", "asleep"), ("code", "asleep"))
        await eventually(partial(hidden, world), [])
        assert HASH in (await world.admin.get("Pod", name_of(launcher)))["metadata"]["annotations"]


async def test_a_model_whose_id_the_binder_computes_otherwise_is_not_preloaded(world):
    async with preloading(world, gpus=2) as binder:
        (launcher,) = await world.launchers()
        notes = instance_notes(model("other"), ["GPU-1"]) | {"instance-id": "Iotheri"}
        notes = {objects.FMA + k: v for k, v in (notes | {"requester": "1 r"}).items()}
        await world.binder.patch("Pod", name_of(launcher), {"metadata": {"annotations": notes}})
        await eventually(partial(world.events, "InstanceIdMismatch"))
        await world.apply(model("other", 1))
        await told(world, "other", "would wake no preload")
        assert (await preloaders(world), binder.api.created) == ([], [])


@pytest.mark.parametrize("loads", [True, False])
async def test_a_staging_is_complete_only_once_its_image_has_loaded_the_spares(world, loads):
    image = "example.test/launcher:2"
    async with preloading(world) as binder:
        binder.crashing = set() if loads else {image}
        await world.apply(model("chat", 1))
        await eventually(partial(spare_nodes, world))
        await world.apply(config("next", image, annotations={"next-for": "vllm"}))
        words = '"phase": "Staged"' if loads else "CUDA out of memory"
        await eventually(partial(says, world, words, "status"))
        assert states(binder) == [("chat", "asleep")] * (1 + loads)
        promoted = await world.cli("rollout", "promote", "vllm")
        assert (promoted.returncode == 0) == loads, promoted.stderr
        first = await start(world, binder, "first")
        served_by = (await world.admin.get("Pod", first.launcher))["spec"]["containers"][0]
        assert (first.path, served_by["image"] == image) == ("hot", loads)
