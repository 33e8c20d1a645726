"""Runs that go side by side, on fresh control planes.

A pool has fewer than 100 nodes, so the scheduler scores all of it however many pools there are.
"""

import asyncio
from contextlib import AsyncExitStack
from itertools import cycle

from controller.sandbox.admin import connect, our_crds, read_manifests
from controller.sandbox.control_plane import control_plane
from controller.sandbox.hardware import Hardware
from controller.sandbox.metrics_api import MetricsApi
from tests.starts.run import AUDIT_POLICY, Run, RunError
from tests.support.waiting import background

_PROGRESS_SECONDS = 20


async def run_wave(cases, requesters, say, program=None):
    """The figures of the runs that finished, and why the others did not."""
    failures = []

    async def attempt(step):
        try:
            return await step or True
        except RunError as error:
            failures.append(str(error))
            say(f"failed: {str(error).splitlines()[0]}")
            return None

    async with AsyncExitStack() as stack:
        # One release alone may steer a cluster's devices, so each that does gets a cluster.
        cases = sorted(cases, key=lambda case: not case.steers_devices)
        clusters = max(sum(case.steers_devices for case in cases), 1)
        planes = [await _start_plane(stack) for _ in range(clusters)]
        runs = [
            Run(case, f"run-{number}", plane, hardware, requesters, program)
            for number, (case, (plane, hardware)) in enumerate(zip(cases, cycle(planes)))
        ]
        say(f"filling {len(runs)} pools")
        # No load starts before every pool is full, since filling takes the whole machine.
        prepared = await asyncio.gather(*(attempt(run.prepare(stack)) for run in runs))
        runs = [run for run, is_prepared in zip(runs, prepared, strict=True) if is_prepared]
        say(f"sending {requesters} requesters to each")
        async with background(_show_progress(runs, requesters, say)):
            results = await asyncio.gather(*(attempt(run.play()) for run in runs))
    finished = ((run, result) for run, result in zip(runs, results, strict=True) if result)
    return [result | {"simulated": run.simulated()} for run, result in finished], failures


async def _start_plane(stack):
    """Returns a control plane, and the hardware that its metrics API reports on."""
    plane = await stack.enter_async_context(control_plane(audit_policy=AUDIT_POLICY))
    admin = await stack.enter_async_context(connect(plane.api.kubeconfig(), "kube-system"))
    await admin.install_crds(read_manifests(our_crds()))
    metrics = MetricsApi(hardware := Hardware(), resolution=1)
    await stack.enter_async_context(metrics.serving(plane, admin))
    return plane, hardware


async def _show_progress(runs, requesters, say):
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        starts = [start for run in runs for start in run.starts]
        hot = sum(start.path == "hot" for start in starts)
        say(f"{len(starts)} of {len(runs) * requesters} started, {hot} hot")
