"""Requests sent and keys dirtied, counted at two fleet sizes on the real API server."""

from collections import Counter

import pytest

from controller.engine.reconcilers import launchers
from controller.sandbox.objects import HOSTNAME, config, policy
from tests.support.waiting import eventually


@pytest.mark.parametrize("size", [20, 200])
async def test_requests_and_dirty_keys_follow_the_change_and_not_the_fleet(world, size):
    nodes = [f"n{number}" for number in range(size)]
    await world.add_nodes(*nodes)
    await world.apply(config("vllm", schedulerName="none"))
    await world.set_count(1)
    await world.start(expectation_timeout=1000)
    await world.settle()

    async def cost_of(change):
        dirtied, sent = world.metric("fma_populator_keys_dirtied_total"), len(world.calls())
        await change
        await world.settle()
        requests = Counter(call.verb for call in world.calls()[sent:] if call.verb != "watch")
        return world.metric("fma_populator_keys_dirtied_total") - dirtied, requests

    assert Counter(call.verb for call in world.calls()) == {"list": 1, "create": size + 1}
    victim = min(await world.names())
    beat = {
        "conditions": [
            {"type": "Ready", "status": "True", "lastHeartbeatTime": "2030-01-01T00:00:00Z"}
        ]
    }
    assert await cost_of(world.admin.patch("Node", "n0", {"status": beat}, "status")) == (0, {})
    touch = {"metadata": {"annotations": {"a": "b"}}}
    assert await cost_of(world.admin.patch("Pod", victim, touch)) == (0, {})

    ten = policy(
        "ten", {"vllm": 2}, expressions=[{"key": HOSTNAME, "operator": "In", "values": nodes[:10]}]
    )
    assert await cost_of(world.apply(ten)) == (20, {"create": 10})
    # Terminating, gone, and its replacement.
    assert await cost_of(world.admin.delete("Pod", victim)) == (3, {"create": 1})
    await eventually(lambda: world.metric("fma_launcher_pod_count"), size + 10)


async def test_a_new_leader_plans_its_gaps_before_the_keys_that_are_whole(world, monkeypatch):
    nodes = [f"n{number}" for number in range(100)]
    await world.add_nodes(*nodes)
    await world.apply(config("vllm", schedulerName="none"))
    await world.set_count(1)
    await world.start()
    await world.settle()
    await world.stop()
    gaps = {"n7", "n50", "n93"}
    for node in gaps:
        await world.admin.delete("Pod", min(await world.names(node)))

    real_plan, planned = launchers.plan, []

    def noting(snapshot, now, options):
        if snapshot.revision.usable:
            planned.append(snapshot.key.node)
        return real_plan(snapshot, now, options)

    monkeypatch.setattr(launchers, "plan", noting)
    await world.restart()
    assert set(planned[:3]) == gaps
    assert set(planned) == set(nodes)
    assert await world.counts() == dict.fromkeys(nodes, 1)


@pytest.mark.parametrize("watch_lags", [False, True])
async def test_a_large_fill_plans_a_create_when_its_watch_event_comes(
    world, monkeypatch, watch_lags
):
    nodes = [f"n{number}" for number in range(20)]
    monkeypatch.setattr(launchers, "_LONG_LINE", 0)
    monkeypatch.setattr(launchers, "_WATCH_EVENT_SECONDS", 50)
    await world.add_nodes(*nodes)
    await world.apply(config("vllm", schedulerName="none"))
    proxy = await world.proxy()
    patient = {"expectation_timeout": 1000, "stuck_scheduling_threshold": 1000}
    await world.start(proxy.kubeconfig, max_in_flight=1, **patient)
    await world.settle()
    proxy.hold("pods")
    await world.set_count(2)
    # Only the key that had no line behind it goes on at once.
    await eventually(lambda: len(world.stored("create")), len(nodes) + 1)
    await world.settle(lagging=["pods"])
    assert sum((await world.counts()).values()) == len(nodes) + 1

    if watch_lags:
        await world.clock.advance(50)
        await eventually(lambda: len(world.stored("create")), 40)
    proxy.release("pods")
    await world.settle()
    assert await world.counts() == dict.fromkeys(nodes, 2)
    assert len(world.stored("create")) == 40
