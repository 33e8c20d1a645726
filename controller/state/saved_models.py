"""The stored form of what the history knows about a config's models and their preloads."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, structs

from controller.model.names import Key, Ref
from controller.state.cluster import Cluster
from controller.state.counting import put
from controller.state.history import LONGEST_PRELOAD_DELAY, PreloadFailure, config_of
from controller.state.model_facts import ModelFacts
from controller.state.usage import Usage

_MOST_STARTS = 1e9


class _Preloading(Struct, omit_defaults=True):
    version: Literal[1]
    facts: dict[str, ModelFacts] = {}  # by digest
    gpu_mebibytes: dict[str, int] = {}  # by hardware
    canaries: tuple[str, frozenset[str]] | None = None
    place_failures: dict[str, PreloadFailure] = {}  # by node, or by "" for the whole config
    suspect_gpus: dict[str, dict[str, float]] = {}  # by node, then by GPU


class _Stray(Struct):
    """A launcher in which a preloader of version 1 may have left an instance awake."""

    key: Key
    preloader: str


class SavedModels(Struct, omit_defaults=True, kw_only=True):
    usage: dict[str, Usage] = {}  # by model
    preload_failures: dict[str, dict[str, PreloadFailure]] = {}  # by model, then by template
    preloading: _Preloading | None = None
    strays: dict[str, _Stray] = {}
    """By the launcher's UID. Only earlier releases write these."""


def capture_models(cluster: Cluster, configs: Mapping[Ref, SavedModels]) -> None:
    """Fills in each config's entry.

    `configs` must create missing entries, as a defaultdict does.
    """
    history, models = cluster.history, cluster.inventory.server_configs

    def preloading(config: Ref) -> _Preloading:
        entry = configs[config]
        entry.preloading = entry.preloading or _Preloading(1)
        return entry.preloading

    for ref, usage in history.usage.items():
        configs[models[ref].config_ref].usage[ref.name] = usage
        preloading(models[ref].config_ref)
    for ref, failures in history.preload_failures.items():
        configs[models[ref].config_ref].preload_failures[ref.name] = dict(failures)
    for (config, digest), facts in history.facts.items():
        preloading(config).facts[digest] = facts
    for config, by_hardware in history.gpu_mebibytes.items():
        preloading(config).gpu_mebibytes = dict(by_hardware)
    for config, canaries in history.canaries.items():
        preloading(config).canaries = canaries
    for scope, failure in history.place_failures.items():
        node = scope.node if isinstance(scope, Key) else ""
        preloading(config_of(scope)).place_failures[node] = failure
    for key, gpus in history.suspect_gpus.items():
        preloading(key.config_ref).suspect_gpus[key.node] = dict(gpus)


def restore_models(cluster: Cluster, config: Ref, entry: SavedModels, now: float) -> None:
    history, models = cluster.history, cluster.inventory.server_configs
    for name, saved in entry.usage.items():
        if (ref := Ref(config.namespace, name)) in models:
            history.usage[ref] = _merged(saved, history.usage.get(ref), now)
    for name, failures in entry.preload_failures.items():
        if (ref := Ref(config.namespace, name)) in models:
            history.preload_failures[ref] = {x: _bounded(y, now) for x, y in failures.items()}
    if entry.preloading:
        _restore_preloading(cluster, config, entry.preloading, now)
    else:
        _migrate(cluster, config, entry)
    for uid, stray in entry.strays.items():
        launcher = cluster.occupancy.launcher(stray.key, uid)
        is_loading = Ref(config.namespace, stray.preloader) in cluster.preloads.pods
        if launcher and launcher.idle and stray.key.config_ref == config and not is_loading:
            history.set_orphan(stray.key, launcher.name, launcher)


def _restore_preloading(cluster: Cluster, config: Ref, saved: _Preloading, now: float) -> None:
    history, nodes = cluster.history, cluster.types.nodes
    for digest, facts in saved.facts.items():
        # A standby has seen the binds too, and may have seen a later one.
        own, inventory = history.facts.get((config, digest)), cluster.inventory
        if inventory.models_with(config, digest) or inventory.holders(config.namespace, digest):
            history.facts[config, digest] = structs.replace(facts, gpus=own.gpus) if own else facts
    if config not in cluster.revisions:
        return
    put(history.canaries, config, saved.canaries)
    put(history.gpu_mebibytes, config, dict(saved.gpu_mebibytes) or None)
    for node, failure in saved.place_failures.items():
        if not node or node in nodes:
            scope = Key(config.namespace, node, config.name) if node else config
            history.place_failures[scope] = _bounded(failure, now)
    for node in saved.suspect_gpus.keys() & nodes.keys():
        history.suspect_gpus[Key(config.namespace, node, config.name)] = {
            gpu: min(until, now + LONGEST_PRELOAD_DELAY)
            for gpu, until in saved.suspect_gpus[node].items()
        }


def _migrate(cluster: Cluster, config: Ref, entry: SavedModels) -> None:
    """Fills in each model's GPU count from its last requester, for a history with no facts.

    A count below what the model's options ask for is from before an edit, and is ignored.
    """
    for name, usage in entry.usage.items():
        model = cluster.inventory.server_configs.get(Ref(config.namespace, name))
        is_known = model and (config, model.digest) in cluster.history.facts
        if model and usage.placement and model.gpus < usage.placement.gpus <= 64 and not is_known:
            cluster.history.learn(config, model.digest, gpus=usage.placement.gpus)


def _merged(saved: Usage, own: Usage | None, now: float) -> Usage:
    """Merges saved usage with what this replica counted as a standby. Caps times at `now`."""
    times = ("last_start", "failed_at", "died_at")
    usage = structs.replace(
        saved,
        starts=min(max(saved.starts, 0.0), _MOST_STARTS),
        **{field: min(max(getattr(saved, field), 0.0), now) for field in times},
    )
    if own and own.rate(now) > usage.rate(now):
        usage.starts, usage.last_start = own.starts, own.last_start
    usage.placement = (own and own.placement) or usage.placement
    return usage


def _bounded(failure: PreloadFailure, now: float) -> PreloadFailure:
    retry_at = min(failure.retry_at, now + LONGEST_PRELOAD_DELAY)
    return structs.replace(failure, attempts=max(failure.attempts, 1), retry_at=retry_at)
