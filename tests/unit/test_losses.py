"""Under the default settings, no sleeper is lost that anything else could make up for."""

import random

import pytest
from msgspec import structs

from controller.allocation.reasons import DeleteReason
from controller.model.names import OURS
from controller.model.pods import Models
from controller.planning.actions import Create, PutGroup
from controller.planning.plans import Progress
from controller.reporting.rollouts import state_of
from controller.sandbox.objects import GPU
from tests.unit import builders
from tests.unit.pool import STEERED, Pool
from tests.unit.test_sleepers import serve, visit

NODES = ("n0", "n1", "n2")
NEXT = {OURS + "next-for": "c"}


def fleet(launchers=1, nodes=NODES, **config):
    pool = Pool()
    for name in nodes:
        pool.set_node(name, resources={GPU: 8})
    pool.set_config(**config)
    pool.set_policy(launchers)
    for model in "abc":
        pool.set_model(model)
    return pool.start()


def never_ready(launcher):
    return structs.replace(launcher, ready_since=None)


def asleep(pool):
    return sorted(
        x for each in pool.launchers.values() for x in pool.cluster.inventory.names_in(each)
    )


def rollout(pool):
    return state_of(pool.cluster, ("ns", "c"), pool.engine.leader_loop.context.counts)


def staged(pool):
    digest = pool.cluster.revisions["ns", "next"].hash
    return [each for each in pool.launchers.values() if each.template_hash == digest]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_a_burst_of_one_model_leaves_the_last_copies_of_the_others(seed, restarts):
    pool, chance = fleet(2, annotations=STEERED), random.Random(seed)
    for model, launcher in zip("bc", chance.sample(sorted(pool.launchers), 2), strict=True):
        visit(pool, launcher, model)
    for node in NODES:
        pool.put(builders.policy("burst", {"c": 3}))
        pool.settle()
        for gpu, launcher in enumerate(pool.on(node)):
            held = pool.cluster.inventory.names_in(pool.launchers[launcher])
            serve(pool, launcher, "a", 0 if held else gpu + 1, beside=held)
    pool.remove(builders.policy("burst", {}))
    pool.after(60)
    for launcher in list(pool.launchers):
        pool.unbind(launcher)
    pool.after(590)
    assert pool.deleted == []
    if restarts:
        pool.restart()
    pool.after(20)
    assert (len(pool.launchers), set(asleep(pool))) == (6, set("abc"))
    told = [each.message for each in pool.events if each.reason == "SleepersDeleted"]
    assert [each.endswith("in which a slept") for each in told] == [True] * 3


def test_old_launchers_with_sleepers_stay_ten_minutes_and_empty_ones_go_at_once():
    pool = fleet(2, ["n0"])
    visit(pool, holder := pool.on("n0")[0], "a")
    pool.set_config(image="two")
    pool.after(590)
    assert (len(pool.deleted), holder in pool.launchers) == (1, True)
    pool.after(20)
    assert holder not in pool.launchers


def test_the_newest_template_that_worked_is_the_last_to_go():
    window = {OURS + "rollback-window": "30m"}
    pool = fleet(2, ["n0"], annotations=window)
    first = set(pool.launchers)
    pool.set_config(window, image="two")
    pool.after(60)
    second = pool.launchers.keys() - first
    pool.boot = never_ready
    pool.set_config(window, image="typo")
    pool.after(3600)
    assert {each.name for each in pool.launchers.values() if each.ready} == second


def test_undoing_an_edit_within_the_rollback_window_creates_nothing():
    pool = fleet(2, ["n0"], annotations={OURS + "rollback-window": "30m"})
    first = set(pool.launchers)
    pool.set_config({OURS + "rollback-window": "30m"}, image="two")
    pool.after(1700)
    pool.restart()
    pool.set_config({OURS + "rollback-window": "30m"})
    pool.after(3600)
    assert (set(pool.launchers), pool.done[Create]) == (first, 4)


@pytest.mark.parametrize(("returns", "left"), [(True, 2), (False, 0)])
def test_a_new_leader_gives_a_grace_to_a_surplus_that_it_cannot_explain(returns, left):
    pool = fleet(0, ["n0"])
    pool.put(builders.policy("p", {"c": 2}, ranges={GPU: {"min": 1}}))
    pool.settle()
    history = pool.history()
    pool.crash()
    pool.set_node("n0", resources={GPU: 0})
    pool.crash()
    pool.start(history).after(80)
    assert pool.deleted == []
    if returns:
        pool.set_node("n0", resources={GPU: 8})
    pool.after(3600)
    assert len(pool.launchers) == left


def test_a_malformed_template_does_not_keep_launchers_on_a_drained_node():
    pool = fleet()
    pool.set_config(container={"name": "misnamed"})
    pool.set_node("n0", drained=True)
    pool.settle()
    assert [(each.node, why) for each, why in pool.deleted] == [("n0", DeleteReason.DRAINED)]


def test_with_every_launcher_bound_a_bad_image_is_still_tried_and_not_staged():
    pool = fleet()
    for launcher in list(pool.launchers):
        serve(pool, launcher, "a")
    pool.boot = never_ready
    pool.set_config(NEXT, name="next", image="bad")
    pool.after(3600)
    assert (len(staged(pool)), rollout(pool).phase) == (1, "Halted")


def test_an_edit_that_loses_a_needed_toleration_is_not_complete():
    pool = fleet(tolerations=[{"key": "gpu"}])
    for name in NODES:
        pool.set_node(name, taints=[{"key": "gpu", "effect": "NoSchedule"}])
    pool.set_config()
    pool.after(60)
    assert (rollout(pool).phase, pool.deleted) == ("Halted", [])


def test_a_canary_must_stay_ready_before_other_nodes_follow():
    pool = fleet()
    pool.set_config(NEXT, name="next", image="two")
    pool.after(29)
    assert len(staged(pool)) == 1
    pool.after(2)
    assert (len(staged(pool)), rollout(pool).phase) == (3, "Staged")


def test_a_canary_that_keeps_crashing_halts_the_staging_through_a_restart():
    pool = fleet()
    pool.set_config(NEXT, name="next", image="two")
    pool.settle()
    (canary,) = staged(pool)
    for restarts in range(1, 8):
        pool.after(2)
        pool.change(canary.name, ready_since=None, restarts=restarts)
        pool.after(10)
        pool.change(canary.name, ready_since=pool.now)
        pool.restart()
    assert (len(staged(pool)), rollout(pool).phase) == (1, "Halted")


def test_a_canary_that_its_node_fails_moves_to_another():
    pool = fleet()
    pool.boot = never_ready
    pool.set_config(NEXT, name="next", image="two")
    pool.settle()
    bad = staged(pool)[0].node
    ended = {"finished": "Failed: Evicted: low on disk", "ready_since": None}
    pool.boot = lambda new: structs.replace(new, **ended) if new.node == bad else new
    pool.change(staged(pool)[0].name, **ended)
    pool.after(120)
    assert {each.node for each in staged(pool) if each.ready} == set(NODES) - {bad}
    assert rollout(pool).nodes[Progress.READY] == 2


@pytest.mark.parametrize("is_staged", [False, True])
def test_evicting_each_new_launcher_backs_off(is_staged):
    pool = fleet(nodes=["n0"])
    live = set(pool.launchers) if is_staged else set()
    if is_staged:
        pool.set_config(NEXT, name="next", image="two")
    pool.boot = never_ready
    for _ in range(150):
        for name in pool.launchers.keys() - live:
            pool.remove(pool.change(name, evicted="EvictionByEvictionAPI", terminating=True))
        pool.after(0.1)
    assert 4 < pool.done[Create] < 9


def test_deleting_each_new_pod_group_backs_off():
    pool = fleet(nodes=["n0"], annotations={OURS + "gang": "true"}, schedulerName="kai-scheduler")
    for _ in range(150):
        pool.remove(*(x for name, x in list(pool.records.items()) if name[0] == "PodGroup"))
        pool.after(0.1)
    assert 4 < pool.done[PutGroup] < 9


def test_a_launcher_with_unknown_models_outlasts_a_fall_in_demand():
    pool = fleet(0, ["n0"])
    pool.request("r", "n0", "a")
    pool.settle()
    (launcher,) = pool.launchers
    pool.change(launcher, requester="r r", models=Models.SOME)
    pool.unbind(launcher)
    pool.after(599)
    assert pool.deleted == []
