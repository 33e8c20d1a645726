"""An error in our own code halts one object, deletes nothing, is reported, and causes no spin."""

import pytest

from controller.allocation import sleeper_room
from controller.allocation.allocator import Allocator
from controller.allocation.preloading import search, spares
from controller.allocation.shares import Shares
from controller.engine.reconcilers import launchers, preloaders, statuses
from controller.engine.reconcilers.device_classes import DeviceClasses
from controller.reporting import readiness
from controller.reporting.starts import Starts
from controller.runtime.telemetry.families import Families
from controller.simulation import virtual_clock
from controller.state import saved
from controller.state.cluster import Cluster
from controller.state.halts import RETRY_SECONDS
from controller.state.occupancy import Occupancy
from tests.unit import builders
from tests.unit import pool as pool_module
from tests.unit.modelled_pool import ModelledPool
from tests.unit.pool import Pool

TO_END = 3 * RETRY_SECONDS


class Slips:
    """Makes functions raise, and runs engines as the controller does: it only logs their errors."""

    def __init__(self, monkeypatch):
        self.logged, self.is_on, self._monkeypatch = [], True, monkeypatch
        for module in (virtual_clock, pool_module):
            monkeypatch.setattr(module, "run_until_idle", self._run)

    def into(self, owner, name, when=lambda *_: True):
        real = getattr(owner, name)

        def faulty(*args, **kwargs):
            if self.is_on and when(*args):
                raise TypeError("a slip")
            return real(*args, **kwargs)

        self._monkeypatch.setattr(owner, name, faulty)

    def _run(self, engine, now, send):
        events = []
        for _ in range(200):
            step = engine.step(now)
            events += step.events
            self.logged += (line for line in step.log if line.fault)
            for write in step.writes:
                send(write)
            if not step.writes and (engine.next_wake() or now + 1) > now:
                return events
        raise AssertionError("the engine spins")


@pytest.fixture
def slips(monkeypatch):
    return Slips(monkeypatch)


def two_by_two(**annotations):
    """Configs c and d, each with two launchers on each of two nodes."""
    pool = Pool(builders.config("c"), builders.config("d"), builders.node("n0"), builders.node())
    pool.set_policy(2, **annotations)
    pool.put(builders.policy("q", {"d": 2}))
    return pool.start()


def lower_both(pool, **annotations):
    pool.set_policy(1, **annotations)
    pool.put(builders.policy("q", {"d": 1}))
    pool.after(3600)


def losers(pool):
    return {f"{each.config} {each.node}" for each, _ in pool.deleted}


def halted(pool):
    (family,) = (x for x in Families(False).process(pool.cluster, True) if x.name.endswith("halts"))
    return {each.labels["stage"] for each in family.samples if each.value}


def is_in_status(pool, config="c"):
    return "an internal error" in str(pool.statuses["config", config])


@pytest.mark.parametrize(
    ("owner", "method", "change", "spared"),
    [
        (Cluster, "apply_node", lambda pool: pool.set_node("n0", {"a": "b"}), {"c n0", "d n0"}),
        (Cluster, "apply_config", lambda pool: pool.set_config({"a": "b"}), {"c n0", "c n1"}),
        (Cluster, "apply_policy", lambda pool: pool.set_policy(3), {"c n0", "c n1"}),
        (Cluster, "apply_server_config", lambda pool: pool.set_model("m"), {"c n0", "c n1"}),
        (Occupancy, "_settle", lambda pool: pool.request("r", "n0", "m"), {"c n0", "d n0"}),
        (Occupancy, "_settle", lambda pool: pool.add_launcher("n0"), {"c n0"}),
    ],
)
def test_a_change_that_is_half_indexed_bars_deletes_until_a_restart(
    slips, owner, method, change, spared
):
    pool, everywhere = two_by_two(), {"c n0", "c n1", "d n0", "d n1"}
    slips.into(owner, method)
    change(pool)
    slips.is_on = False
    lower_both(pool)
    assert losers(pool) == everywhere - spared
    assert (len(slips.logged), halted(pool), is_in_status(pool)) == (1, {"index"}, True)
    assert "InternalError" in {each.reason for each in pool.events} & {*pool.reasons("n0")}
    pool.restart()
    pool.after(7200)
    assert (losers(pool), is_in_status(pool)) == (everywhere, False)


def test_launchers_that_cannot_be_indexed_are_not_created_without_end(slips):
    pool = two_by_two()
    slips.into(Occupancy, "set_pod", lambda _, old, new: new.node == "n0")
    pool.set_policy(4)
    pool.after(3600)
    assert pool.counts("c") == {"n0": 3, "n1": 4}


def test_a_history_that_cannot_be_restored_costs_no_launcher(slips):
    pool = two_by_two()
    slips.into(saved, "restore")
    pool.restart()
    lower_both(pool)
    assert (pool.deleted, is_in_status(pool)) == ([], True)


@pytest.mark.parametrize(
    ("owner", "name", "when", "stage", "goes_on"),
    [
        (Shares, "note_room", lambda _, node, *__: node == "n0", "allocate", {"c n1", "d n1"}),
        (Allocator, "step", lambda *_: True, "allocate", set()),
        (launchers, "plan", lambda x, *_: x.key.config == "c", "reconcile", {"d n0", "d n1"}),
    ],
)
def test_work_that_fails_is_retried_and_the_rest_goes_on(slips, owner, name, when, stage, goes_on):
    pool = two_by_two()
    slips.into(owner, name, when)
    lower_both(pool)
    assert (losers(pool), halted(pool), is_in_status(pool)) == (goes_on, {stage}, True)
    assert len(slips.logged) <= 2
    slips.is_on = False
    pool.after(TO_END)
    assert (len(losers(pool)), halted(pool), is_in_status(pool)) == (4, set(), False)


@pytest.mark.parametrize("name", ["refresh", "balance"])
def test_an_error_in_a_total_halts_only_configs_with_one(slips, name):
    pool = two_by_two(total=4)
    slips.into(Shares, name)
    lower_both(pool, total=1)
    assert (losers(pool), is_in_status(pool, "d")) == ({"d n0", "d n1"}, False)
    slips.is_on = False
    pool.after(3600)
    assert (pool.counts("c").total(), halted(pool)) == (1, set())


@pytest.mark.parametrize(
    ("owner", "name", "when"),
    [
        (readiness, "fit_findings", lambda _, ref, __: ref.name == "c"),
        (statuses, "model_errors", lambda *_: True),
        (statuses, "stranded_requesters", lambda *_: True),
        (DeviceClasses, "refresh", lambda *_: True),
        (Starts, "observe", lambda *_: True),
    ],
)
def test_an_error_in_one_report_stops_no_other(slips, owner, name, when):
    pool = two_by_two()
    slips.into(owner, name, when)
    pool.set_model("m")
    pool.put(builders.policy("q", {"d": 3}))
    pool.after(5)
    assert (pool.statuses["config", "d"]["ready"], is_in_status(pool)) == (6, True)
    assert len(slips.logged) == 1
    slips.is_on = False
    pool.after(TO_END)
    assert not is_in_status(pool)


def preloading():
    pool = ModelledPool(gpu_order="dra")
    pool.set_node("n0", gpus=4)
    for config, model in ("ca", "db"):
        pool.set_config(name=config, max_instances=1)
        pool.set_model(model, config=config, preload=2)
    pool.put(builders.policy("p", {"c": 1, "d": 1}))
    return pool


def test_a_node_that_cannot_be_allocated_keeps_its_sleepers_through_a_failover(slips):
    pool = preloading().start()
    pool.until(lambda: len(pool.sleepers()) == 4)
    pool.after(3600)
    before = set(pool.launchers)
    slips.into(sleeper_room, "node_state")
    pool.restart()
    pool.after(7200)
    slips.is_on = False
    pool.after(7200)
    assert (set(pool.launchers), halted(pool), len(slips.logged)) == (before, set(), 1)


@pytest.mark.parametrize(
    ("owner", "name", "when"),
    [
        (spares, "desired_spares", lambda _, model, __: model.name == "a"),
        (search, "place", lambda desired, *_: desired.model.name == "a"),
        (preloaders, "manifests_of", lambda _, model, __: model.name == "a"),
    ],
)
def test_an_error_in_one_models_load_stops_no_other(slips, owner, name, when):
    slips.into(owner, name, when)
    pool = preloading().start()
    pool.after(900)
    assert ([len(pool.sleepers(x)) for x in "ab"], len(slips.logged)) == ([0, 2], 1)
    assert (is_in_status(pool), is_in_status(pool, "d")) == (True, False)
    slips.is_on = False
    pool.until(lambda: len(pool.sleepers("a")) == 2, within=900)
