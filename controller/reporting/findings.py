"""What is wrong with a model, or with the way in which a config's models fit its launchers."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from controller.launcher.template import memory_limit
from controller.model.names import Key, Ref
from controller.model.quantity import format_memory
from controller.model.server_configs import ServerConfig
from controller.state.cluster import Cluster

CRASH_LOOP = "ModelCrashLooping"
_MOST_NAMES = 5
_LAUNCHERS_SAMPLED = 20


class Finding(NamedTuple):
    reason: str
    """As its Event has it."""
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


def hash_mismatch(cluster: Cluster, config: Ref) -> str:
    revision = cluster.revisions.get(config)
    if not revision or cluster.history.foreign_hashes.get(config) != revision.hash:
        return ""
    return (
        f'FMA\'s binder has created a launcher of "{config.name}" with another '
        "launcher-config-hash than ours, so it uses none of ours; check FMA's version"
    )


def fit_findings(cluster: Cluster, ref: Ref, models: list[ServerConfig]) -> Iterator[Finding]:
    """`models` are those of the config."""
    most, template = cluster.configs[ref].max_instances, cluster.revisions[ref].template
    by_port: dict[int, list[ServerConfig]] = defaultdict(list)
    for model in sorted(models, key=lambda each: each.name):
        by_port[model.port].append(model)
    for port, sharing in by_port.items():
        if port and most > 1 and len({each.digest for each in sharing}) > 1:
            yield Finding(
                "SharedPort",
                f"the models {_some(sharing)} share port {port}, so each evicts the others from "
                "a launcher; give each a port of its own",
            )
    if template is None:
        return
    largest = sorted((max(each, key=_size) for each in by_port.values()), key=_size, reverse=True)
    together = [each for each in largest[:most] if _size(each)]
    if (size := sum(map(_size, together))) > (limit := memory_limit(template)):
        yield Finding(
            "SleepersExceedMemory",
            f"FMA may put {_some(together)} to sleep in one launcher, where they take "
            f"{format_memory(size)} of its limit of {format_memory(int(limit))}; raise the limit, "
            "or lower maxInstances",
        )
    if template.pod["spec"].get("resourceClaims") and _takes_a_device(cluster, ref):
        yield Finding(
            "TemplateWarning",
            "the template's resourceClaims give idle launchers GPUs that requesters could use",
        )


def _takes_a_device(cluster: Cluster, config: Ref) -> bool:
    """Only the allocation tells. A claim with adminAccess takes none."""
    nodes = islice(cluster.occupancy.nodes_of(config), _LAUNCHERS_SAMPLED)
    keys = (Key(config.namespace, node, config.name) for node in nodes)
    return any(x.uid in cluster.slices.holders for k in keys for x in cluster.launchers(k))


def _size(model: ServerConfig) -> int:
    return model.preload.sleep_memory or 0


def _some(models: list[ServerConfig]) -> str:
    more = " and others" * (len(models) > _MOST_NAMES)
    return ", ".join(each.name for each in models[:_MOST_NAMES]) + more
