"""Accelerator claims in a template. The requester holds the device, so a launcher should not."""

from controller.launcher.hashing import all_containers
from controller.model.accelerators import Accelerators
from controller.model.fields import Json
from controller.model.names import NVIDIA_GPU
from controller.model.quantity import parse_quantity


def resource_maps(container: Json) -> list[Json]:
    resources = container.get("resources", {})
    return [resources[side] for side in ("limits", "requests") if side in resources]


def release_claims(spec: Json, server: Json, accelerators: Accelerators) -> list[str]:
    """Applies the table to the Pod, and returns a warning for each claim that stays."""
    spec.get("overhead", {}).pop(NVIDIA_GPU, None)
    for amounts in resource_maps(server):
        # FMA adds this key to every map that exists, and admission plugins key on it.
        amounts.setdefault(NVIDIA_GPU, "0")

    warnings = {}
    for container in all_containers(spec):
        for amounts in resource_maps(container):
            for resource in list(amounts):
                row = accelerators.row_for(resource)
                if row is None or row.claim == "ignore":
                    continue
                if row.claim == "remove":
                    del amounts[resource]
                elif row.claim == "zero" and container is server:
                    amounts[resource] = "0"
                elif parse_quantity(amounts[resource]).nanos:
                    warnings[container.get("name"), resource] = (
                        f"container {container.get('name')} keeps its claim on {resource}, so each "
                        "idle launcher takes a device that a requester could use"
                    )
    return list(warnings.values())
