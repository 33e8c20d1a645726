"""The API server admits a preloader's Pod, and charges quotas what we expect it to."""

import pytest

from controller.launcher.preloader_pod import preloader_claim, preloader_pod
from controller.launcher.template import build_template
from controller.model.charges import CLAIMED_GPUS, CLAIMS, GPUS, charge_of
from controller.model.limit_ranges import decode_limit_range
from controller.model.placements import Placement
from controller.model.quotas import decode_quota, would_admit_without
from controller.sandbox import objects
from tests.support.preloader_pods import JOB, OWNER, RUNS
from tests.support.trouble import GPU, namespaced, refusal_of, until_said
from tests.support.waiting import eventually
from tests.unit.builders import ACCELERATORS, config, encoded

STORAGE = "ephemeral-storage"
RANGES = [
    [{"type": "Container", "min": {"cpu": "50m"}}],
    [{"type": "Container", "maxLimitRequestRatio": {"cpu": "1.1", "memory": "1"}}],
    [{"type": "Container", "max": {"cpu": "100m", GPU: "4", STORAGE: "1Gi"}}],
    [
        {"type": "Pod", "min": {"cpu": "2", "memory": "1G", STORAGE: "1Gi"}},
        {"type": "Container", "maxLimitRequestRatio": {"memory": "2", STORAGE: "2"}},
    ],
]


def preloader(claims=False, **given):
    return preloader_pod(JOB, Placement(), OWNER, RUNS, claims=claims, **given)


@pytest.mark.parametrize("limits", RANGES)
async def test_a_preloader_fits_the_limit_ranges_and_gets_no_default_of_theirs(world, limits):
    stored = await world.admin.create(namespaced("LimitRange", "r", spec={"limits": limits}))
    await until_said(lambda: refusal_of(world.admin, preloader()), "per ")
    for claims in (False, True):
        pod = preloader(claims, limit_ranges=[decode_limit_range(encoded(stored))])
        admitted = charge_of(await world.admin.create(pod, dryRun="All"))
        assert admitted == charge_of(pod)
        assert bool(admitted.amount(GPUS)) is not claims


async def test_the_controller_watches_limit_ranges(world):
    await world.start()
    await world.apply(namespaced("LimitRange", "r", spec={"limits": RANGES[0]}))
    ranges = world.controller.engine.cluster.limit_ranges
    await eventually(lambda: list(ranges.get(world.namespace, ())), ["r"])
    await world.admin.delete("LimitRange", "r")
    await eventually(lambda: list(ranges.get(world.namespace, ())), [])


async def test_a_preloader_passes_the_policies_that_its_launchers_pass(world):
    restricted = {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    await world.admin.patch("Namespace", world.namespace, {"metadata": restricted})
    await world.apply(namespaced("ServiceAccount", "launcher"))
    demands = [
        "object.metadata.labels['team'] == 'search'",
        "'app.kubernetes.io/name' in object.metadata.labels",
        "object.metadata.annotations['example.test/cost-center'] == '42'",
        "object.spec.securityContext.fsGroup == 2000",
        "object.spec.containers.all(c, c.securityContext.runAsUser == 1000)",
        "object.spec.imagePullSecrets.exists(s, s.name == 'theirs')",
        "object.spec.serviceAccountName == 'launcher'",
    ]
    pods = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods"],
    }
    here = {"matchLabels": {"kubernetes.io/metadata.name": world.namespace}}
    policy = {
        "matchConstraints": {"resourceRules": [pods], "namespaceSelector": here},
        "validations": [{"expression": each} for each in demands],
    }
    binding = {"policyName": world.namespace, "validationActions": ["Deny"]}
    api = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": world.namespace}}
    await world.apply_until_the_end(
        api | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        api | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    )
    await until_said(lambda: refusal_of(world.admin, preloader()), "ValidatingAdmissionPolicy")
    bare = objects.requester("bare", "n1", "chat")
    await until_said(lambda: refusal_of(world.admin, bare), "PodSecurity")

    launchers = config(
        container={"securityContext": {"runAsUser": 1000}},
        metadata={
            "labels": {"team": "search", "app.kubernetes.io/name": "vllm"},
            "annotations": {"example.test/cost-center": "42"},
        },
        securityContext={"fsGroup": 2000},
        imagePullSecrets=[{"name": "theirs"}],
        serviceAccountName="launcher",
    )
    pod = preloader(template=build_template(launchers, ACCELERATORS))
    admitted = await world.admin.create(pod, dryRun="All")
    assert "volumes" not in admitted["spec"], "it has a token"


def sized(name, requests, limits=None, **fields):
    resources = {"requests": requests, "limits": limits or requests}
    return {"name": name, "image": objects.IMAGE, "resources": resources, **fields}


def gated(name, *containers, **spec):
    spec |= {"containers": list(containers), "schedulingGates": [{"name": "example.test/gate"}]}
    return namespaced("Pod", name, spec=spec)


def scope(name, operator, *values):
    expression = {"scopeName": name, "operator": operator, "values": list(values)}
    return {"scopeSelector": {"matchExpressions": [expression]}}


async def add_quotas(world, specs):
    for name, spec in specs.items():
        await world.apply(namespaced("ResourceQuota", name, spec=spec))

    async def counted():
        items = await world.admin.items("ResourceQuota")
        return all(x["status"].get("used", {}).keys() == x["spec"]["hard"].keys() for x in items)

    await eventually(counted)


async def quotas_of(world):
    return [decode_quota(encoded(each)) for each in await world.admin.items("ResourceQuota")]


async def test_each_quota_is_charged_what_we_compute(world):
    high, runtime = f"{world.namespace}-high", f"{world.namespace}-runtime"
    overhead = {"podFixed": {"cpu": "7m", STORAGE: "3Mi"}}
    await world.apply_until_the_end(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 1}
        | {"metadata": {"name": high}}
    )
    runtimes = "/apis/node.k8s.io/v1/runtimeclasses"
    body = {"metadata": {"name": runtime}, "handler": "x", "overhead": overhead}
    await world.admin.client.request("POST", runtimes, body)
    # A quota on these refuses a Pod that does not give them.
    compute = dict.fromkeys(["cpu", "limits.cpu", "requests.memory", "limits.memory"], "1Ti")
    others = [STORAGE, f"limits.{STORAGE}", "hugepages-2Mi", GPUS, "count/pods", CLAIMS]
    counts = {"hard": {"pods": "100", CLAIMS: "100"}}
    scopes = ["Terminating", "NotTerminating", "BestEffort", "NotBestEffort"]
    await add_quotas(
        world,
        {
            "compute": {"hard": compute, "scopes": ["NotBestEffort"]},
            "others": {"hard": dict.fromkeys([*others, CLAIMED_GPUS], "1Ti")},
            **{name.lower(): counts | {"scopes": [name]} for name in scopes},
            "across": counts | scope("CrossNamespacePodAffinity", "Exists"),
            "in": counts | scope("PriorityClass", "In", high),
            "not-in": counts | scope("PriorityClass", "NotIn", high),
            "classless": counts | scope("PriorityClass", "DoesNotExist"),
        },
    )
    small, large = {"cpu": "100m", "memory": "1Mi"}, {"cpu": "3", "memory": "1Gi"}
    across = {"weight": 1, "podAffinityTerm": {"topologyKey": "zone", "namespaces": ["other"]}}
    sent = [
        gated("bare", {"name": "a", "image": objects.IMAGE}, runtimeClassName=runtime),
        gated("two", sized("a", small, large), sized("b", small | {GPU: "2", STORAGE: "5Mi"})),
        gated(
            "sidecar",
            sized("a", small | {"hugepages-2Mi": "4Mi"}),
            initContainers=[sized("b", small, restartPolicy="Always"), sized("c", large)],
            priorityClassName=high,
            activeDeadlineSeconds=600,
        ),
        gated(
            "whole",
            sized("a", small),
            resources={"requests": {"cpu": "1", "memory": "2Mi"}, "limits": large},
            runtimeClassName=runtime,
            affinity={
                "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [across]}
            },
        ),
    ]
    try:
        charges = [charge_of(await world.admin.create(pod)) for pod in sent]
    finally:
        await world.admin.client.request("DELETE", f"{runtimes}/{runtime}")
    claiming = preloader(claims=True)
    # The garbage collector would delete a Pod whose owner does not exist.
    del claiming["metadata"]["ownerReferences"]
    charges.append(charge_of(await world.admin.create(claiming), claimed_gpus=JOB.gpus))
    await world.admin.create(preloader_claim(JOB, aimed=False))

    async def differences():
        return {
            (quota.name, limit.name): limit.used - sum(quota.amounts(limit, charges))
            for quota in await quotas_of(world)
            for limit in quota.resources
            if not limit.used or limit.used != sum(quota.amounts(limit, charges))
        }

    await eventually(differences, {})


async def test_we_foresee_which_requester_a_preloaders_share_keeps_out(world):
    await add_quotas(world, {"q": {"hard": {"limits.cpu": "4", GPUS: "4"}}})
    pod = preloader()
    del pod["metadata"]["ownerReferences"]
    holder = charge_of(await world.admin.create(pod))
    asks = [("3750m", 2), ("3751m", 0), ("4", 4), ("1", 3), ("4001m", 1), ("1", 5)]
    requesters = [gated("r", sized("a", {"cpu": cpu, GPU: str(gpus)})) for cpu, gpus in asks]

    async def admitted():
        return [not await refusal_of(world.admin, each) for each in requesters]

    await eventually(admitted, [True, False, False, False, False, False])
    quotas = await quotas_of(world)
    foreseen = [would_admit_without(quotas, [charge_of(each)], [holder]) for each in requesters]
    assert foreseen == [False, True, True, True, False, False]
    await world.admin.delete("Pod", JOB.name, gracePeriodSeconds=0)
    await eventually(admitted, [True, *foreseen[1:]])
