"""Binders that behave as FMA v0.8 is said to: other hashes, and ports from a pool."""

import json
from functools import partial

import pytest
from click.testing import CliRunner

from cache.errors import ApiError
from controller.cli.demo.command import launcher_for
from controller.cli.main import main
from controller.sandbox import objects
from controller.sandbox.objects import FMA, GPU, annotation
from tests.api.test_sandbox import leave, serve, signature, visit
from tests.support.commands import report, says
from tests.support.launchers import binder_running, controlled_launcher_for, deleted, with_options
from tests.support.preloading import PRIORITY_CLASS, harm_done
from tests.support.waiting import eventually
from tests.support.world import CONFIG
from tests.unit.test_fma_versions import BAD_POOLS, pooled

HASHES = (FMA + "launcher-populator-template-hash", FMA + "launcher-config-hash")


def model(name, port=8005):
    options = f"--model {name} --enable-sleep-mode --gpu-memory-utilization 0.5"
    item = objects.server_config(name, "vllm", port, options, {"sleep-memory": "1Gi"})
    if not port:
        del item["spec"]["modelServerConfig"]["port"]
    return item


def hashes(pod):
    return [pod["metadata"]["annotations"].get(name) for name in HASHES]


async def all_match(world, build):
    wanted = hashes(build(await world.admin.get(CONFIG, "vllm"), "n1"))
    return all(hashes(pod) == wanted for pod in await world.launchers())


async def all_show_a_model(world):
    shown = [annotation(pod, "vllm-instance-signature") for pod in await world.launchers()]
    return all(each and each != signature([]) for each in shown)


async def test_a_switch_of_the_binder_either_way_keeps_launchers_and_sleepers(world):
    await world.add_nodes("n1", resources={GPU: 1})
    await world.apply(objects.config("vllm"), model("a"), model("b", 8006))
    await world.set_count(1)
    async with binder_running(world) as binder:
        await world.start(leader_elect=True)
        await eventually(world.ready, {"n1": 1})
        await visit(world, binder, "a")
        for version, build in (("v0.8", controlled_launcher_for), ("v0.6", launcher_for)):
            binder.build_launcher = build
            await serve(world, binder, version, "b")
            # A real load outlasts the sidecar's lag, but this one is instant.
            await eventually(partial(all_show_a_model, world))
            await leave(world, version)
            await eventually(partial(all_match, world, build))
            await eventually(partial(world.metric, "fma_populator_fma_version", version=version), 1)
            await eventually(partial(says, world, f'"version": "{version}"', "status"))
            await world.restart(leader_elect=True)
            await visit(world, binder, "a")
    assert [each.path for each in binder.starts] == ["warm", "cold", "hot", "cold", "hot"]
    assert (deleted(world), len(world.stored("create"))) == ([], 1)
    assert len(await world.events("FmaVersionChanged")) == 2
    assert world.metric("fma_populator_hash_mismatch") == 0


async def test_with_the_setting_no_start_is_cold_and_render_and_plan_follow_it(world):
    await world.add_nodes("n1", resources={GPU: 1})
    await world.apply(objects.config("vllm"), model("a"))
    await world.set_count(1)
    await world.start(fma_version="v0.8")
    await eventually(world.ready, {"n1": 1})
    async with binder_running(world, controlling_owner=True) as binder:
        assert (await serve(world, binder, "r", "a")).path == "warm"
        await leave(world, "r")
    config = await world.admin.get(CONFIG, "vllm")
    arguments = ["render", "-f", "-", "--node=n1", "--fma-version=v0.8", "-o", "json"]
    rendered = json.loads(CliRunner().invoke(main, arguments, json.dumps(config)).stdout)
    assert rendered["items"][0]["metadata"] == controlled_launcher_for(config, "n1")["metadata"]
    for version, patches in (("v0.8", 0), ("v0.6", 1)):
        found = await report(world, "plan", f"--fma-version={version}")
        assert (found["keep"], found["delete"], found["patchHashes"]) == (1, 0, patches)


async def test_under_a_pool_models_are_preloaded_and_steered_to_until_an_id_differs(our_world):
    world = our_world
    await world.add_nodes("n1", resources={GPU: 1})
    await world.apply_until_the_end(PRIORITY_CLASS)
    await world.apply(pooled([9000, 9001], "vllm"), with_options(model("a", 0), preload=1))
    await world.apply(model("b"), model("c", 0))
    await world.set_count(1)
    async with binder_running(world, port_pool=True, serves_http=True) as binder:
        await world.start(preloader_image="populator:1", preloader_priority_class="preloader")
        await eventually(partial(world.admin.items, "Pod", objects.ASLEEP + "a"))
        assert [each.port for each in binder.api.created] == [9000]
        await visit(world, binder, "a", "b")
        assert binder.starts[0].path == "hot"
        await eventually(partial(world.admin.items, "Pod", objects.ASLEEP + "b"))
        assert "modelServerConfig" not in json.dumps(await report(world, "models"))
        assert await world.events("InstanceIdMismatch") == []
        binder.id_salt = "newer"
        start = await serve(world, binder, "salted", "c")
        assert annotation(await world.admin.get("Pod", start.launcher), "server-port") != "0"
        (event,) = await eventually(partial(world.events, "InstanceIdMismatch"))
        assert event["involvedObject"]["name"] == "c"
        await leave(world, "salted")
        await world.stop()
        assert harm_done(binder) == []


async def test_our_crd_refuses_a_bad_pool(our_world):
    for ports in BAD_POOLS:
        with pytest.raises(ApiError, match="inferencePorts"):
            await our_world.admin.create(pooled(ports))
    await our_world.admin.create(pooled([8000, 8002]))
