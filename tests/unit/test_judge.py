"""The chaos checker finds each kind of violation in a history that has one."""

from controller.sandbox import objects
from tests.chaos import judge
from tests.chaos.history import Change, Pod
from tests.support.audit import Call

NODE = {"labels": {}, "gpus": 8}


def launcher(name):
    return Pod(name, name, "1", "n1", "c", "", "hash", False, True, True, False, True)


def policy(count):
    return objects.policy("p", {"c": count})["spec"]


def history(*steps):
    start = [(0, "Node", "n1", NODE), (0, "LauncherPopulationPolicy", "p", policy(2))]
    return [Change(revision, *step) for revision, step in enumerate([*start, *steps])]


def test_a_create_beyond_what_was_recently_wanted_is_a_violation():
    a, b, c = ((1, "Pod", name, launcher(name)) for name in "abc")
    shrink = (2, "LauncherPopulationPolicy", "p", policy(1))
    assert judge.unwanted_creates(history(a, b)) == []
    assert len(judge.unwanted_creates(history(a, b, c))) == 1
    assert judge.unwanted_creates(history(a, shrink, (3, *b[1:]))) == []
    assert len(judge.unwanted_creates(history(a, shrink, (60, *b[1:])))) == 1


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
