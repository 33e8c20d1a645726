"""Runs a preloader Pod's container as a process, with a stub for nvidia-smi."""

import re
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from controller.sandbox.admin import Json
from controller.sandbox.hardware import Hardware, node_of
from controller.sandbox.nvidia_smi import NvidiaSmi
from controller.sandbox.objects import OURS
from controller.sandbox.processes import Process

PRELOADER = "preloader"
"""The container's name. Any other container of its Pod is a sidecar that never exits."""


def is_preloader(pod: Json) -> bool:
    return OURS + "preloader" in pod["metadata"].get("labels", {})


class Container:
    def __init__(
        self,
        pod: Json,
        gpus: Sequence[str],
        hardware: Hardware,
        programs: Mapping[str, Sequence[str]],
    ) -> None:
        """`programs` has the command for each image that is not of this release."""
        self.restarts = 0
        self._folder = tempfile.TemporaryDirectory(prefix="launcher-populator-")
        folder = Path(self._folder.name)
        (spec,) = (each for each in pod["spec"]["containers"] if each["name"] == PRELOADER)
        self._message, self._log = folder / "termination-log", folder / "log"
        self._message.touch()
        self._nvidia_smi = NvidiaSmi(folder, hardware, node_of(pod), gpus)
        words = (
            x.replace(spec["terminationMessagePath"], str(self._message)) for x in spec["command"]
        )
        # With -P, a folder named "controller" or "cache" in the current one cannot shadow ours.
        program = programs.get(spec["image"], (sys.executable, "-P", "-m", "controller"))
        self._command = [*program, *list(words)[1:]]
        self._environment = {each["name"]: _value(each, pod) for each in spec["env"]}
        self._environment["PATH"] = str(folder)
        self._kill_at: float | None = None
        self.process = Process(self._command, self._log, self._environment)

    def restart(self) -> None:
        self.restarts += 1
        self.process = Process(self._command, self._log, self._environment)

    def crash(self) -> None:
        """Kills the process. The kubelet restarts it, unless its Pod is being deleted."""
        self.process.kill()

    def stop(self, grace_seconds: float) -> None:
        """Call it until the process has exited."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + grace_seconds
            self.process.signal(signal.SIGTERM)
        elif time.monotonic() > self._kill_at:
            self.process.kill()

    def message(self) -> str:
        return self._message.read_bytes()[-4096:].decode(errors="replace")

    def remove(self) -> None:
        self.process.kill()
        self._nvidia_smi.close()
        self._folder.cleanup()


def _value(variable: Json, pod: Json) -> str:
    if "valueFrom" not in variable:
        return str(variable.get("value", ""))
    path = variable["valueFrom"]["fieldRef"]["fieldPath"]
    (name,) = re.findall(r"^metadata\.annotations\['(.*)'\]$", path)
    return str(pod["metadata"]["annotations"][name])
