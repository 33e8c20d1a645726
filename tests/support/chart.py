"""Rendering the Helm chart."""

import json

import yaml

from scripts import render_install
from tests.support.world import run_program

CHART = render_install.MANIFESTS / "chart"


async def helm(*arguments, stdin=None):
    return await run_program(await render_install.helm(), *arguments, stdin=stdin)


async def rendered(namespace, kube="1.34.0", **values):
    arguments = (
        "launcher-populator",
        CHART,
        "--namespace",
        namespace,
        "--values=-",
        f"--kube-version={kube}",
    )
    result = await helm("template", *arguments, stdin=json.dumps(values))
    assert result.returncode == 0, result.stderr
    return [item for item in yaml.safe_load_all(result.stdout) if item]


def the(items, kind):
    (item,) = (each for each in items if each["kind"] == kind)
    return item


async def install(world, **values):
    """Returns the objects, and a way to start a replica as its Pod would be started."""
    items = await rendered(world.namespace, **values)
    await world.apply_until_the_end(*items)
    spec = the(items, "Deployment")["spec"]["template"]["spec"]
    variables = {e["name"]: e.get("value", world.namespace) for e in spec["containers"][0]["env"]}
    token = await world.token_for(spec["serviceAccountName"])
    kubeconfig = world.plane.api.kubeconfig("chart", token=token)
    return items, lambda: world.spawn(kubeconfig=kubeconfig, environment=variables)
