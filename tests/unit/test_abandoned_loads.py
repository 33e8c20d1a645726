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


@pytest.mark.parametrize("gpu_order", ["dra", "random"])
def test_a_load_is_called_off_when_a_requester_takes_its_gpu_before_its_preloader_exists(gpu_order):
    pool = ModelledPool(gpu_order=gpu_order)
    pool.set_node("n1", gpus=1)
    pool.set_config(max_instances=1)
    pool.set_policy(3)
    pool.set_model("code")
    pool.start()
    pool.after(120)
    send, slow = pool.send, []
    pool.send = lambda write: (slow.append if isinstance(write.request, Patch) else send)(write)
    pool.set_model("chat", preload=1)
    pool.until(lambda: pool.cluster.preloads.pods)
    visit = pool.arrive("code")
    pool.after(1)
    pool.send = send
    for write in slow:
        send(write)
    pool.until(lambda: visit.wait is not None)
    assert pool.jobs == []
    assert [each.message for each in pool.events if each.reason == "PreloadFailed"] == []
    pool.leave(visit)
    pool.until(lambda: pool.sleepers("chat"))
