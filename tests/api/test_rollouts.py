"""Staging the next template, and pacing a new one."""

import asyncio

import pytest

from controller.sandbox.objects import IMAGE, OURS, config, is_ready, label
from tests.support.commands import report
from tests.support.kai import gang_config, place
from tests.support.launchers import (
    binder_running,
    boot,
    bound,
    deleted,
    give_a_sleeper,
    requesting,
    with_options,
)
from tests.support.waiting import eventually
from tests.support.world import CONFIG, name_of

NEW, NEWER, MISSING = (f"example.test/launcher:{tag}" for tag in (2, 3, "missing"))
GPU, PRODUCT = "nvidia.com/gpu", "nvidia.com/gpu.product"
TWENTY = [f"n{number}" for number in range(20)]
PAST_STUCK = 451


def next_config(image=NEW, container=None, *, name="vllm-next", next_for="vllm", **options):
    return with_options(config(name, image, container), next_for=next_for, **options)


def live_config(image=IMAGE, **options):
    return with_options(config("vllm", image), **options)


async def pods_of(world, image=NEW, node=None):
    pods = await world.launchers(node)
    return [pod for pod in pods if pod["spec"]["containers"][0]["image"] == image]


async def names_of(world, image=NEW, node=None):
    return {name_of(pod) for pod in await pods_of(world, image, node)}


async def nodes_with(world, image=NEW):
    return {label(pod, "node-name") for pod in await pods_of(world, image)}


async def booting(world, nodes, image=NEW):
    """The launchers that are not Ready, once they are on this many nodes and will be on no more."""

    async def unready():
        return [pod for pod in await pods_of(world, image) if not is_ready(pod)]

    async def count():
        return len({label(pod, "node-name") for pod in await unready()})

    await eventually(count, nodes)
    await world.settle()
    assert await count() == nodes
    return {name_of(pod): label(pod, "node-name") for pod in await unready()}


async def stage(world, launchers, item=None):
    """Returns the names of the staged launchers, once this many are Ready."""

    async def ready():
        return sum(map(is_ready, await pods_of(world)))

    await world.apply(item or next_config())
    await eventually(ready, launchers)
    await world.settle()
    return await names_of(world)


async def error_that_says(world, words="", name="vllm-next"):
    async def errors():
        found = await world.errors(CONFIG, name)
        return words in found and found

    return await eventually(errors)


def halted(world):
    return world.metric("fma_populator_rollout_halted", lcfg_name="vllm") or 0


async def pool_of_kinds(world, **kinds):
    """One Ready launcher on each of two nodes of every kind, and no more start by themselves."""
    for kind, (architecture, product, gpus) in kinds.items():
        labels = {"kubernetes.io/arch": architecture, PRODUCT: product}
        await world.add_nodes(f"{kind}-1", f"{kind}-2", resources={GPU: gpus}, labels=labels)
    await world.apply(config("vllm"))
    await world.set_count(1)
    await world.start()
    await eventually(world.ready, {f"{kind}-{number}": 1 for kind in kinds for number in (1, 2)})
    world.kubelet.starting = False
    return await world.names()


def by_kind(launchers):
    return {node.partition("-")[0]: name for name, node in launchers.items()}


# Staging and promotion


async def test_a_promotion_serves_every_node_at_once_with_no_new_pod(world):
    nodes = TWENTY[:6]
    old = await world.warm_pool(2, nodes)
    staged = await stage(world, 12)
    assert await world.names() == old | staged
    live = (await world.admin.get(CONFIG, "vllm"))["metadata"]
    for pod in await pods_of(world):
        assert label(pod, "launcher-config-name") == "vllm"
        assert [owner["uid"] for owner in pod["metadata"]["ownerReferences"]] == [live["uid"]]

    async with binder_running(world):
        await world.apply(live_config(NEW))
        await asyncio.gather(*(world.request(f"on-{node}", node) for node in nodes))

        async def served():
            return len(await bound(world))

        await eventually(served, 6)
        assert set((await bound(world)).values()) < staged
        await eventually(world.names, staged)
    await world.settle()
    assert len(world.stored("create")) == 24
    for reason in ("RolloutStarted", "RolloutCompleted"):
        events = await eventually(lambda reason=reason: world.events(reason))
        assert {event["involvedObject"]["name"] for event in events} == {"vllm"}


async def test_a_key_stages_as_many_as_it_wants_and_they_are_neither_ready_nor_surplus(
    our_world,
):
    world = our_world
    old = await world.warm_pool(3)
    await world.bind(min(old), await world.request("r1"))
    staged = await stage(world, 3)
    await world.after(3600)
    await world.restart()
    assert await world.names() == old | staged
    assert world.metric("fma_populator_launchers_ready", lcfg_name="vllm") == 3
    assert (await world.status(CONFIG, "vllm"))["ready"] == 3
    pools = (await report(world, "status"))["pools"]
    assert [(p["wanted"], p["ready"]) for p in pools if p["config"] == "vllm"] == [(3, 3)]
    assert deleted(world) == []


async def test_a_next_config_with_the_live_template_stages_nothing(world):
    warm = await world.warm_pool(2)
    await world.apply(next_config(IMAGE))
    await world.settle()
    assert (await world.names(), await world.errors(CONFIG, "vllm-next")) == (warm, "")
    await stage(world, 2)


async def test_deleting_the_next_config_removes_what_is_staged_after_the_policy_grace(world):
    old = await world.warm_pool(2, policy_grace=1000)
    staged = await stage(world, 2)
    await world.admin.delete(CONFIG, "vllm-next")
    await world.after(900)
    assert await world.names() == old | staged
    await world.after(101)
    await eventually(world.names, old)


async def test_staged_launchers_are_promoted_if_the_next_config_goes_just_before_the_edit(world):
    await world.warm_pool(2, policy_grace=1000)
    staged = await stage(world, 2)
    await world.admin.delete(CONFIG, "vllm-next")
    await world.settle()
    await world.apply(live_config(NEW))
    await world.after(2000)
    await eventually(world.names, staged)
    assert len(world.stored("create")) == 4


@pytest.mark.parametrize(
    ("configs", "wrong", "named"),
    [
        ([next_config(next_for="vlm")], ["vllm-next"], "vlm"),
        (
            [next_config(IMAGE), next_config(name="third", next_for="vllm-next")],
            ["third"],
            "vllm-next",
        ),
        ([next_config(), next_config(NEWER, name="rival")], ["vllm-next", "rival"], "vllm"),
    ],
    ids=["a missing target", "a chain", "two for one target"],
)
async def test_a_next_config_without_a_clear_target_is_an_error(world, configs, wrong, named):
    warm = await world.warm_pool(1)
    await world.stop()
    await world.apply(*configs)
    await world.restart()
    for name in wrong:
        await error_that_says(world, named, name)
    await world.after(600)
    assert (await world.names(), len(world.stored("create"))) == (warm, 1)


# Canaries and halts


async def test_one_canary_of_each_kind_of_hardware_goes_first(world):
    kinds = {
        "base": ("amd64", "H100", 8),
        "arm": ("arm64", "H100", 8),
        "l4": ("amd64", "L4", 8),
        "half": ("amd64", "H100", 4),
    }
    await pool_of_kinds(world, **kinds)
    await world.apply(next_config(max_surge="100%"))
    canaries = by_kind(await booting(world, 4))
    assert canaries.keys() == kinds.keys()
    before = await nodes_with(world)
    await boot(world, canaries["arm"])
    await eventually(lambda: nodes_with(world), before | {"arm-1", "arm-2"})
    await booting(world, 4)


async def test_a_tenth_of_the_nodes_follow_the_canary_at_a_time_across_a_restart(world):
    await world.warm_pool(1, TWENTY)
    world.kubelet.starting = False
    await world.apply(next_config())
    await boot(world, *await booting(world, 1))
    wave = await booting(world, 2)
    await world.restart()
    assert await booting(world, 2) == wave
    world.kubelet.starting = True
    await stage(world, 20)
    assert (len(world.stored("create")), deleted(world)) == (40, [])


async def test_an_image_that_never_gets_ready_costs_one_canary(world):
    old = await world.warm_pool(1, TWENTY)
    await world.apply(next_config(MISSING))
    (canary,) = await booting(world, 1, MISSING)
    await boot(world, canary)
    await world.after(PAST_STUCK)
    await error_that_says(world, "ImagePullBackOff")
    await eventually(lambda: halted(world), 1)
    events = await eventually(lambda: world.events("RolloutHalted"))
    assert "ImagePullBackOff" in events[0]["message"]
    await world.restart()
    await eventually(lambda: halted(world), 1)
    assert await world.names() == old | {canary}

    await world.admin.delete(CONFIG, "vllm-next")
    await world.after(11)
    await eventually(world.names, old)
    await eventually(lambda: halted(world), 0)
    assert (len(world.stored("create")), deleted(world)) == (21, [canary])


@pytest.mark.parametrize("mended_by", ["deleting it", "a new template"])
async def test_a_failed_canary_is_kept_and_halts_only_its_kind(world, mended_by):
    old = await pool_of_kinds(world, h100=("amd64", "H100", 8), l4=("amd64", "L4", 8))
    await world.apply(next_config(max_surge="100%"))
    canaries = by_kind(await booting(world, 2))
    await world.finish(canaries["l4"], reason="DeadlineExceeded")
    await error_that_says(world, "DeadlineExceeded")
    world.kubelet.starting = True
    await eventually(lambda: nodes_with(world), {"h100-1", "h100-2"})
    await eventually(world.ready, {"h100-1": 2, "h100-2": 2, "l4-1": 1, "l4-2": 1})
    await world.after(3600)
    assert (halted(world), len(world.stored("create")), deleted(world)) == (1, 7, [])

    if mended_by == "deleting it":
        image = NEW
        await world.admin.delete("Pod", canaries["l4"])
    else:
        image = NEWER
        await world.apply(next_config(NEWER, max_surge="100%"))
    await eventually(lambda: nodes_with(world, image), {"h100-1", "h100-2", "l4-1", "l4-2"})
    await eventually(lambda: halted(world), 0)
    await eventually(lambda: world.errors(CONFIG, "vllm-next"), "")
    assert old < await world.names()


# Room


async def tight_pool(world, lacking, room_for):
    """One launcher, with room for so many. Returns it, and the container that fills the room."""
    container = requesting(memory=f"{500 // room_for}Gi") if lacking == "memory" else None
    if lacking == "quota":
        await world.set_quota(room_for)
    return await world.warm_pool(1, config=config("vllm", container=container)), container


@pytest.mark.parametrize("lacking", ["memory", "quota"])
async def test_staging_displaces_nothing_and_says_what_it_lacks(world, lacking):
    old, container = await tight_pool(world, lacking, room_for=1)
    await world.apply(next_config(NEW, container))
    await error_that_says(world, lacking)
    await world.after(3600)
    assert old <= await world.names()
    assert await world.ready() == {"n1": 1}
    assert await world.errors(CONFIG, "vllm") == ""


@pytest.mark.parametrize("lacking", ["memory", "quota"])
async def test_a_staged_launcher_gives_way_to_a_current_one(world, lacking):
    old, container = await tight_pool(world, lacking, room_for=2)
    await stage(world, 1, next_config(NEW, container))
    await world.set_count(2)

    async def current_a_retry_later():
        await world.after(1)
        return sum(map(is_ready, await pods_of(world, IMAGE)))

    await eventually(current_a_retry_later, 2)
    assert old < await world.names()


# Direct edits


@pytest.mark.parametrize("product", ["L4", "H100"])
async def test_old_launchers_stay_until_their_replacements_are_ready_on_their_node(world, product):
    await pool_of_kinds(world, good=("amd64", "H100", 8), bad=("amd64", product, 8))
    kept = await world.names("bad-1") | await world.names("bad-2")
    await world.apply(live_config(NEW))
    new = await booting(world, 4)
    await boot(world, *(name for name, node in new.items() if node.startswith("good")))
    await eventually(lambda: len(deleted(world)) >= 2)
    await world.after(3600)
    assert await names_of(world, IMAGE) == kept


@pytest.mark.parametrize(("surge", "nodes"), [("25%", 5), ("10", 10)])
async def test_max_surge_bounds_the_nodes_that_boot_at_once(world, surge, nodes):
    old = await world.warm_pool(1, TWENTY, config=live_config(max_surge=surge))
    world.kubelet.starting = False
    await world.apply(live_config(NEW, max_surge=surge))
    for _ in range(20 // nodes):
        await boot(world, *await booting(world, nodes))
    await eventually(lambda: set(deleted(world)), old)
    assert await world.ready() == dict.fromkeys(TWENTY, 1)
    await eventually(lambda: world.events("RolloutCompleted"))


async def test_a_paused_rollout_starts_only_the_node_where_a_requester_waits(world):
    old = await world.warm_pool(1, ("n1", "n2", "n3"))
    await world.apply(live_config(NEW, paused="True"))
    await world.after(600)
    assert await world.names() == old
    await world.request("r1", "n2")
    await eventually(lambda: nodes_with(world), {"n2"})
    await world.after(600)
    assert await nodes_with(world) == {"n2"}
    await world.apply(live_config(NEW, paused="false"))
    await eventually(lambda: nodes_with(world), {"n1", "n2", "n3"})


async def test_max_surge_does_not_hold_back_a_node_where_a_requester_waits(world):
    await world.warm_pool(1, ("n1", "n2", "n3"))
    world.kubelet.starting = False
    await world.apply(live_config(NEW, max_surge=1))
    (first,) = (await booting(world, 1)).values()
    wanted = min({"n1", "n2", "n3"} - {first})
    await world.request("r1", wanted)
    assert set((await booting(world, 2)).values()) == {first, wanted}


async def test_staging_takes_the_live_configs_options_unless_the_next_has_its_own(world):
    old = await world.warm_pool(1, TWENTY[:6], config=live_config(paused="true", max_surge=2))
    world.kubelet.starting = False
    await world.apply(next_config())
    await world.settle()
    assert await world.names() == old
    await world.apply(next_config(paused="false"))
    await boot(world, *await booting(world, 1))
    await booting(world, 2)
    await world.apply(next_config(paused="false", max_surge=4))
    await booting(world, 4)


async def replace_with_a_window(world, window):
    """Returns the old launchers, which have sleepers, once the new ones are Ready."""
    old = await world.warm_pool(2, config=live_config(rollback_window=window))
    await give_a_sleeper(world, *old)
    await stage(world, 2, live_config(NEW, rollback_window=window))
    assert old < await world.names()
    return old


async def test_a_revert_inside_the_rollback_window_brings_the_same_pods_back(world):
    old = await replace_with_a_window(world, "10m")
    await world.after(500)
    await world.apply(live_config(rollback_window="10m"))
    async with binder_running(world):
        await world.request("r1")
        assert (await eventually(lambda: bound(world)))["r1"] in old
        await world.after(601)
        await eventually(world.names, old)
    assert len(world.stored("create")) == 4


async def test_the_rollback_window_outlives_a_restart_and_then_ends(world):
    old = await replace_with_a_window(world, "10m")
    await world.after(400)
    await world.restart()
    assert old < await world.names()
    await world.after(201)
    await eventually(lambda: set(deleted(world)), old)


async def test_a_bad_rollback_window_is_named_and_deletes_nothing(world):
    await replace_with_a_window(world, "a while")
    await error_that_says(world, OURS + "rollback-window", "vllm")
    await world.after(3600)
    assert deleted(world) == []


# Gangs and steering


async def test_a_staged_gang_has_a_group_of_its_own(world):
    async def members():
        pods = await world.launchers()
        return {name_of(p): p["metadata"]["annotations"]["pod-group-name"] for p in pods}

    await world.add_nodes("n1")
    await world.apply(gang_config("vllm"))
    await world.set_count(2)
    await world.start()
    await eventually(world.counts, {"n1": 2})
    live = await members()
    for name in live:
        await place(world, name, "n1")
    await eventually(world.ready, {"n1": 2})

    item = with_options(gang_config("vllm-next"), next_for="vllm")
    item["spec"]["podTemplate"]["spec"]["containers"][0]["image"] = NEW
    await world.apply(item)
    await eventually(world.counts, {"n1": 4})
    await world.settle()
    (old_group,) = set(live.values())
    (new_group,) = {group for name, group in (await members()).items() if name not in live}
    groups = {name_of(g): g["spec"]["minMember"] for g in await world.admin.items("PodGroup")}
    assert new_group != old_group
    assert groups == {old_group: 1, new_group: 2}


async def test_staged_launchers_get_no_steering_label_until_they_are_promoted(world):
    async def warm():
        return {name_of(pod) for pod in await world.admin.items("Pod", f"{OURS}warm=true")}

    old = await world.warm_pool(1, config=live_config(steer="true"))
    staged = await stage(world, 1, next_config(steer="true"))
    await eventually(warm, old)
    await world.after(60)
    assert await warm() == old
    await world.apply(live_config(NEW, steer="true", rollback_window="10m"))
    await eventually(warm, staged)
