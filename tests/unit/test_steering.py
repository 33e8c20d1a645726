"""Steering is never worse than none, and its labels follow the truth."""

from collections import Counter

from controller.engine.changes import Changed, Lead
from controller.engine.engine import Engine
from controller.model import names
from controller.model.devices import DeviceClaim
from controller.model.instances import Binding
from controller.model.pods import Models
from controller.sandbox.objects import gpu_uuid
from tests.unit import builders
from tests.unit.pool import ALL_LISTED, Pool
from tests.unit.test_sleepers import serve, steered, visit

MODEL = names.Ref("ns", "a")
ASLEEP, FAILED = (names.asleep_label("a", x) for x in (names.ASLEEP_PREFIX, names.FAILED_PREFIX))


def labels_on(pool, node="n0"):
    idle = (x for x in pool.launchers.values() if x.node == node and x.idle)
    return Counter(label for each in idle for label in each.steering_labels)


def offered(pool):
    expression = pool.engine.leader_loop.context.allocator.devices.expression(MODEL)
    return {index for index in range(4) if gpu_uuid("n0", index) in expression}


def bind_without_waking(pool, launcher, seconds):
    pool.request("waiting", "n0", "a")
    pool.bind(launcher, "waiting", gpu_uuid("n0", 0), serving=False)
    pool.after(seconds)
    pool.unbind(launcher)
    pool.settle()


def test_every_node_with_a_warm_launcher_scores_alike_whatever_it_holds():
    """A scheduler normalises the scores, so any difference would override its bin-packing."""
    pool = steered(nodes=3, launchers=3)
    pool.put(builders.config("d"), builders.policy("q", {"d": 2}, {names.HOSTNAME: "n1"}))
    serve(pool, next(x for x in pool.on("n2") if pool.launchers[x].steering_labels), "b")
    assert [labels_on(pool, f"n{x}") for x in range(3)] == [{names.WARM: 1}] * 3


def test_a_sleeper_that_did_not_wake_repels_its_model_until_it_has_served():
    pool = steered()
    visit(pool, launcher := pool.on("n0")[0], "a")
    bind_without_waking(pool, launcher, seconds=2)
    assert labels_on(pool) == {names.WARM: 1, ASLEEP: 1}
    bind_without_waking(pool, launcher, seconds=30)
    pool.restart()
    assert (labels_on(pool), offered(pool)) == ({names.WARM: 1, FAILED: 1}, set())
    visit(pool, launcher, "a")
    assert labels_on(pool) == {names.WARM: 1, ASLEEP: 1}


def test_a_time_sliced_gpu_is_free_while_it_has_a_share_left():
    pool = Pool(builders.config())
    pool.set_node("n0", {f"{names.NVIDIA_GPU}.replicas": "2"}, resources={names.NVIDIA_GPU: 2})
    pool.set_policy(3)
    for model in "ab":
        pool.set_model(model)
    first, second, third = pool.start().on("n0")
    visit(pool, first, "a")
    serve(pool, second, "b")
    assert labels_on(pool)[ASLEEP] == 1
    serve(pool, third, "b")
    assert labels_on(pool)[ASLEEP] == 0


def test_a_gpu_that_any_workload_has_claimed_is_not_offered():
    pool = steered()
    visit(pool, pool.on("n0")[0], "a")
    claim = DeviceClaim((("n0", "gpu-0"),))
    for change, expected in ((Changed(None, claim), set()), (Changed(claim, None), {0})):
        pool.engine.apply(change, pool.now)
        pool.settle()
        assert (offered(pool), labels_on(pool)[ASLEEP]) == (expected, len(expected))


def test_a_model_on_several_gpus_is_offered_as_one_exact_set():
    pool = steered()
    pool.set_node("n0", gpus=4)
    options = pool.cluster.inventory.server_configs[MODEL].options
    for launcher, indexes in zip(pool.on("n0"), ((0, 2), (1, 3)), strict=True):
        binding = Binding(
            f"I{indexes[0]}i", "a", tuple(gpu_uuid("n0", x) for x in indexes), options
        )
        pool.change(launcher, requester="r r", binding=binding, serving=True)
        pool.sign(launcher, [binding.id])
        pool.change(launcher, requester="", binding=None, serving=False)
    pool.settle()
    assert offered(pool) in ({0, 2}, {1, 3})


def test_labels_follow_the_truth_while_a_config_is_malformed():
    pool = steered(launchers=1)
    visit(pool, launcher := pool.on("n0")[0], "a")
    pool.set_config(container={"name": "misnamed"})
    pool.change(launcher, models=Models.NONE, signature="")
    pool.settle()
    assert pool.cluster.revisions["ns", "c"].malformed
    assert labels_on(pool) == {}


def test_a_history_is_restored_only_onto_whole_lists():
    pool = steered()
    visit(pool, pool.on("n0")[0], "a")
    history, records = pool.history(), pool.records.values()
    pool.engine = Engine(pool.cluster.options)
    pool.engine.apply(Lead({"": history}), pool.now)
    pool.settle()
    for change in (*(Changed(None, each) for each in records), ALL_LISTED):
        pool.engine.apply(change, pool.now)
    assert pool.cluster.history.usage[MODEL].starts == 1
