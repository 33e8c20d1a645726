"""The long grace of a suspect policy ends when the policy is mended."""

import pytest

from controller.engine.changes import Changed
from controller.engine.engine import Engine
from controller.model.configs import Config
from controller.model.names import Key
from controller.model.nodes import Node
from controller.state.graces import GraceKind
from controller.state.options import Options
from tests.unit.builders import ACCELERATORS, NOW, config, launcher, node, policy
from tests.unit.pool import Pool


def apply(engine, old, new, now):
    """Returns the keys affected."""
    method = engine.cluster.apply_config if isinstance(new, Config) else engine.cluster.apply_node
    if isinstance(new, Config | Node):
        return method(old, new, now)
    return engine.apply(Changed(old, new), now)


def standby_with(*records):
    """It plans nothing, so expired graces stay in it."""
    engine = Engine(Options(ACCELERATORS, suspect_grace=60))
    for record in records:
        apply(engine, None, record, NOW)
    return engine


def graces_of(engine, key):
    return [(each.cause, each.policy) for each in engine.cluster.history.graces.of(key, 0)]


@pytest.mark.parametrize(("expired", "running"), ["pq", "qp"])
def test_one_node_mends_two_policies_that_hold_the_same_key(expired, running):
    before = {name: policy(name, {"c": 1}, {"zone": "a"}) for name in "pq"}
    engine = standby_with(config(), node(labels={"zone": "a"}), launcher("h"), *before.values())
    for name, at in ((expired, NOW), (running, NOW + 30)):
        apply(engine, before[name], policy(name, {"c": 1}, {"zone": "b"}), at)
    key = Key("ns", "n1", "c")
    assert graces_of(engine, key) == [(GraceKind.SUSPECT, expired), (GraceKind.SUSPECT, running)]

    assert key in apply(engine, None, node("n2", labels={"zone": "b"}), NOW + 70)
    assert graces_of(engine, key) == [(GraceKind.POLICY, running)]


def test_a_policy_is_mended_though_most_of_its_graces_are_short_ones():
    before = policy("p", {"c": 1, "d": 1})
    engine = standby_with(config("c"), config("d"), before, node(labels={"zone": "a"}))
    apply(engine, None, launcher("h", config="d"), NOW)
    for number in range(2, 200):
        apply(engine, None, node(f"n{number}"), NOW)
        apply(engine, None, launcher("h", node=f"n{number}"), NOW)
    apply(engine, before, policy("p", {"c": 1, "e": 1}, {"zone": "a"}), NOW)
    key = Key("ns", "n1", "d")
    assert graces_of(engine, key) == [(GraceKind.SUSPECT, "p")]
    assert graces_of(engine, Key("ns", "n2", "c")) == [(GraceKind.POLICY, "p")]

    assert key in apply(engine, None, config("e"), NOW + 1)
    assert graces_of(engine, key) == [(GraceKind.POLICY, "p")]


@pytest.mark.parametrize("typo_comes_first", [True, False])
def test_a_mistyped_count_per_does_not_end_the_grace_of_another_policy(typo_comes_first):
    good, typo = policy("p", {"c": 2}), policy("q", {"c": 2}, annotations={"count-per": "a.b/gpus"})
    pool = Pool(config(), good, node(), *[typo] * typo_comes_first).start()
    pool.remove(good)
    pool.put(typo)
    pool.after(1)
    assert len(pool.launchers) == 2
    pool.put(policy("q", {"c": 0}))
    pool.after(1)
    assert not pool.launchers


def test_a_mistyped_count_per_does_not_end_a_new_leaders_grace():
    good = policy("p", {"c": 2})
    pool = Pool(config(), good, node()).start()
    pool.crash()
    pool.remove(good)
    pool.crash()
    pool.start()
    pool.put(policy("q", {"c": 2}, annotations={"count-per": "a.b/gpus"}))
    pool.after(1)
    assert len(pool.launchers) == 2
