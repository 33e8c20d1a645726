"""The in-memory cluster enforces what real GPUs and nodes do, whatever the controller believes."""

import pytest

from controller.engine.writes import Failure, FailureKind
from controller.sandbox import objects
from tests.unit.modelled_pool import ModelledPool
from tests.unit.pool import GIB


def unmanaged(*models, share=0.92, labels=None, memory="512Gi", limit="512Gi", order="random"):
    """One GPU, and no controller that leads: the binder makes the launcher, and nothing trims."""
    pool = ModelledPool(gpu_order=order)
    pool.set_node("n1", labels, gpus=1, resources={"memory": memory})
    resources = {"requests": {"memory": "1Gi"}, "limits": {"memory": limit}}
    pool.set_config(container={"resources": resources}, max_instances=9)
    for port, name in enumerate(models, start=8100):
        pool.set_model(
            name, f"--model {name} --enable-sleep-mode --gpu-memory-utilization {share}", port=port
        )
    return pool


@pytest.mark.parametrize(
    ("share", "mebibytes", "most"), [(0.92, "", 2), (0.85, "81559", 5), (0.92, "23034", 0)]
)
def test_a_load_fails_beside_too_many_sleepers_and_its_requester_is_replaced(
    share, mebibytes, most
):
    pool = unmanaged(*"abcdefg", share=share, labels={f"{objects.GPU}.memory": mebibytes})
    assert not any(pool.serve(model).failed for model in "abcdef"[: most + 1])
    visit = pool.arrive("g")
    first = visit.pod.uid
    pool.after(600)
    assert (visit.failed, visit.wait, visit.pod.uid != first) == (True, None, True)
    assert pool.world.hardware.longest_excess() == (605 if most else 0)


def test_a_wake_is_retried_until_the_gpu_has_room():
    pool = unmanaged(*"abcd", share=0.85)
    pool.set_model("greedy", "--model greedy --enable-sleep-mode --gpu-memory-utilization=0.95")
    for model in ("greedy", "a", "b"):
        pool.serve(model)
    visit = pool.arrive("greedy")
    pool.after(60)
    assert (visit.failed, visit.wait) == (True, None)
    ((launcher, sleeper),) = pool.sleepers("a")
    pool.world.launchers.drop(launcher, sleeper.id)
    pool.after(10)
    assert visit.wait is not None


def test_an_instance_keeps_its_true_size_from_its_first_sleep_on():
    pool = unmanaged("usual", "known", share=0.85)
    pool.set_model("declared", sleep_memory="16Gi")
    pool.set_truth("known", gibibytes=50, load=200, wake=7)
    pool.serve("usual"), pool.serve("declared")
    first, memory = pool.arrive("known"), pool.world.launchers.memory
    pool.after(300)
    assert (first.wait, memory.value) == (200, (31 + 16) * GIB)
    pool.leave(first)
    second = pool.arrive("known")
    pool.after(300)
    assert (second.wait, memory.value) == (7, (31 + 16 + 50) * GIB)


def test_a_launcher_past_its_limit_is_killed_and_starts_again_empty():
    pool = unmanaged("a", "b", limit="48Gi")
    pool.serve("a"), pool.serve("b")
    (launcher,) = pool.launchers.values()
    assert (launcher.ready, launcher.restarts, pool.sleepers()) == (False, 1, [])


def test_a_node_is_past_its_limit_while_other_pods_leave_its_sleepers_too_little():
    pool = unmanaged("a", memory="100Gi")
    pool.serve("a")
    other = pool.add_other_pod("n1", 60)
    pool.after(40)
    pool.remove_other_pod(other)
    pool.after(500)
    assert (pool.world.hardware.longest_excess(), pool.world.hardware.peak_memory) == (40, 91 * GIB)


@pytest.mark.parametrize("order", ["random", "dra"])
def test_a_requester_waits_for_the_gpu_of_another_workload(order):
    pool = unmanaged("a", order=order)
    other, visit = pool.add_other_pod("n1", gpus=1), pool.arrive("a")
    pool.after(1000)
    pool.remove_other_pod(other)
    pool.after(1000)
    assert visit.wait == 1000 + 69 + 86


@pytest.mark.parametrize("order", ["random", "dra"])
@pytest.mark.parametrize("with_history", [True, False])
def test_a_load_goes_on_through_a_restart_of_the_engine(order, with_history):
    pool = unmanaged(order=order)
    pool.set_policy(1)
    pool.set_model("a", preload=1, sleep_memory="16Gi")
    pool.start().until(lambda: pool.instances("a", "loading"))
    pool.restart(with_history=with_history)
    pool.after(120)
    assert (pool.serve("a").path, pool.world.preloaders.loaded) == ("hot", 1)


def test_the_binder_takes_no_launcher_of_another_namespace():
    pool = unmanaged("a")
    pool.set_config(namespace="other", max_instances=9)
    pool.set_config(max_instances=9)
    pool.set_model("a", namespace="other")
    pool.serve("a"), pool.serve("a", namespace="other")
    assert sorted(each.namespace for each in pool.launchers.values()) == ["ns", "other"]


def test_admission_can_refuse_every_pod():
    pool = unmanaged()
    pool.set_policy(1)
    pool.admit = lambda write: Failure(FailureKind.DENIED, "no", by_admission=True)
    pool.start().after(60)
    assert not pool.launchers
