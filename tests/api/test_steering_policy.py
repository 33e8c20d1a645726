"""The chart's admission policy, and the README's way to a hot start."""

import re

import pytest

from controller.model.affinity import PREFERRED
from controller.sandbox import objects
from tests.support.chart import CHART, helm, install, rendered, the
from tests.support.commands import report
from tests.support.launchers import binder_running
from tests.support.preloading import harm_done
from tests.support.steering import OWN_TERM
from tests.support.waiting import eventually

ON = {"steeringPolicy": {"enabled": True}}


async def admitted(admin, model, affinity=None, **notes):
    pod = objects.gpu_requester("p", model)
    pod["metadata"]["annotations"] |= {objects.OURS + k: v for k, v in notes.items()}
    pod["spec"]["affinity"] = affinity
    return (await admin.create(pod, dryRun="All"))["spec"].get("affinity")


async def test_it_adds_our_terms_to_a_requesters_own_and_never_fails_a_create(world):
    admin, ours = world.admin, objects.steering_affinity("chat")
    items = await rendered(world.namespace, **ON)
    await world.apply_until_the_end(*(x for x in items if x["kind"].startswith("Mutating")))
    await eventually(lambda: admitted(admin, "chat"), ours)
    own = {"podAffinity": {PREFERRED: [OWN_TERM]}, "podAntiAffinity": {}, "nodeAffinity": {}}
    found = await admitted(admin, "chat", own)
    assert found["podAffinity"][PREFERRED].pop(0) == OWN_TERM
    assert found == ours | {"nodeAffinity": {}}
    assert await admitted(admin, "code", ours) == ours
    assert await admitted(admin, "a" * 63) == objects.steering_affinity("a" * 63)
    for model in ("a" * 64, "", "Chat!", "x' + 'y", "a/b", "chat\n", "chat."):
        assert await admitted(admin, model) is None
    assert await admitted(admin, "chat", steer="false") is None
    assert await admitted(await world.another_namespace(), "chat") is None


@pytest.mark.parametrize(
    ("flags", "version"),
    [
        ((), None),
        (("--api-versions=admissionregistration.k8s.io/v1/MutatingAdmissionPolicy",), "v1"),
        (("--set=steeringPolicy.enabled=true", "--kube-version=1.36.0"), "v1"),
    ],
)
async def test_the_chart_uses_the_version_that_the_cluster_has(flags, version):
    text = (await helm("template", "x", CHART, *flags)).stdout
    found = re.findall(r"k8s.io/(\w+)\nkind: MutatingAdmissionPolicy\n", text)
    assert (found, "kind: Deployment" in text) == ([version] if version else [], True)


async def test_the_readmes_example_starts_hot_the_first_time_with_the_chart(world):
    kubeconfig = world.plane.api.kubeconfig(namespace=world.namespace)
    notes = await helm("install", "x", CHART, "--dry-run=server", f"--kubeconfig={kubeconfig}")
    assert "v1beta1\nkind: MutatingAdmissionPolicy" in notes.stdout, notes.stderr
    assert "An admission policy steers" in notes.stdout
    await world.add_nodes("n1", "n2", resources={objects.GPU: 2})
    for name in ("n1", "n2"):
        taints = [{"key": objects.GPU, "value": "present", "effect": "NoSchedule"}]
        await world.admin.patch("Node", name, {"spec": {"taints": taints}})
    items, start = await install(world, **ON)
    start()
    path = re.search(
        r"apply.* -f (manifests/examples/\S+)", (CHART.parents[1] / "README.md").read_text()
    )
    async with binder_running(world, serves_http=True) as binder:
        applied = await world.kubectl("apply", "-f", CHART.parents[1] / path[1])
        assert applied.returncode == 0, applied.stderr
        await eventually(lambda: world.admin.items("ConfigMap"))
        waited = await world.cli("status", "--wait", "--timeout=90s")
        assert (waited.returncode, "2 of 2 spares held" in waited.stdout) == (0, True), waited
        assert "Warning" not in waited.stdout
        for name in ("chat", "code"):
            await eventually(
                lambda name=name: world.admin.items("Pod", f"next.{objects.OURS}{name}")
            )
            template = (await world.admin.get("Deployment", name))["spec"]["template"]
            template["metadata"]["name"] = name
            await world.admin.create({"apiVersion": "v1", "kind": "Pod", **template})
        await eventually(lambda: [each.path for each in binder.starts], ["hot", "hot"])
        assert harm_done(binder) == []
    assert the(items, "PriorityClass")["preemptionPolicy"] == "Never"


async def test_status_names_workloads_that_are_not_steered_or_are_steered_astray(world):
    await world.warm_pool(1)
    pods = [objects.gpu_requester(name, "chat") for name in ("plain", "astray", "right", "out")]
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "plain", "controller": True}
    pods[0]["metadata"]["ownerReferences"] = [owner | {"uid": "1", "apiVersion": "example.test/v1"}]
    pods[1]["spec"]["affinity"] = objects.steering_affinity("code")
    pods[2]["spec"]["affinity"] = objects.steering_affinity("chat")
    pods[3]["metadata"]["annotations"][objects.OURS + "steer"] = "false"
    for pod in pods:
        await world.admin.create(pod)
    warnings = (await report(world, "status"))["warnings"]
    assert [each.partition(":")[0].partition(";")[0] for each in warnings if "steer" in each] == [
        "StatefulSet/plain is not steered to its model's sleepers",
        "Pod/astray serves chat, and is steered to code",
    ]
