"""Writes the status of policies and configs, when it has changed and not too often."""

import asyncio
import math
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import structlog

from cache.clock import Clock
from cache.errors import ApiError
from cache.protocol import read_reply
from cache.resources import Resource
from controller.model.configs import Config
from controller.model.fields import Json
from controller.model.policies import Policy
from controller.model.wire import split_custom, version_number
from controller.planning.revisions import REFUSED
from controller.planning.statuses import COUNT_FIELDS, FMA_FIELDS, statuses
from controller.planning.totals import Totals
from controller.runtime.caches import Caches
from controller.runtime.events import Note, Recorder
from controller.runtime.gate import Gate
from controller.runtime.kinds import CONFIGS, POLICIES

_AS_TABLE = {"Accept": "application/json;as=Table;v=v1;g=meta.k8s.io"}
_SCHEMA_SECONDS = 60.0
# During a fill the counts change all the time, and each update is capacity taken from Pods.
_BUSY_SLOWDOWN = 15
_PASSES_PER_INTERVAL = 4

log = structlog.get_logger()


class _Table(msgspec.Struct, rename="camel"):
    column_definitions: list[Json] | None = None


_TABLE = msgspec.json.Decoder(_Table)


class _Written(NamedTuple):
    sent: Json
    stored: Json
    version: int
    at: float


class StatusWriter:
    def __init__(
        self,
        caches: Caches,
        totals: Totals,
        gate: Gate,
        recorder: Recorder,
        clock: Clock,
        interval: float,
        *,
        planning: Callable[[], bool],
        writing: Callable[[], bool],
    ) -> None:
        self._caches, self._totals, self._gate = caches, totals, gate
        self._recorder, self._clock, self._interval = recorder, clock, interval
        self._planning, self._writing = planning, writing
        self._dirty: set[str | None] = {None}
        self._changed = asyncio.Event()
        self._written: dict[str, _Written] = {}  # by UID
        self._not_before: dict[str, float] = {}
        self._keeps_counts: dict[Resource, tuple[bool, float]] = {}

    def mark(self, namespace: str | None) -> None:
        """None stands for all of them."""
        self._dirty.add(namespace)
        self._changed.set()

    async def run(self) -> None:
        while True:
            if not self._dirty:
                self._changed.clear()
                # Waking anyway notices a swap of the CRDs, which no watch reports.
                await self._clock.wait(self._changed, _SCHEMA_SECONDS)
                self._dirty = self._dirty or {None}
            # A status for the new generation must not carry counts from the old one.
            while self._planning():
                await asyncio.sleep(0.005)
            for subject, status in self._wanted_statuses():
                try:
                    await self._bring_up_to_date(subject, status)
                except ApiError as error:
                    log.debug("cannot write a status", name=subject.meta.name, error=error.message)
                    pause = max(error.retry_after, self._interval * (1 if error.uncertain else 5))
                    self._not_before[subject.meta.uid] = self._clock.monotonic() + pause
                    self._dirty.add(subject.meta.namespace)
            passes = 1 if self._writing() else _PASSES_PER_INTERVAL
            await self._clock.sleep(self._interval / passes)

    def _wanted_statuses(self) -> list[tuple[Policy | Config, Json]]:
        fleet = self._caches.fleet
        subjects: list[Policy | Config] = [*fleet.policies.values(), *fleet.configs.values()]
        uids = {subject.meta.uid for subject in subjects}
        self._written = {uid: each for uid, each in self._written.items() if uid in uids}
        self._not_before = {uid: at for uid, at in self._not_before.items() if uid in uids}
        dirty, self._dirty = self._dirty, set()
        namespaces = {subject.meta.namespace for subject in subjects}
        due = {n for n in namespaces if (None in dirty or n in dirty) and self._caches.usable(n)}
        return list(statuses(fleet, self._totals, due, self._clock.now()))

    async def _bring_up_to_date(self, subject: Policy | Config, status: Json) -> None:
        meta, resource = subject.meta, POLICIES if isinstance(subject, Policy) else CONFIGS
        for warning in status["warnings"] or ():
            note = Note(subject, "TemplateWarning", warning)
            self._recorder.record(note, once_per=(meta.uid, warning))
        if self._clock.monotonic() < self._not_before.get(meta.uid, -math.inf):
            self._dirty.add(meta.namespace)
            return
        if not await self._schema_keeps_counts(resource, meta.namespace):
            status = {field: status[field] for field in FMA_FIELDS}

        stored, written = subject.status, self._written.get(meta.uid)
        if written and written.version > version_number(meta.resource_version):
            stored = written.stored
        differing = {f for f in status if _timeless(status[f]) != _timeless(stored.get(f))}
        # If the server dropped part of this same status last time, it would again.
        pruned = (
            written and written.stored == stored and _timeless(written.sent) == _timeless(status)
        )
        if not differing or pruned:
            return
        slow = written and differing <= set(COUNT_FIELDS) and self._writing()
        if (
            written
            and slow
            and self._clock.monotonic() < written.at + self._interval * _BUSY_SLOWDOWN
        ):
            self._dirty.add(meta.namespace)
            return

        for error in status["errors"] or ():
            if error not in (stored.get("errors") or ()):
                reason = "CreateRefused" if error.startswith(REFUSED) else "Invalid"
                identity = (meta.uid, meta.resource_version, error)
                self._recorder.record(Note(subject, reason, error), once_per=identity)
        reply = await self._gate.send(
            "PATCH",
            resource.path(meta.namespace, meta.name, "status"),
            {"metadata": {"uid": meta.uid}, "status": status},
            needed_for=f"writing the status of {resource} in {meta.namespace}",
        )
        after, _, kept = read_reply(split_custom, reply)
        now = self._clock.monotonic()
        self._written[meta.uid] = _Written(
            status, kept, version_number(after.resource_version), now
        )
        self._not_before[meta.uid] = now + self._interval

    async def _schema_keeps_counts(self, resource: Resource, namespace: str) -> bool:
        """Our CRDs have a Wanted column and FMA's do not. Asking that way costs no write."""
        keeps, checked_at = self._keeps_counts.get(resource, (False, -math.inf))
        if self._clock.monotonic() - checked_at >= _SCHEMA_SECONDS:
            query = {"limit": "1", "includeObject": "None"}
            reply = await self._gate.send(
                "GET", resource.path(namespace), query=query, headers=_AS_TABLE
            )
            columns = read_reply(_TABLE.decode, reply).column_definitions or ()
            keeps = any(column.get("name") == "Wanted" for column in columns)
            self._keeps_counts[resource] = (keeps, self._clock.monotonic())
        return keeps


def _timeless(value: object) -> object:
    """Without transition times, which would differ each time that the cache is behind."""
    if isinstance(value, list):
        return [_timeless(item) for item in value] or None
    if isinstance(value, dict):
        return {k: _timeless(item) for k, item in value.items() if k != "lastTransitionTime"}
    return value
