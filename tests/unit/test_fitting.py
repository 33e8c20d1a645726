"""Sleepers fit their GPU, their node and the budget, with no size given by hand."""

import pytest

from controller.allocation.capacity import sleepers_per_gpu
from controller.allocation.preloading.pods import manifests_of
from controller.engine.changes import Listed
from controller.engine.writes import Failure, FailureKind, ListPods, ReadMemory
from controller.model.annotations import Amount
from controller.model.occupants import decode_occupant
from controller.model.quantity import GIB
from controller.planning.actions import Create, Delete
from controller.sandbox import objects
from controller.state import saved
from controller.state.node_state import GpuSettings
from controller.state.profiles import SizeSource
from controller.state.refusals import QuotaLack
from tests.unit import builders
from tests.unit.fleets import BOTH, Fleet, options

AUTO = {"preload": "auto"}


def served(fleet, models, utilization=0.85, **given):
    """Creates the models, and starts each in turn. Returns the visits."""
    visits = []
    for model in models:
        fleet.set_model(model, options(model, utilization), **given)
        fleet.after(100)
        visits.append(fleet.serve(model, **given))
    return visits


def roomy(fleet, launchers=8, namespace="ns"):
    fleet.put(builders.policy("more", {"c": launchers}, namespace=namespace))
    return fleet


# A model's size


def test_a_size_is_guessed_then_bounded_then_measured_and_outlasts_a_failover():
    fleet = Fleet()
    fleet.set_model("a", preload=1)
    seen = {}
    for _ in range(300):
        fleet.after(1)
        seen[fleet.size("a").source] = round(fleet.size("a").amount / GIB)
    assert seen == {SizeSource.LIMIT: 48, SizeSource.BOUNDED: 33, SizeSource.MEASURED: 31}
    asked = fleet.done[ReadMemory]
    fleet.restart()
    fleet.set_model("a", preload=2)
    fleet.after(600)
    assert (fleet.size("a").source, fleet.done[ReadMemory]) == (SizeSource.MEASURED, asked)


@pytest.mark.parametrize(
    ("declared", "source", "gibibytes"),
    [("16Gi", SizeSource.BOUNDED, 33), ("30Gi", SizeSource.DECLARED, 30)],
)
def test_without_the_metrics_api_a_declared_size_is_believed_only_if_the_log_allows_it(
    declared, source, gibibytes
):
    fleet = Fleet()
    fleet.lose_metrics_api()
    fleet.set_truth("a", gibibytes=31)
    fleet.set_model("a", preload=1, sleep_memory=declared)
    fleet.after(3600)
    assert (fleet.size("a").source, round(fleet.size("a").amount / GIB)) == (source, gibibytes)
    assert fleet.done[ReadMemory] < 10


def test_a_guess_that_is_too_large_for_a_whole_node_is_corrected_by_one_load():
    fleet = Fleet(1, 4, "random", limit="400Gi", notes=AUTO)
    fleet.set_model("a")
    fleet.after(900)
    assert ([len(job.launchers) for job in fleet.jobs], fleet.available("a")) == ([1, 3], 4)


def test_with_a_device_plugin_a_second_model_of_auto_is_tried_though_its_guess_would_not_fit():
    fleet = Fleet(1, 4, "random", memory="512Gi", notes=AUTO)
    for model in "ab":
        fleet.set_model(model)
    fleet.after(1200)
    assert (fleet.available("a"), fleet.available("b")) == (4, 4)


def test_without_the_metrics_api_a_guess_limits_the_sleepers():
    fleet = roomy(Fleet(1, 4, memory="250Gi", limit="100Gi"))
    fleet.lose_metrics_api()
    served(fleet, "abcd")
    assert len(fleet.asleep()) == 2


def test_no_sleeper_is_trimmed_on_a_guess_before_the_metrics_api_has_been_asked():
    fleet = roomy(Fleet(1, 4, memory="250Gi", limit="100Gi"))
    served(fleet, "abcd")
    fleet.after(100)
    fleet.restart(with_history=False)
    fleet.after(100)
    assert fleet.asleep() == ["a", "b", "c", "d"]


# The GPU


@pytest.mark.parametrize(
    ("utilization", "most"), [(0.95, 1), (0.92, 2), (0.9, 3), (0.85, 5), (0.99, 0)]
)
def test_the_sleepers_that_fit_an_h100(utilization, most):
    assert sleepers_per_gpu(GpuSettings(81559 * GIB // 1024, utilization, None)) == most


@pytest.mark.parametrize("order", BOTH)
def test_without_preloading_six_models_start_in_turn_on_one_gpu(order):
    fleet = roomy(Fleet(1, 1, order))
    visits = served(fleet, "abcdef", 0.92)
    assert ([each.failed for each in visits], fleet.asleep()) == ([0] * 6, ["e", "f"])
    assert fleet.reasons_of_deletes() == ["GPU_FULL"] * 4


def test_the_least_valuable_sleeper_goes_first_and_a_declared_spare_last():
    fleet = roomy(Fleet(1, 1))
    fleet.set_model("declared", options("declared", 0.9), preload=1)
    served(fleet, ["popular"] * 3 + ["rare", "recent"], 0.9)
    assert fleet.asleep() == ["declared", "popular", "recent"]


def test_the_most_demanding_model_of_the_namespace_sets_the_limit():
    fleet = roomy(Fleet(1, 1))
    served(fleet, "abcd")
    fleet.set_model("greedy", options("greedy", 0.92))
    fleet.after(1)
    assert len(fleet.asleep()) == 2


@pytest.mark.parametrize(("value", "left"), [("1", 1), ("4", 3), ("many", 3)])
def test_max_sleepers_per_gpu_overrides_the_limit_and_a_typo_in_it_deletes_nothing(value, left):
    fleet = roomy(Fleet(1, 1))
    served(fleet, "abc")
    fleet.config(max_sleepers_per_gpu=value)
    fleet.set_model("greedy", options("greedy", 0.92))
    fleet.after(1)
    assert len(fleet.asleep()) == left


@pytest.mark.parametrize("order", BOTH)
def test_a_gpu_with_no_room_gets_no_preload_and_keeps_its_only_sleeper(order):
    fleet = roomy(Fleet(1, 1, order, labels={"nvidia.com/gpu.memory": "23040"}))
    served(fleet, "a", 0.92)
    fleet.set_model("b", options("b", 0.92), preload=1)
    fleet.after(600)
    assert (fleet.jobs, fleet.asleep()) == ([], ["a"])
    assert "--gpu-memory-utilization 0.92; give every model 0.85 or less" in fleet.why("b")


def test_a_bound_launcher_is_never_trimmed_though_its_sleepers_count():
    fleet = Fleet(1, 2, instances=4, limit="200Gi")
    for port, model in enumerate("abc", start=8100):
        fleet.set_model(model, port=port)
        fleet.serve(model)
    visit = fleet.arrive("c")
    fleet.until(lambda: visit.wait)
    fleet.config(instances=4, limit="200Gi", max_sleepers_per_gpu=1)
    fleet.set_node("n0", gpus=2, resources={"memory": "40Gi"})
    fleet.after(100)
    assert fleet.deleted == []
    fleet.leave(visit)
    fleet.after(10)
    assert fleet.asleep() == []


def test_the_sleepers_of_an_old_template_count_and_go_first():
    fleet = roomy(Fleet(1, 1), 2)
    served(fleet, "ab", 0.92)
    fleet.config(image="two")
    visits = served(fleet, "cd", 0.92)
    assert ([each.failed for each in visits], fleet.asleep()) == ([0, 0], ["c", "d"])


def test_a_declared_spare_trims_other_sleepers_but_auto_uses_only_free_room():
    fleet = roomy(Fleet(1, 1, notes={"max_sleepers_per_gpu": 2}))
    served(fleet, "ab")
    fleet.set_model("c")
    fleet.config(max_sleepers_per_gpu=2, **AUTO)
    fleet.after(600)
    assert (fleet.asleep(), "GPUs there are full" in fleet.why("c")) == (["a", "b"], True)
    for model in "cde":
        fleet.set_model(model, preload=1)
    fleet.after(1200)
    assert (fleet.asleep(), len(fleet.jobs)) == (["c", "d"], 2)


def test_one_namespace_costs_another_no_sleeper_within_its_even_share():
    fleet = roomy(Fleet(1, 1))
    served(fleet, "abcd")
    fleet.tenant("other", max_sleepers_per_gpu=1)
    fleet.set_model("theirs", options("theirs", 0.5), namespace="other", preload=5)
    fleet.after(900)
    assert len(fleet.asleep()) == 2, "half of the 5 that its own models leave room for"


@pytest.mark.parametrize("declared", [True, False])
def test_a_namespace_gets_its_even_share_from_one_that_has_declared_all_the_room(declared):
    fleet = Fleet(1, 1, notes={"max_sleepers_per_gpu": 4})
    for model in "abcd":
        fleet.set_model(model, preload=1)
    fleet.after(1200)
    fleet.tenant("other", max_sleepers_per_gpu=4, **({} if declared else AUTO))
    for model in "wxyz":
        fleet.set_model(model, namespace="other", **({"preload": 1} if declared else {}))
    fleet.after(7200)
    assert (len(fleet.asleep()), len(fleet.asleep("other")), len(fleet.jobs)) == (2, 2, 6)


# The node's memory


def test_the_instances_on_a_node_stay_within_nine_tenths_of_its_memory_from_their_bind_on():
    fleet = roomy(Fleet(1, 8, memory="110Gi", limit="33Gi"))
    served(fleet, "abc")
    fleet.after(30)
    assert fleet.asleep() == ["a", "b", "c"]
    fleet.set_model("d", sleep_memory="31Gi")
    fleet.arrive("d")
    fleet.after(2)
    assert (len(fleet.asleep()), fleet.reasons_of_deletes()) == (2, ["NODE_FULL"])


def test_the_sleeper_of_least_value_for_each_gib_goes_and_no_other_goes_in_vain():
    fleet = roomy(Fleet(1, 8, memory="200Gi", limit="100Gi"))
    for model, size in (("small", 5), ("large", 80), ("medium", 20)):
        fleet.set_truth(model, gibibytes=size)
    served(fleet, ["small", "medium", "large", "large", "large"])
    fleet.remove(fleet.set_model("small", options("small")))
    fleet.after(60)
    fleet.set_node("n0", gpus=8, resources={"memory": "90Gi"})
    fleet.settle(writing=False)
    deletes = (x for x in fleet.decision("n0").plan.actions if isinstance(x, Delete))
    assert [each.launcher.name for each in deletes] == [fleet.sleepers("large")[0][0].record.name]


def test_the_memory_that_other_pods_request_is_taken_into_account_within_a_minute():
    fleet = roomy(Fleet(1, 8, memory="200Gi"))
    served(fleet, "abc")
    fleet.add_other_pod("n0", 100)
    fleet.after(60)
    assert len(fleet.asleep()) == 2


def test_a_declared_spare_is_not_loaded_past_the_nodes_memory():
    fleet = Fleet(1, 8, memory="110Gi", limit="33Gi")
    fleet.set_model("a", preload=5)
    fleet.after(1500)
    assert (len(fleet.jobs), fleet.available("a")) == (3, 3)
    assert "instances have filled the node's 99Gi" in fleet.why("a")


def test_a_load_that_fails_costs_no_sleeper_while_the_margin_can_hold_it():
    fleet = roomy(Fleet(1, 8, memory="400Gi", limit="130Gi"))
    for model in "abc":
        fleet.set_truth(model, gibibytes=115)
    served(fleet, "abc")
    fleet.set_model("bad", preload=1, sleep_memory="31Gi")
    fleet.set_truth("bad", error="no such weights")
    fleet.after(600)
    assert (len(fleet.jobs), fleet.asleep()) == (1, ["a", "b", "c"])


@pytest.mark.parametrize(("budget", "sleepers"), [(None, 3), (Amount(160 * GIB), 5)])
def test_the_spares_of_auto_take_half_of_a_node_unless_it_has_a_budget(budget, sleepers):
    fleet = Fleet(1, 8, memory="200Gi", limit="32Gi", notes=AUTO, idle_memory_budget=budget)
    for model in "abcdefg":
        fleet.set_model(model)
    fleet.after(2000)
    assert (len(fleet.asleep()), len(fleet.jobs)) == (sleepers, sleepers)


@pytest.mark.parametrize("count_first", [True, False])
def test_the_budget_has_one_meaning_in_whichever_order_things_are_set(count_first):
    fleet = Fleet(1, 8, idle_memory_budget=Amount(40 * GIB))
    fleet.set_truth("a", gibibytes=16)
    steps = [lambda: roomy(fleet, 30), lambda: fleet.set_model("a", preload=4, sleep_memory="16Gi")]
    for step in steps if count_first else reversed(steps):
        step()
        fleet.after(900)
    assert (len(fleet.asleep()), len(fleet.launchers), len(fleet.jobs)) == (2, 2 + 7, 2)
    assert "idle memory budget of 40Gi" in fleet.why("a")


def test_a_deleted_models_sleepers_count_at_their_size_and_go_after_ten_minutes():
    fleet = roomy(Fleet())
    fleet.lose_metrics_api()
    model = fleet.set_model("a", sleep_memory="20Gi")
    fleet.serve("a")
    fleet.remove(model)
    fleet.after(590)
    assert fleet.decision("n0").plan.counts.sleep_memory == 20 * GIB
    fleet.after(20)
    assert (fleet.asleep(), fleet.reasons_of_deletes()) == ([], ["MODEL_DELETED"])


def with_an_unseen_sleeper(fleet):
    """A model starts and ends while no controller runs, so nobody knows its sleeper's GPU."""
    fleet.set_model("unseen", options("unseen", 0.92))
    fleet.after(100)
    fleet.crash()
    fleet.serve("unseen")
    fleet.crash()
    return fleet.start()


@pytest.mark.parametrize("has_limit", [True, False])
def test_a_sleeper_on_an_unknown_gpu_goes_once_a_gpu_is_full_so_that_each_start_fits(has_limit):
    fleet = Fleet(1, 1)
    if not has_limit:
        fleet.set_config({}, max_instances=1)
        fleet.after(900)
        fleet.deleted.clear()
    with_an_unseen_sleeper(roomy(fleet))
    served(fleet, "a", 0.92)
    assert (fleet.asleep(), fleet.deleted) == (["a", "unseen"], [])
    visits = served(fleet, "bc", 0.92)
    assert not any(each.failed for each in visits)
    assert (len(fleet.asleep()), "unseen" in fleet.asleep()) == (2, False)


def test_auto_fills_no_gpu_at_the_cost_of_an_unknown_sleeper():
    fleet = with_an_unseen_sleeper(roomy(Fleet(1, 1)))
    fleet.set_model("unseen", options("unseen", 0.92), preload=0)
    for model in "ab":
        fleet.set_model(model, options(model, 0.92))
    fleet.config(**AUTO)
    fleet.after(1800)
    assert (fleet.asleep(), fleet.deleted) == (["a", "unseen"], [])
    assert "launchers with unknown contents" in fleet.why("b")


def test_another_namespace_that_fills_a_gpu_costs_no_unknown_sleeper_within_the_even_share():
    fleet = roomy(Fleet(1, 1))
    fleet.tenant("other", launchers=4)
    served(with_an_unseen_sleeper(fleet), "ab", 0.92, namespace="other")
    assert fleet.asleep() == ["unseen"]


# Other workloads


@pytest.mark.parametrize("order", BOTH)
def test_a_spare_moves_when_another_teams_pod_takes_its_nodes_gpus(order):
    fleet = Fleet(2, 2, order)
    fleet.set_model("a", preload=1)
    fleet.after(600)
    (node,) = fleet.nodes_of("a")
    fleet.add_other_pod(node, gpus=2)
    fleet.after(60)
    assert fleet.available("a") == 0
    fleet.after(300)
    assert (fleet.nodes_of("a"), fleet.serve("a").path) == (["n0", "n1"], "hot")


@pytest.mark.parametrize(("namespace", "of_others"), [("ns", 0), ("unserved", 1)])
@pytest.mark.parametrize("kind", ["requester", "preloader"])
def test_a_pod_that_a_list_shows_before_the_watch_is_no_other_workload(kind, namespace, of_others):
    fleet = Fleet(1, 1, "random")
    fleet.cluster.served = ("ns",)
    fleet.engine.apply(Listed({"ns": (0, 0)}), fleet.now)
    model = fleet.set_model("a", preload=1)
    fleet.after(600)
    pod = objects.gpu_requester("r", "a")
    if kind == "preloader":
        pod = manifests_of(fleet.cluster, model, fleet.jobs[0]).pod
    pod["metadata"]["uid"] = "unseen"
    fleet.other_pods["n0"] = [decode_occupant(builders.encoded(pod, namespace))]
    fleet.engine.apply(Listed({}), fleet.now)  # The watch is being listed again.
    fleet.after(60)
    assert fleet.cluster.gpus.of("n0").of_others == of_others


def test_a_history_that_is_restored_late_does_not_bring_back_a_workload_that_has_gone():
    fleet = Fleet(1, 2, "random")
    fleet.set_model("a", preload=1)
    fleet.after(600)
    pod = fleet.add_other_pod("n0", gpus=2)
    fleet.after(60)
    stale = fleet.history()
    fleet.remove_other_pod(pod)
    fleet.restart(with_history=False)
    saved.restore(fleet.cluster, stale, "late", fleet.now)
    assert (stale.other_pods_v1["n0"].gpus, fleet.cluster.gpus.of("n0").of_others) == (2, 0)


def test_with_a_device_plugin_the_gpus_that_others_left_free_make_a_spare():
    fleet = Fleet(1, 4, "random")
    fleet.add_other_pod("n0", gpus=2)
    fleet.set_model("a", preload=1)
    fleet.after(900)
    assert (len(fleet.jobs), fleet.available("a"), fleet.serve("a").path) == (1, 2, "hot")


@pytest.mark.parametrize("order", BOTH)
@pytest.mark.parametrize("gpus", [7, 8])
def test_the_reserve_counts_the_gpus_of_other_workloads(order, gpus):
    fleet = Fleet(2, 8, order)
    for node in ("n0", "n1"):
        fleet.add_other_pod(node, gpus=gpus)
    fleet.set_model("a", preload=1)
    fleet.after(600)
    assert (fleet.jobs, f"only {16 - 2 * gpus} of 16 GPUs are free" in fleet.why("a")) == ([], True)
    assert order == "dra" or f"other workloads hold {2 * gpus}" in fleet.why("a")


def test_nodes_without_instances_are_not_listed_and_the_others_at_a_bounded_rate():
    fleet = Fleet(400, 0)
    fleet.set_model("a")
    fleet.after(100)
    assert fleet.done[ListPods] == 0
    fleet.set_model("a", preload=1)
    fleet.after(1)
    assert fleet.done[ListPods] == 400
    fleet.after(44 + 20)
    assert 400 + 90 <= fleet.done[ListPods] <= 400 + 5 * 20 + 2


def test_without_the_permission_to_list_pods_it_preloads_and_asks_seldom():
    fleet = Fleet(8, 2)
    fleet.may_list = False
    fleet.set_model("a", preload=1)
    fleet.after(1500)
    assert (fleet.available("a"), fleet.done[ListPods] <= 8) == (1, True)


def test_with_a_device_plugin_a_sleeper_whose_gpu_another_team_may_have_taken_is_no_spare():
    fleet = Fleet(1, 4, "random")
    first = fleet.add_other_pod("n0", gpus=2)
    fleet.set_model("a", preload=1)
    fleet.after(900)
    fleet.remove_other_pod(first)
    fleet.add_other_pod("n0", gpus=2)
    fleet.after(50)
    assert fleet.available("a") == 0
    fleet.after(600)
    assert (fleet.available("a"), fleet.serve("a").path) == (2, "hot")


def test_a_gpus_size_is_learnt_from_a_preloader_where_nothing_else_gives_it():
    fleet = Fleet(1, 2, "random")
    fleet.set_model("a", options("a", 0.92), preload=1)
    fleet.world.hardware.gpu_mebibytes = lambda node: 23040
    fleet.after(600)
    assert (fleet.asleep(), len(fleet.jobs), "a GPU of 22.5Gi" in fleet.why("a")) == ([], 1, True)


def test_a_quota_takes_an_empty_staged_launcher_before_one_with_a_sleeper():
    fleet = Fleet(1, 2)
    fleet.set_model("a", preload=1)
    fleet.after(400)
    fleet.config("next", image="two", next_for="c")
    fleet.until(lambda: fleet.available("a", staged=True))
    fleet.after(200)
    refusals = [Failure(FailureKind.DENIED, "exceeded quota: q", quota=QuotaLack(("pods",), 9))]
    fleet.admit = lambda write: (
        refusals.pop() if refusals and type(write.request) is Create else None
    )
    fleet.put(builders.policy("more", {"c": 4}))
    fleet.after(5)
    assert ("GAVE_WAY" in fleet.reasons_of_deletes(), fleet.available("a", staged=True)) == (
        True,
        1,
    )
