"""The status that each policy and config should have. Its conditions follow kstatus."""

from controller.model import names
from controller.model.configs import Config
from controller.model.duration import format_time
from controller.model.fields import Json
from controller.reporting.findings import Finding
from controller.reporting.readiness import Assessment

FMA_FIELDS = ("observedGeneration", "errors")
"""All that FMA's own CRDs keep."""
COUNT_FIELDS = ("nodes", "wanted", "ready", "bound", "upToDate")
NOT_READY = "LaunchersNotReady"

_MOST_MESSAGES = 10


def status_of(assessment: Assessment, now: float) -> Json:
    """Returns the status as a merge patch, in which a null removes its field."""
    meta, total = assessment.subject.meta, assessment.total
    known = (*names.CONFIG_OPTIONS, *names.POLICY_OPTIONS)
    options = [
        f"{name}={meta.annotations[name][:253]}" for name in known if name in meta.annotations
    ]
    counts = (total.nodes, total.wanted, total.ready, total.bound, total.up_to_date)
    status: Json = {
        "observedGeneration": meta.generation,
        # Annotations do not raise the generation.
        "observedOptions": options or None,
        "errors": _listed(assessment.errors),
        "warnings": _listed(assessment.warnings),
        "conditions": _conditions(assessment, now),
        **dict(zip(COUNT_FIELDS, counts, strict=True)),
    }
    if isinstance(assessment.subject, Config):
        status["rollout"] = assessment.rollout.counts() if assessment.rollout else None
    return status


def _listed(findings: list[Finding]) -> list[str] | None:
    texts = list(dict.fromkeys(each.text for each in findings))
    if len(texts) > _MOST_MESSAGES:
        return [*texts[:_MOST_MESSAGES], "and more"]
    return texts or None


def _conditions(assessment: Assessment, now: float) -> list[Json]:
    """Returns the Ready condition, and then Stalled or Reconciling while one of them is true."""
    example = assessment.total.example
    if assessment.errors:
        reason, message = "Error", assessment.errors[0].text
    elif assessment.pending:
        reason, message = "DryRunPending", "The API server has yet to answer a template's dry run."
    elif assessment.ready:
        reason, message = "LaunchersReady", "All wanted launchers are Ready."
    elif example and example.cause:
        where = f" On {example.node}, " if example.node else " "
        reason, message = NOT_READY, f"Some launchers are not Ready.{where}{example.cause}"
    else:
        reason, message = NOT_READY, "Some launchers are not Ready."
    holds = {"Ready": assessment.ready}
    if not assessment.ready:
        holds["Stalled" if assessment.stalled else "Reconciling"] = True
    earlier = {
        (each.get("type"), each.get("status")): each.get("lastTransitionTime")
        for each in assessment.subject.status.get("conditions") or ()
    }
    return [
        {
            "type": kind,
            "status": str(value),
            "reason": reason,
            "message": message,
            "observedGeneration": assessment.subject.meta.generation,
            "lastTransitionTime": earlier.get((kind, str(value))) or format_time(now),
        }
        for kind, value in holds.items()
    ]
