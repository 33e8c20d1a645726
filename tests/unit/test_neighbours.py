"""What one namespace's Pods only say that they hold costs another namespace no spare."""

import pytest
from msgspec import structs

from controller.model import names
from controller.model.instances import Binding
from controller.model.placements import Placement
from controller.model.pods import Models, decode_pod
from controller.model.preloaders import Preloader
from controller.model.requesters import InactiveRequester, Requester
from controller.sandbox import objects
from controller.sandbox.objects import gpu_uuid
from controller.simulation.store import gpu_requests
from tests.unit import builders
from tests.unit.modelled_pool import ModelledPool
from tests.unit.pool import GIB
from tests.unit.test_node_faults import preloading, spares

GPUS = tuple(gpu_uuid("n0", each) for each in range(2))
BOUND = {"requester": "r r", "binding": Binding("Ii", "m", GPUS, "")}
REQUESTER = Requester("other", "n0", "r", "r", "m")


def launcher(**fields):
    given = {"namespace": "other", "models": Models.NONE} | fields
    return builders.launcher("hash", "theirs", node="n0", **given)


def tell(pool, *records):
    """Only the engine learns of them, so that no modelled kubelet makes them real."""
    for record in records:
        pool.clock.change(None, record)
    pool.settle(writing=False)


@pytest.mark.parametrize(
    "records",
    [
        [launcher(**BOUND)],
        [launcher(**BOUND), REQUESTER],
        [launcher(**BOUND), structs.replace(REQUESTER, node="n9", requests=gpu_requests(2))],
        [structs.replace(REQUESTER, gpus=GPUS, has_claims=True)],
        [structs.replace(REQUESTER, gpus=GPUS, placement=Placement(fraction=0.9))],
    ],
)
def test_a_gpu_that_a_pod_only_names_stays_free(records):
    pool = preloading(1)
    tell(pool, *records)
    state = pool.engine.leader_loop.context.allocator.sleepers.index.states["n0"]
    assert (spares(pool).available, state.gpus.free, state.shares_gpus) == (1, 2, False)


@pytest.mark.parametrize("is_ending", [False, True])
def test_a_binding_counts_for_as_many_gpus_as_its_requester_has(is_ending):
    pool, pod = preloading(1), structs.replace(REQUESTER, requests=gpu_requests(1))
    tell(pool, launcher(**BOUND), InactiveRequester(pod, 0, ending=True) if is_ending else pod)
    assert pool.cluster.gpus.of("n0").taken == {GPUS[0]}


@pytest.mark.parametrize("gpu_order", ["dra", "random"])
def test_a_preloader_that_has_no_gpu_takes_none(gpu_order):
    pool = preloading(1, gpu_order)
    job, own = pool.jobs[0], launcher()
    hidden = structs.replace(job.launchers[0], uid=own.uid)
    job = structs.replace(job, launchers=(hidden,))
    tell(pool, own, Preloader("other", job.name, job, pool.now, "p", True, lacks_gpus=True))
    assert spares(pool).available == 1


def one_node():
    pool = ModelledPool(gpu_order="dra")
    pool.set_node("n0", gpus=1, resources={"memory": "100Gi", "pods": 20})
    pool.set_config(max_instances=1)
    pool.set_policy(1)
    return pool


@pytest.mark.parametrize("where", [{"scheduled_at": None}, {"is_elsewhere": True}])
def test_a_launcher_that_is_not_on_the_node_takes_no_room_there(where):
    pool = one_node()
    resources = {"resources": {"limits": {"memory": "500Gi"}}}
    pool.set_config(namespace="other", container=resources)
    pool.start()
    tell(pool, launcher(requester="r r", models=Models.SOME, requests=(("pods", GIB),), **where))
    for model in "ab":
        pool.set_model(model, preload=1, sleep_memory="8Gi")
    pool.until(lambda: len(pool.sleepers()) == 2, within=900)


def test_a_launcher_is_on_the_node_that_runs_it_whatever_its_label_says():
    labels = {names.COMPONENT: names.LAUNCHER, names.NODE_NAME: "n0", names.CONFIG_NAME: "c"}
    pods = (
        {"metadata": {"name": "l", "labels": labels}, "spec": {"nodeName": node}}
        for node in ("n0", "n1", "")
    )
    assert [decode_pod(builders.encoded(x)).is_on_node for x in pods] == [True, False, False]


def test_another_namespaces_limit_keeps_no_load_from_an_even_share():
    pool = one_node()
    pool.set_config({objects.OURS + "max-sleepers-per-gpu": "1"}, namespace="other")
    pool.put(builders.policy("p", {"c": 1}, namespace="other"))
    for model in "abc":
        pool.set_model(model, preload=1, sleep_memory="8Gi")
    pool.start().after(1800)
    assert len(pool.sleepers()) == 2  # Half of the five that its own models leave room for.
