"""Reconciles the status of policies and configs, when it has changed and not too often."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from controller.engine.context import Context, LogLine, Retry
from controller.engine.scheduling.scheduler import Work
from controller.engine.writes import (
    Outcome,
    PatchStatus,
    Priority,
    QueueName,
    ReadColumns,
    StatusKind,
    Subject,
    Write,
)
from controller.model.configs import Config
from controller.model.fields import Json
from controller.model.wire import version_number
from controller.planning.events import EventRecord
from controller.reporting.findings import model_errors, model_warnings
from controller.reporting.readiness import Assessment, assess, go_populator_warnings, status_halt
from controller.reporting.requesters import stranded_requesters
from controller.reporting.rollouts import rollout_events
from controller.reporting.statuses import COUNT_FIELDS, FMA_FIELDS, NOT_READY, status_of
from controller.state.halts import Halt, Stage
from controller.state.refusals import source_of

# How often to check whether the CRDs were replaced, as no watch reports that.
_SCHEMA_SECONDS = 60.0
# Counts change all the time during a fill, and each status write takes capacity from Pods.
_BUSY_SLOWDOWN = 15
# The more statuses report progress at once, the less often each one is written.
_PROGRESS_WRITES_PER_INTERVAL = 4
_PASSES_PER_INTERVAL = 4
# Most dry runs answer at once, and a status that said "pending" first would only flicker.
_DRY_RUN_PATIENCE = 3.0


class _Written(NamedTuple):
    sent: Json
    stored: Json
    version: int
    at: float


@dataclass(slots=True)
class _Entry:
    """What we know of one object's status."""

    assessment: Assessment
    is_stored: bool = False
    """Whether the object's stored status is known to match the assessment."""
    slowdown: float = 0.0
    """How many intervals to wait before writing a status in which only progress changed."""
    written: _Written | None = None
    pending_since: float | None = None


class Statuses:
    def __init__(self, context: Context) -> None:
        self._context, self._cluster = context, context.cluster
        self._interval = context.setup.status_interval
        self._entries: dict[Subject, _Entry] = {}
        self._assessed_at, self._pause = -math.inf, 0.0
        self._holds_progress = False
        self._keeps_counts: dict[StatusKind, bool] = {}
        self._schemas_due_at = -math.inf
        self._outdated_schemas: set[StatusKind] = set()
        self._stranded: set[tuple[str, str]] = set()
        self._about_models: set[tuple[str, str]] = set()
        self._go_populators: set[str] = set()

    @property
    def wake_at(self) -> float | None:
        if self._context.changed_namespaces:
            return self._assessed_at + self._pause
        return max(self._schemas_due_at, self._assessed_at + self._pause) if self._entries else None

    def forget_writes(self) -> None:
        self._entries.clear()

    def refresh(self, now: float) -> None:
        """Assesses the namespaces that changed. Call it only when every key is planned."""
        context, cluster = self._context, self._cluster
        if self.wake_at is None or self._assessed_at <= now < self.wake_at:
            return
        changed, context.changed_namespaces = context.changed_namespaces, set()
        busy = self._is_busy() or self._holds_progress
        self._assessed_at, self._holds_progress = now, False
        self._pause = self._interval / (1 if busy else _PASSES_PER_INTERVAL)
        if not now < self._schemas_due_at <= now + _SCHEMA_SECONDS:
            self._schemas_due_at = now + _SCHEMA_SECONDS
            self._outdated_schemas = set(self._keeps_counts)
        existing = {Subject(QueueName.CONFIG_STATUSES, *ref) for ref in cluster.configs}
        existing |= {Subject(QueueName.POLICY_STATUSES, *ref) for ref in cluster.policies}
        self._entries = {scope: x for scope, x in self._entries.items() if scope in existing}
        namespaces = {scope.namespace for scope in existing}
        due = set(filter(context.synced, namespaces if "" in changed else namespaces & changed))
        with cluster.halts.containing(Halt(Stage.REPORT, "stranded requesters"), now):
            self._announce_stranded(now)
        self._announce_models(now)
        self._announce_gpus_without_room()
        self._announce_go_populators()
        unwritten: dict[str, list[Subject]] = {}
        for assessment in assess(cluster, context.counts, due, now):
            try:
                self._announce(assessment)
            except Exception as error:
                assessment.fault = error
            if assessment.fault:
                cluster.halts.note(status_halt(assessment.subject), assessment.fault, now)
            if scope := self._note(assessment):
                unwritten.setdefault(scope.namespace, []).append(scope)
        for scopes in unwritten.values():
            slowdown = min(len(scopes) / _PROGRESS_WRITES_PER_INTERVAL, _BUSY_SLOWDOWN)
            for scope in scopes:
                self._entries[scope].slowdown = slowdown
            context.scheduler.mark_all(scopes, Priority.CONTROL)
        for kind in self._outdated_schemas:
            of_kind = (
                x for x in self._entries if _kind_of(x) == kind and context.synced(x.namespace)
            )
            if reader := next(of_kind, None):
                context.scheduler.mark(reader, Priority.CONTROL)

    def plan(self, scope: Subject, cause: Priority, now: float) -> Work:
        write, wake_at = self._next_write(scope, now)
        return Work(Priority.CONTROL if write else None, wake_at)

    def begin(self, scope: Subject, priority: Priority, now: float) -> Write | None:
        write = self._next_write(scope, now)[0]
        if write and write.body:
            self._announce_errors(self._entries[scope], write.body["status"])
        return write

    def record(self, outcome: Outcome, now: float) -> Retry | None:
        scope, request, body = outcome.write.scope, outcome.write.request, outcome.write.body
        assert isinstance(scope, Subject)
        if failure := outcome.failure:
            return Retry(failure.message, self._interval * (1 if failure.uncertain else 5))
        if isinstance(request, ReadColumns):
            # Our CRDs have a Wanted column and FMA's do not. Reading the columns needs no write.
            keeps = "Wanted" in outcome.columns
            if keeps != self._keeps_counts.get(request.kind, keeps):
                self._context.changed_namespaces.add("")
                for entry in self._entries.values():
                    entry.is_stored = False
            self._keeps_counts[request.kind] = keeps
            self._outdated_schemas.discard(request.kind)
        elif body and (known := self._entries.get(scope)):
            known.written = _Written(body["status"], outcome.status or {}, outcome.version, now)
        return None

    def _note(self, assessment: Assessment) -> Subject | None:
        """Stores the assessment. Returns its scope, unless the object's status already matches."""
        subject = assessment.subject
        queue = (
            QueueName.CONFIG_STATUSES if isinstance(subject, Config) else QueueName.POLICY_STATUSES
        )
        entry = self._entries.get(scope := Subject(queue, *subject.meta.ref))
        if entry is None or entry.assessment.subject.meta.uid != subject.meta.uid:
            entry = self._entries[scope] = _Entry(assessment)
        entry.is_stored &= entry.assessment == assessment
        entry.assessment = assessment
        return None if entry.is_stored else scope

    def _next_write(self, scope: Subject, now: float) -> tuple[Write | None, float | None]:
        """Returns the write that is due, or else when one may be."""
        entry, kind = self._entries.get(scope), _kind_of(scope)
        if entry is None:
            return None, None
        if kind in self._outdated_schemas or kind not in self._keeps_counts:
            return Write(scope, ReadColumns(kind), Priority.CONTROL), None
        if entry.is_stored:
            return None, None
        if not entry.assessment.pending:
            entry.pending_since = None
        else:
            entry.pending_since = min(entry.pending_since or now, now)
            if now < entry.pending_since + _DRY_RUN_PATIENCE:
                return None, entry.pending_since + _DRY_RUN_PATIENCE

        status, written, stored = status_of(entry.assessment, now), entry.written, _stored(entry)
        if not self._keeps_counts[kind]:
            status = {field: status[field] for field in FMA_FIELDS}
        # If the server pruned part of the last status, it would prune it again.
        known = written.sent if written and written.stored == stored else stored
        if all(_timeless(status[field]) == _timeless(known.get(field)) for field in status):
            entry.is_stored = True
            return None, None
        if written and written.at <= now:
            if now < written.at + self._interval:
                return None, written.at + self._interval
            slowdown = _BUSY_SLOWDOWN if self._is_busy() else entry.slowdown
            too_soon = now < written.at + self._interval * slowdown
            if too_soon and _without_progress(status) == _without_progress(known):
                self._holds_progress = True
                return None, now + self._interval
        body = {"metadata": {"uid": entry.assessment.subject.meta.uid}, "status": status}
        return Write(scope, PatchStatus(kind), Priority.CONTROL, scope.name, body), None

    def _is_busy(self) -> bool:
        return self._context.scheduler.stats[QueueName.LAUNCHERS].depth > 0

    def _announce(self, assessment: Assessment) -> None:
        subject, rollout, events = assessment.subject, assessment.rollout, self._context.events
        for reason, text in assessment.warnings:
            events.append(EventRecord(subject, reason, text, once_per=(subject.meta.uid, text)))
        if rollout and isinstance(subject, Config) and not subject.options.is_next:
            history = self._cluster.history
            for event in list(rollout_events(self._cluster, subject.meta.ref, rollout)):
                events.append(event)
                if event.reason == "RolloutCompleted":
                    record = history.rollouts[rollout.config]
                    history.rollouts[rollout.config] = structs.replace(record, complete=True)
                    history.touch()
                    self._context.changed_namespaces.add(subject.meta.namespace)

    def _announce_errors(self, entry: _Entry, status: Json) -> None:
        """Records an Event for each error that this status is the first to show."""
        assessment, meta = entry.assessment, entry.assessment.subject.meta
        reported = {source_of(str(error)) for error in _stored(entry).get("errors") or ()}
        warned_of = {each.reason for each in assessment.warnings}
        for reason, text in assessment.errors:
            is_new = source_of(text) not in reported and reason not in warned_of
            if is_new and text in (status["errors"] or ()):
                once = (meta.uid, meta.resource_version, source_of(text))
                event = EventRecord(assessment.subject, reason, text, once_per=once)
                self._context.events.append(event)

    def _announce_stranded(self, now: float) -> None:
        context, before, self._stranded = self._context, self._stranded, set()
        for each in stranded_requesters(self._cluster, context.counts, now):
            if context.synced(each.requester.namespace):
                self._stranded.add(once := (each.requester.uid, each.cause))
                if once not in before:
                    text = each.text(self._cluster)
                    event = EventRecord(each.requester, "RequesterStranded", text, once_per=once)
                    context.events.append(event)

    def _announce_models(self, now: float) -> None:
        cluster, before, self._about_models = self._cluster, self._about_models, set()
        for model in cluster.inventory.server_configs.values():
            try:
                findings = (*model_errors(cluster, model, now), *model_warnings(cluster, model))
            except Exception as error:
                cluster.halts.note(Halt.of_model(Stage.REPORT, model), error, now)
                continue
            for reason, text in findings:
                self._about_models.add(found := (model.uid, text))
                if found not in before:
                    self._context.events.append(EventRecord(model, reason, text))

    def _announce_gpus_without_room(self) -> None:
        cluster, no_room = self._cluster, self._context.allocator.sleepers.totals.no_room
        for (namespace, why), nodes in no_room.items():
            node = next(iter(nodes))
            for key in (x for x in cluster.keys_on(node) if x.namespace == namespace):
                if (config := cluster.configs.get(key.config_ref)) and cluster.is_steered(key):
                    text, once = f"on {node}, {why}", (config.meta.uid, why)
                    event = EventRecord(config, "NoRoomForSleepers", text, once_per=once)
                    self._context.events.append(event)

    def _announce_go_populators(self) -> None:
        before, self._go_populators = self._go_populators, {*go_populator_warnings(self._cluster)}
        self._context.log += map(LogLine, sorted(self._go_populators - before))


def _kind_of(scope: Subject) -> StatusKind:
    return "config" if scope.queue is QueueName.CONFIG_STATUSES else "policy"


def _stored(entry: _Entry) -> Json:
    """Returns the object's status: from the cache, or from our last write if that is newer."""
    subject, written = entry.assessment.subject, entry.written
    is_newer = written and written.version > version_number(subject.meta.resource_version)
    return written.stored if written and is_newer else subject.status


def _timeless(value: object) -> object:
    """Returns the value without transition times, which differ whenever the cache lags."""
    if isinstance(value, list):
        return [_timeless(item) for item in value] or None
    if isinstance(value, dict):
        return {k: _timeless(item) for k, item in value.items() if k != "lastTransitionTime"}
    return value


def _without_progress(status: Json) -> object:
    """Returns the status without what a fill keeps changing: counts, and nodes in messages."""
    steady = {
        field: value for field, value in status.items() if value and field not in COUNT_FIELDS
    }
    steady["rollout"] = (status.get("rollout") or {}).get("phase")
    steady["conditions"] = [
        each | {"message": ""} if each.get("reason") == NOT_READY else each
        for each in status.get("conditions") or ()
    ]
    return _timeless(steady)
