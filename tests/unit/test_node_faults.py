"""A node that fails a requester turns the next away, until it shows that it works again."""

import pytest
from msgspec import structs

from controller.model import names
from controller.model.pods import decode_watched_pod
from controller.model.requesters import InactiveRequester
from controller.reporting.spares import survey_spares
from controller.sandbox import objects
from controller.sandbox.objects import gpu_uuid
from controller.state.node_faults import FIRST_AVOID_SECONDS, TRIAL_SECONDS
from tests.unit import builders
from tests.unit.modelled_pool import ModelledPool
from tests.unit.test_sleepers import steered, visit
from tests.unit.test_steering import ASLEEP, MODEL, labels_on, offered

CAUSE = "UnexpectedAdmissionError: Allocate failed"
DRAWS, NEUTRAL = {names.WARM: 1, ASLEEP: 1}, {names.WARM: 1}
REPELS = {names.asleep_label(model, names.FAILED_PREFIX): 1 for model in "abc"}


def fail(pool, pod):
    failed = pool.put(InactiveRequester(structs.replace(pod, node_fault=CAUSE), pool.now))
    pool.after(2)
    return failed


def refuse(pool, node="n0", namespace="ns"):
    return fail(pool, pool.request(f"refused-{pool.now}", node, "a", namespace))


def serve_one(pool, namespace="ns"):
    pod = pool.request("served", "n0", "b", namespace)
    pool.remove(pool.put(structs.replace(pod, ready_since=pool.now)))
    pool.after(2)


def uncrowded(pool):
    return gpu_uuid("n0", 1) in pool.engine.leader_loop.context.allocator.devices.expression(None)


@pytest.fixture
def pool():
    pool = steered(nodes=2)
    visit(pool, pool.on("n0")[0], "a")
    assert (labels_on(pool), offered(pool), uncrowded(pool)) == (DRAWS, {0}, True)
    return pool


def waiting(reason, message):
    state = {"waiting": {"reason": reason, "message": message}}
    return {"phase": "Pending", "containerStatuses": [{"state": state}]}


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        ({"phase": "Failed", "reason": "Evicted", "message": "low"}, "Evicted: low"),
        ({"phase": "Failed", "reason": "UnexpectedAdmissionError"}, "UnexpectedAdmissionError"),
        ({"phase": "Failed", "reason": "DeadlineExceeded"}, ""),
        ({"phase": "Failed"}, ""),
        (waiting("StartError", "runc: nvidia-container-cli"), "StartError: nvidia-container-cli"),
        (waiting("StartError", "executable file not found"), ""),
    ],
)
def test_only_what_the_node_did_is_its_fault(status, cause):
    item = objects.requester("r", "n0", "a") | {"status": status}
    record = decode_watched_pod(builders.encoded(item))
    assert getattr(getattr(record, "pod", record), "node_fault", "") == cause


def test_it_is_avoided_and_reported_until_a_requester_is_served_there(pool):
    refuse(pool)
    assert (labels_on(pool), offered(pool), uncrowded(pool)) == (REPELS, set(), False)
    assert (labels_on(pool, "n1"), pool.cluster.pods.pending) == (NEUTRAL, {})
    assert "NodeFault" in pool.reasons("n0")
    (event,) = {each.message for each in pool.events if each.reason == "NodeFault"}
    assert event.startswith(f"on n0, the node failed a requester ({CAUSE})")
    serve_one(pool)
    assert (labels_on(pool), offered(pool), pool.deleted) == (DRAWS, {0}, [])
    pool.restart()  # The failed Pod is listed again.
    assert labels_on(pool) == DRAWS


def test_a_node_with_no_sleeper_repels_too(pool):
    refuse(pool, "n1")
    assert labels_on(pool, "n1") == REPELS


def test_with_no_evidence_it_is_tried_ever_later_and_at_last_trusted(pool):
    refuse(pool)
    refuse(pool)
    pool.after(FIRST_AVOID_SECONDS)
    assert (labels_on(pool), offered(pool), uncrowded(pool)) == (NEUTRAL, set(), True)
    refuse(pool)
    pool.after(FIRST_AVOID_SECONDS)
    assert labels_on(pool) == REPELS
    pool.after(TRIAL_SECONDS)
    assert labels_on(pool) == NEUTRAL
    pool.after(FIRST_AVOID_SECONDS)
    assert (labels_on(pool), pool.history().node_faults_v1) == (DRAWS, {})


@pytest.mark.parametrize("with_history", [True, False])
def test_a_new_leader_knows_from_the_history_or_from_the_pod(pool, with_history):
    failed = refuse(pool)
    if with_history:
        pool.remove(failed)
    pool.restart(with_history=with_history)
    assert labels_on(pool) == REPELS
    pool.after(FIRST_AVOID_SECONDS)
    assert labels_on(pool) == NEUTRAL


def test_an_old_failure_or_one_after_service_says_nothing(pool):
    refuse(pool)
    pool.after(FIRST_AVOID_SECONDS)
    pool.restart(with_history=False)
    fail(pool, pool.put(structs.replace(pool.request("r", "n0", "b"), ready_since=pool.now)))
    assert labels_on(pool) == DRAWS


def test_another_namespace_can_neither_blame_a_node_nor_clear_it(pool):
    pool.set_config(namespace="other")
    pool.put(builders.policy("p", {"c": 1}, namespace="other"))
    refuse(pool, namespace="other")
    assert (labels_on(pool), offered(pool), uncrowded(pool)) == (DRAWS, {0}, True)
    refuse(pool)
    serve_one(pool, "other")
    assert (labels_on(pool), offered(pool)) == (REPELS | NEUTRAL, set())


def test_it_is_no_crash_loop_of_the_model(pool):
    launcher = pool.on("n0")[1]
    for _ in range(4):
        pod = pool.request("r", "n0", "b")
        pool.bind(launcher, "r", gpu_uuid("n0", 1), serving=False)
        fail(pool, pod)
        pool.unbind(launcher)
    assert pool.cluster.history.usage["ns", "b"].failed_starts == 0


def preloading(nodes, gpu_order="dra"):
    pool = ModelledPool(gpu_order=gpu_order)
    for number in range(nodes):
        pool.set_node(f"n{number}", gpus=2)
    pool.set_config(max_instances=1)
    pool.set_policy(1)
    pool.set_model("a", preload=1)
    pool.start().until(lambda: spares(pool).available)
    pool.after(60)
    return pool


def spares(pool):
    return survey_spares(pool.engine.leader_loop.context.allocator.sleepers, [MODEL], pool.now)[
        MODEL
    ]


@pytest.mark.parametrize("gpu_order", ["dra", "random"])
def test_its_spares_are_loaded_elsewhere(gpu_order):
    pool = preloading(2, gpu_order)
    refuse(pool, broken := pool.jobs[0].node)
    assert not spares(pool).available
    pool.until(lambda: spares(pool).available, within=300)
    start = pool.serve("a")
    assert (start.path, start.pod.node != broken) == ("hot", True)


def test_a_load_may_try_the_node_and_show_that_it_works():
    pool = preloading(1)
    refuse(pool)
    pool.set_model("b", preload=1)
    pool.after(FIRST_AVOID_SECONDS - 10)
    assert (len(pool.jobs), CAUSE in spares(pool).why_missing) == (1, True)
    pool.until(lambda: spares(pool).available, within=300)
    assert [job.model.name for job in pool.jobs] == ["a", "b"]
