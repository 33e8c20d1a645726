"""What the engine can be told, through `Engine.apply`."""

from collections.abc import Mapping
from typing import NamedTuple

from controller.model.configs import Config
from controller.model.devices import DeviceClaim, DeviceClass, ResourceSlice
from controller.model.disruption_budgets import DisruptionBudget
from controller.model.limit_ranges import LimitRange
from controller.model.names import Key, Ref
from controller.model.nodes import Node
from controller.model.pod_groups import PodGroup
from controller.model.pods import GoPopulator, Launcher, Orphan
from controller.model.population_policies import Policy
from controller.model.preloaders import Preloader
from controller.model.quotas import Quota
from controller.model.requesters import InactiveRequester, Requester
from controller.model.server_configs import ServerConfig
from controller.state.cluster import OptionalApi
from controller.state.halts import Halt, Stage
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


def halts_for(record: Record) -> list[Halt]:
    """Returns the work to halt if indexing a change of this record failed half way."""
    namespace, stage = namespace_of(record), Stage.INDEX
    match record.pod if isinstance(record, Orphan | InactiveRequester) else record:
        case Launcher() | Preloader() | PodGroup() as pod:
            what, places = f"the Pods of {pod.key}", [pod.key]
        case Requester(node=node) if node:
            what, places = f"a requester on {node}", [Key(namespace, node, "")]
        case Node(name=node) | ResourceSlice(node=node):
            what, places = f"node {node}", [Key("", node, "")]
        case ServerConfig() as model:
            return [Halt.of_model(stage, model)]
        case Config(meta=meta, options=options):
            configs = filter(None, (meta.name, options.next_for))
            what, places = f"config {meta.name}", [Key(namespace, "", x) for x in configs]
        case Policy(meta=meta, configs=named):
            what, places = f"policy {meta.name}", [Key(namespace, "", x) for x in named or [""]]
        case _:  # No launcher is deleted on its word.
            return [Halt(Stage.RECONCILE, f"a {type(record).__name__}", Key(namespace, "", ""))]
    return [Halt(stage, what, place) for place in places]


class Changed(NamedTuple):
    """An object was created, updated or deleted. At least one record is not None."""

    old: Record | None
    new: Record | None


class Listed(NamedTuple):
    """Names the served namespaces whose lists are complete. All others are incomplete."""

    namespaces: Mapping[str, tuple[int, int]]
    """Each with the versions of its Pod and PodGroup caches. "" stands for all namespaces."""


class Availability(NamedTuple):
    """Says whether an optional API can be used in a namespace."""

    api: OptionalApi
    namespace: str
    problem: str | None
    """None if it can be used, and empty while that is unknown."""


class Rewound(NamedTuple):
    """Says that etcd was restored from a backup, so every resource version we know is void."""


class Lead(NamedTuple):
    """Start to lead. Each namespace is served, with its history, once its lists are complete."""

    histories: Mapping[str, Saved] = {}
    """By namespace, or by "" for all."""
    preview: bool = False
    """Only work out what the leader would do, without acting. The commands use this."""


class Resign(NamedTuple):
    """Stop deciding, and only keep the indexes."""


class AssumedDryRun(NamedTuple):
    """Supplies the assumed result of a dry run that a command may not send."""

    config: Ref
    dry_run: DryRun


Change = Changed | Listed | Availability | Rewound | Lead | Resign | AssumedDryRun
