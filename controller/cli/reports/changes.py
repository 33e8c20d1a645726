"""The report of `plan`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec import structs

from controller.allocation.fit import memory_of
from controller.allocation.reasons import ReasonCode
from controller.cli.files import deletions, preview
from controller.cli.files.deletions import Deletion
from controller.cli.files.manifests import Manifest
from controller.cli.inspector import Inspector
from controller.cli.output import some
from controller.cli.reports.fit import fit_warnings
from controller.cli.reports.models import spares_rows
from controller.cli.warnings import general_warnings
from controller.model.fields import Json
from controller.model.names import Key, Ref
from controller.model.pods import Launcher, Models
from controller.model.quantity import UNIT
from controller.model.server_configs import ServerConfig
from controller.planning.actions import Delete, is_staging
from controller.planning.plan import plan
from controller.planning.plans import Decision, Plan
from controller.planning.snapshots import Snapshot
from controller.state.cluster import Cluster

NOW = "now"
_REPLACED = "once a launcher of the new template is Ready"
_AFTER_GRACE, _AFTER_WINDOW = "after a grace period", "after the rollback window"
_COLLECTED = "its LauncherConfig is deleted"
_NO_REPLACEMENT = {ReasonCode.REFUSED, ReasonCode.NODE_CLOSED, ReasonCode.NO_POD_GROUPS}
_OBSTACLES = (
    ReasonCode.POLICY_INVALID,
    ReasonCode.OPTION_INVALID,
    ReasonCode.NODE_CLOSED,
    ReasonCode.NODE_DRAINED,
    ReasonCode.NO_POD_GROUPS,
    ReasonCode.MEMORY_BUDGET,
    ReasonCode.GIVING_WAY,
)
_NO_CREATES = {"create": 0, "createLater": 0, "staged": 0, "laterBecause": None}


def changes_report(
    inspector: Inspector, manifests: list[Manifest], doomed: list[Deletion], protected: set[str]
) -> Json:
    """Deletes and then applies the objects, in the inspector alone."""
    cluster = inspector.cluster
    running = {end for each in inspector.decide().values() for end in _grace_ends(each.snapshot)}
    deletes: dict[Key, list[Json]] = defaultdict(list)
    models_before = dict(cluster.inventory.server_configs)
    for deletion in doomed:
        collected = deletions.collected(inspector, deletion, protected)
        for launcher in collected:
            deletes[launcher.key].append(_loss(cluster, launcher, _COLLECTED, NOW))
        deletions.delete(inspector, deletion, collected)
    for manifest in manifests:
        preview.apply(inspector, manifest)

    creates: dict[Key, Json] = {}
    memory: Counter[str] = Counter()
    kept: list[Launcher] = []
    now = inspector.clock.now()
    for key, decision in inspector.decide().items():
        deletes[key] += _deletes(cluster, decision, running, now)
        creates[key], added = _creates(cluster, decision, now)
        memory[key.node] += added // UNIT
        leaving = {each["name"] for each in deletes[key]}
        kept += (x for x in decision.snapshot.launchers if x.live and x.name not in leaving)
    for key, of_key in deletes.items():
        memory[key.node] -= sum(each["memoryBytes"] for each in of_key if each["when"] == NOW)

    changes = [
        {**key._asdict(), **creates.get(key, _NO_CREATES), "delete": deletes[key]}
        for key in sorted(deletes)
        if deletes[key] or creates[key]["create"]
    ]
    losses = [each for of_key in deletes.values() for each in of_key]
    outgoing = [each for each in kept if _ends_at_promotion(inspector, each)]
    gone = {each["name"] for each in losses}
    obsolete = _by_model(_obsolete_sleepers(cluster, models_before, gone))
    return {
        "namespaces": [name for name in inspector.namespaces if name],
        "keep": len(kept),
        **{
            count: sum(each[count] for each in creates.values())
            for count in ("create", "createLater", "staged")
        },
        "delete": len(losses),
        "warmLost": sum(each["warm"] for each in losses),
        "withModelsLost": sum(each["warm"] and each["holdsModels"] for each in losses),
        "boundLost": sum(bool(each["boundTo"]) for each in losses),
        "sleepersLost": _by_model(
            [*(model for x in losses for model in x["sleepers"]), *Counter(obsolete).elements()]
        ),
        "sleepersLostByEdit": sum(obsolete.values()),
        "withModelsLostAtPromotion": sum(each.models is Models.SOME for each in outgoing),
        "sleepersLostAtPromotion": _by_model(
            model for each in outgoing for model in _models_asleep(cluster, each)
        ),
        "extraMemoryBytes": dict(sorted((+memory).items())),
        "spares": [each for each in spares_rows(inspector) if each["held"] < each["wanted"]],
        "deletedObjects": [each._asdict() for each in doomed],
        "changes": changes,
        "warnings": [
            *inspector.policy_errors(),
            *general_warnings(inspector),
            *_obstacles(inspector),
            *_preload_obstacles(inspector),
            *fit_warnings(cluster, dict(_counts(inspector))),
        ],
    }


def _grace_ends(snapshot: Snapshot) -> list[float | None]:
    """A grace is known by its end, as the files may change its count."""
    staged = (snapshot.staged_hashes or {}).values()
    return [*(each.until for each in snapshot.graces), *(each.until for each in staged)]


def _deletes(
    cluster: Cluster, decision: Decision, running: set[float | None], now: float
) -> list[Json]:
    """A grace that is `running` keeps its launchers. One that the files start puts a delete off."""
    snapshot, first = decision
    staged = {
        digest: each if each.until in running or not each.until else structs.replace(each, until=0)
        for digest, each in (snapshot.staged_hashes or {}).items()
    }
    graces = tuple(grace for grace in snapshot.graces if grace.until in running)
    ungraced = structs.replace(snapshot, graces=graces, staged_hashes=staged)
    stages = {NOW: first, _AFTER_GRACE: plan(ungraced, now, cluster.options)}
    codes = {reason.code for reason in first.reasons}
    if not codes & _NO_REPLACEMENT:
        in_window = ReasonCode.ROLLBACK_WINDOW in codes and ReasonCode.ROLLOUT not in codes
        replaced = structs.replace(ungraced, template_proven=True)
        stages[_AFTER_WINDOW if in_window else _REPLACED] = plan(replaced, now, cluster.options)
    found: dict[str, Json] = {}
    for when, outcome in stages.items():
        for action in outcome.actions:
            if isinstance(action, Delete):
                loss = _loss(cluster, action.launcher, action.why.value, when)
                found.setdefault(action.launcher.name, loss)
    return [found[name] for name in sorted(found)]


def _loss(cluster: Cluster, launcher: Launcher, why: str, when: str) -> Json:
    holds_room = launcher.live and launcher.scheduled_at is not None
    return {
        "name": launcher.name,
        "why": why,
        "when": when,
        "warm": launcher.idle and launcher.ready,
        "boundTo": launcher.requester_name or None,
        "holdsModels": launcher.models is Models.SOME,
        "sleepers": _models_asleep(cluster, launcher),
        "memoryBytes": memory_of(launcher.requests) // UNIT if holds_room else 0,
    }


def _creates(cluster: Cluster, decision: Decision, now: float) -> tuple[Json, int]:
    """Returns the counts, and the memory that those launchers request."""
    snapshot, first = decision
    staging, unpaced = snapshot.staging, first
    denial = (staging and staging.denial) or snapshot.rollout_denial
    if denial:
        staging = staging and structs.replace(staging, denial="")
        freed = structs.replace(snapshot, rollout_denial="", staging=staging)
        unpaced = plan(freed, now, cluster.options)
    current = _missing(unpaced)
    staged = 0 if unpaced.counts.staged.problem else unpaced.counts.staged.missing
    later = current - _missing(first) + (0 if any(map(is_staging, first.actions)) else staged)
    memory = current * memory_of(snapshot.revision.dry_run.requests) if snapshot.revision else 0
    memory += staged * memory_of(staging.revision.dry_run.requests) if staging else 0
    why = (denial or "current launchers go first") if later else None
    counts = (current + staged, later, staged, why)
    return dict(zip(_NO_CREATES, counts, strict=True)), memory


def _missing(outcome: Plan) -> int:
    return sum(reason.count for reason in outcome.reasons if reason.code is ReasonCode.MISSING)


def _ends_at_promotion(inspector: Inspector, launcher: Launcher) -> bool:
    staging = inspector.decisions[launcher.key].snapshot.staging
    return staging is not None and staging.revision.hash != launcher.template_hash


def _models_asleep(cluster: Cluster, launcher: Launcher) -> list[str]:
    sleepers = cluster.inventory.sleepers(launcher) if launcher.live else None
    return [each.model for each in sleepers or ()]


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


def _preload_obstacles(inspector: Inspector) -> Iterator[str]:
    for ref, wish in sorted(inspector.term.context.allocator.stock.wishes.items()):
        if wish.obstacle and inspector.shows(ref.namespace):
            yield f"model {inspector.title(*ref)} is not preloaded: {wish.obstacle}"


def _counts(inspector: Inspector) -> Iterator[tuple[Key, int]]:
    for key, (snapshot, outcome) in inspector.decisions.items():
        counts = outcome.counts
        yield key, max(counts.wanted - counts.blocked, counts.bound)
        if snapshot.staging:
            yield key._replace(config=snapshot.staging.config), counts.staged.wanted
