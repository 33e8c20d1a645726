"""One spell as leader: steps the engine, and sends what it asks for until the Lease is lost."""

import asyncio
from collections.abc import Callable

import anyio
import structlog

from cache.client import Client
from cache.clock import Clock, Timer
from controller.engine.changes import Lead, Resign
from controller.engine.context import LogLine
from controller.engine.writes import Failure, FailureKind, Outcome, Write
from controller.planning.actions import Create
from controller.runtime.broadcast import Broadcast
from controller.runtime.leader.client import LeaderClient
from controller.runtime.leader.history_store import HistoryStore
from controller.runtime.leader.rate_limiter import RateLimiter
from controller.runtime.leader.takeover import mark_pod_watches
from controller.runtime.settings import Settings
from controller.runtime.telemetry.health import Health
from controller.runtime.telemetry.metrics import Metrics
from controller.runtime.watches import Caches, ResourceVersions
from controller.runtime.writers.events import Recorder
from controller.runtime.writers.sender import Sender

_LAST_SAVE_SECONDS = 1.0
# Releasing with a create still under way could let the successor repeat it.
_IN_FLIGHT_SECONDS = 5.0
_OBSERVATION_SECONDS = 0.25

log = structlog.get_logger()


class Leadership:
    def __init__(
        self,
        client: Client,
        caches: Caches,
        settings: Settings,
        authority: Callable[[], float],
        metrics: Metrics,
        health: Health,
        clock: Clock,
    ) -> None:
        self._caches, self._engine, self._clock = caches, caches.engine, clock
        self._limiter = RateLimiter(clock, settings.qps, settings.burst)
        self._client = LeaderClient(client, self._limiter, authority, health)
        self._sender = Sender(self._client, settings.options, metrics, clock)
        self._recorder = Recorder(self._client, clock)
        self._history = HistoryStore(caches, self._client, settings, clock)
        self._stepped = Broadcast()
        self._sending: set[asyncio.Task[None]] = set()
        self._timer: tuple[float, Timer] | None = None

    async def run(self, predecessor: ResourceVersions | None) -> None:
        caches, clock = self._caches, self._clock
        if predecessor:
            predecessor = await mark_pod_watches(caches, self._client, predecessor, clock.now())
        if predecessor is not None:
            await caches.catch_up(predecessor)
        self._engine.apply(Lead(await self._history.load()), clock.now())
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._recorder.run, name="events")
                tasks.start_soon(self._history.run, self._stepped, name="history")
                tasks.start_soon(self._drive, name="engine")
        finally:
            self._engine.apply(Resign(), clock.now())
            if self._timer:
                self._timer[1].cancel()
            for task in self._sending:
                task.cancel()

    async def wind_down(self) -> ResourceVersions:
        """Stops writing. Returns the caches' versions if they show all that we wrote."""
        with anyio.move_on_after(_LAST_SAVE_SECONDS):
            await self._history.save()
        self._client.closed = True
        with anyio.move_on_after(_IN_FLIGHT_SECONDS):
            await self._client.answered.until(lambda: self._client.in_flight == 0)
            with anyio.move_on_after(_OBSERVATION_SECONDS):
                await self._stepped.until(self._all_observed)
            if self._all_observed():
                return self._caches.resource_versions()
        return {}

    async def _drive(self) -> None:
        """Steps the engine after each change, each outcome, and whenever it asks."""
        engine, limiter, progressed = self._engine, self._limiter, self._caches.progressed
        while True:
            # Writes are chosen only once there is a token, so the rate limit never reorders them.
            tokens = 0 if self._client.closed else limiter.tokens
            step = engine.step(now := self._clock.now(), tokens)
            for write in step.writes:
                self._sending.add(task := asyncio.create_task(self._send(write), name="write"))
                task.add_done_callback(self._sending.discard)
            for event in step.events:
                self._recorder.record(event)
            for line in step.log:
                _log(line)
            self._stepped.notify()
            wake_at = engine.next_wake()
            if len(step.writes) == tokens and not self._client.closed:
                next_token = now + limiter.delay
                wake_at = next_token if wake_at is None else min(wake_at, next_token)
            if wake_at is not None and wake_at <= now:
                await asyncio.sleep(0)
            else:
                self._wake_by(wake_at, now)
                await progressed.next().wait()

    def _wake_by(self, moment: float | None, now: float) -> None:
        """Sets the one timer. If it is set for earlier it stays, as an extra step costs little."""
        if moment is None:
            return
        due = self._clock.monotonic() + moment - now
        if self._timer and due < self._timer[0] - 0.001:
            self._timer[1].cancel()
        elif self._timer:
            return
        self._timer = due, self._clock.call_later(moment - now, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._caches.progressed.notify()

    async def _send(self, write: Write) -> None:
        is_create = isinstance(write.request, Create)
        cache_version = self._caches.pod_version(write.scope.namespace) if is_create else 0
        try:
            outcome = await self._sender.send(write)
        except Exception:  # A fault in one write must not stop the others.
            log.exception("cannot send a write", key=str(write.scope))
            outcome = Outcome(write, Failure(FailureKind.TRANSIENT, "an internal error", True))
        self._engine.record(outcome, self._clock.now())
        if (
            outcome.pod
            and not outcome.failure
            and is_create
            and outcome.pod.version <= cache_version
        ):
            self._caches.rewind()
        self._caches.progressed.notify()

    def _all_observed(self) -> bool:
        cluster, leader_loop = self._engine.cluster, self._engine.leader_loop
        if not (
            leader_loop
            and leader_loop.serving
            and all(each.complete for each in self._caches.required)
        ):
            return False
        cluster.drop_observed_writes()
        return not cluster.unobserved_keys()


def _log(line: LogLine) -> None:
    if line.fault:
        log.error(line.text, exc_info=line.fault, **line.fields)
    else:
        getattr(log, line.level)(line.text, **line.fields)
