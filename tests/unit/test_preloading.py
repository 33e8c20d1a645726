"""Where spares go and when, with the real engine in the simulator's modelled cluster."""

import hashlib
import json
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from random import Random

import pytest

from controller.model import names
from controller.model.annotations import Amount
from controller.model.instances import Binding
from controller.model.names import Ref
from controller.model.pods import decode_watched_pod
from controller.model.preloaders import Preloader
from controller.model.preloads import Report, Result, Status
from controller.model.quantity import UNIT
from controller.sandbox import objects
from controller.simulation.loads import Arrival
from controller.simulation.run import Simulation, simulate
from controller.simulation.scenario import Rollout
from controller.simulation.summary import summarize
from controller.state.options import Options
from tests.support.launchers import with_options
from tests.support.scenarios import BEGAN, arrivals, in_namespace, scenario
from tests.unit.builders import encoded

ORDERS = ("lowest", "random", "dra")
GIB = 2**30 * UNIT


def start(model, after=0, duration=60, gpus=0):
    return Arrival(BEGAN + after, Ref("ns", f"m{model}"), duration, gpus)


def at_rest(given):
    world = Simulation(given, BEGAN)
    world.run_until(BEGAN)
    return world


def sleepers(world):
    pods = world.launchers.by_name.values()
    return [(pod, each) for pod in pods for each in pod.instances if each.state == "asleep"]


def held(world, model=0):
    return world.engine.term.context.allocator.stock.held[Ref("ns", f"m{model}")]


def why_short(world, model=0):
    allocator = world.engine.term.context.allocator
    wish = allocator.stock.wishes[Ref("ns", f"m{model}")]
    return allocator.dispatcher.why_short(wish, world.agenda.now)


def edited(given, model=0, **options):
    models = list(given.models)
    models[model] = with_options(models[model], **options)
    return replace(given, models=models)


@pytest.mark.parametrize("order", ORDERS)
def test_declared_models_all_start_hot_together_the_first_time(order):
    played = simulate(scenario(6, 2, 5, spares=1, gpu_order=order), [start(x) for x in range(5)])
    assert [each.path for each in played.visits] == ["hot"] * 5


@pytest.mark.parametrize("order", ["lowest", "dra"])
def test_each_spare_is_one_more_start_that_is_hot(order):
    played = simulate(scenario(4, 2, 1, spares=3, gpu_order=order), [start(0, x) for x in range(4)])
    assert Counter(each.path for each in played.visits) == {"hot": 3, "warm": 1}


def test_nothing_is_preloaded_unless_someone_asks():
    assert simulate(scenario(4, 2, 3), arrivals("zipf", 3, 30, 0.01, 60)).preloads == 0


@pytest.mark.parametrize("order", ["lowest", "dra"])
def test_a_model_takes_the_gpus_that_its_options_say(order):
    given = scenario(4, 4, 1, spares=1, gpu_order=order)
    given.models[0]["spec"]["modelServerConfig"]["options"] += " -tp 2"
    assert [len(each.gpus) for _, each in sleepers(at_rest(given))] == [2]
    assert simulate(given, [start(0)]).visits[0].path == "hot"


@pytest.mark.parametrize("seed", range(12))
def test_preloads_stay_within_every_limit(seed):
    random = Random(seed)
    instances, per_gpu, limit = random.randint(1, 3), random.randint(1, 3), random.choice((20, 40))
    budget, gpus = random.choice((32, 64, 500)), random.randint(1, 4)
    given = scenario(3, gpus, 8, spares=2, gpu_order=ORDERS[seed % 3], seed=seed)
    container = {"resources": {"requests": {"memory": "1Gi"}, "limits": {"memory": f"{limit}Gi"}}}
    config = objects.config("c", container=container, max_instances=instances)
    for model in given.models:
        model["spec"]["modelServerConfig"]["port"] = random.randint(8100, 8104)
    world = at_rest(
        replace(
            given,
            configs=[in_namespace(with_options(config, max_sleepers_per_gpu=per_gpu))],
            options=Options(idle_memory_budget=Amount(budget * GIB)),
        )
    )
    assert (found := sleepers(world))
    assert max(Counter(each.gpus for _, each in found).values()) <= per_gpu
    assert max(Counter(pod.record.node for pod, _ in found).values()) * 16 <= budget
    for pod in world.launchers.by_name.values():
        assert len(pod.instances) <= min(instances, limit // 16)
        assert len({each.port for each in pod.instances}) == len(pod.instances)
    assert world.preloaders.loaded == len(found), "a declared spare was displaced"


def test_a_model_of_unknown_size_shares_no_launcher():
    given = scenario(1, 2, 3, spares=1, gpu_order="dra")
    for model in given.models:
        del model["metadata"]["annotations"][names.SLEEP_MEMORY]
    world = at_rest(given)
    assert [len(each.instances) for each in world.launchers.by_name.values()] == [1, 1]
    assert "sleep-memory" in why_short(world, 2)


def test_spares_keep_to_the_nodes_that_are_selected_and_open():
    given = edited(scenario(4, 1, 1, spares=4), preload_nodes=f"{objects.HOSTNAME} in (n1,n2)")
    given.nodes[2]["spec"]["unschedulable"] = True
    assert [pod.record.node for pod, _ in sleepers(at_rest(given))] == ["n1"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sleep_memory": "16"}, "sleep-memory"),
        ({"preload_nodes": "a in b"}, "preload-nodes"),
        ({"schedule": "61 * * * *", "duration": "1h", "scheduled_preload": 1}, "schedule"),
        ({"scheduled_preload": 1}, "is required with"),
    ],
)
def test_a_bad_value_halts_that_model_alone_and_is_named(options, words):
    world = at_rest(edited(scenario(2, 2, 2, spares=1), **options))
    assert ([each.model for _, each in sleepers(world)], words in why_short(world)) == (
        ["m1"],
        True,
    )


def test_a_spare_that_is_used_is_replaced_unless_few_gpus_are_free():
    world = at_rest(scenario(8, 1, 2, spares=[1, None]))
    world.requesters.arrive(start(0, duration=5000))
    world.run_until(BEGAN + 200)
    assert (held(world), world.preloaders.loaded) == (1, 2)
    for model in (0, 1, 1, 1, 1, 1):
        world.requesters.arrive(start(model, duration=5000))
    world.run_until(BEGAN + 1000)
    assert (held(world), why_short(world)) == (0, "less than a quarter of the GPUs is free")


def test_a_preloader_gives_its_gpu_to_a_requester_at_once():
    world = Simulation(scenario(1, 1, 2, spares=[1, None]), BEGAN)
    while not any(x.instances for x in world.launchers.by_name.values()):
        world.run_until(world.agenda.now + 1)
    world.requesters.arrive(start(1, world.agenda.now - BEGAN))
    world.run_until(world.agenda.now + 87)
    ((visit,), (launcher,)) = world.requesters.visits.values(), world.launchers.by_name.values()
    assert (visit.wait, [each.model for each in launcher.instances]) == (86, ["m1"])


@pytest.mark.parametrize("order", ["lowest", "dra"])
def test_learnt_spares_make_more_starts_hot_and_then_preloads_cease(order):
    load = arrivals("zipf", 4, 150, 1 / 60, 120)
    steered = summarize(simulate(scenario(6, 2, 4, gpu_order=order), load))
    learnt = scenario(6, 2, 4, gpu_order=order, config={"preload": "auto"})
    half, whole = (summarize(simulate(learnt, each)) for each in (load[:75], load))
    assert whole["hot"] > steered["hot"]
    assert whole["preloads"] - half["preloads"] < half["preloads"] / 2


def test_where_gpus_come_in_no_order_learnt_models_cover_a_node_and_stay_there():
    config = {"preload": "auto", "max-sleepers-per-gpu": "4"}
    played = simulate(
        scenario(2, 4, 4, gpu_order="random", config=config), arrivals("zipf", 4, 120, 1 / 200, 60)
    )
    assert sum(each.path != "hot" for each in played.visits[60:]) <= 2


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("staged", [True, False])
def test_spares_outlast_a_staged_rollout_and_come_back_after_a_direct_one(order, staged):
    given = scenario(4, 2, 3, spares=1, gpu_order=order, rollout=Rollout(0, staged))
    world = Simulation(given, BEGAN)
    world.play([start(0, duration=1)])
    live = world.engine.cluster.revisions
    before = live["ns", "c"].hash if staged else None
    while staged and live["ns", "c"].hash == before:
        assert world.agenda.now < BEGAN + 3600
        world.run_until(world.agenda.now + 5)
    world.run_until(world.agenda.now + (1 if staged else 1500))
    # The first was given another spare while it served, which counts where GPUs have an order.
    assert [held(world, each) for each in range(3)] == [1 if order == "random" else 2, 1, 1]


def test_a_models_schedule_and_a_policys_open_and_close_in_their_zone():
    window = {"schedule": "CRON_TZ=Asia/Tokyo 0 10 * * MON-FRI", "duration": "2h"}
    given = edited(scenario(4, 2, 1, spares=1), scheduled_preload=3, **window)
    busy = with_options(objects.policy("busy", {"c": 3}), **window)
    world = at_rest(replace(given, policies=[*given.policies, in_namespace(busy)]))
    wishes, seen = world.engine.term.context.allocator.stock.wishes, {}
    for hour, minute in ((0, 59), (1, 10), (3, 15)):
        world.run_until(datetime(2026, 1, 5, hour, minute, tzinfo=UTC).timestamp())
        seen[hour] = world.launchers.number.value, wishes["ns", "m0"].spares, held(world)
    assert seen == {0: (8, 1, 1), 1: (12, 3, 3), 3: (8, 1, 3)}


def in_mid_load(given):
    """Returns the world, and its first preloader that has created an instance."""
    world = Simulation(given, BEGAN)
    while not any(each.instances for each in world.launchers.by_name.values()):
        world.run_until(world.agenda.now + 1)
    return world, next(x for x in world.preloaders.pods.values() if x.record.job.loads)


def jobs_within(world, seconds):
    jobs, create = [], world.preloaders.create

    def noted(namespace, job):
        jobs.append(job)
        create(namespace, job)

    world.preloaders.create = noted
    world.run_until(world.agenda.now + seconds)
    return jobs


def end(world, pod, **fields):
    """Ends a preloader with its instance left as it is. With no fields, its Pod vanishes."""
    world.preloaders._scheduler.release(pod.record.job.node, pod.gpus)
    pod.gpus = None
    if fields:
        world.preloaders._update(pod, **fields)
    else:
        world.agenda.change(world.preloaders.pods.pop(pod.record.name).record, None)


@pytest.mark.parametrize(
    ("status", "lag"), [(Status.FAILED, 2), (Status.FAILED, 60), (Status.SKIPPED, 2)]
)
def test_a_signature_that_lags_behind_a_canarys_unfinished_load_proves_nothing(status, lag):
    given = scenario(1, 1, 1, spares=1, gpu_order="dra", rollout=Rollout(100, True))
    world = Simulation(replace(given, times=given.times._replace(signature_lag=lag)), BEGAN)
    world.play([start(0, duration=1)])
    while not (pods := [x for x in world.preloaders.pods.values() if x.record.job.staged]):
        world.run_until(world.agenda.now + 1)
    world.run_until(world.agenda.now + 70)
    (pod,), launcher = pods, world.launchers.by_name[pods[0].record.job.loads[0].address]
    world.launchers.drop(launcher, launcher.instances[0].id)
    end(world, pod, finished=True, report=Report(1, pod.gpus, (Result(status),)))
    world.run_until(world.agenda.now + 30)
    assert world.engine.cluster.history.carried == {}


def test_the_report_of_one_that_crashed_does_not_prove_that_nothing_is_left():
    world, pod = in_mid_load(scenario(2, 2, 1, spares=1, gpu_order="dra"))
    end(world, pod, finished=True, restarts=1, report=Report(1, error="nvidia-smi failed"))
    assert any(each.cleanup for each in jobs_within(world, 30))


def after_a_cleanup(**fields):
    """A preloader has vanished in mid-load, and the one sent after it has just ended."""
    world, pod = in_mid_load(scenario(2, 2, 1, spares=1, gpu_order="dra"))
    launcher = world.launchers.by_name[pod.record.job.loads[0].address]
    end(world, pod)
    while not (sent := [x for x in world.preloaders.pods.values() if x.record.job.cleanup]):
        world.run_until(world.agenda.now + 0.1)
    end(world, sent[0], **fields)
    return world, launcher


@pytest.mark.parametrize(
    ("ending", "stays"),
    [
        ({"finished": True, "report": Report(1, cleaned=True)}, True),
        ({"finished": True, "report": Report(1)}, False),
        ({}, False),
    ],
    ids=["cleaned", "given another GPU", "vanished"],
)
def test_an_idle_launcher_goes_at_once_unless_its_cleanup_removed_the_instance(ending, stays):
    world, launcher = after_a_cleanup(**ending)
    world.run_until(world.agenda.now + 1)
    assert (launcher.exists and launcher.record.live) == stays


def test_a_launcher_that_is_bound_before_it_can_be_deleted_gets_more_cleanups():
    world, launcher = after_a_cleanup(finished=True, report=Report(1))
    world.launchers.update(launcher, requester="uid name")
    assert any(each.cleanup for each in jobs_within(world, 30))
    assert launcher.exists


def test_a_cleanup_is_repeated_while_the_launcher_is_bound_but_not_without_end():
    world, pod = in_mid_load(scenario(2, 2, 1, spares=1, gpu_order="dra"))
    launcher = world.launchers.by_name[pod.record.job.loads[0].address]
    world.launchers.update(launcher, requester="uid name")
    end(world, pod)
    assert sum(bool(each.cleanup) for each in jobs_within(world, 20_000)) == 8
    assert launcher.exists


def test_one_that_stays_terminating_on_a_dead_node_holds_up_no_spare():
    world, pod = in_mid_load(scenario(3, 2, 1, spares=1, gpu_order="dra"))
    pod.gpus = None
    world.preloaders._update(pod, terminating=True)
    world.run_until(world.agenda.now + 300)
    assert held(world) == 1


def test_a_launcher_whose_sleeper_has_died_is_passed_over():
    world = at_rest(scenario(1, 2, 1, spares=1, gpu_order="dra"))
    ((launcher, instance),) = sleepers(world)
    pairs = json.dumps([[instance.id, "stopped"]], separators=(",", ":"))
    world.launchers.update(launcher, signature=hashlib.sha256(pairs.encode()).hexdigest())
    (job,) = jobs_within(world, 600)
    assert job.loads[0].launcher != launcher.record.uid


def test_no_copy_is_loaded_beside_a_sleeper_that_failed_to_wake():
    world = at_rest(scenario(1, 4, 1, spares=1, gpu_order="dra"))
    ((launcher, instance),) = sleepers(world)
    binding = Binding(instance.id, "m0", instance.gpus, "--model m0")
    world.launchers.update(launcher, requester="uid name", binding=binding)
    world.agenda.now += 60
    world.launchers.update(launcher, requester="", binding=None)
    assert (jobs_within(world, 600), why_short(world)) == ([], "a wake of it has failed there")


@pytest.mark.parametrize("forged", [{"gpus": 10**400}, {"node": "another"}])
def test_a_pod_whose_job_cannot_be_true_is_no_preloader(forged):
    def decoded(**fields):
        job = {"version": 1, "name": "p", "node": "n", "config": "c", "gpus": 1} | fields
        metadata = {"name": "p", "labels": {names.PRELOADER: "true"}}
        metadata["annotations"] = {names.PRELOAD_JOB: json.dumps(job)}
        return decode_watched_pod(encoded({"metadata": metadata, "spec": {"nodeName": "n"}}))

    assert isinstance(decoded(), Preloader)
    assert decoded(**forged) is None
