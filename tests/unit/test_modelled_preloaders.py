"""Modelled preloaders do what the real program does. No controller leads here."""

import math

import pytest
from msgspec import structs

from controller.engine.writes import ReadMemory, Write
from controller.launcher.model_specs import model_spec
from controller.model import names
from controller.model.preload_jobs import HiddenLauncher, Job
from controller.model.preloaders import Preloader
from controller.planning.actions import Patch
from tests.unit.pool import GIB
from tests.unit.test_modelled_cluster import unmanaged


def annotate(pool, notes):
    launcher = pool.launchers["hidden"]
    return pool.outcome_of(Write(launcher.key, Patch(launcher, {"annotations": notes}))).pod


def loading(prepare=lambda pool: None):
    """Returns a pool in which a preloader has just been created for a hidden launcher."""
    pool = unmanaged()
    model = model_spec(pool.set_model("m"))
    launcher = pool.add_launcher("n1", name="hidden", address="hidden")
    pool.config_hash = launcher.config_hash
    annotate(pool, {names.CONFIG_HASH: None, names.LOADING: "v1 p"})
    prepare(pool)
    job = Job(2, "p", "n1", "c", "", model, 1, 1, (HiddenLauncher(launcher.uid, "hidden"),))
    pool.put(Preloader("ns", "p", job, pool.now, "p"))
    return pool


def test_a_sleeper_is_reported_and_measured_and_starts_hot_only_once_it_is_revealed():
    pool = loading()
    pool.after(10)
    assert len(pool.pods_on("n1")) == 2
    pool.after(90)
    (pod,), launcher = pool.preloaders(), pool.launchers["hidden"]
    figures = structs.astuple(pod.report)[-3:]
    assert (figures, pod.reported_at - pod.created) == ((81920, 15333, 86), 89)
    assert pool.outcome_of(Write(launcher.key, ReadMemory(launcher))).memory == 31 * GIB
    assert (launcher.preloader, pool.serve("m").path) == ("p", "cold")
    pool.remove(*(each for each in list(pool.launchers.values()) if each.name != "hidden"))
    annotate(pool, {names.CONFIG_HASH: pool.config_hash, names.LOADING: None})
    assert (pool.launchers["hidden"].preloader, pool.serve("m").path) == ("", "hot")


@pytest.mark.parametrize(
    ("fault", "words", "is_the_nodes"),
    [
        (lambda pool: pool.set_truth("m", error="bad weights"), "bad weights", False),
        (lambda pool: pool.set_truth("m", load=math.inf), "timed out", False),
        (lambda pool: pool.break_nvidia_smi("n1"), "nvidia-smi", True),
    ],
)
def test_a_load_that_fails_leaves_no_instance_and_names_the_cause(fault, words, is_the_nodes):
    pool = loading(fault)
    report = pool.until(lambda: pool.preloaders()[0].report)
    assert (report.results[0].status, words in report.results[0].message) == ("failed", True)
    assert (bool(report.node_fault), pool.instances()) == (is_the_nodes, [])


@pytest.mark.parametrize(("ending", "left"), [("preempt", []), ("force_delete", ["awake"])])
def test_only_a_preloader_that_is_force_deleted_leaves_its_instance(ending, left):
    pool = loading(lambda pool: pool.set_times(sleep=50))
    pool.until(lambda: pool.instances("m", "awake"))
    getattr(pool, ending)(*pool.preloaders())
    pool.after(100)
    assert [each.state for _, each in pool.instances()] == left
    assert (pool.preloaders(), len(pool.world.scheduler.free["n1"])) == ([], 1)


def test_a_preloader_waits_for_a_gpu():
    pool = loading(lambda pool: pool.add_other_pod("n1", gpus=1))
    pool.after(600)
    assert "Insufficient" in pool.preloaders()[0].unschedulable
    pool.remove_other_pod(*pool.other_pods["n1"])
    assert pool.until(pool.sleepers)
