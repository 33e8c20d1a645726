"""The chaos checker finds each kind of violation in a history that has one."""

import hashlib

import pytest

from tests.chaos import judge
from tests.chaos.deletions import Graces, judge_deletions
from tests.chaos.history import Change, Instance, Pod
from tests.chaos.operations import CONFIG, GPU, POLICY, TYPOS, pool_policy
from tests.support.audit import Call

NODE = {"labels": {"pool": "a"}, "gpus": 8, "drained": False}
GRACES = Graces(node=3, policy=3, suspect=20)


def launcher(name):
    return Pod(name, name, "1", "n1", "c", "", "hash", False, True, True, False, True, "1")


def policy(count, typo=None):
    item = pool_policy("p", {"c": count}, ["a"], ranges={GPU: {"min": 8}}, typo=typo)
    return item["spec"] | {"per": "".join(item["metadata"]["annotations"].values())}


def config(image, next_for=""):
    return {"image": image, "steer": False, "next for": next_for}


def history(*steps):
    start = [(0, "Node", "n1", NODE), (0, CONFIG, "c", config("1")), (0, POLICY, "p", policy(2))]
    return [Change(revision, *step) for revision, step in enumerate([*start, *steps])]


def test_a_create_beyond_what_was_recently_wanted_is_a_violation():
    a, b, c = ((1, "Pod", name, launcher(name)) for name in "abc")
    shrink = (2, "LauncherPopulationPolicy", "p", policy(1))
    assert judge.unwanted_creates(history(a, b)) == []
    assert len(judge.unwanted_creates(history(a, b, c))) == 1
    assert judge.unwanted_creates(history(a, shrink, (3, *b[1:]))) == []
    assert len(judge.unwanted_creates(history(a, shrink, (60, *b[1:])))) == 1


def test_a_create_may_answer_a_new_policy_on_a_node_whose_watch_lags():
    a, b, c = ((41, "Pod", name, launcher(name)) for name in "abc")
    raised, elsewhere = (40, POLICY, "p", policy(3)), NODE | {"labels": {"pool": "b"}}
    assert judge.unwanted_creates(history((39, "Node", "n1", elsewhere), raised, a, b, c)) == []
    assert judge.unwanted_creates(history((1, "Node", "n1", elsewhere), raised, a))


def test_a_bound_launcher_of_the_staged_template_may_get_a_twin_too():
    a, b, c = ((1, "Pod", name, launcher(name)) for name in "abc")
    bound = (0, "Pod", "z", launcher("z")._replace(bound=True))
    staged = (0, CONFIG, "c", config("2")), (0, CONFIG, "next", config("1", "c"))
    assert judge.unwanted_creates(history(bound, *staged, a, b)) == []
    assert judge.unwanted_creates(history(bound, *staged, a, b, c))
    assert judge.unwanted_creates(history(bound, a, b))


def test_a_write_under_anothers_lease_is_a_violation():
    def call(user, resource, received):
        return Call(user, "update", resource, "ns", "x", 200, False, received, None, None)

    calls = [call("a", "leases", "1"), call("a", "pods", "2"), call("b", "leases", "3")]
    assert judge.writes_without_the_lease(calls) == []
    assert len(judge.writes_without_the_lease([*calls, call("a", "pods", "4")])) == 1


def test_a_key_that_is_short_or_stale_has_not_settled():
    state = {"Node": {"n1": NODE}, "LauncherPopulationPolicy": {"p": policy(1)}, "Pod": {}}
    assert judge.unsettled(state, lambda *_: "hash")
    state["Pod"]["a"] = launcher("a")
    assert not judge.unsettled(state, lambda *_: "hash")
    assert judge.unsettled(state, lambda *_: "newer")
    state["Pod"]["stripped"] = launcher("stripped")._replace(config="")
    assert judge.unsettled(state, lambda *_: "hash")


def reasons_for(*steps, removed_by_users=()):
    """Two warm launchers have stood for a while. Then come the steps, and at 100 s one goes."""
    warm = [(1, "Pod", name, launcher(name)) for name in "ab"]
    changes = history(*warm, *steps, (100, "Pod", "a", None))
    reasons, violations = judge_deletions(changes, removed_by_users, GRACES)
    assert reasons.total() + len(violations) <= 1
    return "none" if violations else next(iter(reasons), "not judged")


def edit(at, count=2, **typo):
    return (at, POLICY, "p", policy(count, **typo))


def new_launcher(at, name, **state):
    return (at, "Pod", name, launcher(name)._replace(image="2", hash="newer", **state))


def image(at, tag, next_for=""):
    return (at, CONFIG, "c-next" if next_for else "c", config(tag, next_for))


def requester(name, **state):
    return launcher(name)._replace(config="", model="c", hash="", **state)


NO_GPUS, DRAINED = NODE | {"gpus": 0}, NODE | {"drained": True}
TWO_REQUESTERS = [(2, "Pod", name, requester(name)) for name in ("r1", "r2")]
STAGED_A = [image(2, "0"), image(2, "1", next_for="c")]
DELETIONS = {
    "nothing changed": ([], "none"),
    "count lowered": ([edit(99, 1)], "surplus"),
    "count lowered and raised long ago": ([edit(50, 1), edit(60)], "none"),
    "count lowered and raised within the lag": ([edit(80, 1), edit(90)], "surplus"),
    "count lowered under demand": ([*TWO_REQUESTERS, edit(99, 0)], "none"),
    "inside the policy grace": ([(99, POLICY, "p", None)], "none"),
    "after the policy grace": ([(96, POLICY, "p", None)], "surplus"),
    "inside the node grace": ([(99, "Node", "n1", NO_GPUS)], "none"),
    "after the node grace": ([(96, "Node", "n1", NO_GPUS)], "surplus"),
    **{f"inside the grace of a mistyped {t}": ([edit(90, typo=t)], "none") for t in TYPOS},
    **{f"after the grace of a mistyped {t}": ([edit(75, typo=t)], "surplus") for t in TYPOS},
    "a new leader in the grace": (
        [edit(90, typo=TYPOS[0]), (91, "Lease", "l", {"holder": "b"})],
        "surplus",
    ),
    "replacement not Ready": ([image(90, "2"), new_launcher(91, "x", ready=False)], "none"),
    "replacement Ready elsewhere": ([image(90, "2"), new_launcher(91, "x", node="n2")], "none"),
    "replacement Ready": (
        [image(90, "2"), new_launcher(91, "x")],
        "old template, replaced or surplus",
    ),
    "displaced by a staged one": ([image(90, "2", "c"), new_launcher(91, "x")], "none"),
    "still staged": (STAGED_A, "none"),
    "staged and surplus": ([*STAGED_A, edit(99, 1)], "surplus staged"),
    "staging abandoned": ([*STAGED_A, (90, CONFIG, "c-next", None)], "staging abandoned"),
    "promoted": ([*STAGED_A, image(50, "1"), (90, CONFIG, "c-next", None)], "none"),
    "drained": ([(99, "Node", "n1", DRAINED)], "node drained"),
    "drained long ago": ([(50, "Node", "n1", DRAINED), (60, "Node", "n1", NODE)], "none"),
    "node gone": ([(99, "Node", "n1", None)], "node gone"),
    "stripped": ([(2, "Pod", "a", launcher("a")._replace(config=""))], "stripped of its identity"),
    "not Ready": ([(99, "Pod", "a", launcher("a")._replace(ready=False))], "not judged"),
}


@pytest.mark.parametrize("case", DELETIONS)
def test_a_ready_launcher_is_deleted_only_for_a_reason_that_the_history_shows(case):
    steps, reason = DELETIONS[case]
    assert reasons_for(*steps) == reason


def test_a_mistyped_policy_holds_nothing_on_a_key_that_was_empty_at_the_edit():
    late = (91, "Pod", "a", launcher("a"))
    changes = history(edit(90, typo=TYPOS[0]), late, (100, "Pod", "a", None))
    assert judge_deletions(changes, (), GRACES) == ({"surplus": 1}, [])


def test_what_a_user_or_a_restore_removes_is_not_the_controllers_doing():
    assert reasons_for(removed_by_users={("a", "1")}) == "not judged"
    assert reasons_for(removed_by_users={("a", "0")}) == "none"
    bound = (1, "Pod", "a", launcher("a")._replace(bound=True))
    assert judge.bound_deletions(history(bound, (2, "Pod", "a", None)), ())
    assert not judge.bound_deletions(history(bound, (2, "Pod", "a", None, True)), ())


def test_an_extra_create_is_excused_only_by_slow_admission_or_a_recent_restore():
    a, b, c = ((1, "Pod", name, launcher(name)) for name in "abc")
    assert judge.unwanted_creates(history(a, b, c), late={"b"}) == []
    assert judge.unwanted_creates(history(a, b, (60, *c[1:])), late={"b"})
    assert judge.unwanted_creates(history((*a, True), b, c)) == []
    assert judge.unwanted_creates(history((*a, True), b, (60, *c[1:])))


@pytest.mark.parametrize(
    ("repaired_at", "spell", "is_violation"),
    [
        (14, (5, 30), False),
        (16, (5, 30), True),
        (40, (38, 50), False),
        (71, (0, 1), True),
        (None, (5, 30), True),
    ],
)
def test_the_healthy_namespace_is_served_within_a_bound(repaired_at, spell, is_violation):
    steps = [(1, "Pod", name, launcher(name)) for name in "ab"] + [(10, "Pod", "a", None)]
    steps += [(repaired_at, "Pod", "c", launcher("c"))] if repaired_at else []
    waits = list(judge.shortages(history(*steps), end=80))
    assert bool(judge.slow_service(waits, [spell], bound=5)) == is_violation


def test_an_idle_launchers_steering_labels_must_be_true():
    warm, asleep = "populator.fma.llm-d.ai/warm", "asleep.populator.fma.llm-d.ai/c"
    serving = launcher("a")._replace(bound=True, instance=Instance("Ii", "c", frozenset("g")))
    holds = hashlib.sha256(b'[["Ii","running"]]').hexdigest()

    def problems(*labels, steer=True, signature=holds, busy=""):
        idle = launcher("a")._replace(steering=frozenset(labels), signature=signature)
        pods = {"a": idle, "r": requester("r", gpus=frozenset(busy))}
        state = {"Pod": pods, CONFIG: {"c": config("1") | {"steer": steer}}}
        return judge.untrue_labels(state, history((1, "Pod", "a", serving)))

    assert not problems(warm, asleep, busy="h")
    assert not problems(steer=False)
    assert problems(asleep)
    assert problems(warm, steer=False)
    assert problems(warm, asleep, busy="g")
    assert problems(warm, asleep, signature="emptied")
    assert problems(warm, asleep + "-other")
