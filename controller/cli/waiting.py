"""Watches the cluster until the pool is ready, for `status --wait`."""

import time
from itertools import chain
from typing import Any

import anyio

from controller.cli.inspector import Inspector, inspecting
from controller.cli.output import counted
from controller.cli.reports.pool import is_awaited, pool_report
from controller.cli.warnings import lease_warnings
from controller.model.duration import format_duration
from controller.model.fields import Json
from controller.model.population_policies import Policy

_LEAST_PAUSE = 0.2
_LEADER_INTERVAL = 5.0


async def await_pool(values: dict[str, Any], timeout: float) -> tuple[Json, str]:
    """Returns the last report of `status`, and why the pool is not ready, if it is not."""
    deadline = None
    while True:
        async with inspecting(values) as inspector:
            watch = _PoolWatch(inspector, await lease_warnings(inspector))
            deadline = deadline or time.monotonic() + timeout
            failure = await watch.wait(timeout, deadline - time.monotonic())
        # Options decide how objects are decoded, so new ones need new lists.
        if not inspector.has_outdated_options():
            return watch.report, failure


class _PoolWatch:
    def __init__(self, inspector: Inspector, warnings: list[str]) -> None:
        """`warnings` are those about the Lease."""
        self._inspector, self._warnings = inspector, warnings
        self._leader_read_at = time.monotonic()
        self._assess()

    async def wait(self, timeout: float, left: float) -> str:
        """Returns why the pool is not ready, or nothing if it is."""
        if absent := self._inspector.absent_namespaces:
            return f"there is no such namespace: {', '.join(absent)}"
        if left > 0 and not self.report["ready"]:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._inspector.caches.run)
                with anyio.move_on_after(left):
                    await self._follow()
                problems = self._problems()
                tasks.cancel_scope.cancel()
            if problems and not self.report["ready"]:
                self.report["errors"] += problems
                return f"cannot tell whether the pool is ready: {'; '.join(problems)}"
        if self.report["ready"]:
            return ""
        return f"the pool is not ready after {format_duration(timeout)}: {self._cause}"

    async def _follow(self) -> None:
        inspector, caches = self._inspector, self._inspector.caches
        seen, pause = caches.resource_versions(), _LEAST_PAUSE
        while not self.report["ready"]:
            await anyio.sleep(pause)
            started = time.monotonic()
            if any(each.problem and each.problem.lacks_permission for each in caches.required):
                return
            is_due = started - self._leader_read_at >= _LEADER_INTERVAL
            if self._problems() or not (is_due or caches.resource_versions() != seen):
                continue
            if is_due:
                await self._reread_leader()
                if inspector.has_outdated_options():
                    return
            await inspector.assume_dry_runs()
            # A list may have been lost during those requests.
            if not self._problems():
                seen, started = caches.resource_versions(), time.monotonic()
                self._assess()
                # Most of the time goes to the watches, however large the cluster.
                pause = max(_LEAST_PAUSE, 3 * (time.monotonic() - started))

    async def _reread_leader(self) -> None:
        inspector, before = self._inspector, self._inspector.leader
        await inspector.reread_leader()
        self._warnings = await lease_warnings(inspector)
        self._leader_read_at = time.monotonic()
        if inspector.leader.histories != before.histories:
            await inspector.start()

    def _problems(self) -> list[str]:
        """Returns why the caches may be partial or stale."""
        caches = self._inspector.caches
        texts = {x.problem.advice(x.scope.resource) for x in caches.required if x.problem}
        if not texts and not self._inspector.is_whole():
            return ["the cluster is still being listed again"]
        return sorted(texts)

    def _assess(self) -> None:
        self.report: Json = pool_report(self._inspector, self._warnings)
        """The last report that was made from complete lists."""
        short = sum(row["short"] - row["shortOnCordoned"] for row in self.report["pools"])
        short += sum(row["unplaced"] for row in self.report["totalsNotPlaced"])
        in_error = (
            f"{self._inspector.title(*each.subject.meta.ref)}: {each.errors[0].text}"
            for each in self._inspector.assessments()
            if each.errors and (isinstance(each.subject, Policy) or each.total.wanted)
        )
        of_models = (
            f"model {self._inspector.title(each['namespace'], each['model'])} has {each['held']} "
            f"of {counted(each['wanted'], 'spare')}: {each['whyMissing']}"
            for each in self.report["spares"]
            if is_awaited(each)
        )
        others = () if short else chain(of_models, self.report["errors"])
        self._cause = next(chain(in_error, others), f"it lacks {counted(short, 'Ready launcher')}")
