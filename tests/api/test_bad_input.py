"""Bad input affects only itself, and never empties a pool."""

import pytest

from cache.errors import ApiError
from controller.cli.demo.command import launcher_for
from controller.sandbox.objects import annotation, config, policy, server_config
from tests.support.waiting import eventually
from tests.support.world import CONFIG, POLICY


def selecting(operator):
    return [{"key": "kubernetes.io/hostname", "operator": operator, "values": ["n1"]}]


async def test_an_operator_typo_deletes_nothing_even_after_a_restart(world):
    warm = await world.warm_pool(3)
    await world.set_count(3, expressions=selecting("In"))
    await world.set_count(3, expressions=selecting("in"))
    assert await world.errors() == (
        "spec.enhancedNodeSelector.labelSelector.matchExpressions[0].operator: "
        '"in" is not an operator; did you mean "In"?'
    )
    await world.restart()
    await world.after(3600)
    assert await world.names() == warm
    assert world.metric("fma_populator_policy_invalid", lpp_name="pool") == 1

    await world.set_count(1, expressions=selecting("In"))
    await eventually(world.counts, {"n1": 1})
    assert await world.errors() == ""


@pytest.mark.parametrize(
    ("count", "least", "shown"),
    [
        (3758096384, 1, "launcherCount: 3758096384 is not between 0 and 256"),
        (2147483647, 1, "launcherCount: 2147483647 is not between 0 and 256"),
        (-1, 1, "launcherCount: -1 is not between"),
        (1, "1e1.5", 'allocatableResources[cpu].min: "1e1.5" is not a quantity'),
        (1, "1e999999999", 'min: "1e999999999" has an exponent beyond'),
    ],
)
async def test_a_bad_value_is_reported_and_other_policies_work(world, count, least, shown):
    await world.add_nodes("n1")
    bad = policy("bad", {"other": count}, ranges={"cpu": {"min": least}})
    await world.apply(config("vllm"), config("other"), bad)
    await world.set_count(2)
    await world.start()
    assert shown in await world.errors(POLICY, "bad")
    await eventually(world.counts, {"n1": 2})
    await world.set_count(1)
    await eventually(world.counts, {"n1": 1})
    assert await world.errors() == ""


async def test_a_quantity_beyond_32_bits_is_valid_and_exact(world):
    await world.add_nodes("enough", resources={"memory": "3584Mi"})
    await world.add_nodes("one-byte-short", resources={"memory": 3758096383})
    await world.apply(config("vllm"))
    await world.set_count(1, ranges={"memory": {"min": 3758096384}})
    await world.start()
    await world.settle()
    assert await world.counts() == {"enough": 1}
    assert await world.errors() == ""


async def test_a_policy_whose_names_cannot_be_read_holds_the_whole_namespace(world):
    warm = await world.warm_pool(2)
    await world.admin.create({k: v for k, v in policy("empty", {}).items() if k != "spec"})
    assert await world.errors(POLICY, "empty") == "spec: is required"
    await world.set_count(0)
    await world.settle()
    assert await world.names() == warm
    await world.admin.delete(POLICY, "empty")
    await eventually(world.counts, {})


async def test_a_template_that_the_server_rejects_leaves_the_pool_alone(world):
    warm = await world.warm_pool(2)
    mounts = {"volumeMounts": [{"name": "cache", "mountPath": "/cache"}]}
    await world.apply(config("vllm", container=mounts))
    assert 'volumeMounts[0].name: Not found: "cache"' in await world.errors(CONFIG, "vllm")
    assert "Not found" in await eventually(world.errors)
    await world.after(600)
    assert await world.names() == warm
    accepted, *rejected = (call.code for call in world.calls("create") if call.dry_run)
    assert (accepted, set(rejected), len(rejected) > 1) == (201, {422}, True)


async def test_a_template_with_requests_and_no_limits_still_gets_launchers(world):
    requests_only = config("vllm", container={"resources": {"requests": {"memory": "1Gi"}}})
    await world.warm_pool(1, config=requests_only)
    fmas = launcher_for(await world.admin.get(CONFIG, "vllm"), "n1")
    (ours,) = await world.launchers()
    assert annotation(ours, "launcher-config-hash") == annotation(fmas, "launcher-config-hash")
    with pytest.raises(ApiError, match="Limit must be set"):
        await world.admin.create(fmas)


async def test_a_full_quota_is_reported_in_steady_words_and_clears_by_itself(world):
    await world.set_quota(2)
    await world.add_nodes("n1", "n2")
    await world.apply(config("vllm"))
    await world.set_count(2)
    await world.start()
    expected = "launchers cannot be created: exceeded quota: q, requested: pods=1, limited: pods=2"
    await eventually(world.errors, expected)
    for _ in range(8):
        await world.after(20)
    assert await world.errors() == expected
    events = await eventually(lambda: world.events("CreateRefused"))
    assert [e["message"] for e in events if e["involvedObject"]["kind"] == POLICY] == [expected]

    await world.set_quota(4)

    async def counts_a_retry_later():
        await world.after(20)
        return await world.counts()

    await eventually(counts_a_retry_later, {"n1": 2, "n2": 2})
    await eventually(world.errors, "")

    # The quota is now exactly full, so it refuses a new leader's dry run. That is no error.
    await world.restart()
    await world.after(60)
    assert (await world.errors(), await world.errors(CONFIG, "vllm")) == ("", "")


async def test_a_quota_is_not_asked_again_for_every_node(world):
    await world.set_quota(1)
    await world.add_nodes(*(f"n{number}" for number in range(100)))
    await world.apply(config("vllm"))
    await world.set_count(1)
    await world.start(max_in_flight=2)
    await world.settle()
    assert 1 <= sum(call.code == 403 for call in world.calls("create")) < 50


async def test_pod_security_refusals_are_retried_until_they_clear(world):
    level = "pod-security.kubernetes.io/enforce"
    warm = await world.warm_pool(1)
    await world.admin.patch(
        "Namespace", world.namespace, {"metadata": {"labels": {level: "baseline"}}}
    )
    await world.apply(config("vllm", hostNetwork=True))
    assert 'violates PodSecurity "baseline:latest"' in await eventually(world.errors)
    assert await world.names() == warm

    await world.admin.patch("Namespace", world.namespace, {"metadata": {"labels": {level: None}}})
    await world.after(20)
    await eventually(world.errors, "")
    await eventually(lambda: _replaced(world, warm))


async def test_an_admission_denial_is_retried_although_its_code_is_422(world):
    api = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "deny-n2"}}
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "resources": ["pods"],
        "operations": ["CREATE"],
    }
    node_label = "object.metadata.?labels['dual-pods.llm-d.ai/node-name'].orValue('')"
    spec = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": f"{node_label} != 'n2'", "message": "not on n2"}],
    }
    binding = api | {
        "kind": "ValidatingAdmissionPolicyBinding",
        "spec": {"policyName": "deny-n2", "validationActions": ["Deny"]},
    }
    await world.apply_until_the_end(
        api | {"kind": "ValidatingAdmissionPolicy", "spec": spec}, binding
    )
    probe = ("run", "probe", "--image=x", "--dry-run=server", "-l=dual-pods.llm-d.ai/node-name=n2")

    async def denied():
        return "not on n2" in (await world.kubectl(*probe)).stderr

    await eventually(denied)
    await world.warm_pool(1)
    await world.add_nodes("n2", "n3")
    assert "not on n2" in await eventually(world.errors)
    await eventually(world.counts, {"n1": 1, "n3": 1})

    await world.admin.remove(binding)
    await eventually(denied, False)
    await world.after(20)
    await eventually(world.counts, {"n1": 1, "n2": 1, "n3": 1})
    await eventually(world.errors, "")


async def test_a_requester_with_no_server_config_adds_no_demand_until_there_is_one(world):
    await world.warm_pool(1)
    await world.request("r1", model="late")
    await world.request("r2", model="late")
    await world.settle()
    assert await world.counts() == {"n1": 1}
    await world.apply(server_config("late", "vllm"))
    await eventually(world.counts, {"n1": 2})


async def _replaced(world, old):
    names = await world.names()
    return len(names) == len(old) and not names & old


async def test_a_policy_that_breaks_its_decoder_is_halted_also_after_a_restart(world, monkeypatch):
    def slip(_):
        raise TypeError("a slip")

    warm = await world.warm_pool(2)
    monkeypatch.setattr("controller.model.population_policies.read_schedule", slip)
    await world.stop()
    await world.start()
    assert "TypeError: a slip" in await eventually(world.errors)
    for _ in range(2):
        await world.clock.advance(3600)
        await world.settle(lagging=["launcherpopulationpolicies"])
    assert await world.names() == warm
