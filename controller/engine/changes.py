"""What the engine can be told, through `Engine.apply`."""

from collections.abc import Mapping
from typing import NamedTuple

from controller.model.configs import Config
from controller.model.devices import DeviceClaim, DeviceClass, ResourceSlice
from controller.model.disruption_budgets import DisruptionBudget
from controller.model.limit_ranges import LimitRange
from controller.model.names import Ref
from controller.model.nodes import Node
from controller.model.pod_groups import PodGroup
from controller.model.pods import GoPopulator, Launcher, Orphan
from controller.model.population_policies import Policy
from controller.model.preloaders import Preloader
from controller.model.quotas import Quota
from controller.model.requesters import InactiveRequester, Requester
from controller.model.server_configs import ServerConfig
from controller.state.cluster import OptionalApi
from controller.state.revisions import DryRun
from controller.state.saved import Saved

Record = (
    Node
    | Launcher
    | Requester
    | InactiveRequester
    | Preloader
    | Quota
    | LimitRange
    | DeviceClaim
    | GoPopulator
    | Orphan
    | Policy
    | Config
    | ServerConfig
    | PodGroup
    | ResourceSlice
    | DeviceClass
    | DisruptionBudget
)


def namespace_of(record: Record) -> str:
    return getattr(getattr(record, "meta", record), "namespace", "")


class Changed(NamedTuple):
    """An object was created, updated or deleted. At least one record is not None."""

    old: Record | None
    new: Record | None


class Listed(NamedTuple):
    """These served namespaces have whole lists now, and the others do not."""

    namespaces: Mapping[str, tuple[int, int]]
    """Each with the versions of its Pod and PodGroup caches. "" stands for all namespaces."""


class Availability(NamedTuple):
    """An optional API can be used, or cannot."""

    api: OptionalApi
    namespace: str
    problem: str | None
    """None if it can be used, and empty while that is unknown."""


class Rewound(NamedTuple):
    """etcd was restored from a backup, so no version that we hold means anything."""


class Lead(NamedTuple):
    """Start to decide. Each namespace is taken up, with its history, once its lists are whole."""

    histories: Mapping[str, Saved] = {}
    """By the namespace that each is for, or by "" for all."""
    preview: bool = False
    """Only work out what the leader does, as a command must."""


class Resign(NamedTuple):
    """Stop deciding, and only keep the indexes."""


class AssumedDryRun(NamedTuple):
    """Stands for a dry run that a command may not send."""

    config: Ref
    dry_run: DryRun


Change = Changed | Listed | Availability | Rewound | Lead | Resign | AssumedDryRun
