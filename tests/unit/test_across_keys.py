"""Where the decisions across keys meet mistakes, they must not cost a warm launcher."""

import pytest
from msgspec import structs

from controller.allocation.holds import SLEEPERS_ROLLBACK_WINDOW
from controller.engine.changes import AssumedDryRun
from controller.model.annotations import Amount
from controller.model.names import OURS, Key
from controller.model.pods import Models
from controller.planning.actions import Create, Delete
from controller.state.refusals import quota_lack
from controller.state.revisions import DryRunResult
from tests.unit import builders
from tests.unit.builders import NOW, policy
from tests.unit.pool import Pool

GPU = "nvidia.com/gpu"
NODES = [f"n{number}" for number in range(6)]


def config(memory="4Gi", image="one", name="c", **options):
    annotations = {OURS + option.replace("_", "-"): value for option, value in options.items()}
    sized = {"resources": {"limits": {"memory": memory}}}
    return builders.config(name, image, sized, annotations=annotations)


def node(name, gpus=8):
    return builders.node(name, {"memory": "32Gi", GPU: gpus})


class Scene(Pool):
    """It plans, and sends nothing."""

    def __init__(self, *records, **options):
        super().__init__(*records, **options)
        self.start(writing=False)
        self.apply()

    def apply(self, *records, verdict=DryRunResult.ACCEPTED):
        self.put(*records)
        for ref, revision in list(self.cluster.revisions.items()):
            dry_run = structs.replace(revision.dry_run, verdict=verdict)
            self.engine.apply(AssumedDryRun(ref, dry_run), self.now)

    def writes(self):
        """By node: the number of creates, and the reason of each delete."""
        self.settle(writing=False)
        found = {}
        for key in sorted(self.cluster.keys()):
            for action in self.decision(key.node, key.config).plan.actions:
                if isinstance(action, Create | Delete):
                    what = action.count if isinstance(action, Create) else action.why.name
                    found.setdefault(key.node, []).append(what)
        return found


@pytest.mark.parametrize("total", [{}, {"total": "2"}])
def test_a_template_too_large_for_the_memory_budget_keeps_the_old_launchers(total):
    pool = policy("p", {"c": 2}, annotations=total)
    scene = Scene(node("n1"), config(), pool, idle_memory_budget=Amount(50, percent=True))
    scene.add_launcher("n1")
    scene.add_launcher("n1")
    scene.apply(config("40Gi"))
    assert scene.writes() == {}
    scene.apply(config("10Gi"))
    assert scene.writes() == {"n1": [1]}
    scene.add_launcher("n1")
    assert scene.writes()["n1"] in (["OVER_BUDGET"], ["STALE"])


@pytest.mark.parametrize("total", [{}, {"total": "4"}])
@pytest.mark.parametrize(("existing", "writes"), [(0, {"n1": [2]}), (3, {}), (4, {})])
def test_a_config_neither_takes_nor_yields_the_share_of_one_that_awaits_its_dry_run(
    total, existing, writes
):
    pools = (policy(name, {name: 4}, annotations=total) for name in ("c", "late"))
    scene = Scene(node("n1"), config(), *pools, idle_memory_budget=Amount(55, percent=True))
    for _ in range(existing):
        scene.add_launcher("n1", models=Models.NONE)
    scene.put(config(name="late"))
    assert scene.writes() == writes
    scene.apply()
    scene.settle()
    assert (scene.counts("c"), scene.counts("late")) == ({"n1": 2}, {"n1": 2})


@pytest.mark.parametrize(("pace", "starting"), [({"max_surge": "1"}, 1), ({"paused": "true"}, 0)])
def test_a_refused_dry_run_lifts_no_pacing(pace, starting):
    scene = Scene(*map(node, NODES), config(**pace), policy("p", {"c": 1}))
    for name in NODES:
        scene.add_launcher(name)
    scene.apply(config(image="two", **pace), verdict=DryRunResult.DENIED)
    assert scene.writes() == {}
    scene.apply()
    assert list(scene.writes().values()) == [[1]] * starting


def test_a_dip_of_gpus_under_a_total_keeps_the_launcher_with_sleepers():
    pool = policy("p", {"c": 1}, annotations={"total": "1", "count-per": GPU})
    scene = Scene(node("n1", 1), node("n2", 1), config(), pool)
    scene.add_launcher("n1")
    assert scene.writes() == {}
    scene.apply(node("n1", 0))
    assert scene.writes() == {"n2": [1]}
    scene.add_launcher("n2", ready_since=None, models=Models.UNKNOWN)
    scene.apply(node("n1", 1))
    scene.now += 100
    assert scene.writes() == {"n2": ["SURPLUS"]}


def test_a_bound_replacement_that_never_gets_ready_releases_no_old_launcher():
    scene = Scene(node("n1"), config(), policy("p", {"c": 1}))
    scene.add_launcher("n1")
    scene.apply(config(image="bad"))
    scene.add_launcher("n1", ready_since=None, requester="uid name")
    assert scene.writes() == {}


def test_only_as_many_nodes_make_room_as_the_quota_holds_replacements():
    scene = Scene(*map(node, NODES), config("2Gi"), policy("p", {"c": 1}))
    for name in NODES:
        scene.add_launcher(name)
    scene.apply(config("20Gi"))
    cluster = scene.cluster
    full = "exceeded quota: q, requested: limits.memory=20Gi, limited: limits.memory=45Gi"
    for name in NODES:
        cluster.history.refused(
            Key("ns", name, "c"), cluster.revisions["ns", "c"].hash, full, NOW, quota_lack(full)
        )
    assert list(scene.writes().values()) == [["NO_ROOM"]] * 2


def test_a_staged_launcher_that_was_to_free_quota_stays_once_it_is_promoted():
    staged = config(image="two", name="next", next_for="c")
    scene = Scene(node("n1"), config(), staged, policy("p", {"c": 1}))
    scene.add_launcher("n1")
    scene.add_launcher("n1", template_of="next")
    assert scene.writes() == {}
    full = "exceeded quota: q, requested: pods=1, limited: pods=2"
    scene.engine.leader_loop.context.allocator.quota.make_room(
        Key("ns", "n2", "c"), quota_lack(full), NOW
    )
    assert scene.writes() == {"n1": ["GAVE_WAY"]}
    scene.apply(config(image="two"))
    scene.now += SLEEPERS_ROLLBACK_WINDOW
    assert scene.writes() == {"n1": ["STALE"]}


def test_launchers_whose_promotion_was_skipped_by_a_relist_are_old_and_not_abandoned():
    staged = config(image="two", name="next", next_for="c")
    scene = Scene(node("n1"), config(), staged, policy("p", {"c": 1}))
    scene.add_launcher("n1", template_of="next")
    scene.remove(staged)
    scene.apply(config(image="three"))
    scene.now += 60
    assert scene.writes() == {"n1": [1]}
