"""`plan` for deletions, pruning and paced rollouts."""

import yaml

from controller.model.names import INVENTORY, SIGNATURE
from controller.sandbox.objects import config, gpu_requester, policy, server_config
from tests.api.test_rollouts import stage
from tests.support.commands import report, says
from tests.support.launchers import binder_running, bound, give_a_sleeper, requesting, with_options
from tests.support.waiting import eventually

NEW = "example.test/launcher:2"


async def test_deleting_a_config_loses_its_bound_launcher_too(world, tmp_path):
    launchers = await world.warm_pool(3)
    await world.bind(min(launchers), await world.request("r1"))
    found = await report(world, "plan", "--delete", "lcfg/vllm")
    counts = [found[count] for count in ("keep", "create", "delete", "warmLost", "boundLost")]
    assert counts == [0, 0, 3, 2, 1]

    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/vllm.yaml").write_text(yaml.safe_dump(config("vllm")))
    (tmp_path / "pool.yaml").write_text(yaml.safe_dump(policy("pool", {"vllm": 3})))
    flags = ("--prune", "--fail-on-loss", "-f", tmp_path)
    assert (await report(world, "plan", "-R", *flags))["deletedObjects"] == []
    flat = await world.cli("plan", *flags)
    assert flat.returncode == 3
    assert "1 bound launcher lost, which ends the requesters r1." in flat.stdout
    assert f"skipping the subfolders {tmp_path / 'configs'}" in flat.stderr
    typo = await world.cli("plan", "--delete=lcfg/vlm")
    assert (typo.returncode, 'did you mean "vllm"' in typo.stderr) == (2, True)


async def test_deleting_a_policy_is_only_put_off_by_its_grace(world):
    launchers = await world.warm_pool(2)
    await world.bind(min(launchers), await world.request("r1"))
    found = await report(world, "plan", "--delete=lpp/pool")
    (change,) = found["changes"]
    assert [(x["name"], x["when"]) for x in change["delete"]] == [
        (max(launchers), "after a grace period")
    ]
    assert (found["keep"], found["warmLost"], found["boundLost"]) == (1, 1, 0)


async def test_creates_that_wait_their_turn_count_as_later(world):
    nodes = ("n1", "n2", "n3")
    await world.warm_pool(2, nodes)
    large = requesting(memory="1Gi")
    staged = with_options(config("next", NEW, large), next_for="vllm")
    paced = with_options(config("vllm", NEW, large), max_surge=1)
    for file, counts, why in ((staged, [6, 6, 4, 0], "canary"), (paced, [6, 0, 4, 6], "max-surge")):
        found = await report(world, "plan", files=[file])
        assert [found[x] for x in ("create", "staged", "createLater", "delete")] == counts
        assert why in found["changes"][-1]["laterBecause"]
        assert list(found["extraMemoryBytes"]) == list(nodes)
        assert all(2 * 2**30 <= x < 3 * 2**30 for x in found["extraMemoryBytes"].values())
    result = await world.cli("plan", "-A", "-", stdin=yaml.safe_dump(staged))
    assert "on n1, n2, n3." in result.stdout, result.stderr
    assert "a canary goes first" in result.stdout

    await world.apply(staged)
    await eventually(world.ready, dict.fromkeys(nodes, 4))


async def test_a_promotion_loses_nothing_and_its_rollback_window_is_no_later_edits_loss(world):
    await give_a_sleeper(world, *await world.warm_pool(2, leader_elect=True))
    await stage(world, 2)
    promoted = config("vllm", NEW)
    found = await report(world, "plan", "--fail-on-loss", files=[promoted])
    assert (found["keep"], found["delete"], found["warmLost"]) == (2, 2, 0)
    found = await report(world, "plan", files=[promoted, policy("pool", {"vllm": 1})])
    assert (found["keep"], found["delete"], found["warmLost"]) == (1, 3, 1)

    await world.apply(promoted)
    await eventually(lambda: says(world, "after the rollback window", "plan"))
    await world.stop()
    await world.add_nodes("n2")
    found = await report(world, "plan", "--fail-on-loss", files=[server_config("code", "vllm")])
    assert (found["changes"], found["createAnyway"], found["deleteAnyway"]) == ([], 2, 2)
    assert (await report(world, "plan", "--delete=lcfg/vllm"))["warmLost"] == 4


async def test_a_model_that_a_staged_launcher_holds_is_not_lost(world):
    async def put_to_sleep(name):
        await world.apply(gpu_requester(name, "chat"))
        await eventually(lambda: says(world, '"Served"', "explain", f"pod/{name}"))
        await world.admin.delete("Pod", name)
        await eventually(lambda: bound(world), {})
        await world.settle()

    await world.warm_pool(1, config=with_options(config("vllm"), steer="true"))
    async with binder_running(world):
        await put_to_sleep("r1")
        (staged,) = await stage(world, 1)
        promoted = config("vllm", NEW)
        assert (await report(world, "plan", files=[promoted]))["sleepersLost"] == {"chat": 1}
        (old,) = await world.names() - {staged}
    notes = (await world.admin.get("Pod", old))["metadata"]["annotations"]
    await world.stop()
    held = {name: notes[name] for name in (SIGNATURE, INVENTORY)}
    await world.admin.patch("Pod", staged, {"metadata": {"annotations": held}})
    found = await report(world, "plan", files=[promoted])
    assert (found["changes"][0]["delete"][0]["sleepers"], found["sleepersLost"]) == (["chat"], {})
