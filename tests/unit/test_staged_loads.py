"""A staging is complete only once its template has loaded a model, and has the wanted spares."""

import pytest

from tests.unit import builders
from tests.unit.fleets import BOTH, Fleet, options


def stage(fleet, **given):
    fleet.config("next", image="two", next_for="c", **given)
    fleet.after(1)


def staged_jobs(fleet):
    return [
        job for job in fleet.jobs if job.template_hash == fleet.cluster.revisions["ns", "next"].hash
    ]


@pytest.mark.parametrize("order", BOTH)
@pytest.mark.parametrize("failover", [False, True])
def test_declared_and_auto_spares_start_hot_right_after_the_promotion(order, failover):
    fleet = Fleet(2, 2, order, notes={"preload": "auto"})
    fleet.set_model("a", preload=1)
    fleet.set_model("b")
    fleet.after(900)
    stage(fleet)
    if failover:
        fleet.in_mid_load()
        fleet.restart(with_history=False)
    fleet.until(lambda: fleet.staging().complete)
    fleet.config(image="two", preload="auto")
    fleet.after(1)
    assert [fleet.serve(model).path for model in "ab"] == ["hot", "hot"]


def test_only_the_wanted_spares_are_carried_and_not_every_copy():
    fleet = Fleet(1, 4)
    fleet.set_model("a", preload=1)
    fleet.set_model("unwanted")
    fleet.after(300)
    for visit in [fleet.arrive(model, 100) for model in ("a", "a", "a", "unwanted")]:
        fleet.until(lambda visit=visit: visit.wait)
    fleet.after(600)
    assert fleet.asleep().count("a") >= 3
    stage(fleet)
    fleet.until(lambda: fleet.staging().complete)
    fleet.after(900)
    assert [job.model.name for job in staged_jobs(fleet)] == ["a"]


def test_each_kind_of_hardware_has_a_canary_though_one_spare_is_wanted():
    fleet = Fleet(2, 2)
    fleet.set_node("other", {"nvidia.com/gpu.product": "L4"}, gpus=2)
    fleet.set_model("a", preload=1)
    fleet.after(600)
    stage(fleet)
    fleet.until(lambda: fleet.staging().complete)
    nodes = sorted(job.node for job in staged_jobs(fleet))
    assert (len(nodes), nodes[-1]) == (2, "other")


@pytest.mark.parametrize("is_known", [True, False])
def test_a_template_that_can_hold_no_preloaded_model_is_halted_with_the_cause(is_known):
    fleet = Fleet(2, 2)
    fleet.set_truth("a", gibibytes=16)
    fleet.set_model("a", preload=1)
    fleet.after(600 if is_known else 0)
    stage(fleet, limit="10Gi")
    fleet.until(lambda: fleet.staging().phase != "Staging")
    assert fleet.staging().phase == "Halted"
    assert all(words in fleet.staging().problems[0] for words in ("memory limit", "10Gi"))


def test_a_declared_spare_that_does_not_fit_the_template_halts_it_though_a_canary_loaded():
    fleet = Fleet(1, 2, limit="100Gi")
    for model, size in (("small", 10), ("large", 80)):
        fleet.set_truth(model, gibibytes=size)
        fleet.set_model(model, preload=1)
    fleet.after(600)
    stage(fleet)
    fleet.after(900)
    assert (fleet.staging().phase, "large" in fleet.staging().problems[0]) == ("Halted", True)


def test_a_canary_whose_load_was_stopped_proves_nothing_while_the_signature_lags():
    fleet = Fleet(1, 1)
    fleet.set_model("a", preload=1)
    fleet.after(600)
    fleet.set_times(signature_lag=15)
    stage(fleet)
    preloader = fleet.in_mid_load()
    fleet.after(40)
    fleet.preempt(preloader)
    for _ in range(80):
        fleet.after(1)
        assert fleet.staging().phase == "Staging"
    fleet.until(lambda: fleet.staging().complete)


def test_a_model_that_does_not_load_in_the_live_launchers_either_halts_nothing():
    fleet = Fleet(1, 2)
    fleet.set_truth("bad", error="no such weights")
    for model in ("bad", "good"):
        fleet.set_model(model, preload=1)
    fleet.after(600)
    stage(fleet)
    fleet.until(lambda: fleet.staging().complete)
    assert fleet.available("good", staged=True) == 1


def test_staged_spares_trim_only_sleepers_that_are_no_spares():
    fleet = Fleet(1, 1, notes={"preload": "auto", "max_sleepers_per_gpu": 4})
    fleet.put(builders.policy("more", {"c": 3}))
    for model in "abc":
        fleet.set_model(model)
    fleet.set_model("leftover", preload=0)
    fleet.serve("leftover")
    fleet.after(900)
    assert fleet.asleep() == ["a", "b", "c", "leftover"]
    stage(fleet)
    fleet.until(lambda: fleet.staging().complete)
    fleet.after(900)
    assert (fleet.asleep(), [fleet.available(x) for x in "abc"]) == (["a", "a", "b", "c"], [1] * 3)


def test_a_declared_spare_with_no_room_keeps_the_staging_incomplete_and_says_why():
    fleet = Fleet(1, 1, notes={"max_sleepers_per_gpu": 1})
    fleet.set_model("a", options("a"), preload=1)
    fleet.after(600)
    stage(fleet)
    fleet.after(3600)
    assert (fleet.staging().phase, "GPUs there are full" in fleet.staging().loading) == (
        "Staging",
        True,
    )
    assert (fleet.available("a"), len(staged_jobs(fleet))) == (1, 1)


def test_a_staging_that_is_complete_stays_so_when_its_spares_gpu_is_taken():
    fleet = Fleet(1, 2)
    fleet.set_model("a", preload=1)
    fleet.after(600)
    stage(fleet)
    fleet.until(lambda: any(each.reason == "RolloutCompleted" for each in fleet.events))
    fleet.set_model("b", preload=1)
    for _ in range(400):
        fleet.after(1)
        assert fleet.staging().complete
    assert fleet.available("b", staged=True) == 1


def recovered_from_a_failure():
    """With one GPU, no load runs beside the start, so only the start shows that the model works."""
    fleet = Fleet(1, 1)
    fleet.set_truth("a", gibibytes=16, error="the hub timed out")
    fleet.set_model("a", preload=1)
    fleet.until(lambda: fleet.cluster.history.preload_failures)
    fleet.set_truth("a", gibibytes=16)
    fleet.serve("a")
    fleet.after(7200)
    assert fleet.available("a") == 1
    return fleet


def test_an_old_failure_does_not_let_a_bad_template_be_staged():
    fleet = recovered_from_a_failure()
    fleet.config("next", image="two", next_for="c", limit="10Gi")
    fleet.after(1200)
    assert fleet.staging().phase == "Halted"


def test_an_old_failure_does_not_drop_the_declared_spare_from_a_good_template():
    fleet = recovered_from_a_failure()
    fleet.config("next", image="two", next_for="c")
    fleet.after(1200)
    assert (fleet.staging().phase, fleet.available("a", staged=True)) == ("Staged", 1)


def test_a_staging_ends_where_auto_has_filled_the_gpus():
    fleet = Fleet(1, 4, notes={"preload": "auto"})
    for model in "abcdefgh":
        fleet.set_model(model, options(model, 0.92), **({"preload": 1} if model in "ab" else {}))
    fleet.after(1500)
    fleet.config("next", image="two", next_for="c")
    fleet.after(3600)
    assert fleet.staging().complete, fleet.staging()
