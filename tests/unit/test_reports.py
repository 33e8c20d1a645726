"""What the commands, metrics and Events say of sizes, room and preloading."""

import asyncio
import math
from collections import Counter
from unittest.mock import AsyncMock

import pytest
from msgspec import structs

from controller.cli import promotion
from controller.cli.commands import explain, rollout
from controller.cli.commands import plan as plan_command
from controller.cli.commands import status as status_command
from controller.cli.errors import Failure
from controller.cli.files.deletions import Deletion
from controller.cli.reports import models, pod
from controller.cli.reports.node import node_report
from controller.engine.writes import Failure as WriteFailure
from controller.engine.writes import FailureKind
from controller.model import names
from controller.model.names import Ref
from controller.model.requesters import InactiveRequester, Requester
from controller.planning.plans import Decision
from controller.runtime.telemetry.families import Families
from controller.sandbox import objects
from controller.state.cluster import Cluster
from tests.unit.fleets import Fleet
from tests.unit.inspecting import inspect, plan, status
from tests.unit.modelled_pool import ModelledPool
from tests.unit.test_fitting import roomy, with_an_unseen_sleeper
from tests.unit.test_preloading import set_quota

CONFIG, GI = Ref("ns", "c"), 2**30
AUTO = {names.PRELOAD: "auto"}
OPTIONS = "--enable-sleep-mode --gpu-memory-utilization 0.85"
BOTH_KINDS = pytest.mark.parametrize("order", ["dra", "random"])


def limited(memory="48Gi"):
    return {"resources": {"limits": {"memory": memory}, "requests": {"memory": "1Gi"}}}


def fleet(order="dra", *, nodes=1, gpus=4, memory="1024Gi", notes=None, limit="48Gi", most=1):
    pool = ModelledPool(gpu_order=order)
    for number in range(nodes):
        pool.set_node(f"n{number + 1}", gpus=gpus, resources={"memory": memory})
    pool.set_config(notes, container=limited(limit), max_instances=most)
    pool.set_policy(1)
    pool.start().after(100)
    return pool


def model_file(name, **notes):
    notes = {key.replace("_", "-"): str(value) for key, value in notes.items()}
    return objects.server_config(name, "c", 8005, f"--model {name} {OPTIONS}", notes)


def metric(pool, name, **labels):
    families, leader_loop = Families(False), pool.engine.leader_loop
    found = (
        *families.spares(pool.cluster, leader_loop),
        *families.starts(pool.cluster, leader_loop.starts),
    )
    found += (*families.pool(pool.cluster, leader_loop.context.counts, pool.now),)
    samples = (x for each in found for x in each.samples if x.name == f"fma_populator_{name}")
    return [x.value for x in samples if labels.items() <= x.labels.items()]


def events(pool, reason):
    """Drops the repeats, as the recorder does."""
    found = (each for each in pool.events if each.reason == reason)
    return list({each.once_per or id(each): each.message for each in found}.values())


def sizes(pool):
    return {x["name"]: (x["sizeBytes"] // GI, x["sizeSource"]) for x in status(pool)["models"]}


def deletions(report):
    return Counter(each["why"] for change in report["changes"] for each in change["delete"])


def test_every_model_has_a_size_and_a_source_and_a_low_declaration_is_corrected(capsys):
    pool = fleet()
    pool.set_model("new")
    pool.set_model("told", sleep_memory="20Gi")
    for name, declared in (("low", "24Gi"), ("near", "30Gi")):
        pool.set_truth(name, gibibytes=31)
        pool.set_model(name, preload=1, sleep_memory=declared)
    pool.after(600)
    assert sizes(pool) == {
        "new": (48, "limit"),
        "told": (20, "declared"),
        "low": (31, "measured"),
        "near": (31, "measured"),
    }
    text = "its sleep-memory of 24Gi is below the measured 31Gi, which is used"
    assert events(pool, "SleepMemoryTooLow") == [text]
    assert metric(pool, "sleep_memory_bytes") == [62 * GI]
    status_command._print(status(pool))
    printed = capsys.readouterr().out
    for words in (f"model ns/low: {text}", "48Gi (guessed from", "2 of 2 spares available"):
        assert words in printed


def test_without_a_metrics_api_the_log_corrects_a_declaration_and_guesses_raise_no_warning():
    pool = fleet(most=2)
    pool.lose_metrics_api()
    for name, port in (("a", 1), ("b", 2)):
        pool.set_truth(name, gibibytes=31)
        pool.set_model(name, port=port, **({"sleep_memory": "30Gi"} if name == "a" else {}))
    pool.after(100)
    assert events(pool, "SleepersExceedMemory") == []
    pool.set_model("b", port=2, preload=1, sleep_memory="16Gi")
    pool.after(600)
    assert sizes(pool)["b"] == (32, "bounded")
    assert "upper bound of 32.9" in events(pool, "SleepMemoryTooLow")[0]
    assert "they take up to 62.9" in events(pool, "SleepersExceedMemory")[0]


def test_each_lasting_obstacle_to_a_preload_gets_one_event():
    pool = fleet()
    pool.set_model("unasked", "--model unasked")
    pool.set_model("awake", "--model awake", preload=1)
    pool.set_model("large", preload=1, sleep_memory="60Gi")
    pool.set_model("wide", f"--model wide -tp 8 {OPTIONS}", preload=1)
    pool.after(600)
    told = {x.subject.name: x.message for x in pool.events if x.reason == "PreloadBlocked"}
    assert (told.keys(), len(events(pool, "PreloadBlocked"))) == ({"awake", "large", "wide"}, 3)
    assert "--enable-sleep-mode" in told["awake"]
    assert "raise that limit to 60Gi" in told["large"]
    assert "it takes 8 GPUs" in told["wide"]
    assert f"model ns/awake: {told['awake']}" in status(pool)["warnings"]


def test_a_gpu_with_no_room_for_a_sleeper_is_warned_of_without_preloading():
    pool = fleet()
    pool.set_node("n1", {f"{names.NVIDIA_GPU}.memory": "81920"}, gpus=4)
    pool.set_model("m", "--model m --enable-sleep-mode --gpu-memory-utilization 0.98")
    advice = "give every model 0.96 or less"
    assert [x for x in status(pool)["warnings"] if advice in x]
    pool.serve("m")
    pool.after(60)
    assert [advice in each for each in events(pool, "NoRoomForSleepers")] == [True]
    pool.set_model("m")
    pool.after(5)
    assert pool.engine.leader_loop.context.allocator.sleepers.totals.no_room == {}


@BOTH_KINDS
def test_room_is_shown_against_the_limits_with_the_one_that_keeps_a_spare_out(order, capsys):
    pool = fleet(order, gpus=1, memory="100Gi")
    pool.add_other_pod("n1", 20)
    for name in "abc":
        pool.set_model(name, preload=1, sleep_memory="31Gi")
    pool.after(900)
    report = status(pool)
    (room,) = report["room"]
    assert room["gpusBy"] == {"dra": "DRA", "random": "device plugin"}[order]
    assert (room["memoryBytes"], room["memoryLimitBytes"]) == (62 * GI, 70 * GI)
    assert (room["gpuSleepers"], room["gpuSleepersLimit"], room["fullGpus"]) == (2, 5, 0)
    assert [each["limit"] for each in report["spares"]] == [None, None, "node_memory"]
    assert metric(pool, "instance_memory_bytes") == [62 * GI]
    assert metric(pool, "instance_memory_limit_bytes") == [70 * GI]
    assert metric(pool, "gpu_sleepers") + metric(pool, "gpu_sleepers_limit") == [2, 5]
    assert metric(pool, "spares_blocked", limit="node_memory") == [1]
    assert metric(pool, "model_spares_missing", model="c") == [1]
    explain._print_node(node_report(inspect(pool), "n1", []))
    printed = capsys.readouterr().out
    for words in ("62Gi of 70Gi", "filled the node's 70Gi", "Preloading asks for 3"):
        assert words in printed
    pool.remove(*(x for x in list(pool.records.values()) if x is pool.cluster.types.nodes["n1"]))
    pool.settle()
    assert metric(pool, "instance_memory_limit_bytes") == [0]


def test_spare_metrics_name_200_models_and_the_declared_ones_first():
    pool = fleet(nodes=0, notes=AUTO)
    for number in range(210):
        pool.set_model(f"m{number}")
    pool.set_model("z", preload=3)
    pool.settle()
    assert len(metric(pool, "model_spares_wanted")) == 201
    assert metric(pool, "model_spares_wanted", model="z") == [3]
    assert metric(pool, "model_spares_wanted", model="") == [11]


def test_a_trim_has_its_own_event_and_is_the_cause_of_the_next_miss():
    pool = fleet(gpus=1, notes={names.MAX_SLEEPERS_PER_GPU: "1"})
    pool.set_policy(3)
    for name in "ab":
        pool.set_model(name)
        pool.after(100)
        pool.serve(name)
    pool.after(100)
    assert (len(events(pool, "SleepersTrimmed")), events(pool, "SleepersDeleted")) == (1, [])
    (lost,) = {"a", "b"} - {each.model for _, each in pool.sleepers()}
    pool.restart()
    assert pool.serve(lost).cause == "trimmed"


def test_a_cold_start_is_blamed_on_what_kept_launchers_from_being_ready():
    pool = fleet()
    pool.set_model("m")
    assert pool.arrive("m") and pool.until(lambda: pool.instances("m", "awake"))
    second = pool.arrive("m")
    pool.until(lambda: second.wait)
    assert (second.path, second.cause) == ("cold", "pool_too_small")
    pool.admit = lambda *_: WriteFailure(FailureKind.DENIED, "exceeded quota: team")
    pool.set_policy(3)
    pool.after(5)
    third = pool.arrive("m")
    pool.after(5)
    pool.admit = lambda *_: None
    pool.until(lambda: third.wait)
    assert (third.path, third.cause) == ("cold", "create_refused")
    assert "exceeded quota: team" in events(pool, "StartMissed")[-1]
    assert metric(pool, "starts_total", path="cold", cause="create_refused") == [1]


def test_a_deleted_models_sleepers_are_reported_until_they_go_as_plan_foresaw():
    pool = fleet()
    for name in ("gone", "kept"):
        pool.set_model(name, preload=1, sleep_memory="31Gi")
    pool.after(600)
    foreseen = plan(pool, delete=[Deletion("InferenceServerConfig", "ns", "gone")])
    assert deletions(foreseen) == {"its model no longer exists": 1}
    pool.remove(pool.cluster.inventory.server_configs["ns", "gone"])
    pool.after(300)
    listed = models.models_report(inspect(pool))["models"]
    assert [(x["exists"], x["asleep"]) for x in listed] == [(False, 1), (True, 1)]
    assert (sizes(pool)["gone"][0], metric(pool, "sleep_memory_bytes")) == (31, [62 * GI])
    pool.after(301)
    assert (list(sizes(pool)), metric(pool, "sleep_memory_bytes")) == (["kept"], [31 * GI])


def test_a_hidden_launcher_is_explained(capsys):
    pool = fleet()
    pool.set_truth("m", load=math.inf)
    pool.set_model("m", preload=1)
    hidden = pool.until(lambda: pool.preloaders() and [*pool.launchers.values()])
    (hidden,) = (each for each in hidden if each.preloader)
    inspector = inspect(pool)
    explain._print_node(node_report(inspector, "n1", []))
    printed = capsys.readouterr().out
    assert (f"{hidden.preloader} loads m" in printed, "old template" in printed) == (True, False)
    assert pod._launcher(inspector, hidden)["reason"] == "Preloading"
    assert models.models_report(inspector)["unknown"] == []


@pytest.mark.parametrize("total", [False, True])
def test_a_pool_that_only_preloads_is_never_short(total):
    pool = fleet(notes=AUTO)
    if total:
        pool.set_policy(3, total=3)
        pool.after(100)
    for name in "abc":
        pool.set_model(name)
    at_work = 0
    for _ in range(40):
        pool.after(10)
        at_work += sum(metric(pool, "launchers_preloading"))
        assert metric(pool, "launchers_short") == [0]
        assert {x["conditions"][0]["status"] for x in pool.statuses.values()} == {"True"}
    assert at_work and len(pool.sleepers()) == 3


def test_added_launchers_that_get_stuck_are_a_shortage():
    pool = fleet(notes=AUTO)
    pool.set_times(boot=10**6)
    pool.set_model("m")
    pool.after(900)
    assert metric(pool, "launchers_short") == [1]


@BOTH_KINDS
def test_status_waits_for_the_spares_of_auto_that_have_room_and_plan_deletes_nothing(order):
    pool = fleet(order, gpus=4 if order == "random" else 1, memory="640Gi", notes=AUTO)
    for name in "abcdef":
        pool.set_model(name)
    pool.settle()
    while not (report := status(pool))["ready"]:
        assert deletions(plan(pool)) == {}
        pool.after(17)
    available = [each["model"] for each in report["spares"] if each["held"]]
    pool.after(3600)
    assert len(available) == {"dra": 5, "random": 2}[order]
    assert [each["model"] for each in status(pool)["spares"] if each["held"]] == available
    assert pool.serve(available[-1]).path == "hot"


@BOTH_KINDS
def test_plan_foresees_the_memory_and_the_trims_of_new_spares(order, capsys):
    pool = fleet(order, gpus=2, memory="140Gi", notes=AUTO)
    pool.set_model("old", sleep_memory="31Gi")
    pool.after(900)
    foreseen = plan(pool, *(model_file(x, preload=2, sleep_memory="31Gi") for x in "ab"))
    pool.deleted.clear()
    for name in "ab":
        pool.set_model(name, preload=2, sleep_memory="31Gi")
    pool.after(1800)
    assert foreseen["sleeperMemoryBytes"] == {"n1": 124 * GI}
    assert len(pool.sleepers("a") + pool.sleepers("b")) == 4
    trims = Counter(why.value for _, why in pool.deleted if why.is_trim)
    assert deletions(foreseen) == trims != {}
    plan_command._print(foreseen | {"namespaces": ["ns"]})
    assert "2 of a, 2 of b. Those that have room take 124Gi" in capsys.readouterr().out


def test_plan_places_no_spare_on_a_node_that_the_leader_avoids():
    pool = fleet(nodes=2)
    pool.set_model("m", sleep_memory="31Gi")
    requester = Requester("ns", "n1", "failed", "failed", "m", scheduled_at=pool.now)
    pool.put(InactiveRequester(structs.replace(requester, node_fault="Allocate failed"), pool.now))
    pool.after(5)
    foreseen = plan(pool, model_file("m", preload=2, sleep_memory="31Gi"))
    pool.set_model("m", preload=2, sleep_memory="31Gi")
    pool.until(lambda: len(pool.sleepers()) == 2)
    assert {launcher.record.node for launcher, _ in pool.sleepers()} == {"n2"}
    assert foreseen["sleeperMemoryBytes"] == {"n2": 62 * GI}


def test_plan_foresees_no_sleeper_of_a_model_whose_loads_are_in_backoff():
    pool = fleet()
    pool.set_truth("m", error="ValueError: no such model")
    pool.set_model("m", preload=1, sleep_memory="31Gi")
    pool.until(lambda: pool.cluster.history.preload_failures and not pool.preloaders())
    foreseen = plan(pool)
    assert "its preload failed" in foreseen["spares"][0]["whyMissing"]
    assert foreseen["sleeperMemoryBytes"] == {}


def test_plan_foresees_a_spare_though_its_user_cannot_read_quotas(monkeypatch):
    pool = fleet()
    pool.set_policy(3)
    pool.after(100)
    monkeypatch.setattr(Cluster, "why_quotas_are_unknown", lambda *_: "forbidden")
    foreseen = plan(pool, model_file("m", preload=1, sleep_memory="31Gi"))
    assert foreseen["sleeperMemoryBytes"] == {"n1": 31 * GI}


def test_plan_foresees_a_spare_whose_running_preloader_has_used_up_the_quota():
    pool = fleet("random", gpus=1)
    pool.set_model("m", preload=1, sleep_memory="31Gi")
    pool.until(pool.preloaders)
    set_quota(pool, **{"requests.nvidia.com/gpu": (2, 2)})
    assert plan(pool)["sleeperMemoryBytes"] == {"n1": 31 * GI}


def test_plan_foresees_the_trim_of_an_unknown_sleeper_beside_a_new_spare():
    pool = with_an_unseen_sleeper(roomy(Fleet(1, 1)))
    foreseen = plan(pool, *(model_file(each, preload=1) for each in "ab"))
    assert deletions(foreseen) == {"its GPU had too many sleepers": 1}


def stage(pool):
    notes = {names.NEXT_FOR: "c"}
    pool.set_config(notes, name="next", image="new:2", container=limited("160Gi"), max_instances=1)


def test_plan_shows_what_staged_sleepers_will_take():
    pool = fleet(nodes=2, limit="160Gi")
    for name, spares, size in (("big", 1, "140Gi"), ("small", 4, "36Gi")):
        pool.set_model(name, preload=spares, sleep_memory=size)
    pool.after(1800)
    for _ in range(3):
        pool.serve("big")
    pool.after(600)
    file = objects.config("next", "new:2", limited("160Gi"), annotations={"next-for": "c"})
    foreseen, before = plan(pool, file), metric(pool, "instance_memory_bytes")[0]
    assert sum(each["memoryBytes"] for each in foreseen["stagedSpares"]) == 284 * GI
    stage(pool)
    pool.after(3600)
    assert metric(pool, "instance_memory_bytes") == [before + 284 * GI]


def test_plan_works_while_a_staging_has_launchers_on_a_deleted_node():
    pool = fleet(nodes=2)
    stage(pool)
    pool.after(600)
    pool.remove(pool.cluster.types.nodes["n2"])
    assert plan(pool)["create"] == 0


def test_plan_trims_by_a_guess_where_the_leader_would():
    pool = fleet(gpus=2, memory="200Gi")
    pool.lose_metrics_api()
    pool.set_policy(3)
    for name in "ab":
        pool.set_model(name)
        pool.after(100)
        pool.serve(name)
    assert deletions(plan(pool)) == {}
    pool.set_node("n1", gpus=2, resources={"memory": "100Gi"})
    foreseen = plan(pool)
    pool.after(60)
    assert deletions(foreseen) == Counter(why.value for _, why in pool.deleted) != {}


def test_a_staging_cannot_be_promoted_without_its_canary_or_a_declared_spare(capsys):
    pool = fleet(limit="160Gi")
    pool.set_model("m", preload=1)
    pool.after(600)
    stage(pool)

    def refusal():
        try:
            promotion.prepare(inspect(pool), CONFIG)
        except Failure as error:
            return str(error)

    pool.until(pool.preloaders)
    pool.after(40)
    assert "a canary must load a model" in refusal()
    snapshot, outcome = pool.decision("n1")
    with_nothing_warm = Decision(structs.replace(snapshot, launchers=()), outcome)
    assert promotion._holds_up(with_nothing_warm)
    pool.after(600)
    assert refusal() is None
    staged = pool.cluster.revisions["ns", "next"].hash
    (sleeper,) = (x for x in pool.launchers.values() if x.template_hash == staged and x.inventory)
    pool.remove(sleeper)
    pool.after(10)
    assert "m is not preloaded yet" in refusal()
    rollout._print(rollout._report(inspect(pool), CONFIG))
    assert "Waiting for the staged spares: m is not" in capsys.readouterr().out


def test_outside_its_window_a_model_shows_the_next_one(monkeypatch, capsys):
    monkeypatch.setattr(models, "read_misses", AsyncMock(return_value=[]))
    pool = fleet()
    pool.set_model("m", schedule="30 7 * * *", duration="2h", scheduled_preload=3)
    explain._print_model(asyncio.run(models.model_report(inspect(pool), "m", [])))
    printed = capsys.readouterr().out
    assert "preload: 3 from 1970-01-13T07:30:00Z until 1970-01-13T09:30:00Z" in printed
    assert "not preloaded" not in printed
