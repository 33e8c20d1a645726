"""What a requester holds or waits for, and whether a node's GPUs are whole."""

import pytest

from controller.model.pods import decode_watched_pod
from controller.model.quantity import UNIT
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
