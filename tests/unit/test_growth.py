"""An event costs what it changes. Work is counted here, never timed."""

from cProfile import Profile

import pytest
from msgspec import structs

from controller.engine.changes import Changed, Lead
from controller.engine.reconcilers import launchers
from controller.model.annotations import Amount
from controller.model.names import HOSTNAME, Key
from controller.model.requesters import Requester
from controller.planning.actions import Create
from tests.unit.builders import NOW, config, launcher, node, policy
from tests.unit.pool import ALL_LISTED, Pool
from tests.unit.sleeping_fleet import SleepingFleet


def dirtied_by(engine, old, new):
    before = engine.leader_loop.keys_dirtied
    engine.apply(Changed(old, new), NOW)
    return engine.leader_loop.keys_dirtied - before


class Counted:
    def __init__(self, nodes):
        self.engine = Pool().start().engine
        self.cluster = self.engine.cluster
        self.cost(None, config())
        for number in range(20):
            self.cost(None, policy(f"p{number}", {"c": 1}, {"zone": f"z{number % 5}"}))
        self.nodes = [node(f"n{n}", labels={"zone": f"z{n % 5}"}) for n in range(nodes)]
        for each in self.nodes:
            self.cost(None, each)
            self.cost(None, launcher("hash", node=each.name))

    def cost(self, old, new):
        """Keys dirtied and selectors evaluated."""
        before = self.cluster.types.evaluations
        return dirtied_by(self.engine, old, new), self.cluster.types.evaluations - before


@pytest.fixture(params=[50, 2000])
def counted(request):
    return Counted(request.param)


def engine_with(*records, **options):
    """Also returns the keys that the records made dirty."""
    engine = Pool(**options).start().engine
    for record in records:
        engine.apply(Changed(None, record), NOW)
    return engine, {scope for scope in engine.leader_loop.scheduler.dirty if isinstance(scope, Key)}


def test_selectors_run_once_for_each_node_type_that_they_may_match(counted):
    assert counted.cluster.types.evaluations == 20


def test_a_label_that_no_policy_mentions_costs_nothing(counted):
    relabelled = node("n0", labels={"zone": "z0", "noise": "1"})
    assert counted.cost(counted.nodes[0], relabelled) == (0, 0)


def test_a_node_of_a_known_type_costs_its_own_keys(counted):
    assert counted.cost(None, node("new", labels={"zone": "z1"})) == (1, 0)


def test_a_pod_event_costs_its_own_key_or_nothing(counted):
    (old,) = counted.cluster.occupancy.launchers(Key("ns", "n0", "c"))
    touched = structs.replace(old, version=old.version + 1)
    assert counted.cost(old, touched) == (0, 0)
    assert counted.cost(touched, None) == (1, 0)
    assert counted.cost(None, Requester("ns", "n0", "r", "uid", "unknown")) == (0, 0)


def test_a_policy_for_ten_nodes_costs_the_same_in_any_fleet(counted):
    def naming(first, count):
        hosts = [f"n{number}" for number in range(first, first + 10)]
        clause = {"key": HOSTNAME, "operator": "In", "values": hosts}
        return policy("ten", {"c": count}, expressions=[clause])

    assert counted.cost(None, naming(0, 2)) == (10, 50)
    assert counted.cost(naming(0, 2), naming(0, 3)) == (10, 10)
    assert counted.cost(naming(0, 3), naming(1, 3)) == (2, 14)
    assert len(counted.cluster.types.types) == 15


def test_a_status_write_costs_nothing(counted):
    for old in (counted.cluster.policies["ns", "p0"], config()):
        assert counted.cost(old, structs.replace(old, status={"wanted": 1})) == (0, 0)


def test_nodes_on_the_same_side_of_a_range_are_one_type():
    nodes = [node(f"n{n}", {"memory": f"{2**29 + 4 * n}Ki"}) for n in range(1000)]
    engine, _ = engine_with(policy("p", {"c": 1}, ranges={"memory": {"min": "256Gi"}}), *nodes)
    types = engine.cluster.types
    assert (len(types.types), types.evaluations, types.describe("n7")) == (1, 1, "memory>=256Gi")


@pytest.mark.parametrize("size", [100, 200, 400])
@pytest.mark.parametrize("nodes_first", [True, False])
def test_policies_for_one_hostname_each_cost_their_matches(size, nodes_first):
    nodes = [node(f"n{n}") for n in range(size)]
    policies = [policy(f"p{n}", {"c": 1}, {HOSTNAME: f"n{n}"}) for n in range(size)]
    engine, dirty = engine_with(config(), *(nodes + policies if nodes_first else policies + nodes))
    assert (len(dirty), engine.cluster.types.evaluations) == (size, size)


def test_one_more_policy_that_excludes_a_hostname_costs_about_its_matches():
    def excluding(n):
        clause = {"key": HOSTNAME, "operator": "NotIn", "values": [f"n{n}"]}
        return policy(f"p{n}", {"c": 1}, expressions=[clause])

    engine, _ = engine_with(
        config(), *(node(f"n{n}") for n in range(100)), *map(excluding, range(98))
    )
    before = engine.cluster.types.evaluations
    assert dirtied_by(engine, None, excluding(98)) == 99
    assert engine.cluster.types.evaluations - before == 98 + 100


def test_configs_that_do_not_exist_make_no_keys():
    many = policy("p", {"c": 1} | {f"gone-{n}": 1 for n in range(5000)})
    engine, dirty = engine_with(config(), *(node(f"n{n}") for n in range(300)), many)
    assert len(dirty) == len(engine.cluster.keys()) == 300


def test_the_newest_policy_of_the_largest_namespace_is_refused_before_it_makes_keys():
    def aged(name, counts, year, namespace="ns"):
        record = policy(name, counts, namespace=namespace)
        return structs.replace(record, meta=structs.replace(record.meta, creation_timestamp=year))

    configs = [config(name) for name in "abc"] + [config("a", namespace="small")]
    older, newer = aged("older", {"a": 1, "b": 1}, "2001"), aged("newer", {"c": 1}, "2002")
    newest = aged("newest", {"a": 1}, "2003", "small")
    nodes = [node(f"n{n}") for n in range(10)]
    engine, dirty = engine_with(*configs, *nodes, older, newest, newer, max_keys=35)
    assert engine.cluster.types.refused == {("ns", "newer")}
    assert "--max-keys" in engine.cluster.policy_errors(("ns", "newer"))[0]
    assert len(dirty) == len(engine.cluster.keys()) == 30
    assert dirtied_by(engine, older, None) == 30
    assert len(engine.cluster.keys()) == 20


def test_a_write_uses_the_plan_that_found_it_unless_anything_changed(monkeypatch):
    pool = Pool(config(), node()).start()
    real_plan, plans = launchers.plan, []
    monkeypatch.setattr(launchers, "plan", lambda *given: plans.append(1) or real_plan(*given))
    pool.set_policy(1)
    (write,) = (each for each in pool.engine.step(NOW).writes if each.request == Create(1))
    assert len(plans) == 1
    pool.send(write)
    pool.settle()

    pool.set_policy(2)
    pool.settle(writing=False)
    assert pool.decision("n1").plan.actions == (Create(1),)
    pool.add_launcher("n1")
    pool.settle()
    assert pool.done[Create] == 1


def test_a_step_does_a_bounded_slice_of_a_large_fleet():
    def longest_step(nodes):
        sized = config(container={"resources": {"limits": {"memory": "4Gi"}}})
        total = policy("p", {"c": 2}, annotations={"total": str(nodes)})
        budget = Amount(50, percent=True)
        pool = Pool(sized, total, idle_memory_budget=budget, steer_devices=True).start()
        for number in range(nodes):
            pool.set_node(f"n{number}", gpus=2)
        pool.settle()
        history, calls = pool.history(), []
        pool.crash()
        pool.engine.apply(ALL_LISTED, NOW)
        pool.engine.apply(Lead({"": history}), NOW)
        while not pool.engine.leader_loop.planned:
            with Profile() as profile:
                pool.engine.step(NOW, most_writes=0)
            calls.append(sum(entry.callcount for entry in profile.getstats()))
        return max(calls)

    assert longest_step(3000) < 1.5 * longest_step(1000)


def test_a_step_takes_no_longer_where_nodes_have_many_sleepers():
    def longest_step(nodes, sleepers):
        fleet, calls = SleepingFleet(nodes, 40, sleepers), []
        fleet.engine.apply(Lead({}), NOW)
        while not fleet.engine.leader_loop.planned:
            calls.append(fleet.engine_calls_for(lambda: fleet.engine.step(NOW, 0)))
        return max(calls)

    assert longest_step(20, sleepers=38) < 1.5 * longest_step(50, sleepers=6)


def test_an_unbind_and_a_loads_end_cost_the_same_in_a_fleet_ten_times_as_large():
    def calls(nodes):
        fleet = SleepingFleet(nodes, models=12)
        fleet.take_over()
        # The first load shows how large the GPUs are, which concerns every node.
        fleet.begin_load("first")
        fleet.end_load("first")
        launcher = fleet.wake("n0")
        unbind = fleet.engine_calls_for(lambda: fleet.put_to_sleep(launcher))
        fleet.begin_load("second")
        return unbind, fleet.engine_calls_for(lambda: fleet.end_load("second"))

    for small, large in zip(calls(8), calls(80), strict=True):
        assert large < 1.5 * small


def test_an_unbind_has_only_the_device_classes_planned_that_it_changes(monkeypatch):
    fleet = SleepingFleet(4, models=24)
    fleet.take_over()
    launcher, planned = fleet.wake("n0"), set()
    monkeypatch.setattr(fleet.engine.leader_loop.device_classes, "changed", planned.add)
    fleet.put_to_sleep(launcher)
    assert planned == {"ns.m0", "uncrowded"}
