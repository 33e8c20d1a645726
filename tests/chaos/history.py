"""Every change in the cluster, in etcd's order, from an API server that no fault touches."""

import json
import time
from typing import NamedTuple

import anyio
import msgspec

from cache.errors import ApiError
from cache.informer import Informer, Scope
from cache.store import Store
from controller.sandbox.admin import resource_of
from controller.sandbox.objects import OURS, annotation, is_live, is_ready, label

STEERING = (OURS + "warm", "asleep." + OURS)
UPGRADE_STATE = "nvidia.com/gpu-driver-upgrade-state"
UPGRADING = (
    "cordon-required",
    "wait-for-jobs-required",
    "pod-deletion-required",
    "drain-required",
    "pod-restart-required",
    "validation-required",
)
_REVISIONS_PER_ERA = 10**9


class Instance(NamedTuple):
    id: str
    model: str
    gpus: frozenset


class Pod(NamedTuple):
    name: str
    uid: str
    version: str
    node: str
    config: str
    """Empty for a requester."""
    model: str
    """For a requester, its model's config. Each model of the run is named after its config."""
    hash: str
    bound: bool
    live: bool
    ready: bool
    deleted: bool
    by_populator: bool
    image: str = ""
    """Each template of the run has an image of its own."""
    steering: frozenset = frozenset()
    """Our labels."""
    instance: Instance | None = None
    """What a bound launcher runs."""
    signature: str = ""
    gpus: frozenset = frozenset()
    """A requester's."""
    evicted: bool = False
    hidden: str = ""
    """The name of the preloader for which it is hidden from the binder."""
    inventory: str = ""

    @property
    def stripped(self):
        return bool(self.hash) and not self.config


class Change(NamedTuple):
    revision: int
    at: float
    kind: str
    name: str
    new: Pod | dict | None
    listed: bool = False
    """Found at the start or after a restore of etcd, and so nobody's doing."""


def _pod(item):
    meta = item["metadata"]
    managers = [entry for entry in meta.get("managedFields", ()) if "f:spec" in entry["fieldsV1"]]
    return Pod(
        meta["name"],
        meta["uid"],
        meta["resourceVersion"],
        label(item, "node-name") or item["spec"].get("nodeName", ""),
        label(item, "launcher-config-name"),
        annotation(item, "inference-server-config").partition("-")[0],
        annotation(item, "launcher-config-hash"),
        bool(annotation(item, "requester")),
        is_live(item),
        is_ready(item),
        "deletionTimestamp" in meta,
        any(entry["manager"] == "launcher-populator" for entry in managers),
        item["spec"]["containers"][0]["image"],
        frozenset(name for name in meta.get("labels", ()) if name.startswith(STEERING)),
        _instance(item),
        annotation(item, "vllm-instance-signature"),
        frozenset(filter(None, annotation(item, "accelerators").split(","))),
        any(each["type"] == "DisruptionTarget" for each in item["status"].get("conditions", ())),
        _option(item, "loading").partition(" ")[2],
        _option(item, "inventory"),
    )


def _instance(launcher):
    if not (text := annotation(launcher, "vllm-config")):
        return None
    config = json.loads(text)
    gpus = frozenset(config.get("gpu_uuids") or ())
    return Instance(annotation(launcher, "instance-id"), config["annotations"]["isc-name"], gpus)


def _option(item, name):
    return item["metadata"].get("annotations", {}).get(OURS + name, "")


_SLIM = {
    "Pod": _pod,
    "Node": lambda item: {
        "labels": item["metadata"]["labels"],
        "gpus": int(item["status"]["allocatable"]["nvidia.com/gpu"]),
        "drained": _option(item, "drain") == "true"
        or item["metadata"]["labels"].get(UPGRADE_STATE) in UPGRADING,
    },
    "LauncherPopulationPolicy": lambda item: item["spec"] | {"per": _option(item, "count-per")},
    "LauncherConfig": lambda item: {
        "image": item["spec"]["podTemplate"]["spec"]["containers"][0]["image"],
        "steer": _option(item, "steer") != "false",
        "next for": _option(item, "next-for"),
    },
    "Lease": lambda item: {"holder": item["spec"].get("holderIdentity")},
}


class History:
    """Of one namespace, and the nodes. After a restore of etcd, `run` is called again."""

    def __init__(self, admin):
        self.changes = []
        self.now = {kind: {} for kind in _SLIM}
        self._admin = admin
        self._stores = {kind: self._store(kind) for kind in _SLIM}
        self._eras = []

    @property
    def started(self):
        return all(informer.complete for informer in self._eras[-1].values())

    @property
    def whole(self):
        """A relist would have skipped changes."""
        return all(each.counts["lists"] == 1 for era in self._eras for each in era.values())

    async def server_is_ready(self):
        """Whether its watch caches are filled. One that fills after our list forces a relist."""
        for kind in _SLIM:
            path = resource_of(kind).path(self._admin.namespace)
            try:
                await self._admin.client.request("GET", path, query={"resourceVersion": "0"})
            except ApiError:
                return False
        return True

    def run(self):
        informers = {
            kind: Informer(self._admin.client, Scope(resource_of(kind), self._admin.namespace), s)
            for kind, s in self._stores.items()
        }
        self._eras.append(informers)
        return _run_all(informers.values())

    def pods(self, test):
        return [pod for pod in self.now["Pod"].values() if pod.live and test(pod)]

    def _store(self, kind):
        def decode(raw):
            item = msgspec.json.decode(raw)
            return item["metadata"]["name"], _SLIM[kind](item)

        def record(old, new):
            name, state = new or (old[0], None)
            informer = self._eras[-1][kind]
            revision = len(self._eras) * _REVISIONS_PER_ERA + informer.version
            listed = not informer.complete
            self.changes.append(Change(revision, time.monotonic(), kind, name, state, listed))
            apply_change(self.now, self.changes[-1])

        return Store(decode, record)


async def _run_all(informers):
    async with anyio.create_task_group() as tasks:
        for informer in informers:
            tasks.start_soon(informer.run)


def in_order(changes):
    return sorted(changes, key=lambda change: change.revision)


def apply_change(state, change):
    if change.new is None:
        del state[change.kind][change.name]
    else:
        state[change.kind][change.name] = change.new
