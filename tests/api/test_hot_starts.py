"""Steering labels, the inventory and the accounting, with the real scheduler."""

import json
import signal

import pytest
import yaml

from controller.cli.demo.command import launcher_for
from controller.model.names import INVENTORY, NEXT_PREFIX, WARM, asleep_label, is_steering_label
from controller.sandbox import objects
from controller.sandbox.admin import connect
from controller.sandbox.binder import Binder
from controller.sandbox.objects import FMA, GPU, annotation
from tests.api.test_sandbox import leave, serve
from tests.support.proxy import first_do
from tests.support.waiting import eventually

OPTED_OUT = {"steer": "false"}
LONG = "long." * 50 + "abc"
PORTS = {"a": 8001, "b": 8002, "c": 8003, LONG: 8004}
STARTS = "fma_populator_starts_total"


def model(name, options=""):
    return objects.server_config(name, "vllm", PORTS[name], f"--model {name}{options}")


@pytest.fixture
async def binder(world):
    world.kubelet.lowest_gpu_first = True
    await world.apply(*map(model, PORTS))
    async with (
        connect(world.plane.api.kubeconfig("binder"), world.namespace) as admin,
        Binder(admin, launcher_for, signature_lag=0).running() as binder,
    ):
        yield binder


async def steered_pool(world, launchers=1, nodes=("n1",), annotations=None, **settings):
    config = objects.config("vllm", annotations=annotations)
    return sorted(await world.warm_pool(launchers, nodes, config=config, **settings))


async def labelled(world, launcher, *models, warm=True):
    """`warm` is whether any launcher on its node has that label. `next` is tested elsewhere."""

    async def labels():
        own = (await world.admin.get("Pod", launcher))["metadata"]["labels"]
        others = await world.admin.items("Pod", f"{WARM},{FMA}node-name={own[FMA + 'node-name']}")
        steering = {x for x in own if is_steering_label(x) and not x.startswith(NEXT_PREFIX)}
        return steering - {WARM}, len(others)

    await eventually(labels, ({*map(asleep_label, models)}, int(warm)))


async def visit(world, binder, name, model, **options):
    start = await serve(world, binder, name, model, **options)
    await leave(world, name)
    return start


async def inventory(world, launcher):
    text = (await world.admin.get("Pod", launcher))["metadata"]["annotations"].get(INVENTORY)
    return text and {each[1]: each[4] for each in json.loads(text)["instances"]}


def starts(world):
    found = (each for each in world.scrape() if each.name == STARTS and each.value)
    return {(each.labels["path"], each.labels["cause"]): each.value for each in found}


async def test_labels_follow_binds_evictions_edits_a_restart_and_opting_out(world, binder):
    (launcher,) = await steered_pool(world)
    await labelled(world, launcher)
    for number, (name, *held) in enumerate(("aa", "bab", "aab", "cbc", "aac")):
        await visit(world, binder, f"r{number}", name)
        await labelled(world, launcher, *held)
    await world.settle()
    assert starts(world) == {
        ("warm", "never_loaded"): 3,
        ("hot", "none"): 1,
        ("warm", "evicted"): 1,
    }
    assert world.metric("fma_populator_start_wait_seconds_count") == 5
    assert world.metric("fma_populator_sleepers") == 2
    assert (await inventory(world, launcher)).items() >= {"a": 1, "c": 1}.items()

    patches = len(world.calls("patch"))
    await world.restart()
    await world.after(3600)
    assert len(world.calls("patch")) == patches
    assert starts(world) == {}

    edit = yaml.safe_dump(model("a", " --edited"))
    preview = await world.cli("plan", "--fail-on-loss", "-", stdin=edit)
    assert (preview.returncode, "Sleeping models lost: 1 of a." in preview.stdout) == (3, True)
    await world.apply(model("a", " --edited"))
    await labelled(world, launcher, "c")
    await eventually(lambda: world.metric("fma_populator_sleepers"), 1)
    await world.apply(model("a"))
    await world.settle()
    await labelled(world, launcher, "c")

    await world.apply(objects.config("vllm", annotations=OPTED_OUT))
    await labelled(world, launcher, warm=False)
    assert await inventory(world, launcher) is None
    assert {call.code for call in world.calls("patch")} <= {200, 409}
    assert await world.names() == {launcher}


async def test_after_opting_out_starts_are_counted_and_nothing_is_patched(world, binder):
    await steered_pool(world, annotations=OPTED_OUT)
    for name in ("r1", "r2"):
        await visit(world, binder, name, "a")
        await eventually(lambda: world.metric("fma_populator_sleepers"), 1)
    await world.after(3600)
    assert starts(world) == {("warm", "never_loaded"): 1, ("hot", "none"): 1}
    assert not world.calls("patch")


async def test_a_sleeper_is_out_of_reach_while_another_requester_has_its_gpu(world, binder):
    await steered_pool(world, 2)
    launcher = (await visit(world, binder, "r1", "a")).launcher
    await labelled(world, launcher, "a")
    other = objects.requester("other", "n1", "of-another-config")
    other["spec"]["containers"][0]["resources"] = {"limits": {objects.GPU: "1"}}
    other["metadata"]["annotations"][FMA + "accelerators"] = objects.gpu_uuid("n1", 0)
    await world.admin.create(other)
    await labelled(world, launcher)
    await leave(world, "other")
    await labelled(world, launcher, "a")


async def test_the_scheduler_follows_the_labels_through_a_failover(world, binder):
    nodes = [f"n{number}" for number in range(6)]
    await world.add_nodes(*nodes, "no-launcher", resources={GPU: 1})
    await world.admin.patch("Node", "no-launcher", {"metadata": {"labels": {"bare": "true"}}})
    await world.apply(objects.config("vllm"))
    await world.set_count(1, expressions=[{"key": "bare", "operator": "DoesNotExist"}])
    leader = world.spawn()
    await eventually(world.ready, dict.fromkeys(nodes, 1))
    for launcher in await world.names():
        await labelled(world, launcher)
    standby = world.spawn(user="populator-b")
    first = await serve(world, binder, "first", "a", steered=True)
    await eventually(lambda: leader.metric(STARTS), 1)
    await eventually(standby.ready)
    leader.signal(signal.SIGTERM)
    await eventually(standby.leads)
    await leave(world, "first")
    for number in range(3):
        await labelled(world, first.launcher, "a")
        start = await visit(world, binder, f"r{number}", "a", steered=True)
        assert (start.launcher, start.path) == (first.launcher, "hot")
    await eventually(lambda: standby.metric(STARTS, path="hot"), 3)
    assert await standby.metric(STARTS) == 3


async def test_a_bind_wins_the_race_with_our_patch(world):
    proxy = await world.proxy()
    (launcher,) = await steered_pool(world, annotations=OPTED_OUT, kubeconfig=proxy.kubeconfig)
    requester = await world.request("r1")
    proxy.inject(first_do(lambda _: world.bind(launcher, requester)), "patch", "pods")
    await world.apply(objects.config("vllm"))
    await world.settle()
    assert [call.code for call in world.calls("patch")] == [409]
    assert annotation(await world.admin.get("Pod", launcher), "requester").endswith(" r1")


async def test_bad_input_makes_only_that_launchers_contents_unknown(world, binder):
    await steered_pool(world, 5)
    good = (await visit(world, binder, "r1", LONG)).launcher
    await labelled(world, good, LONG)
    forged = json.dumps({"version": 1, "instances": [["Ii", "a", "", ["x"], 9, 2**35]]})
    signed = {FMA + "vllm-instance-signature": "f" * 64}
    bad = dict(
        zip(
            await world.names() - {good},
            (
                signed,
                signed | {INVENTORY: forged},
                signed | {INVENTORY: "[" * 5000},
                signed | {FMA + "requester": "uid gone", FMA + "vllm-config": '{"gpu_uuids": 7'},
            ),
            strict=True,
        )
    )
    pods = binder.pods.values()
    await eventually(lambda: all(annotation(pod, "vllm-instance-signature") for pod in pods))
    for launcher, notes in bad.items():
        await binder.admin.patch("Pod", launcher, {"metadata": {"annotations": notes}})
    await world.restart()
    for launcher in bad:
        await labelled(world, launcher)
    await labelled(world, good, LONG)
    assert world.metric("fma_populator_sleepers") == 1
    assert await world.names() == {good, *bad}


async def test_keep_alive_holds_a_sleeper_and_a_launcher_that_leaves_loses_its_labels(
    world, binder
):
    await steered_pool(world, annotations={"keep-alive": "10m"})
    await world.set_count(0)
    await eventually(world.names, set())
    start = await serve(world, binder, "r1", "a")
    await eventually(lambda: starts(world), {("cold", "pool_too_small"): 1})
    await leave(world, "r1")
    await labelled(world, start.launcher, "a")
    await world.after(500)
    assert await world.names() == {start.launcher}
    world.kubelet.reaping = False
    await world.after(101)
    await labelled(world, start.launcher, warm=False)
    assert await world.names() == set()


async def test_a_total_follows_drains_cordons_new_nodes_and_restarts(world):
    for zone, nodes in {"a": ("a1", "a2", "a3"), "b": ("b1",)}.items():
        await world.add_nodes(*nodes, labels={"zone": zone})
    await world.apply(objects.config("vllm"))
    await world.set_count(2, annotations={"total": "4", "spread-by": "zone"})
    await world.start()
    await eventually(world.ready, {"a1": 1, "a2": 1, "b1": 2})

    await world.add_nodes("c1", labels={"zone": "c"})
    await world.settle()
    await world.restart()
    assert (len(world.stored("create")), len(world.stored("delete"))) == (4, 0)

    await world.admin.patch("Node", "a1", {"spec": {"unschedulable": True}})
    await eventually(world.ready, {"a1": 1, "a2": 1, "b1": 2, "c1": 1})
    drain = {"metadata": {"annotations": {objects.OURS + "drain": "true"}}}
    await world.admin.patch("Node", "b1", drain)
    await eventually(world.ready, {"a1": 1, "a2": 1, "a3": 1, "c1": 2})

    await world.admin.patch("Node", "a1", {"spec": {"unschedulable": False}})
    await world.after(3600)
    left = await world.names()
    await world.restart()
    assert len(left) == 4
    assert await world.names() == left
    assert len(world.stored("create")) == 7
