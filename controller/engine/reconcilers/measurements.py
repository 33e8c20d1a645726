"""Asks the metrics API for the memory of one sleeper of each model. The API is optional."""

from cache.backoff import doubling
from controller.engine.context import Context, Retry
from controller.engine.scheduling.scheduler import Work
from controller.engine.writes import Outcome, Priority, QueueName, ReadMemory, Subject, Write
from controller.model.names import Ref
from controller.model.pods import Launcher
from controller.model.quantity import MIB
from controller.state.profiles import SizeSource

# A sample from the second in which the model fell asleep may still show it awake.
_SETTLING_SECONDS = 5.0
# metrics-server takes a sample every 15 to 60 s.
_FIRST_RETRY, _LONGEST_RETRY = 12.0, 6 * 3600.0
# An absent API and a Pod that is not sampled yet both give 404. The fourth attempt is after 84 s.
_ATTEMPTS_BEFORE_A_GUESS = 4


class Measurements:
    def __init__(self, context: Context) -> None:
        self._context, self._cluster = context, context.cluster
        self._sleepers = context.allocator.sleepers
        self._retries: dict[Subject, tuple[int, float]] = {}  # each with its attempts and next time

    def refresh(self) -> None:
        wanted, self._sleepers.to_measure = self._sleepers.to_measure, set()
        for config, digest in sorted(wanted):
            scope = Subject(QueueName.MEASUREMENTS, config.namespace, f"{config.name}/{digest}")
            if scope not in self._context.scheduler.timers:
                self._context.scheduler.mark(scope, Priority.CONTROL)

    def plan(self, scope: Subject, cause: Priority, now: float) -> Work:
        config, digest = _model_of(scope)
        if not self._cluster.inventory.holders(config.namespace, digest):
            self._retries.pop(scope, None)
        if self._sample(scope) is None:
            return Work()
        due_at = self._retries.get(scope, (0, now))[1]
        return Work(Priority.CONTROL) if now >= due_at else Work(None, due_at)

    def begin(self, scope: Subject, priority: Priority, now: float) -> Write | None:
        launcher = self._sample(scope)
        return Write(scope, ReadMemory(launcher), priority, launcher.name) if launcher else None

    def record(self, outcome: Outcome, now: float) -> Retry | None:
        scope, request, cluster = outcome.write.scope, outcome.write.request, self._cluster
        assert isinstance(scope, Subject) and isinstance(request, ReadMemory)
        config, digest = _model_of(scope)
        held, failure = cluster.inventory.instances(request.launcher), outcome.failure
        is_fresh = len(held) == 1 and outcome.sampled_at >= held[0].last_used + _SETTLING_SECONDS
        if not failure and is_fresh and cluster.profiles.could_be(config, digest, outcome.memory):
            mebibytes = min(outcome.memory // MIB, 2**26)
            cluster.history.learn(config, digest, measured_mebibytes=mebibytes)
            self._retries.pop(scope, None)
            return None
        attempts = self._retries.get(scope, (0, now))[0] + 1
        self._retries[scope] = attempts, now + doubling(attempts, _FIRST_RETRY, _LONGEST_RETRY)
        if held and (
            attempts >= _ATTEMPTS_BEFORE_A_GUESS or (failure and failure.lacks_permission)
        ):
            cluster.history.learn(config, digest, is_unmeasurable=True)
        return None

    def _sample(self, scope: Subject) -> Launcher | None:
        """Returns the launcher to measure: the one in which this model has slept alone longest."""
        config, digest = _model_of(scope)
        cluster, inventory = self._cluster, self._cluster.inventory
        if cluster.profiles.size(config, digest).source is SizeSource.MEASURED:
            return None
        found = []
        for uid in inventory.holders(config.namespace, digest):
            contents = inventory.contents[uid]
            launcher = cluster.occupancy.launcher(contents.key, uid)
            if launcher is None or not launcher.idle or not launcher.ready or launcher.preloader:
                continue
            if (
                contents.running
                and len(contents.running) == 1
                and contents.key.config_ref == config
            ):
                found.append((contents.running[0].last_used, uid, launcher))
        return min(found)[2] if found else None


def _model_of(scope: Subject) -> tuple[Ref, str]:
    config, _, digest = scope.name.partition("/")
    return Ref(scope.namespace, config), digest
