"""Works out how many spares a model should have, and which nodes may have them."""

from typing import NamedTuple

from msgspec import Struct

from controller.allocation.fit import closed_because, is_being_emptied
from controller.launcher.model_specs import has_spec
from controller.launcher.preloader_pod import placement_like
from controller.launcher.template import Template, memory_limit
from controller.model import names
from controller.model.names import Key, Ref
from controller.model.nodes import Node
from controller.model.placements import Placement
from controller.model.quantity import format_memory
from controller.model.server_configs import ServerConfig
from controller.state.cluster import Cluster
from controller.state.profiles import ModelProfile
from controller.state.suspects import config_missing


class SpareId(Struct, frozen=True, order=True, gc=False):
    """Identifies a model's spares: those of its config's live template, or of the staged one."""

    model: Ref
    staged: bool = False


class DesiredSpares(NamedTuple):
    model: ServerConfig
    wanted: int
    declared: bool
    staged: bool
    template: Template | None
    profile: ModelProfile
    placement: Placement
    obstacle: str
    """Why the model cannot be preloaded at all. Empty if it can."""

    @property
    def id(self) -> SpareId:
        return SpareId(self.model.ref, self.staged)

    @property
    def template_hash(self) -> str:
        return self.template.hash if self.template else ""

    @property
    def too_large(self) -> str:
        """Why even the model's smallest size exceeds the launchers' memory limit, if it does."""
        size = self.profile.size
        if self.template is None or size.least <= (limit := memory_limit(self.template)):
            return ""
        return (
            f"it takes at least {format_memory(size.least)}, and the memory limit of the "
            f"{names.INFERENCE_CONTAINER} container is {format_memory(int(limit))}; raise that "
            f"limit to {format_memory(max(size.amount, size.least))} or more"
        )

    def key(self, node: str) -> Key:
        return Key(self.model.namespace, node, self.model.config)

    def allows(self, node: Node) -> bool:
        """Whether the model's requesters could run on the node, or `preload-nodes` selects it."""
        if node.draining or is_being_emptied(node):
            return False
        if node.taints and closed_because(node, self.placement.tolerations):
            return False
        if (selector := self.model.preload.nodes) is not None:
            return all(each.matches(node.labels) for each in selector)
        return self.placement.selects(node)


def desired_spares(cluster: Cluster, model: ServerConfig, now: float) -> list[DesiredSpares]:
    """Returns the model's spares for the live template, and for the staged one if there is one."""
    revision, declared = cluster.revisions.get(model.config_ref), model.preload.declared(now)
    is_auto = revision is not None and revision.options.preloads and not model.preload.errors
    if not (count := int(bool(is_auto)) if declared is None else declared):
        return []
    placement, profile = placement_of_model(cluster, model), cluster.profiles.of(model)
    live = DesiredSpares(
        model,
        count,
        declared is not None,
        False,
        revision.template if revision else None,
        profile,
        placement,
        _obstacle(cluster, model, placement),
    )
    staging = cluster.templates.staging_of(model.config_ref)
    if staging and staging.usable and not live.obstacle:
        return [live, live._replace(staged=True, template=staging.template)]
    return [live]


def placement_of_model(cluster: Cluster, model: ServerConfig) -> Placement:
    """Returns how the model's last requester was scheduled, or else how its launchers are."""
    usage, revision = cluster.history.usage.get(model.ref), cluster.revisions.get(model.config_ref)
    if usage and usage.placement:
        return usage.placement
    if revision and revision.template:
        return placement_like(revision.template, revision.dry_run.tolerations)
    return Placement()


def _obstacle(cluster: Cluster, model: ServerConfig, placement: Placement) -> str:
    revision, usage = cluster.revisions.get(model.config_ref), cluster.history.usage.get(model.ref)
    if model.preload.errors:
        return model.preload.errors[0]
    if revision is None:
        return config_missing(model.config)
    if revision.malformed or revision.options.is_next:
        return f'LauncherConfig "{model.config}" cannot be used'
    if error := revision.options.errors.get(names.MAX_SLEEPERS_PER_GPU):
        return f'LauncherConfig "{model.config}": {error}'
    if not revision.options.is_steered:
        return f'LauncherConfig "{model.config}" has turned {names.STEER} off'
    if not cluster.options.preloader_image:
        return "the controller has no --preloader-image"
    if not has_spec(model, cluster.fma.preload_ports(model)):
        return (
            "its modelServerConfig has no port and its config no inferencePorts, or is over 16 KiB"
        )
    if not model.has_sleep_mode:
        return "its options lack --enable-sleep-mode, so it would keep the whole GPU's memory"
    if usage and usage.unhashable == model.digest:
        return "FMA's binder computes another instance ID than we do, and would wake no preload"
    if placement.shares_gpus:
        return "its requesters share GPUs, and a preloader needs a whole one"
    return ""
