"""Loads that end before their model sleeps."""

import pytest

from controller.planning.actions import Patch
from tests.unit.modelled_pool import ModelledPool


def test_an_instance_that_never_slept_is_not_announced_as_a_lost_sleeper():
    pool = ModelledPool(gpu_order="dra")
    pool.set_node("n1", gpus=1)
    pool.set_config(max_instances=1)
    pool.set_policy(1)
    pool.set_model("chat", preload=1)
    pool.start()
    ((launcher, _),) = pool.until(lambda: pool.instances("chat", "loading"))
    pool.after(5)
    pool.force_delete(*pool.preloaders())
    pool.after(5)
    assert launcher.record.name not in pool.launchers
    assert [each.message for each in pool.events if each.reason == "SleepersDeleted"] == []


def with_a_slow_load(gpu_order, gpus):
    """Returns a pool whose load is hiding its launchers, and a function that lets it go on."""
    pool = ModelledPool(gpu_order=gpu_order)
    pool.set_node("n1", gpus=gpus)
    pool.set_config(max_instances=1)
    pool.set_policy(3)
    pool.set_model("code")
    pool.start()
    pool.after(120)
    send, slow = pool.send, []
    pool.send = lambda write: (slow.append if isinstance(write.request, Patch) else send)(write)
    pool.set_model("chat", preload=1)
    pool.until(lambda: pool.cluster.preloads.pods)

    def go_on():
        pool.after(1)
        pool.send = send
        for write in slow:
            send(write)

    return pool, go_on


def failures(pool):
    return [each.message for each in pool.events if each.reason == "PreloadFailed"]


@pytest.mark.parametrize("gpu_order", ["dra", "random"])
def test_a_load_is_called_off_when_a_requester_takes_its_gpu_before_its_preloader_exists(gpu_order):
    pool, go_on = with_a_slow_load(gpu_order, gpus=1)
    visit = pool.arrive("code")
    go_on()
    pool.until(lambda: visit.wait is not None)
    assert (pool.jobs, failures(pool)) == ([], [])
    pool.leave(visit)
    pool.until(lambda: pool.sleepers("chat"))


def test_a_load_moves_to_a_free_gpu_when_another_workload_claims_its_own():
    pool, go_on = with_a_slow_load("dra", gpus=2)
    (load,) = pool.cluster.preloads.pods.values()
    pool.add_other_pod("n1", gpus=1)
    assert pool.cluster.gpus.of("n1").taken == {*load.job.expected}
    go_on()
    pool.until(lambda: pool.sleepers("chat"))
    assert (len(pool.jobs), failures(pool)) == (1, [])
