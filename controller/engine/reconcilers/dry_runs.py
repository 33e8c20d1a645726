"""Tests each template with a dry-run create, and records what admission did with it."""

from msgspec import structs

from controller.engine.context import Context, Retry
from controller.engine.scheduling.scheduler import Work
from controller.engine.writes import (
    Failure,
    FailureKind,
    Outcome,
    Priority,
    QueueName,
    Subject,
    TryPod,
    Write,
)
from controller.launcher.claims import resource_maps
from controller.launcher.hashing import all_containers
from controller.launcher.template import Template, is_built_from, launcher_pod
from controller.model.names import Key, Ref
from controller.model.nodes import Toleration
from controller.state.counting import index
from controller.state.refusals import ALTERED, REFUSED, REJECTED, TIMED_OUT
from controller.state.revisions import DryRun, DryRunResult, Revision

_NO_NODE = "dry-run"
_CLOSED_NODE_SECONDS = 50.0
_SLOW_SECONDS = 2.0


class DryRuns:
    def __init__(self, context: Context) -> None:
        self.slow: set[Ref] = set()
        self.affected_keys: list[set[Key]] = []
        """The keys that each new result affects, until the `Launchers` reconciler takes them."""
        self._context, self._cluster = context, context.cluster
        self._tried_at: dict[Ref, float] = {}
        self._missing: dict[Ref, set[str]] = {}  # the nodes that lack launchers
        self._tainted: dict[Ref, set[str]] = {}  # those of them that a taint closes

    def configs_changed(self, namespace: str) -> None:
        """Reconsiders the dry runs of a namespace's configs, or with "" those of all."""
        revisions = self._cluster.revisions
        for config in revisions:
            if namespace in ("", config[0]):
                self._consider(config)
        self.slow &= revisions.keys()
        for by_config in (self._tried_at, self._missing, self._tainted):
            for config in by_config.keys() - revisions.keys():
                del by_config[config]

    def recheck(self, config: Ref) -> None:
        self._tried_at.pop(config, None)
        self._consider(config)

    def note_needs(self, config: Ref, node: str, *, missing: bool, tainted: bool) -> None:
        for nodes, present in ((self._missing, missing), (self._tainted, tainted)):
            if present and config not in nodes:
                self._consider(config)
            index(nodes, config, node, present)

    def plan(self, scope: Subject, cause: Priority, now: float) -> Work:
        due_at = self._due_at(scope.ref)
        return (
            Work(Priority.CONTROL) if due_at is not None and due_at <= now else Work(None, due_at)
        )

    def begin(self, scope: Subject, priority: Priority, now: float) -> Write | None:
        if self.plan(scope, priority, now).priority is None:
            return None
        cluster, revision = self._cluster, self._cluster.revisions[scope.ref]
        template = revision.template
        assert template
        key, name = (
            Key(scope.namespace, _NO_NODE, template.config),
            self._context.new_name(template),
        )
        nodes = cluster.occupancy.nodes_of(key.config_ref)
        launchers = (x for n in nodes for x in cluster.occupancy.launchers(key._replace(node=n)))
        known = revision.dry_run.verdict is DryRunResult.OVER_QUOTA
        sample = None if known else next(launchers, None)
        request = TryPod(key, sample.name if sample else "")
        body = launcher_pod(template, _NO_NODE, _NO_NODE, name, cluster.fma.of(key.namespace))
        return Write(scope, request, priority, name, body, scope.ref, template, may_be_slow=True)

    def record(self, outcome: Outcome, now: float) -> Retry | None:
        config, failure = outcome.write.config, outcome.failure
        if (revision := self._revision_of(outcome.write)) is None:
            return None
        if failure and failure.kind is FailureKind.TRANSIENT:
            return Retry(failure.message)
        self._tried_at[config] = now
        self.note_duration(outcome)
        if failure is None and is_as_built(outcome):
            self.accepted(outcome)
            return None

        message, result = refusal_message(failure) if failure else ALTERED, DryRunResult.DENIED
        tolerations, quota = revision.dry_run.tolerations, failure.quota if failure else None
        if failure and failure.kind is FailureKind.INVALID:
            message, result = REJECTED + failure.message, DryRunResult.INVALID
        elif quota and revision.template:
            result = DryRunResult.OVER_QUOTA
            tolerations += _given_before(outcome.admitted, revision.template, tolerations)
        refusal = self._cluster.history.refused(config, revision.hash, message, now, quota)
        changes = {"verdict": result, "message": refusal.message, "tolerations": tolerations}
        self._learn(config, structs.replace(revision.dry_run, **changes))
        return None

    def accepted(self, outcome: Outcome) -> None:
        """Learns from a dry run or a real create what admission adds."""
        if self._revision_of(outcome.write) and outcome.admitted:
            self._cluster.history.end_refusal(outcome.write.config)
            self._learn(outcome.write.config, outcome.admitted)

    def note_duration(self, outcome: Outcome) -> None:
        if (config := outcome.write.config) in self._cluster.revisions:
            (self.slow.add if outcome.seconds >= _SLOW_SECONDS else self.slow.discard)(config)

    def _learn(self, config: Ref, dry_run: DryRun) -> None:
        if dry_run != self._cluster.revisions[config].dry_run:
            self.affected_keys.append(self._cluster.apply_dry_run(config, dry_run))
            self._context.changed_namespaces.add(config[0])

    def _consider(self, config: Ref) -> None:
        self._context.scheduler.mark(Subject(QueueName.DRY_RUNS, *config), Priority.CONTROL)

    def _due_at(self, config: Ref) -> float | None:
        """Returns when the config's next dry run is due, or None if it needs none."""
        revision = self._cluster.revisions.get(config)
        if revision is None or revision.template is None or revision.error:
            return None
        refusal = self._cluster.history.refusal(config, revision.hash)
        result, tried_at = revision.dry_run.verdict, self._tried_at.get(config)
        # A result that an earlier leader saved is used, but checked again at once.
        if revision.untried or tried_at is None:
            return 0.0
        if result is DryRunResult.ACCEPTED:
            return tried_at + _CLOSED_NODE_SECONDS if config in self._tainted else None
        # If no launcher is missing, a full quota does not matter. Send nothing at rest.
        if result is DryRunResult.OVER_QUOTA and config not in self._missing:
            return None
        return refusal.retry_at if refusal else 0.0

    def _revision_of(self, write: Write) -> Revision | None:
        """Returns the write's revision, or None if the template has changed since."""
        revision = self._cluster.revisions.get(write.config)
        return (
            revision
            if revision and write.template and revision.hash == write.template.hash
            else None
        )


def refusal_message(failure: Failure) -> str:
    if failure.kind is not FailureKind.TIMEOUT:
        return REFUSED + failure.message
    return f"{TIMED_OUT}: {failure.message}" if failure.by_admission else TIMED_OUT


def is_as_built(outcome: Outcome) -> bool:
    """Whether admission left the Pod recognizable as a launcher of its key and template."""
    write = outcome.write
    return bool(
        outcome.intact and write.template and is_built_from(outcome.pod, write.template, write.key)
    )


def _given_before(
    sample: DryRun | None, template: Template, known: tuple[Toleration, ...]
) -> tuple[Toleration, ...]:
    """Returns an existing launcher's tolerations for the resources that the template names.

    A quota's refusal hides the tolerations that admission adds. Without them, no tainted node would
    get a create, so no old launcher there would free its quota.
    """
    containers = all_containers(template.pod["spec"])
    named = {name for each in containers for side in resource_maps(each) for name in side}
    given = sample.tolerations if sample else ()
    return tuple(each for each in given if each.key in named and each not in known)
