"""The reports of `models` and of `explain isc/NAME`."""

from controller.allocation.capacity import measurable
from controller.allocation.preloading.loads import Limit
from controller.cli.errors import BadInput
from controller.cli.inspector import Inspector
from controller.cli.reports.misses import read_misses
from controller.cli.reports.pod import waiting_rows
from controller.cli.warnings import model_error_texts, sidecar_warnings, warnings_about_models
from controller.model import names
from controller.model.duration import format_time
from controller.model.fields import Json, show
from controller.model.names import Ref
from controller.model.pods import Launcher
from controller.model.quantity import UNIT
from controller.model.server_configs import ServerConfig
from controller.reporting.findings import (
    fit_findings,
    model_errors,
    model_warnings,
    preload_obstacles,
)
from controller.reporting.models import Model, survey_models
from controller.reporting.spares import survey_spares
from controller.reporting.spelling import did_you_mean
from controller.state.suspects import config_missing

_MOST_MISSES = 10
_BY_SIZE = (Limit.NODE_MEMORY, Limit.AUTO_SHARE, Limit.IDLE_BUDGET)
# For the metrics API to sample a new sleeper, and for the leader to save its size.
_MEASUREMENT_SECONDS = 90.0
# The default --event-ttl of the API server.
_EVENT_SECONDS = 3600.0


def models_report(inspector: Inspector) -> Json:
    inspector.decide()
    cluster, spares = inspector.cluster, spares_rows(inspector)
    found, unknown = survey_models(cluster)
    unknown = [each for each in unknown if inspector.shows(each.namespace)]
    unsteered = sorted({x.config_ref for x in unknown if not cluster.is_steered(x.key)})
    by_model = {Ref(each["namespace"], each["model"]): each for each in spares}
    return {
        "namespaces": [name for name in inspector.namespaces if name],
        "models": [
            _model(inspector, ref, found[ref], by_model.get(ref)) for ref in inspector.shown(found)
        ],
        "unknown": [{"namespace": x.namespace, "config": x.config} | _place(x) for x in unknown],
        "warnings": [
            *model_error_texts(inspector),
            *(
                f"config {inspector.title(*ref)} does not save what its launchers hold, as it has "
                f"turned {names.STEER} off"
                for ref in unsteered
            ),
            *warnings_about_models(inspector),
            *sidecar_warnings(inspector),
        ],
    }


async def model_report(inspector: Inspector, name: str, warnings: list[str]) -> Json:
    """Call the inspector's `decide` first."""
    cluster, now, model = inspector.cluster, inspector.clock.now(), _find(inspector, name)
    misses = await read_misses(inspector.client, model.namespace, model=name)
    surveyed = survey_models(cluster)[0][model.ref]
    starts = _starts(inspector, surveyed, None if isinstance(misses, str) else misses)
    if isinstance(misses, str):
        warnings, misses = [*warnings, f"its misses are not shown: {misses}"], []
    spares = next(iter(spares_rows(inspector, [model.ref])), None)
    findings = [*model_warnings(cluster, model), *preload_obstacles(inspector.room.index, model)]
    if model.config_ref in cluster.revisions:
        peers = [each for each in inspector.models() if each.config_ref == model.config_ref]
        findings += fit_findings(cluster, model.config_ref, peers)
    else:
        warnings = [*warnings, config_missing(model.config)]
    return _model(inspector, model.ref, surveyed, spares) | {
        "startsPerHour": round(cluster.profiles.starts_an_hour(model.ref, now), 2),
        "nextWindow": _next_window(model, now),
        "waiting": [
            each
            for each in waiting_rows(inspector, now)
            if (each["namespace"], each["serverConfig"]) == model.ref
        ],
        "starts": starts,
        "misses": misses[:_MOST_MISSES],
        "errors": [each.text for each in model_errors(cluster, model, now)],
        "warnings": [*filter(None, warnings), *(each.text for each in findings)],
    }


def size_rows(inspector: Inspector, spares: list[Json]) -> list[Json]:
    """Returns every model, and each deleted one whose sleepers remain."""
    found = survey_models(inspector.cluster)[0]
    by_model = {Ref(each["namespace"], each["model"]): each for each in spares}
    return [_summary(inspector, x, found[x], by_model.get(x)) for x in inspector.shown(found)]


def spares_rows(
    inspector: Inspector, only: list[Ref] | None = None, *, staged: bool = False
) -> list[Json]:
    """Call the inspector's `decide` first."""
    models, now = inspector.cluster.inventory.server_configs, inspector.clock.now()
    found = survey_spares(inspector.room, only or inspector.shown(models), now, staged=staged)
    may_shrink = _awaits_a_measurement(inspector, now)
    return [
        {
            "namespace": ref.namespace,
            "model": ref.name,
            "wanted": each.wanted,
            "held": each.available,
            "declared": each.declared,
            "whyMissing": each.why_missing,
            "coming": each.is_coming or (each.limit in _BY_SIZE and may_shrink),
            "limit": each.limit,
            "sleepMemoryBytes": inspector.cluster.profiles.of(models[ref]).size.amount // UNIT
            or None,
        }
        for ref, each in found.items()
    ]


def _awaits_a_measurement(inspector: Inspector, now: float) -> bool:
    """Whether a new sleeper may turn out smaller than we take it to be, and so leave more room."""
    return any(
        now < launcher.instances[0].last_used + _MEASUREMENT_SECONDS
        for state in inspector.room.index.states.values()
        for launcher in measurable(state)
    )


def _find(inspector: Inspector, name: str) -> ServerConfig:
    found = [each for each in inspector.models() if each.name == name]
    if len(found) > 1:
        where = ", ".join(each.namespace for each in found)
        raise BadInput(f"there is a model named {name} in {where}; choose one with -n")
    if not found:
        hint = did_you_mean(name, (each.name for each in inspector.models()))
        where = ", ".join(inspector.namespaces) or "any namespace"
        raise BadInput(f"there is no InferenceServerConfig named {show(name)} in {where}{hint}")
    return found[0]


def _starts(inspector: Inspector, model: Model, misses: list[Json] | None) -> list[Json]:
    """Returns how each requester that is served was started. `misses` is None if unreadable."""
    rows, now = [], inspector.clock.now()
    for launcher in model.serving:
        for each in inspector.cluster.occupancy.requesters_on(launcher.node):
            if each.uid == launcher.requester_uid and each.ready_since is not None:
                seconds = max(int(each.ready_since - each.scheduled_at), 0)
                path = start_path(each.name, each.scheduled_at, misses, now)
                rows.append({"requester": each.name, "seconds": seconds, "path": path})
    return rows


def start_path(name: str, scheduled_at: float, misses: list[Json] | None, now: float) -> str | None:
    """Returns "hot", "warm" or "cold", or None if the Events cannot tell.

    Only a start that was not hot has an Event. An earlier Pod of the same name may have one too.
    """
    for miss in misses or ():
        if miss["requester"] == name and miss["time"] >= format_time(scheduled_at):
            return miss["path"] or None
    return "hot" if misses is not None and now < scheduled_at + _EVENT_SECONDS else None


def _next_window(model: ServerConfig, now: float) -> Json | None:
    """Returns None for a model that has no valid schedule, or is within a window of it."""
    if (schedule := model.preload.schedule) is None or schedule.is_open(now):
        return None
    opens = schedule.next_change(now)
    return {
        "opens": format_time(opens),
        "closes": format_time(opens + schedule.seconds),
        "spares": model.preload.scheduled_spares,
    }


def _summary(inspector: Inspector, ref: Ref, model: Model, spares: Json | None) -> Json:
    size = inspector.cluster.profiles.size(Ref(ref.namespace, model.config), model.digest)
    return {
        "namespace": ref.namespace,
        "name": ref.name,
        "config": model.config,
        "exists": model.exists,
        "sizeBytes": size.amount // UNIT or None,
        "sizeSource": size.source,
        "asleep": len(model.sleepers),
        "spares": spares,
    }


def _model(inspector: Inspector, ref: Ref, model: Model, spares: Json | None) -> Json:
    usage = inspector.cluster.history.usage.get(ref)
    return _summary(inspector, ref, model, spares) | {
        "reachable": model.reachable,
        "lastUsed": None if model.last_used is None else format_time(model.last_used),
        "lastLoss": usage.last_loss if usage else None,
        "crashLooping": bool(usage and usage.is_crash_looping(inspector.clock.now())),
        "serving": [
            _place(each) | {"gpus": each.binding.gpus, "awake": each.serving}
            for each in model.serving
            if each.binding
        ],
        "sleepers": [
            _place(launcher)
            | {
                "gpus": instance.gpus,
                "reachable": not obstacle,
                "reason": obstacle,
                "uses": instance.uses,
                "lastUsed": format_time(instance.last_used),
            }
            for launcher, instance, obstacle in model.sleepers
        ],
    }


def _place(launcher: Launcher) -> Json:
    return {"node": launcher.node, "launcher": launcher.name}
