"""The measurements at one fleet size, in order, against one subject."""

import asyncio
import signal
import time
from contextlib import asynccontextmanager
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from statistics import median, quantiles

from controller.sandbox import objects
from controller.sandbox.admin import concurrently, connect
from controller.sandbox.control_plane import control_plane
from controller.sandbox.objects import FMA, LAUNCHERS
from tests.bench import baselines, features, fleet, sleepers
from tests.bench.arrivals import arrivals, count_pods, seconds_between_counts, start_launchers
from tests.bench.steal import Steal
from tests.bench.subject import STALL, Subject
from tests.support.replica import samples, total
from tests.support.waiting import background, eventually
from tests.support.world import run_program

REPAIRS, RESTARTS, MISSING, EDITS, UPDATES, REQUESTERS = 500, 3, 20, 9, 1000, 40
REST_SECONDS = 30
COMMAND_RUNS = 5
MEMORY = Path("/dev/shm")
STEPS = (
    *("fill", "add_statuses", "commands", "restart", "handover", "takeover", "repair"),
    *("irrelevant_events", "policy_edit", "rest", "churn", "relist", "all_features"),
)
SKIPPABLE = ("bare_fill", *STEPS[2:])
"""The first two steps build the pool that the others need."""


@asynccontextmanager
async def _cluster(nodes, build=fleet.build):
    async with (
        control_plane(scheduling=False, parent=MEMORY if MEMORY.is_dir() else None) as plane,
        connect(plane.api.kubeconfig(), fleet.NAMESPACE) as admin,
    ):
        await build(admin, nodes)
        yield plane, admin


async def measure(command, nodes, churn_seconds, say, *, program=None, skip=(), takeovers=1):
    """`program` is the command line of `status` and `--help`, if the subject has them."""
    figures = {"nodes": nodes}
    if "bare_fill" not in skip:
        say("a bare POST loop, on a control plane of its own")
        async with _cluster(nodes) as (plane, admin):
            steal = Steal()
            figures["bare_fill"] = await baselines.post_loop(plane, admin, nodes)
            figures["bare_fill_stolen"] = steal.share()
        say(f"  {figures['bare_fill']:.1f} s")
    say("building the fleet for the subject")
    async with _cluster(nodes) as (plane, admin):
        scenario = Scenario(command, nodes, plane, admin, say)
        steps = {name: getattr(scenario, name) for name in STEPS if name not in skip}
        for name, argument in (("commands", program), ("churn", churn_seconds)):
            if name in steps and argument:
                steps[name] = partial(steps[name], argument)
            else:
                steps.pop(name, None)
        if "takeover" in steps:
            steps["takeover"] = partial(scenario.takeover, takeovers)
        try:
            for name, step in steps.items():
                say(name.replace("_", " "))
                found = await step()
                if name != "all_features":
                    await scenario.note_peaks()
                say(
                    "  "
                    + ", ".join(
                        f"{k} {v:.4g}" for k, v in found.items() if isinstance(v, int | float)
                    )
                )
                figures |= found
            peaks = {"peak_mib": scenario.peak, "longest_stall": scenario.stall}
            return figures if "add_statuses" in skip else figures | peaks
        finally:
            if scenario.subject:
                scenario.subject.kill()


async def measure_sleepers(command, nodes, say):
    say("building a fleet full of sleepers")
    async with _cluster(nodes, sleepers.build) as (plane, admin):
        say("taking it over")
        return {"nodes": nodes} | await sleepers.measure(command, plane, admin, nodes, say)


class Scenario:
    def __init__(self, command, nodes, plane, admin, say):
        self.command, self.nodes, self.plane, self.admin, self.say = (
            command,
            nodes,
            plane,
            admin,
            say,
        )
        self.subject, self.peak, self.stall = None, 0, None
        self.launchers = []
        self.random = Random(1)
        self.pods = fleet.unrelated_pods(nodes) + nodes * fleet.PER_NODE

    async def note_peaks(self):
        self.subject.check()
        self.peak = max(self.peak, self.subject.mebibytes("VmHWM"))
        if (stall := await self.subject.metric(STALL)) is not None:
            self.stall = max(self.stall or 0, stall)

    async def fill(self):
        """Timed from the subject's start, so it includes imports and the first list."""
        posts, waits, probed = [], [], fleet.first_pool(self.nodes)[:REQUESTERS]
        selector = f"{FMA}launcher-config-name={fleet.FOREIGN_CONFIG},"
        selector += f"{FMA}node-name in ({','.join(probed)})"
        before, empty = await self._creates(), fleet.unrelated_pods(self.nodes)
        self.progress, first_at = empty, None

        async def request(found):
            for number, node in enumerate(probed, start=1):
                while self.progress - empty < (self.pods - empty) * 0.8 * number / len(probed):
                    await asyncio.sleep(0.01)
                if self.progress >= self.pods:
                    return
                sent = time.monotonic()
                await self.admin.create(objects.requester(f"requester-{number}", node, "foreign"))
                stored = time.monotonic()
                posts.append(stored - sent)
                waits.append((await found.next())[0] - stored)

        async with arrivals(self.admin, selector) as found, background(request(found)):
            started = shown = time.monotonic()
            steal = Steal()
            self.subject = Subject(self.command, self.plane)
            while self.progress < self.pods + 2 * len(waits):
                await asyncio.sleep(seconds_between_counts(self.nodes))
                self.subject.check()
                assert time.monotonic() - started < 1800, "the subject did not fill the pool"
                self.progress = await count_pods(self.admin)
                first_at = first_at or (time.monotonic() if self.progress > empty else None)
                if time.monotonic() - shown > 15:
                    shown = time.monotonic()
                    self.say(f"  {self.progress} of {self.pods} Pods")
            seconds, cpu = time.monotonic() - started, self.subject.cpu_seconds()
            stolen = steal.share()
            # The last requester may still be on its way, and its launcher is no extra.
            await asyncio.sleep(6)
        requesters = [f"requester-{number}" for number in range(1, len(posts) + 1)]
        extra = await self._creates() - before - (self.pods - empty) - len(posts) - len(waits)
        for name in requesters:
            await self.admin.delete("Pod", name, gracePeriodSeconds=0)
        await self._until_whole()
        return {
            "fill": seconds,
            "fill_first_create": first_at - started,
            "fill_cpu": cpu,
            "fill_stolen": stolen,
            "extra_creates": extra,
            "requester_wait": median(waits) if waits else None,
            "bare_post": median(posts) if posts else None,
        }

    async def add_statuses(self):
        """It gives the Pods their real size, and is a flood of events."""
        self.launchers = await start_launchers(self.admin)
        self.random.shuffle(self.launchers)
        return {"launchers": len(self.launchers)}

    async def commands(self, program):
        """Each from its start to its exit, beside the running subject."""

        async def seconds(*arguments):
            started = time.monotonic()
            result = await run_program(*program, *arguments)
            assert result.returncode == 0, result.stderr
            return time.monotonic() - started

        kubeconfig = self.plane.api.kubeconfig("populator-b", namespace=fleet.NAMESPACE)
        lines = {"help": ["--help"], "status": ["status", f"--kubeconfig={kubeconfig}"]}
        # The subject is still reading the statuses that were just added.
        await asyncio.sleep(3)
        return {
            name: median([await seconds(*arguments) for _ in range(COMMAND_RUNS)])
            for name, arguments in lines.items()
        }

    async def restart(self):
        repaired, listed = [], []
        for _ in range(RESTARTS):
            await self.note_peaks()
            await self.subject.terminate()
            listed.append(await baselines.paged_list(self.plane))
            for _ in range(MISSING):
                await self.admin.delete("Pod", self.launchers.pop())
            async with arrivals(self.admin, LAUNCHERS) as found:
                started = time.monotonic()
                self.subject = Subject(self.command, self.plane)
                repaired.append((await self._replaced(found, MISSING)) - started)
            await asyncio.sleep(3)
        return {
            "restart": median(repaired),
            "restart_each": repaired,
            "bare_list": median(listed),
            "bare_list_each": listed,
            "interpreter": median(baselines.python_running("pass") for _ in range(3)),
            "client_import": median(
                baselines.python_running("import kubernetes_asyncio, os; os._exit(0)")
                for _ in range(3)
            ),
        }

    async def handover(self):
        """From SIGTERM to the standby's first create. Only for a subject with leader election."""
        if await self.subject.metric("fma_populator_leader") is None:
            return {}
        async with self._with_standby() as leader, arrivals(self.admin, LAUNCHERS) as found:
            started = time.monotonic()
            leader.signal(signal.SIGTERM)
            await asyncio.sleep(0.02)
            await self.admin.delete("Pod", self.launchers.pop())
            seconds = await self._replaced(found) - started
            await eventually(lambda: leader.exit_code is not None)
        return {"handover": seconds}

    async def takeover(self, times=1):
        """From a standby's taking a killed leader's Lease until the missing launchers are back."""
        if await self.subject.metric("fma_populator_leader") is None:
            return {}
        seconds = [await self._take_over() for _ in range(times)]
        return {"takeover": median(seconds), "takeover_each": seconds}

    async def _take_over(self):
        async with self._with_standby() as leader, arrivals(self.admin, LAUNCHERS) as found:
            leader.kill()
            for _ in range(MISSING):
                await self.admin.delete("Pod", self.launchers.pop())
            repaired = await self._replaced(found, MISSING) + time.time() - time.monotonic()
        (lease,) = await self.admin.items("Lease")
        return repaired - datetime.fromisoformat(lease["spec"]["acquireTime"]).timestamp()

    @asynccontextmanager
    async def _with_standby(self):
        """Gives the leader. The standby is the subject from now on."""
        await self.note_peaks()
        leader, self.subject = self.subject, Subject(self.command, self.plane)
        try:
            await eventually(self.subject.ready, seconds=300)
            yield leader
        finally:
            leader.kill()
        await asyncio.sleep(3)

    async def repair(self):
        seconds = []
        async with arrivals(self.admin, LAUNCHERS) as found:
            for _ in range(REPAIRS):
                started = time.monotonic()
                await self.admin.delete("Pod", self.launchers.pop())
                seconds.append(await self._replaced(found) - started)
                await asyncio.sleep(0.02)
        return {"repair_median": median(seconds), "repair_p99": quantiles(seconds, n=100)[98]}

    async def irrelevant_events(self):
        """The subject's whole CPU time over the period, divided by the number of events."""
        figures = {}
        for name, update in (("heartbeat", self._heartbeat), ("pod_update", self._touch)):
            await asyncio.sleep(6)
            dirtied = await self.subject.metric("fma_populator_keys_dirtied_total")
            before = self.subject.cpu_seconds()
            await concurrently((partial(update, number) for number in range(UPDATES)), width=4)
            await asyncio.sleep(0.2)
            figures[f"{name}_cpu"] = (self.subject.cpu_seconds() - before) / UPDATES
            if dirtied is not None:
                now = await self.subject.metric("fma_populator_keys_dirtied_total")
                figures[f"{name}_dirtied"] = now - dirtied
        return figures

    async def policy_edit(self):
        seconds, cpu = [], []
        async with arrivals(self.admin, LAUNCHERS) as found:
            for edit in range(1, EDITS + 1):
                before, started = self.subject.cpu_seconds(), time.monotonic()
                await self.admin.apply(fleet.edited_policy(fleet.PER_KEY + edit))
                seconds.append((await found.next(fleet.EDITED_NODES))[0] - started)
                await asyncio.sleep(1.5)
                cpu.append(self.subject.cpu_seconds() - before)
        self.pods += EDITS * fleet.EDITED_NODES
        return {"edit": median(seconds), "edit_cpu": median(cpu)}

    async def rest(self):
        await asyncio.sleep(6)
        before = self.subject.cpu_seconds()
        await asyncio.sleep(REST_SECONDS)
        return {"rest_cpu": (self.subject.cpu_seconds() - before) / REST_SECONDS}

    async def churn(self, seconds):
        """Launchers die, and nodes leave for good while others join under new names."""
        started, memory, numbers = time.monotonic(), [self.subject.mebibytes("VmRSS")], count()
        async with arrivals(self.admin, LAUNCHERS) as found:
            while (elapsed := time.monotonic() - started) < seconds:
                number = next(numbers)
                await self.admin.create(fleet.node(self.nodes + number))
                await found.next(fleet.PER_NODE)
                await self.admin.delete("Node", fleet.node_name(self.nodes + number))
                for _ in range(4):
                    await self.admin.delete("Pod", self.launchers.pop())
                    await self._replaced(found)
                await self._heartbeat(number)
                await asyncio.sleep(0.1)
                if elapsed >= len(memory) * seconds / 10:
                    memory.append(self.subject.mebibytes("VmRSS"))
                    self.say(f"  {elapsed:.0f} s: {memory[-1]:.1f} MiB")
        memory.append(self.subject.mebibytes("VmRSS"))
        await self._until_whole()
        return {"churn_seconds": seconds, "churn_nodes": next(numbers), "churn_mib": memory}

    async def relist(self):
        """After a restart the API server cannot resume a watch, so every kind is listed again."""
        lost = self.subject.log.read_text().count("lost the Lease")
        self.plane.api.stop()
        await self.plane.api.start()
        await self.admin.delete("Pod", self.launchers.pop())
        await self._until_whole()
        await asyncio.sleep(3)
        return {"leases_lost": lost, "relist_mib": self.subject.mebibytes("VmHWM")}

    async def all_features(self):
        """The peak memory and the longest stall of a new process."""
        await self.subject.terminate()
        flags = "--steer-devices=true --idle-memory-budget=90% --min-ready=0s"
        self.subject = Subject(f"{self.command} {flags}", self.plane)
        staged = await features.turn_on(self.admin, self.nodes)
        self.subject.check()
        peak, stall = self.subject.mebibytes("VmHWM"), await self.subject.metric(STALL)
        # A new leader must allocate the whole fleet.
        await self.subject.terminate()
        self.subject = Subject(f"{self.command} {flags}", self.plane)
        await eventually(lambda: self.subject.metric("fma_populator_launchers_wanted"), seconds=300)
        await asyncio.sleep(3)
        return {
            "all_features_mib": max(peak, self.subject.mebibytes("VmHWM")),
            "all_features_stall": max(stall, await self.subject.metric(STALL)),
            "staged_pods": staged,
        }

    async def _replaced(self, found, count=1):
        at, pods = await found.next(count)
        self.launchers[:0] = [pod["metadata"]["name"] for pod in pods]
        return at

    async def _heartbeat(self, number):
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + number))
        status = {"status": {"conditions": fleet.conditions(stamp)}}
        await self.admin.patch("Node", fleet.node_name(number % self.nodes), status, "status")

    async def _touch(self, number):
        notes = {"metadata": {"annotations": {"example.test/touched": str(time.time_ns())}}}
        await self.admin.patch("Pod", self.launchers[-1 - number % len(self.launchers)], notes)

    async def _creates(self):
        """By the API server's own count."""
        text = (await self.admin.client.request("GET", "/metrics")).decode()
        lines = "\n".join(x for x in text.splitlines() if x.startswith("apiserver_request_total{"))
        labels = {"verb": "POST", "resource": "pods", "code": "201", "dry_run": ""}
        return total(samples(lines), "apiserver_request_total", **labels)

    async def _until_whole(self):
        async with asyncio.timeout(900):
            while await count_pods(self.admin) != self.pods:
                self.subject.check()
                await asyncio.sleep(0.5)
