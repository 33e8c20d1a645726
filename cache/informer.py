"""Keeps a store equal to the API server.

LISTING ── whole list swapped in ──▶ WATCHING ──▶ (closed, cut or silent: watch again)
   ▲                                    │
   └─ expired, rewound, or asked for ───┘
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import anyio

from cache.backoff import doubling
from cache.client import Client, Query
from cache.clock import Clock, jittered
from cache.errors import UNREADABLE, ApiError
from cache.protocol import current_version, identify, pages, read_event
from cache.resources import Resource
from cache.store import Store, store_name
from cache.time_slice import TimeSlice

R = TypeVar("R")

_FIRST_RETRY = 0.1
# How much longer than the server we wait for a watch to end, before we call it silent.
_SILENCE_FACTOR = 1.25
# A watch that ends before this share of its time was closed for a reason, such as a shutdown.
_ROUTINE_SHARE = 0.95


@dataclass(frozen=True)
class Scope:
    resource: Resource
    namespace: str = ""
    selector: Query = field(default_factory=dict)
    gather: float = 0.0
    """Seconds by which an event may be delayed during a flood, to save CPU."""

    def __str__(self) -> str:
        return f"{self.resource} in {self.namespace}" if self.namespace else str(self.resource)


@dataclass(frozen=True)
class Tuning:
    page_size: int = 500
    watch_seconds: float = 60.0
    longest_retry: float = 5.0


class Informer(Generic[R]):
    """Lists and then watches one scope.

    `on_rewind` is called when the server's version is found below ours, as after a restore of
    etcd. By then `complete` is false and `version` is 0, and the store is not yet replaced.
    """

    def __init__(
        self,
        client: Client,
        scope: Scope,
        store: Store[R],
        *,
        on_state: Callable[[], None] = lambda: None,
        on_rewind: Callable[[], None] = lambda: None,
        tuning: Tuning | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.scope = scope
        self.store = store
        self.tuning = tuning or Tuning()
        self.complete = False
        """Whether the store holds a whole list, with a watch following on from it."""
        self.version = 0
        """The store reflects every change up to this version."""
        self.changed_version = 0
        """The part of `version` that another replica is sure to reach, bookmarks aside."""
        self.problem: ApiError | None = None
        self.counts: Counter[str] = Counter()
        self._client = client
        self._on_state = on_state
        self._on_rewind = on_rewind
        self._interrupted = False
        self._clock = clock or Clock()
        self.heard_at = self._clock.monotonic()
        self._attempt: anyio.CancelScope | None = None
        self._pause = asyncio.Event()

    async def run(self) -> None:
        failures = 0
        while True:
            self._pause = asyncio.Event()
            started, retry_after = self._clock.monotonic(), 0.0
            with anyio.CancelScope() as self._attempt:
                try:
                    if self.complete and self._interrupted:
                        await self._probe()
                    if not self.complete:
                        await self.list()
                    await self._watch()
                except ApiError as error:
                    retry_after = error.retry_after
                    self.note_failure(error)
            # Even a clean end is paced when it comes at once, or a broken proxy would spin us.
            lasted = self._clock.monotonic() - started >= 1.0
            failures = 0 if lasted and not self.problem else failures + 1
            if retry_after:
                await self._clock.sleep(retry_after)
            elif failures:
                delay = doubling(failures, _FIRST_RETRY, self.tuning.longest_retry)
                await self._clock.wait(self._pause, jittered(delay))

    def relist(self) -> None:
        """`complete` is next true for a list that began after this call."""
        self._set_state(complete=False, problem=self.problem)
        self.retry_now()
        if self._attempt:
            self._attempt.cancel()

    def retry_now(self) -> None:
        """Cuts short the pause after a failure."""
        self._pause.set()

    async def list(self) -> None:
        """Fills the store once. `run` does this itself."""
        listed: dict[str, R] = {}
        version, time_slice = 0, TimeSlice()
        self.store.errors.clear()
        async for page in pages(
            self._client, self._path, self.scope.selector, self.tuning.page_size, self._clock
        ):
            version = page.metadata.version
            self._check_for_rewind(version)
            items = page.items or []
            items.reverse()
            while items:
                # Taken out and copied, so that the page is freed before the next one is fetched.
                item = items.pop().copy()
                name = store_name(identify(item))
                if (record := self.store.read(name, item)) is not None:
                    listed[name] = record
                if time_slice.used_up:
                    await time_slice.renew()
        await self.store.replace(listed)
        await anyio.lowlevel.checkpoint_if_cancelled()
        self.version = self.changed_version = version
        self.heard_at = self._clock.monotonic()
        self.counts["lists"] += 1
        self._set_state(complete=True, problem=self.problem)

    async def _probe(self) -> None:
        """Checks for a rewind, since a watch from a future version is accepted and stays silent."""
        self.counts["probes"] += 1
        self._check_for_rewind(await current_version(self._client, self._path, self.scope.selector))

    def _check_for_rewind(self, server_version: int) -> None:
        if server_version < self.version:
            self.version = self.changed_version = 0
            self.counts["rewinds"] += 1
            self._set_state(complete=False, problem=self.problem)
            self._on_rewind()

    async def _watch(self) -> None:
        seconds = max(int(jittered(self.tuning.watch_seconds)), 1)
        query = {
            **self.scope.selector,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": str(self.version),
            "timeoutSeconds": str(seconds),
        }
        self.counts["watches"] += 1
        opened, started = False, self._clock.monotonic()
        self._interrupted = True
        try:
            async with self._client.stream(
                self._path, query, seconds * _SILENCE_FACTOR, self.scope.gather
            ) as lines:
                opened = True
                self._set_state(complete=self.complete, problem=None)
                async for line in lines:
                    self._apply(line)
            self.heard_at = self._clock.monotonic()
            self._interrupted = self.heard_at - started < seconds * _ROUTINE_SHARE
        except ApiError as error:
            if error.reason == UNREADABLE:
                # Watching again from the same version would bring the same line.
                self._set_state(complete=False, problem=None)
            # A watch that breaks is routine. It is a problem once we cannot open another.
            if not opened or error.status:
                raise

    def _apply(self, line: bytes) -> None:
        event = read_event(line)
        identity = identify(event.object)
        self.version = max(self.version, identity.resource_version)
        self.heard_at = self._clock.monotonic()
        if event.type == "BOOKMARK":
            return
        self.changed_version = self.version
        self.counts["events"] += 1
        name = store_name(identity)
        if event.type == "DELETED":
            self.store.remove(name)
        else:
            self.store.put(name, self.store.read(name, event.object))

    def note_failure(self, error: ApiError) -> None:
        if error.expired:
            self._set_state(complete=False, problem=self.problem)
        else:
            # After a 404 the kind may come back as a new CRD, with a history of its own.
            self._set_state(complete=self.complete and error.status != 404, problem=error)

    def _set_state(self, *, complete: bool, problem: ApiError | None) -> None:
        if (complete, problem) != (self.complete, self.problem):
            self.complete, self.problem = complete, problem
            self._on_state()

    @property
    def _path(self) -> str:
        return self.scope.resource.path(self.scope.namespace)
