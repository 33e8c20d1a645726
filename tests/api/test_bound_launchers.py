"""A bound launcher serves traffic, so neither a drain nor the garbage collector may end it."""

import json

import pytest

from cache.errors import ApiError
from controller.model.disruption_budgets import OUR_BUDGET
from controller.model.names import DUAL, SLEEPING
from controller.sandbox.objects import config, is_live, is_ready, requester, server_config
from tests.support.chart import rendered
from tests.support.commands import report
from tests.support.evictions import evict
from tests.support.launchers import binder_running, bound
from tests.support.waiting import eventually
from tests.support.world import CONFIG, name_of, world_on

BUDGET = "PodDisruptionBudget"


@pytest.fixture
async def world(evicting_plane):
    async with world_on(evicting_plane) as world:
        yield world


def budget(name, labels, **spec):
    return {
        "apiVersion": "policy/v1",
        "kind": BUDGET,
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, **spec},
    }


async def drain(world, timeout="50s"):
    """Forced only because the requester has no ReplicaSet."""
    return await world.kubectl("drain", "n1", "--force", f"--timeout={timeout}")


async def serving(world):
    """Returns the launcher of requester r1, which has the model's routing label."""
    model = server_config("chat", "vllm")
    model["spec"]["modelServerConfig"]["labels"] = {"model": "chat"}
    await world.apply(model)
    pod = requester("r1", "n1", "chat")
    pod["metadata"]["labels"] = {"app": "chat"}
    await world.admin.create(pod)
    await eventually(lambda: world.admin.items("Pod", "model=chat"))
    await eventually(lambda: is_served(world))
    return (await bound(world))["r1"]


async def is_served(world):
    pod = await world.admin.get("Pod", "r1")
    return is_live(pod) and is_ready(pod)


async def ours(world):
    return next((x for x in await world.admin.items(BUDGET) if name_of(x) == OUR_BUDGET), None)


async def left_out(world):
    found = await ours(world)
    return found and found["spec"]["selector"]["matchExpressions"][-1].get("values", [])


async def bind_by_hand(world, name, node="n1", *, awake=False):
    """Binds as FMA does, with no binder that would go on to serve or release. Returns the Pod."""
    (launcher,) = await world.names(node)
    await world.bind(launcher, await world.request(name, node))
    labels = {DUAL: name, SLEEPING: "false" if awake else "true"}
    await world.binder.patch("Pod", launcher, {"metadata": {"labels": labels}})
    return launcher


async def observed(world, name):
    return (await world.admin.get(BUDGET, name))["status"].get("observedGeneration")


@pytest.mark.parametrize("served", [{}, {"namespaces": ("",)}])
async def test_a_drain_waits_for_a_requester_that_its_own_budget_protects(world, served):
    await world.warm_pool(2, **served)
    async with binder_running(world):
        launcher = await serving(world)
        await world.apply(theirs := budget("chat", {"app": "chat"}, minAvailable=1))
        await eventually(lambda: left_out(world), [])
        await world.restart(**served)

        refused = await drain(world, "1s")
        assert (refused.returncode, "disruption budget" in refused.stderr) == (1, True)
        await eventually(world.names, {launcher})
        assert await is_served(world)
        # What the stock alert KubePdbNotEnoughHealthyPods compares.
        status = (await ours(world))["status"]
        assert status["desiredHealthy"] <= status["currentHealthy"]
        assert [each["reason"] for each in status["conditions"]] == ["InsufficientPods"]
        events = await world.admin.items("Event")
        about_it = [x for x in events if x["involvedObject"]["name"] == OUR_BUDGET]
        assert [each for each in about_it if each["type"] == "Warning"] == []

        await world.admin.remove(theirs)
        drained = await drain(world)
        assert drained.returncode == 0, drained.stderr
        assert await world.admin.items("Pod") == []
    await eventually(lambda: ours(world), None)


@pytest.mark.parametrize("spec", [{"minAvailable": 1}, {"maxUnavailable": 1}])
async def test_a_users_budget_on_the_routing_labels_breaks_no_drain(world, spec):
    await world.warm_pool(1, ("n1", "n2"))
    async with binder_running(world):
        await serving(world)
        await world.apply(server_config("code", "vllm"))
        await world.request("r2", "n2", "code")
        await eventually(lambda: world.admin.items("Pod", f"{DUAL}=r2"))
        await world.apply(budget("routing", {"model": "chat"}, **spec))
        await eventually(lambda: left_out(world), ["r1"])
        drained = await drain(world)
        assert drained.returncode == 0, drained.stderr
        await eventually(lambda: left_out(world), [])


async def test_a_lax_budget_on_launchers_does_not_get_round_their_requesters(world):
    await world.warm_pool(1)
    async with binder_running(world):
        launcher = await serving(world)
        await world.apply(budget("chat", {"app": "chat"}, minAvailable=1))
        await world.apply(budget("lax", {"model": "chat"}, minAvailable=0))
        await eventually(lambda: world.events("BudgetsOverlap"))
        await eventually(lambda: left_out(world), [])
        with pytest.raises(ApiError):
            await evict(world.admin, launcher)


async def test_our_budget_comes_back_and_goes_when_it_is_turned_off(world):
    await world.warm_pool(1)
    await bind_by_hand(world, "r1")
    first = await eventually(lambda: ours(world))
    await world.admin.delete(BUDGET, OUR_BUDGET)

    async def is_back():
        await world.clock.advance(1)
        return (found := await ours(world)) and found["metadata"]["uid"] != first["metadata"]["uid"]

    await eventually(is_back)
    await world.restart(bound_launcher_budget=False)
    await eventually(lambda: ours(world), None)


async def test_our_budget_exists_only_while_a_launcher_is_bound(world):
    await world.warm_pool(1)
    assert world.calls("create", "poddisruptionbudgets") == []
    launcher = await bind_by_hand(world, "r1")
    await eventually(lambda: ours(world))
    await world.bind(launcher, None)
    await eventually(lambda: ours(world), None)


async def test_a_launcher_can_be_drained_once_its_requester_has_left_it_bound(world):
    await world.warm_pool(1, ("n1", "n2", "n3"))
    await bind_by_hand(world, "loading")
    await bind_by_hand(world, "dead", "n2", awake=True)
    in_use = await bind_by_hand(world, "serving", "n3", awake=True)
    await eventually(lambda: left_out(world), [])
    await world.settle()
    for name in ("dead", "loading"):
        await world.admin.patch("Pod", name, {"metadata": {"finalizers": ["example.test/binder"]}})
        await world.admin.delete("Pod", name)
    await eventually(lambda: left_out(world), ["loading"])
    drained = await world.kubectl("drain", "n1", f"--pod-selector={DUAL}", "--timeout=50s")
    assert (drained.returncode, await world.names("n1")) == (0, set()), drained.stderr
    await world.after(31)
    await eventually(lambda: left_out(world), ["dead"])
    with pytest.raises(ApiError):
        await evict(world.admin, in_use)
    for name in ("dead", "loading"):
        await world.admin.patch("Pod", name, {"metadata": {"finalizers": None}})


async def test_the_budget_of_an_earlier_release_is_corrected_in_place(world):
    await world.warm_pool(1)
    await world.stop()
    await bind_by_hand(world, "r1")
    await world.admin.create(budget(OUR_BUDGET, {"a": "b"}, maxUnavailable=0))
    await world.start()

    async def fields():
        return set((await ours(world))["spec"])

    await eventually(fields, {"selector"})


async def test_a_refused_budget_shows_in_status_and_in_an_event_until_it_is_admitted(world):
    rule = {"apiGroups": ["policy"], "apiVersions": ["v1"], "operations": ["CREATE"]}
    about = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "no-budgets"}}
    spec = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["poddisruptionbudgets"]}]},
        "validations": [{"expression": "false", "message": "ask the platform team"}],
    }
    binding = about | {"kind": "ValidatingAdmissionPolicyBinding"}
    binding["spec"] = {"policyName": "no-budgets", "validationActions": ["Deny"]}
    await world.apply_until_the_end(
        about | {"kind": "ValidatingAdmissionPolicy", "spec": spec}, binding
    )

    async def is_enforced():
        text = json.dumps(budget("probe", {"a": "b"}))
        return (await world.kubectl("create", "--dry-run=server", "-f-", stdin=text)).returncode

    async def status_says_so():
        await world.clock.advance(2)
        return "ask the platform team" in " ".join((await report(world, "status"))["warnings"])

    await world.warm_pool(1)
    await eventually(is_enforced)
    await bind_by_hand(world, "r1")
    (event,) = await eventually(lambda: world.events("BudgetRefused"))
    assert "ask the platform team" in event["message"]
    await eventually(status_says_so)
    await world.admin.remove(binding)
    await eventually(status_says_so, False)
    assert await ours(world)


async def protect(world):
    items = await rendered(world.namespace)
    await world.apply_until_the_end(*(x for x in items if x["kind"].startswith("Validating")))
    collector = "--as=system:serviceaccount:kube-system:generic-garbage-collector"

    async def is_refused():
        launcher = (await bound(world))["r1"]
        result = await world.kubectl("delete", "pod", launcher, "--dry-run=server", collector)
        return "serves a requester" in result.stderr

    await eventually(is_refused)


@pytest.mark.parametrize("cascade", ["background", "foreground"])
async def test_a_bound_launcher_outlives_its_config_until_it_is_released(world, cascade):
    await world.warm_pool(2)
    async with binder_running(world):
        launcher = await serving(world)
        await protect(world)
        found = await report(world, "plan", "--delete=lcfg/vllm")
        assert (found["warmLost"], found["boundLost"]) == (1, 0)
        await world.kubectl("delete", "lcfg/vllm", f"--cascade={cascade}", "--wait=false")
        await eventually(world.names, {launcher})
        await world.settle()
        assert await is_served(world)

        await world.admin.delete("Pod", "r1")
        await eventually(world.names, set())
        await eventually(lambda: world.admin.items(CONFIG), [])


async def test_replacing_a_config_spares_its_bound_launcher_and_a_namespace_can_still_go(world):
    await world.warm_pool(2)
    async with binder_running(world):
        launcher = await serving(world)
        await protect(world)
        await world.admin.delete(CONFIG, "vllm")
        await eventually(world.names, {launcher})
        await world.apply(config("vllm"))
        await eventually(world.ready, {"n1": 2})
        assert await is_served(world)
        await world.kubectl("delete", "namespace", world.namespace, "--wait=false")
        await eventually(lambda: world.admin.items("Pod"), [])
