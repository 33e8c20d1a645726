"""Totals, the idle memory budget and giving way, together on nodes that are short of room."""

import random
from collections import Counter

import pytest
from msgspec import structs

from controller.allocation.fit import memory_of
from controller.allocation.reasons import DeleteReason, ReasonCode
from controller.engine.writes import Failure, FailureKind, Priority
from controller.model.annotations import Amount
from controller.model.names import OURS
from controller.model.pods import Models
from controller.model.quantity import UNIT
from controller.planning.actions import Create, Delete
from tests.unit import builders
from tests.unit.pool import Pool

GIB = 2**30 * UNIT
BUDGET = {"idle_memory_budget": Amount(55, percent=True)}
"""17.6Gi of a node of 32Gi: four launchers of 4Gi, with their sidecars."""
REFUSED = Failure(FailureKind.DENIED, "maximum memory per Container is 8Gi", by_admission=True)
AGAINST_ITSELF = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {
                "labelSelector": {"matchLabels": {"app": "l"}},
                "topologyKey": "kubernetes.io/hostname",
            }
        ]
    }
}


def config(gibibytes=4, name="c", image="one", namespace="ns", window=None, container=(), **spec):
    sized = {"resources": {"limits": {"memory": f"{gibibytes}Gi"}}} if gibibytes else {}
    return builders.config(
        name,
        image,
        sized | dict(container),
        namespace=namespace,
        annotations={OURS + "rollback-window": window} if window else {},
        metadata={"labels": {"app": "l"}},
        **spec,
    )


def policy(count, name="c", namespace="ns", total=None):
    notes = {} if total is None else {"total": str(total)}
    return builders.policy(name, {name: count}, annotations=notes, namespace=namespace)


def node(name="n1", **spec):
    return builders.node(name, {"memory": "32Gi"}, **spec)


def fleet(nodes, *records, **options):
    pool = Pool(*(node(f"n{n + 1}") for n in range(nodes)), *records, **options)
    pool.schedules = True
    pool.start().after(60)
    return pool


def with_sleepers(pool):
    for name in list(pool.launchers):
        pool.change(name, models=Models.SOME)
    return pool


def idle_bytes(pool, name="n1"):
    placed = (x for x in pool.launchers.values() if x.node == name and x.idle and x.scheduled_at)
    return sum(memory_of(each.requests) for each in placed)


def lost(pool):
    return [(each.config, why) for each, why in pool.deleted if each.ready]


def two_tenants():
    records = [x for ns in ("ns", "b") for x in (config(namespace=ns), policy(2, namespace=ns))]
    return with_sleepers(fleet(1, *records, **BUDGET))


def test_many_totals_under_a_budget_are_all_filled():
    records = [x for n in range(20) for x in (config(4, f"c{n}"), policy(8, f"c{n}", total=4))]
    pool = fleet(30, *records, **BUDGET)
    assert (pool.ready().total(), pool.done[Create], pool.deleted) == (80, 80, [])


def test_totals_go_where_they_fit():
    records = [x for name in "abc" for x in (config(20, name), policy(2, name, total=2))]
    pool = fleet(6, *records)
    assert (list(pool.ready().values()), pool.deleted) == ([1] * 6, [])


def test_two_totals_under_a_budget_are_both_filled():
    records = [x for name in "ab" for x in (config(16, name), policy(2, name, total=2))]
    pool = fleet(4, *records, **BUDGET)
    assert (pool.ready("a").total(), pool.ready("b").total()) == (2, 2)


def test_a_total_that_is_short_is_not_ready():
    pool = fleet(2, config(16), policy(2, total=3), **BUDGET)
    (status,) = (x for (kind, _), x in pool.statuses.items() if kind == "policy")
    ready = next(each for each in status["conditions"] if each["type"] == "Ready")
    assert (pool.ready().total(), ready["status"]) == (2, "False")


def test_a_share_moves_from_a_node_that_cannot_schedule_it():
    pool = Pool(node("n1"), node("n2"), config(20), policy(1, total=1))
    pool.schedules = True
    pool.add_other_pod("n1", 20)
    pool.start().after(30)
    assert pool.ready() == pool.counts() == {"n2": 1}
    pool.restart()
    pool.after(3600)
    assert pool.done[Create] == 2


def test_an_empty_launcher_of_a_total_goes_before_the_only_sleeper_on_a_node_without_a_share():
    pool = fleet(3, config(), policy(2, total=2))
    (unused,) = {"n1", "n2", "n3"} - pool.counts().keys()
    pool.set_model("m")
    pool.request("r", unused, "m")
    pool.settle()
    (sleeper,) = pool.on(unused)
    pool.bind(sleeper, "r", "g0")
    pool.sign(sleeper, ["Im-g0i"])
    pool.unbind(sleeper)
    pool.after(3600)
    assert (sleeper in pool.launchers, len(pool.launchers)) == (True, 2)


def test_an_edit_that_admission_refuses_costs_no_tenant_anything():
    pool = two_tenants()
    pool.admit = lambda write: REFUSED if "16Gi" in str(write.body) else None
    pool.put(config(16))
    pool.after(3600)
    assert (pool.deleted, pool.ready().total()) == ([], 4)


def test_a_tenant_keeps_its_even_share_when_another_grows():
    pool = two_tenants()
    pool.put(config(12))
    pool.after(3600)
    assert [each for each, _ in pool.deleted if each.namespace == "b"] == []
    assert idle_bytes(pool) <= 17.6 * GIB


def test_a_config_that_a_taint_keeps_off_the_node_takes_none_of_its_budget():
    tainted = node(taints=[{"key": "gpu", "effect": "NoSchedule"}])
    pool = fleet(0, tainted, config(tolerations=[{"key": "gpu"}]), policy(4), **BUDGET)
    pool.put(config(name="d"), policy(4, "d"))
    pool.after(3600)
    assert (pool.deleted, pool.ready("c").total()) == ([], 4)


def test_old_launchers_in_a_rollback_window_count_against_the_budget_and_go_first():
    pool = fleet(1, config(window="30m"), policy(4), **BUDGET)
    old = set(pool.launchers)
    pool.put(config(image="two", window="30m"))
    pool.after(60)
    assert (pool.ready().total(), old & pool.launchers.keys()) == (4, set())


def test_a_budget_below_one_launcher_gets_a_grace_that_a_restart_does_not_renew():
    pool = with_sleepers(fleet(1, config(), policy(2)))
    pool.put(structs.replace(node(), memory_budget=Amount(64 * 2**20 * UNIT)))
    pool.after(pool.cluster.options.suspect_grace - 10)
    assert (pool.deleted, ReasonCode.OVER_BUDGET in pool.reasons("n1")) == ([], True)
    pool.restart()
    pool.after(20)
    assert pool.launchers == {}


def test_a_budget_that_cannot_count_a_template_says_so():
    pool = fleet(1, config(0), policy(2), **BUDGET)
    assert any("requests no memory" in event.message for event in pool.events)


def crowded(wanted, *, may_list=True):
    """Another Pod holds 20Gi of 32Gi, and a requester waits for a launcher of `wanted` GiB."""
    pool = Pool(node(), config(2), policy(3), config(wanted, "d"))
    pool.schedules, pool.may_list = True, may_list
    pool.add_other_pod("n1", 20)
    pool.start().set_model("m", config="d")
    pool.request("r", "n1", "m")
    return pool


def test_none_gives_way_to_a_launcher_that_can_never_fit():
    pool = crowded(16)
    pool.after(3600)
    assert lost(pool) == []


def test_as_many_as_must_give_way_go_together_and_before_all_other_writes():
    pool, sent = crowded(9), []
    outcome_of = pool.outcome_of
    pool.outcome_of = lambda write: sent.append(write) or outcome_of(write)
    pool.settle()
    assert lost(pool) == [("c", DeleteReason.GAVE_WAY)] * 2
    deletes = [each for each in sent if isinstance(each.request, Delete)]
    assert {each.priority for each in deletes} == {Priority.WAITING_REQUESTER}
    pool.after(3600)
    assert (len(lost(pool)), pool.ready("d")) == (2, {"n1": 1})


def test_without_the_permission_launchers_give_way_to_a_requester_one_at_a_time_and_say_so():
    pool = crowded(9, may_list=False)
    pool.after(15)
    assert (len(lost(pool)), ReasonCode.ROOM_UNKNOWN in pool.reasons("n1", "d")) == (1, True)
    pool.after(15)
    assert (len(lost(pool)), pool.ready("d")) == (2, {"n1": 1})


@pytest.mark.parametrize("may_list", [True, False])
def test_a_size_that_is_mistyped_costs_no_old_launcher(may_list):
    pool = crowded(1, may_list=may_list)
    pool.put(config(20))
    pool.after(3600)
    assert lost(pool) == []


@pytest.mark.parametrize(
    "exclusive",
    [
        {"affinity": AGAINST_ITSELF},
        {"container": {"ports": [{"containerPort": 80, "hostPort": 80}]}},
        {"gibibytes": 20},
    ],
)
def test_an_old_launcher_makes_room_for_its_replacement_once(exclusive):
    pool = fleet(1, config(**exclusive), policy(1))
    pool.put(config(image="two", **exclusive))
    pool.after(60)
    assert (lost(pool), pool.ready()) == ([("c", DeleteReason.NO_ROOM)], {"n1": 1})


@pytest.mark.parametrize(("across", "losses"), [(False, 0), (True, 1)])
def test_another_namespace_gives_way_only_if_that_is_allowed(across, losses):
    records = (config(20, namespace="b"), policy(1, namespace="b"), config(20))
    pool = fleet(1, *records, reclaim_across_namespaces=across)
    pool.set_model("m")
    pool.request("r", "n1", "m")
    pool.after(60)
    assert len(lost(pool)) == losses


def test_a_launcher_that_never_finishes_terminating_holds_up_giving_way_only_for_a_while():
    pool = fleet(1, config(12), config(16, "d"), policy(1))
    pool.add_launcher("n1", terminating=True, ends_at=pool.now + 30)
    pool.set_model("m", config="d")
    pool.request("r", "n1", "m")
    pool.after(110)
    assert pool.deleted == []
    pool.after(20)
    assert lost(pool) == [("c", DeleteReason.GAVE_WAY)]


def test_launchers_kept_for_an_invalid_policy_stay_in_the_budget():
    pool = fleet(1, config(), policy(4), config(name="d"), **BUDGET)
    pool.put(builders.policy("c", {"c": -1}), policy(2, "d"))
    pool.restart()
    pool.after(60)
    assert (pool.deleted, idle_bytes(pool) <= 17.6 * GIB) == ([], True)


@pytest.mark.parametrize(
    "mistake",
    [lambda pool: pool.remove(config(12)), lambda pool: pool.put(builders.policy("c", {"c": -1}))],
    ids=["config deleted", "policy invalid"],
)
def test_a_tenant_keeps_its_even_share_when_the_launchers_of_another_may_not_go(mistake):
    records = (config(12), policy(2), config(namespace="b"), policy(1, namespace="b"))
    pool = fleet(1, *records, **BUDGET)
    serving = pool.add_launcher("n1", requester="r r", scheduled_at=pool.now).name
    mistake(pool)
    pool.after(1)
    pool.change(serving, requester="")
    pool.after(3600)
    assert [each for each, _ in pool.deleted if each.namespace == "b"] == []


def test_a_total_that_is_lowered_while_its_node_is_cordoned_acts_at_once():
    pool = fleet(1, config(), policy(2, total=2))
    pool.put(node(unschedulable=True))
    pool.settle()
    pool.put(policy(2, total=1))
    pool.settle()
    assert pool.counts() == {"n1": 1}


class RandomFleet:
    """Tenants with totals and plain counts, on nodes with budgets and other Pods."""

    def __init__(self, seed):
        self.random, self.specs = random.Random(seed), {}
        self.nodes = [f"n{number + 1}" for number in range(self.random.randint(2, 5))]
        self.budget = self.random.choice([None, 40, 55])
        options = {"idle_memory_budget": Amount(self.budget, percent=True)} if self.budget else {}
        self.pool = fleet(len(self.nodes), **options)
        for name in self.nodes:
            self.pool.add_other_pod(name, self.random.choice([0, 0, 8, 20]))

    def edit(self):
        pick, name = self.random.choice, self.random.choice("abcd")
        namespace = "ns" if name in "ab" else "other"
        size, image, count, total = self.specs.get(name, (4, "one", 1, None))
        if pick([True, False]):
            size, image = pick([2, 4, 4, 8, 12, 40]), pick(["one", "two"])
        else:
            count, total = pick([1, 2, 4]), pick([None, 1, 3, 6])
        self.specs[name] = size, image, count, total
        self.pool.put(config(size, name, image, namespace), policy(count, name, namespace, total))
        if self.pool.launchers and pick([True, False]):
            chosen = pick(sorted(self.pool.launchers))
            if self.pool.launchers[chosen].ready:
                self.pool.change(chosen, models=Models.SOME)
        self.pool.after(1300)


@pytest.mark.parametrize("seed", range(20))
def test_after_any_edit_the_rules_hold_and_a_restart_changes_no_placement(seed):
    world = RandomFleet(seed)
    pool = world.pool
    for _ in range(12):
        world.edit()
        for name in world.nodes if world.budget else ():
            assert idle_bytes(pool, name) <= 32 * GIB * world.budget / 100
        for name, (_, _, count, total) in world.specs.items():
            by_template = Counter(
                (x.template_hash, x.node) for x in pool.launchers.values() if x.config == name
            )
            assert max(by_template.values(), default=0) <= count
            assert pool.ready(name).total() <= (total or count * len(world.nodes))
        ready, losses = {x.name for x in pool.launchers.values() if x.ready}, len(lost(pool))
        pool.restart()
        pool.after(1300)
        assert (ready - pool.launchers.keys(), len(lost(pool))) == (set(), losses)


@pytest.mark.parametrize("seed", range(10))
def test_a_template_that_can_never_run_costs_nothing_and_undoing_it_changes_no_placement(seed):
    world = RandomFleet(seed)
    pool = world.pool
    for _ in range(8):
        world.edit()
    ready = {each.name for each in pool.launchers.values() if each.ready}
    for name, (size, image, *_) in world.specs.items():
        namespace = "ns" if name in "ab" else "other"
        for gibibytes in (400, size):
            pool.put(config(gibibytes, name, image, namespace))
            pool.after(200)
    assert ready <= pool.launchers.keys()


@pytest.mark.parametrize("seed", range(10))
def test_whatever_a_neighbour_does_a_tenant_within_its_even_share_loses_nothing(seed):
    pick = random.Random(seed).choice
    pool = fleet(1, config(namespace="b"), policy(1, namespace="b"), **BUDGET)
    for _ in range(20):
        name = pick("cd")
        sized = config(pick([2, 8, 12, 16, 40]), name, pick(["one", "two"]))
        pool.put(sized, policy(pick([1, 2]), name, total=pick([None, 1])))
        pool.after(pick([1, 60]))
        serving = pool.add_launcher("n1", name, requester="r r", scheduled_at=pool.now).name
        if (mistake := pick([None, "config", "policy"])) == "config":
            pool.remove(sized)
        elif mistake:
            pool.put(builders.policy(name, {name: -1}))
        pool.change(serving, requester="")
        pool.after(pick([1, 1300]))
    assert [each for each, _ in pool.deleted if each.namespace == "b"] == []


@pytest.mark.parametrize("seed", range(10))
def test_a_total_that_shrinks_loses_its_empty_launchers_first(seed):
    chance = random.Random(seed)
    pool = fleet(5, config(), policy(3, total=10))
    sleepers = chance.sample(sorted(pool.launchers), chance.randint(1, 5))
    for name in sleepers:
        pool.change(name, models=Models.SOME)
    pool.put(policy(3, total=5))
    pool.after(3600)
    assert (len(pool.launchers), set(sleepers) - pool.launchers.keys()) == (5, set())
