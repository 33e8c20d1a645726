"""Kubernetes Events, sent one at a time in the background. They never hold up a launcher."""

import asyncio
import secrets
from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import NamedTuple

import structlog

from cache.clock import Clock
from cache.errors import ApiError
from cache.resources import EVENTS
from controller.model import names
from controller.model.configs import Config
from controller.model.duration import format_time
from controller.model.fields import Json
from controller.model.pods import Launcher
from controller.model.policies import Policy
from controller.runtime.gate import Gate

# When a whole fleet misbehaves at once, the newest thousand say enough.
_BACKLOG = 1000
_REMEMBERED = 4096
_SECONDS_APART = 0.02
_ATTEMPTS = 3

log = structlog.get_logger()


class Note(NamedTuple):
    subject: Launcher | Policy | Config
    reason: str
    message: str
    warning: bool = True
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class Recorder:
    def __init__(self, gate: Gate, clock: Clock) -> None:
        self._gate, self._clock = gate, clock
        self._backlog: deque[Json] = deque(maxlen=_BACKLOG)
        self._has_backlog = asyncio.Event()
        self._said: OrderedDict[Hashable, None] = OrderedDict()
        self._last_failure = ""

    def record(self, note: Note, *, once_per: Hashable = None) -> None:
        if once_per is not None:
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
            object=f"{subject['kind']} {subject['namespace']}/{subject['name']}",
        )
        self._backlog.append(_event(note, subject, format_time(self._clock.now())))
        self._has_backlog.set()

    async def run(self) -> None:
        while True:
            await self._has_backlog.wait()
            self._has_backlog.clear()
            while self._backlog:
                await self._send(self._backlog.popleft())
                await self._clock.sleep(_SECONDS_APART)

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


def _reference(subject: Launcher | Policy | Config) -> dict[str, str]:
    if isinstance(subject, Launcher):
        api_version, kind = "v1", "Pod"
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


def _event(note: Note, subject: dict[str, str], timestamp: str) -> Json:
    return {
        "metadata": {
            "name": f"{subject['name'][:200].rstrip('-.')}.{secrets.token_hex(8)}",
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
