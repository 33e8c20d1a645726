"""What a preloader takes from the launchers' template, so that admission accepts it too."""

import re
from collections.abc import Mapping

from controller.model import names
from controller.model.fields import Json

_NOT_INHERITED = re.compile(
    r"""
    ([^/]+\.)?(
        # FMA's, ours, and those by which a gateway or a scraper finds a server.
        llm-d\.ai | inference\.networking\.(x-)?k8s\.io | prometheus\.io
        # Queues, gangs and priorities.
        | kai\.scheduler | run\.ai | runai | kueue\.x-k8s\.io | volcano\.sh | koordinator\.sh
        | scheduling\.(x-|sigs\.)?k8s\.io | yunikorn\.apache\.org
        # What keeps a node from being removed.
        | cluster-autoscaler\.kubernetes\.io | controller\.kubernetes\.io | karpenter\.sh
        # What names a launcher's container.
        | security\.(alpha|beta)\.kubernetes\.io | kubectl\.kubernetes\.io
        # What adds devices, volumes or credentials.
        | nvidia\.com | hami\.io | cdi\.k8s\.io | cni\.cncf\.io | devices\.gke\.io | gke-gcsfuse
        | vault\.hashicorp\.com | azure\.workload\.identity
    )/.*
    | pod-group-name | priorityClassName | gpu-fraction.* | gpu-memory
    """,
    re.VERBOSE,
)
# A Service or an InferencePool selects by these. A policy may require them, so the keys stay.
_IDENTITY = ("app", "k8s-app", "name", "component", names.APP_NAME, names.COMPONENT)


def inherited_labels(labels: Mapping[str, str]) -> dict[str, str]:
    kept = inherited_annotations(labels)
    return kept | {key: "preloader" for key in _IDENTITY if key in kept}


def inherited_annotations(annotations: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in annotations.items() if not _NOT_INHERITED.fullmatch(key)}


def inherited_security(context: Json) -> Json:
    """Returns the fields of a Pod's or a container's security context that grant no privilege."""
    kept = {}
    for name, value in context.items():
        match name:
            case "runAsGroup" | "fsGroup" | "supplementalGroups":
                is_safe = True
            case "runAsUser" | "runAsNonRoot":
                is_safe = bool(value)
            case "seccompProfile" | "appArmorProfile":
                is_safe = value.get("type") != "Unconfined"
            case "seLinuxOptions":
                is_safe = value.get("type") != "spc_t"
            case _:
                is_safe = False
        if is_safe:
            kept[name] = value
    return kept
