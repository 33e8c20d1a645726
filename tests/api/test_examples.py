"""Every example, and every command in the pages about them, works as written."""

import os
import re
import sys
from pathlib import Path

import pytest

from controller.cli.demo.story import FLEET, labels_of
from controller.sandbox.admin import read_manifests
from tests.support.kai import min_members, place
from tests.support.reference import ROOT, needs_reference
from tests.support.waiting import eventually
from tests.support.world import run_program

EXAMPLES = ROOT / "manifests/examples"
EXPECTED = {
    "basic": {"h100-1": 2, "h100-2": 2, "l4-1": 2},
    "resource-range": {"h100-1": 4, "h100-2": 4, "l4-1": 1},
    "mixed-vendor": {"h100-1": 2, "h100-2": 2, "l4-1": 1, "amd-1": 2, "aliyun-1": 2},
    "aliyun-gpu-sharing": {"aliyun-1": 2},
}


@pytest.fixture
async def world(world):
    for name, resources in {**FLEET, "tpu-1": {"google.com/tpu": 2}}.items():
        await world.add_nodes(name, resources=resources, labels=labels_of(resources))
    await world.start()
    yield world
    for item in read_manifests(EXAMPLES / "kai.yaml"):
        await world.admin.remove(item)


def test_no_example_is_left_untested():
    elsewhere = {"kai", "quickstart", "quickstart-dra", "sizing"}
    assert {path.stem for path in EXAMPLES.iterdir()} == {*EXPECTED, *elsewhere}


@pytest.mark.parametrize("name", EXPECTED)
async def test_an_example_gives_the_launchers_that_it_describes(world, name):
    result = await world.kubectl("apply", "-f", EXAMPLES / f"{name}.yaml")
    assert result.returncode == 0, result.stderr
    await eventually(world.ready, EXPECTED[name])
    await world.settle()
    assert await world.counts() == EXPECTED[name]
    for pod in await world.launchers():
        limits = pod["spec"]["containers"][0]["resources"]["limits"]
        assert limits == {"memory": "16Gi" if "aliyun" in name else "36Gi", "nvidia.com/gpu": "0"}


@needs_reference
async def test_the_kai_example_gives_gangs_and_each_share_is_one_unit_of_demand(world):
    result = await world.kubectl("apply", "-f", EXAMPLES / "kai.yaml")
    assert result.returncode == 0, result.stderr
    await eventually(world.counts, {"h100-1": 2, "h100-2": 2, "l4-1": 2})
    assert set((await min_members(world)).values()) == {2}
    for group in await world.admin.items("PodGroup"):
        assert (group["spec"]["queue"], group["spec"]["priorityClassName"]) == (
            "serving-models",
            "model-serving",
        )
    assert {pod["spec"]["priority"] for pod in await world.launchers()} == {125}

    for name in ("kai-chat-1", "kai-chat-2"):
        await place(world, name, "l4-1")
    await world.admin.delete("LauncherPopulationPolicy", "kai")
    await eventually(world.counts, {"l4-1": 2})


@pytest.mark.parametrize(
    "page", ["accelerators", "policies", pytest.param("kai", marks=needs_reference)]
)
async def test_the_commands_of_a_page_work_as_written(world, page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    path = os.pathsep.join(
        [str(Path(sys.executable).parent), str(world.plane.programs), os.defpath]
    )
    kubeconfig = world.plane.api.kubeconfig(namespace=world.namespace)
    variables = (f"PATH={path}", f"KUBECONFIG={kubeconfig}", f"HOME={world.plane.folder}")
    assert blocks
    for block in blocks:
        result = await run_program(
            "env", *variables, "bash", "-euo", "pipefail", "-c", block, cwd=ROOT
        )
        assert result.returncode == 0, f"{block}\n{result.stdout}\n{result.stderr}"
