"""The planner's rules, one key at a time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from controller.allocation.reasons import DeleteReason, ReasonCode
from controller.model.names import GANG, Key
from controller.model.nodes import Toleration
from controller.model.pod_groups import PodGroup, group_name
from controller.model.pods import Models
from controller.model.population_policies import DesiredCount
from controller.model.quantity import UNIT
from controller.planning.actions import Create, Delete, DeleteGroup, PutGroup, Verify
from controller.planning.plan import plan
from controller.planning.snapshots import Snapshot
from controller.state.expectations import PendingCheck
from controller.state.graces import Grace, GraceKind
from controller.state.history import FailureBackoff, History
from controller.state.occupancy import Demand
from controller.state.options import Options
from controller.state.refusals import Refusal, quota_lack
from controller.state.revisions import DryRun, DryRunResult, Revision, revise
from tests.unit.builders import NOW, config, launcher, node

KEY, OPTIONS = Key("ns", "n1", "c"), Options()
REVISION = structs.replace(revise(config(), None, OPTIONS), dry_run=DryRun(DryRunResult.ACCEPTED))
GANGED = structs.replace(
    revise(config(annotations={GANG: "true"}, schedulerName="kai-scheduler"), None, OPTIONS),
    dry_run=DryRun(DryRunResult.ACCEPTED),
)
GROUP = group_name(KEY, GANGED.template.gang.fingerprint)
NEW = REVISION.template.hash
PENDING = {"scheduled_at": None, "ready_since": None}


def snapshot(count, *launchers, **fields):
    given = {"node": node(), "revision": REVISION, "desired": (DesiredCount("p", count),)} | fields
    return Snapshot(KEY, launchers=launchers, **given)


def planned(*args, **fields):
    return plan(snapshot(*args, **fields), NOW, OPTIONS)


def deleted(outcome):
    return [action.launcher.name for action in outcome.actions if isinstance(action, Delete)]


def created(outcome):
    return sum(action.count for action in outcome.actions if isinstance(action, Create))


@pytest.mark.parametrize(
    ("desired", "demand", "wanted"),
    [
        ((), 2, 2),
        ((DesiredCount("p", 3), DesiredCount("q", 1)), 2, 3),
        ((DesiredCount("p", 3),), 5, 5),
        ((DesiredCount("p", 3), DesiredCount("q", 0, spare=2)), 2, 4),
    ],
)
def test_wanted_is_the_larger_of_policy_and_demand(desired, demand, wanted):
    assert created(planned(0, desired=desired, demand=Demand(demand, demand))) == wanted


def test_only_bound_launchers_and_idle_current_ones_count():
    outcome = planned(
        5,
        launcher(NEW),
        launcher("old", requester="uid name"),
        launcher("old"),
        launcher(NEW, terminating=True),
        launcher(NEW, finished="Failed"),
        launcher(NEW, finished="Failed", requester="uid name"),
    )
    assert created(outcome) == 3


def test_surplus_goes_in_order_of_least_worth_and_then_newest_first():
    launchers = [
        launcher(NEW, "unscheduled", **PENDING),
        launcher(NEW, "unready", ready_since=None, models=Models.SOME),
        launcher(NEW, "empty-new", models=Models.NONE, created=NOW - 1),
        launcher(NEW, "empty-old", models=Models.NONE, created=NOW - 9),
        launcher(NEW, "unknown"),
        launcher(NEW, "models", models=Models.SOME, created=NOW),
    ]
    assert deleted(planned(0, *reversed(launchers))) == [each.name for each in launchers]


def test_old_launchers_stand_in_only_up_to_the_wanted_count():
    old = [launcher("old", "a"), launcher("old", "b"), launcher("old", "cold", ready_since=None)]
    outcome = planned(1, *old)
    assert (deleted(outcome), created(outcome)) == (["cold", "b"], 1)
    assert sorted(deleted(planned(1, *old, template_proven=True))) == ["a", "b", "cold"]
    assert deleted(planned(0, *old[:2], template_proven=True, invalid_policies=("p",))) == []


def sized(gibibytes):
    return ("memory", gibibytes * 2**30 * UNIT), ("pods", UNIT)


@pytest.mark.parametrize(
    ("message", "gone"),
    [
        ("exceeded quota: q, requested: pods=1, limited: pods=2", ["a"]),
        (
            "exceeded quota: q, requested: requests.memory=60Gi, limited: requests.memory=100Gi",
            ["a"],
        ),
        ("exceeded quota: q, requested: requests.memory=160Gi, limited: requests.memory=100Gi", []),
        ("exceeded quota: q, requested: limits.cpu=1, limited: limits.cpu=4", []),
        ("exceeded quota: q", []),
        ("failed quota: q", []),
    ],
)
def test_old_launchers_give_way_only_to_a_pod_that_fits_the_whole_quota(message, gone):
    old = launcher("old", "a", requests=sized(60))
    outcome = planned(1, old, refusal=Refusal(NEW, message, 1, NOW + 5, quota=quota_lack(message)))
    assert (deleted(outcome), created(outcome), outcome.wake_at) == (gone, 0, NOW + 5)


def test_an_old_launcher_goes_when_its_own_replacement_is_ready():
    old = [launcher("old", "a"), launcher("old", "b")]
    booting = launcher(NEW, ready_since=None)
    assert deleted(planned(2, *old, booting, launcher(NEW, ready_since=None))) == []
    assert deleted(planned(2, *old, booting, launcher(NEW))) == ["b"]


def test_beside_a_stuck_launcher_that_a_requester_waits_on_another_is_created_first():
    stuck, waiting = launcher(NEW, "stuck", scheduled_at=0, ready_since=None), Demand(1, 1)
    assert planned(1, stuck).actions == planned(1, stuck, demand=waiting).actions[1:]
    assert planned(1, stuck, demand=waiting).actions[0] == Create(1)
    outcome = planned(1, stuck, launcher(NEW, **PENDING), demand=waiting)
    assert outcome.actions == (Delete(stuck, DeleteReason.STUCK),)


def test_a_fixed_template_does_not_inherit_the_backoff():
    outcome = planned(1, backoff=FailureBackoff("broken", 11, NOW, NOW + 300))
    assert (created(outcome), outcome.backoff_over) == (1, True)


def test_one_failed_probe_does_not_get_an_old_launcher_replaced():
    blip = launcher(NEW, "a", scheduled_at=0, ready_since=None, unready_since=NOW)
    for later, gone in ((0, []), (450, ["a"])):
        assert deleted(plan(snapshot(1, blip), NOW + later, Options(replace_stuck=True))) == gone


def test_a_nodes_grace_keeps_only_launchers_that_have_been_ready():
    flickering = launcher(NEW, "flickering", ready_since=None, was_ready=True)
    launchers = flickering, launcher(NEW, "warm"), launcher(NEW, "cold", ready_since=None)
    outcome = planned(0, *launchers, graces=(Grace(GraceKind.NODE, 3, NOW + 30),))
    assert (deleted(outcome), outcome.wake_at) == (["cold"], NOW + 30)


@pytest.mark.parametrize(
    ("toleration", "effect", "creates"),
    [
        (Toleration(operator="Exists"), "NoExecute", 1),
        (Toleration("k", "Equal", "10"), "NoSchedule", 1),
        (Toleration("k", "", "other"), "NoSchedule", 0),
        (Toleration("k", "Exists", effect="NoExecute"), "NoSchedule", 0),
        (Toleration("other", "Exists"), "PreferNoSchedule", 1),
        (Toleration("k", "Exists", "", "NoExecute", 300), "NoExecute", 0),
        (Toleration("k", "Gt", "9"), "NoSchedule", 1),
        (Toleration("k", "Gt", "10"), "NoSchedule", 0),
        (Toleration("k", "Lt", "100"), "NoSchedule", 1),
        (Toleration("k", "Lt", "many"), "NoSchedule", 0),
    ],
)
def test_taints_are_matched_as_the_scheduler_does(toleration, effect, creates):
    revision = structs.replace(
        REVISION, dry_run=DryRun(DryRunResult.ACCEPTED, tolerations=(toleration,))
    )
    tainted = node(taints=[{"key": "k", "value": "10", "effect": effect}])
    assert created(planned(1, node=tainted, revision=revision)) == creates


def test_a_doubt_about_a_delete_is_settled_before_anything_else():
    assert planned(3, pending_checks=(PendingCheck("x", NOW + 5, urgent=True),)).actions == (
        Verify("x"),
    )


def test_replacement_delays_double_from_a_second_to_five_minutes():
    history, delays = History(OPTIONS), []
    for _ in range(12):
        failing = launcher(NEW)
        history.created(KEY, failing.name)
        history.failed(KEY, failing.name, NEW, NOW)
        delays.append(history.backoffs[KEY].retry_at - NOW)
    assert delays == [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]


def test_one_eviction_of_many_launchers_is_one_failure():
    history = History(OPTIONS)
    for _ in range(8):
        history.failed(KEY, launcher(NEW).name, NEW, NOW)
        history.created(KEY, launcher(NEW).name)
    assert created(plan(snapshot(8, backoff=history.backoffs[KEY]), NOW, OPTIONS)) == 8


def test_a_long_ready_sibling_does_not_cancel_the_delay():
    history = History(OPTIONS)
    for name in "ab":
        history.created(KEY, name)
        history.failed(KEY, name, NEW, NOW)
    state = snapshot(2, launcher(NEW, ready_since=0), backoff=history.backoffs[KEY])
    outcome = plan(state, NOW, OPTIONS)
    assert (created(outcome), [each.code for each in outcome.reasons]) == (0, [ReasonCode.BACKOFF])
    assert plan(state, NOW + 60, OPTIONS).backoff_over


def test_a_gang_is_sized_before_its_members_and_drops_to_one_when_any_is_placed():
    def group(min_member):
        return PodGroup(KEY, GROUP, "uid", 1, min_member)

    def member(**fields):
        return launcher(GANGED.template.hash, group=GROUP, **fields)

    def actions(*args, **fields):
        return planned(*args, revision=GANGED, **fields).actions

    assert actions(3) == (PutGroup(None, 3),)
    assert actions(3, member(**PENDING), groups=(group(3),)) == (Create(2),)
    assert actions(2, member(), member(**PENDING), groups=(group(2),)) == (PutGroup(group(2), 1),)
    assert actions(4, member(), groups=(group(1),)) == (Create(3),)
    assert actions(0, member(terminating=True), groups=(group(1),)) == ()
    assert actions(0, groups=(group(1),)) == (DeleteGroup(group(1)),)
    assert actions(3, groups_problem="no CRD") == ()
    malformed = planned(
        2, member(), member(), groups=(group(2),), revision=Revision(None, error="x")
    )
    assert malformed.actions == (PutGroup(group(2), 1),)


LAUNCHERS = st.builds(
    launcher,
    st.sampled_from([NEW, "old"]),
    requester=st.sampled_from(["", "", "uid name", " "]),
    terminating=st.booleans(),
    finished=st.sampled_from(["", "", "Failed"]),
    created=st.sampled_from([0, NOW]),
    scheduled_at=st.sampled_from([None, 0, NOW]),
    ready_since=st.sampled_from([None, NOW]),
    unschedulable=st.sampled_from(["", "no room"]),
    models=st.sampled_from(Models),
)


@given(
    st.integers(0, 5),
    st.lists(LAUNCHERS, max_size=8),
    st.fixed_dictionaries(
        {
            "node": st.sampled_from([None, node(), structs.replace(node(), draining=True)]),
            "template_proven": st.booleans(),
            "invalid_policies": st.sampled_from([(), ("p",)]),
            "revision": st.sampled_from([None, REVISION]),
        }
    ),
    st.booleans(),
)
def test_no_plan_deletes_a_bound_launcher_or_overshoots(count, launchers, fields, replace_stuck):
    outcome = plan(snapshot(count, *launchers, **fields), NOW, Options(replace_stuck=replace_stuck))
    names = deleted(outcome)
    assert len(names) == len(set(names))
    assert not any(each.requester or each.terminating for each in launchers if each.name in names)
    existing = sum(e.live and bool(e.requester or e.template_hash == NEW) for e in launchers)
    assert created(outcome) <= max(count - existing, 0)
    if fields["revision"] is None and fields["node"] and not fields["node"].draining:
        assert (names, created(outcome)) == ([], 0)
