"""`rollout status` and `rollout promote`."""

import asyncio
import json

import pytest

from controller.cli.commands.rollout import _follow
from controller.cli.errors import Failure
from controller.cli.inspector import Inspector
from controller.cli.promotion import prepare, promote
from controller.sandbox.objects import config
from tests.api.test_rollouts import (
    MISSING,
    NEW,
    NEWER,
    booting,
    names_of,
    next_config,
    pool_of_kinds,
    stage,
)
from tests.support.commands import report
from tests.support.launchers import boot, with_options
from tests.support.waiting import eventually
from tests.support.world import CONFIG

KINDS = {"h100": ("amd64", "H100", 8), "l4": ("arm64", "L4", 1)}


async def template(world, name="vllm"):
    return (await world.admin.get(CONFIG, name))["spec"]["podTemplate"]


async def inspected(world):
    inspector = Inspector(world.admin.client, (world.namespace,), world.namespace, {"min_ready": 0})
    await inspector.read()
    return inspector


async def test_a_pipeline_waits_for_the_staging_and_promotes_it(world):
    await pool_of_kinds(world, **KINDS)
    before = await template(world)
    await world.apply(next_config())
    await booting(world, 2)

    late = await world.cli("rollout", "status", "vllm", "--wait", "--timeout=1s", "-o", "json")
    assert (late.returncode, "not complete after 1s" in late.stderr) == (1, True), late.stderr
    found = json.loads(late.stdout)
    assert (found["phase"], found["wanted"], found["ready"]) == ("Staging", 4, 0)
    assert [(x["kind"], x["bootingNodes"], x["waitingNodes"]) for x in found["hardware"]] == [
        ("amd64, H100, 8 gpu", 1, 1),
        ("arm64, L4, 1 gpu", 1, 1),
    ]
    assert "a canary goes first" in found["hardware"][0]["reason"]
    early = await world.cli("rollout", "promote", "vllm")
    assert (early.returncode, "0 of 4 staged" in early.stderr) == (1, True), early.stderr

    world.kubelet.starting = True
    # Flags may come first, and the next config's name will do.
    done = await world.cli("-n", world.namespace, "rollout", "status", "vllm-next", "--wait")
    assert (done.returncode, "Staged: 4 of 4 launchers" in done.stdout) == (0, True), done.stderr
    staged = await names_of(world)
    tried = await world.cli("rollout", "promote", "vllm", "--dry-run")
    assert [line[0] for line in tried.stdout.splitlines() if NEW in line] == ["+"], tried.stderr
    assert await template(world) == before

    assert (await world.cli("rollout", "promote", "vllm-next")).returncode == 0
    assert await template(world) == await template(world, "vllm-next")
    await eventually(world.names, staged)
    assert (await report(world, "rollout", "status", "vllm", "--wait"))["phase"] == "Complete"
    assert prepare(await inspected(world), (world.namespace, "vllm")).is_done


async def test_a_new_node_holds_up_the_gate_only_once_it_has_something_warm(world):
    await world.warm_pool(1)
    await stage(world, 1)
    world.kubelet.starting = False
    await world.add_nodes("new", resources={"nvidia.com/gpu": 8})
    await booting(world, 1)
    found = await report(world, "rollout", "status", "vllm", "--wait", "--timeout=5s")
    assert (found["phase"], found["ready"], found["wanted"]) == ("Staged", 1, 2)
    live = (world.namespace, "vllm")
    assert prepare(await inspected(world), live).warnings == []

    await boot(world, *await world.names("new") - await names_of(world))
    with pytest.raises(Failure, match="1 of 2 staged"):
        prepare(await inspected(world), live)


async def test_a_halt_fails_the_wait_and_a_forced_promotion_replaces_the_whole_template(world):
    extras = config("vllm", nodeSelector={"kubernetes.io/hostname": "n1"})
    extras["spec"]["podTemplate"]["metadata"] = {"labels": {"only": "before"}}
    await world.warm_pool(1, config=extras)
    source = next_config(MISSING)
    source["spec"]["maxInstances"] = 3
    await world.apply(source)

    stuck = "--stuck-starting-threshold=1s"
    halted = await world.cli("rollout", "status", "vllm", "--wait", "--timeout=60s", stuck)
    assert halted.returncode == 1
    assert "is halted: staging on n1" in halted.stderr and "ImagePullBackOff" in halted.stderr

    forced = await world.cli("rollout", "promote", "vllm", "--force", stuck)
    assert forced.returncode == 0, forced.stderr
    assert "expect cold starts" in forced.stderr and "spec.maxInstances differs" in forced.stderr
    assert await template(world) == await template(world, "vllm-next")
    direct = await world.cli("rollout", "status", "vllm", stuck)
    assert (direct.returncode, "the rollout of vllm is halted" in direct.stderr) == (1, True)


async def test_a_promotion_outlasts_a_harmless_write_and_never_overwrites_an_edit(
    world, monkeypatch
):
    await world.warm_pool(1)
    await stage(world, 1)
    prepared = prepare(await inspected(world), (world.namespace, "vllm"))
    client, send, rivals = world.admin.client, world.admin.client.request, []

    async def overtaken(method, path, body=None, **extras):
        if isinstance(body, list) and rivals:
            await world.apply(rivals.pop())
        return await send(method, path, body, **extras)

    monkeypatch.setattr(client, "request", overtaken)
    rivals.append(with_options(config("vllm"), paused="false"))
    assert await promote(client, prepared, dry_run=True) == []
    assert not rivals

    rivals.append(config("vllm", NEWER))
    with pytest.raises(Failure, match="vllm was edited after"):
        await promote(client, prepared)
    assert (await template(world))["spec"]["containers"][0]["image"] == NEWER
    await world.apply(next_config(MISSING))
    with pytest.raises(Failure, match="vllm-next was edited after"):
        await promote(client, prepared)


async def test_a_wait_fails_if_the_staging_is_called_off(world, monkeypatch):
    monkeypatch.setattr("controller.cli.inspector.silence_logs", lambda: None)
    await world.warm_pool(1)
    await world.apply(next_config(paused="true"))
    values = {"kubeconfig": str(world.plane.api.kubeconfig()), "all_namespaces": False}
    values["namespace"], seen = (world.namespace,), []
    waiting = asyncio.create_task(_follow("vllm", values, 60, seen.append))
    await eventually(lambda: seen or waiting.done())
    await world.admin.delete(CONFIG, "vllm-next")
    last = await waiting
    assert seen[0]["hardware"][0]["reason"] == "n1: the rollout is paused"
    assert last["problems"] == ["vllm-next no longer stages its template"]


async def test_bad_input_is_named_and_changes_nothing(world):
    await world.add_nodes("n1")
    await world.set_count(1)
    await world.apply(config("vllm"), config("plain"), config("torn"))
    await world.apply(next_config(max_surge="lots"), next_config(name="lost", next_for="gone"))
    await world.apply(*(next_config(name=name, next_for="torn") for name in ("one", "two")))
    for arguments, code, words in (
        (("status", "vlm\x1b"), 2, 'did you mean "vllm"'),
        (("status", "lost"), 1, '"gone" does not exist'),
        (("status", "vllm", "--wait"), 1, "max-surge"),
        (("promote", "plain"), 1, "next-for: plain"),
        (("promote", "one", "--force"), 1, "keep one of them"),
    ):
        result = await world.cli("rollout", *arguments)
        assert (result.returncode, words in result.stderr) == (code, True), result.stderr
        assert "\x1b" not in result.stderr
    assert not world.calls("patch", "launcherconfigs")
