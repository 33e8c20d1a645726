"""A load costs a full node a sleeper only if it really begins."""

import pytest

from controller.engine.writes import CreatePreloader, Failure, FailureKind
from controller.model.names import PRELOAD
from tests.unit.modelled_pool import ModelledPool


@pytest.mark.parametrize("is_lost", [False, True])
def test_no_sleeper_is_trimmed_for_a_preloader_that_is_never_created(is_lost):
    pool = ModelledPool(gpu_order="dra")
    pool.set_node("n1", gpus=4, resources={"memory": "110Gi"})
    pool.set_config({PRELOAD: "auto"}, max_instances=1)
    pool.set_policy(4)
    for name in "abc":
        pool.set_model(name, sleep_memory="31Gi")
    pool.start()
    for name in "abc":
        pool.serve(name)
    pool.after(600)
    before = {pod.record.name for pod, _ in pool.sleepers()}
    assert len(before) == 3

    def lose_preloaders(write):
        if is_lost and isinstance(write.request, CreatePreloader):
            return Failure(FailureKind.TIMEOUT, "no reply", uncertain=True)
        return None

    pool.admit = lose_preloaders
    pool.set_model("declared", sleep_memory="31Gi", preload=1)
    pool.after(600)
    assert len(before - pool.launchers.keys()) == (0 if is_lost else 1)
    assert len(pool.sleepers("declared")) == (0 if is_lost else 1)
    assert pool.world.launchers.out_of_memory == 0
