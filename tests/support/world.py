"""One test's namespace on a real control plane, with the means to act on it and to look at it."""

import asyncio
import json
import subprocess
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import fields
from functools import partial
from itertools import count

from prometheus_client import generate_latest

from cache.credentials import Credentials, Source
from cache.errors import ApiError
from cache.informer import Informer
from cache.store import Store
from controller.engine.writes import QueueName
from controller.runtime.manager import Controller
from controller.runtime.settings import Settings
from controller.sandbox import objects
from controller.sandbox.admin import concurrently, connect, resource_of
from controller.sandbox.binder import bind
from controller.sandbox.kubelet import Kubelet
from controller.sandbox.metrics_api import MetricsApi
from controller.sandbox.objects import is_live, is_ready, label
from controller.sandbox.processes import isolated_environment
from controller.state.options import Options
from tests.support.audit import WRITES, AuditLog
from tests.support.clocks import ManualClock
from tests.support.forked import run_command
from tests.support.proxy import FaultProxy
from tests.support.replica import Replica, samples, total
from tests.support.waiting import background, eventually

POLICY, CONFIG = "LauncherPopulationPolicy", "LauncherConfig"

PROMPT_QUEUES = (QueueName.LAUNCHERS, QueueName.DRY_RUNS)

_numbers = count(1)


def name_of(item):
    return item["metadata"]["name"]


async def run_program(*command, stdin=None, cwd=None):
    """Off the event loop, which the simulated kubelet still needs."""
    return await asyncio.to_thread(
        subprocess.run,
        [str(word) for word in command],
        input=stdin or "",
        capture_output=True,
        text=True,
        env=isolated_environment(),
        cwd=cwd,
        timeout=200,
    )


class World:
    def __init__(self, plane, admin, binder, stack):
        self.plane, self.admin, self.namespace = plane, admin, admin.namespace
        self.kubelet = Kubelet(admin.within(""))
        self.hardware = self.kubelet.hardware
        self.clock = ManualClock(running=True)
        self.audit = AuditLog(plane.api.audit_log, from_now=True)
        self.controller = None
        self.namespaces = [self.namespace]
        self.binder, self._stack = binder, stack
        self._task = None

    # Acting

    async def apply(self, *items):
        for item in items:
            await self.admin.apply(item)

    async def add_nodes(self, *names, resources=None, labels=None):
        nodes = (objects.node(name, resources, labels) for name in names)
        await concurrently(partial(self.admin.create, node) for node in nodes)

    async def add_gpu_node(self, name, gpus, mebibytes, *, memory="512Gi", labelled=True):
        """Its GPUs' memory is enforced. Only a `labelled` node tells the controller their size."""
        self.hardware.gpu_mebibytes[name] = mebibytes
        labels = {objects.GPU_MEMORY: str(mebibytes)} if labelled else {}
        await self.add_nodes(name, resources={objects.GPU: gpus, "memory": memory}, labels=labels)

    async def serve_metrics(self, resolution=0.2):
        api = MetricsApi(self.hardware, resolution)
        await self._stack.enter_async_context(api.serving(self.plane, self.admin))
        return api

    async def set_allocatable(self, node, resources):
        amounts = {resource: str(amount) for resource, amount in resources.items()}
        changes = {"status": {"allocatable": amounts, "capacity": amounts}}
        await self.admin.patch("Node", node, changes, "status")

    async def set_count(self, launchers, **policy):
        await self.apply(objects.policy("pool", {"vllm": launchers}, **policy))

    async def warm_pool(self, launchers, nodes=("n1",), *, config=None, **settings):
        """Ready launchers of config `vllm` under policy `pool`, and a running controller."""
        await self.add_nodes(*nodes, resources={"nvidia.com/gpu": 8})
        await self.apply(config or objects.config("vllm"), objects.server_config("chat", "vllm"))
        await self.set_count(launchers)
        await self.start(**settings)
        await eventually(self.ready, dict.fromkeys(nodes, launchers))
        await self.settle()
        return await self.names()

    async def request(self, name, node="n1", model="chat"):
        return await self.admin.create(objects.requester(name, node, model))

    async def bind(self, launcher, requester):
        """Tries again after a conflict, as the binder does: our labels may race it."""
        while True:
            try:
                return await bind(self.binder, await self.admin.get("Pod", launcher), requester)
            except ApiError as error:
                if error.status != 409:
                    raise

    async def finish(self, launcher, phase="Failed", reason="Evicted"):
        conditions = [{"type": "Ready", "status": "False"}]
        status = {"phase": phase, "reason": reason, "conditions": conditions}
        await self.admin.patch("Pod", launcher, {"status": status}, "status")

    async def set_quota(self, pods):
        spec = {"hard": {"pods": str(pods)}}
        quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}}
        await self.apply(quota | {"spec": spec})

        async def enforced():
            status = (await self.admin.get("ResourceQuota", "q"))["status"]
            return status.get("hard") == spec["hard"] and "pods" in status.get("used", {})

        await eventually(enforced)

    async def another_namespace(self):
        admin = self.admin.within(f"{self.namespace}-{len(self.namespaces)}")
        await admin.create_namespace()
        self.namespaces.append(admin.namespace)
        return admin

    async def apply_until_the_end(self, *items):
        """For objects outside the namespace."""
        for item in items:
            await self.admin.apply(item)
            self._stack.push_async_callback(self.admin.remove, item)

    async def token_for(self, account):
        path = resource_of("ServiceAccount").path(self.namespace, account, "token")
        request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
        return json.loads(await self.admin.client.request("POST", path, request))["status"]["token"]

    # The controller

    async def start(self, kubeconfig=None, **given):
        """In this process and on our clock, with no Lease unless asked."""
        option_names = {field.name for field in fields(Options)}
        options = Options(
            **{"min_ready": 0} | {k: v for k, v in given.items() if k in option_names}
        )
        settings = {
            "namespaces": (self.namespace,),
            "lease_namespace": self.namespace,
            "leader_elect": False,
            "metrics_host": "127.0.0.1",
            "metrics_port": 0,
            "debug_port": 0,
            "status_interval": 0.1,
        } | {k: v for k, v in given.items() if k not in option_names}
        path = kubeconfig or self.plane.api.kubeconfig("populator")
        credentials = await Credentials.load(Source(str(path)))
        self.controller = Controller(credentials, Settings(options=options, **settings), self.clock)
        self._task = asyncio.create_task(self.controller.run())
        self._stack.push_async_callback(self.stop)

    async def stop(self):
        if task := self._task:
            self._task = None
            self.controller.stop.set()
            await asyncio.wait_for(task, 30)

    async def restart(self, **settings):
        await self.stop()
        await self.start(**settings)
        await self.settle()

    def spawn(self, *flags, kubeconfig=None, user="populator", environment=None):
        path = kubeconfig or self.plane.api.kubeconfig(user)
        flags = flags if environment else (f"--namespace={self.namespace}", *flags)
        replica = Replica(self.plane.folder, path, *flags, environment=environment)
        self._stack.callback(lambda: (replica.kill(), print(replica.last_lines(30))))
        return replica

    async def proxy(self, user="populator"):
        proxy = FaultProxy(self.plane, self.plane.api, user)
        return await self._stack.enter_async_context(proxy.serving())

    async def settle(self, *, lagging=()):
        """Until the controller has seen everything and has nothing left to do for now.

        This is what lets a test assert that something did not happen, without sleeping.
        """

        def is_idle():
            leader_loop = self.controller.engine.leader_loop
            return (
                leader_loop
                and leader_loop.assessed
                and leader_loop.planned
                and not self.is_writing(*PROMPT_QUEUES)
            )

        async def at_rest():
            assert not self._task.done(), self._task.result()
            if not is_idle():  # The lists are wasted while it is still at work.
                return False
            for informer in self.controller.caches.required:
                if informer.scope.resource.plural in lagging:
                    continue
                store = Store(informer.store.decode, lambda *_: None)
                await Informer(self.admin.client, informer.scope, store).list()
                if not informer.complete or store.records != informer.store.records:
                    return False
            return is_idle()

        async def twice():
            return await at_rest() and await at_rest()

        await eventually(twice)

    def is_writing(self, *queues):
        scheduler = self.controller.engine.leader_loop.scheduler
        return any(scheduler.stats[queue].depth or scheduler.slots[queue].taken for queue in queues)

    async def after(self, seconds):
        await self.settle()
        await self.clock.advance(seconds)
        await self.settle()

    async def cli(self, *arguments, stdin=None):
        kubeconfig = self.plane.api.kubeconfig("populator-b", namespace=self.namespace)
        words = [*map(str, arguments), f"--kubeconfig={kubeconfig}"]
        return await asyncio.to_thread(run_command, words, stdin or "", isolated_environment(), 200)

    async def kubectl(self, *arguments, stdin=None, cwd=None):
        kubeconfig = self.plane.api.kubeconfig(namespace=self.namespace)
        flags = (f"--kubeconfig={kubeconfig}", f"--cache-dir={self.plane.folder / 'kubectl'}")
        return await run_program(
            self.plane.programs / "kubectl", *flags, *arguments, stdin=stdin, cwd=cwd
        )

    # Looking

    async def launchers(self, node=None, config=None):
        """Those that are neither terminating nor finished."""
        return [
            pod
            for pod in await self.admin.items("Pod", objects.LAUNCHERS)
            if is_live(pod)
            and node in (None, label(pod, "node-name"))
            and config in (None, label(pod, "launcher-config-name"))
        ]

    async def names(self, node=None, config=None):
        return {name_of(pod) for pod in await self.launchers(node, config)}

    async def counts(self, config=None):
        return dict(Counter(label(pod, "node-name") for pod in await self.launchers(None, config)))

    async def ready(self, config=None):
        """By the node that the scheduler chose."""
        pods = await self.launchers(None, config)
        return dict(Counter(pod["spec"]["nodeName"] for pod in pods if is_ready(pod)))

    async def status(self, kind=POLICY, name="pool"):
        """Once it describes the current generation."""

        async def current():
            item = await self.admin.get(kind, name)
            status = item.get("status", {})
            return status.get("observedGeneration") == item["metadata"]["generation"] and status

        return await eventually(current)

    async def errors(self, kind=POLICY, name="pool"):
        return " | ".join((await self.status(kind, name)).get("errors", ()))

    async def events(self, reason):
        return [each for each in await self.admin.items("Event") if each["reason"] == reason]

    def calls(self, verb=None, resource="pods"):
        return [
            call
            for call in self.audit.calls()
            if call.namespace in self.namespaces
            and call.resource == resource
            and verb in (None, call.verb)
            and not call.user.endswith("-fma-controllers")
        ]

    def stored(self, verb, resource="pods"):
        return [call for call in self.calls(verb, resource) if call.stored]

    def writes(self):
        """Every attempt, but for the Lease's and those of Kubernetes' own controllers."""
        return [
            call
            for call in self.audit.calls()
            if call.verb in WRITES
            and call.resource != "leases"
            and ":kube-system:" not in call.user
        ]

    def scrape(self):
        return samples(generate_latest(self.controller.metrics.registry).decode())

    def metric(self, name, /, **labels):
        return total(self.scrape(), name, **labels)


@asynccontextmanager
async def world_on(plane, *, shared=True):
    """A control plane that is `shared` with later tests is cleared at the end."""
    namespace = f"test-{next(_numbers)}"
    tasks_before = asyncio.all_tasks()
    async with AsyncExitStack() as outer:
        admin = await outer.enter_async_context(connect(plane.api.kubeconfig(), namespace))
        binder = await outer.enter_async_context(connect(plane.api.kubeconfig("binder"), namespace))
        await admin.create_namespace()
        world = World(plane, admin, binder, AsyncExitStack())
        if shared:
            # Apart, so that a namespace that fails to clear leaves no node to fail the next test.
            outer.push_async_callback(delete_all, admin, "Node")
            outer.push_async_callback(_clear, admin, world.namespaces)
        await outer.enter_async_context(background(world.kubelet.run()))
        await outer.enter_async_context(world._stack)
        # The controller stops first, while any proxy that it talks through is still there.
        outer.push_async_callback(world.stop)
        yield world
    await eventually(lambda: asyncio.all_tasks() - tasks_before - {asyncio.current_task()}, set())


async def _clear(admin, namespaces):
    for namespace in namespaces:
        for kind in (POLICY, CONFIG, "InferenceServerConfig", "Pod", "Lease", "ConfigMap"):
            await delete_all(admin.within(namespace), kind)


async def delete_all(admin, kind):
    """The server deletes one object at a time, which can outlast a usual request's timeout."""
    path = resource_of(kind).path(admin.namespace)
    await admin.client.request("DELETE", path, {"gracePeriodSeconds": 0}, timeout=120)
