"""The report of `plan`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from controller.allocation.fit import used_by
from controller.allocation.preloading.desired import SpareId
from controller.allocation.reasons import ReasonCode
from controller.cli.files import deletions, preview
from controller.cli.files.deletions import Deletion
from controller.cli.files.manifests import Manifest
from controller.cli.inspector import Inspector
from controller.cli.output import some
from controller.cli.reports.forecast import (
    CREATE_COUNTS,
    NO_CREATES,
    NO_FORECAST,
    NOW,
    Forecast,
    forecast_of,
    grace_ends,
    loss_of,
    models_asleep,
)
from controller.cli.warnings import general_warnings
from controller.model.fields import Json
from controller.model.names import Key, Ref
from controller.model.pods import Launcher, Models
from controller.model.quantity import UNIT, format_memory, format_nanos
from controller.model.requests import MEMORY, Requests
from controller.model.server_configs import ServerConfig
from controller.planning.plans import Decision
from controller.planning.snapshots import Snapshot
from controller.state.cluster import Cluster

_COLLECTED = "its LauncherConfig is deleted"
_OBSTACLES = (
    ReasonCode.POLICY_INVALID,
    ReasonCode.OPTION_INVALID,
    ReasonCode.NODE_CLOSED,
    ReasonCode.NODE_DRAINED,
    ReasonCode.NO_POD_GROUPS,
    ReasonCode.MEMORY_BUDGET,
    ReasonCode.GIVING_WAY,
)


def changes_report(
    inspector: Inspector,
    manifests: list[Manifest],
    doomed: list[Deletion],
    protected: set[str],
    *,
    is_edit: bool,
) -> Json:
    """Deletes and then applies the objects, in the inspector alone.

    For an edit it counts only the difference from what the controller would do without it.
    """
    cluster, before = inspector.cluster, inspector.decide()
    running = {end for each in before.values() for end in grace_ends(each.snapshot)}
    anyway = forecast_of(inspector, running) if is_edit else NO_FORECAST
    models_before = dict(cluster.inventory.server_configs)
    deletes: dict[Key, list[Json]] = defaultdict(list)
    for deletion in doomed:
        collected = deletions.collected(inspector, deletion, protected)
        for launcher in collected:
            deletes[launcher.key].append(loss_of(cluster, launcher, _COLLECTED, NOW))
        deletions.delete(inspector, deletion, collected)
    for manifest in manifests:
        preview.apply(inspector, manifest)
    inspector.decide()
    edited = forecast_of(inspector, running)
    for key, of_key in edited.deletes.items():
        deletes[key] += of_key

    gone = {each["name"] for of_key in deletes.values() for each in of_key}
    carried = _held_by_staged(inspector, before, gone)
    changes, deleted_anyway = [], 0
    memory: Counter[str] = Counter()
    for key, of_key in sorted(deletes.items()):
        caused = _caused(of_key, anyway.deletes.get(key, []))
        deleted_anyway += len(of_key) - len(caused)
        if key in before and key in inspector.decisions:
            _mark_replaced(caused, before[key].snapshot, inspector.decisions[key].snapshot)
        creates = _more_creates(edited.creates.get(key), anyway.creates.get(key))
        memory[key.node] += edited.memory.get(key, 0) - anyway.memory.get(key, 0)
        memory[key.node] -= sum(each["memoryBytes"] for each in caused if each["when"] == NOW)
        if caused or creates["create"]:
            changes.append({**key._asdict(), **creates, "delete": caused})

    losses = [each for change in changes for each in change["delete"]]
    lost_models = [
        model
        for change in changes
        for each in change["delete"]
        for model in each["sleepers"]
        if model not in carried[Ref(change["namespace"], change["config"])]
    ]
    obsolete = list(_obsolete_sleepers(cluster, models_before, gone))
    ending_anyway = {each.uid for each in anyway.outgoing}
    outgoing = [each for each in edited.outgoing if each.uid not in ending_anyway]
    at_promotion = [_not_carried(cluster, each, carried) for each in outgoing]
    launchers = (x for each in inspector.decisions.values() for x in each.snapshot.launchers)
    kept = [each for each in launchers if each.live and each.name not in gone]
    created = {x: sum(each[x] for each in changes) for x in CREATE_COUNTS}
    return {
        "keep": len(kept),
        "patchHashes": sum(each.idle and cluster.fma.is_other(each) for each in kept),
        **created,
        "delete": len(losses),
        "createAnyway": sum(each["create"] for each in edited.creates.values()) - created["create"],
        "deleteAnyway": deleted_anyway,
        "warmLost": sum(map(is_warm_loss, losses)),
        "withModelsLost": sum(is_warm_loss(each) and each["holdsModels"] for each in losses),
        "boundLost": sum(bool(each["boundTo"]) for each in losses),
        "sleepersLost": _by_model([*lost_models, *obsolete]),
        "sleepersLostByEdit": len(obsolete),
        "withModelsLostAtPromotion": sum(models != [] for models in at_promotion),
        "sleepersLostAtPromotion": _by_model(x for models in at_promotion for x in models or ()),
        "extraMemoryBytes": dict(sorted((+memory).items())),
        **_preloads(edited, anyway),
        "deletedObjects": [each._asdict() for each in doomed],
        "changes": changes,
        "warnings": [
            *inspector.policy_errors(),
            *general_warnings(inspector),
            *_obstacles(inspector),
            *_too_small_nodes(inspector),
        ],
    }


def added_up(reports: list[Json]) -> Json:
    """Joins the reports on several releases' namespaces."""
    total = dict(reports[0])
    for report in reports[1:]:
        for field, value in report.items():
            if isinstance(value, dict):
                total[field] = dict(Counter(total[field]) + Counter(value))
            else:
                total[field] = total[field] + value
    return total | {"warnings": list(dict.fromkeys(total["warnings"]))}


def is_warm_loss(delete: Json) -> bool:
    return bool(delete["warm"] and not delete["replaced"])


def _preloads(edited: Forecast, anyway: Forecast) -> Json:
    """Returns the spares that an edit adds, and the memory of the sleepers that it has loaded."""

    def counts(row: Json) -> list[object]:
        return [row[x] for x in ("namespace", "model", "staged", "wanted", "held", "declared")]

    by_model, by_node = Counter[SpareId](), Counter[str]()
    for (spares, _), size in edited.sleeper_memory.items():
        by_model[spares] += size
    for (spares, _), size in anyway.sleeper_memory.items():
        by_model[spares] -= size
    for (spares, node), size in edited.sleeper_memory.items():
        if by_model[spares] > 0:
            by_node[node] += size // UNIT
    known = [counts(each) for each in anyway.spares]
    rows = [
        row | {"memoryBytes": max(size, 0) // UNIT}
        for row in edited.spares
        for size in [by_model[SpareId(Ref(row["namespace"], row["model"]), row["staged"])]]
        if size > 0 or counts(row) not in known
    ]
    return {
        "spares": [each for each in rows if not each["staged"]],
        "stagedSpares": [each for each in rows if each["staged"]],
        "sleeperMemoryBytes": dict(sorted(by_node.items())),
    }


def _caused(deletes: list[Json], anyway: list[Json]) -> list[Json]:
    """Returns the deletes that an edit adds, or brings forward to now."""
    due = {each["name"]: each["when"] for each in anyway}
    return [x for x in deletes if x["name"] not in due or x["when"] == NOW != due[x["name"]]]


def _more_creates(creates: Json | None, anyway: Json | None) -> Json:
    creates, anyway = creates or NO_CREATES, anyway or NO_CREATES
    added = max(creates["create"] - anyway["create"], 0)
    more = {x: min(max(creates[x] - anyway[x], 0), added) for x in CREATE_COUNTS}
    return more | {"laterBecause": creates["laterBecause"] if more["createLater"] else None}


def _mark_replaced(deletes: list[Json], before: Snapshot, after: Snapshot) -> None:
    """Marks the deletes that cool nothing, as the edit puts a Ready launcher in each one's place.

    That is so for a promotion, and for a return to a template within its rollback window.
    """
    if not (before.revision and after.revision) or before.revision.hash == after.revision.hash:
        return
    heirs = {
        each.name
        for each in after.launchers
        if each.idle and each.ready and each.template_hash == after.revision.hash
    }
    places = len(heirs - {each["name"] for each in deletes})
    warm = [each for each in deletes if each["warm"]]
    for each in [x for x in warm if x["name"] not in heirs][:places]:
        each["replaced"] = True
    for each in (x for x in warm if x["name"] in heirs):  # No requester could use it yet.
        each["replaced"] = True


def _held_by_staged(
    inspector: Inspector, before: dict[Key, Decision], gone: set[str]
) -> dict[Ref, set[str]]:
    """Returns, by config, the models in launchers that are staged or that the edit promotes."""
    models: dict[Ref, set[str]] = defaultdict(set)
    for key, (snapshot, _) in inspector.decisions.items():
        was = before[key].snapshot.revision if key in before else None
        incoming = (snapshot.revision, snapshot.staging and snapshot.staging.revision)
        hashes = {each.hash for each in incoming if each and was and each.hash != was.hash}
        for each in snapshot.launchers:
            if each.template_hash in hashes and each.name not in gone:
                models[key.config_ref].update(models_asleep(inspector.cluster, each))
    return models


def _not_carried(
    cluster: Cluster, launcher: Launcher, carried: dict[Ref, set[str]]
) -> list[str] | None:
    """Returns its models that no staged launcher holds, or None if it has some of unknown name."""
    models = models_asleep(cluster, launcher)
    if launcher.models is Models.SOME and not models:
        return None
    return [each for each in models if each not in carried[launcher.config_ref]]


def _obsolete_sleepers(
    cluster: Cluster, before: dict[Ref, ServerConfig], deleted: set[str]
) -> Iterator[str]:
    """Returns a model for each sleeper that the binder deletes, as that model was edited."""
    for ref, old in before.items():
        if cluster.inventory.server_configs.get(ref, old).digest == old.digest:
            continue
        for uid in cluster.inventory.holders(old.namespace, old.digest):
            contents = cluster.inventory.contents[uid]
            if not any(x.uid == uid and x.name in deleted for x in cluster.launchers(contents.key)):
                yield from (x.model for x in contents.running or () if x.model == old.name)


def _by_model(models: Iterable[str]) -> dict[str, int]:
    return dict(Counter(sorted(models)))


def _obstacles(inspector: Inspector) -> list[str]:
    nodes = defaultdict(list)
    for key, (_, outcome) in inspector.decisions.items():
        texts = [reason.text for reason in outcome.reasons if reason.code in _OBSTACLES]
        if problem := outcome.counts.staged.problem:
            texts.append(f"staging is held: {problem}")
        for text in texts:
            nodes[inspector.title(key.namespace, key.config), text].append(key.node)
    return [f"{config} on {some(on)}: {text}" for (config, text), on in nodes.items()]


def _too_small_nodes(inspector: Inspector) -> list[str]:
    """Warns of nodes whose wanted launchers, even with no other Pod, exceed memory or CPU."""
    requests: dict[str, list[Requests]] = defaultdict(list)
    for key, (snapshot, outcome) in inspector.decisions.items():
        counts, live, staging = outcome.counts, snapshot.revision, snapshot.staging
        if live and snapshot.node:
            wanted = max(counts.wanted - counts.blocked, counts.bound)
            requests[key.node] += [live.dry_run.requests] * wanted
        if staging and snapshot.node:
            requests[key.node] += [staging.revision.dry_run.requests] * counts.staged.wanted
    nodes = defaultdict(list)
    for resource, show in ((MEMORY, format_memory), ("cpu", format_nanos)):
        for name, of_node in requests.items():
            need = used_by(of_node)[resource]
            if need > (has := inspector.cluster.types.nodes[name].allocatable.get(resource, need)):
                nodes[f"{show(need)} of {resource}, and {show(has)} is allocatable"].append(name)
    return [f"launchers cannot fit on {some(on)}: they request {x}" for x, on in nodes.items()]
