"""A short chaos run, and proof that its checker can fail."""

import pytest

from tests.chaos import judge
from tests.chaos.deletions import judge_deletions
from tests.chaos.history import History
from tests.chaos.run import GRACES, run_chaos
from tests.support.evictions import evict
from tests.support.proxy import strip_preconditions
from tests.support.waiting import background, eventually


async def test_a_short_chaos_run_has_no_violation():
    """This seed deals a restore of etcd and a truce first. The bound allows for a busy machine."""
    report = await run_chaos(seed=5, seconds=30, process_pause=(1, 3), bound=30)
    assert report.violations == [], "\n".join(report.violations)
    assert report.observed["launchers created"] > 0
    assert report.observed["launchers bound"] > 0
    assert report.observed["models preloaded"] > 0
    assert report.faults.total() > 0


@pytest.mark.parametrize("stripped", [False, True])
async def test_the_checker_fails_only_when_deletes_lose_their_preconditions(world, stripped):
    proxy = await world.proxy()
    (name,) = await world.warm_pool(1, kubeconfig=proxy.kubeconfig)
    requester = await world.request("r", node="elsewhere")

    async def bind_first(request, forward):
        await world.bind(name, requester)
        return await (strip_preconditions(request, forward) if stripped else forward())

    history = History(world.admin)
    async with background(history.run()):
        await eventually(lambda: history.started)
        proxy.inject(bind_first, "delete", "pods")
        await world.set_count(0)
        await eventually(lambda: world.calls("delete"))
        await world.settle()
    found = judge.bound_deletions(history.changes, world.calls())
    assert found == [f"bound launcher {name} was deleted"] * stripped


async def test_a_users_eviction_is_not_taken_for_a_delete_of_ours(world):
    """The API server adds a condition first, so the Pod goes at a version that nobody saw."""
    (name,) = await world.warm_pool(1)
    await world.stop()
    history = History(world.admin)
    async with background(history.run()):
        await eventually(lambda: history.started)
        version = history.now["Pod"][name].version
        await evict(world.admin, name, preconditions={"resourceVersion": version})
        await eventually(lambda: name not in history.now["Pod"])
    assert judge_deletions(history.changes, {(name, version)}, GRACES) == ({}, [])
    assert any(judge_deletions(history.changes, set(), GRACES))
