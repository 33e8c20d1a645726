"""The Helm chart, installed on the real API server."""

import json
import signal

import pytest
import yaml

from controller.cli.commands.run import ALL_FLAGS, run
from controller.sandbox.objects import config, label, policy
from scripts import render_install
from tests.support.chart import CHART, helm, install, rendered, the
from tests.support.kai import gang_config, min_members, place
from tests.support.replica import fetch
from tests.support.waiting import eventually
from tests.support.world import POLICY


async def test_install_yaml_is_what_the_chart_renders():
    for name, text in (await render_install.rendered()).items():
        assert (CHART.parent / name).read_text() == text


async def test_install_yaml_applies_and_its_pods_are_restricted_and_spread(bare_world):
    world = bare_world
    applied = await world.kubectl(
        "apply", "--warnings-as-errors", "-f", CHART.parent / "install.yaml"
    )
    assert applied.returncode == 0, applied.stderr
    items = list(yaml.safe_load_all((CHART.parent / "install.yaml").read_text()))
    assert "CustomResourceDefinition" not in {item["kind"] for item in items}
    deployment = the(items, "Deployment")["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", **deployment["template"]}
    assert pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    assert "runAsUser" not in json.dumps(pod)

    world.plane.start_scheduling(world.plane.api)
    await world.add_nodes("roomy", resources={"cpu": 640})
    await world.add_nodes("small", resources={"cpu": 4})
    admin = world.admin.within("launcher-populator")
    labels = pod["metadata"]["labels"] | {"pod-template-hash": "1"}
    for number in range(deployment["replicas"]):
        await admin.create(pod | {"metadata": {"name": f"replica-{number}", "labels": labels}})

    async def nodes():
        return {each["spec"].get("nodeName") for each in await admin.items("Pod")}

    await eventually(nodes, {"roomy", "small"})


async def test_the_charts_own_account_needs_every_permission_that_it_has_and_no_more(world):
    settings = {
        "stuck-starting-threshold": "2s",
        "watch-timeout": "2s",
        "expectation-timeout": "10ms",
    }
    items, start = await install(world, settings=settings)
    await world.add_nodes("n1", "n2")
    await world.apply(config("vllm"))
    await world.set_count(2)
    leader = start()
    await eventually(world.ready, {"n1": 2, "n2": 2})
    standby = start()

    old = await world.names()
    await world.apply(config("vllm", "example.test/launcher:missing"))
    await eventually(lambda: world.events("LauncherStuck"))
    await world.apply(config("vllm", "example.test/launcher:2"))
    await eventually(lambda: _none_left(world, old))

    await eventually(standby.ready)
    leader.signal(signal.SIGTERM)
    await world.admin.delete("Node", "n2")
    await eventually(world.counts, {"n1": 2})

    await world.apply(gang_config("gang"), policy("gang", {"gang": 2}))
    await eventually(lambda: world.counts("gang"), {"n1": 2})
    await place(world, min(await world.names(config="gang")), "n1")
    await eventually(lambda: min_members(world), {"n1": 1})
    await world.admin.delete(POLICY, "gang")
    await eventually(lambda: min_members(world), {})

    granted = {
        (verb, resource)
        for item in items
        for rule in item.get("rules", ())
        for verb in rule["verbs"]
        for resource in rule["resources"]
    }

    def calls():
        return [call for call in world.audit.calls() if f":{world.namespace}:" in call.user]

    # A Pod is read only when its watch lags, which tests/api/test_faults.py brings about.
    # tests/api/test_bound_launchers.py has our budget created, patched and deleted.
    rare = {
        ("get", "pods"),
        *((verb, "poddisruptionbudgets") for verb in ("create", "patch", "delete")),
    }
    # tests/api/test_preloading.py has a preloader's claim created.
    rare.add(("create", "resourceclaims"))
    await eventually(lambda: {(c.verb, c.resource) for c in calls()} | rare, granted)
    # The API server takes a moment to learn of new roles, so the first lists may be refused.
    assert {call.verb for call in calls() if call.code == 403} <= {"list", "watch"}
    assert await standby.ready()


@pytest.mark.parametrize("everywhere", [False, True])
async def test_rbac_matches_the_namespaces_served(world, everywhere):
    served, other = await world.another_namespace(), await world.another_namespace()
    scope = (
        {"allNamespaces": True}
        if everywhere
        else {"namespaces": [world.namespace, served.namespace]}
    )
    _, start = await install(world, **scope)
    await world.add_nodes("n1")
    for admin in (served, other):
        await admin.apply(config("vllm"))
        await admin.apply(policy("pool", {"vllm": 1}))
    replica = start()
    await eventually(lambda: replica.metric("fma_populator_launchers_ready"), 1 + everywhere)
    await eventually(lambda: fetch(replica.port, "/readyz"), (200, "ok\n"))
    assert [label(pod, "node-name") for pod in await served.items("Pod")] == ["n1"]
    account = f"--as=system:serviceaccount:{world.namespace}:launcher-populator"
    allowed = await world.kubectl("auth", "can-i", "delete", "pods", "-n", other.namespace, account)
    assert allowed.stdout.strip() == ("yes" if everywhere else "no")


@pytest.mark.parametrize("everywhere", [False, True])
async def test_the_admission_policies_are_rendered_as_they_are_stored(world, everywhere):
    values = {"allNamespaces": everywhere, "steeringPolicy": {"enabled": True}}
    policies = [x for x in await rendered(world.namespace, **values) if "Admission" in x["kind"]]
    assert len(policies) == 4
    for each in policies:
        assert (await world.admin.create(each, dryRun="All"))["spec"] == each["spec"]


async def test_the_chart_refuses_a_kubernetes_that_we_do_not_support():
    result = await helm("template", CHART, "--kube-version=1.30.9")
    assert (result.returncode, "kubeVersion" in result.stderr) == (1, True)


async def test_settings_reach_the_controller_as_variables(monkeypatch):
    rows = [{"resource": "acme.test/card", "class": "fpga"}]
    settings = {
        "burst": 1000000,
        "qps": 0.5,
        "replace-stuck": True,
        "node-grace": 0,
        "accelerators": rows,
    }
    spec = the(await rendered("ns", settings=settings), "Deployment")["spec"]["template"]["spec"]
    for variable in spec["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "ns"))
    values = run.make_context("run", []).params
    assert [values[name] for name in ("burst", "qps", "replace_stuck", "node_grace")] == [
        10**6,
        0.5,
        True,
        0,
    ]
    assert "fpga" in values["accelerators"].classes


def test_the_schema_knows_every_setting_that_the_chart_does_not_decide():
    schema = json.loads((CHART / "values.schema.json").read_text())
    decided = {"kubeconfig", "context", "user", "cluster", "namespace", "all-namespaces"}
    decided |= {"metrics-host", "metrics-port", "leader-elect", "lease-namespace"}
    decided |= {"bound-launcher-budget"}
    assert (
        schema["properties"]["settings"]["properties"].keys()
        == {f.name for f in ALL_FLAGS} - decided
    )


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("replica=3", "replica"),
        ("settings.node-grace=90", "node-grace"),
        ("settings.nodeGrace=1m", "nodeGrace"),
        ("allNamespaces=true,namespaces={a}", "exclude each other"),
        ("image.repository=host:5000/name:1", "put that in image.tag"),
        ("alerts.enabled=true", "needs serviceMonitor.enabled"),
    ],
)
async def test_a_bad_value_is_refused_by_name(setting, named):
    result = await helm("template", CHART, f"--set={setting}")
    assert result.returncode == 1
    assert named in result.stderr


async def test_helm_installs_and_uninstalls_and_leaves_the_launchers(world):
    warm = await world.warm_pool(1)
    kubeconfig = f"--kubeconfig={world.plane.api.kubeconfig(namespace=world.namespace)}"
    for command in (("lint", "--strict", CHART), ("install", "r", CHART), ("uninstall", "r")):
        result = await helm(*command, kubeconfig)
        assert result.returncode == 0, result.stdout + result.stderr
    assert await world.names() == warm


async def _none_left(world, old):
    return not old & await world.names()
