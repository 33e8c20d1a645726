"""Starts and stops the controller's parts, in order.

Endpoints come first, so that probes answer while the caches fill. The Lease is sought only with
usable caches, so a replica that cannot work never takes it from one that can. On the way out,
writes end before the Lease is released, and the caches outlive both.
"""

import asyncio
import math
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AsyncExitStack
from importlib.metadata import version

import anyio
import structlog
from prometheus_client.core import Metric

from cache.client import Client
from cache.clock import Clock
from cache.credentials import Credentials
from controller.engine.context import Setup
from controller.engine.engine import Engine
from controller.engine.scheduling.scheduler import PLAN_QUEUE, Scheduler
from controller.engine.writes import QueueName
from controller.model.names import PROGRAM
from controller.reporting.device_classes import writer_name
from controller.runtime.client_identity import user_agent
from controller.runtime.leader.leadership import Leadership
from controller.runtime.leader.lease import Elector
from controller.runtime.server_clock import ServerClock
from controller.runtime.settings import Settings
from controller.runtime.telemetry.endpoints import debug_routes, public_routes, serving
from controller.runtime.telemetry.families import Families
from controller.runtime.telemetry.health import Health
from controller.runtime.telemetry.metrics import Metrics
from controller.runtime.watches import Caches, ResourceVersions

_STALL_PROBE_SECONDS = 0.05

log = structlog.get_logger()


class Controller:
    def __init__(
        self, credentials: Credentials, settings: Settings, clock: Clock | None = None
    ) -> None:
        self.stop = asyncio.Event()
        self.leadership: Leadership | None = None
        self._settings = settings
        self.metrics = Metrics(str(credentials.configuration.host), self._collect)
        # The Lease has connections of its own, so that it never waits behind Pod writes.
        self._client, self._lease_client = (
            Client(credentials, user_agent(), timeout=limit, observer=self.metrics.observe_request)
            for limit in (settings.request_timeout, settings.renew_deadline)
        )
        self._clock = clock = ServerClock(clock or Clock(), self._client)
        self._health = Health(clock)
        setup = Setup(
            settings.namespaces,
            settings.max_in_flight,
            settings.status_interval,
            writer_name(settings.lease_namespace, settings.lease_name),
            secrets.token_hex(),
        )
        self.engine = Engine(settings.options, setup)
        self.caches = Caches(self._client, self.engine, settings.tuning, clock, self._health)
        self._elector = (
            Elector(self._lease_client, settings, clock, self._health, self.caches.relist_inputs)
            if settings.leader_elect
            else None
        )

    async def run(self) -> None:
        """Until `stop` is set."""
        settings = self._settings
        async with AsyncExitStack() as stack:
            public = public_routes(self.metrics.registry, self.problems)
            for resource in (
                serving(public, settings.metrics_host, settings.metrics_port, "--metrics-port"),
                serving(debug_routes(self._dump), "127.0.0.1", settings.debug_port, "--debug-port"),
            ):
                await stack.enter_async_context(resource)
            await stack.enter_async_context(self._client)
            await stack.enter_async_context(self._lease_client)
            log.info(
                "starting",
                version=version(PROGRAM),
                server=self._client.host,
                namespaces=",".join(settings.namespaces) or "all",
                identity=self._elector.identity if self._elector else None,
            )
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.caches.run, name="caches")
                tasks.start_soon(self._measure_stalls, name="stall probe")
                if self._elector:
                    tasks.start_soon(self._elector.informer.run, name="watch the Lease")
                resource_versions: ResourceVersions = {}
                while not self.stop.is_set():
                    resource_versions = await self._campaign_and_lead()
                if self._elector:
                    await self._elector.release(resource_versions)
                tasks.cancel_scope.cancel()
        log.info("stopped")

    def problems(self) -> list[str]:
        """Why we are not ready. A standby with warm caches is."""
        listing = [f"listing {i.scope}" for i in self.caches.required if not i.counts["lists"]]
        return self._health.problems() or listing

    async def _campaign_and_lead(self) -> ResourceVersions:
        elector = self._elector
        won: list[ResourceVersions | None] = []

        async def campaign() -> None:
            await self.caches.wait_until_any_listed()
            won.append(await elector.acquire() if elector else None)

        await _first_of(campaign, self.stop.wait)
        if self.stop.is_set():
            return {}

        log.info("leading")
        authority = elector.authority if elector else lambda: math.inf
        leadership = self.leadership = Leadership(
            self._client,
            self.caches,
            self._settings,
            authority,
            self.metrics,
            self._health,
            self._clock,
        )
        resource_versions: ResourceVersions = {}
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(leadership.run, won[0], name="leadership")
            await _first_of(elector.hold if elector else anyio.sleep_forever, self.stop.wait)
            if self.stop.is_set():
                resource_versions = await leadership.wind_down()
            else:
                log.warning("lost the Lease; standing by")
            tasks.cancel_scope.cancel()
        self.leadership = None
        return resource_versions

    async def _measure_stalls(self) -> None:
        loop, longest = asyncio.get_running_loop(), 0.0
        while True:
            before = loop.time()
            await asyncio.sleep(_STALL_PROBE_SECONDS)
            if (stall := loop.time() - before - _STALL_PROBE_SECONDS) > longest:
                longest = stall
                self.metrics.longest_stall.set(longest)

    def _collect(self) -> Iterator[Metric]:
        families, leadership = Families(self._settings.spans_namespaces), self.leadership
        cluster, leader_loop = self.engine.cluster, self.engine.leader_loop
        yield from families.process(cluster, leading=leadership is not None)
        watched = (i for i in self.caches.informers if i.complete or i in self.caches.required)
        yield from families.watches(watched, self._clock.monotonic())
        yield from families.work(leader_loop, self._clock.now())
        if leader_loop and leader_loop.assessed:
            yield from families.pool(cluster, leader_loop.context.counts, self._clock.now())
            yield from families.starts(cluster, leader_loop.starts)
            yield from families.models(cluster, leader_loop.starts, self._clock.now())
            yield from families.spares(cluster, leader_loop)

    def _dump(self) -> dict[str, object]:
        leader_loop = self.engine.leader_loop
        return {
            "leader": self.leadership is not None,
            "problems": self.problems(),
            "queues": _queues(leader_loop.scheduler) if leader_loop else {},
            "unobserved_writes": len(self.engine.cluster.pod_writes),
            "caches": {
                str(informer.scope): {
                    "records": len(informer.store.records),
                    "undecodable": informer.store.undecodable,
                    "version": informer.version,
                    "complete": informer.complete,
                    "problem": informer.problem and informer.problem.message,
                }
                for informer in self.caches.informers
            },
            "tasks": sorted(task.get_name() for task in asyncio.all_tasks()),
        }


def _queues(scheduler: Scheduler) -> dict[str, object]:
    def summary(scopes: Iterable[object]) -> dict[str, object]:
        listed = list(scopes)
        return {"count": len(listed), "first": [str(each) for each in listed[:100]]}

    queues = {PLAN_QUEUE: {"ready": iter(scheduler.dirty)}}
    queues |= {queue.value: scheduler.scopes_in(queue) for queue in QueueName}
    return {name: {k: summary(x) for k, x in parts.items()} for name, parts in queues.items()}


async def _first_of(*functions: Callable[[], Awaitable[object]]) -> None:
    async with anyio.create_task_group() as tasks:

        async def run(function: Callable[[], Awaitable[object]]) -> None:
            await function()
            tasks.cancel_scope.cancel()

        for function in functions:
            tasks.start_soon(run, function)
