"""A total, spread over nodes by the Engine."""

from collections import Counter
from random import Random

import pytest

from controller.model.annotations import MEMORY
from controller.planning.actions import Create, Delete
from tests.unit.pool import Pool
from tests.unit.test_sleepers import visit

ZONE = "zone"


def pool_of(zones, most, total, *, config=None, **options):
    """`zones` has the zone of each node."""
    pool = Pool(**options)
    for node, zone in zones.items():
        pool.set_node(node, {ZONE: zone})
    pool.set_config(**config or {})
    pool.set_model("a")
    pool.set_policy(most, total=total, spread_by=ZONE)
    pool.start()
    return pool


def random_pool(random):
    zones = {f"n{number}": random.choice("xyz") for number in range(random.randint(2, 12))}
    most = random.randint(1, 3)
    total = random.randint(1, most * len(zones) + 2)
    return pool_of(zones, most, total), zones, most, total


@pytest.mark.parametrize("seed", range(25))
def test_a_spread_is_even_over_zones_and_then_over_their_nodes(seed):
    pool, zones, most, total = random_pool(Random(seed))
    counts = pool.counts()
    assert counts.total() == pool.done[Create] == min(total, most * len(zones))
    by_zone = Counter(zones[node] for node in counts.elements())
    for node, zone in zones.items():
        assert counts[node] <= most
        assert all(counts[other] - counts[node] <= 1 for other in zones if zones[other] == zone)
        assert counts[node] == most or max(by_zone.values()) - by_zone[zone] <= 1


@pytest.mark.parametrize("seed", range(25))
def test_the_total_holds_and_no_warm_launcher_is_moved(seed):
    pool, zones, most, total = random_pool(random := Random(seed))
    closed = {}
    for step in range(20):
        before, node = pool.launchers.copy(), random.choice(sorted(zones))
        event = random.choice(("join", "cordon", "drain", "open", "restart", "amnesia", "use"))
        if event == "join":
            zones[node := f"new{step}"] = random.choice("wxyz")
        if event in ("cordon", "drain"):
            closed[node] = event
        reopened = event == "open" and closed.pop(node, None) == "cordon"
        if event in ("restart", "amnesia"):
            pool.restart(with_history=event == "restart")
        elif event == "use" and pool.on(node):
            visit(pool, pool.on(node)[0], "a")
        else:
            how = closed.get(node)
            state = {"drained": how == "drain", "unschedulable": how == "cordon"}
            pool.set_node(node, {ZONE: zones[node]}, **state)
        pool.after(1)

        counts = pool.counts()
        is_open = zones.keys() - closed.keys()
        assert sum(counts[each] for each in is_open) == min(total, most * len(is_open))
        gone = {each.node for name, each in before.items() if name not in pool.launchers}
        if reopened:
            assert pool.launchers.keys() <= before.keys()
        else:
            assert gone <= ({node} if event == "drain" else set())


def test_a_lower_total_keeps_the_launcher_with_a_sleeper_and_demand_still_raises_a_key():
    pool = pool_of(dict.fromkeys(("n1", "n2", "n3"), "x"), 1, 3)
    visit(pool, launcher := pool.on("n2")[0], "a")
    pool.set_policy(1, total=1)
    pool.after(60)
    assert list(pool.launchers) == [launcher]
    pool.request("r", "n3", "a")
    pool.settle()
    assert pool.counts() == {"n2": 1, "n3": 1}


def test_a_total_is_spread_over_what_memory_budgets_leave():
    container = {"resources": {"requests": {"memory": "10Gi"}}}
    pool = pool_of(
        {}, 4, 6, config={"container": container}, idle_memory_budget=MEMORY.parse("50%")
    )
    for node, memory in {"small": "30Gi", "tiny": "10Gi", "n1": "99Gi", "n2": "99Gi"}.items():
        pool.set_node(node, resources={"memory": memory})
    pool.settle()
    assert pool.counts() == {"small": 1, "n1": 3, "n2": 2}
    pool.set_node("small", resources={"memory": "10Gi"})
    pool.after(600)
    assert pool.counts() == {"n1": 3, "n2": 3}
    assert pool.done[Delete] == 1


@pytest.mark.parametrize("per_node", [0.5, 2])
def test_a_node_that_joins_costs_the_same_in_any_fleet(per_node):
    def cost(nodes):
        pool = pool_of({f"n{number}": "x" for number in range(nodes)}, 1, int(nodes * per_node))
        calls = pool.calls_for(lambda: pool.set_node("new", {ZONE: "x"}))
        assert len(pool.on("new")) == (per_node > 1)
        return calls

    assert cost(200) <= cost(6) * 1.05
