"""What `steer` prints, through kubectl and kustomize, and what `models` then shows."""

import json
from functools import partial

import pytest
import yaml
from click.testing import CliRunner

from controller.cli.demo.command import launcher_for
from controller.cli.main import main
from controller.sandbox import objects
from controller.sandbox.admin import connect
from controller.sandbox.binder import Binder
from tests.support.commands import report
from tests.support.launchers import binder_running, give_a_sleeper
from tests.support.waiting import eventually

LONG = "a" * 45 + "." + "b" * 207
ODD = "1e3"
APPLY = ("apply", "--server-side", "--field-manager=steer", "--force-conflicts", "-f", "-")


def steer(*arguments):
    result = CliRunner().invoke(main, ["steer", *arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


def workload(name, model, kind="Deployment"):
    pod, labels = objects.gpu_requester(name, model), {"app": name}
    metadata = {"labels": labels, "annotations": pod["metadata"]["annotations"]}
    template = {"metadata": metadata, "spec": pod["spec"]}
    spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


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

    words = (ODD, f"{LONG}=replicaset/a.b", "--dra", "--gpus=2", "-n", world.namespace)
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
    await world.apply(workload("long", LONG), workload(ODD, ODD))
    await world.set_count(1)
    words = (f"{LONG}=Deployment/long", ODD, "--dra", "-n", world.namespace)
    resources = steer(*words, "-o", "resources")

    async def selectors():
        classes = await world.admin.items("DeviceClass")
        return {objects.name_of(each): each["spec"].get("selectors") for each in classes}

    try:
        await kubectl(world, *APPLY, stdin=steer(*words))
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
            for apply in (APPLY, ("apply", "-f", "-"), ("apply", "-f", "-")):
                await kubectl(world, *apply, stdin=resources)
                assert await selectors() == written
            second = await serve(world, binder, template, "second")
            (claim,) = await world.admin.items("ResourceClaim")
        assert (second.path, second.launcher) == ("hot", first.launcher)
        assert claim["status"]["allocation"]["devices"]["results"][0]["request"] == "gpu/asleep"
    finally:
        await world.kubectl("delete", "-f", "-", stdin=resources)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["Chat\n- x"], "not the name of an InferenceServerConfig"),
        (["chat=Pod/x"], "is not KIND/NAME"),
        (["chat", "code=Deployment/chat"], "given for both chat and code"),
        (["chat", "--dra"], "--dra needs the models' namespace"),
        (["chat", "-o", "resources"], "needs --dra"),
        (["chat", "--gpus=0"], "--gpus"),
    ],
)
def test_steer_names_bad_input(arguments, words):
    result = CliRunner().invoke(main, ["steer", *arguments])
    assert (result.exit_code, result.stdout, words in result.stderr) == (2, "", True)


async def test_models_shows_sleepers_their_reach_and_unknown_contents(world):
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
