"""Our own CRDs: what they show, and that they store what FMA's store."""

import json

import pytest

from cache.errors import ApiError
from controller.cli.demo.command import launcher_for
from controller.cli.files.manifests import Manifest
from controller.engine.writes import QueueName
from controller.sandbox.admin import our_crds, read_manifests
from controller.sandbox.objects import annotation, config, policy
from tests.support.reference import REFERENCE, needs_reference
from tests.support.waiting import eventually
from tests.support.world import CONFIG, POLICY
from tests.unit.test_vectors import PODS

EVERY_DEFAULT = config(
    "all-defaults",
    container={
        "ports": [{"containerPort": 1}],
        "startupProbe": {"grpc": {"port": 1}},
        "env": [
            {"name": "a", "valueFrom": {"fileKeyRef": {"key": "k", "path": "p", "volumeName": "v"}}}
        ],
    },
    volumes=[
        {"name": "a", "azureDisk": {"diskName": "d", "diskURI": "u"}},
        {"name": "b", "iscsi": {"iqn": "i", "lun": 0, "targetPortal": "t"}},
        {"name": "c", "rbd": {"image": "i", "monitors": []}},
        {"name": "d", "scaleIO": {"gateway": "g", "system": "s", "secretRef": {}}},
        {
            "name": "e",
            "ephemeral": {"volumeClaimTemplate": {"metadata": {"labels": {"a": "b"}}, "spec": {}}},
        },
    ],
)


async def test_kubectl_shows_the_counts_and_can_wait_for_ready(our_world):
    world = our_world
    bound = min(await world.warm_pool(2, ("n1", "n2")))
    await world.bind(bound, {"metadata": {"uid": "uid", "name": "r1"}})
    assert (await world.kubectl("wait", "--for=condition=Ready", "lpp/pool")).returncode == 0

    async def table(kind):
        return [line.split()[:6] for line in (await world.kubectl("get", kind)).stdout.splitlines()]

    header = ["NAME", "NODES", "WANTED", "READY", "BOUND", "UP-TO-DATE"]
    await eventually(lambda: table("lpp"), [header, ["pool", "2", "4", "4", "1", "4"]])
    await eventually(lambda: table("lcfg"), [header, ["vllm", "2", "4", "4", "1", "4"]])

    await world.apply(config("vllm", "example.test/launcher:missing"))
    await eventually(lambda: table("lpp"), [header, ["pool", "2", "4", "1", "1", "3"]])
    waited = await world.kubectl("wait", "--for=condition=Ready", "lpp/pool", "--timeout=0")
    assert waited.returncode == 1
    assert len(json.dumps(await world.status())) < 700


async def test_a_new_generation_is_never_ready_on_the_strength_of_the_old(our_world):
    await our_world.warm_pool(1)
    our_world.kubelet.starting = False
    await our_world.set_count(2)
    status = await our_world.status()
    assert (status["wanted"], status["conditions"][0]["status"]) == (2, "False")


async def test_status_is_written_at_most_once_in_an_interval_and_not_at_rest(our_world):
    world = our_world
    await world.warm_pool(1, status_interval=1000)

    def patches():
        return len(world.calls("patch", "launcherpopulationpolicies/status"))

    for _ in range(6):
        await world.after(250)
    assert (await world.status())["ready"] == 1
    before = patches()
    for count in (2, 3, 4):
        await world.set_count(count)
        await eventually(world.ready, {"n1": count})
        await world.after(260)
    assert patches() <= before + 1
    for _ in range(6):
        await world.after(250)
    assert (await world.status())["ready"] == 4
    settled = patches()
    for _ in range(6):
        await world.after(250)
    assert patches() == settled


@pytest.mark.parametrize(("others", "least", "most"), [("vllm", 5, 15), ("quiet", 0, 3)])
async def test_counts_wait_longer_only_while_many_statuses_change_and_conditions_never_do(
    our_world, others, least, most
):
    world = our_world
    wanted = {others: 2 if others == "vllm" else 0}
    await world.apply(config("quiet"), *(policy(f"p{number}", wanted) for number in range(30)))
    first, second = await world.warm_pool(2, status_interval=1000)

    async def intervals_until(is_written):
        for quarters in range(1, 100):
            await world.after(250)
            await eventually(lambda: not world.is_writing(*QueueName))
            if is_written((await world.admin.get(POLICY, "pool")).get("status", {})):
                return quarters / 4
        raise AssertionError("the status was not written")

    await intervals_until(lambda status: status.get("ready") == 2)
    for _ in range(4):
        await world.after(5000)
    await world.bind(first, {"metadata": {"uid": "1", "name": "r1"}})
    assert await intervals_until(lambda status: status["bound"] == 1) < 3
    await world.bind(second, {"metadata": {"uid": "2", "name": "r2"}})
    assert least < await intervals_until(lambda status: status["bound"] == 2) < most
    world.kubelet.starting = False
    await world.finish(first)
    assert await intervals_until(lambda status: status["conditions"][0]["status"] == "False") < 3


async def test_a_status_that_someone_else_overwrites_is_put_right(our_world):
    await our_world.warm_pool(1)

    async def ready():
        return (await our_world.status())["ready"]

    await eventually(ready, 1)
    await our_world.after(100)
    await our_world.admin.patch(POLICY, "pool", {"status": {"ready": 7}}, "status")
    await eventually(ready, 1)


async def test_a_kept_claim_is_a_warning_and_not_an_error(our_world):
    await our_world.add_nodes("n1", resources={"amd.com/gpu": 2})
    await our_world.apply(config("vllm", container={"resources": {"limits": {"amd.com/gpu": 1}}}))
    await our_world.set_count(1)
    await our_world.start()
    await eventually(our_world.ready, {"n1": 1})
    status = await our_world.status(CONFIG, "vllm")
    assert "keeps its claim on amd.com/gpu" in status["warnings"][0]
    assert "errors" not in status


async def test_a_policy_may_name_a_config_twice(our_world):
    await our_world.warm_pool(1)
    twice = [{"launcherConfigName": "vllm", "launcherCount": count} for count in (3, 2)]
    await our_world.admin.patch(POLICY, "pool", {"spec": {"countForLauncher": twice}})
    await eventually(our_world.counts, {"n1": 3})


async def test_server_side_apply_can_empty_a_selector(our_world):
    item = policy("pool", {}, {"a": "b"})
    await our_world.apply(item)
    item["spec"]["enhancedNodeSelector"]["labelSelector"] = {}
    assert (await our_world.admin.apply(item))["spec"] == item["spec"]


@needs_reference
async def test_both_sets_of_crds_give_the_hashes_that_plan_predicts(world, our_world):
    compared = 0
    for given in (EVERY_DEFAULT, *(row["config"] for row in PODS if "pod" in row)):
        item = given | {"metadata": {"name": given["metadata"]["name"]}}
        try:
            theirs = await world.admin.create(item, dryRun="All")
        except ApiError:
            # Many vectors only exercise the encoding, and are not valid under FMA's CRD.
            assert given is not EVERY_DEFAULT
            continue
        ours = await our_world.admin.create(item, dryRun="All")
        predicted = {"spec": Manifest("", CONFIG, "", "", "", {}, item["spec"]).stored_spec()}
        pods = (
            launcher_for(given | {"spec": each["spec"]}, "n1") for each in (theirs, ours, predicted)
        )
        assert len({annotation(pod, "launcher-config-hash") for pod in pods}) == 1
        compared += 1
    assert compared > 10


@needs_reference
def test_our_schemas_are_nowhere_stricter_than_fmas_and_have_the_same_defaults():
    def compare(ours, theirs, path):
        for rule in ("type", "format", "minimum", "maximum", "enum"):
            assert ours.get(rule) in (None, theirs.get(rule)), (path, rule)
        assert set(ours.get("required", ())) <= set(theirs.get("required", ())), path
        # An empty name is left out of the hash, so that default makes no difference.
        if not (path.endswith(".name") and theirs.get("default") == ""):
            assert ours.get("default") == theirs.get("default"), path
        for name, field in theirs.get("properties", {}).items():
            compare(ours["properties"][name], field, f"{path}.{name}")
        for part in ("items", "additionalProperties"):
            if part in theirs:
                compare(ours[part], theirs[part], path)

    pairs = zip(read_manifests(our_crds()), read_manifests(REFERENCE / "fma-0.6/crds"), strict=True)
    for pair in pairs:
        compare(*(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] for crd in pair), "")
