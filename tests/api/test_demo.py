"""The demo, as a user runs it."""

import re
import signal
from pathlib import Path

import pytest

from cache.errors import ApiError
from controller.sandbox.admin import connect
from controller.sandbox.processes import Process
from tests.support.replica import COMMAND
from tests.support.waiting import eventually


async def test_the_demo_checks_each_step_keeps_running_if_asked_and_cleans_up(tmp_path):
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
