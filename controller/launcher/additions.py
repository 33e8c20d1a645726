"""What we add to a launcher's metadata for node tools. It comes after the hash, and alters none."""

from controller.model import names
from controller.model.fields import Json

SCALE_DOWN = {
    # `safe-to-evict` is not enough, as cluster-autoscaler then looks for another node for the Pod.
    "cluster-autoscaler.kubernetes.io/daemonset-pod": "true",
    # Karpenter counts a node as empty if each Pod's cost outweighs its priority.
    "controller.kubernetes.io/pod-deletion-cost": "-2147483647",
    names.SCALE_DOWN_MARK: "v1",
}


def with_additions(pod: Json, *, controlled: bool, allows_scale_down: bool) -> Json:
    """`controlled` marks the owner as the Pod's controller, which a plain drain requires."""
    metadata = dict(pod["metadata"])
    owners = metadata["ownerReferences"]
    metadata["ownerReferences"] = [owner | {"controller": controlled} for owner in owners]
    if allows_scale_down:
        metadata["annotations"] = metadata["annotations"] | SCALE_DOWN
    return pod | {"metadata": metadata}
