"""The commands, Events and metrics agree about sizes, room and spares."""

from functools import partial

from tests.support.commands import planned, report, says
from tests.support.loads import begin_load, config, model, preloading
from tests.support.waiting import eventually


async def test_status_waits_for_auto_and_then_shows_sizes_and_room_as_the_leader_has_them(world):
    async with preloading(world, gpus=2, dra=True):
        await eventually(lambda: world.admin.items("ConfigMap"))
        await world.apply(
            config(annotations={"preload": "auto"}),
            model("chat", sleep_memory="16Gi"),
            model("awake", options="--gpu-memory-utilization 0.85"),
        )
        waited = await world.cli("status", "--wait", "--timeout=90s")
        assert waited.returncode == 0, waited
        assert "2 of 3 spares available" in waited.stdout
        assert "model awake: it cannot be preloaded: its options lack" in waited.stdout
        await eventually(partial(world.events, "SleepMemoryTooLow"))
        await eventually(partial(says, world, "its sleep-memory of 16Gi is below", "models"))

        status = await report(world, "status")
        (room,) = status["room"]
        assert [each["sizeSource"] for each in status["models"]] == ["limit", "bounded", "bounded"]
        assert (room["gpusBy"], room["gpuSleepers"], room["gpuSleepersLimit"]) == ("DRA", 2, 10)
        assert room["memoryBytes"] == world.metric("fma_populator_instance_memory_bytes")
        assert world.metric("fma_populator_model_spares_missing", model="awake") == 1
        assert (await planned(world))[2] == 0


async def test_explain_knows_a_launcher_that_is_hidden_for_a_load(world):
    async with preloading(world) as binder:
        _, _, launcher = await begin_load(world, binder)
        explained = await world.cli("explain", f"pod/{launcher['metadata']['name']}")
        assert "loads chat" in explained.stdout.splitlines()[-1]
        assert "Preloading asks for 2" in explained.stdout
        assert "old template" not in explained.stdout
        await eventually(partial(world.metric, "fma_populator_launchers_preloading"), 1)
        assert world.metric("fma_populator_launchers_short") == 0
