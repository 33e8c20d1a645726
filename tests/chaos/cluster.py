"""All that a chaos run acts on and watches, but for the replicas."""

import shutil
from contextlib import AsyncExitStack
from functools import partial

from controller.cli.demo.command import launcher_for
from controller.sandbox.admin import connect
from controller.sandbox.binder import Binder
from controller.sandbox.control_plane import ApiServer, control_plane
from controller.sandbox.hardware import Hardware
from controller.sandbox.kubelet import Kubelet
from tests.chaos import preloads
from tests.chaos.faults import REPLICA_USERS, Truce
from tests.chaos.history import History
from tests.support import audit
from tests.support.chart import rendered
from tests.support.proxy import FaultProxy
from tests.support.reference import install_apis
from tests.support.waiting import background, eventually
from tests.support.webhook import Webhook

NAMESPACE, HEALTHY, TIGHT, PRELOADED = "chaos", "healthy", "tight", "preloaded"


class Cluster:
    def __init__(self, plane, admin, binder):
        self.plane, self.admin, self.healthy = plane, admin, admin.within(HEALTHY)
        # The controller gets an API server of its own, so that the history has no gaps.
        self.api = ApiServer(plane, "front", audit.POLICY)
        self.log = audit.AuditLog(self.api.audit_log)
        self.proxies = [FaultProxy(plane, self.api, user) for user in REPLICA_USERS]
        self.webhook = Webhook(plane, admin)
        self.histories = self.history, self.healthy_history = History(admin), History(self.healthy)
        self.tight = admin.within(TIGHT)
        self.tight_history = History(self.tight)
        self.preloaded, self.kubelet = admin.within(PRELOADED), None
        self.preloaded_history = History(self.preloaded)
        self.record = preloads.Record(self.preloaded_history)
        self.preloaded_binders = []
        """A restore of etcd begins a new one."""
        self.truce = Truce()
        self.spells = []
        """From when to when the webhook of one namespace was the only trouble."""
        self.late = set()
        """The names of the Pods whose creates the webhook held."""
        self.removed_by_users = set()
        """The name and version of each launcher that an operation deleted or evicted."""
        self._binder, self._watchers = binder, AsyncExitStack()

    @classmethod
    async def start(cls, stack):
        enter = stack.enter_async_context
        plane = await enter(control_plane())
        admin = await enter(connect(plane.api.kubeconfig(), NAMESPACE))
        binder = await enter(connect(plane.api.kubeconfig("binder"), NAMESPACE))
        cluster = cls(plane, admin, binder)
        await install_apis(admin)
        await admin.create_namespace()
        for each in (cluster.healthy, cluster.tight, cluster.preloaded):
            await each.create_namespace()
        for item in await rendered(TIGHT):
            if item["kind"].startswith("Validating"):
                await admin.apply(item)
        for server in (cluster.webhook, *cluster.proxies):
            await enter(server.serving())
        await enter(cluster._watchers)
        await cluster._watch_and_open()
        await enter(background(cluster.record.keep_looking()))
        return cluster

    async def restore(self, snapshot):
        self.api.stop()
        await self._watchers.aclose()
        # The stopped launchers' loads still finish, and must not be compared with restored Pods.
        self.record.follow(Hardware())
        await self.plane.restore(snapshot)
        shutil.rmtree(snapshot)
        await self._watch_and_open()

    async def _watch_and_open(self):
        """The history is watching before the controller can reach the cluster."""
        await eventually(self.history.server_is_ready)
        histories = (*self.histories, self.tight_history, self.preloaded_history)
        for history in histories:
            await self._watchers.enter_async_context(background(history.run()))
        await eventually(lambda: all(history.started for history in histories))
        self.kubelet = Kubelet(self.admin.within(""), 0.3)
        preloads.limit(hardware := self.kubelet.hardware)
        self.record.follow(hardware)
        binder = partial(Binder, build_launcher=launcher_for, hardware=hardware)
        binders = (binder(self._binder.within(each)) for each in (NAMESPACE, TIGHT))
        loading = binder(self._binder.within(PRELOADED), serves_http=True)
        loading.load_seconds = 1
        self.preloaded_binders.append(loading)
        for actor in (self.kubelet, loading, *binders):
            await self._watchers.enter_async_context(background(actor.run()))
        await self.api.start()
