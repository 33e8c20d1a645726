"""The kinds of object that we watch, as one table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import msgspec

from cache.resources import NODES, PODS, Resource
from controller.engine.changes import Record
from controller.model import names
from controller.model.configs import decode_config
from controller.model.devices import decode_claim, decode_device_class, decode_slice
from controller.model.disruption_budgets import decode_budget
from controller.model.limit_ranges import decode_limit_range
from controller.model.nodes import decode_node
from controller.model.pod_groups import decode_group
from controller.model.pods import decode_watched_pod
from controller.model.population_policies import decode_policy
from controller.model.quotas import decode_quota
from controller.model.server_configs import decode_server_config
from controller.state.options import Options

POLICIES = Resource(names.API_VERSION, "launcherpopulationpolicies")
CONFIGS = Resource(names.API_VERSION, "launcherconfigs")
SERVER_CONFIGS = Resource(names.API_VERSION, "inferenceserverconfigs")
POD_GROUPS = Resource("scheduling.run.ai/v2alpha2", "podgroups")
RESOURCE_SLICES = Resource("resource.k8s.io/v1", "resourceslices", namespaced=False)
DEVICE_CLASSES = Resource("resource.k8s.io/v1", "deviceclasses", namespaced=False)
BUDGETS = Resource("policy/v1", "poddisruptionbudgets")
RESOURCE_CLAIMS = Resource("resource.k8s.io/v1", "resourceclaims")
QUOTAS = Resource("v1", "resourcequotas")
LIMIT_RANGES = Resource("v1", "limitranges")
CONFIG_MAPS = Resource("v1", "configmaps")

OPTIONAL = (
    BUDGETS,
    QUOTAS,
    LIMIT_RANGES,
    RESOURCE_CLAIMS,
    POD_GROUPS,
    RESOURCE_SLICES,
    DEVICE_CLASSES,
)
"""A cluster may lack their API, or deny us the permission."""


@dataclass(frozen=True)
class WatchedKind:
    resource: Resource
    decode: Callable[[msgspec.Raw], Record | None]
    gather: float = 0.0
    """Seconds by which an event may be delayed during a flood."""
    selector: Mapping[str, str] = field(default_factory=dict)
    everywhere: bool = False
    """It is watched in all namespaces, whichever we serve."""


def watched_kinds(options: Options) -> list[WatchedKind]:
    accelerators, limit = options.accelerators, options.max_launchers_per_node
    node = partial(decode_node, accelerators=accelerators, drain_labels=options.drain_labels)
    policy = partial(decode_policy, accelerators=accelerators, node_limit=limit)
    ours = {"labelSelector": f"{names.MANAGED_BY}={names.PROGRAM}"}
    return [
        # A requester waits on Pod events. Nothing is that urgent about a Node.
        WatchedKind(NODES, node, gather=0.25),
        # No label marks a requester, so the server cannot filter Pods for us.
        WatchedKind(PODS, decode_watched_pod, gather=0.05),
        WatchedKind(POLICIES, policy),
        WatchedKind(CONFIGS, decode_config),
        WatchedKind(SERVER_CONFIGS, decode_server_config),
        WatchedKind(POD_GROUPS, decode_group, selector=ours),
        WatchedKind(BUDGETS, decode_budget),
        WatchedKind(RESOURCE_SLICES, decode_slice, gather=0.25),
        WatchedKind(RESOURCE_CLAIMS, decode_claim, gather=0.05, everywhere=True),
        WatchedKind(QUOTAS, decode_quota, gather=0.25),
        WatchedKind(LIMIT_RANGES, decode_limit_range),
        *([WatchedKind(DEVICE_CLASSES, decode_device_class)] if options.steer_devices else []),
    ]
