"""Keeps a PodDisruptionBudget on each namespace's bound launchers.

Evicting a bound launcher ends its requester, whatever the requester's own budget says. A drain
fails on a Pod that has two budgets, so ours leaves out the launchers that a user's budget selects.
Ours exists only while it protects a launcher, as it would otherwise block some cluster upgrades.
"""

from collections.abc import Iterator

from cache.backoff import doubling
from controller.engine.context import Context, LogLine, Retry
from controller.engine.scheduling.scheduler import Work
from controller.engine.writes import Outcome, Priority, PutBudget, QueueName, Subject, Write
from controller.model import names
from controller.model.disruption_budgets import OUR_BUDGET, DisruptionBudget, our_budget
from controller.model.fields import Json
from controller.model.pods import Launcher
from controller.planning.events import EventRecord
from controller.state.cluster import OptionalApi
from controller.state.counting import put

_RETRY_SECONDS = 5.0
_LONGEST_REFUSAL = 500
# How long the binder has to put to sleep the instance of a requester that is deleted.
_UNBIND_SECONDS = 30.0


class DisruptionBudgets:
    def __init__(self, context: Context) -> None:
        self._context, self._cluster = context, context.cluster
        self._awaited: dict[str, tuple[int, float]] = {}
        """By namespace: the version that we wrote over, or 0, and until when to wait for ours."""
        self._creates: dict[str, tuple[int, float]] = {}  # by namespace: how many, and the last
        self._warned = ""

    def changed(self, namespace: str) -> None:
        self._context.scheduler.mark(
            Subject(QueueName.BUDGETS, namespace, OUR_BUDGET), Priority.CONTROL
        )

    def lists_changed(self) -> None:
        cluster = self._cluster
        for namespace in {*cluster.budgets, *cluster.bound, *cluster.history.budget_refusals}:
            self.changed(namespace)
        problems = (cluster.problem_with(OptionalApi.BUDGETS, each) for each in cluster.served)
        problem = next(filter(None, problems), "") if cluster.options.bound_launcher_budget else ""
        if problem and problem != self._warned:
            self._context.log.append(LogLine(f"a drain can evict bound launchers: {problem}"))
        self._warned = problem

    def plan(self, scope: Subject, cause: Priority, now: float) -> Work:
        namespace, options = scope.namespace, self._cluster.options
        ours, wanted = self._ours(namespace), self._wanted(namespace, now)
        version, until = self._awaited.pop(namespace, (-1, 0.0))
        if now < until and version == (ours.version if ours else 0):
            self._awaited[namespace] = version, until
            return Work(None, until)
        if (problem := self._cluster.problem_with(OptionalApi.BUDGETS, namespace)) is not None:
            self._set_refusal(namespace, problem if wanted else "")
            return Work()
        if wanted is None:
            self._creates.pop(namespace, None)
        if ours.has_spec_of(wanted) if ours and wanted else not (ours or wanted):
            self._set_refusal(namespace, "")
            deadlines = (at for _, at in self._deserted(namespace) if at > now)
            return Work(None, min(deadlines, default=None))
        if ours:
            return Work(Priority.CONTROL)
        # Back off from creating the budget, as someone may keep deleting it.
        creates, last = self._creates.get(namespace, (0, 0.0))
        if creates > 1 and now < (
            due := last + doubling(creates - 1, 1, options.refusal_backoff_max)
        ):
            return Work(None, due)
        return Work(Priority.CONTROL)

    def begin(self, scope: Subject, priority: Priority, now: float) -> Write | None:
        if self.plan(scope, priority, now).priority is None:
            return None
        request = PutBudget(self._ours(scope.namespace))
        return Write(scope, request, priority, OUR_BUDGET, self._wanted(scope.namespace, now))

    def record(self, outcome: Outcome, now: float) -> Retry | None:
        namespace, request = outcome.write.scope.namespace, outcome.write.request
        assert isinstance(request, PutBudget)
        if (failure := outcome.failure) and not failure.outdated:
            if failure.message != self._warned:
                self._warned = failure.message
                text = f"a drain in {namespace} may evict bound launchers: {failure.message}"
                self._context.log.append(LogLine(text))
            if not failure.uncertain:
                self._set_refusal(namespace, failure.message)
            return Retry(failure.message, _RETRY_SECONDS if failure.lacks_permission else 0.0)
        existing = request.existing
        self._awaited[namespace] = existing.version if existing else 0, now + _RETRY_SECONDS
        if existing is None:
            creates, last = self._creates.get(namespace, (0, 0.0))
            is_recent = now < last + self._cluster.options.replace_backoff_reset
            put(self._creates, namespace, (creates + 1 if is_recent else 1, now))
        return None

    def _ours(self, namespace: str) -> DisruptionBudget | None:
        return self._cluster.budgets.get(namespace, {}).get(OUR_BUDGET)

    def _set_refusal(self, namespace: str, message: str) -> None:
        history, message = self._cluster.history, message[:_LONGEST_REFUSAL]
        if history.budget_refusals.get(namespace, "") != message:
            put(history.budget_refusals, namespace, message or None)
            history.touch()
            self._context.changed_namespaces.add(namespace)

    def _wanted(self, namespace: str, now: float) -> Json | None:
        cluster = self._cluster
        if not cluster.options.bound_launcher_budget:
            return None
        bound = cluster.bound.get(namespace, {}).values()
        left_out = {each.name: each for each, at in self._deserted(namespace) if at <= now}
        theirs = [x for x in cluster.budgets.get(namespace, {}).values() if x.name != OUR_BUDGET]
        if theirs:
            left_out |= {each.name: each for each in bound if self._is_covered(each, theirs)}
        if not any(each.live and each.name not in left_out for each in bound):
            return None
        return our_budget({dict(x.labels).get(names.DUAL, "") for x in left_out.values()} - {""})

    def _deserted(self, namespace: str) -> Iterator[tuple[Launcher, float]]:
        """Yields each launcher whose requester is being deleted, and when it may be evicted.

        The binder cannot release a launcher whose instance is loading or dead, so a drain would
        hang on it.
        """
        occupancy = self._cluster.occupancy
        for ending in self._cluster.pods.ending.values():
            keys = occupancy.keys_on(ending.pod.node) if ending.namespace == namespace else ()
            for each in (x for key in keys for x in occupancy.launchers(key)):
                if each.requester_uid == ending.pod.uid and each.namespace == namespace:
                    yield each, ending.since + _UNBIND_SECONDS if each.serving else 0.0

    def _is_covered(self, launcher: Launcher, budgets: list[DisruptionBudget]) -> bool:
        """Whether a user's budget selects the launcher, so that ours must leave it out.

        Ours stays if the user's would let a drain bypass the budget of the launcher's requester.
        """
        own = next((each for each in budgets if each.selects(launcher.labels)), None)
        if own is None or not own.allows_eviction:
            return own is not None
        requesters = self._cluster.occupancy.requesters_on(launcher.node)
        labels = next((x.labels for x in requesters if x.uid == launcher.requester_uid), None)
        other = next((x for x in budgets if labels and x != own and x.selects(labels)), None)
        if other and (config := self._cluster.configs.get(launcher.config_ref)):
            text = (
                f"PodDisruptionBudget {own.name} would let a drain evict bound launchers, and so "
                f"bypass {other.name}, which protects their requesters. Ours stays on them, and "
                f"a drain fails on their two budgets. Delete {own.name}."
            )
            self._context.events.append(EventRecord(config, "BudgetsOverlap", text, once_per=text))
        return other is None
