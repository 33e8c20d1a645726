"""Keeps the selectors of steered DeviceClasses equal to what the allocation offers."""

import math

from controller.engine.context import Context, LogLine, Retry
from controller.engine.scheduling.scheduler import Work
from controller.engine.writes import (
    FailureKind,
    Outcome,
    PatchSelector,
    Priority,
    QueueName,
    Subject,
    Write,
)
from controller.model import names
from controller.reporting.device_classes import why_left_alone
from controller.state.cluster import OptionalApi
from controller.state.counting import put

_RETRY_SECONDS = 5.0
# Changes that come this close together share one patch.
_GATHER_SECONDS = 0.02
_NO_PERMISSION = "we may not patch deviceclasses.resource.k8s.io; grant that with a ClusterRole"


class DeviceClasses:
    def __init__(self, context: Context) -> None:
        self._context, self._cluster = context, context.cluster
        self._offers = context.allocator.devices
        self._refreshed_at = -math.inf
        self._postponed: set[str] = set()
        """The classes to plan once every node is allocated."""
        self._outdated: dict[str, int] = {}
        """Versions that we have written over, or that admission refused a patch of."""
        self._warnings: dict[str, str] = {}  # by class, or by "" for all

    @property
    def wake_at(self) -> float | None:
        is_behind = self._postponed or self._offers.changed
        return self._refreshed_at + _GATHER_SECONDS if is_behind else None

    def changed(self, name: str) -> None:
        self._context.scheduler.mark(Subject(QueueName.DEVICE_CLASSES, "", name), Priority.CONTROL)

    def lists_changed(self) -> None:
        if self._cluster.options.steer_devices:
            problem = self._cluster.problem_with(OptionalApi.DEVICES, "")
            self._warn("", f"device steering is off: {problem}" if problem else "")
            self._outdated.clear()
            self._postponed.update(self._cluster.device_classes)

    def refresh(self, now: float) -> None:
        """Marks for planning the classes whose offers have changed."""
        gathering = self._refreshed_at <= now < self._refreshed_at + _GATHER_SECONDS
        if self.wake_at is not None and not gathering and not self._context.allocator.has_work:
            for name, each in self._cluster.device_classes.items():
                if name in self._postponed or each.asleep in self._offers.changed:
                    self.changed(name)
            self._postponed, self._offers.changed, self._refreshed_at = set(), set(), now

    def plan(self, scope: Subject, cause: Priority, now: float) -> Work:
        return Work(Priority.CONTROL if self._new_selector(scope.name) else None)

    def begin(self, scope: Subject, priority: Priority, now: float) -> Write | None:
        if not (expression := self._new_selector(scope.name)):
            return None
        version = self._cluster.device_classes[scope.name].version
        notes = {names.WRITER: self._context.setup.release}
        body = {
            "metadata": {"resourceVersion": str(version), "annotations": notes},
            "spec": {"selectors": [{"cel": {"expression": expression}}]},
        }
        return Write(scope, PatchSelector(version), priority, scope.name, body)

    def record(self, outcome: Outcome, now: float) -> Retry | None:
        name, request, failure = outcome.write.name, outcome.write.request, outcome.failure
        assert isinstance(request, PatchSelector)
        if failure is None or failure.outdated:
            self._warn("", "")
            self._warn(name, "")
        elif failure.lacks_permission:
            # The API's message names whichever class came first, so use a general one.
            self._warn("", f"device steering is off: {_NO_PERMISSION}")
            return Retry(failure.message, _RETRY_SECONDS)
        elif failure.kind in (FailureKind.DENIED, FailureKind.INVALID):
            self._warn(name, f"DeviceClass {name} is not steered: {failure.message}")
        else:
            return Retry(failure.message)
        self._outdated[name] = request.version
        return None

    def _new_selector(self, name: str) -> str:
        """Returns the expression to write, or nothing if the class needs no patch."""
        context, cluster = self._context, self._cluster
        if (steered := cluster.device_classes.get(name)) is None:
            self._outdated.pop(name, None)
            self._warn(name, "")
            return ""
        if why := why_left_alone(steered, cluster.served, context.setup.release):
            self._warn(name, why)
            return ""
        namespaces = [steered.asleep[0]] if steered.asleep else cluster.served
        if context.allocator.has_work:
            self._postponed.add(name)
            return ""
        is_known = any(map(context.synced, namespaces))
        if not is_known or cluster.problem_with(OptionalApi.DEVICES, "") is not None:
            return ""
        expression = self._offers.expression(steered.asleep)
        is_current = steered.writer and steered.expressions == (expression,)
        return "" if is_current or self._outdated.get(name) == steered.version else expression

    def _warn(self, name: str, text: str) -> None:
        if text and self._warnings.get(name) != text:
            self._context.log.append(LogLine(text))
        put(self._warnings, name, text or None)
