"""The chart's admission policy, and the README's way to a hot start."""

import re
from functools import partial

import pytest
import yaml

from controller.model.affinity import PREFERRED
from controller.sandbox import objects
from controller.sandbox.vllm import QWEN_7B
from tests.support.chart import CHART, helm, install, rendered, the
from tests.support.commands import report
from tests.support.launchers import binder_running
from tests.support.loads import add_node, spare_nodes
from tests.support.preloading import harm_done
from tests.support.steering import OWN_TERM, steer
from tests.support.waiting import eventually

ON = {"steeringPolicy": {"enabled": True}}
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "nvidia",
}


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


async def test_helms_notes_say_that_the_policy_steers(world):
    kubeconfig = world.plane.api.kubeconfig(namespace=world.namespace)
    notes = await helm("install", "x", CHART, "--dry-run=server", f"--kubeconfig={kubeconfig}")
    assert "v1beta1\nkind: MutatingAdmissionPolicy" in notes.stdout, notes.stderr
    assert "An admission policy steers" in notes.stdout


async def is_steered_to_a_spare(world, name, dra):
    if not dra:
        return await spare_nodes(world, name)
    device_class = await world.admin.get("DeviceClass", f"asleep.{world.namespace}.{name}")
    return "GPU-" in str(device_class) and await world.admin.items("Pod", objects.ASLEEP + name)


@pytest.mark.parametrize("dra", [False, True])
async def test_the_quickstarts_models_start_hot_the_first_time_with_real_sizes(world, dra):
    world.hardware.sizes |= dict.fromkeys(("chat", "code"), QWEN_7B)
    await world.add_nodes("no-gpu")
    for name in ("n1", "n2"):
        await add_node(world, name, 2, dra=dra)
        taints = [{"key": objects.GPU, "value": "present", "effect": "NoSchedule"}]
        await world.admin.patch("Node", name, {"spec": {"taints": taints}})
    items, start = await install(
        world, **ON, **({"settings": {"steer-devices": True}} if dra else {})
    )
    start()
    path = CHART.parent / f"examples/quickstart{'-dra' if dra else ''}.yaml"
    text = path.read_text()
    if dra:
        text = steer("-f", str(path), "--dra", "-n", world.namespace)
        classes = (x for x in yaml.safe_load_all(text) if x and x["kind"] == "DeviceClass")
        await world.apply_until_the_end(objects.device_class(), RUNTIME_CLASS, *classes)
    async with binder_running(world, serves_http=True) as binder:
        applied = await world.kubectl("apply", "-f", "-", stdin=text)
        assert applied.returncode == 0, applied.stderr
        await eventually(lambda: world.admin.items("ConfigMap"))
        waited = await world.cli("status", "--wait", "--timeout=90s")
        assert (waited.returncode, "2 of 2 spares" in waited.stdout) == (0, True), waited.stdout
        assert "Warning" not in waited.stdout
        for number, name in enumerate(("chat", "code")):
            await eventually(partial(is_steered_to_a_spare, world, name, dra))
            template = (await world.admin.get("Deployment", name))["spec"]["template"]
            template["metadata"]["name"] = f"{name}-{number}"
            await world.admin.create({"apiVersion": "v1", "kind": "Pod", **template})
            await eventually(lambda: len(binder.starts), number + 1)
        assert [each.path for each in binder.starts] == ["hot"] * 2
        assert (harm_done(binder), world.hardware.failures) == ([], [])
    assert (await world.counts()).keys() == {"n1", "n2"}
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
