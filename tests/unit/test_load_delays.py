"""A load that cannot begin earns one Event within a minute, and a passing delay earns none."""

from controller.model.names import OURS
from tests.unit.modelled_pool import ModelledPool


def blocked(pool):
    events = (each for each in pool.events if each.reason == "PreloadBlocked")
    return [(each.subject.name, each.warning, each.message) for each in events]


def pool_of_one_gpu(**annotations):
    pool = ModelledPool(preloader_image="populator:1")
    pool.set_node("n1", gpus=1)
    pool.set_config({OURS + name: value for name, value in annotations.items()}, max_instances=1)
    return pool


def test_a_lasting_cause_is_announced_once_and_a_passing_one_never():
    pool = pool_of_one_gpu()
    pool.set_model("chat", preload=1)
    pool.set_model("code", "--model code", preload=1)
    pool.start()
    pool.after(20)
    pool.set_policy(1)
    pool.after(25)
    (first,) = blocked(pool)
    assert (first[:2], "--enable-sleep-mode" in first[2]) == (("code", True), True)
    pool.until(lambda: pool.sleepers("chat"))
    pool.after(3600)
    assert blocked(pool) == [first]


def test_auto_running_out_of_room_is_no_warning():
    pool = pool_of_one_gpu(preload="auto")
    pool.set_policy(1)
    for name in "abc":
        pool.set_model(name, f"--model {name} --enable-sleep-mode")
    pool.start()
    pool.after(1800)
    ((_, is_warning, text),) = blocked(pool)
    assert (is_warning, "the GPUs there are full" in text) == (False, True)
