"""Following the binder's FMA version, and its port pool, on the in-memory cluster."""

import json
from collections import Counter

import pytest
from click.testing import CliRunner
from msgspec import structs

from controller.cli.main import main
from controller.engine.engine import Engine
from controller.launcher.hashing import config_hash
from controller.launcher.versions import V0_6, V0_8
from controller.model import names
from controller.model.configs import decode_config
from controller.model.names import Ref
from controller.planning.actions import Create, Patch, PutGroup
from controller.reporting.findings import fit_findings, hash_mismatch
from controller.sandbox import objects
from controller.state.fma_versions import SWITCH_SECONDS
from controller.state.options import Options
from tests.unit import builders
from tests.unit.modelled_pool import ModelledPool
from tests.unit.pool import Pool

CONFIG = Ref("ns", "c")
DIRECTIONS = pytest.mark.parametrize(("old", "new"), [(V0_6, V0_8), (V0_8, V0_6)])
POOL = (9000, 9001)
BAD_POOLS = ([], [9000], [9000, 9000], [9000, 8001], [9000, 0], [9000, 65536], [9000, "9001"])


def hashes_for(pool, version, node, config="c", namespace="ns"):
    digest = pool.cluster.revisions[namespace, config].template.hashes[version.name]
    return {"template_hash": digest, "config_hash": config_hash(digest, node)}


def has_hashes(pool, launcher, version, config="c"):
    wanted = hashes_for(pool, version, launcher.node, config)
    return structs.replace(launcher, **wanted) == launcher


def binder_creates(pool, version, namespace="ns", **fields):
    """On a node that no policy selects, so that none of ours becomes surplus."""
    pool.after(1)
    bound = {"requester": "r r", "ready_since": None, "created": pool.now, "namespace": namespace}
    pod = builders.launcher("", node="other", **bound)
    pod = structs.replace(pod, **hashes_for(pool, version, "other", "c", namespace) | fields)
    return pool.put(pod)


def warm(version=V0_6, **options):
    """Two launchers on each of two nodes, in a namespace that follows this version."""
    nodes = [builders.node(name, labels={"gpu": "y"}) for name in ("n1", "n2")]
    policy = builders.policy("p", {"c": 2}, {"gpu": "y"})
    pool = Pool(*nodes, builders.node("other"), builders.config(), policy, **options).start()
    if version is not pool.cluster.fma.of("ns"):
        pool.remove(binder_creates(pool, version))
    pool.after(SWITCH_SECONDS)
    pool.done.clear()
    pool.events.clear()
    return pool


def idle(pool):
    return [each for each in pool.launchers.values() if each.idle]


def assert_follows(pool, version):
    pool.after(1000)
    assert idle(pool) and all(has_hashes(pool, each, version) for each in idle(pool))
    assert (pool.deleted, pool.done[Create], hash_mismatch(pool.cluster, CONFIG)) == ([], 0, "")


def switches(pool):
    return [each for each in pool.events if each.reason == "FmaVersionChanged"]


@DIRECTIONS
def test_a_switch_patches_each_idle_launcher_once_and_a_bound_one_when_it_is_released(old, new):
    pool = warm(old)
    bound = pool.change(pool.on("n1")[0], requester="b b", serving=True)
    pool.settle()
    binder_creates(pool, new)
    assert_follows(pool, new)
    assert has_hashes(pool, pool.launchers[bound.name], old)
    assert pool.decision("n1").plan.counts.up_to_date == 2
    assert [new.name in each.message for each in switches(pool)] == [True]
    pool.change(bound.name, requester="", serving=False)
    assert_follows(pool, new)
    pool.done.clear()
    pool.restart()
    assert_follows(pool, new)
    assert pool.done[Patch] == 0


@DIRECTIONS
def test_new_launchers_get_the_followed_hashes(old, new):
    pool = warm(old)
    binder_creates(pool, new)
    pool.settle()
    created = []
    pool.boot = lambda launcher: created.append(launcher) or launcher
    pool.set_node("n3", {"gpu": "y"})
    pool.after(100)
    assert [has_hashes(pool, each, new) for each in created] == [True, True]


@DIRECTIONS
@pytest.mark.parametrize("history", ["latest", "stale", "none"])
@pytest.mark.parametrize("patches", [0, 1, 4])
def test_a_new_leader_finishes_a_switch(old, new, history, patches):
    pool = warm(old)
    saved = pool.history() if history == "stale" else None
    binder_creates(pool, new)
    for each in idle(pool)[:patches]:
        pool.change(each.name, **hashes_for(pool, new, each.node))
    saved = pool.history() if history == "latest" else saved
    pool.now += 60
    pool.crash()
    pool.start(saved)
    assert_follows(pool, new)


@DIRECTIONS
@pytest.mark.parametrize("with_history", [True, False])
def test_a_launcher_that_served_through_a_switch_does_not_undo_it(old, new, with_history):
    pool = warm(old)
    pool.change(pool.on("n1")[0], requester="b b", serving=True, created=pool.now)
    pool.remove(binder_creates(pool, new))
    pool.after(60)
    pool.restart(with_history=with_history)
    assert_follows(pool, new)


def test_the_choice_is_stored_where_no_launcher_shows_it():
    pool = warm(V0_8)
    saved = pool.history()
    pool.crash()
    pool.remove(*idle(pool))
    pool.start(saved)
    assert [has_hashes(pool, each, V0_8) for each in idle(pool)] == [True] * 4


def test_a_standbys_later_switch_outranks_the_history():
    pool = warm(V0_8)
    saved = pool.history()
    pool.crash()
    pool.remove(binder_creates(pool, V0_8), binder_creates(pool, V0_6))
    pool.start(saved)
    assert_follows(pool, V0_6)


def test_a_standby_announces_no_switch_to_the_version_that_was_followed():
    pool = warm(V0_8)
    saved = pool.history()
    pool.crash()
    binder_creates(pool, V0_8)
    assert switches(pool.start(saved)) == []


def test_launchers_that_are_listed_before_their_config_are_kept():
    pool = warm(V0_8)
    pool.records["Config", "ns", "c"] = pool.records.pop(("Config", "ns", "c"))
    pool.restart(with_history=False)
    assert_follows(pool, V0_8)


@DIRECTIONS
@pytest.mark.parametrize("with_history", [True, False])
def test_a_staging_goes_on_through_a_switch_and_a_failover(old, new, with_history):
    pool = warm(old)
    pool.put(following := builders.config("next", "v2", annotations={names.NEXT_FOR: "c"}))
    pool.after(300)
    live = {x.name for x in idle(pool) if has_hashes(pool, x, old)}
    assert (len(live), len(idle(pool))) == (4, 8)
    pool.done.clear()
    binder_creates(pool, new)
    pool.settle()
    pool.restart(with_history=with_history)
    pool.after(1000)
    assert all(has_hashes(pool, x, new, "c" if x.name in live else "next") for x in idle(pool))
    assert (pool.deleted, pool.done[Create], pool.done[PutGroup]) == ([], 0, 0)
    pool.put(builders.config("c", "v2"))
    pool.remove(following)
    pool.after(1000)
    assert ({each.name for each, _ in pool.deleted}, pool.done[Create]) == (live, 0)


def test_a_former_template_keeps_its_rollback_window_through_a_failover():
    pool = warm(V0_8)
    first, window = set(pool.launchers), {names.ROLLBACK_WINDOW: "1h"}
    pool.put(builders.config("c", "v2", annotations=window))
    pool.after(60)
    pool.restart()
    former = pool.cluster.history.former_templates[CONFIG][0].template_hash
    assert pool.cluster.occupancy.nodes_with(CONFIG, former) == {"n1": 2, "n2": 2}
    binder_creates(pool, V0_6)
    pool.settle()
    pool.put(builders.config("c"))
    pool.after(60)
    assert {x.name for x in idle(pool) if has_hashes(pool, x, V0_6)} == first


def test_two_binders_switch_a_namespace_only_so_often():
    pool = warm()
    for version in [V0_8, V0_6] * 20:
        binder_creates(pool, version)
    pool.settle()
    assert (len(switches(pool)), pool.cluster.fma.of("ns")) == (3, V0_8)
    assert hash_mismatch(pool.cluster, CONFIG)
    pool.restart()
    binder_creates(pool, V0_6)
    assert pool.cluster.fma.of("ns") is V0_8
    pool.after(SWITCH_SECONDS)
    binder_creates(pool, V0_6)
    assert_follows(pool, V0_6)


def test_an_unknown_hash_is_an_error_and_switches_nothing():
    pool = warm(V0_8)
    binder_creates(pool, V0_6, config_hash="unknown")
    pool.restart()
    assert hash_mismatch(pool.cluster, CONFIG) and pool.cluster.fma.of("ns") is V0_8


def test_a_pod_in_one_namespace_switches_no_other():
    pool = warm()
    pool.put(builders.config(namespace="tenant"))
    binder_creates(pool, V0_6, "tenant", **hashes_for(pool, V0_8, "other"))
    assert pool.cluster.fma.of("tenant") is V0_6
    binder_creates(pool, V0_8, "tenant")
    pool.restart()
    assert pool.cluster.fma.of("tenant") is V0_8
    assert_follows(pool, V0_6)


def test_the_binder_outranks_the_setting_until_the_setting_changes():
    pool = warm(V0_8, fma_version="v0.8")
    assert_follows(pool, V0_8)
    binder_creates(pool, V0_6)
    pool.restart()
    assert_follows(pool, V0_6)

    pool = warm(V0_8)
    saved, pool.engine = pool.history(), Engine(Options(fma_version="v0.6"))
    pool.crash()
    pool.start(saved)
    assert_follows(pool, V0_6)


def modelled(launchers=1, nodes=("n1",), ports=(), **options):
    pool = ModelledPool(**options)
    for node in nodes:
        pool.set_node(node, gpus=1, resources={"memory": "512Gi"})
    set_ports(pool, ports)
    pool.set_policy(launchers)
    return pool.start()


def pooled(ports, name="c"):
    item = objects.config(name)
    item["spec"]["inferencePorts"] = list(ports)
    return item


def set_ports(pool, ports):
    pool.put(decode_config(builders.encoded(pooled(ports))))


@DIRECTIONS
def test_a_switch_costs_one_cold_start_and_no_sleeper(old, new):
    pool = modelled(fma_version=old.name)
    for name, port in (("a", 8005), ("b", 8006)):
        pool.set_model(name, port=port)
    pool.after(200)
    assert pool.serve("a").path == "warm"
    pool.world.requesters.fma_version = new
    assert [pool.serve(name).path for name in "bab"] == ["cold", "hot", "hot"]
    assert pool.deleted == []


@DIRECTIONS
def test_a_launcher_that_is_hidden_during_a_switch_is_revealed_to_the_new_binder(old, new):
    pool = modelled(fma_version=old.name)
    pool.set_node("other")
    pool.set_model("a", preload=1)
    pool.until(lambda: pool.instances("a"))
    pool.world.requesters.fma_version = new
    pool.remove(binder_creates(pool, new))
    pool.after(1)
    assert [each.config_hash for each in pool.launchers.values() if each.preloader] == [""]
    pool.restart()
    pool.after(200)
    assert (pool.serve("a").path, len(pool.jobs)) == ("hot", 1)
    assert all(has_hashes(pool, each, new) for each in idle(pool) if each.node == "n1")


@pytest.mark.parametrize("port", [0, 8005, 9000])
def test_sleepers_on_any_port_of_the_pool_are_steered_to(port):
    pool = modelled(ports=POOL)
    for name in "ab":
        pool.set_model(name, port=port)
    pool.after(200)
    assert [pool.serve(name).path for name in "abab"] == ["warm", "warm", "hot", "hot"]
    assert Counter(each.port for _, each in pool.sleepers()) == Counter(POOL)
    assert {*map(names.asleep_label, "ab")} <= {*idle(pool)[0].steering_labels}
    assert not any(each.unhashable for each in pool.cluster.history.usage.values())


def test_a_bind_that_is_listed_before_the_pool_is_recognised():
    pool = modelled(ports=POOL)
    model = pool.set_model("a")
    pool.after(200)
    visit = pool.arrive("a")
    pool.until(lambda: visit.wait)
    pool.records["Config", "ns", "c"] = pool.records.pop(("Config", "ns", "c"))
    pool.restart(with_history=False)
    assert pool.cluster.inventory.holders("ns", model.digest)


def test_a_model_with_no_port_is_preloaded_once_its_config_has_a_pool():
    pool = modelled()
    pool.set_model("a", port=0, preload=1)
    pool.after(300)
    assert pool.jobs == []
    set_ports(pool, POOL)
    pool.after(300)
    assert [(x.model.port, x.model.options.split()[-1]) for x in pool.jobs] == [(9000, "9000")]
    assert pool.serve("a").path == "hot"


@pytest.mark.parametrize(
    ("setting", "has_bound", "own", "port"),
    [
        ("auto", False, 8005, 8005),
        ("auto", True, 8005, 9000),
        ("v0.8", False, 8005, 9000),
        ("v0.8", False, 9001, 9001),
    ],
)
def test_a_preload_leaves_its_own_port_only_for_a_binder_that_uses_the_pool(
    setting, has_bound, own, port
):
    pool = modelled(ports=POOL, fma_version=setting)
    pool.set_model("b")
    pool.after(200)
    if has_bound:
        pool.serve("b")
        pool.restart()
    pool.set_model("a", port=own, preload=1)
    assert pool.until(lambda: pool.jobs)[0].model.port == port


@pytest.mark.parametrize("port", [0, 8005])
def test_under_a_pool_no_models_share_a_port_and_all_count_toward_memory(port):
    pool = ModelledPool()
    config = builders.config(container={"resources": {"limits": {"memory": "10Gi"}}})
    pool.put(structs.replace(config, ports=POOL))
    models = [pool.set_model(name, port=port, sleep_memory="8Gi") for name in "ab"]
    found = fit_findings(pool.cluster, CONFIG, models)
    assert [each.reason for each in found] == ["SleepersExceedMemory"]


def simulate(ports):
    models = [
        objects.server_config(x, "c", options=f"--model {x} --enable-sleep-mode") for x in "ab"
    ]
    for each in models:
        del each["spec"]["modelServerConfig"]["port"]
    config = objects.config("c") if ports is None else pooled(ports)
    files = json.dumps([config, objects.policy("p", {"c": 2}), *models])
    arguments = ["simulate", "-f", "-", "--nodes=2x1", "--starts=10", "-o", "json"]
    return CliRunner().invoke(main, arguments, files)


def test_simulate_runs_models_with_no_port_under_a_pool():
    figures = json.loads(simulate(POOL).stdout)
    assert (figures["unserved"], figures["hot"] > 0) == (0, True)
    assert "inferencePorts" in simulate(None).stderr


@pytest.mark.parametrize("ports", BAD_POOLS)
def test_a_file_with_a_bad_pool_is_refused(ports):
    result = simulate(ports)
    assert (result.exit_code, "spec.inferencePorts" in result.stderr) == (2, True)
