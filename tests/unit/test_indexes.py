"""After any changes, the engine agrees with a naive recomputation and with a fresh engine."""

from collections import deque

import pytest
from msgspec import structs

from controller.allocation.reasons import ReasonCode
from controller.allocation.targets import Target
from controller.engine.changes import Changed, Lead
from controller.engine.driver import run_until_idle
from controller.engine.engine import Engine
from controller.model.pods import Launcher
from controller.model.requesters import Requester
from controller.planning.actions import Create, Delete
from controller.planning.plan import plan
from controller.planning.plans import KeyCounts
from controller.state.options import Options
from controller.state.revisions import revise
from tests.unit.pool import ALL_LISTED
from tests.unit.random_cluster import KEYS, NO_GANGS, OPTIONS, RandomCluster

SEEDS = 12
KNOWN_HASHES = {}


def naive_desired(world, key):
    node, found = world.of_kind("Node").get(("", key.node)), []
    for (namespace, name), policy in sorted(world.of_kind("Policy").items()):
        if node and policy.rule and namespace == key.namespace:
            found.append((policy.rule.desired_on(name, node) or {}).get(key.config))
    return tuple(filter(None, found))


def naive_demand(world, key):
    here = [p for p in world.of_kind("Pod").values() if (p.namespace, p.node) == key[:2]]
    requesters = waiting = 0
    for pod in (each for each in here if isinstance(each, Requester)):
        bound = [
            p.config
            for p in here
            if isinstance(p, Launcher) and p.requester.split(" ")[0] == pod.uid
        ]
        model = world.of_kind("ServerConfig").get((key.namespace, pod.server_config))
        if (max(bound) if bound else model and model.config) == key.config:
            requesters, waiting = requesters + 1, waiting + (not bound)
    return requesters, waiting


def hash_of(config):
    inputs = repr((config.meta.ref, config.pod_template))
    if inputs not in KNOWN_HASHES:
        KNOWN_HASHES[inputs] = revise(config, None, OPTIONS).hash
    return KNOWN_HASHES[inputs]


def assert_equals_naive(world, key):
    snapshot, desired = (
        world.engine.leader_loop.launchers.decision(key, world.now).snapshot,
        naive_desired(world, key),
    )
    launchers = [p for p in world.of_kind("Pod").values() if isinstance(p, Launcher)]
    config = world.of_kind("Config").get(key.config_ref)
    assert snapshot.node == world.of_kind("Node").get(("", key.node))
    assert set(snapshot.groups) == {
        each for each in world.of_kind("PodGroup").values() if each.key == key
    }
    assert world.cluster.desired(key) == desired
    assert snapshot.demand == naive_demand(world, key)
    assert set(snapshot.launchers) == {each for each in launchers if each.key == key}
    assert (snapshot.revision and snapshot.revision.hash) == (config and hash_of(config))
    assert snapshot.invalid_policies == tuple(
        name
        for (namespace, name), policy in sorted(world.of_kind("Policy").items())
        if namespace == key.namespace
        and policy.errors
        and (policy.configs is None or key.config in policy.configs)
    )
    has = snapshot.launchers or snapshot.demand.requesters or snapshot.groups
    assert (key in world.cluster.keys()) == bool((config and desired) or has)  # noqa: SIM118


def comparable(counts, reasons=()):
    """Leaves out the words that tell a node why it must wait its turn."""
    is_held = any(reason.code is ReasonCode.ROLLOUT_HELD for reason in reasons)
    return structs.asdict(counts) | ({"cause": ""} if is_held else {})


def differences(first, second):
    return {name: (first[name], second[name]) for name in first if first[name] != second[name]}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_indexes_equal_a_naive_recomputation_and_every_changed_key_is_planned_again(seed):
    world = RandomCluster(seed)
    for _ in range(300):
        world.step()
        leader_loop = world.engine.leader_loop
        for key in KEYS:
            fresh = leader_loop.launchers.decision(key, world.now).plan
            last = leader_loop.context.counts._by_key.get(key, KeyCounts())
            found = differences(*(comparable(x, fresh.reasons) for x in (fresh.counts, last)))
            assert not found, (key, found)
            is_queued = key in leader_loop.scheduler.ready or key in leader_loop.scheduler.retries
            assert is_queued == bool(fresh.actions), (key, fresh.actions)
            assert leader_loop.launchers._refills.get(key, fresh.actions) == fresh.actions, key
        for key in world.random.sample(KEYS, 2):
            assert_equals_naive(world, key)


def reader_of(world, has_gangs=True):
    """An engine as a command has it: the lists in any order, and the history."""
    engine = Engine(world.cluster.options)
    if not has_gangs:
        engine.apply(NO_GANGS, world.now)
    for record in world.random.sample(list(world.records.values()), len(world.records)):
        engine.apply(Changed(None, record), world.now)
    engine.apply(ALL_LISTED, world.now)
    engine.apply(Lead({"": world.history()}, preview=True), world.now)
    run_until_idle(engine, world.now)
    return engine


def answer(engine, key, now):
    """Leaves out what is free to differ: whose turn it is, and when a refusal is retried."""
    snapshot, timing = (
        engine.leader_loop.launchers.decision(key, now).snapshot,
        {"rollout_denial": ""},
    )
    if refusal := snapshot.refusal:
        timing["refusal"] = structs.replace(refusal, retry_at=0)
    if staging := snapshot.staging:
        refusal = staging.refusal and structs.replace(staging.refusal, retry_at=0)
        timing["staging"] = structs.replace(staging, denial="", refusal=refusal)
    # A command reads no node's Pods, so it cannot tell who gives way.
    target = Target(snapshot.target.grant, snapshot.target.budget)
    outcome = plan(structs.replace(snapshot, target=target, **timing), now, OPTIONS)
    actions = {
        (a.launcher.name, getattr(a, "why", type(a))) if hasattr(a, "launcher") else a
        for a in outcome.actions
    }
    return comparable(outcome.counts) | {
        "actions": actions,
        "reasons": set(outcome.reasons),
        "cause": "",
    }


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_command_that_reads_the_history_decides_as_the_controller_does(seed):
    world, reasons = RandomCluster(seed), set()
    for _ in range(40):
        for _ in range(10):
            world.step()
        reader = reader_of(world, world.has_gangs)
        for key in KEYS:
            ours, theirs = (answer(each, key, world.now) for each in (world.engine, reader))
            reasons.update(reason.code for reason in ours["reasons"])
            assert not differences(ours, theirs), (key, differences(ours, theirs))
    assert len(reasons) > 8


@pytest.mark.parametrize("seed", range(SEEDS * 2))
def test_after_any_changes_a_fresh_engine_with_the_history_has_nothing_more_to_do(seed):
    world = RandomCluster(seed)
    refusing = world.admit
    for _ in range(15):
        world.admit = refusing
        for _ in range(20):
            world.step()
        world.admit = lambda _: None
        world.after(21)
        before = world.done[Create], world.done[Delete]
        world.restart()
        assert (world.done[Create], world.done[Delete]) == before, world.deleted[before[1] :]
    assert min(before) > 5


def leftovers(value, path, seen):
    """Returns the paths of all containers that are not empty, in the engine's own objects."""
    if isinstance(value, dict | set | list | deque):
        return {path} if value else set()
    if id(value) in seen or not type(value).__module__.startswith("controller."):
        return set()
    seen.add(id(value))
    parts = {} if isinstance(value, Options) else getattr(value, "__dict__", {})
    return {x for name, part in parts.items() for x in leftovers(part, f"{path}.{name}", seen)}


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_removing_every_object_leaves_every_index_as_it_began(seed):
    world = RandomCluster(seed)
    constant = leftovers(world.engine, "engine", set())
    for _ in range(500):
        world.step()
    while world.records:
        world.remove(world.pick(*world.records.values()))
        world.settle(writing=False)
    world.after(600)
    world.engine.leader_loop.starts.forget_deleted_configs()
    # These hold one entry for each kind of object.
    bounded = ("_keeps_counts", "_outdated_schemas", "results")
    found = leftovers(world.engine, "engine", set()) - constant
    assert [path for path in found if not path.endswith(bounded)] == []
