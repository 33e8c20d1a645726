"""Steering and the limit of sleepers where a `nvidia.com/gpu` is only a part of a GPU."""

import pytest
from msgspec import structs

from controller.allocation.capacity import sleepers_per_gpu
from controller.model import names
from controller.model.placements import Placement
from controller.state.node_state import node_state
from tests.unit import builders
from tests.unit.pool import Pool
from tests.unit.test_sleepers import serve, visit
from tests.unit.test_steering import ASLEEP, labels_on

GPU, GKE = names.NVIDIA_GPU, "cloud.google.com/gke-gpu-"
NEXT = names.asleep_label("a", names.NEXT_PREFIX)
SLICED = {f"{GPU}.replicas": "2"}
MIG = {"nvidia.com/mig.strategy": "single", f"{GPU}.product": "H100-MIG-3g.40gb"}


def pool_with(labels, offered, utilization=0.4):
    pool = Pool(builders.config())
    pool.set_node("n0", labels, resources={GPU: offered})
    pool.set_policy(4)
    for model in "ab":
        pool.set_model(model, f"--model {model} --gpu-memory-utilization {utilization}")
    return pool.start()


@pytest.mark.parametrize(
    ("labels", "offered", "sleeps_on", "is_sure"),
    [
        ({}, 2, 2, True),
        (SLICED, 4, 2, True),
        (SLICED, 4, 1, False),
        (MIG, 2, 2, False),
        ({f"{GKE}partition-size": "3g.40gb"}, 2, 2, False),
        ({f"{GKE}sharing-strategy": "time-sharing"}, 2, 2, False),
    ],
)
def test_a_start_is_sure_only_if_any_share_is_of_a_sleepers_gpu(
    labels, offered, sleeps_on, is_sure
):
    pool = pool_with(labels, offered)
    for gpu, launcher in zip(range(sleeps_on), pool.on("n0"), strict=False):
        visit(pool, launcher, "a", gpu)
    assert (labels_on(pool)[NEXT], labels_on(pool)[ASLEEP]) == (is_sure, sleeps_on)


def test_a_gpu_with_a_share_left_needs_a_sleeper_and_a_full_one_does_not():
    pool = pool_with(SLICED, 4)
    first, second, third, _ = pool.on("n0")
    visit(pool, first, "a")
    serve(pool, second, "b", 1)
    assert not labels_on(pool)[NEXT]
    serve(pool, third, "b", 1)
    assert labels_on(pool)[NEXT]


def limit(pool):
    state = node_state(pool.cluster, pool.cluster.types.nodes["n0"])
    return sleepers_per_gpu(state.gpu_settings["ns"])


@pytest.mark.parametrize(
    ("labels", "utilization", "sleepers"),
    [
        ({}, 0.4, 24),
        (SLICED, 0.4, 7),
        ({f"{GPU}.replicas": "8"}, 0.4, 7),
        (SLICED, 0.85, 5),
        (MIG | {f"{GPU}.memory": "40960"}, 0.85, 2),
        ({f"{GKE}partition-size": "3g.40gb"}, 0.85, 2),
    ],
)
def test_sleepers_leave_room_for_all_that_can_be_awake(labels, utilization, sleepers):
    assert limit(pool_with(labels, 2, utilization)) == sleepers


def test_a_kai_share_counts_as_one_too():
    pool = pool_with({}, 2)
    pool.put(structs.replace(pool.request("r", "n0", "a"), placement=Placement(fraction=0.5)))
    assert limit(pool) == 7
