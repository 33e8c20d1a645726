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

from controller.cli.demo import launcher_for
from controller.sandbox.admin import connect
from controller.sandbox.binder import Binder
from controller.sandbox.control_plane import ApiServer, control_plane
from controller.sandbox.kubelet import Kubelet
from controller.sandbox.objects import annotation
from tests.chaos import judge
from tests.chaos.faults import Faults
from tests.chaos.history import History
from tests.chaos.operations import Operations
from tests.support import audit
from tests.support.proxy import FaultProxy, strip_preconditions
from tests.support.reference import install_apis
from tests.support.replica import SHORT_LEASE, Replica
from tests.support.waiting import background, eventually

NAMESPACE = "chaos"
# Short timers, so that minutes of chaos cross each of them many times.
FLAGS = (
    f"--namespace={NAMESPACE}",
    *SHORT_LEASE,
    "--watch-timeout=5s",
    "--request-timeout=3s",
    "--expectation-timeout=1s",
    "--node-grace=3s",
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

    def _examine(self, replica, exit_code):
        crash = [line for line in replica.log.read_text().splitlines() if "Traceback" in line]
        if replica.exit_code != exit_code or crash:
            details = crash[0] if crash else replica.last_lines()
            self._violations.append(f"a replica failed (exit {replica.exit_code}): {details}")


async def run_chaos(
    seed, seconds, *, process_pause=(5, 25), without_preconditions=False, say=print
):
    """The seed fixes the choices. Their timing against the controller is the machine's."""
    report = Report()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        plane = await enter(control_plane())
        admin = await enter(connect(plane.api.kubeconfig(), NAMESPACE))
        binder = await enter(connect(plane.api.kubeconfig("binder"), NAMESPACE))
        await install_apis(admin)
        await admin.create_namespace()
        # The controller gets an API server of its own, so that the history has no gaps.
        api = ApiServer(plane, "front", audit.POLICY)
        await api.start()
        log, history = audit.AuditLog(api.audit_log), History(admin)
        for actor in (history, Kubelet(admin, 0.3), Binder(binder, launcher_for)):
            await enter(background(actor.run()))
        await eventually(lambda: history.started)

        proxies = [
            await enter(FaultProxy(plane, api, u).serving()) for u in ("populator", "populator-b")
        ]
        operations = Operations(admin, history, proxies, Random(f"{seed} users"), report.operations)
        await operations.set_up()
        replicas = Replicas(plane.folder, proxies, report.violations)
        stack.callback(replicas.stop)
        await eventually(lambda: history.now["Pod"])

        async with anyio.create_task_group() as tasks:
            for kind in ("network", "processes"):
                faults = Faults(proxies, replicas, api, Random(f"{seed} {kind}"), report.faults)
                if kind == "network":
                    tasks.start_soon(faults.on_the_network)
                elif process_pause:
                    tasks.start_soon(faults.on_the_processes, process_pause)
            tasks.start_soon(operations.run)
            tasks.start_soon(operations.race_binds_against_deletes)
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
        report.violations += await _wait_for_calm(admin, history, log, report)
        _judge(history, log.calls(), report)
    return report


async def _wait_for_calm(admin, history, log, report):
    configs = {
        each["metadata"]["name"]: json.dumps(each) for each in await admin.items("LauncherConfig")
    }

    @cache
    def current_hash(node, config):
        return annotation(launcher_for(json.loads(configs[config]), node), "launcher-config-hash")

    started = calm_since = time.monotonic()
    seen = 0
    while time.monotonic() - calm_since < QUIET_SECONDS:
        writes = sum(c.verb in audit.WRITES and c.resource != "leases" for c in log.calls())
        problems = judge.unsettled(history.now, current_hash)
        if problems or writes != seen:
            calm_since, seen = time.monotonic(), writes
        if calm_since - started > SETTLE_SECONDS:
            return problems or ["writes did not cease"]
        await anyio.sleep(0.25)
    report.observed["seconds to settle"] = round(calm_since - started, 1)
    return []


def _judge(history, calls, report):
    report.violations += [
        *([] if history.whole else ["the watch history has a gap, so the run proves nothing"]),
        *judge.bound_deletions(history.changes, calls),
        *judge.unwanted_creates(history.changes),
        *judge.writes_without_the_lease(calls),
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
    }
