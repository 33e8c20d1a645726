"""Proves after a leader's crash that the Pod caches are current, without listing the Pods.

No read can prove it: a consistent list gives etcd's revision, but a watch that has nothing to
report never says that it has reached it. So the new leader marks one launcher. Events come in
order, so a watch that shows the mark has shown every write of the old leader too.
"""

import asyncio
from contextlib import suppress
from typing import Any

import anyio

from cache.errors import ApiError
from cache.informer import Informer
from cache.protocol import identify
from cache.resources import PODS
from controller.model import names
from controller.model.duration import format_time
from controller.model.pods import Launcher
from controller.runtime.leader.client import LeaderClient
from controller.runtime.watches import Caches, ResourceVersions

TAKEOVER = names.OURS + "takeover"

_MARK_SECONDS = 1.0


async def mark_pod_watches(
    caches: Caches, client: LeaderClient, known: ResourceVersions, now: float
) -> ResourceVersions:
    """Adds to `known` the version that each Pod cache must reach. One left out is listed again."""
    resource_versions = dict(known)

    async def mark(informer: Informer[Any]) -> None:
        pods = informer.store.records.values()
        if launcher := next((x for x in pods if isinstance(x, Launcher) and x.idle), None):
            # The value must be new, or the server stores nothing and sends no event.
            notes = {TAKEOVER: f"v1 {format_time(now, microseconds=True)}"}
            path = PODS.path(launcher.namespace, launcher.name)
            with suppress(ApiError), anyio.move_on_after(_MARK_SECONDS):
                reply = await client.send("PATCH", path, {"metadata": {"annotations": notes}})
                if notes[TAKEOVER].encode() in reply:
                    resource_versions[str(informer.scope)] = identify(reply).resource_version

    unproven = (
        x for x in caches.informers if x.scope.resource == PODS and str(x.scope) not in known
    )
    await asyncio.gather(*map(mark, unproven))
    return resource_versions
