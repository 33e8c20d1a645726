"""`simulate` reads what kubectl exports, and kubectl applies what `simulate` prints."""

import json
import sys

from controller.model import names
from controller.sandbox import objects
from tests.support.waiting import eventually
from tests.support.world import run_program

KINDS = "launcherconfigs,launcherpopulationpolicies,inferenceserverconfigs"
TEXTS = {"y": "n", "a": "1e3", "b": "0o17", "c": "x\n---\n# \u2028: {a}\x1b[0m ", "d": "=", "e": ""}


async def test_the_answer_to_an_export_applies_and_is_what_was_simulated(world):
    async def kubectl(*arguments, stdin=None):
        result = await world.kubectl(*arguments, stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result.stdout

    async def simulate(*flags):
        exported = await kubectl("get", f"nodes,configmaps,{KINDS}", "-o", "yaml")
        command = (sys.executable, "-m", "controller", "simulate", "-f", "-", "--starts=4")
        result = await run_program(*command, "--starts-per-hour=2", *flags, stdin=exported)
        assert result.returncode == 0, result.stderr
        return result.stdout

    async def has_history():
        return "v1.json.gz" in await kubectl("get", "configmaps", "-o", "yaml")

    config = objects.config("c", annotations={"steer": "false"})
    config["metadata"]["annotations"] |= TEXTS
    models = [objects.server_config(name, "c", options=f"--model {name}") for name in "yn"]
    written = "\n".join(map(json.dumps, [config, objects.policy("p", {"c": 1}), *models]))
    await world.add_nodes("gpu-1", resources={objects.GPU: 1})
    await kubectl("apply", "-f", "-", stdin=written)
    await world.start(leader_elect=True, steer_devices=True)
    await eventually(world.ready, {"gpu-1": 1})
    await eventually(has_history, True)

    answer = await simulate("--target-hot=100%")
    assert not any(each in answer for each in ("resourceVersion", "uid:", "status:", "kubectl."))
    await kubectl("apply", "--validate=strict", "-f", "-", stdin=answer)
    stored = json.loads(await kubectl("get", "launcherconfig", "c", "-o", "json"))["metadata"]
    assert (TEXTS | {names.STEER: "true"}).items() <= stored["annotations"].items()
    again = json.loads(await simulate("-o", "json"))
    assert (again["hot"], again["comparison"][1]["faults"], again["gpuOrder"]) == (1, [], "dra")
