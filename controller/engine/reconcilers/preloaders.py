"""Creates a preloader Pod for each load in the queue, stops unwanted ones, and deletes them.

The launchers of a load are hidden, revealed and deleted by their key's plan, not here.
"""

from msgspec import structs

from controller.allocation.fit import is_being_emptied
from controller.allocation.preloading.loads import SIGNATURE_SECONDS
from controller.allocation.preloading.pods import Manifests, job_of, manifests_of
from controller.engine.changes import Record
from controller.engine.context import Context, LogLine, Retry
from controller.engine.reconcilers.load_delays import LoadDelays
from controller.engine.reconcilers.load_results import LoadResults
from controller.engine.scheduling.scheduler import Work
from controller.engine.writes import (
    CreatePreloader,
    DeletePreloader,
    Outcome,
    Priority,
    QueueName,
    Subject,
    Write,
)
from controller.model import names
from controller.model.configs import Config
from controller.model.devices import DeviceClaim
from controller.model.limit_ranges import LimitRange
from controller.model.names import Key, Ref
from controller.model.nodes import Node
from controller.model.pods import Launcher
from controller.model.preloaders import Preloader
from controller.model.quotas import Quota
from controller.model.requesters import InactiveRequester, Requester
from controller.model.server_configs import ServerConfig
from controller.planning import loads
from controller.state.halts import Halt, Stage
from controller.state.timers import earliest

# How long it may take to hide a load's launchers and then see its preloader in the watch.
_CREATION_SECONDS = 30.0
# How long a stopped preloader waits for its launchers to be deleted. A requester may need its GPUs.
_LAUNCHERS_FIRST_SECONDS = 5.0


class Preloaders:
    def __init__(self, context: Context) -> None:
        self.results, self._delays = LoadResults(context), LoadDelays(context)
        self._context, self._cluster = context, context.cluster
        self._pods, self._stopping = (
            context.cluster.preloads.pods,
            context.cluster.preloads.stopping,
        )
        self._index, self._queue = (
            context.allocator.sleepers.index,
            context.allocator.sleepers.queue,
        )
        self._unsent: dict[Ref, Manifests] = {}
        self._deleted: set[Ref] = set()
        self._ended_at: dict[Ref, float] = {}  # when this leader first saw that each had ended
        self._requesters_changed = False

    def wake_at(self) -> float | None:
        moments = None if self._queue.is_idle else self._queue.wake_at(), self._delays.wake_at
        return earliest(moments)

    def changed(self, record: Record, now: float) -> None:
        if isinstance(record, Preloader):
            self._follow(record.ref, now)
            self._requesters_changed = True
        elif isinstance(record, Launcher):
            self.launchers_changed(record.key)
        elif isinstance(record, Node):
            self._mark(*(each.ref for each in self._cluster.preloads.on(record.name)))
        elif isinstance(record, Requester | DeviceClaim):
            self._mark(*self._unsent)
        elif isinstance(record, ServerConfig | Config):
            self._mark(*self._pods)
        if isinstance(record, Requester | InactiveRequester | Quota):
            self._requesters_changed = True
        if isinstance(record, Quota | LimitRange):
            self._index.changes += 1

    def launchers_changed(self, key: Key) -> None:
        self._mark(*(each.ref for each in self._cluster.preloads.on(key.node) if each.key == key))

    def lists_changed(self, now: float) -> None:
        self._index.changes += 1
        self._requesters_changed = True
        for ref in list(self._pods):
            self._follow(ref, now)

    def stop_unwanted(self, now: float) -> None:
        """Stops the preloaders whose GPUs or quota a requester needs."""
        if self._requesters_changed and self._pods and not self._context.allocator.has_work:
            self._requesters_changed = False
            for pod, why in list(self._queue.reserve.to_stop(now)):
                self._queue.search.yield_node(pod.job.node, now)
                self._stop(pod, why, now)

    def start_next(self, now: float) -> None:
        """Starts one load at most. Call it only when every key is planned."""
        if not self._queue.is_idle and (load := self._queue.next_load(now)):
            model = load.desired.model
            with self._cluster.halts.containing(Halt.of_model(Stage.PRELOAD, model), now):
                job = job_of(self._cluster, load, self._context.with_suffix("preloader-"))
                pod = Preloader(load.key.namespace, job.name, job, now)
                self._unsent[pod.ref] = manifests_of(self._cluster, model, job)
                self._reindex(None, pod, now)
        self._delays.refresh(now)

    def plan(self, scope: Subject, cause: Priority, now: float) -> Work:
        pod = self._pods.get(scope.ref)
        if pod is None or pod.terminating or scope.ref in self._deleted:
            return Work()
        hidden = [each for each in self._launchers(pod) if each.preloader == pod.name]
        if not pod.uid:
            return self._plan_creation(pod, hidden, now)
        if pod.is_active and pod.ref not in self._stopping:
            if why := self.results.note_trouble(pod, hidden, now) or self._why_unwanted(pod):
                self._stop(pod, why, now)
            else:
                limits = loads.SCHEDULING_SECONDS, loads.STARTING_SECONDS, loads.RUNNING_SECONDS
                return Work(None, min(at for each in limits if (at := pod.created + each) > now))
        # Wait until its launchers are deleted or revealed, as a hidden launcher without a preloader
        # is deleted.
        if pod.is_active:
            # A terminating launcher may still have its instance on the GPU.
            cached = self._cluster.occupancy.launchers(pod.key)
            hidden = [each for each in cached if each.preloader == pod.name]
            until = self._stopping[pod.ref] + _LAUNCHERS_FIRST_SECONDS
        else:
            until = self._ended_at.setdefault(pod.ref, now) + 2 * SIGNATURE_SECONDS
        if hidden and now < until:
            return Work(None, until)
        return Work(Priority.WAITING_REQUESTER if pod.is_active else Priority.CONTROL)

    def begin(self, scope: Subject, priority: Priority, now: float) -> Write | None:
        if self.plan(scope, priority, now).priority is None:
            return None
        pod = self._pods[scope.ref]
        if manifests := self._unsent.pop(scope.ref, None):
            return Write(scope, CreatePreloader(manifests.claim), priority, pod.name, manifests.pod)
        self.results.note_unsigned(pod, now)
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
            self.results.note_refusal(pod, failure.message, now)
            if pod.uid:  # Only its claim was refused.
                self._stop(pod, failure.message, now)
            else:
                self._call_off(pod, now)
        return None

    def _plan_creation(self, pod: Preloader, hidden: list[Launcher], now: float) -> Work:
        """Creates the Pod once all its launchers are hidden.

        Gives up if one cannot be hidden, or if another Pod takes a launcher or a GPU meanwhile.
        """
        is_unsent, until = pod.ref in self._unsent, pod.created + _CREATION_SECONDS
        is_lost = sum(each.idle for each in self._launchers(pod)) < len(pod.job.launchers)
        gpus = self._cluster.gpus.of(pod.job.node)
        is_lost |= gpus.free < pod.job.gpus or not gpus.taken.isdisjoint(pod.job.expected)
        if pod.finished and hidden:
            return Work()
        if pod.finished or (now >= until and not is_unsent):
            self._reindex(pod, None, now)
        elif is_unsent and (is_lost or now >= until):
            if not is_lost:
                self.results.note_refusal(pod, "its launchers could not be patched", now)
            self._call_off(pod, now)
        elif is_unsent and len(hidden) == len(pod.job.launchers):
            return Work(Priority.CONTROL)
        else:
            return Work(None, until)
        return Work()

    def _why_unwanted(self, pod: Preloader) -> str:
        cluster, job = self._cluster, pod.job
        node, config = cluster.types.nodes.get(job.node), pod.key.config_ref
        if node is None or node.draining or is_being_emptied(node):
            return "its node is being emptied"
        if not any(each.preloader == pod.name or pod.v1_loads for each in self._launchers(pod)):
            return "its launchers are gone"
        if not cluster.inventory.models_with(config, job.model.digest):
            return "its model was edited or deleted"
        templates = cluster.revisions.get(config), cluster.templates.staging_of(config)
        # A malformed template has no hash, and may be about to be fixed.
        if not any(each and each.hash in (job.template_hash, "") for each in templates):
            return "its launchers' template was replaced"
        return ""

    def _stop(self, pod: Preloader, why: str, now: float) -> None:
        """Stops a load: its launchers are deleted first, and then its preloader."""
        if pod.ref in self._unsent:
            self._call_off(pod, now)
            return
        fields = {"pod": names.title(pod.ref), "why": why}
        self._context.log.append(LogLine("stopping a preloader", fields, "info"))
        self._stopping[pod.ref] = now
        self._context.scheduler.mark(pod.key, Priority.WAITING_REQUESTER)
        self._mark(pod.ref)

    def _call_off(self, pod: Preloader, now: float) -> None:
        """Cancels a load whose preloader was never created, which reveals its launchers again."""
        self._unsent.pop(pod.ref, None)
        self._reindex(pod, structs.replace(pod, finished=True), now)

    def _launchers(self, pod: Preloader) -> list[Launcher]:
        return [x for x in self._cluster.launchers(pod.key) if x.live and pod.loads_into(x.uid)]

    def _mark(self, *pods: Ref) -> None:
        for ref in pods:
            self._context.scheduler.mark(Subject(QueueName.PRELOADERS, *ref), Priority.CONTROL)

    def _follow(self, ref: Ref, now: float) -> None:
        self.results.follow(ref, now)
        if ref in self._pods:
            self._mark(ref)
        else:
            self._deleted.discard(ref)
            self._ended_at.pop(ref, None)
            self._unsent.pop(ref, None)

    def _reindex(self, old: Preloader | None, new: Preloader | None, now: float) -> None:
        """Indexes a change of a preloader that the watch does not show."""
        pod = new or old
        assert pod
        keys = self._cluster.pods.preloader_changed(old, new, now)
        self._context.scheduler.mark_all(sorted(keys), Priority.REPAIR)
        self._context.allocator.touch_nodes((pod.job.node,))
        self._follow(pod.ref, now)
