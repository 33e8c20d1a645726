"""From each release to this code, and back, as a rolling update of two replicas does it."""

import signal
from contextlib import ExitStack
from functools import partial

import pytest

from controller.sandbox.objects import GPU, config, name_of, server_config, uid_of
from tests.support import loads
from tests.support.commands import says
from tests.support.launchers import binder_running
from tests.support.preloading import harm_done
from tests.support.reference import ROOT
from tests.support.released import RELEASES, has_commit, program_in, unpack
from tests.support.replica import Replica
from tests.support.waiting import eventually

# So long that a standby can only take over by reading that the Lease was released.
LONG_LEASE = ("--lease-duration=10m", "--renew-deadline=9m")
OLD, NEW = "populator", "populator-b"


@pytest.fixture
def spawn(world, tmp_path, release):
    if not has_commit(release):
        pytest.skip(f"this clone lacks the release, commit {release}")
    programs = {OLD: program_in(unpack(release, tmp_path)), NEW: program_in(ROOT)}
    world.kubelet.programs = programs

    def start(user, *flags):
        flags = (f"--namespace={world.namespace}", *LONG_LEASE, *flags)
        kubeconfig = world.plane.api.kubeconfig(user)
        replica = Replica(world.plane.folder, kubeconfig, *flags, command=programs[user])
        stack.callback(lambda: (replica.kill(), print(replica.last_lines(30))))
        return replica

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("release", RELEASES)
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


def model(name, port, spares):
    notes = {"preload": str(spares), "sleep-memory": "31Gi"}
    return server_config(name, "vllm", port, f"--model {name} {loads.OPTIONS}", notes)


async def preload_with(world, binder):
    """Leaves a sleeper that has served, a model that has failed, and a load that has not ended."""
    await world.add_nodes("n1", resources={GPU: 1})
    await world.apply(config("vllm", max_instances=3), model("chat", 8005, 1))
    await world.set_count(1)
    await loads.until_states(binder, ("chat", "asleep"))
    await eventually(partial(loads.preloaders, world), [])
    await loads.start(world, binder, "visitor")
    await world.admin.delete("Pod", "visitor")
    binder.crashing.add("broken")
    await world.apply(model("broken", 8006, 1))
    await eventually(partial(world.events, "PreloadFailed"))
    await eventually(partial(loads.preloaders, world), [])
    binder.load_seconds = loads.FOREVER
    await world.apply(model("code", 8007, 1))
    await loads.until_states(binder, ("chat", "asleep"), ("code", "loading"))


@pytest.mark.parametrize("release", ["3bd66e9"])
async def test_an_upgrade_in_mid_load_loses_no_sleeper_and_no_history(world, spawn):
    async with binder_running(world, serves_http=True) as binder:
        old = spawn(OLD, f"--preloader-image={OLD}")
        await preload_with(world, binder)
        (launcher,), new = await world.launchers(), spawn(NEW, f"--preloader-image={NEW}")
        await eventually(new.ready)
        old.signal(signal.SIGTERM)
        await eventually(partial(loads.hidden, world))
        assert await says(world, "Engine core initialization failed", "explain", "isc/broken")
        await world.admin.delete("InferenceServerConfig", "broken")

        binder.set_state(uid_of(launcher), binder.api.created[-1].id, "awake")
        for name in ("code", "chat"):
            await eventually(partial(loads.spare_nodes, world, name))
            await eventually(partial(loads.preloaders, world), [])
            served = await loads.start(world, binder, name, name)
            assert (served.path, served.launcher) == ("hot", name_of(launcher))
            await world.admin.delete("Pod", name)
        assert [each.model for each in binder.api.created] == ["chat", "broken", "code"]
        assert harm_done(binder) == []
