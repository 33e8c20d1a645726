"""The informers, feeding one Engine. They run on the leader, on a standby and in the commands."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import structlog

from cache.client import Client
from cache.clock import Clock
from cache.informer import Informer, Scope, Tuning
from cache.resources import PODS, Resource
from cache.store import Store
from controller.engine.changes import Availability, Changed, Listed, Record, Rewound
from controller.engine.engine import Engine
from controller.model.configs import Config
from controller.model.halted import stand_in
from controller.runtime.broadcast import Broadcast
from controller.runtime.kinds import (
    BUDGETS,
    DEVICE_CLASSES,
    LIMIT_RANGES,
    OPTIONAL,
    POD_GROUPS,
    QUOTAS,
    RESOURCE_SLICES,
    WatchedKind,
    watched_kinds,
)
from controller.runtime.telemetry.health import Health
from controller.state.cluster import OptionalApi

ResourceVersions = Mapping[str, int]
"""For each informer, the version of the last change that it has seen."""

# Normally a standby has seen it all before the Lease is free. If not by now, its watch lags.
_CATCH_UP_SECONDS = 0.3
# An optional kind may never exist, and asking often would only fill the audit log.
_UNNEEDED_KIND_RETRY = 600.0

log = structlog.get_logger()


class Caches:
    def __init__(
        self, client: Client, engine: Engine, tuning: Tuning, clock: Clock, health: Health
    ) -> None:
        self.engine, self.namespaces = engine, engine.setup.served
        self.rewinds = 0
        self.progressed = Broadcast()
        self._client, self._tuning, self._clock, self._health = client, tuning, clock, health
        self._informers: dict[tuple[Resource, str], Informer[Record]] = {
            (kind.resource, namespace): self._informer(kind, namespace)
            for kind in watched_kinds(engine.cluster.options)
            for namespace in (
                self.namespaces if kind.resource.namespaced and not kind.everywhere else ("",)
            )
        }
        self.informers: list[Informer[Any]] = list(self._informers.values())
        self.required = [each for each in self.informers if each.scope.resource not in OPTIONAL]
        self._report_availability(self.namespaces)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for informer in self.informers:
                tasks.start_soon(informer.run, name=f"watch {informer.scope}")

    async def wait_until_any_listed(self) -> None:
        await self.progressed.until(lambda: self.engine.cluster.listed)

    def pod_version(self, namespace: str) -> int:
        """Returns how far the namespace's Pod cache has come."""
        return self._informers[PODS, self.engine.cluster.served_as(namespace)].version

    def resource_versions(self) -> ResourceVersions:
        return {str(informer.scope): informer.changed_version for informer in self.informers}

    async def catch_up(self, resource_versions: ResourceVersions) -> None:
        """Afterwards a usable cache knows all that the last leader knew or did."""

        def behind() -> list[Informer[Any]]:
            return [
                i
                for i in self.informers
                if i.version < resource_versions.get(str(i.scope), math.inf)
            ]

        with anyio.move_on_after(_CATCH_UP_SECONDS if resource_versions else 0):
            await self.progressed.until(
                lambda: not any(str(i.scope) in resource_versions for i in behind())
            )
        for informer in behind():
            informer.relist()

    def relist_inputs(self) -> ResourceVersions:
        """Lists again the kinds that no leader writes. Any version of theirs then suffices."""
        inputs = [each for each in self.informers if each.scope.resource not in (PODS, POD_GROUPS)]
        for informer in inputs:
            informer.relist()
        return {str(informer.scope): 0 for informer in inputs}

    def rewind(self) -> None:
        """Lists everything again, as versions have gone backwards."""
        log.warning("resource versions went backwards, as after a restore of etcd; listing again")
        for informer in self.informers:
            informer.version = informer.changed_version = 0
            informer.relist()
        self.rewinds += 1
        self.engine.apply(Rewound(), self._clock.now())

    def _informer(self, kind: WatchedKind, namespace: str) -> Informer[Record]:
        informer: Informer[Record] = Informer(
            self._client,
            Scope(kind.resource, namespace, kind.selector, kind.gather),
            Store(
                kind.decode, self._on_change, partial(stand_in, kind.resource.plural, kind.decode)
            ),
            on_state=lambda: self._on_state(informer),
            on_rewind=self.rewind,
            tuning=self._tuning,
            clock=self._clock,
        )
        return informer

    def _on_change(self, old: Record | None, new: Record | None) -> None:
        self.engine.apply(Changed(old, new), self._clock.now())
        if isinstance(new or old, Config):
            self._pace_optional_kinds()
        self.progressed.notify()

    def _on_state(self, informer: Informer[Any]) -> None:
        scope, problem = informer.scope, informer.problem
        is_needed = scope.resource not in OPTIONAL or scope.resource == RESOURCE_SLICES
        if problem and is_needed and not _is_absent(informer):
            self._health.report(str(scope), problem.advice(scope.resource))
        else:
            self._health.clear(str(scope))
        if scope.resource in OPTIONAL:
            self._report_availability((scope.namespace,) if scope.namespace else self.namespaces)
            self._pace_optional_kinds()

        # ResourceSlices count toward a node's GPUs, so they are waited for unless they are absent.
        incomplete = {
            each.scope.namespace if each.scope.resource.namespaced else None
            for each in (*self.required, self._informers[RESOURCE_SLICES, ""])
            if not each.complete and not _is_absent(each)
        }
        versions = {
            each: (self._informers[PODS, each].version, self._informers[POD_GROUPS, each].version)
            for each in self.namespaces
            if incomplete.isdisjoint((each, None))
        }
        self.engine.apply(Listed(versions), self._clock.now())
        self.progressed.notify()

    def _report_availability(self, namespaces: tuple[str, ...]) -> None:
        now = self._clock.now()
        for namespace in namespaces:
            for api, resource, purpose in (
                (OptionalApi.POD_GROUPS, POD_GROUPS, "gangs need KAI's PodGroups: "),
                (OptionalApi.BUDGETS, BUDGETS, ""),
                (OptionalApi.QUOTAS, QUOTAS, ""),
            ):
                informer = self._informers[resource, namespace]
                text = None if informer.complete else ""
                if informer.problem and _is_absent(informer):
                    text = purpose + informer.problem.advice(resource)
                self.engine.apply(Availability(api, namespace, text), now)
        self.engine.apply(Availability(OptionalApi.DEVICES, "", self._devices_problem()), now)

    def _devices_problem(self) -> str | None:
        informers = [self._informers.get((kind, "")) for kind in (RESOURCE_SLICES, DEVICE_CLASSES)]
        for informer in filter(None, informers):
            if informer.problem and _is_absent(informer):
                resource = informer.scope.resource
                if informer.problem.status == 404:
                    return f"the API server does not serve {resource}, which needs Kubernetes 1.34"
                return informer.problem.advice(resource)
        return None if all(each and each.complete for each in informers) else ""

    def _pace_optional_kinds(self) -> None:
        templates = (revision.template for revision in self.engine.cluster.revisions.values())
        has_gangs = any(template and template.gang for template in templates)
        options = self.engine.cluster.options
        needs = {POD_GROUPS: has_gangs, BUDGETS: options.bound_launcher_budget}
        needs[QUOTAS] = needs[LIMIT_RANGES] = bool(options.preloader_image)
        for informer in self.informers:
            needed = needs.get(informer.scope.resource, options.steer_devices)
            if _is_absent(informer) and not needed:
                informer.tuning = replace(self._tuning, longest_retry=_UNNEEDED_KIND_RETRY)
            elif informer.tuning != self._tuning:
                informer.tuning = self._tuning
                informer.retry_now()


def _is_absent(informer: Informer[Any]) -> bool:
    """Whether this is an optional kind that the cluster lacks, or that we may not read."""
    problem = informer.problem
    return (
        informer.scope.resource in OPTIONAL and problem is not None and problem.status in (403, 404)
    )
