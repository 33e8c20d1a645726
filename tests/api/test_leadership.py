"""Real processes, real signals, one Lease."""

import json
import math
import signal
from datetime import datetime

import pytest

from cache.errors import ApiError
from controller.model.duration import parse_duration
from controller.sandbox.objects import config
from controller.sandbox.processes import free_port
from tests.support.proxy import first_do, refuse, reply_with
from tests.support.replica import SHORT_LEASE, fetch
from tests.support.waiting import eventually

NODES = [f"n{number}" for number in range(10)]
LONG_LEASE = ("--lease-duration=10m", "--renew-deadline=9m")


@pytest.fixture
async def world(world):
    await world.add_nodes(*NODES)
    await world.apply(config("vllm"))
    await world.set_count(1)
    return world


async def filled(world, count):
    await eventually(world.ready, dict.fromkeys(NODES, count))


def creators(world):
    return [call.user for call in world.stored("create")]


async def test_two_replicas_that_start_together_create_exactly_what_is_wanted(world):
    replicas = [world.spawn(user=user) for user in ("populator", "populator-b")]
    await filled(world, 1)
    for replica in replicas:
        await eventually(replica.ready)
    await world.set_count(3)
    await filled(world, 3)
    assert sorted([await replica.leads() for replica in replicas]) == [False, True]
    assert len(creators(world)) == 30
    assert len({call.user for call in world.writes()}) == 1

    async def counted():
        return sum([await each.metric("fma_launcher_pod_count") or 0 for each in replicas])

    await eventually(counted, 30)


async def test_sigterm_hands_over_without_waiting_for_the_lease_to_run_out(world):
    leader = world.spawn(*LONG_LEASE, "--qps=10", "--burst=1")
    await filled(world, 1)
    standby = world.spawn(*LONG_LEASE, user="populator-b")
    await eventually(standby.ready)
    await world.set_count(20)
    await eventually(lambda: len(creators(world)) > 12)
    leader.signal(signal.SIGTERM)
    await eventually(lambda: leader.exit_code, 0)
    await filled(world, 20)
    users = creators(world)
    assert len(users) == 200
    assert users == sorted(users)
    assert users[-1] == "populator-b"
    assert world.calls("delete") == []


async def test_a_standby_whose_watches_lag_catches_up_before_it_writes(world):
    leader = world.spawn(*LONG_LEASE)
    await filled(world, 1)
    proxy = await world.proxy("populator-b")
    standby = world.spawn(*LONG_LEASE, kubeconfig=proxy.kubeconfig)
    await eventually(standby.ready)
    proxy.hold("pods")
    await world.set_count(2)
    await filled(world, 2)
    leader.signal(signal.SIGTERM)
    await eventually(standby.leads)
    await world.set_count(3)
    await filled(world, 3)
    assert creators(world) == ["populator"] * 20 + ["populator-b"] * 10


async def test_a_standby_that_is_current_takes_over_without_listing_pods(world):
    proxy = await world.proxy("populator-b")
    await world.start(leader_elect=True)
    await filled(world, 1)
    standby = world.spawn(kubeconfig=proxy.kubeconfig)
    await eventually(standby.ready)
    await world.set_count(2)
    await filled(world, 2)
    await world.settle()
    await world.stop()
    await world.set_count(3)
    await filled(world, 3)
    assert len(proxy.seen("list", "pods")) == 1


async def test_a_leader_paused_past_its_lease_writes_nothing_when_it_resumes(world):
    first = world.spawn(*SHORT_LEASE)
    await filled(world, 1)
    second = world.spawn(*SHORT_LEASE, user="populator-b")
    await eventually(second.ready)
    assert await first.leads()
    first.signal(signal.SIGSTOP)
    await world.set_count(3)
    await filled(world, 3)
    await world.set_count(2)
    await filled(world, 2)
    before = len(world.writes())

    first.signal(signal.SIGCONT)
    await eventually(lambda: "lost the Lease" in first.log.read_text())
    await world.set_count(4)
    await filled(world, 4)
    assert {call.user for call in world.writes()[before:]} == {"populator-b"}
    assert creators(world) == ["populator"] * 10 + ["populator-b"] * 40

    second.kill()
    await world.set_count(5)
    await filled(world, 5)
    assert creators(world)[50:] == ["populator"] * 10


async def test_writes_stop_at_the_renew_deadline_and_resume_with_the_lease(world):
    proxy = await world.proxy()
    await world.start(proxy.kubeconfig, leader_elect=True, lease_duration=1500, renew_deadline=1000)
    await filled(world, 1)
    proxy.inject(refuse(503), None, "leases", times=math.inf)
    await world.after(900)
    await world.set_count(2)
    await filled(world, 2)
    await world.clock.advance(100)
    await eventually(lambda: world.metric("fma_populator_leader"), 0)
    await world.set_count(3)
    await eventually(lambda: world.controller.problems())
    assert len(creators(world)) == 20

    proxy.heal()
    await world.clock.advance(200)
    await filled(world, 3)


async def test_no_delete_gives_the_server_longer_than_the_lease_has_left(world):
    proxy = await world.proxy()
    limits = {"lease_duration": 1500, "renew_deadline": 1400, "request_timeout": 3000}
    await world.start(proxy.kubeconfig, leader_elect=True, **limits)
    await filled(world, 1)
    proxy.inject(refuse(503), None, "leases", times=math.inf)
    lease = (await world.admin.get("Lease", "launcher-populator"))["spec"]
    expiry = datetime.fromisoformat(lease["renewTime"]).timestamp() + lease["leaseDurationSeconds"]
    margins = []

    async def note_margin(request):
        timeout = parse_duration(request.query.get("timeout", "24h"))
        margins.append(expiry - world.clock.now() - timeout)

    async def stall(request, forward):
        """After a 401 the client sends the same request again, by when its timeout is too long."""
        await note_margin(request)
        await world.clock.advance(600)
        return await refuse(401, "Unauthorized")(request, forward)

    proxy.inject(stall, "delete", "pods")
    proxy.inject(first_do(note_margin), "delete", "pods", times=math.inf)
    await world.admin.delete("Node", NODES[0])
    await eventually(lambda: world.stored("delete"))
    assert len(margins) == 2
    assert min(margins) > 0


async def test_a_request_whose_guard_fails_is_never_stored(world):
    def expired():
        raise ConnectionAbortedError

    body = {"metadata": {"name": "late"}}
    path = f"/api/v1/namespaces/{world.namespace}/configmaps"
    with pytest.raises(ApiError):
        await world.admin.client.request("POST", path, body, guard=expired)
    await world.admin.client.request("POST", path, body)


async def test_a_deleted_lease_is_restored_by_its_holder(world):
    await world.start(leader_elect=True)
    await filled(world, 1)
    holder = (await world.admin.get("Lease", "launcher-populator"))["spec"]["holderIdentity"]
    await world.admin.delete("Lease", "launcher-populator")
    (lease,) = await eventually(lambda: world.admin.items("Lease"))
    assert (lease["spec"]["holderIdentity"], lease["spec"]["leaseDurationSeconds"]) == (holder, 15)


async def test_variables_configure_the_process_and_it_serves_its_routes(world):
    debug_port = free_port()
    variables = {"POD_NAMESPACE": world.namespace, "POPULATOR_LEASE_NAME": "mine"}
    replica = world.spawn(f"--debug-port={debug_port}", environment=variables)
    await filled(world, 1)
    assert (await world.admin.get("Lease", "mine"))["spec"]["holderIdentity"]
    assert (
        await fetch(replica.port, "/healthz")
        == await fetch(replica.port, "/readyz")
        == (200, "ok\n")
    )
    await eventually(lambda: replica.metric("fma_populator_launchers_ready", lcfg_name="vllm"), 10)
    found = await replica.scrape()
    assert {"workqueue_depth", "workqueue_adds_total", "rest_client_requests_total"} <= {
        sample.name for sample in found
    }
    assert not any({"node", "namespace"} & sample.labels.keys() for sample in found)

    dump = json.loads((await fetch(debug_port, "/debug"))[1])
    assert dump["caches"]["nodes"]["records"] == 10
    assert "write" in dump["queues"]
    assert "engine" in dump["tasks"]
    logged = {json.loads(line)["event"] for line in replica.log.read_text().splitlines()}
    assert {"starting", "leading", "created a launcher"} <= logged


async def test_a_lease_whose_version_goes_backwards_is_won_again_after_a_relist(world):
    proxy = await world.proxy()
    await world.start(proxy.kubeconfig, leader_elect=True)
    await filled(world, 1)

    async def from_before_a_restore(request, forward):
        lease = json.loads((await forward()).body)
        lease["metadata"]["resourceVersion"] = str(10**12)
        return await reply_with(json.dumps(lease).encode())(request, forward)

    proxy.inject(from_before_a_restore, "update", "leases")
    await eventually(lambda: len(proxy.seen("list", "pods")), 2)
    await world.set_count(2)
    await filled(world, 2)


@pytest.mark.parametrize("lags", [False, True])
async def test_after_a_crash_the_standby_lists_pods_only_if_its_watch_lags(world, lags):
    leader = world.spawn(*SHORT_LEASE)
    await filled(world, 1)
    proxy = await world.proxy("populator-b")
    standby = world.spawn(*SHORT_LEASE, kubeconfig=proxy.kubeconfig)
    await eventually(standby.ready)
    proxy.hold("launcherpopulationpolicies")
    if lags:
        proxy.hold("pods")
    await world.set_count(2)
    await filled(world, 2)
    lists = len(proxy.seen("list", "pods"))
    leader.kill()
    await world.admin.delete("Pod", max(await world.names("n0")), gracePeriodSeconds=0)
    await filled(world, 2)
    assert len(proxy.seen("list", "pods")) - lists == lags
    assert creators(world) == ["populator"] * 20 + ["populator-b"]
    assert world.calls("delete") == []
