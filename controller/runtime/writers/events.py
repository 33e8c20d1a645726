"""Kubernetes Events, sent one at a time in the background. They never hold up a launcher."""

import asyncio
import hashlib
import secrets
from collections import OrderedDict, deque
from collections.abc import Hashable

import structlog

from cache.clock import Clock
from cache.errors import ApiError
from cache.resources import EVENTS
from controller.model import names
from controller.model.duration import format_time
from controller.model.fields import Json
from controller.model.pods import Launcher
from controller.model.population_policies import Policy
from controller.model.requesters import Requester
from controller.model.server_configs import ServerConfig
from controller.planning.events import EventRecord, EventSubject
from controller.runtime.leader.client import LeaderClient

# When a whole fleet misbehaves at once, the newest thousand say enough.
_BACKLOG = 1000
_REMEMBERED = 4096
_SECONDS_APART = 0.02
_ATTEMPTS = 3

log = structlog.get_logger()


class Recorder:
    def __init__(self, gate: LeaderClient, clock: Clock) -> None:
        self._gate, self._clock = gate, clock
        self._backlogs: dict[str, deque[Json]] = {}  # by namespace, in the order of their turns
        self._waiting = 0
        self._has_backlog = asyncio.Event()
        self._said: OrderedDict[Hashable, None] = OrderedDict()
        self._last_failure = ""

    def record(self, note: EventRecord) -> None:
        if (once_per := note.once_per) is not None:
            is_repeat = once_per in self._said
            self._said[once_per] = None
            self._said.move_to_end(once_per)
            if len(self._said) > _REMEMBERED:
                self._said.popitem(last=False)
            if is_repeat:
                return
        subject = _reference(note.subject)
        (log.warning if note.warning else log.info)(
            note.message,
            reason=note.reason,
            object=f"{subject['kind']} {names.title((subject['namespace'], subject['name']))}",
        )
        event = _event(note, subject, format_time(self._clock.now()))
        self._backlogs.setdefault(subject["namespace"], deque()).append(event)
        self._waiting += 1
        if self._waiting > _BACKLOG:
            self._take(max(self._backlogs, key=lambda namespace: len(self._backlogs[namespace])))
        self._has_backlog.set()

    async def run(self) -> None:
        while True:
            await self._has_backlog.wait()
            self._has_backlog.clear()
            while self._backlogs:
                await self._send(self._take(next(iter(self._backlogs))))
                await self._clock.sleep(_SECONDS_APART)

    def _take(self, namespace: str) -> Json:
        """Returns the namespace's oldest Event, and sends the namespace to the back of the line."""
        backlog = self._backlogs.pop(namespace)
        if len(backlog) > 1:
            self._backlogs[namespace] = backlog
        self._waiting -= 1
        return backlog.popleft()

    async def _send(self, event: Json) -> None:
        for _ in range(_ATTEMPTS):
            try:
                await self._gate.send("POST", EVENTS.path(event["metadata"]["namespace"]), event)
            except ApiError as error:
                if error.uncertain or error.status == 429:
                    await self._clock.sleep(max(error.retry_after, 1.0))
                    continue
                if error.status != 409 and error.message != self._last_failure:
                    self._last_failure = error.message
                    log.warning("cannot record Events", error=error.advice(EVENTS))
            return


def _reference(subject: EventSubject) -> dict[str, str]:
    if isinstance(subject, Launcher | Requester):
        api_version, kind = "v1", "Pod"
        namespace, name, uid = subject.namespace, subject.name, subject.uid
    elif isinstance(subject, ServerConfig):
        api_version, kind = names.API_VERSION, "InferenceServerConfig"
        namespace, name, uid = subject.namespace, subject.name, subject.uid
    else:
        api_version = names.API_VERSION
        kind = "LauncherPopulationPolicy" if isinstance(subject, Policy) else "LauncherConfig"
        namespace, name, uid = subject.meta.namespace, subject.meta.name, subject.meta.uid
    return {
        "apiVersion": api_version,
        "kind": kind,
        "namespace": namespace,
        "name": name,
        "uid": uid,
    }


def _event(note: EventRecord, subject: dict[str, str], timestamp: str) -> Json:
    suffix = hashlib.sha256((note.identity or secrets.token_hex()).encode()).hexdigest()[:16]
    return {
        "metadata": {
            "name": f"{subject['name'][:200].rstrip('-.')}.{suffix}",
            "namespace": subject["namespace"],
            "labels": note.labels,
            "annotations": note.annotations,
        },
        "involvedObject": subject,
        "type": "Warning" if note.warning else "Normal",
        "reason": note.reason,
        "message": note.message[:1024],
        "source": {"component": names.PROGRAM},
        "reportingComponent": names.PROGRAM,
        "firstTimestamp": timestamp,
        "lastTimestamp": timestamp,
        "count": 1,
    }
