"""Writes manifests/install.yaml from the chart."""

import asyncio
import subprocess
from pathlib import Path

from controller.sandbox.binaries import install, program
from controller.sandbox.processes import isolated_environment

MANIFESTS = Path(__file__).parents[1] / "manifests"
HELM = ("kubernetes-helm 4.2.*",)
NAME = "launcher-populator"
HEADER = f"""\
# Rendered from manifests/chart by `make generate`. It serves all namespaces, and has no CRDs.
apiVersion: v1
kind: Namespace
metadata:
  name: {NAME}
  labels:
    pod-security.kubernetes.io/enforce: restricted
"""


async def helm() -> str:
    return program(await install(HELM), "helm")


async def rendered() -> str:
    flags = (f"--namespace={NAME}", "--set=allNamespaces=true")
    command = (await helm(), "template", NAME, str(MANIFESTS / "chart"), *flags)
    output = subprocess.check_output(command, text=True, env=isolated_environment())
    return HEADER + "".join(f"{line}\n" for line in output.splitlines() if line.strip())


if __name__ == "__main__":
    (MANIFESTS / "install.yaml").write_text(asyncio.run(rendered()))
