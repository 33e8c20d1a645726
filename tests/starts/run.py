"""One run: a namespace and node pool with its own controller, kubelet, binder and load."""

import asyncio
import time
from collections import Counter
from functools import partial
from random import Random
from statistics import fmean

import anyio

from cache.errors import ApiError
from controller.cli.demo.command import launcher_for
from controller.sandbox import objects
from controller.sandbox.admin import concurrently, connect
from controller.sandbox.binder import Binder
from controller.sandbox.kubelet import Kubelet
from controller.sandbox.objects import annotation, is_live, is_ready, label, name_of
from controller.sandbox.real_binder import RealBinder
from tests.starts.cases import CONFIG, SIGNATURE_LAG, STEADY, Scene
from tests.starts.loads import LIFE_SECONDS, LOADS
from tests.support.audit import AuditLog
from tests.support.replica import Replica
from tests.support.waiting import background

AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {
            "level": "Metadata",
            "users": ["populator"],
            "verbs": ["patch", "update"],
            "resources": [
                {"resources": ["pods"]},
                {"group": "resource.k8s.io", "resources": ["deviceclasses"]},
            ],
        },
        {"level": "None"},
    ],
}
REST_SECONDS = 4
_STARTS_METRIC = "fma_populator_starts_total"
_NEW_IMAGE = "example.test/launcher:2"
_SETTLE_SECONDS = 3
# A load that was blocked is tried again within 5 s.
_PRELOAD_RETRY_SECONDS = 6
_PATIENCE_SECONDS = 180
# A backlog feeds itself, so a run that falls this far behind is given up.
_SERVICE_SECONDS = 30


class RunError(Exception):
    pass


class Run:
    def __init__(self, case, name, plane, hardware, requesters, program=None):
        """`hardware` is what the plane's metrics API reads. `program` is FMA's own binder."""
        self.case, self._name, self._plane, self._hardware = case, name, plane, hardware
        self._scene = Scene(case, name)
        self._arrivals = LOADS[case.load].arrivals(case.seed, requesters)
        self._audit = AuditLog(plane.api.audit_log)
        self._due, self._served = {}, {}
        self._lateness, self._delays, self._idle = [], [], []
        self._rollout, self._built = {}, {}
        self._program, self._visits = program, []
        self._failed = set()
        self.starts = []

    async def prepare(self, stack):
        """Until the pool is Ready, with launchers that boot at once for now."""
        enter, api, scene = stack.enter_async_context, self._plane.api, self._scene
        admin = self._admin = await enter(connect(api.kubeconfig(), self._name))
        gpus = Random(f"{self.case.seed} GPUs")
        self._kubelet = Kubelet(admin, requester_seconds=0, random_gpus=gpus)
        self._kubelet.hardware = self._hardware
        scene.limit(self._hardware)
        binding = await enter(connect(api.kubeconfig("binder"), self._name))
        shared = {"signature_lag": SIGNATURE_LAG, "on_start": self._on_start}
        shared["hardware"] = self._hardware
        if self._program:
            self._binder = RealBinder(binding, self._program, api.kubeconfig("binder"), **shared)
        else:
            self._binder = Binder(
                binding,
                self._launcher_for,
                random=Random(f"{self.case.seed} binder"),
                clears_managed_fields=True,
                serves_http=self.case.preloads,
                **shared,
            )
        await admin.create_namespace()
        await concurrently((partial(admin.apply, item) for item in scene.manifests()), 4)
        await concurrently((partial(admin.create, item) for item in scene.nodes()), 4)
        for node in scene.node_names if scene.fleet.dra else ():
            await self._kubelet.publish_gpus(node, scene.fleet.gpus)
        for actor in (self._kubelet, self._binder):
            await enter(background(actor.run()))
        flags = [f"--namespace={self._name}", *["--steer-devices"] * self.case.steers_devices]
        flags += [f"--preloader-image={objects.IMAGE}"] * self.case.preloads
        self._controller = Replica(self._plane.folder, api.kubeconfig("populator"), *flags)
        stack.callback(self._controller.kill)
        await self._until(
            "the pool was not Ready",
            lambda: sum(map(is_ready, self._launchers())) >= scene.fleet.launchers,
        )
        # A fleet may have no room for every spare, so it is enough that preloads cease.
        await self._come_to_rest(_PRELOAD_RETRY_SECONDS if self.case.preloads else _SETTLE_SECONDS)

    async def _come_to_rest(self, seconds):
        """Waits until every Pod has been an idle, Ready launcher for so long."""
        busy_at = time.monotonic()

        def has_rested():
            nonlocal busy_at
            if not all(map(_is_usable, self._binder.pods.values())):
                busy_at = time.monotonic()
            return time.monotonic() - busy_at >= seconds

        await self._until("the launchers did not come to rest", has_rested)

    def simulated(self):
        return self._scene.simulated(self._visits) if self.case.scenario == STEADY else None

    async def play(self):
        self._kubelet.start_seconds = self.case.boot_seconds
        before, began = self._patches(), time.monotonic()
        async with (
            background(self._sample_idle_launchers()),
            background(self._roll_out(began, self._arrivals[-1][0])),
        ):
            try:
                async with anyio.create_task_group() as tasks:
                    for number, (at, model) in enumerate(self._arrivals):
                        tasks.start_soon(self._visit, f"requester-{number}", model, began + at)
            except* (TimeoutError, ApiError) as errors:
                cause = str(errors.exceptions[0]) or "a requester was not served in time"
                raise self._failure(f"{cause}; if the machine is busy, lower --parallel") from None
        await self._come_to_rest(_SETTLE_SECONDS)
        after = self._patches()
        await anyio.sleep(REST_SECONDS)
        return {
            **self.case._asdict(),
            "starts": len(self.starts),
            "paths": dict(Counter(map(self._path_of, self.starts))),
            "launchers_lost": len(self._failures("OOMKilled", "Evicted")),
            "waited_for_boot": sum(start.waited_for_boot for start in self.starts),
            "causes": await self._causes(),
            "idle_launchers": fmean(self._idle),
            "patches": dict(after - before),
            "patches_at_rest": dict(self._patches() - after),
            "clashes": self._binder.clashes,
            "binder_conflicts": self._binder.conflicts,
            "arrival_lateness_p95": _p95(self._lateness),
            "start_delay_p95": _p95(self._delays),
            **self._rollout,
        }

    async def _visit(self, name, model, due):
        await _sleep_until(due)
        pod = await self._request(name, model, due)
        self._lateness.append((created := time.monotonic()) - due)
        with anyio.fail_after(3 * self.case.boot_seconds + _SERVICE_SECONDS):
            while not await self._is_served(pod):
                # The binder deletes a requester whose load has failed. A Deployment makes another.
                self._failed.add(name := f"{name}-again")
                pod = await self._request(name, model, due)
        await anyio.sleep(LIFE_SECONDS)
        await self._admin.delete("Pod", name, gracePeriodSeconds=0)
        self._visits.append((created, model, time.monotonic() - created))

    async def _request(self, name, model, due):
        self._due[name], self._served[name] = due, asyncio.Event()
        return await self._admin.create(self._scene.requester(name, model))

    async def _is_served(self, requester):
        """Waits until the requester is served, or has been deleted."""
        while True:
            with anyio.move_on_after(1):
                return await self._served[name_of(requester)].wait()
            try:
                await self._admin.get("Pod", name_of(requester))
            except ApiError as error:
                if error.status != 404:
                    raise
                return False

    def _failures(self, *kinds):
        failures, nodes = self._hardware.failures, self._scene.node_names
        return [each for each in failures if each.kind in kinds and each.node in nodes]

    def _path_of(self, start):
        return "failed" if start.requester in self._failed else start.path

    def _launcher_for(self, config, node):
        key = (config["metadata"]["generation"], node)
        if key not in self._built:
            self._built[key] = launcher_for(config, node)
        return self._built[key]

    def _on_start(self, start):
        self.starts.append(start)
        for failure in (each for each in self._failures("wake") if each.launcher == start.launcher):
            # The binder has retried the wake. The record would not list the same failure again.
            self._hardware.failures.remove(failure)
            self._failed.add(start.requester)
        self._served[start.requester].set()
        # After an edit, requesters queue for GPUs behind those that wait for a boot.
        if not start.waited_for_boot and "edited_at" not in self._rollout:
            self._delays.append(time.monotonic() - self._due[start.requester])

    async def _sample_idle_launchers(self):
        while True:
            self._idle.append(sum(map(_is_idle, self._launchers())))
            await anyio.sleep(0.5)

    async def _roll_out(self, began, seconds):
        if self.case.scenario == "direct":
            await _sleep_until(began + seconds / 2)
        elif self.case.scenario == "staged":
            await _sleep_until(began + seconds / 10)
            await self._admin.apply(self._scene.config(_NEW_IMAGE, f"{CONFIG}-next"))
            # The edit must come under load, even if staging never ends.
            while not self._is_staged() and time.monotonic() < began + seconds * 3 / 4:
                await anyio.sleep(0.25)
            self._rollout["fully_staged"] = self._is_staged()
        else:
            return
        self._rollout["edited_at"] = time.monotonic() - began
        self._rollout["ready_at_edit"] = self._new_and_ready().total()
        await self._admin.apply(self._scene.config(_NEW_IMAGE))

    def _is_staged(self):
        """Whether each node has a Ready new launcher for each of its idle old ones."""
        old = (pod for pod in self._launchers() if _is_idle(pod) and not _is_new(pod))
        return Counter(label(pod, "node-name") for pod in old) <= self._new_and_ready()

    def _new_and_ready(self):
        new = (pod for pod in self._launchers() if _is_new(pod) and is_ready(pod))
        return Counter(label(pod, "node-name") for pod in new)

    def _launchers(self):
        pods = self._binder.pods.values()
        return [pod for pod in pods if label(pod, "launcher-config-name") and is_live(pod)]

    def _patches(self):
        """By resource, refused ones too."""
        return Counter(
            call.resource
            for call in self._audit.calls()
            if call.namespace == self._name or call.name.startswith(f"{self._name}-")
        )

    async def _causes(self):
        """Of the misses, by the controller's own account. None if it gives none."""
        samples = [s for s in await self._controller.scrape() if s.name == _STARTS_METRIC]
        causes = Counter()
        for sample in samples:
            if sample.labels["path"] != "hot":
                causes[sample.labels["cause"]] += int(sample.value)
        return dict(+causes) if samples else None

    async def _until(self, complaint, holds):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._controller.exit_code is None and time.monotonic() < deadline:
            if holds():
                return
            await anyio.sleep(0.25)
        raise self._failure(complaint)

    def _failure(self, complaint):
        code = self._controller.exit_code
        reason = complaint if code is None else f"the controller exited with {code}"
        return RunError(f"{self.case}: {reason}. Its log:\n{self._controller.last_lines(5)}")


def _is_idle(launcher):
    return not annotation(launcher, "requester")


def _is_usable(pod):
    return annotation(pod, "launcher-config-hash") and is_ready(pod) and _is_idle(pod)


def _is_new(launcher):
    return launcher["spec"]["containers"][0]["image"] == _NEW_IMAGE


def _p95(values):
    return sorted(values)[len(values) * 95 // 100] if values else 0.0


async def _sleep_until(moment):
    await anyio.sleep(max(moment - time.monotonic(), 0))
