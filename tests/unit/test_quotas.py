"""How much of a quota preloading may take. An API test checks the sums themselves."""

import msgspec
import pytest

from controller.model.charges import CLAIMED_GPUS, GPUS, Charge, charge_of
from controller.model.placements import Placement
from controller.model.pods import decode_watched_pod
from controller.model.quotas import (
    decode_quota,
    launchers_within,
    why_no_preloader,
    would_admit_without,
)
from controller.sandbox import objects
from tests.unit.builders import encoded


def quota(hard, used=None, name="q", **spec):
    status = {"hard": hard, "used": used or {}}
    return decode_quota(encoded({"metadata": {"name": name}, "spec": spec, "status": status}))


def pod(gpus=0, cpu="1", **spec):
    limits = {"cpu": cpu, "nvidia.com/gpu": gpus}
    return charge_of({"spec": {"containers": [{"resources": {"limits": limits}}], **spec}})


def of_class(name):
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": [name]}
    return {"scopeSelector": {"matchExpressions": [scope]}}


@pytest.mark.parametrize(
    ("hard", "used", "requesters", "unseen", "allowed"),
    [
        ({GPUS: 8}, {GPUS: 5}, [pod(1)], [], True),
        ({GPUS: 8}, {GPUS: 6}, [pod(1)], [], False),
        ({GPUS: 8}, {GPUS: 5}, [pod(1)], [pod(1)], False),
        ({GPUS: 4}, {}, [pod(1), pod(4)], [], False),
        ({GPUS: 5}, {}, [pod(1), pod(4)], [], True),
        ({"pods": 4}, {"pods": 1}, [pod()], [], True),
        ({"pods": 4}, {"pods": 2}, [pod()], [], False),
        ({"limits.cpu": "4"}, {}, [pod(cpu="3")], [], True),
        ({"limits.cpu": "4"}, {"limits.cpu": "1m"}, [pod(cpu="3")], [], False),
        ({"memory": "1Gi"}, {"memory": "2Gi"}, [pod()], [], True),
    ],
)
def test_a_preloader_leaves_a_quarter_and_room_for_any_requester(
    hard, used, requesters, unseen, allowed
):
    assert (why_no_preloader([quota(hard, used)], pod(1), requesters, unseen) == "") is allowed


def test_the_reason_names_the_quota_and_the_resource_as_it_is_spelled():
    assert why_no_preloader([quota({"cpu": "4"}, {"cpu": "2500m"})], pod(), [], []) == (
        "ResourceQuota q has 1.5 of cpu left; a preloader takes 1, and 1 is kept for requesters"
    )


def test_a_scoped_quota_counts_only_the_pods_that_it_selects():
    low, quotas = pod(1, priorityClassName="low"), [quota({GPUS: 2}, **of_class("low"))]
    assert not why_no_preloader(quotas, pod(8), [low], [low])
    assert not why_no_preloader(quotas, low, [pod(8)], [pod(8)])
    assert why_no_preloader(quotas, low, [], [low])


def test_preloaders_give_way_only_to_a_requester_that_their_share_would_admit():
    gpus, preloaders = quota({GPUS: 4}, {GPUS: 3}), [pod(1)]
    assert not would_admit_without([gpus], [pod(1), pod(3)], preloaders)
    assert would_admit_without([gpus], [pod(1), pod(2)], preloaders)
    assert not would_admit_without([gpus, quota({"cpu": 0}, name="cpu")], [pod(2)], preloaders)
    assert not would_admit_without([gpus], [pod(5)], [pod(8)])
    scoped = quota({GPUS: 4}, {GPUS: 3}, **of_class("high"))
    assert not would_admit_without([scoped], [pod(2, priorityClassName="high")], preloaders)


def test_added_launchers_leave_a_quarter_of_the_tightest_quota():
    cpu, pods = quota({"cpu": 16}, {"cpu": 5}, "cpu"), quota({"pods": 100}, name="pods")
    assert launchers_within([pods, cpu], pod(cpu="2")) == (3, "cpu")
    assert launchers_within([pods, cpu], pod(cpu="10m")) == (75, "pods")
    assert launchers_within([quota({"cpu": 4}, {"cpu": 9})], pod()) == (0, "q")
    assert launchers_within([quota({GPUS: 0}), quota({"pods": 0}, **of_class("x"))], pod()) is None


def test_the_next_requester_is_estimated_from_the_last_one_also_once_stored():
    last = objects.gpu_requester("r", "m", gpus=2)
    anywhere = [{"topologyKey": "zone", "namespaceSelector": {}}]
    last["spec"] |= {
        "priorityClassName": "high",
        "activeDeadlineSeconds": 60,
        "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": anywhere}},
    }
    last["spec"]["containers"][0]["resources"]["limits"]["cpu"] = "3"
    stored = msgspec.json.encode(decode_watched_pod(encoded(last)).pod.placement)
    placement = msgspec.json.decode(stored, type=Placement)
    assert placement.charge(2, claims=False) == charge_of(last)
    del last["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert placement.charge(4, claims=True) == charge_of(last, claimed_gpus=4)
    assert Placement(fraction=0.5).charge(1, claims=False) == Charge()
    assert why_no_preloader([quota({CLAIMED_GPUS: 4})], Placement().charge(4, claims=True), [], [])
