"""What `steer` prints, through kubectl and kustomize, and what `models` then shows."""

import json
import re
import sys
from functools import partial
from pathlib import Path

import yaml

from controller.allocation.device_offers import selecting
from controller.cli.demo.command import launcher_for
from controller.sandbox import objects
from controller.sandbox.admin import connect
from controller.sandbox.binder import Binder
from scripts import render_install
from tests.support.chart import CHART
from tests.support.commands import report
from tests.support.launchers import binder_running, give_a_sleeper
from tests.support.steering import steer, workload
from tests.support.waiting import eventually
from tests.support.world import run_program

LONG = "a" * 45 + "." + "b" * 207
ODD = "1e3"
APPLY = ("apply", "--server-side", "--field-manager=steer", "--force-conflicts", "-f", "-")


async def kubectl(world, *arguments, **extras):
    result = await world.kubectl(*arguments, **extras)
    assert result.returncode == 0, result.stderr
    return result.stdout


async def template_of(world, name):
    return yaml.safe_load(await kubectl(world, "get", name, "-o", "json"))["spec"]["template"]


async def serve(world, binder, template, name, **spec):
    """Creates a Pod as the workload's controller would, and returns the binder's record of it."""
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": template["spec"] | spec}
    await world.admin.create(pod | {"metadata": template["metadata"] | {"name": name}})
    return await eventually(lambda: next((x for x in binder.starts if x.requester == name), None))


async def test_kubectl_patch_and_kustomize_take_what_it_prints(world, tmp_path):
    items = [workload(ODD, ODD), workload("a.b", LONG, "ReplicaSet"), workload("a-b", "other")]
    await world.apply(items[0])
    (tmp_path / "patch.yaml").write_text(steer(ODD))
    await kubectl(world, "patch", "deployment", ODD, f"--patch-file={tmp_path}/patch.yaml")
    patched = await template_of(world, f"deployment/{ODD}")
    assert patched["spec"]["affinity"] == objects.steering_affinity(ODD)

    words = (
        ODD,
        f"{LONG}=replicaset/a.b",
        "--dra",
        "--gpus=2",
        "--container=inference-server",
        "-n",
        world.namespace,
    )
    (tmp_path / "steer").mkdir()
    (tmp_path / "steer/kustomization.yaml").write_text(steer(*words, "-o", "kustomize"))
    (tmp_path / "dra.yaml").write_text(steer(*words, "-o", "resources"))
    (tmp_path / "apps.yaml").write_text("\n---\n".join(map(json.dumps, items)))
    overlay = {"namespace": world.namespace, "components": ["steer"]}
    overlay["resources"] = ["apps.yaml", "dra.yaml"]
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    built = await kubectl(world, "apply", "-k", tmp_path, "--dry-run=server", "-o", "json")
    built = json.loads(built)["items"]
    pods = {
        x["metadata"]["name"]: x["spec"]["template"]["spec"]
        for x in built
        if "apps" in x["apiVersion"]
    }
    claims = {x["metadata"]["name"] for x in built if x["kind"] == "ResourceClaimTemplate"}
    assert "affinity" not in pods.pop("a-b")
    assert {x["resourceClaims"][0]["resourceClaimTemplateName"] for x in pods.values()} == claims
    assert len(claims) == 2
    for pod in pods.values():
        (server,) = pod["containers"]
        assert server["image"] and server["resources"]["limits"] == {objects.GPU: "0"}


async def test_dra_leads_a_returning_model_to_its_gpu_and_survives_a_new_apply(world):
    await world.add_nodes("n1", "n2")
    for node in ("n1", "n2"):
        await world.kubelet.publish_gpus(node, 4)
    await world.apply_until_the_end(objects.device_class())
    await world.apply(objects.config("vllm", annotations={"steer": "true"}))
    await world.apply(objects.server_config(LONG, "vllm"), objects.server_config(ODD, "vllm", 8006))
    manifests = "\n---\n".join(map(json.dumps, (workload("long", LONG), workload(ODD, ODD))))
    await kubectl(world, "apply", "-f", "-", stdin=manifests)
    await world.set_count(1)
    resources = steer("-f", "-", "--dra", "-n", world.namespace, stdin=manifests)

    async def selectors():
        classes = await world.admin.items("DeviceClass")
        return {objects.name_of(each): each["spec"].get("selectors") for each in classes}

    try:
        await kubectl(world, "apply", "-f", "-", stdin=resources)
        await world.start(steer_devices=True)
        await eventually(world.ready, {"n1": 1, "n2": 1})
        template = await template_of(world, "deployment/long")
        async with (
            connect(world.plane.api.kubeconfig("binder"), world.namespace) as admin,
            Binder(admin, launcher_for).running() as binder,
        ):
            first = await serve(
                world, binder, template, "first", nodeSelector={objects.HOSTNAME: "n2"}
            )
            await world.admin.delete("Pod", "first")

            async def offered():
                found = await selectors()
                return any("GPU-" in str(x) for name, x in found.items() if "asleep" in name)

            async def claims():
                return len(await world.admin.items("ResourceClaim"))

            await eventually(offered)
            await eventually(claims, 0)
            await world.stop()
            written = await selectors()
            for _ in range(2):
                await kubectl(world, "apply", "-f", "-", stdin=resources)
                assert await selectors() == written
            second = await serve(world, binder, template, "second")
            (claim,) = await world.admin.items("ResourceClaim")
        assert (second.path, second.launcher) == ("hot", first.launcher)
        assert claim["status"]["allocation"]["devices"]["results"][0]["request"] == "gpu/asleep"
    finally:
        await world.kubectl("delete", "-f", "-", stdin=resources)


async def test_a_patch_cannot_take_over_a_workload_through_an_apply(world):
    manifest = json.dumps(workload("chat", "chat"))
    await kubectl(world, "apply", "-f", "-", stdin=manifest)
    assert (await world.kubectl(*APPLY, stdin=steer("chat"))).returncode == 1
    for text in (steer("-f", "-", stdin=manifest), manifest) * 2:
        await kubectl(world, "apply", "-f", "-", stdin=text)
        assert ("affinity" in (await template_of(world, "deployment/chat"))["spec"]) == (
            text != manifest
        )


async def test_the_changelogs_repair_frees_a_workload_that_an_apply_took_over(world):
    manifest = json.dumps(workload("chat", "chat"))
    await kubectl(world, "apply", "-f", "-", stdin=manifest)
    # What release 0.2.0 printed, cut short.
    server = {"name": "inference-server", "resources": {"claims": [{"name": "gpu"}]}}
    claims = [{"name": "gpu", "resourceClaimTemplateName": "chat"}]
    patch = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "chat"}}
    patch["spec"] = {"template": {"spec": {"containers": [server], "resourceClaims": claims}}}
    await kubectl(world, *APPLY, stdin=json.dumps(patch))
    await kubectl(world, "apply", "-f", "-", stdin=manifest)
    (damaged,) = (await template_of(world, "deployment/chat"))["spec"]["containers"]
    assert damaged["resources"].keys() >= {"claims", "limits"}

    steered = steer("-f", "-", "--dra", "-n", world.namespace, stdin=manifest)
    await kubectl(world, "replace", "--save-config", "-f", "-", stdin=manifest)
    try:
        for _ in range(2):
            await kubectl(world, "apply", "-f", "-", stdin=steered)
        pod = (await template_of(world, "deployment/chat"))["spec"]
        assert len(pod["resourceClaims"]) == 1 and objects.GPU not in str(pod["containers"])
    finally:
        await world.kubectl("delete", "-f", "-", stdin=steered)


async def test_helm_takes_it_as_a_post_renderer(tmp_path):
    page = (CHART.parents[1] / "docs/hot-starts.md").read_text()
    (plugin,) = re.findall(r"```yaml\n(# steer/plugin.yaml.*?)```", page, re.DOTALL)
    files = {
        "plugins/steer/plugin.yaml": plugin,
        "chart/Chart.yaml": "{apiVersion: v2, name: models, version: 1.0.0}",
        "chart/templates/chat.yaml": yaml.safe_dump(workload("chat", "chat")),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    variables = f"HELM_PLUGINS={tmp_path}/plugins", f"PATH={Path(sys.executable).parent}"
    arguments = "template", tmp_path / "chart", "--post-renderer=steer"
    result = await run_program("env", *variables, await render_install.helm(), *arguments)
    assert result.returncode == 0, result.stderr
    affinity = yaml.safe_load(result.stdout)["spec"]["template"]["spec"]["affinity"]
    assert affinity == objects.steering_affinity("chat")


async def test_a_steered_claim_schedules_whatever_attributes_the_driver_publishes(world):
    await world.add_nodes("n1")
    devices = objects.resource_slice("n1", 1)
    del devices["spec"]["devices"][0]["attributes"]
    any_device = objects.device_class()
    any_device["spec"]["selectors"] = [{"cel": {"expression": "device.driver == 'gpu.nvidia.com'"}}]
    pod = json.dumps(objects.gpu_requester("p", "chat"))
    *needed, pod = yaml.safe_load_all(steer("-f", "-", "--dra", "-n", world.namespace, stdin=pod))
    needed[1]["spec"]["selectors"] = [{"cel": {"expression": selecting(["GPU-1"])}}]
    await world.apply_until_the_end(devices, any_device, *needed)
    await world.admin.create(pod)

    async def node():
        return (await world.admin.get("Pod", "p"))["spec"].get("nodeName")

    await eventually(node, "n1")


async def test_models_shows_sleepers_their_reach_and_unknown_contents(world):
    world.kubelet.lowest_gpu_first = True
    steered = objects.config("vllm", annotations={"steer": "true"})
    await world.warm_pool(1, ("n1", "n2"), config=steered)
    await world.apply(objects.server_config("code", "vllm", 8006))
    (holder,), (stranger,) = await world.names("n1"), await world.names("n2")
    async with binder_running(world):
        await world.request("first")
        await eventually(partial(world.admin.items, "Pod", objects.FMA + "sleeping=false"))
        await world.admin.delete("Pod", "first")
        await eventually(partial(world.admin.items, "Pod", objects.ASLEEP + "chat"))
        await give_a_sleeper(world, stranger)
        await world.settle()
        found = await report(world, "models")
        chat, code = found["models"]
        (sleeper,) = chat["sleepers"]
        assert (sleeper["launcher"], sleeper["gpus"]) == (holder, [objects.gpu_uuid("n1", 0)])
        assert chat["reachable"] and chat["lastUsed"]
        assert (code["name"], code["reachable"], code["lastUsed"]) == ("code", False, None)
        assert [each["launcher"] for each in found["unknown"]] == [stranger]

        await world.request("second", model="code")
        await eventually(partial(world.admin.items, "Pod", objects.FMA + "sleeping=false"))

        async def rows():
            lines = (await world.cli("models")).stdout.splitlines()
            return [each.split()[:2] for each in lines[1:3]] == [
                ["chat", "asleep"],
                ["code", "serving"],
            ] and lines

        lines = await eventually(rows)
    assert lines[1].endswith("no: its launcher is bound")
    assert "UNKNOWN CONTENTS" in lines[-2] and stranger in lines[-1]
