"""The status that each policy and config should have."""

from collections.abc import Iterable, Iterator

from controller.model import names
from controller.model.configs import Config
from controller.model.duration import format_time
from controller.model.fields import Json
from controller.model.policies import Policy
from controller.planning.fleet import Fleet
from controller.planning.node_types import Ref
from controller.planning.plan import config_malformed, config_missing
from controller.planning.revisions import Verdict
from controller.planning.totals import Total, Totals

FMA_FIELDS = ("observedGeneration", "errors")
"""All that FMA's own CRDs keep."""
COUNT_FIELDS = ("nodes", "wanted", "ready", "bound", "upToDate")

_MOST_MESSAGES = 10


def statuses(
    fleet: Fleet, totals: Totals, namespaces: set[str], now: float
) -> Iterator[tuple[Policy | Config, Json]]:
    """Leaves out an object whose template is not tried yet: its errors would flicker."""
    by_config = {ref: totals.of_config(ref) for ref in fleet.configs if ref[0] in namespaces}
    by_policy = totals.of_policies(ref for ref in totals.configs() if ref[0] in namespaces)
    for ref, total in by_config.items():
        revision = fleet.revisions.get(ref)
        if revision is None or _is_untried(fleet, ref):
            continue
        errors = [revision.malformed] if revision.malformed else _obstacles(fleet, ref, total)
        config = fleet.configs[ref]
        errors += sorted(total.refusals)
        yield config, _status(config, total, errors, revision.warnings, now)

    for ref, policy in fleet.policies.items():
        configs = [(ref[0], name) for name in sorted(policy.configs or ())]
        if ref[0] not in namespaces or (
            policy.rule and any(_is_untried(fleet, config) for config in configs)
        ):
            continue
        total = by_policy.get(ref) or Total()
        total.nodes = fleet.types.count_selected(ref)
        errors = list(policy.errors)
        for config_ref in configs:
            revision = fleet.revisions.get(config_ref)
            if revision is None:
                errors.append(config_missing(config_ref[1]))
            elif revision.malformed:
                errors.append(config_malformed(config_ref[1], revision))
            else:
                errors += _obstacles(fleet, config_ref, by_config[config_ref])
        errors += sorted(total.refusals)
        if total.clamped and policy.rule:
            errors.append(
                f"metadata.annotations[{names.COUNT_PER}]: on some nodes the count is clamped to "
                f"{policy.rule.node_limit}, the limit per node"
            )
        yield policy, _status(policy, total, errors, (), now)


def _is_untried(fleet: Fleet, config: Ref) -> bool:
    revision = fleet.revisions.get(config)
    return bool(revision and revision.template and revision.trial.verdict is Verdict.UNTRIED)


def _obstacles(fleet: Fleet, config: Ref, total: Total) -> list[str]:
    revision = fleet.revisions[config]
    trial, errors = revision.trial, []
    # A quota that is exactly full refuses the dry run too, which is no fault of a full pool.
    if trial.verdict is Verdict.REFUSED or (trial.verdict is Verdict.OVER_QUOTA and total.missing):
        errors.append(trial.message)
    if revision.template and revision.template.gang and (why := fleet.groups_problem(config[0])):
        errors.append(why)
    return errors


def _status(
    subject: Policy | Config, total: Total, errors: list[str], warnings: Iterable[str], now: float
) -> Json:
    """A null removes its field from the stored status."""
    errors = list(dict.fromkeys(errors))
    if len(errors) > _MOST_MESSAGES:
        errors[_MOST_MESSAGES:] = ["and more"]
    if errors:
        ready, reason, message = "False", "Error", errors[0]
    elif total.short:
        ready, reason, message = "False", "LaunchersNotReady", "Some launchers are not Ready."
    else:
        ready, reason, message = "True", "LaunchersReady", "All wanted launchers are Ready."
    earlier = subject.status.get("conditions") or [{}]
    unchanged = earlier[0].get("status") == ready and "lastTransitionTime" in earlier[0]
    condition = {
        "type": "Ready",
        "status": ready,
        "reason": reason,
        "message": message,
        "observedGeneration": subject.meta.generation,
        "lastTransitionTime": earlier[0]["lastTransitionTime"] if unchanged else format_time(now),
    }
    counts = (total.nodes, total.wanted, total.ready, total.bound, total.up_to_date)
    return {
        "observedGeneration": subject.meta.generation,
        "errors": errors or None,
        "warnings": list(warnings)[:_MOST_MESSAGES] or None,
        "conditions": [condition],
        **dict(zip(COUNT_FIELDS, counts, strict=True)),
    }
