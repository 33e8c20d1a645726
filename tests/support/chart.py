"""Rendering the Helm chart."""

import json

import yaml

from scripts import render_install
from tests.support.world import run_program

CHART = render_install.MANIFESTS / "chart"


async def helm(*arguments, stdin=None):
    return await run_program(await render_install.helm(), *arguments, stdin=stdin)


async def rendered(namespace, **values):
    arguments = ("launcher-populator", CHART, "--namespace", namespace, "--values=-")
    result = await helm("template", *arguments, stdin=json.dumps(values))
    assert result.returncode == 0, result.stderr
    return [item for item in yaml.safe_load_all(result.stdout) if item]


def the(items, kind):
    (item,) = (each for each in items if each["kind"] == kind)
    return item
