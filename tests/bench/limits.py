"""`make bench-limits`: the controller's time and memory at each limit on a policy, and past it."""

import shlex
import time
from functools import partial

import uvloop

from controller.sandbox import objects
from controller.sandbox.admin import concurrently, connect, our_crds, read_manifests
from controller.sandbox.control_plane import control_plane
from tests.bench import fleet
from tests.bench.subject import Subject
from tests.support.reference import ROOT
from tests.support.released import program_in
from tests.support.waiting import eventually

NODES, CONFIGS = 1000, 250
FLAGS = (
    "--kubeconfig={kubeconfig} --namespace={namespace} "
    "--metrics-host=127.0.0.1 --metrics-port={port} --debug-port=0"
)
ALL = [f"config-{number}" for number in range(CONFIGS + 1)]
# Each has the counts and annotations at the limit, and then those past it.
CASES = {
    "A count of 256": (({ALL[0]: 256}, {}), ({ALL[1]: 257}, {})),
    "A total of 1,000,000": (
        ({ALL[0]: 256}, {"total": "1000000"}),
        ({ALL[1]: 256}, {"total": "1000001"}),
    ),
    "250,000 keys": ((dict.fromkeys(ALL[:-1], 1), {}), ({ALL[-1]: 1}, {})),
}


async def seconds_until(admin, name, counts, annotations, answered):
    """From a policy's create until its status is as expected."""

    async def is_answered():
        return answered((await admin.get("LauncherPopulationPolicy", name)).get("status", {}))

    started = time.monotonic()
    await admin.create(objects.policy(name, counts, annotations=annotations))
    await eventually(is_answered, seconds=300)
    return time.monotonic() - started


async def measure(at_limit, past_limit):
    async with (
        control_plane(scheduling=False) as plane,
        connect(plane.api.kubeconfig(), fleet.NAMESPACE) as admin,
    ):
        await admin.install_crds(read_manifests(our_crds()))
        await admin.create_namespace()
        items = (*map(fleet.node, range(NODES)), *map(fleet.config, range(len(ALL))))
        await concurrently(partial(admin.create, item) for item in items)
        subject = Subject(f"{shlex.join(program_in(ROOT))} {FLAGS}", plane)
        try:
            await eventually(subject.ready, seconds=60)
            wanted = int(at_limit[1].get("total", NODES * sum(at_limit[0].values())))
            taken = await seconds_until(admin, "at", *at_limit, lambda x: x.get("wanted") == wanted)
            refused = await seconds_until(admin, "past", *past_limit, lambda x: x.get("errors"))
            stall = await subject.metric("fma_populator_longest_stall_seconds")
            return taken, refused, stall, subject.mebibytes("VmHWM")
        finally:
            subject.kill()


if __name__ == "__main__":
    print(f"| On {NODES:,} nodes | Planned | One more is refused | Longest stall | Peak memory |")
    print("|---|---|---|---|---|")
    for title, policies in CASES.items():
        taken, refused, stall, peak = uvloop.run(measure(*policies))
        print(f"| {title} | {taken:.1f} s | {refused:.1f} s | {stall:.1f} s | {peak:.0f} MiB |")
