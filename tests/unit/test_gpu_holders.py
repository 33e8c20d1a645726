"""What a requester holds or waits for, and whether a node's GPUs are whole."""

import gc
import tracemalloc

import msgspec
import pytest

from controller.model import names
from controller.model.pods import decode_watched_pod
from controller.model.quantity import UNIT
from controller.model.sharing import BoundedCache
from controller.sandbox import objects
from tests.unit.builders import encoded, node

GPU, GKE = "nvidia.com/gpu", "cloud.google.com/gke-"
SINGLE = {"nvidia.com/mig.strategy": "single"}


@pytest.mark.parametrize(
    ("labels", "shares", "whole"),
    [
        ({}, 1, True),
        (SINGLE | {f"{GPU}.product": "NVIDIA-H100-80GB-HBM3", f"{GPU}.count": "8"}, 1, True),
        (SINGLE | {f"{GPU}.product": "NVIDIA-H100-MIG-1g.10gb", f"{GPU}.count": "2"}, 1, False),
        ({f"{GPU}.replicas": "4"}, 4, False),
        ({f"{GPU}.replicas": "1", f"{GPU}.count": "2"}, 4, False),
        ({f"{GKE}gpu-sharing-strategy": "mps", f"{GKE}max-shared-clients-per-gpu": "2"}, 2, False),
        ({f"{GKE}gpu-sharing-strategy": "time-sharing"}, 1, False),
        ({f"{GKE}max-shared-clients-per-gpu": "2"}, 1, True),
        ({f"{GKE}gpu-partition-size": "1g.5gb", f"{GPU}.count": "2"}, 1, False),
    ],
)
def test_shared_and_partitioned_gpus_are_not_whole(labels, shares, whole):
    decoded = node(resources={GPU: "8"}, labels=labels)
    assert (decoded.shares_per_gpu, decoded.has_whole_gpus) == (shares, whole)


def test_a_requester_has_its_requests_and_says_whether_it_has_claims():
    plain = decode_watched_pod(encoded(objects.gpu_requester("r", "m", gpus=2))).pod
    claiming = decode_watched_pod(encoded(objects.gpu_requester("r", "m", claim_template="t"))).pod
    assert (dict(plain.requests)[GPU], plain.has_claims) == (2 * UNIT, False)
    assert (GPU in dict(claiming.requests), claiming.has_claims) == (False, True)


@pytest.mark.parametrize(
    ("reason", "gates", "unschedulable"),
    [
        ("Unschedulable", [], True),
        ("SchedulerError", [], False),
        ("SchedulingGated", [{"name": "kueue.x-k8s.io/admission"}], False),
        ("Unschedulable", [{"name": "kueue.x-k8s.io/admission"}], False),
    ],
)
def test_a_requester_is_unschedulable_only_if_the_scheduler_failed(reason, gates, unschedulable):
    pod = objects.gpu_requester("r", "m")
    pod["spec"]["schedulingGates"] = gates
    pod["status"] = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": reason}]}
    assert decode_watched_pod(encoded(pod)).unschedulable is unschedulable


def limits(amounts):
    return {"containers": [{"resources": {"limits": amounts}}]}


@pytest.mark.parametrize(
    ("spec", "annotations", "held"),
    [
        ({}, {}, 0),
        (limits({"example.test/thing": 3}), {}, 0),
        (limits({GPU: 2, "nvidia.com/gpumem": 4096}), {}, 2),
        (limits({"nvidia.com/gpu.shared": 1}), {}, 1),
        ({"resourceClaims": [{"name": "gpu"}]}, {}, 3),
        ({"schedulerName": "kai-scheduler"}, {"gpu-fraction": "0.5"}, 3),
        ({"schedulerName": "default-scheduler"}, {"gpu-fraction": "0.5"}, 0),
    ],
)
def test_an_annotation_counts_only_for_the_gpus_that_its_pod_can_hold(spec, annotations, held):
    pod = objects.requester("r", "n1", "m")
    pod["spec"] |= spec
    pod["metadata"]["annotations"] |= annotations | {names.ACCELERATORS: "a,b,c"}
    requester = decode_watched_pod(encoded(pod))
    assert (requester.gpus, requester.placement.gpus) == (("a", "b", "c")[:held], held)
    assert requester.placement.shares_gpus is bool(annotations and held)


def bloated(number, size):
    """A requester in which each part that a Placement keeps has `size` entries of its own."""
    keys = [f"example.test/k{number}-{each}" for each in range(size)]
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in keys]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    pod = objects.requester("r", "n1", "m")
    pod["spec"] |= limits(dict.fromkeys(keys, "1")) | {
        "tolerations": [{"key": key, "operator": "Exists"} for key in keys],
        "nodeSelector": dict.fromkeys(keys, "x"),
        "affinity": {"nodeAffinity": required},
        "schedulerName": "".join(keys),
    }
    return encoded(pod)


def test_nothing_large_outlives_a_requester():
    pods = [bloated(number, 1500) for number in range(3)]
    # It keeps their names interned, so that the table of those cannot grow meanwhile.
    earlier = decode_watched_pod(bloated(0, 1))
    tracemalloc.start()
    try:
        placements = [decode_watched_pod(pod).placement for pod in pods]
        gc.collect()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(msgspec.json.encode(placements)) < 5000
    assert placements[0].tolerations[0] == earlier.placement.tolerations[0]
    # The cache of resource names is full now.
    assert kept < 600_000


def test_an_ordinary_placement_is_whole_and_shared():
    first, second = (decode_watched_pod(bloated(0, 20)).placement for _ in range(2))
    assert first is second
    assert len(first.tolerations) == len(first.node_selector) == len(first.node_terms) == 20


def test_a_cache_forgets_once_it_holds_a_mebibyte():
    calls = []
    cache = BoundedCache(calls.append)
    for key in ("a", "a", *(f"{each:>10000}" for each in range(110)), "a"):
        cache(key)
    assert calls.count("a") == 2
