"""The demo, as a user runs it."""

import re
import signal
from pathlib import Path

import pytest

from cache.errors import ApiError
from controller.sandbox.admin import connect
from controller.sandbox.processes import Process
from tests.support.reference import ROOT
from tests.support.replica import COMMAND, fetch
from tests.support.waiting import eventually
from tests.support.world import run_program

START_CODE = """
kubectl scale deployment/code --replicas 1
kubectl rollout status deployment/code --timeout 1m
launcher-populator explain isc/code
"""


async def follow_the_readme(directions):
    """Returns what the quickstart prints on the sandbox, with its second model started too."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (quickstart,) = (each for each in blocks if "quickstart.yaml" in each)
    exports = "".join(re.findall(r"export .*\n", directions))
    quickstart = quickstart.replace("--timeout 20m", "--timeout 90s")
    script = exports + 'export HOME="${KUBECONFIG%/*}"\n' + quickstart + START_CODE
    result = await run_program("bash", "-euo", "pipefail", "-c", script, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


async def test_the_demo_checks_each_step_then_runs_the_quickstart_and_cleans_up(tmp_path):
    demo = Process([*COMMAND, "demo", "--keep"], tmp_path / "out")
    try:
        await eventually(
            lambda: "KUBECONFIG=" in demo.log.read_text() or demo.exit_code, seconds=200
        )
        text = demo.log.read_text()
        assert (text.count("   ok: "), "\x1b" in text) == (9, False), text
        assert "the binder counts a hot start" in text
        assert "its very first start was hot" in text
        assert "the preloaded model is hot" in text
        staged = re.findall(r"\d Ready, [12] staged", text)
        assert (len(staged), text.count("no cold start")) == (5, 1), text
        shown = await follow_the_readme(text)
        assert re.findall(r"^(chat|code)-\S+ +\w+ +hot", shown, re.M) == ["chat", "code"], shown
        assert "Warning" not in shown, shown
        _, metrics = await fetch(int(re.search(r"(\d+)/metrics", text)[1]), "/metrics")
        counted = re.findall(r'model_starts_total{model="(chat|code)",path="(\w+)"} 1', metrics)
        assert sorted(counted) == [("chat", "hot"), ("code", "hot")]
        kubeconfig = Path(re.search(r"KUBECONFIG=(.*)", text)[1])
        async with connect(kubeconfig, "models") as admin:
            assert len(await admin.items("Node")) == 6
            demo.signal(signal.SIGINT)
            await eventually(lambda: demo.exit_code, 0)
            with pytest.raises(ApiError, match="no reply"):
                await admin.items("Node")
        assert not kubeconfig.parent.exists()
    finally:
        demo.kill()
