"""Where spares go and when, with the real engine in the modelled cluster."""

import json
import math
from collections import Counter
from datetime import UTC, datetime

import pytest
from msgspec import structs

from controller.engine.changes import Changed
from controller.engine.writes import CreatePreloader, Failure, FailureKind, Outcome
from controller.model import names
from controller.model.placements import Placement
from controller.model.pods import decode_watched_pod
from controller.model.preload_jobs import HiddenLauncher
from controller.model.preloaders import Preloader
from controller.model.quantity import UNIT
from controller.model.quotas import decode_quota
from controller.model.requesters import InactiveRequester, Requester
from controller.sandbox import objects
from controller.simulation.store import gpu_requests
from tests.unit import builders
from tests.unit.builders import encoded
from tests.unit.fleets import BOTH, Fleet, options

AUTO = {"preload": "auto"}

# What is kept


@pytest.mark.parametrize("order", BOTH)
def test_one_annotation_makes_the_first_start_of_every_model_hot(order):
    fleet = Fleet(2, 2, order, notes=AUTO)
    for model in "abc":
        fleet.set_model(model)
    fleet.after(1200)
    for model in "abc":
        assert fleet.serve(model).path == "hot"
        fleet.after(120)  # The load that replaces its spare may hold another spare's GPU.


def test_two_spares_do_not_share_a_nodes_only_gpu_while_another_node_has_room():
    fleet = Fleet(1, 8, "random", notes=AUTO)
    fleet.set_node("small", gpus=1, resources={"memory": "1Ti"})
    for model in "ab":
        fleet.set_model(model)
        fleet.after(600)
    visits = [fleet.arrive(model) for model in "ab"]
    fleet.after(200)
    assert [each.path for each in visits] == ["hot", "hot"]


@pytest.mark.parametrize("has_metrics", [False, True])
def test_a_trial_load_whose_log_has_no_size_is_not_repeated_on_other_nodes(has_metrics):
    fleet = Fleet(4, 8, "random", memory="512Gi", notes=AUTO)
    if not has_metrics:
        fleet.lose_metrics_api()
    fleet.set_truth("a", gibibytes=2)  # The modelled log has no figure for so small a model.
    fleet.set_model("a")
    fleet.after(1800)
    assert [len(job.launchers) for job in fleet.jobs] == ([1, 7] if has_metrics else [1])


def test_nothing_is_preloaded_and_the_pool_does_not_grow_unless_someone_asks():
    fleet = Fleet()
    fleet.set_model("a")
    fleet.serve("a")
    fleet.after(600)
    assert (fleet.jobs, len(fleet.launchers)) == ([], 1)


@pytest.mark.parametrize("order", BOTH)
def test_each_declared_spare_is_one_more_start_that_is_hot_at_once(order):
    fleet = Fleet(2, 2, order)
    fleet.set_model("a", preload=2)
    fleet.after(900)
    visits = []
    for _ in range(3):
        visits.append(fleet.arrive("a"))
        fleet.after(1)
    fleet.after(200)
    assert [each.path for each in visits] == ["hot", "hot", "warm"]


def test_with_a_device_plugin_one_preloader_loads_every_gpu_and_the_pool_grows_for_it():
    fleet = Fleet(1, 8, "random")
    fleet.set_model("a", preload=1)
    fleet.after(900)
    assert [(job.gpus, len(job.launchers)) for job in fleet.jobs] == [(8, 8)]
    assert (len(fleet.sleepers("a")), len(fleet.launchers)) == (8, 8 + 2)
    sure = names.asleep_label("a", names.NEXT_PREFIX)
    assert sum(sure in each.steering_labels for each in fleet.launchers.values()) == 1


def test_with_a_device_plugin_a_model_that_lacks_one_free_gpu_has_no_spare_until_it_is_loaded():
    fleet = Fleet(1, 4, "random")
    fleet.set_model("a", preload=1)
    fleet.after(900)
    fleet.remove(fleet.sleepers("a")[0][0].record)
    fleet.after(1)
    assert fleet.available("a") == 0
    fleet.after(300)
    assert (fleet.available("a"), len(fleet.jobs[1].launchers), len(fleet.jobs[1].skip)) == (
        4,
        1,
        3,
    )


@pytest.mark.parametrize(
    ("order", "gpus", "hot"), [("dra", 4, 1), ("random", 2, 1), ("random", 4, 0)]
)
def test_a_model_of_two_gpus_has_a_spare_where_its_start_is_sure_to_get_them(order, gpus, hot):
    fleet = Fleet(1, gpus, order, limit="100Gi")
    fleet.set_model("a", options("a", more="-tp 2"), preload=1)
    fleet.after(600)
    assert [len(each.gpus) for _, each in fleet.sleepers()] == [2] * hot
    assert fleet.serve("a").path == "hot" if hot else "DRA has no such limit" in fleet.why("a")


def test_what_was_learnt_of_a_model_ends_with_an_edit_of_it():
    fleet = Fleet(1, 4, limit="100Gi")
    fleet.set_model("a", preload=1)
    fleet.serve("a")
    fleet.set_model("a", options("a", more="-tp 2"), preload=1)
    fleet.after(600)
    assert (fleet.jobs[-1].gpus, fleet.available("a")) == (2, 1)


def test_a_model_takes_as_many_gpus_as_its_requester_was_served_with():
    fleet = Fleet(1, 4, limit="100Gi")
    fleet.set_model("a")
    visit = fleet.arrive("a", gpus=2)
    fleet.until(lambda: visit.wait)
    fleet.set_model("a", preload=1)
    fleet.after(600)
    assert [job.gpus for job in fleet.jobs] == [2]


def test_declared_spares_are_loaded_first_and_then_the_most_valuable():
    fleet = Fleet(1, 1)
    for model in ("cold", "popular"):
        fleet.set_model(model)
    fleet.serve("popular")
    fleet.remove(fleet.sleepers()[0][0].record)
    fleet.config(**AUTO)
    fleet.set_model("declared", preload=1)
    fleet.after(1200)
    assert [job.model.name for job in fleet.jobs] == ["declared", "popular", "cold"]


def test_spares_of_different_models_go_to_different_gpus_while_there_are_any():
    fleet = Fleet(2, 2)
    for model in "abcd":
        fleet.set_model(model, preload=1)
    fleet.after(900)
    assert len({each.gpus for _, each in fleet.sleepers()}) == 4


def test_a_config_that_begins_to_preload_after_another_loads_too():
    fleet = Fleet(0)
    for node, config in (("n0", "c"), ("n1", "b"), ("n2", "b")):
        fleet.set_node(node, {"for": config}, gpus=2)
        fleet.tenant("ns", config, match={"for": config})
    fleet.set_model("a", preload=1, preload_nodes="for=c")
    fleet.set_model("m", config="b")
    fleet.after(600)
    fleet.arrive("m")
    fleet.after(200)
    fleet.set_model("late", config="b", preload=1)
    fleet.after(600)
    assert (fleet.available("a"), fleet.available("late")) == (1, 1)


def test_a_schedule_loads_each_time_that_it_opens_and_costs_a_neighbour_no_spare():
    fleet = Fleet(2, 4)
    fleet.set_model("steady", preload=4)
    hourly = {"schedule": "CRON_TZ=Asia/Tokyo 0 * * * *", "duration": "30m", "scheduled_preload": 2}
    for model in "ab":
        fleet.set_model(model, **hourly)
    for _ in range(2):
        fleet.after(3600 - datetime.fromtimestamp(fleet.now, UTC).timestamp() % 3600 + 1200)
        assert [fleet.available(model) for model in ("steady", "a", "b")] == [4, 2, 2]
        fleet.after(900)
        assert fleet.asleep().count("a") == 2, "a window that closes deletes no sleeper"
        for pod, _ in fleet.sleepers("a"):
            fleet.remove(pod.record)
    assert sum(job.model.name == "steady" for job in fleet.jobs) == 4


# Where


@pytest.mark.parametrize(
    "closed",
    [
        {"unschedulable": True},
        {"drained": True},
        {"labels": {"nvidia.com/gpu.replicas": "2"}},
        {"labels": {"excluded": "yes"}},
    ],
    ids=["cordoned", "drained", "shared GPUs", "not selected"],
)
def test_no_spare_goes_to_a_node_that_is(closed):
    fleet = Fleet(2, 1)
    fleet.put(builders.policy("more", {"c": 2}))
    fleet.after(100)
    fleet.set_node("n0", gpus=1, **closed)
    fleet.set_model("a", preload=2, preload_nodes="!excluded")
    fleet.after(600)
    assert ({job.node for job in fleet.jobs}, fleet.available("a")) == ({"n1"}, 1)


def test_no_spare_goes_to_a_node_whose_taint_the_models_requesters_do_not_tolerate():
    fleet = Fleet(2, 2)
    fleet.put(builders.policy("more", {"c": 3}))
    fleet.after(100)
    fleet.set_node("n0", gpus=2, taints=[{"key": "theirs", "effect": "NoSchedule"}])
    fleet.set_model("a", preload=4)
    fleet.after(900)
    assert [job.node for job in fleet.jobs] == ["n1", "n1"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"sleep_memory": "16"}, "sleep-memory"),
        ({"preload_nodes": "a in b"}, "preload-nodes"),
        ({"scheduled_preload": 1}, "is required with"),
        ({"options": "--model a"}, "--enable-sleep-mode"),
        ({"sleep_memory": "49Gi"}, "raise that limit to 49Gi"),
    ],
)
def test_a_model_that_cannot_be_preloaded_says_why_and_halts_no_other(given, words):
    fleet = Fleet()
    fleet.set_model("a", preload=1, **given)
    fleet.set_model("b", preload=1)
    fleet.after(600)
    assert ([job.model.name for job in fleet.jobs], words in fleet.why("a")) == (["b"], True)


# The pool


def test_the_pool_keeps_each_sleeper_and_two_empty_launchers_so_a_new_model_evicts_none():
    fleet = Fleet(1, 4)
    fleet.set_model("a", preload=1)
    for model in "bcd":
        fleet.set_model(model)
        fleet.after(300)
        fleet.serve(model)
    fleet.after(300)
    assert (fleet.asleep(), len(fleet.launchers)) == (["a", "b", "c", "d"], 4 + 2)


def test_a_hot_start_and_its_end_create_and_delete_no_launcher():
    fleet = Fleet(1, 8, "random")
    fleet.set_model("a", preload=1)
    fleet.after(900)
    before = set(fleet.launchers), len(fleet.deleted)
    assert fleet.serve("a").path == "hot"
    assert (set(fleet.launchers), len(fleet.deleted)) == before


def test_a_requester_that_waits_for_its_bind_to_a_sleeper_adds_no_launcher():
    fleet = Fleet(1, 4)
    fleet.set_model("a", preload=1)
    fleet.after(600)
    before = fleet.decision("n0").plan.counts.wanted
    fleet.engine.apply(Changed(None, Requester("ns", "n0", "r", "r", "a", fleet.now)), fleet.now)
    fleet.settle(writing=False)
    assert fleet.decision("n0").plan.counts.wanted == before


@pytest.mark.parametrize("order", BOTH)
def test_a_requester_that_waited_for_a_gpu_of_a_full_node_evicts_no_sleeper(order):
    fleet = Fleet(1, 1, order, notes={"preload": "auto"})
    fleet.set_model("a")
    fleet.after(600)
    first = fleet.arrive("a")
    fleet.after(600)
    fleet.set_model("b")
    second = fleet.arrive("b")
    fleet.after(10)
    fleet.leave(first)
    fleet.after(600)
    assert (second.path, fleet.asleep()) == ("warm", ["a"])


def test_a_requester_that_takes_the_last_gpu_costs_no_empty_launcher_before_its_bind():
    fleet = Fleet(1, 1, "random")
    fleet.set_model("a", preload=1)
    fleet.after(600)
    requester = Requester("ns", "n0", "r", "r", "a", fleet.now, requests=gpu_requests(1))
    fleet.engine.apply(Changed(None, requester), fleet.now)
    fleet.settle()
    assert (len(fleet.launchers), fleet.deleted) == (1 + 1, [])


def test_there_are_no_more_empty_launchers_than_gpus():
    fleet = Fleet(1, 1)
    fleet.set_model("a", preload=1)
    fleet.after(600)
    assert len(fleet.launchers) == 1 + 1


def test_under_a_total_preloading_adds_no_launcher():
    fleet = Fleet(2, 4)
    fleet.put(builders.policy("p-c", {"c": 4}, annotations={"total": "3"}))
    fleet.set_model("a", preload=5)
    fleet.after(1200)
    assert (len(fleet.launchers), fleet.available("a"), fleet.deleted) == (3, 3, [])
    assert "a policy without a total" in fleet.why("a")


@pytest.mark.parametrize(("resource", "amount"), [("cpu", 8), ("pods", 6)])
def test_added_launchers_leave_a_quarter_of_the_node(resource, amount):
    fleet = Fleet(0)
    fleet.config(cpu="1490m")
    fleet.set_node("n0", gpus=8, resources={resource: amount})
    fleet.set_model("a", preload=8)
    fleet.after(1500)
    assert len(fleet.launchers) == 4
    assert f"25% of the node's {resource}" in fleet.why("a")


def set_quota(fleet, **amounts):
    """Each amount is the hard limit and what is used."""
    hard, used = ({name: pair[at] for name, pair in amounts.items()} for at in (0, 1))
    fleet.put(
        decode_quota(encoded({"metadata": {"name": "q"}, "status": {"hard": hard, "used": used}}))
    )


def test_added_launchers_leave_a_quarter_of_a_quota_though_its_status_lags():
    fleet = Fleet(4, 2)
    fleet.after(100)
    set_quota(fleet, pods=(8, 4))
    fleet.set_model("a", "--model a", preload=1)
    fleet.after(30)
    assert len(fleet.launchers) == 6
    set_quota(fleet, pods=(40, 6))
    fleet.after(100)
    assert len(fleet.launchers) == 8


@pytest.mark.parametrize("mishap", ["typo", "deleted", "deselected", "restart"])
def test_no_passing_mishap_costs_the_sleepers_that_the_pool_grew_for(mishap):
    fleet = Fleet(1, 4, labels={"pool": "a"})
    fleet.tenant("ns", match={"pool": "a"})
    model = fleet.set_model("a", preload=3)
    fleet.after(900)
    if mishap == "typo":
        fleet.set_model("a", preload="three")
    elif mishap == "deleted":
        fleet.remove(model)
    elif mishap == "deselected":
        fleet.set_node("n0", {"pool": "b"}, gpus=4, resources={"memory": "1Ti"})
    else:
        fleet.restart(with_history=False)
    fleet.after(60)
    assert fleet.asleep() == ["a"] * 3


def test_old_launchers_with_sleepers_stay_for_the_rollback_window():
    fleet = Fleet(1, 4)
    fleet.set_model("a", preload=4)
    fleet.after(900)
    old = {pod.record.name for pod, _ in fleet.sleepers()}
    fleet.config(image="two")
    fleet.after(300)
    assert old <= fleet.launchers.keys()
    fleet.after(1200)
    assert (old & fleet.launchers.keys(), fleet.available("a")) == (set(), 4)


# A load has a launcher of its own


def test_the_binder_cannot_see_the_launcher_of_a_load():
    fleet = Fleet(1, 2)
    fleet.put(builders.policy("p-c", {"c": 1}, annotations={"total": "1"}))
    fleet.set_model("a", preload=1)
    fleet.set_model("b")
    fleet.in_mid_load()
    visit = fleet.arrive("b")
    fleet.until(lambda: fleet.instances("b"))
    assert [[x.model for x in pod.instances] for pod, _ in fleet.instances()] == [["a"], ["b"]]
    assert (len(fleet.jobs), fleet.until(lambda: visit.wait) < 160) == (1, True)


@pytest.mark.parametrize("end", ["preempt", "force_delete"])
@pytest.mark.parametrize("with_history", [True, False, None])
def test_the_launcher_goes_as_soon_as_its_preloader_is_deleted(end, with_history):
    fleet = Fleet(1, 1)
    fleet.set_times(sleep=50, stop=30)
    fleet.set_model("a", preload=1)
    preloader = fleet.in_mid_load()
    fleet.until(lambda: fleet.instances("a", "awake"))
    if with_history is None:
        getattr(fleet, end)(preloader)
    else:
        history = fleet.history() if with_history else None
        fleet.crash()
        getattr(fleet, end)(preloader)
        fleet.start(history)
    fleet.after(0)
    assert (fleet.instances(), fleet.reasons_of_deletes()) == ([], ["LOAD_ENDED"])


@pytest.mark.parametrize("with_history", [True, False])
def test_a_new_leader_finishes_a_load(with_history):
    fleet = Fleet()
    fleet.set_model("a", preload=1)
    fleet.in_mid_load()
    fleet.restart(with_history=with_history)
    fleet.after(300)
    assert (len(fleet.jobs), fleet.preloaders(), fleet.serve("a").path) == (1, [], "hot")


def test_a_launcher_stays_hidden_until_its_signature_shows_the_sleeper():
    fleet = Fleet()
    fleet.after(100)
    fleet.set_model("a", preload=1)
    fleet.after(100)
    fleet.set_times(load=5, signature_lag=40)
    fleet.set_model("b", preload=1)
    ((pod, _),) = fleet.until(lambda: fleet.sleepers("b"))
    fleet.after(20)
    assert (pod.record.config_hash, fleet.available("b")) == ("", 0)
    fleet.after(30)
    assert (fleet.available("b"), len(fleet.jobs)) == (1, 2)


@pytest.mark.parametrize("change", ["model", "template", "cordon"])
def test_a_load_is_stopped_by_a_change_of_its(change):
    fleet = Fleet()
    fleet.set_model("a", preload=1)
    preloader = fleet.in_mid_load()
    if change == "model":
        fleet.set_model("a", options("another"), preload=1)
    elif change == "template":
        fleet.config(image="two")
    else:
        fleet.set_node("n0", gpus=2, unschedulable=True)
    fleet.after(2)
    assert preloader.name not in {each.name for each in fleet.preloaders()}
    assert preloader.job.launchers[0].uid not in {each.uid for each in fleet.launchers.values()}


def test_a_preloader_that_cannot_be_created_costs_no_launcher_and_names_the_refusal():
    fleet = Fleet()
    denial = Failure(FailureKind.DENIED, "policy says no")
    tries, send = [], fleet.api.send

    def refusing(write):
        if not isinstance(write.request, CreatePreloader):
            return send(write)
        tries.append(write)
        return fleet.engine.record(Outcome(write, denial), fleet.now)

    fleet.api.send = refusing
    for model in "abc":
        fleet.set_model(model, preload=1)
    fleet.after(400)
    assert (len(tries), "policy says no" in fleet.why("b")) == (3, True)
    assert "LOAD_ENDED" not in fleet.reasons_of_deletes()
    assert not any(each.preloader for each in fleet.launchers.values())


# Requesters come first


def test_a_preloader_gives_its_gpu_to_a_requester_and_its_launcher_goes_first():
    fleet = Fleet(1, 1)
    fleet.put(builders.policy("more", {"c": 2}))
    fleet.set_model("a", preload=1)
    fleet.set_model("b")
    fleet.in_mid_load()
    gone = []
    fleet.store.watchers.append(lambda old, new: gone.append(old) if old and new is None else None)
    visit = fleet.arrive("b")
    fleet.until(lambda: visit.wait)
    pods = [type(each).__name__ for each in gone if getattr(each, "uid", "")]
    assert (pods[:2], visit.wait < 90, visit.failed) == (["Launcher", "Preloader"], True, 0)


@pytest.mark.parametrize(
    ("gpus", "cpus", "unschedulable", "stops"),
    [
        (4, 1, True, True),
        (3, 1, True, False),
        (4, 999, True, False),
        (4, 1, False, False),
        (5, 1, True, False),
    ],
    ids=["needs them", "others are free", "lacks CPUs", "gated", "needs more"],
)
def test_a_preloader_is_stopped_only_for_a_requester_that_its_gpus_would_let_run(
    gpus, cpus, unschedulable, stops
):
    fleet = Fleet(0)
    fleet.set_node("n0", gpus=4, resources={"cpu": 16})
    fleet.set_model("a", preload=1)
    preloader = fleet.in_mid_load()
    requests = (("cpu", cpus * UNIT), (objects.GPU, gpus * UNIT))
    pod = Requester("other", "", "r", "r", "m", placement=Placement(gpus), requests=requests)
    fleet.put(InactiveRequester(pod, fleet.now, waiting="no", unschedulable=unschedulable))
    fleet.after(10)
    assert (preloader.name not in {each.name for each in fleet.preloaders()}) == stops
    fleet.after(300)
    assert fleet.available("a") == 1, "one that free GPUs did not help stops no second load"


def test_a_spare_that_is_used_is_replaced_unless_under_a_quarter_of_the_gpus_is_free():
    fleet = Fleet(1, 8)
    fleet.set_model("a", preload=1)
    fleet.set_model("b")
    fleet.after(300)
    fleet.arrive("a")
    fleet.after(300)
    assert (fleet.available("a"), len(fleet.jobs)) == (1, 2)
    for model in "abbbbb":
        fleet.arrive(model)
    fleet.after(600)
    assert (len(fleet.jobs), fleet.why("a")) == (
        2,
        "only 1 of 8 GPUs are free, and a quarter is kept for requesters",
    )


def test_a_quota_that_a_requester_would_exceed_stops_the_load_and_is_named():
    fleet = Fleet(1, 4, "random")
    fleet.set_model("a", preload=1)
    fleet.in_mid_load()
    set_quota(fleet, **{"requests.nvidia.com/gpu": (4, 4)})
    fleet.after(5)
    set_quota(fleet, **{"requests.nvidia.com/gpu": (4, 0)})
    fleet.after(600)
    assert (len(fleet.jobs), fleet.sleepers(), "ResourceQuota q" in fleet.why("a")) == (1, [], True)


# Turns and failures


def test_four_loads_run_at_once_and_the_rest_wait_for_their_turn():
    fleet = Fleet(4, 4)
    for model in "abcdef":
        fleet.set_model(model, preload=1)
        fleet.set_truth(model, load=math.inf)
    fleet.after(600)
    assert (len(fleet.preloaders()), "its turn" in fleet.why("f")) == (4, True)


def test_loads_that_hang_hold_up_no_other_namespace():
    fleet = Fleet(2, 8)
    fleet.tenant("other")
    for model in "abcdefgh":
        fleet.set_model(model, preload=1)
        fleet.set_truth(model, load=math.inf)
    fleet.after(400)
    fleet.set_model("theirs", namespace="other", preload=1)
    fleet.after(300)
    assert fleet.available("theirs", "other") == 1


def test_pods_that_only_look_like_preloaders_take_no_turn():
    fleet = Fleet(1, 2, "random")
    fleet.set_model("a", preload=1)
    job = fleet.in_mid_load().job
    for number in range(4):
        forged = structs.replace(
            job, name=f"f{number}", gpus=64, launchers=(HiddenLauncher("x", "x"),)
        )
        fleet.put(Preloader("other", forged.name, forged, fleet.now, forged.name, terminating=True))
    fleet.set_model("b", preload=1)
    fleet.after(600)
    assert (fleet.available("a"), fleet.available("b")) == (2, 2)


def test_a_model_that_cannot_load_costs_no_sleeper_and_is_retried_ever_later():
    fleet = Fleet(1, 1, notes={"max_sleepers_per_gpu": 1})
    fleet.set_model("good")
    fleet.serve("good")
    fleet.set_model("bad", preload=1)
    fleet.set_truth("bad", error="no such weights")
    fleet.after(4 * 3600)
    assert (fleet.asleep(), "no such weights" in fleet.why("bad")) == (["good"], True)
    assert len(fleet.jobs) == 1, "after a failure it may cause no trim, and no GPU has room"
    fleet.config(max_sleepers_per_gpu=2)
    fleet.after(3600)
    assert 3 <= len(fleet.jobs) <= 6
    assert sum(each.reason == "PreloadFailed" for each in fleet.events) == len(fleet.jobs)


def test_a_load_that_passes_its_launchers_limit_names_the_limit():
    fleet = Fleet(limit="20Gi")
    fleet.set_model("a", preload=1)
    fleet.after(200)
    assert "ran out of memory; raise the memory limit" in fleet.why("a")
    assert "20Gi" in fleet.why("a")


@pytest.mark.parametrize("order", BOTH)
def test_a_node_whose_nvidia_smi_fails_is_avoided_and_the_model_is_not_blamed(order):
    fleet = Fleet(3, 2, order)
    fleet.break_nvidia_smi("n0")
    for model in "abcd":
        fleet.set_model(model, preload=1)
    fleet.after(1200)
    assert all(fleet.available(model) for model in "abcd")
    assert 1 <= Counter(job.node for job in fleet.jobs)["n0"] <= 4
    assert not fleet.cluster.history.preload_failures


def test_a_node_that_is_mended_is_used_again_after_a_failover():
    fleet = Fleet()
    fleet.break_nvidia_smi("n0")
    fleet.set_model("a", preload=1)
    fleet.until(lambda: len(fleet.jobs) == 3)
    fleet.after(10)
    fleet.restart()
    fleet.repair("n0")
    fleet.after(100)
    assert (len(fleet.jobs), "nvidia-smi" in fleet.why("a")) == (3, True)
    fleet.after(300)
    assert fleet.available("a") == 1


def test_after_a_failure_the_next_load_prefers_another_gpu():
    fleet = Fleet(1, 2)
    fleet.set_model("a", preload=1)
    fleet.set_truth("a", error="ECC error")
    fleet.until(lambda: len(fleet.jobs) == 2)
    assert fleet.jobs[0].expected != fleet.jobs[1].expected


def test_a_sleeper_that_keeps_dying_is_loaded_ever_more_slowly():
    fleet = Fleet()
    fleet.set_times(load=1, boot=1)
    fleet.set_model("a", preload=1)
    for _ in range(600):
        for sleeper in fleet.sleepers():
            if not sleeper[0].record.preloader:
                fleet.kill(*sleeper)
        fleet.after(1)
    assert (len(fleet.jobs), "keep dying" in fleet.why("a")) == (5, True)
    assert fleet.reasons_of_deletes().count("SLEEPER_DIED") == 5


def test_a_preloader_that_stays_terminating_on_a_dead_node_holds_up_no_spare():
    fleet = Fleet(2, 1)
    fleet.set_times(stop=math.inf)
    fleet.set_model("a", preload=1)
    fleet.preempt(fleet.in_mid_load())
    fleet.after(400)
    assert fleet.available("a") == 1


@pytest.mark.parametrize("forged", [{"gpus": 10**400}, {"node": "another"}])
def test_a_pod_whose_job_cannot_be_true_is_no_preloader(forged):
    def decoded(**fields):
        job = {"version": 1, "name": "p", "node": "n", "config": "c", "gpus": 1} | fields
        metadata = {"name": "p", "labels": {names.PRELOADER: "true"}}
        metadata["annotations"] = {names.PRELOAD_JOB: json.dumps(job)}
        return decode_watched_pod(encoded({"metadata": metadata, "spec": {"nodeName": "n"}}))

    assert isinstance(decoded(), Preloader)
    assert decoded(**forged) is None
