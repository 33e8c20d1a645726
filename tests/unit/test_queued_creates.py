"""A create that waits its turn is sent from its first plan, unless anything has changed."""

import pytest

from controller.engine import leader_loop
from controller.engine.reconcilers import launchers
from controller.engine.writes import TryPod
from controller.planning.actions import Create
from controller.state.cluster import Cluster
from tests.unit.pool import Pool


@pytest.fixture
def pool():
    """Each of three nodes has a create in the queue."""
    pool = Pool()
    for name in ("n0", "n1", "n2"):
        pool.set_node(name)
    pool.set_config()
    pool.set_policy(1)
    pool.start(writing=False)
    (dry_run,) = (x for x in pool.engine.step(pool.now).writes if isinstance(x.request, TryPod))
    pool.send(dry_run)
    pool.settle(writing=False)
    return pool


def next_creates(pool):
    writes = pool.engine.step(pool.now).writes
    return sorted(each.key.node for each in writes if isinstance(each.request, Create))


def slip(*_):
    raise TypeError("a slip")


def test_it_is_not_planned_again(pool, monkeypatch):
    monkeypatch.setattr(launchers, "plan", slip)
    assert next_creates(pool) == ["n0", "n1", "n2"]


def test_it_is_not_sent_while_its_key_waits_to_be_planned(pool, monkeypatch):
    monkeypatch.setattr(leader_loop, "_LAUNCHERS_PER_STEP", 0)
    pool.set_node("n0", drained=True)
    assert next_creates(pool) == ["n1", "n2"]


def test_it_is_not_sent_while_a_sweep_has_yet_to_reach_its_key(pool, monkeypatch):
    monkeypatch.setattr(launchers, "_KEYS_SWEPT_PER_STEP", 1)
    pool.set_policy(0)
    assert next_creates(pool) == []


def test_it_is_not_sent_once_a_later_plan_has_failed(pool, monkeypatch):
    monkeypatch.setattr(launchers, "plan", slip)
    pool.set_node("n0", drained=True)
    assert next_creates(pool) == ["n1", "n2"]


def test_it_is_not_sent_once_its_keys_launchers_may_be_miscounted(pool, monkeypatch):
    monkeypatch.setattr(Cluster, "apply_pod", slip)
    pool.add_launcher("n0")
    assert next_creates(pool) == ["n1", "n2"]
