"""What the controller would create and delete, with the objects as an inspector has them."""

from collections import Counter
from typing import NamedTuple

from msgspec import structs

from controller.allocation.fit import memory_of
from controller.allocation.preloading.desired import SpareId
from controller.allocation.reasons import DeleteReason, ReasonCode
from controller.cli.inspector import Inspector
from controller.cli.reports.models import spares_rows
from controller.model.fields import Json
from controller.model.names import Key
from controller.model.pods import Launcher, Models
from controller.model.quantity import UNIT
from controller.planning.actions import Delete, is_staging
from controller.planning.plan import plan
from controller.planning.plans import Decision, Plan
from controller.planning.snapshots import Snapshot
from controller.reporting.load_forecast import forecast_loads
from controller.state.cluster import Cluster

NOW = "now"
_REPLACED = "once a launcher of the new template is Ready"
_AFTER_GRACE, _AFTER_WINDOW = "after a grace period", "after the rollback window"
_AFTER_LOAD, _AFTER_DELETION = "once a spare has been loaded", "within 10 minutes"
_NO_REPLACEMENT = {ReasonCode.REFUSED, ReasonCode.NODE_CLOSED, ReasonCode.NO_POD_GROUPS}
CREATE_COUNTS = ("create", "createLater", "staged")
NO_CREATES: Json = dict.fromkeys(CREATE_COUNTS, 0) | {"laterBecause": None}


class Forecast(NamedTuple):
    creates: dict[Key, Json]
    memory: dict[Key, int]
    """What those launchers request, in bytes."""
    deletes: dict[Key, list[Json]]
    outgoing: list[Launcher]
    """The launchers that a promotion would end."""
    spares: list[Json]
    """The spares that are missing, including staged ones."""
    sleeper_memory: Counter[tuple[SpareId, str]]
    """What their loads will take, by model and node."""


NO_FORECAST = Forecast({}, {}, {}, [], [], Counter())


def forecast_of(inspector: Inspector, running: set[float | None]) -> Forecast:
    """Returns what the controller would do from here. Call the inspector's `decide` first."""
    cluster, now = inspector.cluster, inspector.clock.now()
    spares = [
        each | {"staged": staged}
        for staged in (False, True)
        for each in spares_rows(inspector, staged=staged)
        if each["held"] < each["wanted"]
    ]
    loads = forecast_loads(cluster, inspector.room, now)
    later = {pod.uid: (why, _AFTER_LOAD) for pod, why in loads.trims.items()}
    for state in inspector.room.index.states.values():
        for launcher in state.launchers:
            if launcher.may_go and launcher.has_only_deleted_models:
                later[launcher.pod.uid] = DeleteReason.MODEL_DELETED, _AFTER_DELETION
    shown = {x: size for x, size in loads.memory.items() if inspector.shows(x[0].model.namespace)}
    forecast = Forecast({}, {}, {}, [], spares, Counter(shown))
    for key, decision in inspector.decisions.items():
        forecast.deletes[key] = _deletes(cluster, decision, running, later, now)
        forecast.creates[key], added = _creates(cluster, decision, now)
        forecast.memory[key] = added // UNIT
        if staging := decision.snapshot.staging:
            leaving = {each["name"] for each in forecast.deletes[key]}
            kept = (x for x in decision.snapshot.launchers if x.live and x.name not in leaving)
            forecast.outgoing.extend(x for x in kept if x.template_hash != staging.revision.hash)
    return forecast


def grace_ends(snapshot: Snapshot) -> list[float | None]:
    """Returns the ends of a key's graces. An end identifies a grace, as its count may change."""
    staged = (snapshot.staged_hashes or {}).values()
    return [*(each.until for each in snapshot.graces), *(each.until for each in staged)]


def _deletes(
    cluster: Cluster,
    decision: Decision,
    running: set[float | None],
    later: dict[str, tuple[DeleteReason, str]],
    now: float,
) -> list[Json]:
    """Returns a key's deletes, now and later. Launchers in a `running` grace count as kept.

    `later` has, by UID, why and when the launchers go that no plan deletes yet.
    """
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
                loss = loss_of(cluster, action.launcher, action.why.value, when)
                found.setdefault(action.launcher.name, loss)
    for launcher in (each for each in snapshot.launchers if each.uid in later):
        why, when = later[launcher.uid]
        found.setdefault(launcher.name, loss_of(cluster, launcher, why.value, when))
    return [found[name] for name in sorted(found)]


def loss_of(cluster: Cluster, launcher: Launcher, why: str, when: str) -> Json:
    holds_room = launcher.live and launcher.scheduled_at is not None
    return {
        "name": launcher.name,
        "why": why,
        "when": when,
        "warm": launcher.idle and launcher.ready,
        "replaced": False,
        "boundTo": launcher.requester_name or None,
        "holdsModels": launcher.models is Models.SOME,
        "sleepers": models_asleep(cluster, launcher),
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
    return dict(zip(NO_CREATES, counts, strict=True)), memory


def _missing(outcome: Plan) -> int:
    return sum(reason.count for reason in outcome.reasons if reason.code is ReasonCode.MISSING)


def models_asleep(cluster: Cluster, launcher: Launcher) -> list[str]:
    sleepers = cluster.inventory.sleepers(launcher) if launcher.live else None
    return [each.model for each in sleepers or ()]
