"""Starts the preloaders that the dispatcher orders, follows them, and removes them."""

from collections import Counter

from controller.allocation.spares.sites import Order
from controller.allocation.spares.stock import CONFIRMATION_SECONDS
from controller.engine.changes import Record
from controller.engine.context import Context, LogLine, Retry
from controller.engine.reconcilers.strays import Strays
from controller.engine.scheduling.scheduler import Work
from controller.engine.writes import (
    CreatePreloader,
    DeletePreloader,
    Lane,
    Outcome,
    Priority,
    Subject,
    Write,
)
from controller.launcher.preloader_pod import preloader_claim, preloader_pod
from controller.model import names
from controller.model.configs import Config
from controller.model.fields import Json
from controller.model.names import Ref
from controller.model.nodes import Node
from controller.model.placements import Placement
from controller.model.pods import Launcher
from controller.model.preloaders import Preloader
from controller.model.preloads import Job, Status
from controller.model.quotas import Quota
from controller.model.requesters import InactiveRequester
from controller.model.server_configs import ServerConfig
from controller.planning import preloaders as rules
from controller.planning.events import EventRecord
from controller.state.gpus import HandOut
from controller.state.preloads import results_of

_UNSEEN_SECONDS = 30.0
# A bound launcher is not patched, so the report is the only record until it is released.
_UNSAVED_SECONDS = 3600.0


class Preloaders:
    def __init__(self, context: Context) -> None:
        self.results: Counter[tuple[Ref, Status]] = Counter()  # by config
        self.gpu_seconds: dict[Ref, float] = {}  # by config
        self._context, self._cluster, self._history = (
            context,
            context.cluster,
            context.cluster.history,
        )
        self._pods, self._allocator = context.cluster.preloads.pods, context.allocator
        self._stock, self._dispatcher = context.allocator.stock, context.allocator.dispatcher
        self._unsent: dict[Ref, tuple[Json, Json | None]] = {}
        self._known: dict[Ref, Preloader] = {}  # as they last were, for those that vanish
        self._ended_at: dict[Ref, float] = {}
        self._deleted: set[Ref] = set()
        self._strays = Strays(context, self._create, self._ended_at)

    def wake_at(self) -> float | None:
        moments = self._strays.due_at, self._dispatcher.wake_at() if self._stock.wishes else None
        return min((at for at in moments if at is not None), default=None)

    def forget_deleted_configs(self) -> None:
        configs = self._cluster.configs
        self.results = Counter({each: n for each, n in self.results.items() if each[0] in configs})
        self.gpu_seconds = {each: n for each, n in self.gpu_seconds.items() if each in configs}

    def changed(self, record: Record, now: float) -> None:
        if isinstance(record, Preloader):
            self._follow(record.ref, now)
        elif isinstance(record, Launcher | Node):
            node = record.name if isinstance(record, Node) else record.node
            self._mark(*(each.ref for each in self._cluster.preloads.on(node)))
        elif isinstance(record, InactiveRequester | Quota | ServerConfig | Config):
            self._stock.changes += 1
            self._mark(*self._pods)

    def lists_changed(self, now: float) -> None:
        self._stock.changes += 1
        for ref in list(self._pods):
            self._follow(ref, now)

    def refresh(self, now: float) -> None:
        """Call it only when every key is planned."""
        self._strays.refresh(now)
        # One a step, as each ranks all the models that are short. The dispatcher asks for the next.
        if self._stock.wishes and (order := self._dispatcher.next_order(now)):
            self._start(order, now)

    def plan(self, scope: Subject, cause: Priority, now: float) -> Work:
        pod = self._pods.get(scope.ref)
        if pod is None or pod.terminating or scope.ref in self._deleted:
            return Work()
        if scope.ref in self._unsent:
            return Work(Priority.CONTROL)
        if not pod.uid and now >= pod.created + _UNSEEN_SECONDS:
            self._drop(pod, now)
            return Work()
        if not pod.uid:
            return Work(None, pod.created + _UNSEEN_SECONDS)
        if pod.is_active and self._why_stop(pod, now):
            return Work(Priority.WAITING_REQUESTER)
        if pod.is_active:
            limits = rules.SCHEDULING_SECONDS, rules.STARTING_SECONDS, rules.RUNNING_SECONDS
            return Work(None, min(at for each in limits if (at := pod.created + each) > now))
        is_unconfirmed = self._stock.is_under_way(pod)
        until = self._ended_at[pod.ref] + (
            CONFIRMATION_SECONDS if is_unconfirmed else _UNSAVED_SECONDS
        )
        is_done = not is_unconfirmed and rules.is_saved(pod, self._cluster)
        return Work(Priority.CONTROL) if is_done or now >= until else Work(None, until)

    def begin(self, scope: Subject, priority: Priority, now: float) -> Write | None:
        if self.plan(scope, priority, now).priority is None:
            return None
        pod = self._pods[scope.ref]
        if bodies := self._unsent.pop(scope.ref, None):
            return Write(scope, CreatePreloader(bodies[1]), priority, pod.name, bodies[0])
        if pod.is_active:
            fields = {"pod": names.title(pod.ref), "why": self._why_stop(pod, now)}
            self._context.log.append(LogLine("stopping a preloader", fields, "info"))
            if failure := rules.why_failed(pod, now):
                self._note_failure(pod, pod.job.wanted_for, failure, now)
        return Write(scope, DeletePreloader(pod.uid), priority, pod.name)

    def record(self, outcome: Outcome, now: float) -> Retry | None:
        scope, failure = outcome.write.scope, outcome.failure
        assert isinstance(scope, Subject)
        if (pod := self._pods.get(scope.ref)) is None:
            return None
        if isinstance(outcome.write.request, DeletePreloader):
            if failure and not failure.outdated:
                return Retry(failure.message)
            self._deleted.add(pod.ref)
        elif failure and not failure.uncertain:
            if not failure.quota:
                why = f"a preloader cannot be created: {failure.message}"
                self._note_failure(pod, pod.job.wanted_for, why, now)
            if not pod.uid:
                self._drop(pod, now)
        return None

    def _mark(self, *pods: Ref) -> None:
        for ref in pods:
            self._context.scheduler.mark(Subject(Lane.PRELOADERS, *ref), Priority.CONTROL)

    def _why_stop(self, pod: Preloader, now: float) -> str:
        if pod.unschedulable and now >= pod.created + rules.SCHEDULING_SECONDS:
            return pod.unschedulable
        return rules.why_failed(pod, now) or rules.why_unwanted(
            pod, self._cluster, self._dispatcher, now
        )

    def _follow(self, ref: Ref, now: float) -> None:
        current, last = self._pods.get(ref), self._known.pop(ref, None)
        pod = current or last
        if pod and not (current and current.is_active) and ref not in self._ended_at:
            self._ended_at[ref] = now
            self._note_end(pod, now, was_watched=last is not None)
        if current:
            self._known[ref] = current
            self._mark(ref)
        else:
            self._ended_at.pop(ref, None)
            self._deleted.discard(ref)
        if pod and not (current and current.is_active and not current.terminating):
            self._stock.changed.add(Ref(pod.namespace, pod.job.wanted_for))

    def _note_end(self, pod: Preloader, now: float, *, was_watched: bool) -> None:
        job, config, results = pod.job, pod.key.config_ref, list(results_of(pod))
        if pod.scheduled and was_watched:
            spent = job.gpus * max(now - pod.created, 0)
            self.gpu_seconds[config] = self.gpu_seconds.get(config, 0.0) + spent
        if pod.report and pod.report.error:
            self._note_failure(pod, job.wanted_for, pod.report.error, now)
        self._strays.note_end(pod)
        for load, result in results:
            self.results[config, result.status] += was_watched
            if result.status is Status.LOADED:
                self._history.end_preload_failure(
                    Ref(pod.namespace, load.model.name), job.template_hash
                )
                fields = {"model": load.model.name, "key": str(pod.key)}
                fields["displaced"] = ",".join(each.model for each in load.victims)
                self._context.log.append(LogLine("preloaded a model", fields, "info"))
            elif result.status is not Status.SKIPPED:
                self._note_failure(pod, load.model.name, result.message, now)
        loaded = any(result.status is Status.LOADED for _, result in results)
        never_ran = not (pod.report or pod.running)
        self._dispatcher.note_end(job.node, now, loaded=loaded, unschedulable=never_ran)

    def _note_failure(self, pod: Preloader, name: str, why: str, now: float) -> None:
        model = self._cluster.inventory.server_configs.get(Ref(pod.namespace, name))
        if model and not pod.job.cleanup:
            self._history.preload_failed(model, pod.job.template_hash, why, now)
            self._allocator.touch_nodes((pod.job.node,))
            text = f"the preload on {pod.job.node} failed: {why}"
            self._context.events.append(
                EventRecord(model, "PreloadFailed", text, once_per=(pod.ref, name))
            )

    def _drop(self, pod: Preloader, now: float) -> None:
        """Forgets one that was never created."""
        self._reindex(pod, None, now)

    def _reindex(self, old: Preloader | None, new: Preloader | None, now: float) -> None:
        pod = new or old
        assert pod
        keys = self._cluster.pods.preloader_changed(old, new, now)
        self._context.scheduler.mark_all(sorted(keys), Priority.BULK)
        self._allocator.touch_nodes((pod.job.node,))
        self._follow(pod.ref, now)

    def _start(self, order: Order, now: float) -> None:
        staged = order.template.hash != self._cluster.revisions[order.key.config_ref].hash
        job = rules.job_for(order, self._context.with_suffix("preloader-"), staged=staged)
        model = order.wish.model
        owner = {"kind": "InferenceServerConfig", "name": model.name, "uid": model.uid}
        self._create(model.namespace, job, order.wish.placement, owner, now)

    def _create(
        self, namespace: str, job: Job, placement: Placement, owner: Json, now: float
    ) -> None:
        cluster, options = self._cluster, self._cluster.options
        aimed = cluster.gpus.hand_out(job.node) is HandOut.AIMED
        claims = aimed or not cluster.types.nodes[job.node].allocatable.get(names.NVIDIA_GPU)
        runs = {
            "image": options.preloader_image,
            "priorityClassName": options.preloader_priority_class,
            "imagePullSecrets": options.preloader_pull_secrets,
        }
        claim = preloader_claim(job, aimed=aimed) if claims and job.gpus else None
        pod = Preloader(namespace, job.name, job, now)
        self._unsent[pod.ref] = preloader_pod(job, placement, owner, runs, claims=claims), claim
        self._reindex(None, pod, now)
