"""Patches that steer a workload of which only the name is known."""

import re
from typing import NamedTuple

from controller.cli.steering import claims
from controller.cli.yaml_output import as_yaml
from controller.model import names
from controller.model.affinity import PREFERRED, steering_terms
from controller.model.fields import Json
from controller.model.names import Ref

WORKLOAD_KINDS = ("Deployment", "ReplicaSet", "StatefulSet")


class Target(NamedTuple):
    """A model, and the workload that makes its requesters."""

    model: Ref
    kind: str
    name: str


class Dra(NamedTuple):
    gpus: int
    container: str


def resources_for(targets: list[Target], dra: Dra) -> list[Json]:
    devices = claims.plain_devices(dra.gpus)
    needed = (each for target in targets for each in claims.dra_resources(target.model, devices))
    return list({claims.identity(each): each for each in needed}.values())


def workload_patch(target: Target, dra: Dra | None) -> Json:
    """A strategic merge patch. It names no kind, so `kubectl apply` refuses it.

    A server-side apply would take over every field of a workload that was made by a plain one.
    """
    terms = steering_terms(target.model.name)
    pod: Json = {"affinity": {field: {PREFERRED: each} for field, each in terms.items()}}
    if dra:
        # kustomize disregards a null here, so the plugin's resource is set to 0 and not removed.
        none, template = {names.NVIDIA_GPU: "0"}, resources_for([target], dra)[-1]["metadata"]
        resources = {"claims": [{"name": claims.CLAIM}], "limits": none, "requests": none}
        pod["resourceClaims"] = [
            {"name": claims.CLAIM, "resourceClaimTemplateName": template["name"]}
        ]
        pod["containers"] = [{"name": dra.container, "resources": resources}]
    return {"spec": {"template": {"spec": pod}}}


def component(targets: list[Target], dra: Dra | None) -> Json:
    """Returns a kustomize Component. Its targets name no namespace, as that may be set later."""
    patches = [
        {
            "target": {"kind": each.kind, "name": re.escape(each.name)},
            "patch": as_yaml(
                {"apiVersion": "apps/v1", "kind": each.kind, "metadata": {"name": each.name}}
                | workload_patch(each, dra)
            ),
        }
        for each in targets
    ]
    version = "kustomize.config.k8s.io/v1alpha1"
    return {"apiVersion": version, "kind": "Component", "patches": patches}
