"""What is wrong with a model, or with the way in which a config's models fit its launchers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from controller.allocation.preloading.desired import SpareId
from controller.allocation.preloading.spares import SpareIndex
from controller.launcher.template import memory_limit
from controller.model.names import Key, Ref
from controller.model.quantity import format_memory
from controller.model.server_configs import ServerConfig
from controller.state.cluster import Cluster
from controller.state.profiles import SizeSource

CRASH_LOOP = "ModelCrashLooping"
_MOST_NAMES = 5
_LAUNCHERS_SAMPLED = 20
# A `sleep-memory` below this part of the measured size is clearly wrong.
_CLEARLY_BELOW = 0.9


class Finding(NamedTuple):
    reason: str
    """The `reason` of its Event."""
    text: str


def model_errors(cluster: Cluster, model: ServerConfig, now: float) -> Iterator[Finding]:
    yield from (Finding("InvalidAnnotation", text) for text in model.preload.errors)
    usage = cluster.history.usage.get(model.ref)
    if usage and usage.is_crash_looping(now):
        yield Finding(
            CRASH_LOOP,
            "its requesters keep ending before they are served, as FMA deletes one whose vLLM "
            "instance stops; the launchers' logs say why it does",
        )


def model_warnings(cluster: Cluster, model: ServerConfig) -> Iterator[Finding]:
    yield from (Finding("UnknownAnnotation", text) for text in model.preload.warnings)
    usage = cluster.history.usage.get(model.ref)
    if usage and usage.unhashable == model.digest:
        yield Finding(
            "InstanceIdMismatch",
            "FMA's binder computes another instance ID for it than we do, so it is not preloaded",
        )
    if declared := model.preload.sleep_memory:
        size = cluster.profiles.of(model).size
        given, used = f"its sleep-memory of {format_memory(declared)}", format_memory(size.amount)
        if size.source is SizeSource.MEASURED and declared < size.amount * _CLEARLY_BELOW:
            yield Finding(
                "SleepMemoryTooLow", f"{given} is below the measured {used}, which is used"
            )
        elif size.source is SizeSource.BOUNDED:
            least = format_memory(size.least)
            yield Finding(
                "SleepMemoryTooLow",
                f"{given} is below the {least} that its log shows it to need at least, so the "
                f"log's upper bound of {used} is used",
            )


def preload_obstacles(index: SpareIndex, model: ServerConfig) -> Iterator[Finding]:
    """Returns what keeps a model from being preloaded on any node, until someone acts."""
    for staged in () if model.preload.errors else (False, True):
        desired = index.desired.get(SpareId(model.ref, staged))
        if desired and (why := desired.obstacle or desired.too_large):
            where = " into the staged launchers" if staged else ""
            yield Finding("PreloadBlocked", f"it cannot be preloaded{where}: {why}")


def hash_mismatch(cluster: Cluster, config: Ref) -> str:
    revision = cluster.revisions.get(config)
    if not revision or cluster.history.foreign_hashes.get(config) != revision.hash:
        return ""
    return (
        f'FMA\'s binder has created a launcher of "{config.name}" with another '
        "launcher-config-hash than ours, so it uses none of ours; check FMA's version"
    )


def fit_findings(cluster: Cluster, ref: Ref, models: list[ServerConfig]) -> Iterator[Finding]:
    """Warns of models that share a port or exceed the memory limit, and of idle GPU claims."""
    most, template = cluster.configs[ref].max_instances, cluster.revisions[ref].template
    by_port: dict[int | str, list[ServerConfig]] = defaultdict(list)
    for model in sorted(models, key=lambda each: each.name):
        # Under a pool, each model gets a port of its own.
        by_port[model.digest if cluster.configs[ref].ports else model.port].append(model)
    for port, sharing in by_port.items():
        if port and most > 1 and len({each.digest for each in sharing}) > 1:
            yield Finding(
                "SharedPort",
                f"the models {_some(sharing)} share port {port}, so each evicts the others from "
                "a launcher; give each a port of its own",
            )
    if template is None:
        return
    yield from _over_the_limit(cluster, by_port.values(), most, memory_limit(template))
    if template.pod["spec"].get("resourceClaims") and _takes_a_device(cluster, ref):
        yield Finding(
            "TemplateWarning",
            "the template's resourceClaims give idle launchers GPUs that requesters could use",
        )


def _over_the_limit(
    cluster: Cluster, by_port: Iterable[list[ServerConfig]], max_instances: int, limit: float
) -> Iterator[Finding]:
    """Warns if the largest models together exceed a launcher's limit. Skips guessed sizes."""

    def known_size(model: ServerConfig) -> float:
        size = cluster.profiles.of(model).size
        # An upper bound comes from a load that succeeded, so the model alone is within the limit.
        most = max(min(size.amount, limit), size.least)
        return 0 if size.is_guess else most

    largest = sorted((max(each, key=known_size) for each in by_port), key=known_size, reverse=True)
    together = [each for each in largest[:max_instances] if known_size(each)]
    if (total := sum(map(known_size, together))) > limit:
        is_bound = any(cluster.profiles.of(x).size.source is SizeSource.BOUNDED for x in together)
        yield Finding(
            "SleepersExceedMemory",
            f"FMA may put {_some(together)} to sleep in one launcher, where they take "
            f"{'up to ' if is_bound else ''}{format_memory(int(total))} of its limit of "
            f"{format_memory(int(limit))}; raise the limit"
            + (", or lower maxInstances" if len(together) > 1 else ""),
        )


def _takes_a_device(cluster: Cluster, config: Ref) -> bool:
    """Whether DRA gave a launcher a GPU. The template cannot tell, as adminAccess takes none."""
    nodes = islice(cluster.occupancy.nodes_of(config), _LAUNCHERS_SAMPLED)
    keys = (Key(config.namespace, node, config.name) for node in nodes)
    return any(x.uid in cluster.slices.holders for k in keys for x in cluster.launchers(k))


def _some(models: list[ServerConfig]) -> str:
    more = " and others" if len(models) > _MOST_NAMES else ""
    return ", ".join(each.name for each in models[:_MOST_NAMES]) + more
