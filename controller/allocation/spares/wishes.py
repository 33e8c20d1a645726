"""How many spares a model should have, and where they may be."""

from typing import NamedTuple

from controller.allocation.fit import closed_because, is_being_emptied
from controller.launcher.model_specs import model_spec
from controller.launcher.preloader_pod import placement_like
from controller.model import names
from controller.model.nodes import Node
from controller.model.placements import Placement
from controller.model.server_configs import ServerConfig
from controller.state.cluster import Cluster
from controller.state.suspects import config_missing

# In starts an hour. A model that was started once falls below it after 18 hours.
_LEAST_RATE = 0.015
_LOOK_AGAIN_SECONDS = 3600.0


class Wish(NamedTuple):
    model: ServerConfig
    spares: int
    declared: bool
    gpus: int
    placement: Placement
    obstacle: str
    """Why it is not preloaded anywhere, if so."""

    def allows(self, node: Node) -> bool:
        if node.draining or is_being_emptied(node):
            return False
        if node.taints and closed_because(node, self.placement.tolerations):
            return False
        if (selector := self.model.preload.nodes) is not None:
            return all(each.matches(node.labels) for each in selector)
        return self.placement.selects(node)


def wish_of(cluster: Cluster, model: ServerConfig, now: float) -> tuple[Wish | None, float | None]:
    """Returns None for a model that is not preloaded, and when time alone may change the answer."""
    options, usage = model.preload, cluster.history.usage.get(model.ref)
    revision = cluster.revisions.get(model.config_ref)
    moments = [options.schedule.next_change(now)] if options.schedule else []
    spares = declared = options.declared(now)
    is_auto = revision and revision.options.preloads and not options.errors
    if declared is None and is_auto and usage and usage.rate(now) >= _LEAST_RATE:
        spares = 1
        moments.append(now + _LOOK_AGAIN_SECONDS)
    if not spares:
        return None, min(moments, default=None)
    placement = usage.placement if usage else None
    if placement is None and revision and revision.template:
        placement = placement_like(revision.template, revision.dry_run.tolerations)
    placement = placement or Placement()
    gpus, obstacle = placement.gpus or model.gpus, _obstacle(cluster, model, placement)
    wish = Wish(model, spares, declared is not None, gpus, placement, obstacle)
    return wish, min(moments, default=None)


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
    if model_spec(model) is None:
        return "its modelServerConfig has no port, or is larger than 16 KiB"
    if usage and usage.unhashable == model.digest:
        return "FMA's binder computes another instance ID than we do, and would wake no preload"
    if placement.shares_gpus:
        return "its requesters share GPUs, so a preloader could not hold one alone"
    return ""
