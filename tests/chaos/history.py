"""Every change in the cluster, in etcd's order, from an API server that no fault touches."""

import time
from typing import NamedTuple

import anyio
import msgspec

from cache.informer import Informer, Scope
from cache.store import Store
from controller.sandbox.admin import resource_of
from controller.sandbox.objects import annotation, is_live, is_ready, label


class Pod(NamedTuple):
    name: str
    uid: str
    version: str
    node: str
    config: str
    """Empty for a requester."""
    model: str
    hash: str
    bound: bool
    live: bool
    ready: bool
    deleted: bool
    by_populator: bool


class Change(NamedTuple):
    revision: int
    at: float
    kind: str
    name: str
    new: Pod | dict | None


def _pod(item):
    meta = item["metadata"]
    managers = [entry for entry in meta.get("managedFields", ()) if "f:spec" in entry["fieldsV1"]]
    return Pod(
        meta["name"],
        meta["uid"],
        meta["resourceVersion"],
        label(item, "node-name") or item["spec"].get("nodeName", ""),
        label(item, "launcher-config-name"),
        annotation(item, "inference-server-config"),
        annotation(item, "launcher-config-hash"),
        bool(annotation(item, "requester")),
        is_live(item),
        is_ready(item),
        "deletionTimestamp" in meta,
        any(entry["manager"] == "launcher-populator" for entry in managers),
    )


_SLIM = {
    "Pod": _pod,
    "Node": lambda item: {
        "labels": item["metadata"]["labels"],
        "gpus": int(item["status"]["allocatable"]["nvidia.com/gpu"]),
    },
    "LauncherPopulationPolicy": lambda item: item["spec"],
    "Lease": lambda item: {"holder": item["spec"].get("holderIdentity")},
}


class History:
    def __init__(self, admin):
        self.changes = []
        self.now = {kind: {} for kind in _SLIM}
        self._informers = [self._informer(admin, kind) for kind in _SLIM]

    @property
    def started(self):
        return all(informer.complete for informer in self._informers)

    @property
    def whole(self):
        """A relist would have skipped changes."""
        return all(informer.counts["lists"] == 1 for informer in self._informers)

    async def run(self):
        async with anyio.create_task_group() as tasks:
            for informer in self._informers:
                tasks.start_soon(informer.run)

    def _informer(self, admin, kind):
        def decode(raw):
            item = msgspec.json.decode(raw)
            return item["metadata"]["name"], _SLIM[kind](item)

        def record(old, new):
            name, state = new or (old[0], None)
            self.changes.append(Change(informer.version, time.monotonic(), kind, name, state))
            apply_change(self.now, self.changes[-1])

        scope = Scope(resource_of(kind), admin.namespace)
        informer = Informer(admin.client, scope, Store(decode, record))
        return informer


def apply_change(state, change):
    if change.new is None:
        del state[change.kind][change.name]
    else:
        state[change.kind][change.name] = change.new
