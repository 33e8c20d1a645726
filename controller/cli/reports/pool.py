"""The report of `status`."""

from collections import defaultdict
from collections.abc import Iterator

from controller.allocation.reasons import ReasonCode
from controller.cli.inspector import Inspector
from controller.cli.reports.models import size_rows, spares_rows
from controller.cli.reports.pod import waiting_rows
from controller.cli.reports.room import room_rows
from controller.cli.warnings import general_warnings, model_error_texts, steering_warnings
from controller.model.fields import Json
from controller.model.quantity import UNIT
from controller.reporting.counts import Counts
from controller.reporting.readiness import unplaced
from controller.reporting.rollouts import rollout_of, staging_of
from controller.state.suspects import suspicions

COUNTS = ("nodes", "wanted", "ready", "bound", "upToDate", "demand", "short")

_NodesByReason = dict[tuple[str, str, str, str], list[str]]


def pool_report(inspector: Inspector, lease_warnings: list[str]) -> Json:
    cluster = inspector.cluster
    pools: dict[tuple[str, str, str], Counts] = defaultdict(Counts)
    shortages: _NodesByReason = defaultdict(list)
    held_back: _NodesByReason = defaultdict(list)
    for key, (_, outcome) in inspector.decide().items():
        counts = outcome.counts
        pools[key.namespace, key.config, cluster.types.describe(key.node)].add(counts)
        for reason in outcome.reasons:
            if reason.code is ReasonCode.MEMORY_BUDGET:
                held_back[key.namespace, key.config, reason.code, reason.text].append(key.node)
            elif counts.short:
                shortages[key.namespace, key.config, reason.code, reason.text].append(key.node)

    spares, now = spares_rows(inspector), inspector.clock.now()
    lacks_spares = any(map(is_awaited, spares))
    is_invalid = any(model.preload.errors for model in inspector.models())
    return {
        "ready": inspector.is_ready()
        and not (inspector.absent_namespaces or lacks_spares or is_invalid),
        "namespaces": [name for name in inspector.namespaces if name],
        "pools": [
            {"namespace": namespace, "config": config, "nodeType": node_type}
            | dict(zip(COUNTS, _counts(total), strict=True))
            | {"shortOnCordoned": total.cordoned, "heldBack": total.held_back}
            | {"preloading": total.preloading}
            | {"idleMemoryBytes": total.idle_memory // UNIT}
            | {"sleepMemoryBytes": total.sleep_memory // UNIT}
            for (namespace, config, node_type), total in sorted(pools.items())
        ],
        "fmaVersions": [
            {"namespace": namespace, "version": cluster.fma.of(namespace).name}
            for namespace in sorted(inspector.namespaces_in_use())
        ],
        "shortages": _rows(shortages),
        "heldBack": _rows(held_back),
        "totalsNotPlaced": [
            {"namespace": ref[0], "policy": ref[1], "config": config, "unplaced": lacking}
            for ref in inspector.shown(cluster.policies)
            for config, lacking in unplaced(cluster, ref).items()
        ],
        "rollouts": list(_rollouts(inspector)),
        "room": room_rows(inspector.node_states()),
        "models": size_rows(inspector, spares),
        "spares": spares,
        "preloaderGpus": sum(
            each.job.gpus
            for each in cluster.preloads.pods.values()
            if each.is_active and inspector.shows(each.namespace)
        ),
        "waiting": waiting_rows(inspector, now),
        "suspect": [
            {"namespace": ref[0], "policy": ref[1]}
            for ref in inspector.shown(cluster.policies)
            if suspicions(cluster.types, ref)
        ],
        "errors": [*inspector.policy_errors(), *model_error_texts(inspector)],
        "warnings": [*general_warnings(inspector), *steering_warnings(inspector), *lease_warnings],
    }


def is_awaited(spares: Json) -> bool:
    """Whether `--wait` waits for a model's spares. Those of `auto` may have no room to come."""
    return bool(spares["held"] < spares["wanted"] and (spares["declared"] or spares["coming"]))


def _counts(t: Counts) -> tuple[int, ...]:
    return t.nodes, t.wanted, t.ready, t.bound, t.up_to_date, t.demand, t.short


def _rows(nodes: _NodesByReason) -> list[Json]:
    return [
        {"namespace": namespace, "config": config, "reason": code, "message": text, "nodes": on}
        for (namespace, config, code, text), on in sorted(nodes.items())
    ]


def _rollouts(inspector: Inspector) -> Iterator[Json]:
    cluster, totals = inspector.cluster, inspector.counts
    for ref in inspector.shown(
        x for x, each in cluster.configs.items() if not each.options.is_next
    ):
        for state in (rollout_of(cluster, ref, totals), staging_of(cluster, ref, totals)):
            if state:
                yield {
                    "namespace": ref[0],
                    "config": ref[1],
                    "nextConfig": state.config[1] if state.staged else None,
                    **state.counts(),
                    "problems": state.problems,
                    "loading": state.loading,
                }
