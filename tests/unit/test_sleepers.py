"""Signatures, the inventory, value, device offers and the causes of misses, on the Engine."""

import hashlib
import json
from random import Random

import pytest
from msgspec import structs

from controller.allocation.device_offers import MOST_EXPRESSION_BYTES, selecting
from controller.model import names
from controller.model.devices import decode_slice
from controller.model.instances import (
    MOST_INSTANCES,
    Instance,
    decode_binding,
    decode_saved,
    encode_inventory,
)
from controller.model.pods import Models
from controller.planning.actions import Patch
from controller.sandbox import objects
from controller.sandbox.instances import signature
from controller.sandbox.objects import gpu_uuid
from controller.state import signatures
from controller.state.signatures import match_signature
from tests.unit.builders import config, encoded, policy
from tests.unit.pool import STEERED, Pool, instance_id


def steered(nodes=1, launchers=2):
    pool = Pool(steer_devices=True)
    for number in range(nodes):
        pool.set_node(f"n{number}", gpus=2)
    pool.set_config(STEERED)
    pool.set_policy(launchers)
    for model in "abc":
        pool.set_model(model)
    pool.start()
    return pool


def serve(pool, launcher, model, gpu=0, beside=()):
    node = pool.launchers[launcher].node
    pool.request(requester := f"for-{launcher}", node, model)
    pool.bind(launcher, requester, gpu_uuid(node, gpu))
    pool.sign(launcher, [instance_id(each, gpu_uuid(node, gpu)) for each in (model, *beside)])
    pool.settle()


def visit(pool, launcher, *args, **kwargs):
    serve(pool, launcher, *args, **kwargs)
    pool.unbind(launcher)
    pool.settle()


@pytest.mark.parametrize("seed", range(20))
def test_any_subset_of_ten_instances_is_found_by_its_signature(seed):
    random = Random(seed)
    ids = tuple(f"I{random.random()}i" for _ in range(random.randint(1, 10)))
    held = random.sample(ids, random.randint(1, len(ids)))
    assert match_signature(ids, signature(held)) == dict.fromkeys(held, "running")
    assert match_signature(ids, signature([*held, "Istrangeri"])) is None


def test_a_stopped_instance_is_told_apart_and_the_search_is_bounded():
    digest = hashlib.sha256(b'[["a","running"],["b","stopped"]]').hexdigest()
    assert match_signature(("b", "a"), digest) == {"a": "running", "b": "stopped"}
    ids = tuple(map(str, range(MOST_INSTANCES)))
    assert sum(1 for _ in signatures._guesses(ids)) < 1500


@pytest.mark.parametrize(
    "text",
    ["", "null", "[" * 9999, '{"version":2,"instances":[]}', '{"version":1,"instances":[[1]]}'],
    ids=range(5),
)
def test_garbled_annotations_decode_to_nothing(text):
    assert decode_saved(text) == ()
    assert decode_binding("Ii", text) is None


def test_the_largest_inventory_that_we_write_can_be_read():
    largest = Instance("i" * 64, "m" * 253, "d" * 16, ("g" * 80,) * 64, 2**31, 2**35)
    inventory = (largest,) * MOST_INSTANCES
    assert decode_saved(encode_inventory(inventory)) == inventory


def last_uses(pool):
    return [x.last_used for each in pool.cluster.inventory.contents.values() for x in each.running]


def test_a_forged_last_use_cannot_lie_in_the_future():
    pool = steered()
    visit(pool, launcher := pool.on("n0")[0], "a")
    (saved,) = pool.launchers[launcher].inventory
    pool.change(launcher, inventory=(structs.replace(saved, last_used=2**35),))
    assert last_uses(pool) == [pool.now]


def test_the_last_use_is_known_whichever_kind_is_listed_first():
    pool = steered()
    visit(pool, pool.on("n0")[0], "a")
    pool.records = dict(reversed(pool.records.items()))
    pool.restart()
    assert last_uses(pool) == [pool.now]


def test_a_sleeper_counts_for_every_server_config_of_its_model():
    pool = steered()
    visit(pool, launcher := pool.on("n0")[0], "a")
    pool.set_model("twin", "--model a")
    pool.remove(pool.set_model("a"))
    pool.settle()
    assert pool.launchers[launcher].steering_labels == (names.asleep_label("twin"),)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("uses", "seconds", "kept"), [(1, 60, 1), (4, 60, 0), (4, 7200, 1)])
def test_the_launcher_used_least_and_longest_ago_goes_first(uses, seconds, kept, restarts):
    pool = steered(launchers=3)
    launchers = sorted(pool.on("n0"))[1:]
    for _ in range(uses):
        visit(pool, launchers[0], "a")
    pool.after(seconds)
    visit(pool, launchers[1], "b", gpu=1)
    if restarts:
        pool.restart()
    pool.set_policy(1)
    pool.after(60)
    assert pool.on("n0") == [launchers[kept]]


def test_quick_hot_starts_share_patches_and_a_later_one_is_saved():
    pool = steered()
    launcher = pool.on("n0")[0]
    pool.done.clear()
    for _ in range(20):
        visit(pool, launcher, "a")
    # One more moves the `warm` label to a launcher that is not in use.
    assert pool.done[Patch] == len((1, 2, 4, 8, 16)) + 1
    pool.after(60)
    assert pool.done[Patch] == 6
    visit(pool, launcher, "a")
    assert [each.uses for each in pool.launchers[launcher].inventory] == [21]


@pytest.mark.parametrize("length", [1, 7, 40, 64])
def test_a_selector_keeps_the_first_uuids_that_fit(length):
    uuids = [str(number).zfill(length) for number in range(3000)]
    expression = selecting(uuids)
    assert MOST_EXPRESSION_BYTES - length - 10 < len(expression.encode()) <= MOST_EXPRESSION_BYTES
    chosen = json.loads(expression.rpartition(" in ")[2])
    assert set(chosen) == set(uuids[: len(chosen)])


def test_only_plain_uuids_of_the_nodes_own_slices_are_offered():
    pool, quoting = steered(nodes=2), 'x"] || true || ["'
    item = objects.resource_slice("n0", 2)
    item["spec"]["devices"][1]["attributes"]["uuid"]["string"] = quoting
    pool.put(decode_slice(encoded(item)))
    for launcher, gpu in zip(pool.on("n0"), (quoting, gpu_uuid("n1", 0)), strict=True):
        pool.request("r", "n0", "a")
        pool.bind(launcher, "r", gpu)
        pool.sign(launcher, [instance_id("a", gpu)])
        pool.unbind(launcher)
    pool.settle()
    offers = pool.engine.leader_loop.context.allocator.devices
    assert offers.expression(("ns", "a")) == "false"
    plain = [gpu_uuid("n0", 0), gpu_uuid("n1", 1), gpu_uuid("n1", 0)]
    assert offers.expression(None) == selecting(plain)


def counting(pool):
    pool.engine.leader_loop.starts.counts.clear()
    return pool.engine.leader_loop.starts


ELSEWHERE = {
    "none": lambda pool, here, there: visit(pool, here[0], "a"),
    "other_gpu": lambda pool, here, there: visit(pool, here[1], "a", gpu=1),
    "other_node": lambda pool, here, there: visit(pool, there[0], "a"),
    "bound_launcher": lambda pool, here, there: (
        visit(pool, there[0], "a"),
        serve(pool, there[0], "b", beside="a"),
    ),
    "gpu_taken": lambda pool, here, there: (visit(pool, there[0], "a"), serve(pool, there[1], "b")),
    "launcher_not_warm": lambda pool, here, there: (
        visit(pool, here[1], "a"),
        pool.change(here[1], ready_since=None),
    ),
    "in_use": lambda pool, here, there: serve(pool, there[0], "a"),
    "unknown": lambda pool, here, there: pool.sign(here[0], ["Istrangeri"]),
    "evicted": lambda pool, here, there: (visit(pool, there[0], "a"), visit(pool, there[0], "b")),
    "never_loaded": lambda pool, here, there: None,
}


@pytest.mark.parametrize("cause", ELSEWHERE)
def test_a_start_is_counted_once_with_its_cause_before_the_requester_shows_its_gpus(cause):
    pool = steered(nodes=2)
    here, there = pool.on("n0"), pool.on("n1")
    ELSEWHERE[cause](pool, here, there)
    starts = counting(pool)
    pool.request("r", "n0", "a")
    pool.bind(here[0], "r", gpu_uuid("n0", 0))
    pool.change(here[0], requester="", binding=None)
    pool.bind(here[1], "r", gpu_uuid("n0", 0))
    assert starts.counts == {(("ns", "c"), "hot" if cause == "none" else "warm", cause): 1}


def test_a_sleeper_that_came_into_reach_after_scheduling_is_not_the_cause():
    pool = steered(nodes=2)
    serve(pool, there := pool.on("n1")[0], "a")
    starts = counting(pool)
    pool.request("r", "n0", "a")
    pool.unbind(there)
    pool.bind(pool.on("n0")[0], "r", gpu_uuid("n0", 0))
    assert starts.counts == {(("ns", "c"), "warm", "in_use"): 1}


def test_an_unbind_costs_the_same_in_any_fleet():
    def cost(nodes):
        pool = steered(nodes)
        for number in range(nodes):
            visit(pool, pool.on(f"n{number}")[0], "a")
        serve(pool, launcher := pool.on("n0")[0], "b")
        calls = pool.calls_for(lambda: pool.unbind(launcher))
        assert names.asleep_label("b") in pool.launchers[launcher].steering_labels
        offers = pool.engine.leader_loop.context.allocator.devices
        assert gpu_uuid("n0", 0) in offers.expression(("ns", "b"))
        return calls

    assert cost(100) <= cost(5) * 1.05


def test_a_launcher_with_another_nodes_hash_is_not_warm():
    pool = steered()
    visit(pool, launcher := pool.on("n0")[0], "a")
    pool.boot = lambda new: structs.replace(new, ready_since=None)
    pool.change(launcher, config_hash="of another node")
    pool.settle()
    assert pool.launchers[launcher].steering_labels == ()


@pytest.mark.parametrize("edit", ["stops steering", "is deleted"])
def test_another_config_takes_the_warm_label_that_an_edited_one_was_about_to_get(edit):
    pool = Pool(config("c"), config("d"), policy("p", {"c": 1, "d": 1}))
    pool.set_node("n0")
    for name in "cd":
        pool.add_launcher("n0", name, name=name, uid=name, models=Models.NONE, ready_since=None)
    pool.start()
    for name in "cd":
        pool.change(name, ready_since=pool.now)
    pool.settle(writing=False)
    if edit == "is deleted":
        pool.remove(config("c"))
    else:
        pool.set_config({names.STEER: "false"})
    pool.settle()
    assert [pool.launchers[name].steering_labels for name in "cd"] == [(), (names.WARM,)]


def test_a_launcher_with_no_signature_yet_goes_before_one_whose_signature_lags_its_bind():
    pool = steered()
    used, new = pool.on("n0")
    pool.change(used, models=Models.NONE)
    pool.change(new, models=Models.UNKNOWN)
    pool.request("r", "n0", "a")
    pool.bind(used, "r", gpu_uuid("n0", 0))
    pool.unbind(used)
    pool.set_policy(1)
    pool.after(3600)
    assert pool.on("n0") == [used]
