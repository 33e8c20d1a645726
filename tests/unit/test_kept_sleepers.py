"""No guess, typo, outage or passing gap costs a sleeper."""

import pytest

from controller.engine.writes import Failure, FailureKind, Outcome
from controller.model import names
from controller.model.quantity import GIB
from controller.model.requesters import Requester
from controller.planning.actions import Patch
from tests.unit import builders
from tests.unit.fleets import Fleet, options
from tests.unit.modelled_pool import ModelledPool

AUTO = {"preload": "auto"}


def filled():
    fleet = Fleet(1, 1)
    models = [fleet.set_model(x, preload=1) for x in "abcd"]
    fleet.after(900)
    assert fleet.asleep() == list("abcd")
    return fleet, models


@pytest.mark.parametrize("text", ["0,85", "85"])
def test_a_typo_in_one_models_utilization_trims_nothing(text):
    fleet, _ = filled()
    fleet.set_model("new", options("new", text))
    fleet.after(1)
    assert fleet.asleep() == list("abcd")


def test_a_model_of_a_config_that_does_not_exist_trims_nothing():
    fleet, _ = filled()
    fleet.set_model("new", "--model new", config="missing")
    fleet.after(1)
    assert fleet.asleep() == list("abcd")


def test_a_gpus_only_sleeper_stays():
    fleet = Fleet(2, 2)
    fleet.set_model("a", preload=3)
    fleet.after(900)
    assert fleet.asleep() == ["a"] * 3
    fleet.set_model("new", options("new", 0.97))
    fleet.after(1)
    assert fleet.asleep() == ["a"] * 3


def test_models_that_are_deleted_and_created_again_keep_their_sleepers():
    fleet, models = filled()
    fleet.remove(*models)
    fleet.after(1)
    assert fleet.asleep() == list("abcd")


def test_a_gpu_size_that_is_briefly_missing_trims_nothing():
    fleet = Fleet(1, 1, "random", labels={"nvidia.com/gpu.memory": "143771"})
    fleet.put(builders.policy("more", {"c": 8}))
    for model in "abcde":
        fleet.set_model(model, options(model, 0.92))
        fleet.after(100)
        fleet.serve(model)
    assert len(fleet.asleep()) == 5
    fleet.set_node("n0", gpus=1, resources={"memory": "1Ti"})
    fleet.after(1)
    assert len(fleet.asleep()) == 5


def test_a_declared_size_above_the_launchers_limit_trims_nothing():
    fleet = Fleet(1, 8)
    for model in "abc":
        fleet.set_model(model, preload=1)
    fleet.after(900)
    fleet.set_model("new", sleep_memory="31Ti")
    fleet.arrive("new")
    fleet.after(5)
    assert fleet.asleep() == list("abc")


def test_first_starts_of_unmeasured_models_do_not_trim_declared_spares_on_a_guess():
    fleet = Fleet(1, 8, limit="250Gi")
    fleet.put(builders.policy("more", {"c": 8}))
    for model in "abc":
        fleet.set_model(model, preload=1)
    fleet.after(900)
    assert fleet.asleep() == list("abc")
    fleet.set_model("new")
    for _ in range(4):
        fleet.arrive("new")
    fleet.after(300)
    assert fleet.asleep() == list("abc"), "the node really holds 7 x 31Gi of 1Ti"


def test_an_upgrade_beside_serving_models_loses_no_sleeper():
    fleet = Fleet(1, 8, limit="250Gi")
    fleet.put(builders.policy("more", {"c": 8}))
    fleet.set_model("busy")
    fleet.after(100)
    fleet.serve("busy")
    fleet.after(100)
    for _ in range(4):
        fleet.arrive("busy")
    for model in "ab":
        fleet.set_model(model)
        fleet.serve(model)
        fleet.after(100)
    assert fleet.asleep() == ["a", "b"]
    fleet.restart(with_history=False)  # As after an upgrade, no size is stored.
    fleet.after(60)
    assert fleet.asleep() == ["a", "b"]


def test_one_failed_read_of_the_metrics_does_not_trim_on_a_guess():
    fleet = Fleet(1, 4, memory="250Gi", limit="100Gi")
    fleet.put(builders.policy("more", {"c": 8}))
    for model in "abcd":
        fleet.set_model(model)
        fleet.after(100)
        fleet.serve(model)
    fleet.after(100)
    measure, fleet.api.measure = fleet.api.measure, lambda _: 0
    fleet.restart(with_history=False)
    fleet.after(5)
    fleet.api.measure = measure
    fleet.after(100)
    assert fleet.asleep() == list("abcd")


def test_a_measurement_below_the_logs_least_is_not_believed_with_a_declared_size():
    fleet = Fleet()
    fleet.api.measure = lambda _: 3 * GIB
    fleet.set_model("a", preload=1, sleep_memory="31Gi")
    fleet.after(600)
    assert fleet.size("a").amount // GIB >= 18


def test_launchers_of_a_config_that_is_not_steered_count_on_the_node():
    fleet = Fleet(1, 8, memory="200Gi")
    requests = {"resources": {"requests": {"memory": "50Gi"}}}
    fleet.set_config({names.STEER: "false"}, name="big", container=requests)
    fleet.put(builders.policy("big", {"big": 3}))
    fleet.after(100)
    assert fleet.counts("big").total() == 3
    fleet.set_model("a", preload=5)
    fleet.after(1200)
    assert len(fleet.asleep()) <= 1, "180Gi less 150Gi leaves 30Gi"


def test_a_load_that_ended_while_no_controller_led_is_kept():
    fleet = Fleet(1, 2)
    fleet.set_model("a", preload=1)
    fleet.in_mid_load()
    history = fleet.history()
    fleet.crash()
    fleet.after(400)
    assert fleet.asleep() == ["a"]
    order, send = [], fleet.api.outcome_of
    fleet.api.outcome_of = lambda w: (order.append(type(w.request).__name__), send(w))[1]
    fleet.start(history)
    fleet.after(5)
    assert (fleet.asleep(), len(fleet.jobs)) == (["a"], 1)
    assert order.index("Patch") < order.index("DeletePreloader")


def test_the_sleeper_that_a_requester_is_about_to_wake_is_not_trimmed():
    fleet = Fleet(1, 4, memory="110Gi", limit="33Gi")
    for model in "abc":
        fleet.set_model(model, preload=1)
    fleet.after(1200)
    assert fleet.asleep() == list("abc")
    for model in "bcbcbc":
        fleet.serve(model)
    requests = (("memory", 8 * GIB),)
    fleet.put(Requester("ns", "n0", "r", "r", "a", fleet.now, requests=requests))
    fleet.after(1)
    assert "a" in fleet.asleep()


def test_a_malformed_template_in_mid_load_loses_nothing():
    fleet = Fleet(1, 2)
    fleet.set_model("a", preload=1)
    fleet.in_mid_load()
    fleet.config(limit="48Gx")
    fleet.after(300)
    fleet.config()
    fleet.after(5)
    assert (fleet.available("a"), len(fleet.jobs), fleet.reasons_of_deletes()) == (1, 1, [])


def test_a_typo_in_auto_loses_nothing():
    fleet = Fleet(1, 4, notes=AUTO)
    for model in "abc":
        fleet.set_model(model)
    fleet.after(900)
    fleet.config(preload="atuo")
    fleet.after(1500)
    assert fleet.asleep() == list("abc")


def test_a_finished_load_outlasts_a_failed_reveal_after_an_outage():
    fleet = Fleet(1, 2)
    fleet.set_model("a", preload=1)
    fleet.in_mid_load()
    history = fleet.history()
    fleet.crash()
    fleet.after(400)
    send, failed = fleet.api.outcome_of, []

    def fail_the_first_patch(write):
        if isinstance(write.request, Patch) and not failed:
            failed.append(write)
            return Outcome(write, Failure(FailureKind.TRANSIENT, "too many requests"))
        return send(write)

    fleet.api.outcome_of = fail_the_first_patch
    fleet.start(history)
    fleet.after(30)
    assert (fleet.asleep(), fleet.reasons_of_deletes()) == (["a"], [])


@pytest.mark.parametrize("then", ["the pool shrinks", "a model is preloaded"])
@pytest.mark.parametrize("gpu_order", ["dra", "random"])
def test_a_sleeper_that_its_signature_does_not_show_yet_stays(gpu_order, then):
    pool = ModelledPool(gpu_order=gpu_order)
    pool.set_node("n1", gpus=1)
    pool.set_config(max_instances=1, annotations={names.OURS + "keep-alive": "0s"})
    pool.set_policy(2)
    pool.set_model("code")
    pool.start()
    pool.after(120)
    pool.set_times(signature_lag=30)
    pool.set_truth("code", load=1)
    pool.serve("code")
    if then == "the pool shrinks":
        pool.set_policy(1)
    else:
        pool.set_model("chat", preload=1)
    pool.after(300)
    assert len(pool.sleepers("code")) == 1
