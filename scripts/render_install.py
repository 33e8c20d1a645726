"""Writes manifests/install.yaml and manifests/steering-policy.yaml from the chart."""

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
POLICY_HEADER = """\
# Rendered from manifests/chart by `make generate`. It goes with install.yaml, on Kubernetes 1.36.
"""


async def helm() -> str:
    return program(await install(HELM), "helm")


async def rendered() -> dict[str, str]:
    """Returns the text of each file."""
    policy = ("--show-only=templates/steering-policy.yaml", "--set=steeringPolicy.enabled=true")
    return {
        "install.yaml": HEADER + await _template(),
        "steering-policy.yaml": POLICY_HEADER + await _template(*policy, "--kube-version=1.36.0"),
    }


async def _template(*more: str) -> str:
    flags = (f"--namespace={NAME}", "--set=allNamespaces=true", *more)
    command = (await helm(), "template", NAME, str(MANIFESTS / "chart"), *flags)
    output = subprocess.check_output(command, text=True, env=isolated_environment())
    return "".join(f"{line}\n" for line in output.splitlines() if line.strip())


if __name__ == "__main__":
    for name, text in asyncio.run(rendered()).items():
        (MANIFESTS / name).write_text(text)
