"""One chaos run: set up, stir, heal, wait for calm, judge."""

import json
import signal
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from random import Random

import anyio

from controller.cli.demo.command import launcher_for
from controller.sandbox.objects import annotation
from tests.chaos import judge, tight
from tests.chaos.cluster import HEALTHY, NAMESPACE, PRELOADED, TIGHT, Cluster
from tests.chaos.deletions import Graces, judge_deletions
from tests.chaos.faults import Faults
from tests.chaos.mishaps import Mishaps
from tests.chaos.operations import Operations
from tests.chaos.preloads import Preloads
from tests.support import audit
from tests.support.proxy import strip_preconditions
from tests.support.replica import SHORT_LEASE, Replica
from tests.support.waiting import background, eventually

GRACES = Graces(node=3, policy=3, suspect=20)
# Short timers, so that minutes of chaos cross each of them many times.
FLAGS = (
    f"--namespace={NAMESPACE},{HEALTHY},{TIGHT},{PRELOADED}",
    "--preloader-image=launcher-populator",
    "--preloader-priority-class=preloader",
    f"--lease-namespace={NAMESPACE}",
    *SHORT_LEASE,
    "--watch-timeout=5s",
    "--request-timeout=3s",
    "--expectation-timeout=1s",
    f"--node-grace={GRACES.node}s",
    f"--policy-grace={GRACES.policy}s",
    f"--suspect-grace={GRACES.suspect}s",
    "--demand-grace=5s",
    "--min-ready=2s",
    # Few enough that the troubled namespace's keys could take them all.
    "--max-in-flight=8",
    "--replace-backoff-max=2s",
    "--refusal-backoff-max=2s",
    "--page-size=20",
)
QUIET_SECONDS = 8
SETTLE_SECONDS = 120


@dataclass
class Report:
    operations: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    observed: dict = field(default_factory=dict)
    violations: list = field(default_factory=list)


class Replicas:
    def __init__(self, folder, proxies, violations):
        self._folder, self._proxies, self._violations = folder, proxies, violations
        self.running = [Replica(folder, proxy.kubeconfig, *FLAGS) for proxy in proxies]

    async def replace(self, index, how):
        old = self.running[index]
        old.signal(how)
        await eventually(lambda: old.exit_code is not None)
        self._examine(old, 0 if how is signal.SIGTERM else -how)
        self.running[index] = Replica(self._folder, self._proxies[index].kubeconfig, *FLAGS)

    def stop(self):
        for replica in self.running:
            self._examine(replica, None)
            replica.kill()

    def logged_deletions(self, violations):
        """What the replicas say of the Pods that a violation names. The judge never reads it."""
        lines = (
            x for log in self._folder.glob("replica-*.log") for x in log.read_text().splitlines()
        )
        entries = (json.loads(line) for line in lines if '"deleted a launcher"' in line)
        named = " ".join(violations)
        return [f"  {e['pod']}: {e['why']}, {e['timestamp']}" for e in entries if e["pod"] in named]

    def _examine(self, replica, exit_code):
        crash = [line for line in replica.log.read_text().splitlines() if "Traceback" in line]
        if replica.exit_code != exit_code or crash:
            details = (
                crash[0] if crash and replica.exit_code == exit_code else replica.last_lines(40)
            )
            self._violations.append(f"a replica failed (exit {replica.exit_code}): {details}")


async def run_chaos(
    seed, seconds, *, process_pause=(5, 25), without_preconditions=False, bound=5, say=print
):
    """The seed fixes the choices. Their timing against the controller is the machine's.

    `bound` is how many seconds one namespace's trouble may keep the other waiting.
    """
    report = Report()
    async with AsyncExitStack() as stack:
        cluster = await Cluster.start(stack)
        history, proxies = cluster.history, cluster.proxies
        operations = Operations(cluster, Random(f"{seed} users"), report.operations)
        mishaps = Mishaps(cluster, Random(f"{seed} mishaps"), report.operations)
        await operations.set_up()
        await mishaps.set_up()
        tight_nodes = tight.TightNodes(cluster, Random(f"{seed} tight"), report.operations)
        await tight_nodes.set_up()
        preloads = Preloads(cluster, Random(f"{seed} preloads"), report.operations)
        await preloads.set_up()
        await stack.enter_async_context(background(preloads.free_stranded_launchers()))
        replicas = Replicas(cluster.plane.folder, proxies, report.violations)
        stack.callback(replicas.stop)
        await eventually(lambda: history.now["Pod"])

        def faults(kind):
            return Faults(cluster, replicas, Random(f"{seed} {kind}"), report.faults)

        # Outside the group, as a fault that is under way at the end still needs it.
        busy = background(operations.keep_the_healthy_namespace_busy())
        async with busy, anyio.create_task_group() as tasks:
            tasks.start_soon(faults("network").on_the_network)
            tasks.start_soon(faults("admission").on_admission)
            if process_pause:
                tasks.start_soon(faults("processes").on_the_processes, process_pause, bound)
            tasks.start_soon(operations.run)
            tasks.start_soon(operations.race_binds_against_deletes)
            tasks.start_soon(mishaps.run)
            tasks.start_soon(tight_nodes.run)
            tasks.start_soon(preloads.run)
            for proxy in proxies if without_preconditions else ():
                proxy.inject(strip_preconditions, "delete", "pods", times=10**9)
            for second in range(1, seconds + 1):
                await anyio.sleep(1)
                if second % 30 == 0:
                    done = report.operations.total(), report.faults.total()
                    say(f"{second} s: {done[0]} operations, {done[1]} faults")
                if without_preconditions and judge.bound_deletions(history.changes, ()):
                    break
            tasks.cancel_scope.cancel()

        for proxy in proxies:
            proxy.heal()
        await operations.put_in_order()
        await mishaps.put_in_order()
        await tight_nodes.put_in_order()
        await preloads.put_in_order()
        report.violations += await _wait_for_calm(cluster, preloads, report)
        report.violations += tight_nodes.violations
        _judge(cluster, bound, report)
        preloads.judge(bound, report)
        for line in replicas.logged_deletions(report.violations):
            say(line)
    return report


async def _wait_for_calm(cluster, preloads, report):
    configs = {
        each["metadata"]["name"]: json.dumps(each)
        for admin in (cluster.admin, cluster.healthy)
        for each in await admin.items("LauncherConfig")
    }

    @cache
    def current_hash(node, config):
        return annotation(launcher_for(json.loads(configs[config]), node), "launcher-config-hash")

    def problems_in(history):
        unsettled = judge.unsettled(history.now, current_hash)
        return unsettled or judge.untrue_labels(history.now, history.changes)

    log = cluster.log
    started = calm_since = time.monotonic()
    seen = 0
    while time.monotonic() - calm_since < QUIET_SECONDS:
        writes = sum(c.verb in audit.WRITES and c.resource != "leases" for c in log.calls())
        problems = [each for history in cluster.histories for each in problems_in(history)]
        problems += tight.unsettled(cluster.tight_history.now) + preloads.unsettled()
        if problems or writes != seen:
            calm_since, seen = time.monotonic(), writes
        if calm_since - started > SETTLE_SECONDS:
            return problems or ["writes did not cease"]
        await anyio.sleep(0.25)
    report.observed["seconds to settle"] = round(calm_since - started, 1)
    return []


def _judge(cluster, bound, report):
    history, calls, reasons = cluster.history, cluster.log.calls(), Counter()
    waits = list(judge.shortages(cluster.healthy_history.changes, time.monotonic()))
    report.violations += [
        *judge.bound_deletions(history.changes, calls),
        *judge.bound_deletions(cluster.tight_history.changes, ()),
        *judge.bound_deletions(cluster.preloaded_history.changes, ()),
        *judge.writes_without_the_lease(calls),
        *judge.slow_service(waits, cluster.spells, bound),
    ]
    if not all(each.whole for each in (*cluster.histories, cluster.preloaded_history)):
        report.violations.append("the watch history has a gap, so the run proves nothing")
    for each in cluster.histories:
        found, violations = judge_deletions(each.changes, cluster.removed_by_users, GRACES)
        reasons += found
        report.violations += [
            *judge.unwanted_creates(each.changes, cluster.late),
            *violations,
        ]
    pods = Counter((c.verb, c.code) for c in calls if c.resource == "pods" and not c.dry_run)
    holders = (c.new["holder"] for c in history.changes if c.kind == "Lease" and c.new["holder"])
    states = [change.new for change in history.changes if change.kind == "Pod" and change.new]
    report.observed |= {
        "launchers created": pods["create", 201],
        "launchers deleted": pods["delete", 200],
        "launchers bound": len({pod.uid for pod in states if pod.bound}),
        "deletes stopped by a precondition": pods["delete", 409],
        "repeated creates stopped by their name": pods["create", 409],
        "changes of leader": len(list(groupby(holders))) - 1,
        "launchers labelled for steering": len({pod.uid for pod in states if pod.steering}),
        "launchers stripped by admission": len({pod.uid for pod in states if pod.stripped}),
        **{f"Ready launchers deleted: {reason}": n for reason, n in sorted(reasons.items())},
        "repairs in the healthy namespace": len(waits),
        "seconds for the slowest": round(max(to - since for since, to in waits), 1),
        "seconds for the slowest in a truce": round(judge.longest_wait(waits, cluster.spells), 1),
    }
