"""What the commands that need no cluster load."""

import json
import subprocess
import sys

import pytest

from controller.sandbox.processes import isolated_environment
from tests.support.reference import ROOT

LISTING = """
import json, sys
from controller.cli.main import main
try:
    main()
except SystemExit as stop:
    print(json.dumps([stop.code, list(sys.modules)]))
"""


def run_and_list_modules(*arguments):
    command = [sys.executable, "-c", LISTING, *arguments]
    result = subprocess.run(
        command, capture_output=True, text=True, env=isolated_environment(), timeout=60
    )
    code, modules = json.loads(result.stdout.splitlines()[-1])
    return code, set(modules)


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"]])
def test_help_loads_no_client_engine_or_renderer(arguments):
    code, modules = run_and_list_modules(*arguments)
    heavy = {"aiohttp", "asyncio", "cache.client", "controller.engine.engine"}
    heavy |= {"kubernetes_asyncio", "prometheus_client", "rich", "structlog", "yaml"}
    assert (code, modules & heavy) == (0, set())
    assert "controller.cli.commands.run" in modules


@pytest.mark.parametrize(
    "arguments",
    [["steer", "chat"], ["render", "-f", str(ROOT / "manifests/examples/basic.yaml"), "--node=n"]],
    ids=["steer", "render"],
)
def test_a_command_that_needs_no_cluster_loads_no_client(arguments):
    code, modules = run_and_list_modules(*arguments)
    assert (code, modules & {"aiohttp", "kubernetes_asyncio"}) == (0, set())
