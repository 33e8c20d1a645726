"""The chart as a subchart, beside other releases, in an upgrade, and with each of its values."""

import json
import shutil
import signal
import subprocess

import pytest
import yaml

from controller.sandbox.objects import config
from tests.support.chart import CHART, helm, rendered, the
from tests.support.waiting import eventually

RELEASED = "5f8efc0"
ROOT = CHART.parents[1]
DIGEST = "sha256:" + "ab" * 32
MONITORING = {part: {"enabled": True} for part in ("serviceMonitor", "alerts", "dashboard")}


async def template(release, chart, namespace, **values):
    arguments = (release, chart, "--namespace", namespace, "--values=-")
    result = await helm("template", *arguments, stdin=json.dumps(values))
    assert result.returncode == 0, result.stderr
    return [item for item in yaml.safe_load_all(result.stdout) if item]


async def helm_in(world, *arguments):
    kubeconfig = world.plane.api.kubeconfig(namespace=world.namespace)
    return await helm(*arguments, f"--kubeconfig={kubeconfig}")


def of_kind(items, kind):
    return [item for item in items if item["kind"] == kind]


def identities(items):
    return [(i["kind"], i["metadata"].get("namespace"), i["metadata"]["name"]) for i in items]


def pod_spec(deployment):
    return deployment["spec"]["template"]["spec"]


def variables(deployment):
    namespace = deployment["metadata"]["namespace"]
    env = pod_spec(deployment)["containers"][0]["env"]
    return {each["name"]: each.get("value", namespace) for each in env}


async def start(world, deployment):
    """Starts a replica as its Pod would be started."""
    account = pod_spec(deployment)["serviceAccountName"]
    kubeconfig = world.plane.api.kubeconfig(account, token=await world.token_for(account))
    return world.spawn(kubeconfig=kubeconfig, environment=variables(deployment))


def parent_of(chart, folder, *aliases):
    shutil.copytree(chart, folder / "charts/launcher-populator")
    version = yaml.safe_load((chart / "Chart.yaml").read_text())["version"]
    dependencies = [
        {"name": "launcher-populator", "version": version, "alias": a, "condition": f"{a}.enabled"}
        for a in aliases
    ]
    parent = {"apiVersion": "v2", "name": "parent", "version": "1.0.0"}
    (folder / "Chart.yaml").write_text(json.dumps(parent | {"dependencies": dependencies}))
    return folder


@pytest.fixture
def released_chart(tmp_path):
    command = ("git", "archive", f"{RELEASED}:manifests/chart")
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks the released commit, {RELEASED}")
    (tmp_path / "released").mkdir()
    subprocess.run(("tar", "-x"), cwd=tmp_path / "released", input=archive.stdout, check=True)
    return tmp_path / "released"


async def test_subcharts_lead_under_any_alias(world, tmp_path):
    other = await world.another_namespace()
    values = {
        "populator": {"enabled": True},
        "launcherPopulator_2": {"enabled": True, "namespaces": [other.namespace]},
        "unused": {"enabled": False},
    }
    parent = parent_of(CHART, tmp_path, *values)
    shared = {"global": {"imageRegistry": "mirror.test", "theirs": 1}}
    items = await template("site", parent, world.namespace, **values, **shared)
    assert len(set(identities(items))) == len(items)
    await world.apply_until_the_end(*items)
    deployments = {each["metadata"]["name"]: each for each in of_kind(items, "Deployment")}
    assert deployments.keys() == {"site-populator", "site-launcher-populator-2"}
    for replica in [await start(world, each) for each in deployments.values()]:
        await eventually(replica.leads)
    image = pod_spec(deployments["site-populator"])["containers"][0]["image"]
    assert image.startswith("mirror.test/launcher-populator:")


async def test_two_templated_releases_share_no_object_and_both_keep_their_lease_rights(world):
    releases = [
        await template(name, CHART, world.namespace) for name in ("launcher-populator", "b")
    ]
    assert not set(identities(releases[0])) & set(identities(releases[1]))
    await world.apply_until_the_end(*releases[0], *releases[1])
    await world.add_nodes("n1")
    await world.apply(config("vllm"))
    for count, items in enumerate(releases, start=1):
        await world.set_count(count)
        replica = await start(world, the(items, "Deployment"))
        await eventually(world.counts, {"n1": count})
        replica.signal(signal.SIGTERM)


async def test_helm_refuses_a_second_release_until_it_has_a_lease_of_its_own(world):
    assert (await helm_in(world, "install", "a", CHART)).returncode == 0
    refused = await helm_in(world, "install", "b", CHART)
    assert "release a already uses the Lease launcher-populator" in refused.stderr
    second = await helm_in(world, "install", "b", CHART, "--set=settings.lease-name=launcher")
    assert second.returncode == 0, second.stderr
    assert (await helm_in(world, "uninstall", "a", "b")).returncode == 0


@pytest.mark.parametrize(
    ("release", "alias"), [("launcher-populator", ""), ("r", ""), ("r" * 53, ""), ("r", "pop2")]
)
async def test_names_selectors_and_the_lease_are_those_of_the_released_chart(
    released_chart, tmp_path, release, alias
):
    values = MONITORING | {"namespaces": ["a", "b"]}
    charts = (released_chart, CHART)
    if alias:
        charts = [parent_of(chart, tmp_path / f"of-{chart.name}", alias) for chart in charts]
        values = {alias: values}
    old, new = [await template(release, chart, "ns", **values) for chart in charts]
    now = dict(zip(identities(new), new, strict=True))
    for (kind, namespace, name), item in zip(identities(old), old, strict=True):
        if name.startswith("lease:") and release != "launcher-populator":
            name += ":" + the(old, "Deployment")["metadata"]["name"]
        successor = now[kind, namespace, name]
        assert successor.get("spec", {}).get("selector") == item.get("spec", {}).get("selector")
    (lease,) = (
        n for i in old for rule in i.get("rules", ()) for n in rule.get("resourceNames", ())
    )
    assert variables(the(new, "Deployment"))["POPULATOR_LEASE_NAME"] == lease


@pytest.mark.parametrize("flags", [(), ("--reuse-values",)])
async def test_helm_upgrades_the_released_chart_in_place(world, released_chart, flags):
    async def deployment():
        found = await world.kubectl("get", "deployment/r-launcher-populator", "-o=json")
        return json.loads(found.stdout)

    assert (await helm_in(world, "install", "r", released_chart)).returncode == 0
    before = await deployment()
    upgrade = await helm_in(world, "upgrade", "r", CHART, *flags)
    assert upgrade.returncode == 0, upgrade.stderr
    after = await deployment()
    policies = await world.kubectl("get", "validatingadmissionpolicies", "-o=name")
    assert (await helm_in(world, "uninstall", "r")).returncode == 0
    assert after["metadata"]["uid"] == before["metadata"]["uid"]
    for each, chart in ((before, released_chart), (after, CHART)):
        (container,) = pod_spec(each)["containers"]
        version = yaml.safe_load((chart / "Chart.yaml").read_text())["appVersion"]
        assert container.pop("image") == f"launcher-populator:{version}"
        del container["env"]
    if "--reuse-values" not in flags:
        pod_spec(before)["containers"][0]["resources"]["requests"]["memory"] = "192Mi"
    assert pod_spec(after) == pod_spec(before)
    assert "bound-launchers" in policies.stdout


async def test_every_value_reaches_objects_that_the_server_accepts(world):
    peer = {"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}
    variable = {"name": "NO_PROXY", "value": "a: b #c"}
    volume, mount = {"name": "ca", "emptyDir": {}}, {"name": "ca", "mountPath": "/ca"}
    values = {
        "nameOverride": "no",
        "fullnameOverride": "true",
        "commonLabels": {"team": "1"},
        "podLabels": {"team": ""},
        "global": {"imagePullSecrets": ["a", {"name": "b"}]},
        "imagePullSecrets": [{"name": "b"}, {"name": "c"}],
        "extraEnv": [variable],
        "extraVolumes": [volume],
        "extraVolumeMounts": [mount],
        "podSecurityContext": {"runAsUser": 1000650000, "seccompProfile": None},
        "securityContext": {"readOnlyRootFilesystem": False},
        "serviceAccount": {"annotations": {"role": "arn:x"}},
        "networkPolicy": {"enabled": True, "metricsFrom": [peer]},
        "metricsPort": 9000,
    }
    text = yaml.safe_dump_all(await rendered(world.namespace, **values))
    checked = await world.kubectl("create", "--dry-run=server", "-f", "-", stdin=text)
    assert checked.returncode == 0, checked.stderr

    items = await rendered(world.namespace, **values, **MONITORING)
    assert {item["metadata"]["labels"]["team"] for item in items} == {"1"}
    deployment = the(items, "Deployment")
    assert deployment["metadata"]["name"] == "true"
    selector = {"app.kubernetes.io/name": "no", "app.kubernetes.io/instance": "launcher-populator"}
    assert deployment["spec"]["selector"]["matchLabels"] == selector
    assert deployment["spec"]["template"]["metadata"]["labels"]["team"] == ""
    assert variables(deployment)["POPULATOR_LEASE_NAME"] == "launcher-populator"
    pod = pod_spec(deployment)
    (container,) = pod["containers"]
    assert [each["name"] for each in pod["imagePullSecrets"]] == ["a", "b", "c"]
    assert (pod["volumes"], container["volumeMounts"]) == ([volume], [mount])
    assert container["env"][-1] == variable
    assert pod["securityContext"] == {"runAsNonRoot": True, "runAsUser": 1000650000}
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": False,
    }
    assert the(items, "ServiceAccount")["metadata"]["annotations"] == {"role": "arn:x"}
    assert the(items, "NetworkPolicy")["spec"] == {
        "podSelector": {"matchLabels": selector},
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": [peer], "ports": [{"protocol": "TCP", "port": 9000}]}],
        "egress": [{"ports": [{"protocol": "TCP", "port": port} for port in (443, 6443)]}],
    }


@pytest.mark.parametrize(
    ("registry", "image", "expected"),
    [
        ("", {"repository": "a.test/p", "digest": DIGEST}, f"a.test/p@{DIGEST}"),
        ("", {"repository": "p", "tag": "1", "digest": DIGEST}, f"p:1@{DIGEST}"),
        ("m.test/", {"repository": "team/p", "tag": "1"}, "m.test/team/p:1"),
        ("m.test/x", {"repository": "host:5000/team/p", "tag": "1"}, "m.test/x/team/p:1"),
    ],
)
async def test_the_image_is_put_together(registry, image, expected):
    items = await rendered("ns", image=image, **{"global": {"imageRegistry": registry}})
    assert pod_spec(the(items, "Deployment"))["containers"][0]["image"] == expected


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("image.digest=abc", "digest"),
        ("fullnameOverride=My_Name", "fullnameOverride"),
        (r"commonLabels.app\.kubernetes\.io/name=x", "commonLabels"),
        ("extraEnv[0].name=POPULATOR_LEASE_NAME", "extraEnv sets POPULATOR_LEASE_NAME"),
        ("extraVolumes[0].emptyDir.medium=Memory", "extraVolumes"),
    ],
)
async def test_a_bad_value_is_refused_by_name(setting, named):
    result = await helm("template", CHART, f"--set={setting}")
    assert result.returncode == 1
    assert named in result.stderr
