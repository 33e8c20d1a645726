"""What is said when the launcher of an unfinished load is deleted."""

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
