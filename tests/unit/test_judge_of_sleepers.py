"""The chaos checker finds each fault of loads, pools and trims in a history that has one."""

import pytest

from tests.chaos.history import Change, Instance
from tests.chaos.sleepers import (
    Held,
    Trouble,
    judge_pool,
    lasting_troubles,
    troubles,
    wrong_pool_sizes,
)
from tests.unit import test_judge

ROOMY, SMALL = "preloaded0", "preloaded1"
CONTENTS = {gpu: [Held(gpu, frozenset(gpu))] for gpu in "gh"}
"""A signature here is the name of its one sleeper's GPU."""


def launcher(name, gpu="", node=ROOMY, **state):
    fields = {"node": node, "config": "solo", "signature": gpu}
    return test_judge.launcher(name)._replace(**fields | state)


def hidden(name, preloader="p", **state):
    return launcher(name, **{"hash": "", "hidden": preloader} | state)


def preloader(**state):
    return launcher("p", config="", hash="", **state)


def requester(name):
    return launcher(name, config="", hash="", model="shared", gpus=frozenset("g"))


def sleepers(gpus, node=ROOMY):
    return [
        launcher(f"s{number}", gpu, node, inventory=f'"{gpu}"') for number, gpu in enumerate(gpus)
    ]


def found(*pods, cut_short=(), **held):
    """Returns how long each trouble may last, by its text."""
    held = {pod.name: CONTENTS.get(pod.signature, []) for pod in pods if pod.config} | held
    return {x.text: x.may_last for x in troubles({x.name: x for x in pods}, held, cut_short)}


LOAD, SERVING = Held("l", frozenset("g"), "loading", "p"), Held("s", frozenset("g"), "awake")


def test_a_gpu_holds_two_sleepers_and_a_small_node_three_instances():
    assert found(*sleepers("gghh")) == found(*sleepers("ggh", SMALL)) == {}
    assert found(*sleepers("ggg")) == {"g was past its limit": 60}
    assert found(*sleepers("gghh", SMALL)) == {f"the memory of {SMALL} was past its limit": 60}


def test_an_awake_instance_counts_for_the_node_and_not_as_a_sleeper():
    assert found(*sleepers("gg"), launcher("b", bound=True), b=[SERVING]) == {}
    assert found(*sleepers("ggh", SMALL), launcher("b", node=SMALL, bound=True), b=[SERVING])


def test_a_limit_that_only_bound_launchers_pass_is_no_trouble():
    assert found(*(each._replace(bound=True) for each in sleepers("ggg"))) == {}


def test_two_instances_may_be_awake_only_after_a_preloader_was_cut_short():
    pods, held = (
        (hidden("a"), launcher("b", bound=True), preloader()),
        {"a": [LOAD], "b": [SERVING]},
    )
    clash = "a and b had instances awake on one GPU"
    assert found(*pods, **held) == {clash: 0}
    assert found(*pods, **held, cut_short={"another"}) == {clash: 0}
    assert found(*pods, **held, cut_short={"p"}) == {clash: 60}


def test_a_load_needs_a_hidden_and_empty_launcher():
    assert found(hidden("a"), preloader(), a=[LOAD]) == {}
    assert found(launcher("a"), a=[LOAD]) == {"the binder could see a during a load": 0}
    assert found(hidden("a"), preloader(), a=[LOAD, *CONTENTS["h"]]) == {
        "a load went into a, which was not empty": 0
    }


@pytest.mark.parametrize("state", [{"bound": True}, {"hash": "hash"}])
def test_a_hidden_launcher_is_out_of_the_binders_reach(state):
    assert list(found(hidden("a", **state), preloader()).values()) == [0]


def test_a_hidden_launcher_may_not_outlast_its_preloader():
    orphaned = {"a was hidden with no live preloader": 60}
    assert found(hidden("a")) == found(hidden("a"), preloader(live=False)) == orphaned


@pytest.mark.parametrize(
    ("trouble", "span", "is_violation"),
    [
        (Trouble("x"), (0, 59), False),
        (Trouble("x"), (0, 61), True),
        (Trouble("x"), (90, 104), False),
        (Trouble("x"), (90, 106), True),
        (Trouble("x", is_urgent=False), (90, 106), False),
        (Trouble("x", 0), (1, 1), True),
    ],
)
def test_a_trouble_must_end_in_time_and_sooner_in_a_truce(trouble, span, is_violation):
    assert bool(lasting_troubles({trouble: [span]}, [(100, 110)], bound=5)) == is_violation


def judged(pods, *steps):
    """The Pods have stood since 0 s. A step is a time, and a Pod or the name of one that goes."""
    changes = [Change(0, 0, "Pod", pod.name, pod, listed=True) for pod in pods]
    for at, step in steps:
        name, new = (step, None) if isinstance(step, str) else (step.name, step)
        changes.append(Change(len(changes), at, "Pod", name, new))
    reasons, violations = judge_pool(changes, CONTENTS)
    return [*reasons.elements(), *["needless"] * len(violations)]


EMPTIES = [launcher(f"e{number}") for number in range(5)]
WAITING = requester("q")._replace(model="solo", gpus=frozenset())
FOR_GPU, FOR_MEMORY = "trimmed for its GPU", "trimmed for memory"
POOLS = {
    "a full GPU": (sleepers("gg"), [(100, "s0")], ["needless"]),
    "a crowded GPU": (sleepers("ggg"), [(100, "s0")], [FOR_GPU]),
    "another GPU's sleeper": (sleepers("hggg"), [(100, "s0")], ["needless"]),
    "one trim too many": (sleepers("ggg"), [(100, "s0"), (101, "s1")], [FOR_GPU, "needless"]),
    "an eviction within the lag": (
        sleepers("ggg"),
        [(99, sleepers("g")[0]._replace(live=False)), (100, "s1")],
        [FOR_GPU],
    ),
    "a full node": (sleepers("ggh", SMALL), [(100, "s0")], ["needless"]),
    "a load on a full node": (
        [*sleepers("ggh", SMALL), hidden("a", node=SMALL)],
        [(100, "s0")],
        [FOR_MEMORY],
    ),
    "crowded within the lag": (sleepers("ggg"), [(80, launcher("s2")), (100, "s0")], [FOR_GPU]),
    "crowded long ago": (sleepers("ggg"), [(60, launcher("s2")), (100, "s0")], ["needless"]),
    "a hidden launcher": ([hidden("a")], [(100, "a")], ["its load ended"]),
    "a third empty one goes": (EMPTIES[:3], [(100, "e0")], ["surplus"]),
    "a second empty one goes": (EMPTIES[:2], [(100, "e0")], ["needless"]),
    "the same with one free GPU": ([*EMPTIES[:2], requester("r")], [(100, "e0")], ["surplus"]),
    "one stays beside a bound launcher": (
        [EMPTIES[0], launcher("b", bound=True), requester("r"), requester("q")],
        [(100, "e0")],
        ["needless"],
    ),
    "the GPUs were taken within the lag, and a load has ended since": (
        [*EMPTIES[:2], hidden("a"), requester("r")],
        [(97, "r"), (98, "a"), (100, "e0")],
        ["its load ended", "surplus"],
    ),
    "its bind was missed, and its earlier instance would crowd a GPU": (
        [*sleepers("gg"), launcher("a", bound=True, instance=Instance("g", "solo", {"g"}))],
        [(50, launcher("a", "h")), (100, "a")],
        [FOR_GPU],
    ),
    "its bind was missed, and a GPU is full": (
        [*sleepers("gg"), launcher("a", "h")],
        [(100, "a")],
        [FOR_GPU],
    ),
    "the same, but its inventory names its sleeper": (
        [*sleepers("gg"), launcher("a", bound=True, instance=Instance("g", "solo", {"g"}))],
        [(50, launcher("a", "h", inventory='"h"')), (100, "a")],
        ["needless"],
    ),
    "a sleeper goes as surplus": ([*EMPTIES, *sleepers("g")], [(100, "s0")], ["needless"]),
    "two come for a load, and two more": (sleepers("gg"), [(100, x) for x in EMPTIES[:4]], []),
    "a third beside the load": (
        [hidden("a"), hidden("b")],
        [(100, x) for x in EMPTIES[:3]],
        ["needless"],
    ),
    "one comes for a requester, just before another is scheduled": (
        [hidden("a"), hidden("b"), *EMPTIES[:2]],
        [
            *((at, WAITING._replace(node=node)) for at, node in ((98, ""), (99, ROOMY))),
            *((at, requester("r")._replace(node=node)) for at, node in ((99, ""), (100, ROOMY))),
            (100, EMPTIES[2]),
        ],
        [],
    ),
    "a fifth empty one comes": (sleepers("gg"), [(100, each) for each in EMPTIES], ["needless"]),
    "a third for one free GPU": ([*EMPTIES[:2], requester("r")], [(100, EMPTIES[2])], ["needless"]),
}


@pytest.mark.parametrize("case", POOLS)
def test_the_pool_grows_and_is_trimmed_only_as_needed(case):
    pods, steps, verdicts = POOLS[case]
    assert judged(pods, *steps) == verdicts


def test_a_settled_pool_has_a_launcher_for_each_sleeper_and_two_more():
    def is_wrong(*pods):
        problems = wrong_pool_sizes({pod.name: pod for pod in pods}, CONTENTS)
        return any(str((ROOMY, "solo")) in each for each in problems)

    assert not is_wrong(*sleepers("gh"), *EMPTIES[:2])
    assert is_wrong(*sleepers("gh"), *EMPTIES[:1])
    assert is_wrong(*sleepers("gh"), *EMPTIES[:3])
    assert is_wrong(hidden("a"), *EMPTIES[:2])
