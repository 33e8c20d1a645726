"""From each release to this code, and back, as a rolling update of two replicas does it."""

import signal
from contextlib import ExitStack

import pytest

from controller.sandbox.objects import config, server_config
from tests.support.reference import ROOT
from tests.support.released import RELEASES, has_commit, program_in, unpack
from tests.support.replica import Replica
from tests.support.waiting import eventually

# So long that a standby can only take over by reading that the Lease was released.
LONG_LEASE = ("--lease-duration=10m", "--renew-deadline=9m")
OLD, NEW = "populator", "populator-b"


@pytest.fixture(params=RELEASES)
def spawn(world, tmp_path, request):
    if not has_commit(request.param):
        pytest.skip(f"this clone lacks the release, commit {request.param}")
    programs = {OLD: program_in(unpack(request.param, tmp_path)), NEW: program_in(ROOT)}

    def start(user):
        flags = (f"--namespace={world.namespace}", *LONG_LEASE)
        kubeconfig = world.plane.api.kubeconfig(user)
        replica = Replica(world.plane.folder, kubeconfig, *flags, command=programs[user])
        stack.callback(lambda: (replica.kill(), print(replica.last_lines(30))))
        return replica

    with ExitStack() as stack:
        yield start


async def test_an_upgrade_and_a_downgrade_replace_no_launcher(world, spawn):
    await world.add_nodes("n1", "n2")
    await world.apply(config("vllm"), server_config("chat", "vllm"))
    await world.set_count(2)
    leader = spawn(OLD)
    await eventually(world.ready, {"n1": 2, "n2": 2})
    await world.bind(min(await world.names("n1")), await world.request("r1"))

    for transitions, user in enumerate((NEW, OLD), start=1):
        warm = await world.names()
        standby = spawn(user)
        await eventually(standby.ready)
        assert (await leader.leads(), await standby.leads()) == (True, False)
        lists = len(world.calls("list"))

        leader.signal(signal.SIGTERM)
        await eventually(lambda leader=leader: leader.exit_code, 0)
        await eventually(standby.leads)
        count = 2 + transitions
        await world.set_count(count)
        await eventually(world.ready, {"n1": count, "n2": count})
        assert warm < await world.names()
        lease = await world.admin.get("Lease", "launcher-populator")
        assert lease["spec"]["leaseTransitions"] == transitions
        assert len(world.calls("list")) == lists, "it could not read the handover on the Lease"
        leader = standby

    assert [call.user for call in world.stored("create")] == [OLD] * 4 + [NEW] * 2 + [OLD] * 2
    assert world.calls("delete") == []
