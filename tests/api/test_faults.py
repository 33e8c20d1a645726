"""A bad network between us and the API server."""

import asyncio
import json
import math

import msgspec
import pytest

from cache.resources import PODS
from controller.cli.demo.command import launcher_for
from controller.sandbox.objects import config, label, policy, server_config
from tests.support.proxy import first_do, lose_reply, refuse, reply_with
from tests.support.waiting import eventually
from tests.support.world import CONFIG, POLICY, name_of

LAGGING = {"lagging": ("pods",)}


@pytest.fixture
async def proxy(world):
    return await world.proxy()


def written(world):
    return len(world.stored("create")), len(world.stored("delete"))


def queued(world):
    return world.metric("workqueue_depth", name="write")


async def test_a_watch_that_lags_for_an_hour_causes_no_extra_write(world, proxy):
    await world.warm_pool(2, kubeconfig=proxy.kubeconfig)
    proxy.hold("pods")
    for count in (5, 1, 3):
        await world.set_count(count)
        await eventually(world.ready, {"n1": count})
        for _ in range(6):
            await world.settle(**LAGGING)
            await world.clock.advance(200)
    await world.settle(**LAGGING)
    assert written(world) == (7, 4)
    assert proxy.seen("get", "pods"), "the API server was never asked"

    proxy.release("pods")
    await world.settle()
    assert (await world.counts(), written(world)) == ({"n1": 3}, (7, 4))
    await world.after(60)
    assert len(world.controller.engine.cluster.pod_writes) == 0


async def test_a_launcher_that_came_and_went_unseen_is_replaced_once(world, proxy):
    await world.warm_pool(1, kubeconfig=proxy.kubeconfig)
    first = await world.names()
    proxy.hold("pods")
    await world.set_count(2)
    await eventually(world.counts, {"n1": 2})
    await world.admin.delete("Pod", *await world.names() - first, gracePeriodSeconds=0)
    await world.settle(**LAGGING)
    await world.clock.advance(5)
    await eventually(world.counts, {"n1": 2})
    proxy.release("pods")
    await world.settle()
    assert written(world) == (3, 0)


@pytest.mark.parametrize("fault", [lose_reply(504), lose_reply(), refuse(500)])
async def test_an_uncertain_create_is_retried_under_the_same_name(world, proxy, fault):
    await world.warm_pool(1, kubeconfig=proxy.kubeconfig)
    proxy.hold("pods")
    proxy.inject(fault, "create", "pods")
    await world.set_count(2)
    await eventually(lambda: len(proxy.seen("create", "pods")), 3)
    await world.settle(**LAGGING)
    proxy.release("pods")
    await world.settle()
    _, lost, retried = (name_of(json.loads(r.body)) for r in proxy.seen("create", "pods"))
    assert lost == retried
    assert (await world.counts(), written(world)) == ({"n1": 2}, (2, 0))


@pytest.mark.parametrize("fault", [lose_reply(504), refuse(503)])
async def test_an_uncertain_delete_removes_exactly_one_launcher(world, proxy, fault):
    await world.warm_pool(3, kubeconfig=proxy.kubeconfig)
    proxy.hold("pods")
    proxy.inject(fault, "delete", "pods")
    await world.set_count(2)
    await eventually(lambda: proxy.seen("get", "pods"))
    await eventually(world.counts, {"n1": 2})
    proxy.release("pods")
    await world.settle()
    assert written(world) == (3, 1)


@pytest.mark.parametrize("fate", ["cut", "truncated", "silent"])
async def test_a_broken_watch_resumes_without_a_relist(world, proxy, fate):
    victim = min(await world.warm_pool(2, kubeconfig=proxy.kubeconfig, watch_timeout=3))
    await eventually(lambda: proxy.break_watches(fate, "pods"))
    await world.admin.delete("Pod", victim)
    await eventually(lambda: written(world), (3, 0))
    assert len(proxy.seen("list", "pods")) == 1


async def test_a_410_leads_to_a_relist_that_finds_deletions(world, proxy):
    await world.warm_pool(2, ("n1", "n2"), kubeconfig=proxy.kubeconfig)
    proxy.hold("pods")
    proxy.hold("nodes")
    await world.admin.delete("Pod", min(await world.names("n1")), gracePeriodSeconds=0)
    await world.admin.delete("Node", "n2")
    assert proxy.break_watches("expired", "pods") == proxy.break_watches("expired", "nodes") == 1
    await eventually(world.counts, {"n1": 2})
    proxy.heal()
    await world.settle()
    assert written(world) == (5, 2)


async def test_an_expired_continue_token_discards_the_pages_before_it(world, proxy):
    warm = await world.warm_pool(5, kubeconfig=proxy.kubeconfig, page_size=2)
    victim = min(warm)

    async def expire(request, forward):
        await world.admin.delete("Pod", victim, gracePeriodSeconds=0)
        return await refuse(410, "Expired")(request, forward)

    proxy.inject(expire, "list", "pods", when=lambda request: "continue" in request.query)
    proxy.break_watches("expired", "pods")
    await eventually(lambda: written(world), (6, 0))
    await world.settle()
    assert warm - await world.names() == {victim}


@pytest.mark.parametrize(
    "fault", [refuse(403), refuse(500), reply_with(b"{}"), reply_with(b"<h1>")]
)
async def test_nothing_is_deleted_on_a_failed_list(world, proxy, fault):
    warm = await world.warm_pool(2)
    await world.stop()
    proxy.inject(fault, "list", "launcherpopulationpolicies", times=math.inf)
    await world.start(proxy.kubeconfig)
    await eventually(lambda: len(proxy.seen("list", "launcherpopulationpolicies")) > 2)
    assert len(world.controller.problems()) == 1
    proxy.heal()
    await world.settle()
    await eventually(world.controller.problems, [])
    assert await world.names() == warm


async def test_retry_after_is_honoured(world, proxy):
    await world.warm_pool(1, kubeconfig=proxy.kubeconfig)
    proxy.inject(refuse(429, "TooManyRequests", retry_after=100), "create", "pods")
    await world.set_count(2)
    await eventually(lambda: world.metric("workqueue_retries_total", name="write"), 1)
    await world.after(60)
    assert len(proxy.seen("create", "pods")) == 2
    await world.clock.advance(40)
    await eventually(world.counts, {"n1": 2})


async def test_a_rotated_token_is_picked_up_after_one_401(world, proxy):
    await world.warm_pool(1, kubeconfig=proxy.kubeconfig)
    proxy.rotate_token()
    await world.set_count(2)
    await eventually(world.ready, {"n1": 2})
    assert world.metric("rest_client_requests_total", code="401") >= 1
    assert world.metric("workqueue_retries_total", name="write") == 0


async def test_a_key_that_waits_to_be_retried_delays_no_other(world, proxy):
    await world.warm_pool(1, kubeconfig=proxy.kubeconfig, max_in_flight=1)
    failure = refuse(500, retry_after=100)
    proxy.inject(failure, "create", "pods", times=math.inf, when=lambda r: b'"n1"' in r.body)
    await world.set_count(3)
    await eventually(lambda: len(proxy.seen("create", "pods")), 2)
    await world.add_nodes("n2")
    await eventually(world.counts, {"n1": 1, "n2": 3})
    tried = [label(json.loads(r.body), "node-name") for r in proxy.seen("create", "pods")]
    assert tried == ["n1", "n1", "n2", "n2", "n2"]

    proxy.heal()
    await world.after(100)
    await eventually(world.counts, {"n1": 3, "n2": 3})


async def test_keys_that_keep_failing_lose_their_turn_to_any_other(world, proxy):
    await world.warm_pool(1, kubeconfig=proxy.kubeconfig, max_in_flight=1)
    await world.set_count(3)
    await eventually(world.ready, {"n1": 3})
    failing = [f"failing{number}" for number in range(4)]

    def nodes_tried():
        return [label(json.loads(r.body), "node-name") for r in proxy.seen("create", "pods")]

    busy, free = asyncio.Event(), asyncio.Event()

    async def fail(request, forward):
        if all(nodes_tried().count(node) > 1 for node in failing):
            busy.set()
            await free.wait()
        return await refuse(500)(request, forward)

    proxy.inject(fail, "create", "pods", times=math.inf, when=lambda r: b"failing" in r.body)
    await world.add_nodes(*failing)
    await eventually(busy.is_set)
    # While the only writer is busy, the other retries fall due, and only then does a node join.
    await eventually(lambda: queued(world), 3)
    await world.add_nodes("n2")
    await eventually(lambda: queued(world), 4)
    before = len(nodes_tried())
    free.set()
    await eventually(world.counts, {"n1": 3, "n2": 3})
    assert nodes_tried()[before] == "n2"


async def test_a_launcher_on_a_node_that_we_have_not_seen_yet_is_not_deleted(world, proxy):
    await world.warm_pool(1, kubeconfig=proxy.kubeconfig)
    proxy.hold("nodes")
    await world.add_nodes("n2")
    early = await world.admin.create(launcher_for(await world.admin.get(CONFIG, "vllm"), "n2"))
    await eventually(lambda: proxy.seen("get", "nodes"))
    proxy.release("nodes")
    await world.after(10)
    assert await world.names("n2") == {name_of(early)}


async def test_waiting_requesters_go_first_then_repairs_then_the_bulk(world, proxy):
    (victim,) = await world.warm_pool(1, kubeconfig=proxy.kubeconfig, max_in_flight=1)
    await world.add_nodes(*(f"bulk{number}" for number in range(6)), labels={"bulk": "yes"})
    await world.apply(config("bulk"), config("urgent"), server_config("hot", "urgent"))
    await eventually(lambda: len(world.stored("create")), 7)
    await world.settle()

    async def while_the_only_writer_is_busy(_):
        await world.admin.delete("Pod", victim)
        await world.request("r1", "bulk0", "hot")
        await eventually(lambda: queued(world), 7)

    proxy.inject(first_do(while_the_only_writer_is_busy), "create", "pods")
    await world.apply(policy("fill", {"bulk": 1}, {"bulk": "yes"}))
    await eventually(lambda: len(world.stored("create")), 15)
    order = [call.name.split("-")[1] for call in world.stored("create")[7:]]
    assert order == ["bulk", "urgent", "vllm", *["bulk"] * 5]


async def test_a_pod_that_admission_disguises_is_not_created_again_and_again(world, proxy):
    await world.warm_pool(1, kubeconfig=proxy.kubeconfig)

    async def strip_labels(request):
        request.body = request.body.replace(b"app.kubernetes.io/component", b"other")

    proxy.inject(first_do(strip_labels), "create", "pods", times=math.inf)
    await world.set_count(3)
    assert "admission alters the labels" in await eventually(lambda: world.errors(POLICY))
    for _ in range(8):
        await world.after(600)
    before = len(world.stored("create"))
    await world.after(600)
    # One try for each retry that is due, and each disguised Pod is deleted.
    assert len(world.stored("create")) == before + 1
    assert len(world.stored("delete")) == len(world.stored("create")) - 1

    proxy.heal()
    await world.after(600)
    await eventually(world.ready, {"n1": 3})
    await eventually(world.errors, "")


async def test_a_changed_device_variable_in_the_dry_run_is_warned_of(world, proxy):
    async def narrow(request):
        request.body = request.body.replace(b'"value":"all"', b'"value":"void"')

    proxy.inject(first_do(narrow), "create", "pods", when=lambda request: request.dry_run)
    # With no policy, as a real create that nothing alters would end the warning.
    await world.apply(config("vllm"))
    await world.start(proxy.kubeconfig)
    (event,) = await eventually(lambda: world.events("TemplateWarning"))
    assert "admission changes NVIDIA_VISIBLE_DEVICES" in event["message"]


async def test_labelling_stuck_launchers_waits_for_the_fill(world, proxy):
    await world.add_nodes(*(f"n{number}" for number in range(5)))
    await world.apply(config("vllm", schedulerName="none"))
    await world.set_count(3)
    await world.start(proxy.kubeconfig, max_in_flight=1, stuck_scheduling_threshold=0)
    await eventually(lambda: len(proxy.seen("patch", "pods")) >= 15)
    assert proxy.seen("create", "pods")[-1].at < proxy.seen("patch", "pods")[0].at


async def test_a_pod_nested_too_deeply_to_decode_stops_nothing(world):
    (launcher,) = await world.warm_pool(1)
    depths = '{"f:a":' * 1500 + "{}" + "}" * 1500
    entry = '{"manager":"m","operation":"Update","apiVersion":"v1","fieldsType":"FieldsV1"'
    patch = f'{{"metadata":{{"managedFields":[{entry},"fieldsV1":{depths}}}]}}}}'
    path = PODS.path(world.namespace, launcher)
    assert depths.encode() in await world.admin.client.request("PATCH", path, msgspec.Raw(patch))
    await world.settle()
    await world.restart()
    assert written(world) == (1, 0)


async def test_a_lost_create_is_not_mistaken_for_a_full_quota(world, proxy):
    await world.set_quota(2)
    warm = await world.warm_pool(1, kubeconfig=proxy.kubeconfig)
    proxy.hold("pods")
    proxy.inject(lose_reply(504), "create", "pods")
    await world.apply(config("vllm", "example.test/launcher:missing"))
    await eventually(lambda: [call.code for call in world.calls("create")][-1], 403)
    await world.settle(**LAGGING)
    assert warm < await world.names()


async def test_deletes_that_keep_failing_back_off_and_do_not_hold_up_a_create(world, proxy):
    await world.warm_pool(8, kubeconfig=proxy.kubeconfig)
    proxy.inject(refuse(409, "Conflict"), "delete", "pods", times=math.inf)
    await world.stop()
    for name in await world.names():
        await world.finish(name)
    await world.set_count(1)
    await world.start(proxy.kubeconfig)
    await eventually(lambda: written(world), (9, 0))
    created_at = proxy.seen("create", "pods")[-1].at
    assert sum(request.at < created_at for request in proxy.seen("delete", "pods")) == 1
    await eventually(lambda: world.metric("workqueue_retries_total", name="write") > 3)


async def test_creates_that_hang_leave_a_worker_for_a_requester(world, proxy):
    await world.warm_pool(1, kubeconfig=proxy.kubeconfig, request_timeout=600)
    await world.add_nodes(*(f"slow{number}" for number in range(20)), labels={"slow": "yes"})
    await eventually(lambda: len(world.stored("create")), 21)
    hang = first_do(lambda _: asyncio.Event().wait())
    proxy.inject(
        hang, "create", "pods", times=14, when=lambda r: b"-slow-" in r.body and not r.dry_run
    )
    await world.apply(config("slow"), policy("slow", {"slow": 1}, {"slow": "yes"}))
    await eventually(lambda: len(proxy.seen("create", "pods")), 21 + 14)
    await world.request("r1")
    await world.request("r2")
    await eventually(lambda: len(world.stored("create")), 22)
    assert len(await world.names("n1")) == 2


async def test_a_finished_launcher_is_reported_even_if_the_deletes_reply_is_lost(world, proxy):
    (launcher,) = await world.warm_pool(1, kubeconfig=proxy.kubeconfig)
    proxy.inject(lose_reply(), "delete", "pods")
    await world.finish(launcher)
    assert len(await eventually(lambda: world.events("LauncherFinished"))) == 1


@pytest.mark.parametrize("body", [b"{}", b"[]", b"<h1>"])
async def test_a_reply_of_the_wrong_shape_is_retried(world, proxy, body):
    for verb in ("get", "create", "update", "patch", "list"):
        for resource in ("leases", "pods", "launcherconfigs"):
            proxy.inject(reply_with(body), verb, resource, when=lambda _: True)
    await world.warm_pool(1, kubeconfig=proxy.kubeconfig, leader_elect=True)
    await eventually(lambda: len(proxy.seen("update", "leases")) > 1)
    assert await world.errors(CONFIG, "vllm") == ""
    assert written(world) == (1, 0)
